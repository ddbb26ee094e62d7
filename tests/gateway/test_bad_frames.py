import asyncio
import re
import struct
from pathlib import Path
from random import Random

import cramjam
import pytest
from kafka import errors
from kafka.protocol.consumer import JoinGroupRequest
from kafka.protocol.metadata import ApiVersionsRequest, ApiVersionsResponse, MetadataRequest
from kafka.protocol.producer import ProduceRequest
from kafka.record.util import calc_crc32c

from keelmq.client import connect
from keelmq.client._net.cluster import Cluster
from keelmq.gateway import client_socket
from keelmq.gateway.kafka.apis import LATEST_VERSIONS, name_of
from keelmq.gateway.kafka.frames import decode_request
from keelmq.protocol.errors import ProtocolError
from keelmq.protocol.units import MIB
from support.kafka_wire import KafkaClient, batch_of, build, frame_of, produce_request
from support.waiting import eventually

NUMBERS = [-2, -1, 0, 1, 2, 100]


def framed(body):
    return struct.pack(">i", len(body)) + body


def random_fields(kind, random):
    """Fill a request or one of its structures with small values of the schema's types."""
    makers = {
        "string": lambda: random.choice(["", "t", "g", "a b"]),
        "bytes": lambda: random.randbytes(random.randrange(12)),
        "records": lambda: batch_of([b"x"]),
        "bool": lambda: random.random() < 0.5,
        "uuid": lambda: None,
    }
    fields = {}
    for name, field in kind.fields.items():
        make = makers.get(field.type_str, lambda: random.choice(NUMBERS))
        if field.is_struct_array():
            nested = getattr(kind, field.type_str)
            fields[name] = [random_fields(nested, random) for _ in range(random.randrange(3))]
        elif field.is_array():
            make = makers.get(field.array_of.type_str, lambda: random.choice(NUMBERS))
            fields[name] = [make() for _ in range(random.randrange(3))]
        elif not field.is_struct():
            fields[name] = make()
    return kind(**fields)


def random_frames(random, rounds):
    for _ in range(rounds):
        for kind, latest in LATEST_VERSIONS.items():
            yield frame_of(random_fields(kind, random), random.randint(0, latest))


def test_a_damaged_frame_is_decoded_or_refused():
    random = Random(1)
    outcomes = []
    for frame in random_frames(random, 60):
        body = bytearray(frame[4:])
        decode_request(bytes(body))
        at = random.randrange(len(body))
        body[at : at + random.choice([1, 2, 4, 1000])] = random.choice(
            [b"\xff", b"\x7f", b"\0"]
        ) * random.randrange(5)
        try:
            outcomes.append(bool(decode_request(bytes(body))))
        except ProtocolError:
            outcomes.append(False)
    assert 0.1 < sum(outcomes) / len(outcomes) < 0.9


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 4))])
async def test_no_well_formed_request_meets_a_bug(kafka, gateway, dial, seed):
    """A bug is logged, which fails the test."""
    turns = asyncio.Semaphore(64)  # Otherwise each one's timeout would cover the work of all.

    async def ask(frame):
        async with turns:
            client = await dial(gateway)
            client.writer.write(frame)
            client.writer.write_eof()
            async with asyncio.timeout(20):
                await client.reader.read()
            client.close()

    await asyncio.gather(*map(ask, random_frames(Random(seed), 5 if seed == 1 else 30)))
    assert (await kafka.ask(MetadataRequest, topics=[])).brokers


async def test_a_crowd_of_first_clients_dials_the_cluster_once(gateway, dial, monkeypatch):
    opens = []
    open_cluster = Cluster.open
    monkeypatch.setattr(Cluster, "open", lambda *given: opens.append(1) or open_cluster(*given))
    crowd = [await dial(gateway) for _ in range(20)]
    answers = await asyncio.gather(*(it.ask(MetadataRequest, topics=[]) for it in crowd))
    assert all(it.brokers for it in answers)
    assert len(opens) == 1


async def test_what_is_no_request_closes_the_connection_and_is_logged(gateway, dial, caplog):
    join = frame_of(build(JoinGroupRequest, group_id="gg", protocols=[]), 0)
    many = struct.pack(">hhihi", 3, 1, 0, -1, 200_000) + bytes(400_000)
    for frame, cause in [
        (b"GET / HTTP/1.1\r\n\r\n", "the limit is"),
        (b"\x16\x03\x01\x02\x00", "speaks TLS"),
        (struct.pack(">i", -5), "declares -5"),
        (framed(b"abc"), "shorter than its header"),
        (framed(struct.pack(">hhih", 69, 0, 0, -1)), "API 69 is not served"),
        (framed(struct.pack(">hhih", 0, 13, 0, -1)), "version 13"),
        (framed(join[4:].replace(b"\0\2gg", b"\xff\xfe")), "group_id is null"),
        (framed(many), "values"),
    ]:
        gateway.server.tick()  # It logs only a few in each second.
        client = await dial(gateway)
        client.writer.write(frame)
        assert await client.is_closed()
        assert cause in caplog.messages[-1]


async def test_a_newer_client_is_told_the_versions_and_the_docs_list_them(kafka):
    kafka.writer.write(framed(struct.pack(">hhih", 18, 99, 5, -1)))
    answer = ApiVersionsResponse.decode(await kafka.read_frame(), version=0, header=True)
    assert answer.error_code == errors.UnsupportedVersionError.errno
    for version in range(5):
        assert len((await kafka.ask(ApiVersionsRequest, version)).api_keys) == len(answer.api_keys)
    names = {kind.API_KEY: name_of(kind) for kind in LATEST_VERSIONS}
    told = {names[api.api_key]: (api.min_version, api.max_version) for api in answer.api_keys}
    page = (Path(__file__).parents[2] / "docs" / "kafka.md").read_text()
    rows = re.findall(r"^\| `([A-Z]\w+)` \| (\d+)(?:\W(\d+))? \|", page, re.MULTILINE)
    assert {name: (int(first), int(last or first)) for name, first, last in rows} == told


async def test_a_stalled_frame_and_a_stranger_lose_their_places(cluster, dial, monkeypatch):
    gateway = await cluster.add_gateway(max_connections=2)
    known, stranger = await dial(gateway), await dial(gateway)
    await known.ask(MetadataRequest, topics=[])
    await stranger.ask(ApiVersionsRequest)
    newcomer = await dial(gateway)
    await newcomer.ask(MetadataRequest, topics=[])
    assert await stranger.is_closed()
    assert await (await dial(gateway)).is_closed()
    monkeypatch.setattr(client_socket, "_STALL_S", 0.05)
    for client, size in (known, 100), (newcomer, MIB):
        client.writer.write(struct.pack(">i", size) + b"\0")
        assert await client.is_closed()


def bomb():
    batch = bytearray(batch_of([b"x"])[:61] + bytes(cramjam.zstd.compress(bytes(1024 * MIB))))
    batch[22] = 4
    struct.pack_into(">i", batch, 8, len(batch) - 12)
    struct.pack_into(">I", batch, 17, calc_crc32c(bytes(batch[21:])))
    return bytes(batch)


@pytest.mark.slow
async def test_bombs_and_half_sent_frames_take_bounded_memory(processes):
    processes.broker()
    gateway = processes.gateway()
    async with connect(processes.address) as mq:
        await mq.admin.create_topic("t", queues=1)
    client = await KafkaClient.connect(gateway.address)
    await client.produce("t", batch_of([b"x"]))
    before_bytes = gateway.rss_bytes("VmHWM")

    bombs = [{"name": "t", "partition_data": [{"index": 0, "records": bomb()}] * 300}]
    answer = await client.ask(ProduceRequest, acks=1, timeout_ms=1000, topic_data=bombs)
    codes = {it.error_code for it in answer.responses[0].partition_responses}
    assert codes == {errors.MessageSizeTooLargeError.errno}
    assert gateway.rss_bytes("VmHWM") - before_bytes < 100 * MIB

    half = struct.pack(">i", 16 * MIB) + bytes(12 * MIB)
    crowd = [await KafkaClient.connect(gateway.address) for _ in range(50)]
    for each in crowd:
        each.writer.write(half)
    await eventually(
        lambda: sum(not it.writer.transport.get_write_buffer_size() for it in crowd) >= 4
    )
    assert (await client.produce("t", batch_of([bytes(200_000)]))).base_offset == 1
    assert gateway.rss_bytes("VmHWM") - before_bytes < 300 * MIB
    for each in client, *crowd:
        each.close()


@pytest.mark.slow
async def test_a_flood_for_a_broker_that_is_frozen_waits_in_the_socket(processes):
    broker = processes.broker()
    gateway = processes.gateway()
    async with connect(processes.address) as mq:
        await mq.admin.create_topic("t", queues=1)
    client = await KafkaClient.connect(gateway.address)
    await client.produce("t", batch_of([b"x"]))
    before_bytes = gateway.rss_bytes("VmHWM")
    broker.pause()
    batch = batch_of([bytes(MIB)], magic=1)
    for _ in range(200):
        client.send(produce_request("t", batch, timeout_ms=100_000))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.writer.drain(), 2)
    broker.resume()
    answers = [await client.receive() for _ in range(200)]
    assert [it.responses[0].partition_responses[0].base_offset for it in answers] == [
        *range(1, 201)
    ]
    assert gateway.rss_bytes("VmHWM") - before_bytes < 100 * MIB
    client.close()
