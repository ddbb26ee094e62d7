"""Reading a queue, by following its index into the log. Neither of the two is trusted.

Only committed records are read, and each is verified before it is handed on.
"""

import errno
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain, compress, groupby, pairwise, takewhile
from operator import add, itemgetter

from keelmq.broker.state.archive import Field
from keelmq.broker.state.topics import Topic
from keelmq.broker.store.archive.reader import ArchiveReader
from keelmq.broker.store.budget import Budget, ReadResult, has_tag
from keelmq.broker.store.consumequeue import ENTRY, Entry, QueueName
from keelmq.broker.store.disk import CacheMiss
from keelmq.broker.store.store import Store
from keelmq.protocol.errors import CorruptData
from keelmq.protocol.packing import Buffer
from keelmq.protocol.record import (
    MAX_HEADER_BYTES,
    MAX_RECORD_BYTES,
    Kind,
    RecordHeader,
    decode_header,
    verified_payload,
)
from keelmq.protocol.runs import (
    MAX_RUN_RECORDS,
    MIN_RUN_RECORDS,
    SMALL_RECORD_BYTES,
    columns_of,
    read_run,
)
from keelmq.protocol.units import KIB

_ENTRIES_PER_READ = MAX_RUN_RECORDS
# Passing over this many bytes of other queues' records costs less than another read.
_MAX_STRIDE_BYTES = 4 * KIB
# A record with more messages than this has too many index entries to gain from a run.
_MANY_MESSAGES = 16
_RUN_RECORD_COST = 0.25  # A record in a run costs this much of one that is read by itself.


class IndexMismatch(Exception):
    """The index entry of this offset is missing, or does not point to its record."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


class QueueReader:
    """Reads one queue's committed offsets, from `start` to `end`.

    Those before `log_start` come from the archive, for which it never waits.

    It is valid until the store next changes. Unless `may_wait`, uncached data raises `CacheMiss`.
    """

    def __init__(self, store: Store, topic: Topic, queue: int, *, may_wait: bool = False) -> None:
        self._store = store
        self._may_wait = may_wait
        self._key = topic.layout.topic_id, queue
        self._name = QueueName(topic.layout.name, queue)
        self.end = store.watermark.visible_end(self._key, topic.ends[queue])
        self.start = min(topic.starts[queue], self.end)
        self.log_start = min(max(self.start, topic.log_starts[queue]), self.end)
        self._entries_from = 0
        self._entries: Buffer = b""
        self._no_run_before = 0  # The records up to this offset are taken one at a time.

    def read(
        self, offset: int, budget: Budget, tag_bits: Sequence[int] | None = None
    ) -> ReadResult:
        """Read from `offset` on. A fault is raised only if nothing comes before it."""
        first = max(offset, self.start)
        if first < self.log_start:
            return self._archive().read(first, budget, tag_bits)
        result = ReadResult(first, first)
        try:
            while result.next_offset < self.end:
                goes_on = self._take_run(result, budget, tag_bits) or self._take_record(
                    result, budget, tag_bits
                )
                if not goes_on or budget.records <= 0:
                    break
        except (CacheMiss, IndexMismatch, CorruptData):
            if result.next_offset == offset:
                raise
        return result

    def _take_run(self, result: ReadResult, budget: Budget, tag_bits: Sequence[int] | None) -> bool:
        """Take the small records that come next, if there are several and all is well with them."""
        offset = result.next_offset
        if offset < self._no_run_before or self.end - offset < MIN_RUN_RECORDS:
            return False
        if (entries := self._small_entries(offset, budget)) is None:
            return False
        self._no_run_before = offset + MAX_RUN_RECORDS
        positions, sizes, entry_bits = entries
        try:
            records = self._neighbours(positions, sizes)
        except CacheMiss:  # Those before the cold one can be had without waiting.
            return False
        data = b"".join(records)
        run = read_run(data, 0, *self._key)
        if run is None or (run.positions, run.sizes, run.tag_bits) != (
            positions,
            sizes,
            entry_bits,
        ):
            return False
        ends = list(map(add, run.first_offsets, run.messages))
        if not run.first_offsets[0] <= offset < ends[0] or run.first_offsets[1:] != ends[:-1]:
            return False
        if tag_bits is not None:
            is_wanted = {bits: has_tag(tag_bits, bits) for bits in set(entry_bits)}
            data = b"".join(compress(records, map(is_wanted.get, entry_bits)))
        if data:
            result.take(data, budget)
        budget.records -= len(sizes) * _RUN_RECORD_COST
        result.next_offset = self._no_run_before = ends[-1]
        return True

    def _small_entries(self, offset: int, budget: Budget) -> list[list[int]] | None:
        """Return, by column, the entries of the next records that are small and fit, if several."""
        if not 0 < self._entry(offset).size <= min(SMALL_RECORD_BYTES, budget.size):
            return None
        at = (offset - self._entries_from) * ENTRY.size
        count = min((len(self._entries) - at) // ENTRY.size, self.end - offset)
        packed = self._entries[at : at + count * ENTRY.size]
        if packed[: ENTRY.size] == packed[_MANY_MESSAGES * ENTRY.size :][: ENTRY.size]:
            return None
        # The messages of one record have equal entries.
        distinct = map(itemgetter(0), groupby(ENTRY.iter_unpack(packed)))
        columns = columns_of(list(chain.from_iterable(distinct)), len(Entry._fields))
        _positions, sizes, _tag_bits = columns
        fitting = len(sizes)
        if max(sizes) > SMALL_RECORD_BYTES or sum(sizes) > budget.size:
            small = takewhile(lambda size: size <= SMALL_RECORD_BYTES, sizes)
            fitting = bisect_right(list(accumulate(small)), budget.size)
        if fitting < MIN_RUN_RECORDS:
            self._no_run_before = offset + count // 4  # Looking again at once would cost more.
            return None
        return [column[:fitting] for column in columns]

    def _neighbours(self, positions: Sequence[int], sizes: Sequence[int]) -> list[Buffer]:
        """Read committed records, with one call if they lie close together. Some may come short."""
        first = positions[0]
        end = max(map(add, positions, sizes))
        if end > self._store.watermark.position:
            return []
        if not 0 < end - first <= len(positions) * _MAX_STRIDE_BYTES:
            return list(map(self._bytes, positions, sizes))
        span = self._bytes(first, end - first)
        return [
            span[(at := position - first) : at + size]
            for position, size in zip(positions, sizes, strict=True)
        ]

    def _take_record(
        self, result: ReadResult, budget: Budget, tag_bits: Sequence[int] | None
    ) -> bool:
        offset = result.next_offset
        entry = self._entry(offset)
        if not entry.size:
            return result.skip_lost(self._end_of_loss(offset, entry))
        wanted = tag_bits is None or has_tag(tag_bits, entry.tag_bits)
        if wanted and entry.size > budget.size and not budget.empty:
            budget.size = 0  # Otherwise every other queue would be searched for one that fits.
            return False
        header, data = self._record(offset, entry, whole=wanted)
        after = header.first_offset + header.messages
        budget.records -= 1
        if header.kind == Kind.FILLER:
            return result.skip_lost(after)
        if wanted:
            try:
                verified_payload(header, memoryview(data))
            except CorruptData as error:
                raise self._damage(entry.position, str(error), offset, after) from None
            result.take(data, budget)
        result.next_offset = after
        return True

    def offset_at_time(self, time_ms: int) -> int:
        """Return the first offset that may have been stored at this time or later."""
        if (archived := self._first_archived("latest_ms", time_ms)) is not None:
            return archived
        timeline = self._store.timeline(time_ms)

        def is_found(begin: int, end: int, offset: int) -> bool:
            entry = self._entry(offset)
            if not entry.size:
                return True  # Taking lost messages for late ones errs towards reading too much.
            header, _data = self._record(offset, entry)
            if begin <= header.position < end:
                return timeline.latest_ms(header) >= time_ms
            return header.position >= end

        # A binary search needs rising times, so it takes one stretch between falls at a time.
        position = 0
        for begin, end in pairwise([0, *timeline.falls, self._store.log.end + 1]):
            if position < end:  # Otherwise the queue has nothing in this stretch.
                offset = self._first_where(partial(is_found, begin, end))
                if offset == self.end or (position := self._entry(offset).position) < end:
                    return offset
        return self.end

    def offset_at_steady_time(self, steady_ms: int) -> int:
        """Return the first offset that was stored at this steady time or later."""
        if (archived := self._first_archived("steady_ms", steady_ms)) is not None:
            return archived

        def is_found(offset: int) -> bool:
            found_ms, _position = self.place_of(offset)
            return found_ms is None or found_ms >= steady_ms

        return self._first_where(is_found)

    def place_of(self, offset: int) -> tuple[int | None, int | None]:
        """Return a message's steady time and its position in the log, as far as they are known."""
        if offset < self.log_start:
            return self._archive().estimate(offset, "steady_ms"), None
        entry = self._entry(offset)
        if not entry.size:
            return None, entry.position
        header, _data = self._record(offset, entry)
        return header.steady_ms, entry.position

    def rough_time_at(self, offset: int) -> int | None:
        """Like `time_at`, but it works while the archive is away."""
        if offset < self.log_start:
            return self._archive().estimate(offset, "latest_ms")
        return self.time_at(offset)

    def time_at(self, offset: int) -> int | None:
        """Return when a message was stored, or None if it is lost."""
        if offset < self.log_start:
            return self._archive().time_at(offset)
        entry = self._entry(offset)
        if not entry.size:
            return None
        header, _data = self._record(offset, entry)
        return header.time_ms

    def back_to_epoch(self, offset: int, epoch: int) -> int:
        """Return the offset, or the first one of a later epoch if that is lower."""
        position = self._store.state.epochs.end_of(epoch) or 0
        if position >= self._store.state.log_start:
            return min(offset, self.offset_at_position(position))
        archived = self._first_archived("epoch", epoch + 1, before=offset)
        return min(offset, self.log_start if archived is None else archived)

    def offset_at_position(self, position: int) -> int:
        """In the archive this errs early, by going to where that position's epoch begins."""
        state = self._store.state
        if position < state.log_start:
            archived = self._first_archived("epoch", state.epochs.before(position + 1))
            return self.log_start if archived is None else archived

        def is_at_or_after(offset: int) -> bool:
            entry = self._entry(offset)
            if entry.size:
                self._record(offset, entry)  # This checks the entry.
            return entry.position >= position

        return self._first_where(is_at_or_after)

    def _archive(self) -> ArchiveReader:
        store = self._store
        return ArchiveReader(store.archive, store.state, self._key, self.start, self.log_start)

    def _first_archived(self, field: Field, value: int, before: int | None = None) -> int | None:
        if self.start == self.log_start:
            return None
        # An object whose messages a repair gave up has zeros, and must match nothing.
        return self._archive().first_reaching(field, max(value, 1), before)

    def _first_where(self, is_true: Callable[[int], bool]) -> int:
        in_log = range(self.log_start, self.end)
        if not in_log or not is_true(in_log[-1]):
            return self.end
        return in_log.start + bisect_left(in_log, True, key=is_true)

    def _entry(self, offset: int) -> Entry:
        at = (offset - self._entries_from) * ENTRY.size
        if not 0 <= at <= len(self._entries) - ENTRY.size:
            self._entries = self._store.indexes.read(
                self._name, offset, _ENTRIES_PER_READ, may_wait=self._may_wait
            )
            self._entries_from = offset
            at = 0
            if len(self._entries) < ENTRY.size:
                raise IndexMismatch(offset)
        entry = Entry._make(ENTRY.unpack_from(self._entries, at))
        if (
            entry.size > MAX_RECORD_BYTES
            or entry.position + entry.size > self._store.watermark.position
            or not (entry.size or offset < entry.tag_bits <= self.end)
        ):
            raise IndexMismatch(offset)
        return entry

    def _record(
        self, offset: int, entry: Entry, *, whole: bool = False
    ) -> tuple[RecordHeader, Buffer]:
        data = self._bytes(
            entry.position, entry.size if whole else min(entry.size, MAX_HEADER_BYTES)
        )
        try:
            header = decode_header(data)
        except CorruptData:
            raise IndexMismatch(offset) from None  # A rebuild will tell which of the two is wrong.
        if (
            (header.position, header.size, header.tag_bits) != entry
            or (header.topic_id, header.queue) != self._key
            or not 0 <= offset - header.first_offset < header.messages
        ):
            raise IndexMismatch(offset)
        return header, data

    def _end_of_loss(self, offset: int, entry: Entry) -> int:
        """Lost messages are passed over only once an operator has repaired the log there."""
        try:
            header = decode_header(self._bytes(entry.position, MAX_HEADER_BYTES))
        except CorruptData as error:
            raise self._damage(entry.position, str(error), offset, entry.tag_bits) from None
        if header.kind != Kind.FILLER:
            raise self._damage(entry.position, "records are missing", offset, entry.tag_bits)
        if self._entry(entry.tag_bits - 1) != entry:
            raise IndexMismatch(offset)
        return entry.tag_bits

    def _bytes(self, position: int, size: int) -> Buffer:
        log = self._store.log
        try:
            return log.read(position, size) if self._may_wait else log.view(position, size)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return b""

    def _damage(self, position: int, reason: str, offset: int, next_offset: int) -> CorruptData:
        error = self._store.note_damage(position, reason)
        error.details.update(offset=offset, next_offset=next_offset)
        return error
