"""The catalog's side: changing topics, and serving the changes to the other broker groups."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from keelmq.broker.catalog.directory import Directory
from keelmq.broker.catalog.layouts import homes_of, renamed_for_conflict, with_homes
from keelmq.broker.catalog.membership import Membership
from keelmq.broker.core.scheduler import YIELD_EVERY_S, BrokerScheduler, move_on_after
from keelmq.broker.core.writes import Writes
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.changes import TopicChanged
from keelmq.broker.state.topics import (
    GUESSED,
    MAX_QUEUES,
    MAX_TOPICS,
    MAX_TOPICS_BYTES,
    Topic,
    snapshot_bytes_of,
)
from keelmq.protocol.commands.topics import (
    JoinCatalog,
    OfferTopics,
    TopicLayout,
    WatchTopics,
    first_page,
)
from keelmq.protocol.errors import Busy, InvalidArgument, Unavailable
from keelmq.protocol.rpc.connection import Call, Connection, Handlers
from keelmq.protocol.rpc.pacing import Pacer

log = logging.getLogger("keelmq.broker")

# A change waits this long at most for the followers' offers, and as long again for their copies.
_FOLLOWER_WAIT_MS = 1000


class _Follower(NamedTuple):
    broker_group: str
    copied_version: int


class CatalogLeader:
    """Owns the list of connected followers, with the version that each has copied.

    Each change to a topic takes the catalog's next version. A follower offers its topics before it
    watches, so one that is listed here has made its offers. A catalog that may have lost
    changes makes no new ones until the broker groups that may have them have made their offers.
    """

    def __init__(
        self,
        replica: Replica,
        scheduler: BrokerScheduler,
        writes: Writes,
        directory: Directory,
        membership: Membership,
    ) -> None:
        self._membership = membership
        self._have_offered: set[str] = set()
        self._replica = replica
        self._store = replica.store
        self._scheduler = scheduler
        self._writes = writes
        self._directory = directory
        self._broker_group = replica.store.options.broker_group
        self._followers: dict[Connection, _Follower] = {}
        self._changed = asyncio.Event()

    def handlers(self) -> Handlers:
        return {JoinCatalog: self._join, WatchTopics: self._watch, OfferTopics: self._take_offer}

    @property
    def version(self) -> int:
        return self._store.state.topics.catalog_version

    def check_is_catalog(self) -> None:
        """Refuse unless this broker group is the catalog, or is the one to become it."""
        first = min([self._broker_group, *(route.name for route in self._directory.live)])
        catalog = self._directory.catalog(self._store.state.topics.catalog) or first
        if catalog != self._broker_group:
            raise Unavailable(f"the cluster's topics are kept by broker group {catalog!r}")

    def change(self, topic_id: int, layout: TopicLayout | None, *, after_version: int = 0) -> None:
        """Store a topic's new layout, or delete the topic if that is None."""
        topics = self._store.state.topics
        known = topics.by_id.get(topic_id)
        if layout is not None:
            if known is None and len(topics.by_id) >= MAX_TOPICS:
                raise InvalidArgument(f"a cluster holds at most {MAX_TOPICS} topics: delete some")
            if topics.queue_count + layout.queues - (len(known.ends) if known else 0) > MAX_QUEUES:
                raise InvalidArgument(f"a cluster holds at most {MAX_QUEUES} queues: ask for fewer")
            added = snapshot_bytes_of(layout) - (snapshot_bytes_of(known.layout) if known else 0)
            if added > 0 and topics.snapshot_bytes + added > MAX_TOPICS_BYTES:
                raise InvalidArgument(
                    f"a cluster's list of topics takes at most {MAX_TOPICS_BYTES} bytes: delete "
                    "some, or use shorter names for topics and broker groups"
                )
        change = TopicChanged(
            topic_id=topic_id,
            layout=layout,
            catalog=self._broker_group,
            catalog_version=layout.version if layout else max(self.version, after_version) + 1,
        )
        self._membership.save()
        self._replica.writer().append(change)
        self._store.flusher.flush()  # A change is rare, and worth keeping even under async flush.
        self._wake_waiters()

    async def wait_for_offers(self) -> None:
        """Without the offers, a topic that was lost here could be taken for a new one."""

        def unheard() -> set[str]:
            with_topics = {route.name for route in self._directory.live if route.catalog}
            return self._followers_below(0) & with_topics

        def ahead() -> set[str]:
            return self._membership.may_be_ahead() - self._have_offered

        await self._wait_until(lambda: not unheard() and not ahead(), _FOLLOWER_WAIT_MS)
        self.check_is_catalog()
        if missing := ahead():
            raise Unavailable(
                f"the catalog {self._broker_group!r} was wiped or restored, and waits for broker "
                f"group {min(missing)!r}, which may have topics that it lacks: start that, or if "
                f"it is gone for good, run `keelmq cluster forget {min(missing)}`"
            )
        if self._store.state.topics.catalog is None and (missing := unheard()):
            raise Unavailable(
                f"broker group {self._broker_group!r} has lost its catalog of topics, and waits "
                f"for {min(missing)!r} to connect and restore it"
            )

    async def wait_for_copies(self) -> None:
        version = self.version
        await self._wait_until(lambda: not self._followers_below(version), _FOLLOWER_WAIT_MS)

    def _followers_below(self, version: int) -> set[str]:
        """Return the other live broker groups that are not known to have this version."""
        live = {route.name for route in self._directory.live if route.leader}
        followers = self._followers.values()
        current = {each.broker_group for each in followers if each.copied_version >= version}
        return live - current - {self._broker_group}

    async def _wait_until(self, condition: Callable[[], bool], timeout_ms: int) -> None:
        async with move_on_after(self._scheduler, timeout_ms):
            while not condition():
                await self._changed.wait()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _watch(self, call: Call, request: WatchTopics) -> WatchTopics.Reply:
        connection = call.connection
        assert connection.peer is not None
        is_new = connection not in self._followers
        self._followers[connection] = _Follower(connection.peer.name, request.after)
        if is_new:
            self._have_offered.add(connection.peer.name)
            connection.on_close(partial(self._followers.pop, connection))
        self._wake_waiters()
        await self._wait_until(lambda: self.version > request.after, request.wait_ms)
        self._replica.check_leading()
        state = self._store.state
        page = first_page(state.topics.layouts_by_version(request.after))
        version = self.version
        if page:
            last = page[-1].version
            # A page must not end amid equal versions, which the first release could leave.
            page = [layout for layout in page if layout.version < last]
            for layout in state.topics.layouts_by_version(last - 1):
                if layout.version > last:
                    version = last
                    break
                page.append(layout)
        deleted = state.deletions.between(request.after, version)
        await self._writes.committed()
        return WatchTopics.Reply(
            version=version, topics=page, deleted=deleted, cluster_id=self._membership.cluster_id
        )

    async def _join(self, call: Call, request: JoinCatalog) -> JoinCatalog.Reply:
        assert call.connection.peer is not None
        self._replica.check_leading()
        self.check_is_catalog()
        if not self._is_kin(request):
            raise InvalidArgument(
                f"broker group {call.connection.peer.name!r} has the data of another cluster than "
                f"the catalog {self._broker_group!r}, with which it shares no topic: correct its "
                "--namesrv or --data, or give it an empty data folder",
                details={"refused": "catalog"},
            )
        self._membership.adopt(request.cluster_id)
        is_ahead = request.catalog_version > self.version
        if is_ahead:
            self._membership.note_ahead(call.connection.peer.name)
        pacer = Pacer(YIELD_EVERY_S)
        for topic_id in request.deleted:
            await self._pause(pacer)
            state = self._store.state
            # Unless that group is ahead, a deletion that is unknown here is only too old to keep.
            if topic_id in state.topics.by_id or (is_ahead and topic_id not in state.deletions):
                self.change(topic_id, None, after_version=request.catalog_version)
        await self._writes.committed()
        return JoinCatalog.Reply()

    async def _pause(self, pacer: Pacer) -> None:
        """Let the loop run, and raise under a later leadership, which may lack what was done."""
        leader = self._replica.check_leading()
        await pacer.yield_if_due()
        if self._replica.check_leading() is not leader:
            raise Busy("the broker group's leadership has changed hands")

    def _is_kin(self, other: JoinCatalog) -> bool:
        """A log from the first release has no cluster id, but topic ids are random too."""
        state = self._store.state
        topic_ids = other.topic_ids + other.deleted
        if self._membership.is_empty:
            return True
        if other.cluster_id:
            return other.cluster_id == self._membership.cluster_id
        known = (each in state.topics.by_id or each in state.deletions for each in topic_ids)
        return not topic_ids or any(known)

    async def _take_offer(self, call: Call, request: OfferTopics) -> OfferTopics.Reply:
        self._replica.check_leading()
        self.check_is_catalog()
        assert call.connection.peer is not None
        pacer = Pacer(YIELD_EVERY_S)
        for layout in request.topics:
            await self._pause(pacer)
            try:
                if lacked := self._lacked(layout, call.connection.peer.name):
                    self._adopt(lacked)
            except InvalidArgument as error:  # It must not stop that broker group from copying.
                log.warning("cannot take up topic %s: %s", layout.name, error)
        await self._writes.committed()
        return OfferTopics.Reply()

    def _lacked(self, offered: TopicLayout, offerer: str) -> TopicLayout | None:
        """Return the layout to store, if the offered one has anything that the catalog lacks."""
        state = self._store.state
        known = state.topics.by_id.get(offered.topic_id)
        if known is None:
            return None if offered.topic_id in state.deletions else offered
        if offered.version == GUESSED or offered == known.layout:
            return None
        if known.layout.version == GUESSED:
            return offered if offered.queues >= known.layout.queues else None
        return self._merged(known, offered, offerer)

    def _merged(self, known: Topic, offered: TopicLayout, offerer: str) -> TopicLayout | None:
        """Add the queues and the retention that the catalog has lost, and give back empty ones."""
        homes = homes_of(known.layout)
        for queue, home in enumerate(homes_of(offered)):
            if queue == len(homes):
                homes.append(home)
            elif home == offerer and homes[queue] == self._broker_group and not known.ends[queue]:
                homes[queue] = home
        newest = max(known.layout, offered, key=attrgetter("version"))
        if homes == homes_of(known.layout) and newest.retention_ms == known.layout.retention_ms:
            return None
        return with_homes(newest, homes)

    def _adopt(self, layout: TopicLayout) -> None:
        topics = self._store.state.topics
        known = topics.by_id.get(layout.topic_id)
        if known is not None and known.layout.version != GUESSED:
            layout = layout.model_copy(update={"name": known.layout.name})
        namesake = topics.named_ignoring_case(layout.name)
        rival = None if namesake is known else namesake
        self._store_as_newest(renamed_for_conflict(layout) if rival else layout)
        name = topics.by_id[layout.topic_id].layout.name
        log.warning("took up another broker group's topic %s, as %s", layout.name, name)
        if rival:
            # Otherwise clients would keep the adopted topic under this name, as it is newer.
            self._store_as_newest(rival.layout)

    def _store_as_newest(self, layout: TopicLayout) -> None:
        version = max(self.version, layout.version) + 1
        self.change(layout.topic_id, layout.model_copy(update={"version": version}))
