"""Turns one queue's batches into the records of a fetch. Usual ones cost no statement each."""

import struct
from collections.abc import Iterable
from itertools import chain, count, repeat, takewhile
from typing import Any

from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder

from keelmq.gateway.kafka.remainder import HeaderList, restore
from keelmq.protocol.batch import Columns, DecodedBatch, Headers

_BASE_OFFSET = struct.Struct(">q")  # A batch begins with this, and its checksum leaves it out.
_LEGACY_OVERHEAD_BYTES = 64
_NOBODY = -1
_TIMES = range(1 << 63)


def magic_for(fetch_version: int) -> int:
    """Return the newest format of records that a client with this version can read."""
    return 0 if fetch_version < 2 else 1 if fetch_version < 4 else 2


class FetchedRecords:
    """Owns one partition's records in one response. Their offsets are consecutive.

    It takes the first record whatever its size. The old formats have no headers.
    """

    def __init__(self, magic: int, first_offset: int, limit_bytes: int) -> None:
        self.next_offset = first_offset
        self.is_full = False
        self._magic = magic
        self._base_offset = first_offset if magic == 2 else 0
        self._limit_bytes = limit_bytes
        self._builder: Any = None

    @property
    def size_bytes(self) -> int:
        return self._builder.size() if self._builder else 0

    def add(self, batch: DecodedBatch, first_offset: int, stored_ms: int) -> None:
        """Take as many messages as fit, from `next_offset` on."""
        skipped = self.next_offset - first_offset
        values: list[Any] = batch.bodies[skipped:]
        if not values:
            return
        columns = Columns._make(
            each[skipped:] if isinstance(each, list) else each for each in batch.columns
        )
        keys = _keys(columns.keys, len(values))
        headers = _header_lists(columns.headers, len(values))
        if columns.kafka is not None:
            for index, remainder in zip(range(len(values)), _each(columns.kafka), strict=False):
                if remainder is not None:
                    values[index], headers[index] = restore(
                        remainder, values[index], headers[index]
                    )
        if self._builder is None:
            self._builder = self._new_builder(len(keys[0] or b"") + len(values[0] or b""))
        offsets = count(self.next_offset - self._base_offset)
        times = record_times(columns, stored_ms)
        appended = map(self._builder.append, offsets, times, keys, values, headers)
        taken = sum(map(bool, takewhile(bool, appended)))
        self.next_offset += taken
        self.is_full = taken < len(values)

    def build(self) -> bytearray | bytes:
        if self._builder is None:
            return b""
        records: bytearray = self._builder.build()
        if self._magic == 2:
            _BASE_OFFSET.pack_into(records, 0, self._base_offset)
        return records

    def _new_builder(self, first_bytes: int) -> Any:
        if self._magic == 2:
            return DefaultRecordBatchBuilder(2, 0, 0, _NOBODY, _NOBODY, _NOBODY, self._limit_bytes)
        limit_bytes = max(self._limit_bytes, first_bytes + _LEGACY_OVERHEAD_BYTES)
        return LegacyRecordBatchBuilder(self._magic, 0, limit_bytes)


def record_times(columns: Columns, stored_ms: int) -> Iterable[int]:
    """Give each message's timestamp. It may go on for ever, if they are all the same."""
    times: Any = columns.created
    if not isinstance(times, list):
        return repeat(times if times is not None and times in _TIMES else stored_ms)
    if None not in times and min(times) in _TIMES and max(times) in _TIMES:
        return times
    return [time if time is not None and time in _TIMES else stored_ms for time in times]


def _each(column: Any) -> Iterable[Any]:
    return column if isinstance(column, list) else repeat(column)


def _as_bytes(value: str | bytes | None) -> bytes | None:
    return value.encode() if isinstance(value, str) else value


def _keys(column: Any, messages: int) -> list[bytes | None]:
    if not isinstance(column, list):
        return [_as_bytes(column)] * messages
    return list(map(_as_bytes, column)) if str in set(map(type, column)) else column


def _header_list(headers: Headers | None) -> HeaderList:
    return [(name, _as_bytes(value)) for name, value in headers.items()] if headers else []


def _header_lists(column: Any, messages: int) -> list[HeaderList]:
    if not isinstance(column, list):
        return [_header_list(column)] * messages
    if None in column or str in set(map(type, chain.from_iterable(map(dict.values, column)))):
        return list(map(_header_list, column))
    return list(map(list, map(dict.items, column)))
