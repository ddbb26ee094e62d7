"""What a broker claims before the NameServers, and what it makes of their verdicts."""

from collections.abc import Callable, Iterable
from enum import Enum, auto

from keelmq.broker.catalog.membership import Membership
from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.replication.config import ticks
from keelmq.broker.replication.node import Node
from keelmq.protocol.commands.routes import BrokerEvidence
from keelmq.protocol.errors import InvalidArgument, KeelError

# For so long after it first came to a NameServer, a broker yields to one that came earlier.
_NEW_FOR_MS = 600_000
_NOTE_END_EVERY_TICKS = ticks(5000)
_MAX_WHERE_LENGTH = 256


class Verdict(Enum):
    UNASKED = auto()
    UNREACHABLE = auto()
    ACCEPTED = auto()
    WAIT = auto()  # Another process has this broker's id, and may be dead.
    REFUSED = auto()


class StrayGuard:
    """Owns each NameServer's latest verdict, and decides from them whether this broker may run.

    One NameServer may be wrong, so a broker stops only if more refuse it than accept it. While it
    starts, acceptance counts only where it has been before, since a NameServer that has just
    started accepts anybody. One whose copy runs anywhere never starts, and stops at a tie.

    Once it has started, it notes in the hard state when it first came to each NameServer. A lone
    broker also notes its epoch and the end of its log, by which an earlier copy is known. The log
    itself would not do: a folder that lost its tail in a crash is still the right one.
    """

    def __init__(
        self,
        config: BrokerConfig,
        node: Node,
        membership: Membership,
        on_change: Callable[[], None],
    ) -> None:
        self.began_empty = not node.log_id
        self._node = node
        self._membership = membership
        self._on_change = on_change
        self._own_addresses = config.addresses
        self._process_id = 0
        self._durable = node.hard_state
        # A start that was refused has added an epoch to the log, which must not count.
        served_until = node.store.state.epochs.end_of(node.hard_state.served_epoch)
        self._opened_end = node.store.log.end if served_until is None else served_until
        self._note_end_at_tick = 0
        self._started = False
        self._verdicts: dict[str, Verdict] = {}
        self._errors: dict[str, KeelError] = {}
        self._ever_accepted: set[str] = set()

    def begin(self, namesrvs: Iterable[str]) -> None:
        self._process_id = self._node.random.getrandbits(63)
        self._verdicts = dict.fromkeys(namesrvs, Verdict.UNASKED)

    def claim(self, namesrv: str) -> BrokerEvidence:
        node = self._node
        store = node.store
        if node.persisted:  # An epoch that a crash could undo would make the folder look stale.
            self._durable = node.hard_state
        since_ms = node.hard_state.registered_ms.get(namesrv, 0)
        addresses = [it.address for it in node.configuration.members.values() if it.address]
        return BrokerEvidence(
            process_id=self._process_id,
            log_id=node.log_id,
            where=", ".join(sorted(addresses or self._own_addresses))[:_MAX_WHERE_LENGTH],
            catalog_version=store.state.topics.catalog_version,
            members=self._membership.members(),
            served_epoch=self._durable.served_epoch,
            # A copy may have all of the log, and lack only the note that came after it.
            served_end=max(self._durable.served_end, self._opened_end),
            since_ms=since_ms,
            is_new=not since_ms or store.scheduler.now_ms() - since_ms < _NEW_FOR_MS,
            was_accepted=self._started and namesrv in self._ever_accepted,
        )

    def any_says(self, verdict: Verdict) -> bool:
        return verdict in self._verdicts.values()

    def accepted_by(self, namesrv: str) -> None:
        self._verdicts[namesrv] = Verdict.ACCEPTED
        self._ever_accepted.add(namesrv)
        self._note_registration()
        self._on_change()

    def failed_at(self, namesrv: str, error: KeelError) -> None:
        self._errors[namesrv] = error
        if "refused" in error.details:
            self._verdicts[namesrv] = Verdict.REFUSED
        elif "contested" in error.details:
            self._verdicts[namesrv] = Verdict.WAIT
        else:
            self._verdicts[namesrv] = Verdict.UNREACHABLE
        self._on_change()

    def refusal(self) -> KeelError | None:
        """Return why this broker must stop, if it must."""
        refusing = self._saying(Verdict.REFUSED)
        accepting = self._saying(Verdict.ACCEPTED)
        if not self._started:
            accepting = [each for each in accepting if each in self._node.hard_state.registered_ms]
        for namesrv in refusing:
            is_copy = self._errors[namesrv].details["refused"] == "copy"
            is_tie = len(refusing) == len(accepting)
            if len(refusing) > len(accepting) or (is_copy and (is_tie or not self._started)):
                return self._refusal_by(namesrv)
        return None

    def finish_start(self) -> None:
        """Raise unless this broker may serve."""
        if error := self.refusal():
            raise error
        if waiting := self._saying(Verdict.WAIT):
            raise self._refusal_by(waiting[0])
        self._started = True
        self._note_registration()

    @property
    def started(self) -> bool:
        return self._started

    @property
    def unconfirmed(self) -> bool:
        """Whether it has NameServers, and none has accepted this process."""
        return bool(self._verdicts) and not self._ever_accepted

    def _saying(self, verdict: Verdict) -> list[str]:
        return [namesrv for namesrv, said in self._verdicts.items() if said is verdict]

    def _refusal_by(self, namesrv: str) -> KeelError:
        return InvalidArgument(f"the NameServer {namesrv} refuses it: {self._errors[namesrv]}")

    def _note_registration(self) -> None:
        node = self._node
        if not self._started or not self._ever_accepted:
            return
        known = node.hard_state.registered_ms
        registered_ms = {
            namesrv: known.get(namesrv) or node.store.scheduler.now_ms()
            for namesrv in self._verdicts
            if namesrv in known or namesrv in self._ever_accepted
        }
        served = {}
        if node.config.mode == "none" and node.ticks >= self._note_end_at_tick:
            self._note_end_at_tick = node.ticks + _NOTE_END_EVERY_TICKS
            end = max(node.hard_state.served_end, node.store.log.end)
            served = {"served_epoch": node.epoch, "served_end": end}
        node.persist(registered_ms=registered_ms, **served)
