"""Expands Kafka's compressed records, which do not say how large they are, within a bound."""

import struct
from collections.abc import Callable
from functools import cache

import cramjam
from kafka.errors import InvalidRecordError, UnsupportedCompressionTypeError

from keelmq.protocol.compression import Codec
from keelmq.protocol.errors import MessageTooLarge
from keelmq.protocol.limits import MAX_BATCH_BYTES

# Java's snappy begins with this and two version numbers, and then has blocks with their sizes.
_XERIAL_MAGIC = b"\x82SNAPPY\0"
_XERIAL_HEADER_BYTES = 16
_BLOCK_SIZE = struct.Struct(">I")
_MAX_BLOCKS = 16_384
_NO_ROOM = "failed to write whole buffer"  # cramjam tells a full buffer only by these words.


def expand(codec: int, data: memoryview) -> memoryview:
    """The result is valid until the next call. Kafka numbers its codecs as we do."""
    if codec not in _EXPAND_INTO:
        raise UnsupportedCompressionTypeError(f"compression {codec} is unknown")
    room = _room()
    try:
        return room[: _EXPAND_INTO[codec](data, room)]
    except (cramjam.DecompressionError, OSError, struct.error) as error:
        if _NO_ROOM in str(error):
            raise _too_large() from None
        raise InvalidRecordError("the records do not decompress") from None


@cache
def _room() -> memoryview:
    """One buffer serves all, since clearing a new one would cost more than most batches do."""
    return memoryview(bytearray(MAX_BATCH_BYTES))


def _expand_snappy(data: memoryview, room: memoryview) -> int:
    if data[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        return _expand_snappy_block(data, room)
    at = _XERIAL_HEADER_BYTES
    written = 0
    for _ in range(_MAX_BLOCKS):
        if at >= len(data):
            return written
        (size,) = _BLOCK_SIZE.unpack_from(data, at)
        at += _BLOCK_SIZE.size + size
        written += _expand_snappy_block(data[at - size : at], room[written:])
    raise _too_large()


def _expand_snappy_block(block: memoryview, room: memoryview) -> int:
    if cramjam.snappy.decompress_raw_len(block) > len(room):
        raise _too_large()
    return cramjam.snappy.decompress_raw_into(block, room)


def _too_large() -> MessageTooLarge:
    return MessageTooLarge(f"a batch may have {MAX_BATCH_BYTES} bytes before compression")


_EXPAND_INTO: dict[int, Callable[[memoryview, memoryview], int]] = {
    Codec.GZIP: cramjam.gzip.decompress_into,
    Codec.SNAPPY: _expand_snappy,
    Codec.LZ4: cramjam.lz4.decompress_into,
    Codec.ZSTD: cramjam.zstd.decompress_into,
}
