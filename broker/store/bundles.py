"""A *bundle*: a `HELD` record whose messages each have a timer of their own.

Its payload is no batch, but a row for each message, so that one can be read without the others. A
row is a CRC-32 and then a `MessageRow` in msgpack, without the optional fields at its end that are
None. The `delay_each` step in the record's header gives the rows' sizes. Bundles are written from
feature level 2 on.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise, repeat, starmap
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from keelmq.protocol.batch import (
    ID_PREFIX_BYTES,
    Columns,
    Headers,
    Key,
    decode_batch,
    default_id,
    encode_batch,
    read_head,
)
from keelmq.protocol.errors import CorruptData
from keelmq.protocol.packing import Buffer, pack, unpack
from keelmq.protocol.record import Kind, RecordHeader, steps_of

FROM_LEVEL = 2

_CRC_BYTES = 4
# With this header before them, many rows are decoded in one call.
_MSGPACK_LIST = struct.Struct(">BI")
_MSGPACK_LIST_MARK = 0xDD
_UNUSED_ID_PREFIX = bytes(ID_PREFIX_BYTES)  # Each row has an id of its own.


class MessageRow(NamedTuple):
    due_ms: int
    topic_id: int
    queue: int
    body: bytes
    key: Key | None
    tag: str | None
    headers: Headers | None
    id: str
    created: int | None = None
    kafka: bytes | None = None


def pack_row(row: MessageRow) -> bytes:
    if row.kafka is not None:
        packed = pack(row[:])
    else:
        packed = pack(row[:-2] if row.created is None else row[:-1])
    return crc32(packed).to_bytes(_CRC_BYTES) + packed


def unpack_rows(stored: Sequence[Buffer]) -> list[MessageRow]:
    packed = [data[_CRC_BYTES:] for data in stored]
    crcs = b"".join([data[:_CRC_BYTES] for data in stored])
    if not all(packed) or crcs != struct.pack(f">{len(packed)}I", *map(crc32, packed)):
        raise CorruptData("a delayed message fails its checksum")
    list_header = _MSGPACK_LIST.pack(_MSGPACK_LIST_MARK, len(packed))
    return list(starmap(MessageRow, unpack(b"".join([list_header, *packed]))))


def row_sizes(header: RecordHeader) -> list[int] | None:
    """Return None unless the record is a bundle."""
    if header.kind == Kind.HELD:
        for name, *fields in steps_of(header):
            if name == "delay_each":
                _due_times, sizes = fields
                return list(sizes)
    return None


def rows_in(payload: Buffer, sizes: Sequence[int]) -> list[MessageRow]:
    return unpack_rows([payload[at:end] for at, end in pairwise(accumulate(sizes, initial=0))])


def fits_rows(batch: Buffer) -> bool:
    """Tell whether rows would keep all of a checked batch. A newer SDK may add columns."""
    head = read_head(batch)
    if not head.metadata_bytes:
        return True
    end = head.expanded_bytes - head.section_bytes
    return set(Columns._fields).issuperset(unpack(batch[end - head.metadata_bytes : end]))


def rows_of(batch: Buffer, topic_id: int, queue: int, due_times: Sequence[int]) -> list[MessageRow]:
    """Take a checked batch apart."""
    head, columns, bodies = decode_batch(memoryview(batch))
    cells: list[Any] = [each if isinstance(each, list) else repeat(each) for each in columns]
    keys, tags, headers, given_ids, *optional = cells
    ids = [
        given or default_id(head.id_prefix, index)
        for index, given in zip(range(head.messages), given_ids, strict=False)
    ]
    fields = due_times, repeat(topic_id), repeat(queue), bodies, keys, tags, headers, ids
    return list(map(MessageRow._make, zip(*fields, *optional, strict=False)))


def batch_of(rows: Sequence[MessageRow]) -> tuple[bytes, int]:
    """Put rows together, and return the batch and its checksum."""
    _due_times, _topic_ids, _queues, bodies, *columns = zip(*rows, strict=True)
    encoded = encode_batch(bodies, _UNUSED_ID_PREFIX, Columns._make(map(list, columns)))
    return b"".join(encoded.parts), encoded.crc
