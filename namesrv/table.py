"""The route table: the live brokers, each broker group's leader, and each topic's queues."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from keelmq.namesrv.record import ClusterRecord, Standing
from keelmq.protocol.commands.routes import BrokerRoute, GetRoutes, Heartbeat, RegisterTopics
from keelmq.protocol.commands.topics import TopicLayout, first_page
from keelmq.protocol.errors import Busy, InvalidArgument, Unavailable
from keelmq.protocol.journal import Journal
from keelmq.protocol.limits import MAX_FRAME_HEADER_BYTES, MAX_NAME_LENGTH
from keelmq.protocol.names import DEFAULT_CLUSTER
from keelmq.protocol.units import MIB

log = logging.getLogger("keelmq.namesrv")

# Every reply lists all brokers beside a page of topics, and must fit in one frame's header.
MAX_BROKERS_BYTES = MAX_FRAME_HEADER_BYTES // 2
MAX_TOPICS_BYTES = 512 * MIB
MAX_CLUSTERS_REMEMBERED = 1000


class Contested(Unavailable):
    """Another process has the broker's place. If that one answers now, the `refusal` stands."""

    def __init__(self, holder_connection_id: int, refusal: InvalidArgument) -> None:
        super().__init__(f"unless it has just died, {refusal}", details={"contested": True})
        self.holder_connection_id = holder_connection_id
        self.refusal = refusal


class BrokerKey(NamedTuple):
    cluster: str
    name: str
    broker_id: int

    def __str__(self) -> str:
        return f"broker {self.name!r} id {self.broker_id} of cluster {self.cluster!r}"


@dataclass
class _Topics:
    """One broker's topics. They are a whole set, or the pages that have come so far."""

    digest: int | None = None
    layouts: dict[str, TopicLayout] = field(default_factory=dict)
    pages: int = 0
    size_bytes: int = 0
    base_digest: int | None = None  # The pages have only the changes to the set of this digest.
    removed: set[str] = field(default_factory=set)

    def apply(self, changes: "_Topics") -> None:
        for name in changes.removed | changes.layouts.keys():
            if old := self.layouts.pop(name, None):
                self.size_bytes -= _layout_bytes(old)
        self.layouts.update(changes.layouts)
        self.size_bytes += sum(map(_layout_bytes, changes.layouts.values()))
        self.digest = changes.digest


@dataclass(eq=False)
class _LiveBroker:
    heartbeat: Heartbeat  # the latest
    connection_id: int
    standing: Standing
    silent_ticks: int = 0
    topics: _Topics = field(default_factory=_Topics)
    incoming: _Topics = field(default_factory=_Topics)

    @property
    def route(self) -> BrokerRoute:
        return self.heartbeat.broker


class RouteTable:
    """Owns what the live brokers have reported, and the routes that are published from that.

    It does no I/O and counts time in ticks. A broker is registered on one connection, and later
    connections have higher ids. Its topics are published only once their last page has come.
    No live broker contradicts its cluster's record, and no two are rivals for one place.
    `revision` rises when, and only when, a lookup could get a new answer.
    """

    def __init__(self, timeout_ticks: int, max_topics_bytes: int = MAX_TOPICS_BYTES) -> None:
        self._changes = Journal[tuple[str, str]]()  # A key is a topic's cluster and name.
        self._timeout_ticks = timeout_ticks
        self._max_topics_bytes = max_topics_bytes
        # These two are keyed by cluster and name.
        self._topics: dict[tuple[str, str], TopicLayout] = {}
        self._broker_groups: dict[tuple[str, str], list[BrokerRoute]] = {}
        self._clusters: dict[str, set[str]] = {}
        self._live: dict[BrokerKey, _LiveBroker] = {}
        self._by_connection: dict[int, BrokerKey] = {}
        self._records: dict[str, ClusterRecord] = {}
        # For one timeout after the start, brokers that outlived the last NameServer may yet come.
        self._ticks_until_settled = timeout_ticks
        self._processes_seen: set[int] = set()  # until then

    @property
    def revision(self) -> int:
        return self._changes.revision

    @property
    def topic_count(self) -> int:
        return len(self._topics)

    def broker_group_sizes(self) -> dict[tuple[str, str], int]:
        """Count the live brokers of each broker group, by its cluster and name."""
        return {key: len(routes) for key, routes in self._broker_groups.items()}

    def broker_on(self, connection_id: int) -> BrokerKey | None:
        return self._by_connection.get(connection_id)

    def topics_digest_on(self, connection_id: int) -> int | None:
        return self._live[self._by_connection[connection_id]].topics.digest

    def topics_changed_since(self, revision: int, cluster: str) -> list[str] | None:
        """Return None if brokers have changed too, or if the revision is too old to tell."""
        keys = self._changes.since(revision)
        return None if keys is None else [name for home, name in keys if home == cluster]

    def heartbeat(self, connection_id: int, heartbeat: Heartbeat) -> bool:
        """Register or refresh a broker. Return whether it should send its topics."""
        route = heartbeat.broker
        key = BrokerKey(route.cluster, route.name, route.broker_id)
        if self._by_connection.get(connection_id, key) != key:
            raise InvalidArgument(
                f"this connection belongs to {self._by_connection[connection_id]}, not {key}"
            )
        standing = self._admit(key, connection_id, heartbeat)
        live = self._live.get(key)
        changed = live is None or live.route != route
        if live is None:
            live = self._live[key] = _LiveBroker(heartbeat, connection_id, standing)
        elif live.connection_id != connection_id:
            del self._by_connection[live.connection_id]
            # Its old topics keep being served until the new ones are in.
            live.topics.digest = None
            live.incoming = _Topics()
            live.connection_id = connection_id
        self._by_connection[connection_id] = key
        live.heartbeat = heartbeat
        live.standing = standing.joined(live.standing)
        live.silent_ticks = 0
        self._learn(live)
        if changed:
            self._publish_broker_group(key.cluster, key.name)
        return live.topics.digest != heartbeat.topics_digest

    def record_of(self, cluster: str) -> ClusterRecord:
        return self._records.get(cluster) or ClusterRecord()

    def forget(self, cluster: str | None, name: str) -> bool:
        """Free the name of a broker group that is down. Return whether it was on record."""
        remembered = [each for each, record in self._records.items() if record.catalog]
        cluster = cluster or _default_cluster(remembered)
        for live in self._brokers_of(cluster):
            if live.route.name == name and live.route.catalog:
                raise InvalidArgument(
                    f"broker group {name!r} is running at {live.route.addresses[0]}: only one "
                    "that has stopped can be forgotten"
                )
        known = self.record_of(cluster).forget(name)
        self._publish_cluster(cluster)
        return known

    def register_topics(self, connection_id: int, page: RegisterTopics) -> None:
        if connection_id not in self._by_connection:
            raise Unavailable("no broker is registered on this connection: send a heartbeat first")
        live = self._live[self._by_connection[connection_id]]
        live.silent_ticks = 0
        # A refused page discards those before it.
        incoming = live.incoming
        live.incoming = _Topics()
        if page.page == 0:
            incoming = _Topics(page.topics_digest, base_digest=page.base_digest)
        elif (page.topics_digest, page.page) != (incoming.digest, incoming.pages):
            raise InvalidArgument(f"page {page.page} of topics is out of turn: start again from 0")
        if incoming.base_digest not in (None, live.topics.digest):
            raise InvalidArgument("these changes are to topics that the NameServer lacks: send all")
        incoming.size_bytes += sum(map(_layout_bytes, page.topics))
        others = (other for other in self._live.values() if other is not live)
        used_bytes = sum(other.topics.size_bytes + other.incoming.size_bytes for other in others)
        if incoming.base_digest is not None:
            used_bytes += live.topics.size_bytes
            # Only names that it has are kept, which bounds them. Their room is as good as free.
            for name in (live.topics.layouts.keys() & page.removed) - incoming.removed:
                incoming.removed.add(name)
                incoming.size_bytes -= _layout_bytes(live.topics.layouts[name])
        if used_bytes + incoming.size_bytes > self._max_topics_bytes:
            raise Busy("the NameServer's topic table is full: delete topics that are not in use")
        incoming.layouts.update((layout.name, layout) for layout in page.topics)
        incoming.pages += 1
        if not page.last:
            live.incoming = incoming
        elif incoming.base_digest is None:
            old = live.topics.layouts
            live.topics = incoming
            names = old.keys() | incoming.layouts.keys()
            changed = (name for name in names if old.get(name) != incoming.layouts.get(name))
            self._publish_topics(live.route.cluster, changed)
        else:
            live.topics.apply(incoming)
            self._publish_topics(live.route.cluster, incoming.removed | incoming.layouts.keys())

    def disconnect(self, connection_id: int) -> BrokerKey | None:
        """Remove the broker that registered on this connection, if there is one, and return it."""
        key = self._by_connection.pop(connection_id, None)
        if key is not None:
            gone = self._live.pop(key)
            self._publish_broker_group(key.cluster, key.name)
            self._publish_topics(key.cluster, gone.topics.layouts)
        return key

    def tick(self) -> list[BrokerKey]:
        """Remove the brokers that have been silent for too long, and return them."""
        if self._ticks_until_settled:
            self._ticks_until_settled -= 1
        else:
            self._processes_seen.clear()
        expired = []
        for key, live in list(self._live.items()):
            live.silent_ticks += 1
            if live.silent_ticks > self._timeout_ticks:
                self.disconnect(live.connection_id)
                expired.append(key)
        return expired

    @property
    def default_cluster(self) -> str:
        return _default_cluster(sorted(self._clusters))

    def lookup(self, names: list[str], cluster: str | None = None) -> GetRoutes.Reply:
        clusters = sorted(self._clusters)
        cluster = cluster or self.default_cluster
        known = [index for index, name in enumerate(names) if (cluster, name) in self._topics]
        page = first_page(self._topics[cluster, names[index]] for index in known)
        broker_groups = sorted(self._clusters.get(cluster, ()))
        brokers = [route for name in broker_groups for route in self._broker_groups[cluster, name]]
        # The client asks again for the names from the first one that did not fit.
        answered = known[len(page)] if len(page) < len(known) else len(names)
        return GetRoutes.Reply(clusters=clusters, brokers=brokers, topics=page, answered=answered)

    def _admit(self, key: BrokerKey, connection_id: int, heartbeat: Heartbeat) -> Standing:
        """Raise unless the broker may be registered, and remove the rivals that it displaces."""
        claim = heartbeat.claim
        live = self._live.get(key)
        is_back = claim is not None and claim.was_accepted and self._ticks_until_settled > 0
        is_unseen = claim is not None and claim.process_id not in self._processes_seen
        standing = Standing.of(claim, outlived_namesrv=is_back and is_unseen)
        rivals = []
        if live is None or not _is_same_process(heartbeat, live.heartbeat):
            namesakes = (it for it in self._brokers_of(key.cluster) if it.route.name == key.name)
            rivals = [it for it in namesakes if _are_rivals(heartbeat, it.heartbeat)]
        elif connection_id < live.connection_id:
            raise Unavailable(f"{key} has since registered over a newer connection")
        live_logs = self._live_logs(key.cluster, without=rivals)
        record = self.record_of(key.cluster)
        record.check(heartbeat, standing, live_logs)
        known = record.members.get(key.name)
        for rival in rivals:
            if not _displaces(heartbeat, standing, rival, known.log_id if known else 0):
                self._check_is_dead(rival, heartbeat)
        if live is None or live.route != heartbeat.broker:
            self._check_room(key, heartbeat.broker)
        for rival in rivals:
            self._evict(rival, f"the broker at {heartbeat.broker.addresses[0]} takes its place")
        if claim is not None and self._ticks_until_settled:
            self._processes_seen.add(claim.process_id)
        return standing

    def _check_is_dead(self, holder: _LiveBroker, heartbeat: Heartbeat) -> None:
        """A power cut closes no socket, so a restart looks like a copy until the holder answers."""
        claim = heartbeat.claim
        problem = _in_use(heartbeat, holder.heartbeat)
        is_copy = _log_id(heartbeat) == _log_id(holder.heartbeat)
        refusal = InvalidArgument(problem, details={"refused": "copy" if is_copy else "in_use"})
        if claim is None or claim.was_accepted:
            raise refusal
        in_its_place = holder.route.addresses == heartbeat.broker.addresses
        if not in_its_place or holder.silent_ticks <= self._timeout_ticks // 4:
            raise Contested(holder.connection_id, refusal)

    def _learn(self, live: _LiveBroker) -> None:
        """Add a broker's word to the record, and remove the brokers that then contradict it."""
        cluster = live.route.cluster
        record = self._records.setdefault(cluster, ClusterRecord())
        if len(self._records) > MAX_CLUSTERS_REMEMBERED:
            gone = (each for each in self._records if each not in (cluster, *self._clusters))
            self._records.pop(next(gone, ""), None)
        before = record.cluster_id, record.catalog, dict(record.members)
        record.learn(live.heartbeat, live.standing)
        if before != (record.cluster_id, record.catalog, record.members):
            live_logs = self._live_logs(cluster, without=[])
            for other in self._brokers_of(cluster):
                if objection := record.objection(other.heartbeat, live_logs):
                    self._evict(other, objection)
            self._publish_cluster(cluster)

    def _evict(self, live: _LiveBroker, reason: str) -> None:
        log.warning("removed %s: %s", self.disconnect(live.connection_id), reason)

    def _brokers_of(self, cluster: str) -> list[_LiveBroker]:
        return [live for key, live in self._live.items() if key.cluster == cluster]

    def _live_logs(self, cluster: str, without: list[_LiveBroker]) -> set[int]:
        return {_log_id(it.heartbeat) for it in self._brokers_of(cluster) if it not in without}

    def _publish_cluster(self, cluster: str) -> None:
        for name in {live.route.name for live in self._brokers_of(cluster)}:
            self._publish_broker_group(cluster, name)

    def _check_room(self, key: BrokerKey, route: BrokerRoute) -> None:
        others = [live.route for other, live in self._live.items() if other != key]
        if sum(map(_route_bytes, [route, *others])) > MAX_BROKERS_BYTES:
            raise Busy(f"the NameServer's broker table is full, with {len(others)} brokers")

    def _publish_broker_group(self, cluster: str, name: str) -> None:
        members = sorted(key for key in self._live if (key.cluster, key.name) == (cluster, name))
        routes = [self._live[key].route for key in members]
        # If several brokers claim to lead, the one with the highest epoch does.
        claims = (route for route in routes if route.leader)
        leader = max(claims, key=lambda route: route.epoch, default=None)
        record = self.record_of(cluster)
        # From these an empty broker group learns that it is not the first, even while it is alone.
        remembered = {
            "catalog": record.catalog,
            "cluster_id": record.cluster_id,
            "replaced_id": record.replaced_id,
        }
        routes = [
            route.model_copy(update=remembered | {"leader": route is leader}) for route in routes
        ]
        if routes != self._broker_groups.get((cluster, name)):
            self._changes.note_all()
        if routes:
            self._broker_groups[cluster, name] = routes
            self._clusters.setdefault(cluster, set()).add(name)
        else:
            del self._broker_groups[cluster, name]
            self._clusters[cluster].remove(name)
            if not self._clusters[cluster]:
                del self._clusters[cluster]

    def _publish_topics(self, cluster: str, names: Iterable[str]) -> None:
        reports = [
            live.topics.layouts for key, live in self._live.items() if key.cluster == cluster
        ]
        for name in names:
            layouts = (report[name] for report in reports if name in report)
            # The id breaks a tie, so that every NameServer gives the same answer.
            best = max(layouts, key=lambda layout: (layout.version, layout.topic_id), default=None)
            if best != self._topics.get((cluster, name)):
                self._changes.note((cluster, name))
                if best is None:
                    del self._topics[cluster, name]
                else:
                    self._topics[cluster, name] = best


def _default_cluster(clusters: list[str]) -> str:
    return clusters[0] if len(clusters) == 1 else DEFAULT_CLUSTER


def _log_id(heartbeat: Heartbeat) -> int:
    return heartbeat.claim.log_id if heartbeat.claim else 0


def _is_same_process(one: Heartbeat, other: Heartbeat) -> bool:
    """The first release names no process, and there the data folder has to do."""
    if one.claim is None or other.claim is None:
        return one.node_id == other.node_id
    return one.claim.process_id == other.claim.process_id


def _are_rivals(new: Heartbeat, holder: Heartbeat) -> bool:
    """Two brokers of one name exclude each other if they share an id, or if one runs alone."""
    if new.broker.broker_id == holder.broker.broker_id:
        return not _is_same_process(new, holder)
    if new.broker.mode == "none":
        return bool(_log_id(holder)) or holder.broker.mode == "none" or not _log_id(new)
    return holder.broker.mode == "none" and bool(_log_id(new))


def _displaces(new: Heartbeat, standing: Standing, holder: _LiveBroker, log_on_record: int) -> bool:
    old = holder.heartbeat
    if new.claim is None or old.claim is None:
        return standing.outranks(holder.standing)
    if standing.outlived_namesrv and holder.standing.outlived_namesrv:
        if new.node_id == old.node_id:  # The one that started later has taken the other's place.
            return new.claim.served_epoch > old.claim.served_epoch
    elif standing.outlived_namesrv:
        return True
    is_replica = old.broker.mode != "none" and old.claim.where == new.claim.where
    if is_replica or not new.claim.log_id:
        return False
    if not old.claim.log_id and new.claim.log_id == log_on_record:
        return True
    is_other_log = (new.claim.log_id, new.broker.mode) != (old.claim.log_id, old.broker.mode)
    is_backup = old.broker.mode == "none" and new.node_id != old.node_id
    return (is_other_log or is_backup) and standing.outranks(holder.standing)


def _in_use(new: Heartbeat, holder: Heartbeat) -> str:
    route = new.broker
    incumbent = holder.broker
    running = (
        f"another broker with --id {incumbent.broker_id} and --name {incumbent.name} of cluster "
        f"{incumbent.cluster!r} is running at {incumbent.addresses[0]}"
    )
    if incumbent.broker_id != route.broker_id:
        return (
            f"{running} with --replication {incumbent.mode or 'unknown'}, and this one at "
            f"{route.addresses[0]} has {route.mode}: give all of a group's brokers the same "
            "--replication and --peers, or give this one another --name"
        )
    if new.node_id == holder.node_id:
        return (
            f"{running}, and the data folder of this one at {route.addresses[0]} is a copy of its "
            "folder, or the original: only one of the two may ever run"
        )
    return (
        f"{running} with another data folder than this one at {route.addresses[0]}: stop that "
        "one, or give this one another --name or --id"
    )


def _route_bytes(route: BrokerRoute) -> int:
    """Return an upper bound for its size on the wire."""
    texts = [route.cluster, route.name, *route.addresses]
    return 256 + MAX_NAME_LENGTH + len(route.mode) + sum(map(len, texts))


def _layout_bytes(layout: TopicLayout) -> int:
    """Estimate its size in memory."""
    return 1024 + 8 * layout.queues + sum(64 + len(name) for name in layout.brokers)
