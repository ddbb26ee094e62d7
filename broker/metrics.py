"""What a broker tells the HTTP endpoint: its health, its readiness and its metrics."""

import heapq
from collections import Counter
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from keelmq.broker import metric_definitions as metrics
from keelmq.broker.archive_metrics import ArchiveMetrics
from keelmq.broker.core.stats import TopicTraffic
from keelmq.broker.replication.leader import Leader
from keelmq.broker.state.epochs import term_of
from keelmq.broker.state.retry_queries import parked_in_lag
from keelmq.broker.store.reader import QueueReader
from keelmq.broker.wiring import BrokerCore
from keelmq.daemon.metrics.counters import Histogram
from keelmq.daemon.metrics.scrape import Scrape
from keelmq.daemon.server import Server
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.dead_letters import is_dead_letter_topic
from keelmq.protocol.errors import KeelError

MAX_SERIES = 1000  # for each metric that has a topic or a group as a label


class _TopicRow(NamedTuple):
    messages: int  # Rows are ranked by this.
    name: str
    topic_id: int  # It is unique, so a comparison never reaches `traffic`.
    traffic: TopicTraffic


class _GroupRow(NamedTuple):
    outstanding: int  # Rows are ranked by this.
    group: str
    topic: str
    lag: int
    parked: int


class _DeadLetterRow(NamedTuple):
    expiry_ratio: float  # Rows are ranked by this.
    topic: str


RowT = TypeVar("RowT", _TopicRow, _GroupRow, _DeadLetterRow)


class _LargestRows(Generic[RowT]):
    """Keeps the `MAX_SERIES` largest rows, and counts the others."""

    def __init__(self) -> None:
        self.rows: list[RowT] = []
        self.omitted = 0

    def add(self, row: RowT) -> None:
        if len(self.rows) < MAX_SERIES:
            heapq.heappush(self.rows, row)
        else:
            heapq.heappushpop(self.rows, row)
            self.omitted += 1


class BrokerMetrics:
    def __init__(
        self,
        server: Server,
        core: BrokerCore,
        flush_seconds: Histogram,
        is_serving: Callable[[], bool],
    ) -> None:
        self.server = server
        self._core = core
        self._replica = core.replica
        self._store = core.store
        self._archive = ArchiveMetrics(core)
        self._flush_seconds = flush_seconds
        self._is_serving = is_serving

    def why_unhealthy(self) -> str | None:
        return "its store has failed" if self._store.failure else None

    def why_not_ready(self) -> str | None:
        replica = self._replica
        if reason := self.why_unhealthy():
            return reason
        if not self._is_serving():
            return "it is stopping" if replica.node.shutting_down else "it is starting"
        if replica.leader is not None and replica.leading:
            return "too few replicas are in sync" if replica.leader.below_min_in_sync else None
        if not replica.node.is_voter:
            return "it has no vote in its broker group"
        if replica.leader_id in (None, replica.config.me):
            return "its broker group has no leader"
        if not (replica.readable and replica.node.hard_state.intact):
            return "it is recovering its log"
        return None

    async def report(self, scrape: Scrape) -> None:
        replica = self._replica
        stats = self._core.stats
        scrape.add(metrics.LEADER, replica.leading)
        scrape.add(metrics.TERM, term_of(replica.node.epoch))
        scrape.add(metrics.ELECTIONS, replica.elections_started)
        scrape.add(metrics.DEAD_LETTERS, stats.dead_letters)
        for code, count in stats.refused_batches.items():
            scrape.add(metrics.BATCHES_REFUSED, count, code)
        self._report_disk(scrape)
        self._archive.report(scrape)
        # Followers have the same state, and would be counted again in every sum.
        if replica.leader is not None and replica.leading:
            self._report_replicas(scrape, replica.leader)
            self._report_pending(scrape)
            await self._report_groups(scrape)
            await self._report_dead_letters(scrape)
        await self._report_topics(scrape)

    def _report_disk(self, scrape: Scrape) -> None:
        store = self._store
        began_ms = store.flusher.started_ms
        running_ms = 0 if began_ms is None else store.scheduler.monotonic_ms() - began_ms
        scrape.add(metrics.FSYNC_SECONDS, self._flush_seconds)
        scrape.add(metrics.FSYNC_RUNNING_SECONDS, running_ms / 1000)
        scrape.add(metrics.LOG_BYTES, store.log.end - store.log.start)
        scrape.add(metrics.LOG_DAMAGED_RECORDS, len(store.damaged))
        scrape.add(metrics.DISK_FREE_BYTES, max(0, store.space.free_bytes))
        scrape.add(metrics.DISK_MIN_FREE_BYTES, store.options.min_free_bytes)
        scrape.add(metrics.DISK_FULL, store.space.is_full)

    def _report_replicas(self, scrape: Scrape, leader: Leader) -> None:
        log = self._store.log
        for peer, progress in leader.progress.items():
            lag_bytes = max(0, log.end - max(progress.durable, log.start))
            scrape.add(metrics.REPLICA_LAG_BYTES, lag_bytes, str(peer))
            scrape.add(metrics.REPLICA_IN_SYNC, progress in leader.in_sync.followers, str(peer))

    def _report_pending(self, scrape: Scrape) -> None:
        state = self._store.state
        due_ms = state.next_timer_due_ms
        overdue_ms = 0 if due_ms is None else max(0, self._store.pending_clock_ms() - due_ms)
        scrape.add(metrics.TIMERS, state.total_timers)
        scrape.add(metrics.TIMERS_OVERDUE_SECONDS, overdue_ms / 1000)
        scrape.add(metrics.OPEN_TRANSACTIONS, state.total_open_transactions)
        scrape.add(metrics.PARKED_MESSAGES, state.total_parked)

    async def _report_topics(self, scrape: Scrape) -> None:
        busiest = _LargestRows[_TopicRow]()
        idle = TopicTraffic()
        for topic_id in list(self._store.state.topics.by_id):
            name = self._store.state.topic_name(topic_id)
            if name and scrape.rights.sees_topic(name):
                traffic = self._core.stats.traffic.get(topic_id, idle)
                messages = traffic.messages_in + traffic.messages_out
                busiest.add(_TopicRow(messages, name, topic_id, traffic))
            await scrape.yield_to_loop()
        scrape.add(metrics.SERIES_OMITTED, busiest.omitted, "topic")
        for row in busiest.rows:
            scrape.add(metrics.MESSAGES_IN, row.traffic.messages_in, row.name)
            scrape.add(metrics.BYTES_IN, row.traffic.bytes_in, row.name)
            scrape.add(metrics.MESSAGES_OUT, row.traffic.messages_out, row.name)
            scrape.add(metrics.BYTES_OUT, row.traffic.bytes_out, row.name)
            await scrape.yield_to_loop()

    async def _report_groups(self, scrape: Scrape) -> None:
        furthest_behind = _LargestRows[_GroupRow]()
        coordinator = self._core.groups.coordinator()
        for group in list(self._store.state.offsets.groups):
            if scrape.rights.sees_group(group):
                lags, parked, outstanding = await self._backlog_of(group, scrape)
                for topic, lag in lags.items():
                    if scrape.rights.sees_topic(topic):
                        row = _GroupRow(outstanding[topic], group, topic, lag, parked[topic])
                        furthest_behind.add(row)
                    await scrape.yield_to_loop()
            await scrape.yield_to_loop()
        scrape.add(metrics.SERIES_OMITTED, furthest_behind.omitted, "group")
        for row in furthest_behind.rows:
            scrape.add(metrics.GROUP_LAG_MESSAGES, row.lag, row.group, row.topic)
            scrape.add(metrics.GROUP_PARKED_MESSAGES, row.parked, row.group, row.topic)
            scrape.add(metrics.GROUP_OUTSTANDING_MESSAGES, row.outstanding, row.group, row.topic)
            ratio = await self._archive.unread_share(row.group, row.topic, scrape) if row.lag else 0
            scrape.add(metrics.GROUP_UNREAD_EXPIRY_RATIO, ratio, row.group, row.topic)
            if row.group in self._store.state.shares.groups:
                await self._report_jobs(row.group, row.topic, scrape)
            await scrape.yield_to_loop()
        for group in {row.group for row in furthest_behind.rows}:
            members = *coordinator.listed_members(group), *self._core.shares.members_of(group)
            scrape.add(metrics.GROUP_MEMBERS, len(members), group)
            scrape.add(
                metrics.GROUP_DEAD_LETTERS, self._store.state.dead_letter_count(group), group
            )
            await scrape.yield_to_loop()

    async def _report_dead_letters(self, scrape: Scrape) -> None:
        """These go by topic, since they outlast their group, and a producer group has them too."""
        nearest = _LargestRows[_DeadLetterRow]()
        kept = 0
        for topic_id in list(self._store.state.topics.by_id):
            name = self._store.state.topic_name(topic_id)
            if name and is_dead_letter_topic(name) and scrape.rights.sees_topic(name):
                ratio = await self._archive.dead_letter_share(name, scrape)
                nearest.add(_DeadLetterRow(ratio, name))
                kept += self._store.state.dead_letters_in(name)
            await scrape.yield_to_loop()
        scrape.add(metrics.KEPT_DEAD_LETTERS, kept)
        for row in nearest.rows:
            scrape.add(metrics.DEAD_LETTER_EXPIRY_RATIO, row.expiry_ratio, row.topic)

    async def _report_jobs(self, group: str, name: str, scrape: Scrape) -> None:
        counts = Counter[str]()
        oldest_ms = now_ms = self._store.scheduler.now_ms()
        topic = self._store.state.topics.named(name)
        for queue in self._core.topics.local_queues(topic.layout) if topic else ():
            assert topic is not None
            key = topic.layout.topic_id, queue
            if jobs := self._core.shares.job_counts(group, key):
                counts.update(ready=jobs.ready, running=jobs.running, waiting=jobs.waiting)
                if jobs.lag:
                    oldest_ms = min(
                        oldest_ms, await self._first_unfinished_ms(group, key) or now_ms
                    )
            await scrape.yield_to_loop()
        for state in "ready", "running", "waiting":
            scrape.add(metrics.GROUP_JOBS, counts[state], group, name, state)
        scrape.add(metrics.GROUP_OLDEST_JOB_SECONDS, (now_ms - oldest_ms) / 1000, group, name)

    async def _first_unfinished_ms(self, group: str, key: QueueKey) -> int | None:
        def find_time(reader: QueueReader) -> int | None:
            progress = self._store.state.shares.get(group, key)
            unfinished = progress and progress.done.first_gap(reader.start, reader.end)
            return reader.rough_time_at(unfinished.start) if unfinished else None

        try:
            return await self._core.reads.search(*key, find_time)
        except KeelError:  # Damage, or a change of role, must not fail the whole scrape.
            return None

    async def _backlog_of(
        self, group: str, scrape: Scrape
    ) -> tuple[Counter[str], Counter[str], Counter[str]]:
        """Return the group's lag, its parked messages and its outstanding ones, each by topic."""
        state = self._store.state
        lags = Counter[str]()
        parked = Counter[str]()
        in_both = Counter[str]()
        offsets = state.offsets.of(group)
        for key in list(offsets):
            topic_id, queue = key
            stored = offsets.get(key)  # It may have gone during a yield.
            topic = state.topics.by_id.get(topic_id)
            if stored is not None and topic is not None and queue < len(topic.ends):
                end = self._store.watermark.visible_end(key, topic.ends[queue])
                first = max(stored.offset, topic.starts[queue])
                progress = state.shares.get(group, key)
                lag = progress.done.count_missing(first, end) if progress else max(0, end - first)
                lags[topic.layout.name] += lag
                parked[topic.layout.name] += state.parked_count(group, key)
                in_both[topic.layout.name] += parked_in_lag(state, group, key, range(first, end))
            await scrape.yield_to_loop()
        return lags, parked, lags + parked - in_both
