"""Reading and searching the part of a queue that only the archive has."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, count
from operator import attrgetter

from keelmq.broker.state.archive import ArchivedQueue, Field
from keelmq.broker.state.machine import State
from keelmq.broker.store.archive.cache import ArchiveCache, ArchiveDamaged, ArchiveMiss, Source
from keelmq.broker.store.archive.names import object_name
from keelmq.broker.store.archive.objects import Block, Index
from keelmq.broker.store.budget import Budget, ReadResult, has_tag
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import CorruptData, KeelError

_BLOCKS_AHEAD = 6
# Records are verified by the block, so each costs next to nothing unless it is filtered.
_BLOCK_COST = 10
_FILTERED_RECORD_COST = 0.25


class ArchiveReader:
    """Reads one queue's offsets from `start` up to `stop`, where the log takes over.

    It is valid until the store next changes. What is not in the cache raises `ArchiveMiss`. An
    offset that no sound object has raises `CorruptData`.
    """

    def __init__(
        self, cache: ArchiveCache, state: State, key: QueueKey, start: int, stop: int
    ) -> None:
        self._cache = cache
        self._state = state
        self._key = key
        self._objects = state.archive.get(key) or ArchivedQueue()
        self._start = start
        self._stop = stop

    def read(self, offset: int, budget: Budget, tag_bits: Sequence[int] | None) -> ReadResult:
        """A fault is raised only if nothing comes before it."""
        result = ReadResult(offset, offset)
        try:
            while result.next_offset < self._stop and self._take(result, budget, tag_bits):
                if budget.records <= 0:
                    break
        except (ArchiveMiss, KeelError):
            if result.next_offset == offset:
                raise
        return result

    def time_at(self, offset: int) -> int | None:
        """Return when a message was stored, or None if a repair gave it up."""
        source, index, number = self._locate(offset)
        if number == len(index.blocks) or offset < index.blocks[number].first:
            return None
        block = self._block(source, index, number, offset)
        return block.latest_ms[bisect_right(block.firsts, offset) - 1]

    def estimate(self, offset: int, field: Field) -> int | None:
        """Guess one of a message's times from what the log says of its object, with no I/O."""
        at = self._objects.index_at(offset)
        if at == len(self._objects) or not (archived := self._objects[at]).steady_ms:
            return None
        share_after = (archived.end - 1 - offset) / max(1, archived.end - 1 - archived.first)
        return int(getattr(archived, field) - 1000 * archived.span_s * min(share_after, 1))

    def first_reaching(self, field: Field, value: int, before: int | None = None) -> int | None:
        """Return the first offset whose record has at least this value, if the archive has one.

        No object is loaded that lies wholly from `before` on.
        """
        stop = self._stop if before is None else min(before, self._stop)
        at = self._objects.index_reaching(field, value)
        if at is None or self._objects[at].first >= stop:
            return None
        source, index, _number = self._locate(self._objects[at].first)
        number = _first_reaching(map(attrgetter(field), index.blocks), value)
        assert number is not None
        block = self._block(source, index, number, index.blocks[number].first)
        # Only the correction of a wrong clock can put an entry's time above all its records'.
        offset = block.firsts[_first_reaching(getattr(block, field), value) or 0]
        return max(offset, self._start) if offset < stop else None

    def _take(self, result: ReadResult, budget: Budget, tag_bits: Sequence[int] | None) -> bool:
        """Take what fits of one block, and return whether the next may follow."""
        offset = result.next_offset
        source, index, number = self._locate(offset)
        after_gap = (
            index.blocks[number].first if number < len(index.blocks) else source.archived.end
        )
        if offset < after_gap:
            return result.skip_lost(min(after_gap, self._stop))
        try:
            block = self._block(source, index, number, offset)
        finally:
            self._read_ahead(source, index, number)
        at = bisect_right(block.firsts, offset) - 1
        stop = min(bisect_left(block.firsts, self._stop), len(block.firsts) - 1)
        if tag_bits is None:
            reached = _take_all(block, at, stop, result, budget)
        else:
            reached = _take_tagged(block, at, stop, result, budget, tag_bits)
        if reached > at:
            result.next_offset = block.firsts[reached]
        if reached == stop:
            self._cache.passed(source, number)
        return reached == stop

    def _locate(self, offset: int) -> tuple[Source, Index, int]:
        """Return the object with this offset, and the number of its first block that ends later."""
        at = self._objects.index_at(offset)
        following = self._objects[at].first if at < len(self._objects) else self._stop
        if offset < following:
            raise ArchiveDamaged(
                f"offsets {offset} to {following - 1} are neither in the log nor in the archive: a "
                "repair or a forced promotion has lost them",
                details={"offset": offset, "next_offset": following},
            )
        source = self._source(at)
        with _about_offsets(offset, source.archived.end):
            index = self._cache.index(source)
        assert index is not None
        return source, index, bisect_right(index.blocks, offset, key=attrgetter("end"))

    def _block(self, source: Source, index: Index, number: int, offset: int) -> Block:
        with _about_offsets(offset, index.blocks[number].end):
            block = self._cache.block(source, index, number)
        assert block is not None
        return block

    def _source(self, at: int) -> Source:
        archived = self._objects[at]
        return Source(object_name(self._state, self._key, archived), self._key, archived)

    def _read_ahead(self, source: Source, index: Index | None, number: int) -> None:
        at = self._objects.index_at(source.archived.first)
        for _ in range(_BLOCKS_AHEAD):
            number += 1
            if index is not None and number >= len(index.blocks):
                at += 1
                if source.archived.end >= self._stop or at == len(self._objects):
                    return
                source = self._source(at)
                index = self._cache.index(source, ahead=True)
                number = 0
            if index is None or not index.blocks or index.blocks[number].first >= self._stop:
                return
            self._cache.block(source, index, number, ahead=True)


@contextmanager
def _about_offsets(offset: int, next_offset: int) -> Iterator[None]:
    """Say what a reader would have to skip."""
    try:
        yield
    except CorruptData as error:
        error.details = {**error.details, "offset": offset, "next_offset": next_offset}
        raise


def _first_reaching(values: Iterable[int], value: int) -> int | None:
    return next(compress(count(), map(value.__le__, values)), None)


def _take_all(block: Block, at: int, stop: int, result: ReadResult, budget: Budget) -> int:
    """Take the records from `at` on that fit, and return the index of the next."""
    fitting = bisect_right(block.starts, block.starts[at] + budget.size) - 1
    reached = min(max(fitting, at + budget.empty), stop)
    if reached > at:
        result.take(block.records[block.starts[at] : block.starts[reached]], budget)
    if reached < stop:
        budget.size = min(
            budget.size, 0
        )  # Otherwise other queues would be searched for one that fits.
    budget.records -= _BLOCK_COST
    return reached


def _take_tagged(
    block: Block, at: int, stop: int, result: ReadResult, budget: Budget, tag_bits: Sequence[int]
) -> int:
    for index in range(at, stop):
        if has_tag(tag_bits, block.tag_bits[index]):
            record = block.records[block.starts[index] : block.starts[index + 1]]
            if len(record) > budget.size and not budget.empty:
                budget.size = 0
                return index
            result.take(record, budget)
        budget.records -= _FILTERED_RECORD_COST
        if budget.records <= 0:
            return index + 1
    return stop
