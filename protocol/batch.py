"""A batch: messages for one queue, stored by column, the same bytes from producer to consumer.

    head       fixed fields, see `BatchHead`
    metadata   a msgpack map of columns; each a list with an item a message, or one value for all
    bodies     a u32 length a message (unless all are equal), then the bodies; compressed as a whole

Only `cut_batch`, and the check of very large metadata, run a Python statement per message.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from io import BytesIO
from itertools import chain, repeat
from types import NoneType
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from keelmq.protocol.compression import Codec, compress, decompress
from keelmq.protocol.errors import InvalidBatch, MessageTooLarge, ProtocolError
from keelmq.protocol.limits import MAX_BATCH_BYTES, MAX_BATCH_MESSAGES, MAX_BODY_BYTES
from keelmq.protocol.packing import Buffer, pack, unpack

BATCH_VERSION = 1
ID_PREFIX_BYTES = 14
CUT_ID_BYTES = 34  # `cut_batch` may add this much for each message, to spell out its id.

_HEAD = struct.Struct(f">BBIQIII{ID_PREFIX_BYTES}s")
_VARYING = 0xFFFF_FFFF
_COUNT_CONTAINERS_FROM_BYTES = 512 * 1024
SPARE_CONTAINERS = 64
_BODIES_PER_CUT = 64
_COLUMN_TYPES: dict[str, set[type]] = {
    "keys": {str, bytes, NoneType},
    "tags": {str, NoneType},
    "headers": {dict, NoneType},
    "ids": {str, NoneType},
    "created": {int, NoneType},
    "kafka": {bytes, NoneType},
}

Key = str | bytes
Headers = dict[str, str | bytes]


class BatchHead(NamedTuple):
    version: int
    codec: int
    messages: int
    tag_bits: int
    metadata_bytes: int
    section_bytes: int  # This is the body section's size before compression.
    body_bytes: int  # This is each body's size, if they are all equal.
    id_prefix: bytes

    @property
    def expanded_bytes(self) -> int:
        return _HEAD.size + self.metadata_bytes + self.section_bytes


class Columns(NamedTuple):
    """Each is a list with an item for each message, or the one value that they all have."""

    keys: list[Key | None] | Key | None = None
    tags: list[str | None] | str | None = None
    headers: list[Headers | None] | Headers | None = None
    ids: list[str | None] | str | None = None
    created: list[int | None] | int | None = None  # These are times in ms, by the producer's word.
    # Only the gateway reads this. It has what the others cannot say of a Kafka record.
    kafka: list[bytes | None] | bytes | None = None


_NO_COLUMNS = Columns()


class EncodedBatch(NamedTuple):
    parts: tuple[bytes, ...]
    size: int
    expanded_bytes: int
    crc: int


class DecodedBatch(NamedTuple):
    head: BatchHead
    columns: Columns
    bodies: list[bytes]

    def column(self, name: str) -> list[Any]:
        """Return a column with an item for each message."""
        column = getattr(self.columns, name)
        return column if isinstance(column, list) else [column] * len(self.bodies)


def tag_bits(tags: Iterable[str | None]) -> int:
    """Set three bits out of 64 for each tag, as in a Bloom filter."""
    bits = 0
    for tag in set(tags):
        if tag is not None:
            hashed = crc32(tag.encode())
            bits |= 1 << (hashed & 63) | 1 << (hashed >> 6 & 63) | 1 << (hashed >> 12 & 63)
    return bits


def default_id(id_prefix: bytes, index: int) -> str:
    """Make the id of a message that was not given one."""
    return f"{id_prefix.hex()}{index:04x}"


def encode_batch(
    bodies: Sequence[bytes],
    id_prefix: bytes,
    columns: Columns = _NO_COLUMNS,
    codec: Codec = Codec.NONE,
) -> EncodedBatch:
    count = len(bodies)
    lengths = list(map(len, bodies))
    if _is_constant(lengths):
        body_bytes = lengths[0]
        section = b"".join(bodies)
    else:
        body_bytes = _VARYING
        section = b"".join([struct.pack(f">{count}I", *lengths), *bodies])
    metadata, bits = (b"", 0) if columns is _NO_COLUMNS else _encode_columns(columns)

    section_bytes = len(section)
    expanded_bytes = _HEAD.size + len(metadata) + section_bytes
    _check_size(count, expanded_bytes)
    if codec and len(compressed := compress(codec, section)) < section_bytes:
        section = compressed
    else:
        codec = Codec.NONE
    head = _HEAD.pack(
        BATCH_VERSION, codec, count, bits, len(metadata), section_bytes, body_bytes, id_prefix
    )
    head += metadata
    crc = crc32(section, crc32(head))
    return EncodedBatch((head, section), len(head) + len(section), expanded_bytes, crc)


def cut_batch(batch: DecodedBatch, indexes: Sequence[int]) -> EncodedBatch:
    """Encode some of a batch's messages, uncompressed. They keep their ids."""

    def part(column: Any) -> Any:
        return list(map(column.__getitem__, indexes)) if isinstance(column, list) else column

    prefix = batch.head.id_prefix
    columns = Columns._make(map(part, batch.columns))
    if indexes[-1] != len(indexes) - 1:  # A default id follows from the message's index.
        given = columns.ids if isinstance(columns.ids, list) else repeat(columns.ids)
        ids = [each or default_id(prefix, at) for at, each in zip(indexes, given, strict=False)]
        columns = columns._replace(ids=list(ids))
    return encode_batch(part(batch.bodies), prefix, columns)


def _is_constant(column: list[Any]) -> bool:
    return bool(column[0] == column[-1]) and column.count(column[0]) == len(column)


def _encode_columns(columns: Columns) -> tuple[bytes, int]:
    present: dict[str, Any] = {}
    for name, column in zip(Columns._fields, columns, strict=True):
        value = column[0] if isinstance(column, list) and _is_constant(column) else column
        if value is not None:
            present[name] = value
    return pack(present) if present else b"", _column_tag_bits(present.get("tags"))


def _column_tag_bits(tags: list[str | None] | str | None) -> int:
    return 0 if tags is None else tag_bits(tags if isinstance(tags, list) else [tags])


def _check_size(count: int, expanded_bytes: int) -> None:
    if count > MAX_BATCH_MESSAGES or expanded_bytes > MAX_BATCH_BYTES:
        raise MessageTooLarge(
            f"a batch of {count} messages takes {expanded_bytes} bytes before compression; the "
            f"limits are {MAX_BATCH_MESSAGES} and {MAX_BATCH_BYTES}, so send smaller batches"
        )


def read_head(batch: Buffer) -> BatchHead:
    if len(batch) < _HEAD.size:
        raise InvalidBatch(f"a batch has {len(batch)} bytes, too few for its head")
    head = BatchHead._make(_HEAD.unpack_from(batch))
    if head.version != BATCH_VERSION:
        raise InvalidBatch(
            f"the batch has format {head.version}, and this release reads {BATCH_VERSION}: "
            "upgrade KeelMQ"
        )
    if head.messages == 0:
        raise InvalidBatch("a batch must hold at least one message")
    _check_size(head.messages, max(len(batch), head.expanded_bytes))
    return head


def check_batch(batch: memoryview, head: BatchHead, crc: int) -> None:
    """Prove that consumers will be able to decode a batch, without building its bodies."""
    check_bodies(batch, head, crc)
    check_tag_bits(head, _column_tag_bits(read_columns(batch, head).tags))


def check_bodies(batch: memoryview, head: BatchHead, crc: int) -> None:
    """Check all of a batch but its metadata."""
    if crc32(batch) != crc:
        raise InvalidBatch("the batch does not match its CRC-32: it was damaged or summed wrongly")
    _read_body_section(batch, head)


def check_tag_bits(head: BatchHead, bits: int) -> None:
    if head.tag_bits != bits:
        raise InvalidBatch("the batch's tag bits are not those of its tags")


def check_column(name: str, values: list[Any]) -> None:
    """Check some or all of a column's values. An unknown column may hold anything."""
    if name in _COLUMN_TYPES and not _is_sound_column(name, values):
        raise InvalidBatch(f"the batch's {name} hold a value of the wrong type")


def decode_batch(batch: memoryview) -> DecodedBatch:
    """Decode a batch whose checksum has been verified."""
    head = read_head(batch)
    lengths, joined = _read_body_section(batch, head)
    bodies: list[bytes] = []
    if 0 < head.body_bytes != _VARYING and head.messages >= _BODIES_PER_CUT:
        cutter = _cutter_for(head.body_bytes)
        rest = head.messages % _BODIES_PER_CUT
        whole_bytes = len(joined) - rest * head.body_bytes
        for cut in cutter.iter_unpack(joined[:whole_bytes]):
            bodies += cut
        lengths = repeat(head.body_bytes, rest)
        joined = joined[whole_bytes:]
    bodies += map(BytesIO(joined).read, lengths)
    return DecodedBatch(head, read_columns(batch, head), bodies)


@lru_cache(maxsize=64)
def _cutter_for(body_bytes: int) -> struct.Struct:
    """A struct cuts equal bodies twice as fast as reading them one by one, and spares a copy."""
    return struct.Struct(f"{body_bytes}s" * _BODIES_PER_CUT)


def _read_body_section(batch: memoryview, head: BatchHead) -> tuple[Iterable[int], memoryview]:
    section = batch[_HEAD.size + head.metadata_bytes :]
    if head.codec:
        section = memoryview(decompress(head.codec, section, head.section_bytes))
    count = head.messages
    lengths: Iterable[int]
    if head.body_bytes != _VARYING:
        lengths = repeat(head.body_bytes, count)
        table_bytes = 0
        total = head.body_bytes * count
        longest = head.body_bytes
    elif len(section) >= 4 * count:
        lengths = struct.unpack_from(f">{count}I", section)
        table_bytes = 4 * count
        total = sum(lengths)
        longest = max(lengths) if total > MAX_BODY_BYTES else 0
    else:
        raise miscounted(count)
    if not table_bytes + total == len(section) == head.section_bytes:
        raise miscounted(count)
    if longest > MAX_BODY_BYTES:
        raise MessageTooLarge(f"a body has {longest} bytes; the limit is {MAX_BODY_BYTES}")
    return lengths, section[table_bytes:]


def miscounted(count: int) -> InvalidBatch:
    return InvalidBatch(f"the batch declares a count of {count} messages, but holds something else")


def metadata_of(batch: memoryview, head: BatchHead) -> memoryview:
    return batch[_HEAD.size : _HEAD.size + head.metadata_bytes]


def read_columns(batch: memoryview, head: BatchHead) -> Columns:
    if not head.metadata_bytes:
        return _NO_COLUMNS
    packed = metadata_of(batch, head)
    try:
        metadata = unpack(packed, **_bounds_for(head))
    except ProtocolError as error:
        raise InvalidBatch(f"the batch's metadata is {error}") from None
    if type(metadata) is not dict or len(packed) != head.metadata_bytes:
        raise InvalidBatch("the batch's metadata must be a msgpack map of the declared size")
    for name in metadata.keys() & _COLUMN_TYPES.keys():
        values = metadata[name]
        if type(values) is not list:
            values = [values]
        elif len(values) != head.messages:
            raise miscounted(head.messages)
        check_column(name, values)
    return Columns._make(map(metadata.get, Columns._fields))


def read_lone_columns(metadata: list[bytes]) -> Columns | None:
    """Join the metadata of small batches of one message each. Return None if any is unusual."""
    try:
        maps: list[Any] = [unpack(packed) if packed else {} for packed in metadata]
    except ProtocolError:
        return None
    if not _has_types(maps, {dict}):
        return None
    columns: dict[str, Any] = {}
    for name in _COLUMN_TYPES.keys() & set().union(*maps):
        columns[name] = list(map(dict.get, maps, repeat(name)))
        if not _is_sound_column(name, columns[name]):
            return None
    return Columns(**columns)


def _is_sound_column(name: str, values: list[Any]) -> bool:
    return _has_types(values, _COLUMN_TYPES[name]) and (
        name != "headers" or _are_headers(list(filter(None, values)))
    )


def _bounds_for(head: BatchHead) -> dict[str, Any]:
    """A byte can stand for an empty map or list, so large metadata has those counted."""
    if head.metadata_bytes < _COUNT_CONTAINERS_FROM_BYTES:
        return {}
    return container_counter(head.messages + SPARE_CONTAINERS)


def container_counter(most: int) -> dict[str, Any]:
    """Return the options by which msgpack refuses more than this many maps and lists."""
    allowance = iter(range(most))

    def count(container: object) -> object:
        if next(allowance, None) is None:
            raise ValueError("it holds more maps and lists than its messages can have")
        return container

    return {"list_hook": count, "object_hook": count}


def _has_types(values: Iterable[object], allowed: set[type]) -> bool:
    return allowed.issuperset(map(type, values))


def _are_headers(maps: list[dict[object, object]]) -> bool:
    names: set[object] = set().union(*maps)  # Most messages have the same few.
    values = chain.from_iterable(map(dict.values, maps))
    return _has_types(names, {str}) and _has_types(values, {str, bytes})
