"""Searching a stretch of the log. It opens its own file, and runs on a thread.

Of a large record it reads only the *metadata prefix*: the header, the batch's head and its
metadata. That is all of a bundle. It reads small records a window at a time, and decodes only those
that contain one of the query's needles. It recognises a header by the position that the header
itself gives. A message's body can imitate that, so the caller must confirm each match.
"""

import errno
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from keelmq.broker.lookup.query import Query
from keelmq.broker.store.bundles import row_sizes, rows_in
from keelmq.broker.store.commitlog import Segment
from keelmq.broker.store.disk import Disk
from keelmq.protocol.batch import read_head
from keelmq.protocol.errors import KeelError
from keelmq.protocol.record import MAGIC, MAX_HEADER_BYTES, RecordHeader, decode_header
from keelmq.protocol.units import KIB

_SMALLEST_WINDOW = 16 * KIB
_LARGEST_WINDOW = 256 * KIB
_LARGE_RECORD_BYTES = 32 * KIB
_SHORTEST_ANCHOR_BYTES = 4
_HEAD_BYTES = 64  # A batch's head is no longer than this.
# The scan releases the GIL this often. Otherwise the event loop would wait 5 ms for it each time.
_HEADERS_PER_GIL_RELEASE = 64


class Match(NamedTuple):
    header: RecordHeader
    indexes: list[int]


@dataclass
class ScanResult:
    matches: list[Match] = field(default_factory=list)  # the newest first
    damaged: int = 0
    stopped_at: int | None = None  # The match at this position reached the limit.
    is_last: bool = False  # Everything before this stretch is too old for the query.


class LogScan:
    """Searches the records that begin from `start` up to `stop`, within one segment.

    It runs once, and owns the window of the file that it has read last.
    """

    def __init__(self, disk: Disk, segment: Segment, start: int, stop: int, query: Query) -> None:
        self._disk = disk
        self._segment = segment
        self._query = query
        self._start = start
        self._stop = stop
        self._result = ScanResult()
        self._window_start = 0  # a position in the log
        self._window = b""
        self._headers_read = 0

    def run(self, limit: int) -> ScanResult:
        result = self._result
        try:
            self._file = self._disk.open(self._segment.path)
            for header, prefix in reversed(list(self._candidates())):
                if indexes := self._indexes_in(header, prefix, limit):
                    result.matches.append(Match(header, indexes))
                    limit -= len(indexes)
                    if limit <= 0:
                        result.stopped_at = header.position
                        break
        except OSError as error:
            if error.errno not in (errno.EIO, errno.ENOENT):
                raise
            result.damaged += 1
        return result

    def _candidates(self) -> Iterator[tuple[RecordHeader, bytes]]:
        first = self._next_header(self._start)
        timeline = self._query.timeline
        if first is None or timeline.is_newer_from(first, self._query.until_ms):
            return
        self._result.is_last = timeline.is_older_up_to(first, self._query.since_ms)
        position = first.position
        size = _SMALLEST_WINDOW
        while position < self._stop:
            self._load(position, size)
            last = self._header_at(0) and self._header_before(self._stop - position)
            if last is None:
                self._result.damaged += 1
                after = self._next_header(position + 1)
                position = after.position if after else self._stop
                continue
            for header in self._records_with_needles(last.position - position):
                if self._query.may_match(header):
                    yield header, self._metadata_prefix(header)
            if self._query.may_match(last):
                prefix = self._metadata_prefix(last)
                if any(needle in prefix for needle in self._query.needles):
                    yield last, prefix
            position = last.position + last.size
            is_large = last.size >= _LARGE_RECORD_BYTES
            size = _SMALLEST_WINDOW if is_large else min(4 * size, _LARGEST_WINDOW)

    def _records_with_needles(self, end: int) -> list[RecordHeader]:
        """Return the records in the window's first `end` bytes that contain a needle."""
        found: dict[int, RecordHeader] = {}
        for needle in self._query.needles:
            at = 0
            while (at := find_needle(self._window, needle, at, end)) >= 0:
                header = self._header_before(at + 1)
                assert header is not None  # The window begins with one.
                after = header.position + header.size - self._window_start
                if after <= at:  # The needle is in a record whose header is damaged.
                    self._result.damaged += 1
                    after = self._window.index(MAGIC, at + 1)  # There is one at `end`.
                else:
                    found[header.position] = header
                at = after
        return [found[position] for position in sorted(found)]

    def _metadata_prefix(self, header: RecordHeader) -> bytes:
        if _is_bundle(header):
            return self._bytes_at(header.position, header.size)
        lead = self._bytes_at(header.position, header.header_bytes + _HEAD_BYTES)
        try:
            head = read_head(lead[header.header_bytes :])
        except KeelError:
            self._result.damaged += 1
            return b""
        size = min(header.size, header.header_bytes + head.expanded_bytes - head.section_bytes)
        return self._bytes_at(header.position, size)

    def _indexes_in(self, header: RecordHeader, prefix: bytes, most: int) -> list[int]:
        if not prefix:
            return []
        time.sleep(0)  # This lets the event loop take the GIL.
        try:
            if sizes := row_sizes(header):  # All are given, since some may have fired.
                rows = enumerate(rows_in(prefix[header.header_bytes :], sizes))
                return [index for index, row in rows if self._query.matches_row(row)]
            head = read_head(memoryview(prefix)[header.header_bytes :])
            metadata = prefix[len(prefix) - head.metadata_bytes :]
            return self._query.indexes_in(head, metadata, most)
        except Exception:  # No checksum has been verified, so these bytes may be anything.
            self._result.damaged += 1
            return []

    def _next_header(self, position: int) -> RecordHeader | None:
        size = _SMALLEST_WINDOW
        while position < self._stop:
            self._load(position, size + MAX_HEADER_BYTES)
            at = -1
            end = min(size, self._stop - position) + len(MAGIC) - 1
            while (at := self._window.find(MAGIC, at + 1, end)) >= 0:
                if header := self._header_at(at):
                    return header
            position += size
            size = min(4 * size, _LARGEST_WINDOW)
        return None

    def _header_before(self, end: int) -> RecordHeader | None:
        """Return the window's last whole header that begins before `end`."""
        while (end := self._window.rfind(MAGIC, 0, end + len(MAGIC) - 1)) >= 0:
            if header := self._header_at(end):
                return header
        return None

    def _header_at(self, at: int) -> RecordHeader | None:
        self._headers_read += 1
        if self._headers_read % _HEADERS_PER_GIL_RELEASE == 0:
            time.sleep(0)
        try:
            header = decode_header(self._window, at)
        except KeelError:
            return None
        return header if header.position == self._window_start + at else None

    def _load(self, position: int, size: int) -> None:
        self._window_start = position
        self._window = self._file.read(position - self._segment.start, size)

    def _bytes_at(self, position: int, size: int) -> bytes:
        at = position - self._window_start
        if at + size <= len(self._window):
            return self._window[at : at + size]
        return self._file.read(position - self._segment.start, size)


def _is_bundle(header: RecordHeader) -> bool:
    try:
        return row_sizes(header) is not None
    except (KeelError, TypeError, ValueError):  # A body may imitate a header.
        return False


def find_needle(data: bytes, needle: bytes, at: int, end: int) -> int:
    """`bytes.find` crawls through zeros if its needle has some, as a default id's prefix does.

    So this looks for the needle's longest part without zeros, and then checks the rest.
    """
    anchor = max(needle.split(b"\0"), key=len)
    if len(anchor) < _SHORTEST_ANCHOR_BYTES:
        return data.find(needle, at, end)
    lead = needle.index(anchor)
    while (at := data.find(anchor, at + lead, end) - lead) >= 0:
        if data.startswith(needle, at, end):
            return at
        at += 1
    return -1
