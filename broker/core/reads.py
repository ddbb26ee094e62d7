"""Reading queues and pending messages without making the event loop wait for the disk.

A read that misses the page cache raises `CacheMiss`. The missing bytes are then *warmed*, which is
to say read on a thread, and the read is tried again. A miss of the archive's cache has begun
its own load.
"""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from keelmq.broker.core.scheduler import YIELD_EVERY_S, BrokerScheduler, move_on_after, run_off_loop
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.pending import PendingMessage
from keelmq.broker.state.topics import Topic
from keelmq.broker.store.archive.cache import ArchiveMiss
from keelmq.broker.store.disk import CacheMiss
from keelmq.broker.store.pending_records import AddressedBatch, read_pending
from keelmq.broker.store.reader import IndexMismatch, QueueReader
from keelmq.broker.store.reindex import Reindexer
from keelmq.protocol.errors import Busy, CorruptData, KeelError
from keelmq.protocol.rpc.pacing import Pacer
from keelmq.protocol.units import KIB

T = TypeVar("T")

# A request that would not wait for new messages still waits this long for archived ones.
ARCHIVE_GRACE_MS = 3000
_READ_AHEAD_BYTES = 512 * KIB
# No binary search takes this many steps. Beyond it the cache is thrashing, so the loop reads.
_MAX_WARM_UPS = 100
_MAX_BACKGROUND_MISSES = 256
# A reader looks again this often while the archive is slow, since it may have other work.
_ARCHIVE_WAIT_MS = 1000
_MAX_ARCHIVE_WAITS = 20


class Reads:
    def __init__(
        self,
        replica: Replica,
        scheduler: BrokerScheduler,
        topics: TopicLookup,
        reindexer: Reindexer,
    ) -> None:
        self._scheduler = scheduler
        self._replica = replica
        self._store = replica.store
        self._topics = topics
        self._reindexer = reindexer
        self._warming: set[tuple[str, int]] = set()  # in the background, by path and byte

    async def search(self, topic_id: int, queue: int, find: Callable[[QueueReader], T]) -> T:
        """Return what `find` makes of a queue. It is called again after each cache miss."""
        warm_ups = archive_waits = 0
        while True:
            self._replica.check_reading()
            topic = self._topics.with_queue(topic_id, queue)
            may_wait = warm_ups > _MAX_WARM_UPS
            try:
                return find(QueueReader(self._store, topic, queue, may_wait=may_wait))
            except ArchiveMiss as miss:
                archive_waits += 1
                if archive_waits > _MAX_ARCHIVE_WAITS:
                    raise Busy("the archive is slow to answer") from None
                await self.wait_for_archive(miss)
            except CacheMiss as miss:
                warm_ups += 1
                await self.warm([miss])
            except IndexMismatch as mismatch:
                error = self.repair_index(topic, queue, mismatch.offset)
                raise error or Busy("the broker is rebuilding its indexes") from None

    async def search_each(
        self, topic_id: int, queues: list[int], find: Callable[[int, QueueReader], T]
    ) -> list[T]:
        pacer = Pacer(YIELD_EVERY_S)
        found = []
        for queue in queues:
            await pacer.yield_if_due()
            found.append(await self.search(topic_id, queue, partial(find, queue)))
        return found

    async def wait_for_archive(self, miss: ArchiveMiss) -> None:
        loaded = asyncio.Event()
        miss.when_loaded(loaded.set)
        async with move_on_after(self._scheduler, _ARCHIVE_WAIT_MS):
            await loaded.wait()

    async def warm(
        self, misses: list[CacheMiss], read_ahead_bytes: int = _READ_AHEAD_BYTES
    ) -> None:
        """Bring bytes into the page cache. If that fails, so will the read that wants them."""
        read = partial(self._read_missed, misses, read_ahead_bytes)
        await run_off_loop(self._store.scheduler, "read", read)

    def warm_in_background(self, misses: list[CacheMiss]) -> None:
        """Do as `warm` does, for a reader that will come back, unless that is under way already."""
        new = {(miss.path, miss.at): miss for miss in misses}
        new = {place: miss for place, miss in new.items() if place not in self._warming}
        if new and len(self._warming) < _MAX_BACKGROUND_MISSES:
            self._warming.update(new)
            read = partial(self._read_missed, list(new.values()), _READ_AHEAD_BYTES)
            self._store.scheduler.off_loop(
                "read", read, lambda _outcome: self._warming.difference_update(new)
            )

    def _read_missed(self, misses: list[CacheMiss], read_ahead_bytes: int) -> None:
        """This runs on a thread."""
        for miss in misses:
            self._store.disk.open(miss.path).read(miss.at, max(miss.size, read_ahead_bytes))

    async def warm_pending(self, messages: Iterable[PendingMessage]) -> None:
        """Spare `read_pending` a wait for the disk. The state may change meanwhile."""
        misses = []
        for message in messages:
            try:
                if message.position < self._store.stable_position:
                    self._store.log.view(message.position, message.size)
            except CacheMiss as miss:
                misses.append(miss)
        if misses:
            await self.warm(misses, read_ahead_bytes=0)

    def read_pending(self, message: PendingMessage) -> AddressedBatch | None:
        """Return None if a repair has given the message up."""
        return read_pending(self._store, message, may_wait=True)

    def committed_epoch(self) -> int:
        """Return the epoch of the last committed record."""
        return self._store.state.epochs.before(self._store.watermark.position)

    def is_abandoned(self, epoch: int) -> bool:
        """Tell whether the epoch is of another history, which left this one at an unknown place."""
        replica = self._replica
        epochs = self._store.state.epochs
        # A master may write on, unaware of a higher epoch. Any other replica is merely behind it.
        may_be_unaware = replica.config.mode != "raft" and replica.leading
        is_decided = epoch < epochs.last or (may_be_unaware and not replica.standing_in)
        return is_decided and epochs.lacks_reign_of(epoch)

    def surviving_offset(self, reader: QueueReader, offset: int, epoch: int) -> int:
        """Move an offset that was read in `epoch` back to what is left of that epoch.

        If the epoch lost its tail, the offsets of that tail now belong to other messages.
        """
        if self.is_abandoned(epoch):
            return min(offset, reader.start)
        if not 0 < epoch < self.committed_epoch():
            return offset
        return reader.back_to_epoch(offset, epoch)

    def repair_index(self, topic: Topic, queue: int, offset: int) -> KeelError | None:
        """Have the index rebuilt. If that has been tried already, return the error to give."""
        name = f"{topic.layout.name}/{queue}"
        if self._reindexer.report_mismatch((topic.layout.topic_id, queue), offset, name):
            return None
        if self._reindexer.disk_filled:
            return self._store.space.full_error()
        return CorruptData(
            f"offset {offset} of {name} cannot be found in the log: stop the broker and run "
            f"`keelmq store verify {self._store.disk.show('')}`",
            details={"offset": offset, "next_offset": offset + 1},
        )
