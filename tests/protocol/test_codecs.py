"""Properties of the frame, batch and record codecs. The examples are the same at every run."""

import contextlib
import struct
from random import Random
from zlib import crc32

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelmq.protocol.batch import (
    Columns,
    check_batch,
    decode_batch,
    encode_batch,
    read_head,
    tag_bits,
)
from keelmq.protocol.compression import Codec
from keelmq.protocol.errors import CorruptData, InvalidArgument, KeelError, UnsupportedVersion
from keelmq.protocol.frames import FrameReader, encode_frame
from keelmq.protocol.record import HEADER_BYTES, BatchFields, Kind, encode_header, read_records
from keelmq.protocol.units import parse_duration, parse_size

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
text = st.text(max_size=8)
messages = st.lists(
    st.tuples(
        st.binary(max_size=20).flatmap(lambda body: st.sampled_from([body, body * 50])),
        st.none() | text | st.binary(max_size=8),
        st.none() | st.sampled_from(["a", "b", "ü"]),
        st.none() | st.dictionaries(text, text | st.binary(max_size=8), max_size=2),
        st.none() | text,
        st.none() | st.integers(-(1 << 63), (1 << 64) - 1),
        st.none() | st.binary(max_size=8),
    ),
    min_size=1,
    max_size=6,
)


def encoded(rows, codec):
    bodies, *columns = map(list, zip(*rows, strict=True))
    return encode_batch(bodies, b"fourteen bytes", Columns(*columns), codec)


@seeded
@given(messages, st.sampled_from(Codec))
def test_a_batch_comes_back_as_it_was(rows, codec):
    batch = encoded(rows, codec)
    data = memoryview(b"".join(batch.parts))
    check_batch(data, read_head(data), batch.crc)
    head, columns, bodies = decode_batch(data)
    full = [column if isinstance(column, list) else [column] * len(rows) for column in columns]
    assert list(zip(bodies, *full, strict=True)) == rows
    assert all(head.tag_bits & tag_bits([row[2]]) == tag_bits([row[2]]) for row in rows)


@settings(seeded, max_examples=400)
@given(messages, st.sampled_from(Codec), st.randoms(use_true_random=False))
@pytest.mark.slow
def test_whatever_batch_the_broker_accepts_a_consumer_can_decode(rows, codec, random):
    data = bytearray(b"".join(encoded(rows, codec).parts))
    for _ in range(random.randint(1, 3)):
        data[random.randrange(len(data))] = random.randrange(256)
    batch = memoryview(data)[: random.choice([None, random.randrange(len(data))])]
    try:
        check_batch(batch, read_head(batch), crc32(batch))
    except InvalidArgument:
        return
    decoded = decode_batch(batch)
    assert len(decoded.bodies) == decoded.head.messages


def test_constant_columns_cost_nothing_per_message():
    def overhead(count):
        columns = Columns(["key"] * count, ["tag"] * count, [{"a": "b"}] * count)
        return encode_batch([b"body"] * count, bytes(14), columns).size - 4 * count

    assert overhead(1000) == overhead(1)


def feed(reader, stream, random):
    frames = []
    while stream:
        space = reader.free_space()
        count = min(len(space), len(stream), random.choice([1, 7, 500, 5000, 1 << 20]))
        space[:count], stream = stream[:count], stream[count:]
        reader.filled(count)
        while frame := reader.next_frame():
            frames.append(frame)
    return frames


@seeded
@given(
    st.lists(st.sampled_from([0, 1, 100, 8170, 8180, 8192, 20_000, 300_000]), max_size=8),
    st.integers(),
)
def test_frames_survive_any_chunking(sizes, seed):
    source = Random(seed)
    sent = [({"n": number}, source.randbytes(size)) for number, size in enumerate(sizes)]
    reader = FrameReader()
    reader.greeted = True
    stream = b"".join(part for header, body in sent for part in encode_frame(header, [body]))
    assert [(header, bytes(body)) for header, body in feed(reader, stream, source)] == sent
    assert not reader.mid_frame


@seeded
@given(st.binary(max_size=700), st.randoms(use_true_random=False))
def test_any_header_is_a_map_or_a_keel_error(header, random):
    with contextlib.suppress(KeelError):
        ((decoded, _),) = feed(FrameReader(), struct.pack(">II", len(header), 0) + header, random)
        assert isinstance(decoded, dict)


def test_announcing_a_large_frame_earns_little_memory():
    reader = FrameReader()
    reader.greeted = True
    reader.free_space()[:8] = struct.pack(">II", 1, 16 << 20)
    reader.filled(8)
    assert reader.next_frame() is None
    assert 0 < len(reader.free_space()) < 10_000


def record(payload=b"payload"):
    fields = BatchFields(topic_id=1, queue=2, first_offset=3, messages=4)
    place = {"position": 5, "epoch": 6, "previous_crc": 7, "time_ms": 8}
    _, header = encode_header(Kind.MESSAGES, len(payload), crc32(payload), batch=fields, **place)
    return bytearray(header + payload)


def test_every_flipped_bit_and_every_cut_of_a_record_is_noticed():
    assert [bytes(payload) for _, payload in read_records(memoryview(record()))] == [b"payload"]
    for at in range(len(record())):
        variants = [record()[: at or 1]]
        for bit in range(8):
            variants.append(record())
            variants[-1][at] ^= 1 << bit
        for variant in variants:
            with pytest.raises(CorruptData):
                list(read_records(memoryview(variant)))


def resealed(data, *, version=1, extension=b""):
    header_bytes = HEADER_BYTES + len(extension)
    data[HEADER_BYTES:HEADER_BYTES] = extension
    struct.pack_into(">HBxI", data, 8, header_bytes, version, len(data))
    struct.pack_into(">I", data, 4, crc32(data[8:header_bytes]))
    return memoryview(data)


def test_a_newer_record_is_refused_as_newer_unless_its_extension_is_optional():
    ((_, payload),) = read_records(resealed(record(), extension=b"\x00\x09\x00\x02hi"))
    assert payload == b"payload"
    for newer in ({"version": 2}, {"extension": b"\x80\x09\x00\x02hi"}):
        with pytest.raises(UnsupportedVersion, match="upgrade"):
            list(read_records(resealed(record(), **newer)))


def test_sizes_and_durations_are_read_as_people_write_them():
    sizes = ["1GiB", "1gb", " 64 KiB ", "1.5MiB", "4096", 7]
    assert list(map(parse_size, sizes)) == [1 << 30, 10**9, 65_536, 1_572_864, 4096, 7]
    durations = ["7d", "168H", "1h30m", "500ms", "2 days", "1.5", 3]
    assert list(map(parse_duration, durations)) == [604_800, 604_800, 5400, 0.5, 172_800, 1.5, 3]
    for parse in (parse_size, parse_duration):
        for bad in ("", "1,5GiB", "-1", -1, "soon", "5 parsecs", True, None, float("nan")):
            with pytest.raises(InvalidArgument):
                parse(bad)


@pytest.mark.parametrize("count", [63, 64, 65, 200])
@pytest.mark.parametrize("size", [0, 1, 100])
def test_bodies_of_one_size_are_cut_apart_rightly(count, size):
    bodies = [bytes([number]) * size for number in range(count)]
    assert (
        decode_batch(memoryview(b"".join(encode_batch(bodies, bytes(14)).parts))).bodies == bodies
    )
