"""The right that each command needs. A command that is not listed here is refused."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Protocol

from keelmq.daemon.auth.rights import Rights, TopicRight
from keelmq.protocol.commands import (
    cluster,
    gateways,
    groups,
    lookup,
    messages,
    pending,
    replication,
    routes,
    share,
    topics,
    waiting,
)
from keelmq.protocol.errors import PermissionDenied
from keelmq.protocol.wire_model import Request

_MAX_TOPICS_NAMED = 1024
_VERBS = {"produce": "produce to", "consume": "consume from", "admin": "administer"}


class NameLookup(Protocol):
    """Gives the topics that a request refers to only by id or by group. A broker has one."""

    def topic_name(self, topic_id: int) -> str | None: ...

    def topics_of_group(self, group: str) -> Iterable[int]: ...


class Principal:
    """The token behind a connection. Each method raises `PermissionDenied` if it lacks a right."""

    def __init__(self, name: str, rights: Rights, names: NameLookup | None) -> None:
        self.name = name
        self.rights = rights
        self.names = names
        # This caches the matching of patterns. It has at most three entries for each topic.
        self._allowed: set[tuple[TopicRight, str]] = set()

    def require_any_right(self) -> None:
        if self.rights.is_empty:
            self._deny("do anything")

    def require_broker(self) -> None:
        if not self.rights.cluster:
            self._deny("act as a broker, which takes the cluster's own token")

    def require_cluster_admin(self) -> None:
        if not self.rights.runs_cluster:
            self._deny("steer the cluster, which takes the admin right on *")

    def require_visible(self, topic: str | None) -> None:
        self.require_any_right()
        if topic is not None and not self.rights.sees_topic(topic):
            self._deny(f"use topic {topic!r}", topics=[topic])

    def require_visible_id(self, topic_id: int) -> None:
        self.require_visible(self.names.topic_name(topic_id) if self.names else None)

    def require(self, right: TopicRight, topic: str) -> None:
        if not self.rights.allows(right, topic):
            self._deny_topics(right, [topic])

    def require_on_ids(
        self, right: TopicRight, topic_ids: Iterable[int], group: str | None = None
    ) -> None:
        """An id that names no topic is left for the handler to report."""
        if not getattr(self.rights, right):
            self._deny(f"{_VERBS[right]} any topic")
        denied = []
        for topic_id in set(topic_ids):
            name = self.names.topic_name(topic_id) if self.names else None
            if name is not None and (right, name) not in self._allowed:
                if self.rights.allows(right, name):
                    self._allowed.add((right, name))
                else:
                    denied.append(name)
        if denied:
            self._deny_topics(right, sorted(denied))
        if group is not None:
            self.require_group(group)

    def require_group(self, group: str) -> None:
        self.require_any_right()
        if not self.rights.allows("groups", group):
            self._deny(f"use group {group!r}", group=group)

    def _deny_topics(self, right: TopicRight, names: list[str]) -> NoReturn:
        self._deny(f"{_VERBS[right]} topic {names[0]!r}", topics=names[:_MAX_TOPICS_NAMED])

    def _deny(self, action: str, **details: object) -> NoReturn:
        raise PermissionDenied(f"token {self.name!r} may not {action}", details=details)


Rule = Callable[[Principal, Any], None]


def _send(principal: Principal, request: messages.Send) -> None:
    principal.require_on_ids("produce", [batch.topic_id for batch in request.batches])
    for deferral in request.holds or ():
        if deferral is not None and deferral.group is not None:
            principal.require_group(deferral.group)


def _get_topic(principal: Principal, request: topics.GetTopic) -> None:
    principal.require_visible(request.name)
    if request.auto_create:
        principal.require("produce", request.name)


def _get_group_offsets(principal: Principal, request: groups.GetGroupOffsets) -> None:
    principal.require_group(request.group)
    principal.require_visible_id(request.topic_id)


def _delete_group(principal: Principal, request: groups.DeleteGroup) -> None:
    topic_ids = principal.names.topics_of_group(request.group) if principal.names else ()
    principal.require_on_ids("admin", topic_ids, request.group)


def _on_its_topic(right: TopicRight) -> Rule:
    """Require the right on the request's topic, and the use of its group if it names one."""
    return lambda principal, request: principal.require_on_ids(
        right, [request.topic_id], getattr(request, "group", None)
    )


def _on_its_topic_if_any(right: TopicRight) -> Rule:
    """Without a topic, the handler covers only those on which the token has the right."""
    return lambda principal, request: principal.require_on_ids(
        right, filter(None, [request.topic_id]), getattr(request, "group", None)
    )


def _on_each(right: TopicRight, field: str) -> Rule:
    """Require the right on the topic of each item in a field, and the use of the group."""

    def rule(principal: Principal, request: Any) -> None:
        principal.require_on_ids(
            right, [item.topic_id for item in getattr(request, field)], request.group
        )

    return rule


def _join(principal: Principal, request: groups.JoinGroup) -> None:
    named = [topic.topic_id for topic in request.topics]
    named += [claim.topic_id for claim in request.claims]
    principal.require_on_ids("consume", named, request.group)


def _join_share(principal: Principal, request: share.JoinShare) -> None:
    named = [topic.topic_id for topic in request.topics]
    named += [claim.span.topic_id for claim in request.claims]
    principal.require_on_ids("consume", named, request.group)


def _resend(principal: Principal, request: pending.Resend) -> None:
    origins = (letter.topic_id for letter in request.letters)
    principal.require_on_ids("admin", [request.topic_id, *origins], request.group)
    if published := [letter.topic_id for letter in request.letters if letter.offset is None]:
        principal.require_on_ids("produce", published)


def _all(commands: Iterable[type[Request]], rule: Rule) -> dict[type[Request], Rule]:
    return dict.fromkeys(commands, rule)


RULES: dict[type[Request], Rule] = {
    # The handlers of these four leave out the topics and groups that the token cannot see.
    **_all(
        [routes.GetRoutes, routes.GetRouteChanges, topics.ListTopics, groups.ListGroups],
        lambda principal, _: principal.require_any_right(),
    ),
    cluster.GetStatus: lambda principal, _: principal.require_any_right(),
    topics.GetTopic: _get_topic,
    **_all(
        [messages.GetOffsets, pending.GetResent, topics.GetRetention],
        lambda principal, request: principal.require_visible_id(request.topic_id),
    ),
    groups.GetGroup: lambda principal, request: principal.require_group(request.group),
    groups.GetGroupOffsets: _get_group_offsets,
    lookup.GetProgress: lambda principal, request: principal.require_visible_id(request.topic_id),
    # Producers send these.
    messages.Send: _send,
    # The handler checks the topics, which only the broker's state knows.
    messages.CloseProducer: lambda principal, _: principal.require_on_ids("produce", ()),
    **_all([pending.EndTransaction, pending.CancelDelayed], _on_its_topic("produce")),
    pending.AwaitChecks: lambda principal, request: principal.require_on_ids(
        "produce", (), request.group
    ),
    pending.RunCheck: lambda principal, request: principal.require_on_ids(
        "produce", (request.topic_id,), request.group
    ),
    # Consumers send these.
    messages.Pull: _on_each("consume", "cursors"),
    **_all(
        [
            lookup.FindMessages,
            lookup.FindArchived,
            waiting.ListRetries,
            waiting.ListDelayed,
            waiting.ListTransactions,
        ],
        _on_its_topic_if_any("consume"),
    ),
    groups.JoinGroup: _join,
    share.JoinShare: _join_share,
    # These act only on what the connection's join was allowed.
    **_all(
        [
            groups.SyncGroup,
            groups.LeaveGroup,
            share.Receive,
            share.UpdateLeases,
            share.Nack,
            share.LeaveShare,
        ],
        lambda principal, _: principal.require_on_ids("consume", ()),
    ),
    **_all([groups.CommitOffsets, gateways.CommitExternal], _on_each("consume", "offsets")),
    gateways.CoordinateGroup: lambda principal, request: principal.require_on_ids(
        "consume", (), request.group
    ),
    pending.Settle: _on_each("consume", "settlements"),
    **_all([pending.ListLines, pending.TakeParked], _on_its_topic("consume")),
    # Administrators send these.
    **_all(
        [topics.CreateTopic, topics.UpdateTopic, topics.DeleteTopic],
        lambda principal, request: principal.require("admin", request.name),
    ),
    groups.ResetOffsets: _on_its_topic("admin"),
    groups.DeleteGroup: _delete_group,
    pending.Resend: _resend,
    waiting.RetryNow: _on_its_topic_if_any("admin"),
    waiting.Dismiss: _on_its_topic("admin"),
    **_all(
        [
            cluster.TransferLeader,
            cluster.AddReplica,
            cluster.RemoveReplica,
            cluster.Promote,
            cluster.SetReadOnly,
            cluster.PlanTrim,
            cluster.TrimLog,
            routes.ForgetBrokerGroup,
            pending.AdvanceClock,
        ],
        lambda principal, _: principal.require_cluster_admin(),
    ),
    # Clients give their tokens to a listed gateway, so not anyone may list one.
    gateways.AnnounceGateway: lambda principal, _: principal.require_broker(),
    # Only brokers send these.
    **_all(
        [
            routes.Heartbeat,
            routes.RegisterTopics,
            topics.JoinCatalog,
            topics.WatchTopics,
            topics.OfferTopics,
            groups.StoreStarts,
            pending.ProvideQueue,
            replication.Introduce,
            *replication.PEER_MESSAGES,
        ],
        lambda principal, _: principal.require_broker(),
    ),
}
