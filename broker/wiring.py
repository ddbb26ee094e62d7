"""A whole broker but for its sockets, threads and clock, which a server or a simulator adds."""

from collections.abc import Callable
from random import Random

from keelmq.broker.admin.cluster import ClusterHandlers
from keelmq.broker.admin.members import MemberHandlers
from keelmq.broker.archiving.service import ArchiveService
from keelmq.broker.catalog.service import CatalogService
from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.core.reads import Reads
from keelmq.broker.core.scheduler import BrokerScheduler, sleep
from keelmq.broker.core.stats import Stats
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.core.writes import Writes
from keelmq.broker.credentials import Dialer
from keelmq.broker.groups.admin import GroupAdminHandlers
from keelmq.broker.groups.external import ExternalGroupHandlers
from keelmq.broker.groups.service import GroupService
from keelmq.broker.groups.unstored_starts import UnstoredStarts
from keelmq.broker.lookup.handlers import LookupHandlers
from keelmq.broker.messages.pull import PullHandlers
from keelmq.broker.messages.send import SendHandler
from keelmq.broker.pending.dead_letters import DeadLetterQueues
from keelmq.broker.pending.service import PendingService
from keelmq.broker.replication.node import Network, Node
from keelmq.broker.replication.replica import Replica
from keelmq.broker.replication.startup import open_replica
from keelmq.broker.share.service import ShareService
from keelmq.broker.store.archive.backend import Backend
from keelmq.broker.store.disk import Disk
from keelmq.broker.store.hard_state import HardState
from keelmq.broker.store.housekeeping import TICK_MS, Housekeeping
from keelmq.broker.store.reindex import Reindexer
from keelmq.broker.store.store import Store
from keelmq.protocol.errors import StorageError
from keelmq.protocol.rpc.connection import Handlers

_START_TIMEOUT_MS = 60_000
_HAND_OVER_TIMEOUT_MS = 4000
_SUCCESSOR_TIMEOUT_MS = 500
_FLUSH_TIMEOUT_MS = 10_000
_POLL_MS = 2


class BrokerCore:
    """Owns one broker's store, replica and features, and passes events between them.

    It reaches the world only through what it is given, so a seeded `random` and fakes for the rest
    make a run repeatable. Its owner does this, in order:

    1. It calls `open`. From then on it calls `tick` every `TICK_MS`, gives requests to `handlers`,
       and gives the peers' messages to `replica`.
    2. It awaits `join_cluster`, unless it runs without NameServers.
    3. It awaits `shut_down` if the stop is a clean one, and `leave_cluster` in any case.
    4. It closes `store`.
    """

    def __init__(
        self,
        config: BrokerConfig,
        disk: Disk,
        scheduler: BrokerScheduler,
        network: Network,
        dialer: Dialer,
        random: Random,
        archive: Backend | None = None,
    ) -> None:
        self.config = config
        self.scheduler = scheduler
        self.store = Store(disk, scheduler, config.store, archive)
        self.topics = TopicLookup(self.store)
        self.stats = Stats()
        self._network = network
        self._dialer = dialer
        self._random = random

    def open(self, new_node_id: int) -> None:
        """Recover the store and wire the features. Only a new data folder takes `new_node_id`."""
        config = self.config
        new = HardState(
            node_id=new_node_id,
            cluster=config.cluster,
            name=config.broker_group,
            broker_id=config.replication.me,
        )
        hard_state = open_replica(self.store, new, config.replication)
        node = Node(self.store, hard_state, config.replication, self._network, self._random)
        self.reindexer = Reindexer(self.store)
        self.replica = Replica(node, self.reindexer)
        self._housekeeping = Housekeeping(self.store)
        self._wire_features()
        self.replica.on_role_changed = self._role_changed
        self.store.on_topics_changed = self._topics_changed
        self.store.keeper = self.archive

    def _wire_features(self) -> None:
        config = self.config
        replica = self.replica
        scheduler = self.scheduler
        topics = self.topics
        reads = self.reads = Reads(replica, scheduler, topics, self.reindexer)
        writes = self.writes = Writes(replica, topics)
        self.catalog = CatalogService(
            config, replica, scheduler, writes, self._dialer, self._random
        )
        self._unstored_starts = UnstoredStarts(config, replica, self._dialer)
        self.groups = GroupService(
            replica, topics, reads, writes, self._unstored_starts, self._random
        )
        dead_letters = DeadLetterQueues(scheduler, topics, self.catalog)
        self.shares = ShareService(
            replica, scheduler, topics, reads, writes, self.stats, self.groups, dead_letters
        )
        self.pending = PendingService(
            replica,
            scheduler,
            topics,
            reads,
            writes,
            self.stats,
            dead_letters,
            self._parking_changed,
            test_clock=config.test_clock,
        )
        self.archive = ArchiveService(
            config,
            replica,
            scheduler,
            topics,
            reads,
            writes,
            self.shares.prepare_for_retention,
            self._random,
        )
        self.handlers: Handlers = {}
        for feature in (
            SendHandler(replica, scheduler, topics, writes, self.stats),
            PullHandlers(config, replica, scheduler, topics, reads, self.stats),
            self.catalog,
            self.groups,
            GroupAdminHandlers(replica, topics, reads, writes, self.groups, self.shares),
            ExternalGroupHandlers(replica, topics, reads, writes, self.groups),
            self.shares,
            self.pending,
            self.archive,
            LookupHandlers(replica, reads, writes),
            ClusterHandlers(config, replica, scheduler, writes, self.archive),
            MemberHandlers(config, replica, writes, self._dialer),
        ):
            self.handlers |= feature.handlers()

    def tick(self) -> None:
        guarded = self.scheduler.guarded
        guarded(self._housekeeping.tick)
        guarded(self.replica.tick)
        guarded(self.groups.tick, TICK_MS)
        guarded(self.shares.tick, TICK_MS)
        guarded(self.pending.tick)
        guarded(self.archive.tick)

    def _role_changed(self) -> None:
        self.catalog.role_changed()
        self.groups.role_changed()
        self.shares.role_changed()
        self.archive.role_changed()
        self.store.watermark.wake_all()  # Waiting pulls must check the role again.

    def _topics_changed(self) -> None:
        self.catalog.topics_changed()
        self.groups.topics_changed()
        self.shares.topics_changed()
        self.stats.forget_deleted_topics(self.store.state.topics.by_id)

    def _parking_changed(self, only_group: str | None) -> None:
        self.groups.parking_changed(only_group)
        self.shares.parking_changed(only_group)

    async def join_cluster(self, namesrvs: list[str]) -> None:
        """Register with the NameServers. A broker without peers first waits until it can write."""
        if self.replica.config.mode == "none":
            await self._wait_until(self._leads_alone, _START_TIMEOUT_MS)
        if self.store.failure is not None:
            raise self.store.failure
        await self.catalog.start(namesrvs)

    async def leave_cluster(self) -> None:
        """End the tasks that `join_cluster` started, if it got that far."""
        self.archive.close()
        await self.catalog.stop()
        await self._unstored_starts.stop()

    async def shut_down(self) -> None:
        """Hand the leadership over, answer the writes under way, and flush."""
        await self._hand_over()
        await self.catalog.registration.stop()
        await self._flush_for_shutdown()

    def _leads_alone(self) -> bool:
        if problem := self.replica.node.problem:
            raise StorageError(problem)
        return self.replica.leading and self.store.stable_position == self.store.log.end

    async def _hand_over(self) -> None:
        replica = self.replica
        self.scheduler.guarded(replica.begin_shutdown)
        await self._wait_until(lambda: replica.ready_to_stop, _HAND_OVER_TIMEOUT_MS)
        if replica.config.is_raft and replica.leader is None:
            # The election may need this broker's vote, and its clients ask it who leads now.
            await self._wait_until(lambda: replica.leader_id is not None, _SUCCESSOR_TIMEOUT_MS)
        self.scheduler.guarded(replica.stop)

    async def _flush_for_shutdown(self) -> None:
        store = self.store
        node = self.replica.node

        def flush_and_check() -> bool:
            if store.replaying:
                return False
            store.flusher.flush()
            self._housekeeping.checkpoint_indexes()
            return store.flusher.position == store.log.end and not self._housekeeping.busy

        await self._wait_until(flush_and_check, _FLUSH_TIMEOUT_MS)
        if store.flusher.position < store.log.end:
            raise store.failure or StorageError("the disk did not finish flushing in time")
        node.persist(unflushed=False)
        await self._wait_until(lambda: node.persisted, _FLUSH_TIMEOUT_MS)

    async def _wait_until(self, condition: Callable[[], bool], timeout_ms: int) -> None:
        """Return when the condition is true, the store has failed or the time is up."""
        deadline_ms = self.scheduler.monotonic_ms() + timeout_ms
        while (
            self.store.failure is None
            and not condition()
            and self.scheduler.monotonic_ms() < deadline_ms
        ):
            await sleep(self.scheduler, _POLL_MS)
