"""Searching a few blocks of one object. It runs on a thread, and goes past the readers' cache."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from keelmq.broker.lookup.query import Query
from keelmq.broker.lookup.scan import find_needle
from keelmq.broker.store.archive.backend import Backend
from keelmq.broker.store.archive.cache import Source
from keelmq.broker.store.archive.objects import (
    INDEX_BYTES,
    Block,
    Index,
    checked_block,
    decode_index,
)
from keelmq.protocol.batch import read_head
from keelmq.protocol.errors import CorruptData
from keelmq.protocol.record import RecordHeader, decode_header
from keelmq.protocol.units import MIB

_READ_BYTES = 4 * MIB
_RECORDS_PER_GIL_RELEASE = 64


class Bounds(NamedTuple):
    """A record is searched only if it lies within all three."""

    offsets: range
    steady_ms: range
    before: int  # a position in the log


class ArchivedMatch(NamedTuple):
    header: RecordHeader
    indexes: list[int]
    record: bytes


@dataclass
class ObjectResult:
    stopped_at: int  # The offsets from this one on have been searched.
    matches: list[ArchivedMatch] = field(default_factory=list)  # the newest first
    damage: CorruptData | None = None


class ObjectScan:
    """Searches backwards until it has `limit` messages, or has used up one read. It runs once."""

    def __init__(
        self, backend: Backend, source: Source, bounds: Bounds, query: Query, limit: int
    ) -> None:
        self._backend = backend
        self._source = source
        self._bounds = bounds
        self._query = query
        self._wanted = limit
        self._result = ObjectResult(source.archived.first)

    def run(self) -> ObjectResult:
        """A store that is away raises `ArchiveFailed`."""
        name, key, archived = self._source
        try:
            head = self._backend.get(name, 0, min(INDEX_BYTES, archived.size))
            index = decode_index(head, key, archived)
            if numbers := self._blocks_to_search(index):
                self._search_blocks(index, numbers)
        except CorruptData as error:
            self._result.damage = error
        return self._result

    def _blocks_to_search(self, index: Index) -> list[int]:
        offsets, steady_ms, _before = self._bounds
        return [
            number
            for number, entry in enumerate(index.blocks)
            if entry.first < offsets.stop
            and entry.end > offsets.start
            and entry.latest_ms >= self._query.since_ms
            and entry.steady_ms >= steady_ms.start
            and (number == 0 or index.blocks[number - 1].steady_ms < steady_ms.stop)
        ]

    def _search_blocks(self, index: Index, numbers: list[int]) -> None:
        end = index.starts[numbers[-1] + 1]
        chosen = [it for it in numbers if end - index.starts[it] <= _READ_BYTES] or numbers[-1:]
        start = index.starts[chosen[0]]
        data = memoryview(self._backend.get(self._source.name, start, end - start))
        if chosen != numbers:
            self._result.stopped_at = index.blocks[chosen[0]].first
        for number in reversed(chosen):
            entry = index.blocks[number]
            try:
                block = checked_block(data[index.starts[number] - start :][: entry.size], entry)
                self._search_block(bytes(block))
            except CorruptData as error:
                self._result.damage = error
            if self._wanted <= 0:
                self._result.stopped_at = self._result.matches[-1].header.first_offset
                return

    def _search_block(self, data: bytes) -> None:
        time.sleep(0)  # This lets the event loop take the GIL.
        if not self._has_needle(data, 0, len(data)):
            return
        block = Block(data)
        bounds = self._bounds
        for at in reversed(range(len(block.positions))):
            if at % _RECORDS_PER_GIL_RELEASE == 0:
                time.sleep(0)
            start, end = block.starts[at : at + 2]
            if (
                block.firsts[at] in bounds.offsets
                and block.steady_ms[at] in bounds.steady_ms
                and block.positions[at] < bounds.before
                and self._has_needle(data, start, end)
            ):
                self._search_record(data[start:end])
                if self._wanted <= 0:
                    return

    def _has_needle(self, data: bytes, start: int, end: int) -> bool:
        return any(find_needle(data, needle, start, end) >= 0 for needle in self._query.needles)

    def _search_record(self, record: bytes) -> None:
        header = decode_header(record)
        if not self._query.may_match(header):
            return
        batch = memoryview(record)[header.header_bytes :]
        try:
            head = read_head(batch)
            end = head.expanded_bytes - head.section_bytes
            metadata = bytes(batch[end - head.metadata_bytes : end])
            indexes = self._query.indexes_in(head, metadata, self._wanted)
        except Exception:  # One batch that cannot be decoded must not end the whole search.
            self._result.damage = CorruptData(f"offset {header.first_offset} cannot be decoded")
            return
        if indexes:
            self._result.matches.append(ArchivedMatch(header, indexes, record))
            self._wanted -= len(indexes)
