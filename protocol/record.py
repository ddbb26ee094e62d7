"""A record: the broker's checksummed header around a batch or a change of state.

Records are what the CommitLog holds, and they reach followers and consumers byte for byte.
"""

import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from keelmq.protocol.errors import CorruptData, InvalidArgument, UnsupportedVersion
from keelmq.protocol.packing import Buffer, pack, unpack
from keelmq.protocol.units import MIB

MAGIC = b"KEEL"
RECORD_VERSION = 1
MAX_RECORD_BYTES = 12 * MIB
# An earlier release admitted more topics than fit in a record, and its folders must open.
MAX_SNAPSHOT_BYTES = 64 * MIB

# Magic, CRC and header length keep their places in every version, so that a newer record can be
# told from a damaged one.
_LEAD = struct.Struct(">4sI")
_FIELDS = struct.Struct(">HBBIQQIIQQIQIQBBQIQQ")
_HEADER = struct.Struct(">4xI" + _FIELDS.format[1:] + "0s")  # `0s` reads as no extensions.
_EXTENSION = struct.Struct(">HH")
_MUST_UNDERSTAND = 0x8000
_STEPS = 0x0001  # Only brokers need to understand this extension.

HEADER_BYTES = _HEADER.size
MAX_HEADER_BYTES = 4096

# This flag is set when no earlier batch of the producer was unresolved on this queue.
OPENS_WINDOW = 0x01
# This flag is set on the snapshot with which each file of the CommitLog begins.
STARTS_SEGMENT = 0x02


class Kind(IntEnum):
    MESSAGES = 1
    SNAPSHOT = 2
    SNAPSHOT_PART = 3
    SNAPSHOT_END = 4
    EPOCH = 5
    TOPIC = 6
    LOG_START = 7
    FILLER = 8
    GROUP = 9
    ACCESS = 10
    HELD = 11  # A pending batch, which is in no queue.
    STEPS = 12
    FEATURE_LEVEL = 13  # From feature level 2 on.
    CLUSTER = 14  # From feature level 2 on.
    FORGET_PRODUCERS = 15  # From feature level 2 on.
    ARCHIVE = 16  # From feature level 2 on.
    CONFIGURATION = 17  # From feature level 2 on.


# The state needs only the headers of these kinds, so a replay skips their payloads.
BATCH_KINDS = Kind.MESSAGES, Kind.HELD


class RecordHeader(NamedTuple):
    crc: int
    header_bytes: int
    version: int
    kind: int
    size: int
    position: int
    epoch: int
    previous_crc: int
    payload_crc: int
    time_ms: int
    topic_id: int
    queue: int
    first_offset: int
    messages: int
    tag_bits: int
    codec: int
    flags: int
    producer_id: int
    producer_epoch: int
    sequence: int
    steady_ms: int
    extensions: bytes


class BatchFields(NamedTuple):
    """The fields of a header that describe its batch. They are zero in other kinds of record."""

    topic_id: int = 0
    queue: int = 0
    first_offset: int = 0
    messages: int = 0
    tag_bits: int = 0
    codec: int = 0
    flags: int = 0
    producer_id: int = 0
    producer_epoch: int = 0
    sequence: int = 0


NO_BATCH = BatchFields()


def encode_header(
    kind: int,
    payload_bytes: int,
    payload_crc: int,
    *,
    position: int,
    epoch: int,
    previous_crc: int,
    time_ms: int,
    steady_ms: int | None = None,
    batch: BatchFields = NO_BATCH,
    extensions: bytes = b"",
) -> tuple[RecordHeader, bytes]:
    """Raise `InvalidArgument` for a record that could not be read back."""
    header_bytes = HEADER_BYTES + len(extensions)
    size = header_bytes + payload_bytes
    if header_bytes > MAX_HEADER_BYTES or (size > MAX_RECORD_BYTES and _is_too_large(kind, size)):
        raise InvalidArgument(
            f"this needs a record of {size} bytes with a header of {header_bytes}, and the limits "
            f"are {MAX_RECORD_BYTES} and {MAX_HEADER_BYTES}: ask for less at a time"
        )
    framing = (header_bytes, RECORD_VERSION, kind, size, position, epoch, previous_crc)
    fields = (*framing, payload_crc, time_ms, *batch, time_ms if steady_ms is None else steady_ms)
    try:
        packed = _FIELDS.pack(*fields) + extensions
    except struct.error as error:
        raise InvalidArgument(f"a number does not fit in a record's header: {error}") from None
    crc = crc32(packed)
    return RecordHeader._make((crc, *fields, extensions)), _LEAD.pack(MAGIC, crc) + packed


def _is_too_large(kind: int, size: int) -> bool:
    return size > (MAX_SNAPSHOT_BYTES if kind == Kind.SNAPSHOT else MAX_RECORD_BYTES)


def decode_header(data: Buffer, at: int = 0) -> RecordHeader:
    """Read and verify the header at `at`. The payload need not be in `data`."""
    if len(data) - at < HEADER_BYTES:
        raise CorruptData("a record's header is cut short")
    if data[at : at + len(MAGIC)] != MAGIC:
        raise CorruptData("a record does not begin with the magic bytes")
    header = RecordHeader._make(_HEADER.unpack_from(data, at))
    if crc32(data[at + _LEAD.size : at + header.header_bytes]) != header.crc:
        raise CorruptData("a record's header fails its checksum")
    if header.version > RECORD_VERSION:
        raise _too_new(f"format {header.version}")
    if not HEADER_BYTES <= header.header_bytes <= header.size or (
        header.size > MAX_RECORD_BYTES and _is_too_large(header.kind, header.size)
    ):
        raise CorruptData("a record's header gives impossible lengths")
    if header.header_bytes > HEADER_BYTES:
        header = header._replace(
            extensions=bytes(data[at + HEADER_BYTES : at + header.header_bytes])
        )
        for extension_type, _ in _extensions_of(header):
            if extension_type & _MUST_UNDERSTAND:
                raise _too_new(f"extension {extension_type:#06x}")
    return header


def _extensions_of(header: RecordHeader) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + _EXTENSION.size <= len(header.extensions):
        extension_type, size = _EXTENSION.unpack_from(header.extensions, at)
        at += _EXTENSION.size + size
        yield extension_type, header.extensions[at - size : at]


def with_steps(steps: Sequence[Sequence[Any]]) -> bytes:
    """Encode the extensions of a record that also changes what is pending."""
    packed = pack(steps)
    if len(packed) > MAX_HEADER_BYTES:
        raise InvalidArgument(f"steps of {len(packed)} bytes do not fit in a record's header")
    return _EXTENSION.pack(_STEPS, len(packed)) + packed if steps else b""


def steps_of(header: RecordHeader) -> list[list[Any]]:
    found = (value for extension_type, value in _extensions_of(header) if extension_type == _STEPS)
    return [step for value in found for step in unpack(value)]


def _too_new(what: str) -> UnsupportedVersion:
    return UnsupportedVersion(
        f"a record uses {what}, which is from a newer release: upgrade KeelMQ"
    )


def verified_payload(header: RecordHeader, data: memoryview, at: int = 0) -> memoryview:
    payload = data[at + header.header_bytes : at + header.size]
    if len(payload) != header.size - header.header_bytes:
        raise CorruptData("a record is cut short")
    if crc32(payload) != header.payload_crc:
        raise CorruptData("a record's payload fails its checksum")
    return payload


def read_records(data: memoryview) -> Iterator[tuple[RecordHeader, memoryview]]:
    """Verify and yield each of the whole records in `data`, with its payload."""
    at = 0
    while at < len(data):
        header = decode_header(data, at)
        yield header, verified_payload(header, data, at)
        at += header.size
