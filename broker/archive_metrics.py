"""The metrics of the archive, and of what is about to expire. Nothing here calls the archive."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from keelmq.broker import metric_definitions as metrics
from keelmq.broker.store.reader import QueueReader
from keelmq.broker.wiring import BrokerCore
from keelmq.daemon.metrics.scrape import Scrape
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import KeelError

# Each is reported from the start, so that Prometheus sees its first failure as an increase.
_OPERATIONS = "check", "damage", "delete", "list", "read", "write"

# This gives the offsets from the oldest that is still wanted on. They may be none.
_Wanted = Callable[[QueueKey, QueueReader], range | None]


class ArchiveMetrics:
    def __init__(self, core: BrokerCore) -> None:
        self._core = core
        self._store = core.store

    def report(self, scrape: Scrape) -> None:
        service = self._core.archive
        scrape.add(metrics.ARCHIVE_PROBLEM, service.problem is not None)
        for operation in _OPERATIONS:
            scrape.add(metrics.ARCHIVE_ERRORS, self._store.archive.errors[operation], operation)
        if self._core.replica.leading and (leadership := service.leadership):
            totals = self._store.state.archive.totals()
            scrape.add(metrics.ARCHIVE_BYTES, totals.size_bytes)
            scrape.add(metrics.ARCHIVE_OBJECTS, totals.objects)
            scrape.add(metrics.ARCHIVE_LAG_BYTES, leadership.gate.lag_bytes)
            scrape.add(metrics.ARCHIVE_LAG_SECONDS, leadership.gate.lag_ms / 1000)
            scrape.add(metrics.ARCHIVE_DELETIONS_PAUSED, bool(leadership.collector.presence.others))

    async def unread_share(self, group: str, topic: str, scrape: Scrape) -> float:
        """Tell how near the group's oldest unread message is to expiring."""

        def unread(key: QueueKey, reader: QueueReader) -> range | None:
            state = self._store.state
            if progress := state.shares.get(group, key):
                return progress.done.first_gap(reader.start, reader.end)
            stored = state.offsets.of(group).get(key)
            return None if stored is None else range(max(stored.offset, reader.start), reader.end)

        return await self._largest_share(topic, unread, scrape)

    async def dead_letter_share(self, topic: str, scrape: Scrape) -> float:
        """Tell the same of the oldest dead letter that has not been resent."""

        def not_resent(key: QueueKey, reader: QueueReader) -> range:
            return self._store.state.pending.resent.of(key).first_gap(reader.start, reader.end)

        return await self._largest_share(topic, not_resent, scrape)

    async def _largest_share(self, name: str, wanted: _Wanted, scrape: Scrape) -> float:
        topic = self._store.state.topics.named(name)
        if topic is None:
            return 0
        layout = topic.layout

        def share_in(key: QueueKey, reader: QueueReader) -> float:
            offsets = wanted(key, reader)
            return self._core.archive.share_used(layout, offsets.start, reader) if offsets else 0

        largest = 0.0
        for queue in self._core.topics.local_queues(layout):
            key = layout.topic_id, queue
            with suppress(KeelError):  # Damage, or a change of role, must not fail the scrape.
                largest = max(largest, await self._core.reads.search(*key, partial(share_in, key)))
            await scrape.yield_to_loop()
        return largest
