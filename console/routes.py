"""The calls under /api/. A GET changes nothing, so only a POST can reach one of `WRITES`."""

from keelmq.console import calls, changes, waiting
from keelmq.console.calls import ApiCall
from keelmq.console.overview import Overview
from keelmq.console.tail import Tail

READS: dict[str, type[ApiCall]] = {
    "overview": Overview,
    "cluster": calls.Cluster,
    "names": calls.Names,
    "topics": calls.Topics,
    "topic": calls.Topic,
    "preview-retention": calls.PreviewRetention,
    "groups": calls.Groups,
    "group": calls.Group,
    "browse": calls.Browse,
    "search": calls.Search,
    "tail": Tail,
    "retry-groups": waiting.RetryGroups,
    "retries": waiting.Retries,
    "delayed": waiting.Delayed,
    "transactions": waiting.Transactions,
    "dead-letters": calls.DeadLetters,
}
WRITES: dict[str, type[ApiCall]] = {
    "create-topic": changes.CreateTopic,
    "update-topic": changes.UpdateTopic,
    "send": changes.Send,
    "reset": changes.Reset,
    "resend": changes.Resend,
    "dismiss": changes.Dismiss,
    "retry-now": changes.RetryNow,
    "cancel": changes.Cancel,
}
