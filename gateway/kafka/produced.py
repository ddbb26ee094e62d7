"""Turns the records that a client produced for one partition into a batch.

Usual records cost no Python statement each. Those of Kafka's two old formats do.
"""

import secrets
import struct
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.legacy_records import LegacyRecordBatch
from kafka.errors import CorruptRecordError, InvalidRecordError, InvalidTxnStateError

from keelmq.gateway.kafka.compression import expand
from keelmq.gateway.kafka.errors import REFUSALS
from keelmq.gateway.kafka.remainder import HeaderList, remainder_of
from keelmq.protocol.batch import ID_PREFIX_BYTES, Columns, EncodedBatch, encode_batch
from keelmq.protocol.compression import Codec
from keelmq.protocol.errors import MessageTooLarge
from keelmq.protocol.limits import (
    MAX_BATCH_MESSAGES,
    MAX_BODY_BYTES,
    MAX_HEADERS,
    MAX_HEADERS_BYTES,
    MAX_KEY_BYTES,
)
from keelmq.protocol.packing import Buffer

# The codec would decompress without a bound, so that is done here, from these places in a batch.
_FRAMING = struct.Struct(">8xi4xb")  # Every format has its length and its magic number here.
_LENGTH_ENDS_AT = 12
_BATCH_CODEC_AT = 22
_BATCH_HEADER_BYTES = 61
_LEGACY_CODEC_AT = 17
_CODEC_MASK = 0x07
# The codec reads a number before it checks that it is within the buffer.
_PADDING = bytes(64)


class Numbered(NamedTuple):
    """How an idempotent producer has numbered a batch."""

    producer_id: int
    epoch: int
    first_sequence: int


class ProducedBatch(NamedTuple):
    encoded: EncodedBatch
    messages: int
    numbered: Numbered | None


def transcode(records: bytes | None) -> ProducedBatch:
    """Raise one of the `REFUSALS` unless all the records can be stored as they are."""
    try:
        decoded, codec, numbered = _decode(_padded(records or b""))
    except REFUSALS:
        raise
    except Exception as error:  # The codec has many ways to say that the bytes are wrong.
        raise InvalidRecordError(f"the records are malformed: {str(error)[:100]}") from None
    if not decoded:
        raise InvalidRecordError("a batch needs at least one record")
    if len(decoded) > MAX_BATCH_MESSAGES:
        raise MessageTooLarge(f"a batch may have {MAX_BATCH_MESSAGES} records")
    bodies, columns = _columns_of(decoded)
    encoded = encode_batch(bodies, secrets.token_bytes(ID_PREFIX_BYTES), columns, Codec(codec))
    return ProducedBatch(encoded, len(bodies), numbered)


def _padded(*parts: Buffer) -> memoryview:
    return memoryview(b"".join([*parts, _PADDING]))[: -len(_PADDING)]


def _uncompressed(header: memoryview, codec_at: int, rest: Buffer = b"") -> memoryview:
    """Copy a header with its codec cleared, and put the rest behind it."""
    changed = bytearray(header)
    changed[codec_at] &= ~_CODEC_MASK
    return _padded(changed, rest)


def _decode(data: memoryview) -> tuple[list[Any], int, Numbered | None]:
    length, magic = _FRAMING.unpack_from(data)
    if magic in (0, 1):
        records = list(islice(_legacy_records(data, may_wrap=True), MAX_BATCH_MESSAGES + 1))
        return records, data[_LEGACY_CODEC_AT] & _CODEC_MASK, None
    if magic != 2 or not _BATCH_HEADER_BYTES <= len(data) == _LENGTH_ENDS_AT + length:
        raise InvalidRecordError("a partition's records must be one whole batch")
    batch = DefaultRecordBatch(data)
    _check_crc(batch)
    if batch.is_transactional or batch.is_control_batch:
        raise InvalidTxnStateError("KeelMQ has no Kafka transactions")
    numbered = None
    if batch.producer_id >= 0:
        numbered = Numbered(batch.producer_id, batch.producer_epoch, batch.base_sequence)
        if min(numbered) < 0:
            raise InvalidRecordError("a batch with a producer id needs an epoch and a sequence")
    if codec := batch.compression_type:
        expanded = expand(codec, data[_BATCH_HEADER_BYTES:])
        header = data[:_BATCH_HEADER_BYTES]
        batch = DefaultRecordBatch(_uncompressed(header, _BATCH_CODEC_AT, expanded))
    return list(islice(batch, MAX_BATCH_MESSAGES + 1)), codec, numbered


def _legacy_records(data: memoryview, *, may_wrap: bool) -> Iterator[Any]:
    """A compressed message is a wrapper, whose value is more messages."""
    is_first = True
    while data:
        length, magic = _FRAMING.unpack_from(data)
        size = _LENGTH_ENDS_AT + length
        if magic not in (0, 1) or not _LEGACY_CODEC_AT < size <= len(data):
            raise InvalidRecordError("a message is cut short, or of another format")
        message = data[:size]
        data = data[size:]
        batch = LegacyRecordBatch(message, magic)
        _check_crc(batch)
        if not (codec := message[_LEGACY_CODEC_AT] & _CODEC_MASK):
            yield from batch
        elif may_wrap and is_first and not data:
            (wrapper,) = LegacyRecordBatch(_uncompressed(message, _LEGACY_CODEC_AT), magic)
            expanded = _padded(expand(codec, memoryview(wrapper.value)))
            yield from _legacy_records(expanded, may_wrap=False)
        else:
            raise InvalidRecordError("a compressed message must be its partition's only one")
        is_first = False


def _check_crc(batch: Any) -> None:
    if not batch.validate_crc():
        raise CorruptRecordError("the records do not match their checksum")


def _columns_of(records: list[Any]) -> tuple[list[bytes], Columns]:
    values = list(map(attrgetter("value"), records))
    keys = list(map(attrgetter("key"), records))
    times = list(map(attrgetter("timestamp"), records))
    header_lists = list(map(attrgetter("headers"), records))
    if max(map(len, filter(None, keys)), default=0) > MAX_KEY_BYTES:
        raise InvalidRecordError(f"a key may have {MAX_KEY_BYTES} bytes")
    if None in times or min(times) < 0:  # Such a record has no time, and gets the broker's.
        times = [None if time is None or time < 0 else time for time in times]
    has_remainders = None in values
    headers: list[Any] | None = None
    if any(header_lists):
        headers = list(map(dict, header_lists))
        header_values = list(chain.from_iterable(map(dict.values, headers)))
        if None in header_values or len(header_values) < sum(map(len, header_lists)):
            has_remainders = True
            headers = [{name: value or b"" for name, value in each} for each in header_lists]
        if has_remainders or not _are_surely_small(headers, header_values):
            _check_header_sizes(header_lists)
    remainders = None
    if has_remainders:
        remainders = list(map(remainder_of, values, header_lists))
        values = [value or b"" for value in values]
    if max(map(len, values)) > MAX_BODY_BYTES:
        raise MessageTooLarge(f"a value may have {MAX_BODY_BYTES} bytes")
    return values, Columns(keys=keys, headers=headers, created=times, kafka=remainders)


def _are_surely_small(headers: list[dict[str, bytes]], values: list[bytes]) -> bool:
    most = max(map(len, headers))
    longest_name = max(len(name.encode()) for name in set().union(*headers))
    return (
        most <= MAX_HEADERS and most * (longest_name + max(map(len, values))) <= MAX_HEADERS_BYTES
    )


def _check_header_sizes(header_lists: Sequence[HeaderList]) -> None:
    for headers in header_lists:
        if len(headers) > MAX_HEADERS or (
            sum(len(name.encode()) + len(value or b"") for name, value in headers)
            > MAX_HEADERS_BYTES
        ):
            raise InvalidRecordError(
                f"a record may have {MAX_HEADERS} headers, of {MAX_HEADERS_BYTES} bytes in all"
            )
