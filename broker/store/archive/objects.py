"""An object: a run of one queue's records, byte for byte, in blocks behind an index.

    head     `KEELARCH`, the format, and the index's size and CRC-32
    index    msgpack: whose object it is, and each block's offsets, size, CRC-32 and times
    blocks   whole records with consecutive offsets. Messages that a repair gave up lie between two.

Nothing here does I/O, but it may take long, and so belongs on a thread.
"""

import struct
import time
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from keelmq.broker.state.changes import ArchivedObject
from keelmq.broker.state.rows import newer_release
from keelmq.broker.store.clock import Timeline
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import CorruptData
from keelmq.protocol.packing import Buffer, pack, unpack
from keelmq.protocol.record import decode_header
from keelmq.protocol.units import KIB

FORMAT = 1
MAX_BLOCKS = 200
INDEX_BYTES = 16 * KIB  # The head and the index of that many blocks fit in this.

_MAGIC = b"KEELARCH"
_HEAD = struct.Struct(">8sHII")
_BLOCK_BYTES = 512 * KIB
# These are the fields of a record's header that `Block` has columns for, in their order.
_RECORD = struct.Struct(">12xIQQ8xQ12xQIQ22xQ")
_RECORD_FIELDS = 8
_RECORDS_PER_GIL_RELEASE = 256


class Run(NamedTuple):
    """Verified records with consecutive offsets."""

    first: int
    end: int
    records: Buffer


class BlockEntry(NamedTuple):
    """The last three are the highest among its records, as in `ArchivedObject`."""

    first: int
    end: int
    size: int
    crc: int
    latest_ms: int
    steady_ms: int
    epoch: int


class Index(NamedTuple):
    blocks: list[BlockEntry]
    starts: list[int]  # Each block begins at this byte of the object.


class Block:
    """Verified records, with a column for each field of their headers by which they are found."""

    def __init__(self, records: Buffer) -> None:
        self.records = memoryview(records)
        fields = array("Q")
        at = 0
        while at < len(records):
            header = _RECORD.unpack_from(records, at)
            fields.extend(header)
            at += header[0]
            if len(fields) % (_RECORD_FIELDS * _RECORDS_PER_GIL_RELEASE) == 0:
                time.sleep(0)  # This lets the event loop take the GIL.
        columns = [fields[column::_RECORD_FIELDS] for column in range(_RECORD_FIELDS)]
        sizes, self.positions, self.epoch, self.latest_ms, self.firsts, counts = columns[:6]
        self.tag_bits, self.steady_ms = columns[6:]
        self.firsts.append(self.firsts[-1] + counts[-1])  # This and `starts` end with the end.
        self.starts = array("Q", accumulate(sizes, initial=0))
        self.size_bytes = len(records) + len(fields) * fields.itemsize


class Encoded(NamedTuple):
    archived: ArchivedObject
    parts: list[Buffer]
    crc: int  # of all the parts


def encode_object(
    object_id: int, key: QueueKey, offsets: range, runs: Sequence[Run], timeline: Timeline
) -> Encoded:
    entries = []
    parts: list[Buffer] = []
    began_ms = 0
    for run in _joined(runs):
        block = Block(run.records)
        began_ms = began_ms or block.steady_ms[0]
        # A clock that was behind must not hide the block from a search by time.
        corrected_ms = timeline.latest_ms(decode_header(run.records, block.starts[-2]))
        times = max(corrected_ms, max(block.latest_ms)), max(block.steady_ms), block.epoch[-1]
        entries.append(BlockEntry(run.first, run.end, len(run.records), crc32(run.records), *times))
        parts.append(run.records)
    index = pack({"object": _identity(object_id, key, offsets), "blocks": entries})
    parts.insert(0, _HEAD.pack(_MAGIC, FORMAT, len(index), crc32(index)) + index)
    steady_ms = max((entry.steady_ms for entry in entries), default=0)
    archived = ArchivedObject(
        id=object_id,
        first=offsets.start,
        end=offsets.stop,
        size=sum(map(len, parts)),
        span_s=(steady_ms - began_ms) // 1000,
        latest_ms=max((entry.latest_ms for entry in entries), default=0),
        steady_ms=steady_ms,
        epoch=max((entry.epoch for entry in entries), default=0),
    )
    crc = 0
    for part in parts:
        crc = crc32(part, crc)
    return Encoded(archived, parts, crc)


def _joined(runs: Sequence[Run]) -> list[Run]:
    """Join small neighbours, since each block costs a request."""
    groups: list[list[Run]] = []
    size_bytes = 0
    for run in runs:
        if not groups or size_bytes >= _BLOCK_BYTES or groups[-1][-1].end != run.first:
            groups.append([])
            size_bytes = 0
        groups[-1].append(run)
        size_bytes += len(run.records)
    return [
        Run(group[0].first, group[-1].end, b"".join([run.records for run in group]))
        for group in groups
    ]


def _identity(object_id: int, key: QueueKey, offsets: range) -> list[int]:
    return [object_id, *key, offsets.start, offsets.stop]


def decode_index(data: Buffer, key: QueueKey, archived: ArchivedObject) -> Index:
    """Read the index from an object's first bytes, and check that it is the one in the log."""
    if len(data) < _HEAD.size:
        raise CorruptData("it is cut short")
    magic, version, size, crc = _HEAD.unpack_from(data)
    packed = memoryview(data)[_HEAD.size : _HEAD.size + size]
    if magic != _MAGIC or not size or crc32(packed) != crc:
        raise CorruptData("its index fails its checksum")
    if version > FORMAT:
        raise newer_release(f"an object of the archive has format {version}")
    index = unpack(packed)
    if index["object"] != _identity(archived.id, key, range(archived.first, archived.end)):
        raise CorruptData("it holds another object")
    blocks = list(map(BlockEntry._make, index["blocks"]))
    sizes = (entry.size for entry in blocks)
    return Index(blocks, list(accumulate(sizes, initial=_HEAD.size + size)))


def checked_block(data: Buffer, entry: BlockEntry) -> Buffer:
    if len(data) != entry.size or crc32(data) != entry.crc:
        raise CorruptData("a block of it is cut short, or fails its checksum")
    return data


def decode_object(data: Buffer, key: QueueKey, archived: ArchivedObject) -> list[Run]:
    """Verify a whole object."""
    index = decode_index(data, key, archived)
    view = memoryview(data)
    return [
        Run(entry.first, entry.end, checked_block(view[at : at + entry.size], entry))
        for at, entry in zip(index.starts, index.blocks, strict=False)
    ]
