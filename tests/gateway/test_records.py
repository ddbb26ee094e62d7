"""Transcoding, with kafka-python's codec on the other side."""

import gzip
import struct
import zlib

import cramjam
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka import errors
from kafka.record.util import calc_crc32c

from keelmq.gateway.kafka.errors import REFUSALS, refusal_of
from keelmq.gateway.kafka.fetched import FetchedRecords
from keelmq.gateway.kafka.produced import transcode
from keelmq.protocol.batch import Columns, check_batch, decode_batch, encode_batch, read_head
from keelmq.protocol.limits import MAX_BATCH_BYTES, MAX_BATCH_MESSAGES, MAX_BODY_BYTES
from keelmq.protocol.packing import pack
from support.kafka_wire import CODECS, batch_of, records_in

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)

STORED_MS = 77
nullable = st.none() | st.binary(max_size=20)
records = st.lists(
    st.fixed_dictionaries(
        {
            "key": nullable,
            "value": nullable,
            "timestamp": st.integers(0, (1 << 63) - 1),
            "headers": st.lists(st.tuples(st.sampled_from(["", "a", "é"]), nullable), max_size=3),
        }
    ),
    min_size=1,
    max_size=8,
)


def stored(data):
    """Make the broker's checks, and decode as a consumer does."""
    encoded = transcode(data).encoded
    batch = memoryview(b"".join(encoded.parts))
    check_batch(batch, read_head(batch), encoded.crc)
    return decode_batch(batch)


def fetched(batch, magic=2, skip=0, limit_bytes=1 << 30):
    part = FetchedRecords(magic, 500 + skip, limit_bytes)
    part.add(batch, 500, STORED_MS)
    found = records_in(part.build())
    assert [record.offset for record in found] == list(range(500 + skip, part.next_offset))
    return found


def fields(record):
    return {name: getattr(record, name) for name in ("key", "value", "timestamp", "headers")}


def resealed(batch, *, codec=None, rest=None):
    """Give a changed batch the length and the checksum that it would have had."""
    batch = bytearray(batch if rest is None else batch[:61] + rest)
    if codec is not None:
        batch[22] = codec
    struct.pack_into(">i", batch, 8, len(batch) - 12)
    struct.pack_into(">I", batch, 17, calc_crc32c(bytes(batch[21:])))
    return bytes(batch)


def code_of(data):
    with pytest.raises(REFUSALS) as caught:
        transcode(data)
    return refusal_of(caught.value).code


@seeded
@given(records, st.sampled_from(list(CODECS)), st.integers(0, 7))
def test_records_come_back_exactly(sent, codec, skip):
    padded = [*sent, sent[0] | {"value": bytes(500)}]  # Otherwise none would be compressed.
    skip = min(skip, len(sent))
    batch = stored(batch_of(padded, codec=codec))
    assert list(map(fields, fetched(batch, skip=skip))) == padded[skip:]
    assert batch.bodies == [record["value"] or b"" for record in padded]


@seeded
@given(records, st.sampled_from([0, 1]), st.sampled_from(["none", "gzip", "snappy"]))
def test_the_old_formats_keep_what_they_can_hold(sent, magic, codec):
    sent = [record | {"headers": []} for record in sent]
    batch = stored(batch_of(sent, magic=magic, codec=codec))
    as_new = [record | ({} if magic else {"timestamp": STORED_MS}) for record in sent]
    as_old = [record | ({} if magic else {"timestamp": None}) for record in sent]
    assert list(map(fields, fetched(batch))) == as_new
    assert list(map(fields, fetched(batch, magic))) == as_old


@seeded
@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=20), st.integers(1, 1500), st.integers(0, 2)
)
def test_a_size_limit_leaves_out_only_a_tail_and_never_the_first(sizes, limit_bytes, magic):
    bodies = list(map(bytes, sizes))
    batch = stored(batch_of(bodies))
    part = FetchedRecords(magic, 500, limit_bytes)
    part.add(batch, 500, STORED_MS)
    taken = [record.value for record in records_in(part.build())]
    assert taken == bodies[: max(len(taken), 1)]
    assert part.is_full == (len(taken) < len(bodies))
    assert len(taken) == 1 or part.size_bytes <= max(limit_bytes, sizes[0] + 64)


@pytest.mark.slow
@settings(seeded, max_examples=600)
@given(records, st.sampled_from(list(CODECS)), st.data())
def test_damage_under_a_sound_checksum_is_refused_or_stored_readably(sent, codec, data):
    batch = bytearray(batch_of([*sent, bytes(200)], codec=codec))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(21, len(batch) - 1))
        batch[at : at + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=10))
    try:
        decoded = stored(resealed(batch))
    except REFUSALS:
        return
    assert len(fetched(decoded)) == len(decoded.bodies)


@pytest.mark.slow
@settings(seeded, max_examples=400)
@given(st.sampled_from([0, 1]), st.sampled_from(["none", "gzip", "snappy"]), st.data())
def test_damage_to_an_old_message_is_refused_or_stored_readably(magic, codec, data):
    message = bytearray(batch_of([bytes(100)], magic=magic, codec=codec))
    at = data.draw(st.integers(16, len(message) - 1))
    message[at : at + data.draw(st.integers(0, 8))] = data.draw(st.binary(max_size=8))
    struct.pack_into(">iI", message, 8, len(message) - 12, zlib.crc32(message[16:]))
    try:
        decoded = stored(bytes(message))
    except REFUSALS:
        return
    assert len(fetched(decoded)) == len(decoded.bodies)


@pytest.mark.parametrize("magic", [0, 1, 2])
def test_every_cut_and_every_flipped_bit_is_refused(magic):
    batch = batch_of([b"one"], magic=magic)
    for size in range(len(batch)):
        assert code_of(batch[:size])
    for at in range(17, len(batch)):
        assert code_of(batch[:at] + bytes([batch[at] ^ 1]) + batch[at + 1 :])


BOMBS = {
    1: gzip.compress,
    2: cramjam.snappy.compress_raw,
    3: cramjam.lz4.compress,
    4: cramjam.zstd.compress,
}


@pytest.mark.parametrize("codec", BOMBS)
def test_records_that_expand_beyond_the_limit_are_too_large(codec):
    bomb = bytes(BOMBS[codec](bytes(MAX_BATCH_BYTES + 1)))
    batch = batch_of([b"x"])
    assert code_of(resealed(batch, codec=codec, rest=bomb)) == errors.MessageSizeTooLargeError.errno
    assert (
        code_of(resealed(batch, codec=codec, rest=b"\x05\xff" * 20))
        == errors.InvalidRecordError.errno
    )


@pytest.mark.parametrize(
    ("sent", "error"),
    [
        ([bytes(MAX_BODY_BYTES + 1)], errors.MessageSizeTooLargeError),
        ([{"key": bytes(1025)}], errors.InvalidRecordError),
        ([{"headers": [(str(number), b"") for number in range(257)]}], errors.InvalidRecordError),
        ([{"headers": [("a", b"")] * 257}], errors.InvalidRecordError),
        ([{"headers": [("a", bytes(65536))]}], errors.InvalidRecordError),
    ],
    ids=["value", "key", "headers", "repeats", "header"],
)
def test_the_limits_of_a_message_hold(sent, error):
    assert code_of(batch_of(sent, magic=2, codec="zstd")) == error.errno


def test_other_batches_that_cannot_be_stored_are_refused():
    one = batch_of([b"x"])
    crowd = batch_of([b"x"], magic=1) * (MAX_BATCH_MESSAGES + 1)
    assert code_of(crowd) == errors.MessageSizeTooLargeError.errno
    assert code_of(one + one) == code_of(None) == errors.InvalidRecordError.errno
    assert code_of(resealed(one, codec=5)) == errors.UnsupportedCompressionTypeError.errno
    assert code_of(resealed(one, codec=0x10)) == errors.InvalidTxnStateError.errno


def test_what_the_sdk_stores_reaches_kafka_as_bytes():
    columns = Columns(
        keys=["é", b"\xff", None],
        headers=[{"a": "é"}, None, {"b": b"\xff", "gained": "1"}],
        created=[5, -3, None],
        kafka=[b"\xc1", pack({"headers": 5}), pack({"headers": [("b", None), ("b", b"\xff")]})],
    )
    batch = decode_batch(memoryview(b"".join(encode_batch([b""] * 3, bytes(14), columns).parts)))
    assert [(it.key, it.timestamp, it.headers) for it in fetched(batch)] == [
        ("é".encode(), 5, [("a", "é".encode())]),
        (b"\xff", STORED_MS, []),
        (None, STORED_MS, [("b", None), ("b", b"\xff"), ("gained", b"1")]),
    ]
