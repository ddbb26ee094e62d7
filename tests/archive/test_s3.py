"""Broker processes, and the backend alone, on a real S3 server."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from keelmq.broker.store.archive import cloud
from keelmq.broker.store.archive.backend import ArchiveFailed, ObjectMissing
from keelmq.client import CorruptData, connect
from keelmq.protocol.commands.cluster import GetStatus
from support import Processes, eventually
from support.archives import SMALL_LOG, read_numbers, send_numbered
from support.s3 import (
    BUCKET,
    KEY_ID,
    NO_WEED,
    SECRET,
    WEED,
    S3Proxy,
    S3Server,
    as_client_of,
    client_variables,
)
from support.wire import Wire

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not WEED and not os.environ.get("REQUIRE_S3"), reason=NO_WEED),
]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    processes = Processes(tmp_path_factory.mktemp("s3"))
    try:
        with S3Server(processes) as server:
            yield server
    finally:
        processes.close()


@pytest.fixture
def faulty(s3):
    proxy = S3Proxy(s3.address)
    yield proxy
    proxy.close()


@pytest.fixture
def prefix(tmp_path):
    return tmp_path.name


def backend_at(store, prefix, bucket=BUCKET, **keys):
    with as_client_of(store.address, **keys):
        return cloud.CloudBackend(f"s3://{bucket}/{prefix}")


def start_broker(processes, store, prefix, **keys):
    env = client_variables(store.address, **keys)
    return processes.broker(
        archive=f"s3://{BUCKET}/{prefix}", env=env, log_level="debug", **SMALL_LOG
    )


async def status_of(broker):
    wire = await Wire.to(broker)
    try:
        return await wire.call(GetStatus())
    finally:
        wire.connection.close()


async def until_problem(broker, text):
    async def has_it():
        problem = (await status_of(broker)).problem
        assert text in (problem or "")
        return problem

    return await eventually(has_it)


async def until_archived(broker):
    async def is_small():
        status = await status_of(broker)
        return status.log_end - status.log_start <= 48 * 1024 and not status.problem

    await eventually(is_small)


async def fill(mq, broker, topic="t", numbers=range(100)):
    await mq.admin.create_topic(topic, queues=1, retention="forever")
    await send_numbered(mq, topic, numbers)
    await until_archived(broker)


def test_ranges_are_short_at_the_end_and_only_a_missing_name_is_missing(s3, prefix):
    backend = backend_at(s3, prefix)
    backend.put("a/b", [b"012", memoryview(b"3456")])
    assert [bytes(backend.get("a/b", at, 4)) for at in (0, 5, 7, 99)] == [b"0123", b"56", b"", b""]
    backend.delete(["a/b", "a/never"])
    backend.delete([])
    with pytest.raises(ObjectMissing):
        backend.get("a/b", 0, 4)


def test_more_names_than_a_page_are_listed_and_deleted(s3, prefix):
    backend = backend_at(s3, prefix)
    names = [f"log/1/{number % 3}/{number}" for number in range(1100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: backend.put(name, [b"x"]), [*names, "log/10/0/0"]))
    pages = list(backend.pages("log/1"))
    assert [len(page) for page in pages] == [1000, 100]
    assert sorted(name for page in pages for name in page) == sorted(names)
    backend.delete_folder("log/1")
    assert s3.names(prefix) == ["log/10/0/0"]


def test_a_missing_bucket_fails_every_call(s3):
    backend = backend_at(s3, "p", bucket="no-such-bucket")
    for call in (
        lambda: backend.get("a", 0, 1),
        lambda: list(backend.pages("a")),
        lambda: backend.delete(["a"]),
    ):
        with pytest.raises(ArchiveFailed, match="NoSuchBucket"):
            call()
    with pytest.raises(ArchiveFailed):
        backend.put("a", [b"x"])


def test_no_call_holds_the_gil_while_it_waits(faulty, prefix):
    """The proxy is a thread of this process, so it could not answer one that did."""
    backend = backend_at(faulty, prefix)
    backend.put("a/b", [b"x"])
    assert bytes(backend.get("a/b", 0, 1)) == b"x"
    assert list(backend.pages("a")) == [["a/b"]]
    backend.delete(["a/b"])
    assert not any(backend.pages("a"))


def test_a_read_of_a_silent_store_ends(faulty, prefix, monkeypatch):
    monkeypatch.setitem(cloud._READING_CLIENT, "read_timeout", "100ms")
    faulty.inject("hang", "GET")
    with pytest.raises(ArchiveFailed, match="did not answer in time"):
        backend_at(faulty, prefix).get("a", 0, 1)


async def test_a_topic_is_archived_read_back_and_deleted(processes, s3, prefix):
    broker = start_broker(processes, s3, prefix)
    async with connect(processes.address) as mq:
        await fill(mq, broker, "kept")
        await fill(mq, broker, "gone")
        broker.kill()
        broker.start()
        assert await read_numbers(mq, "gone", 100, group="g") == list(range(100))

        def topics():
            return {int(name.split("/")[1], 16) for name in s3.objects(prefix)}

        assert len(topics()) == 2
        await mq.admin.delete_topic("gone")
        await eventually(lambda: len(topics()) == 1)
        assert await read_numbers(mq, "kept", 100) == list(range(100))


async def test_a_bucket_that_has_gone_is_named_and_is_not_damage(processes, s3, prefix):
    broker = start_broker(processes, s3, prefix)
    async with connect(processes.address) as mq:
        await fill(mq, broker)
        broker.restart(archive=f"s3://no-such-bucket/{prefix}")
        reading = asyncio.create_task(read_numbers(mq, "t", 100))
        await until_problem(broker, "NoSuchBucket")
        await eventually(lambda: "a read has failed" in broker.log)
        assert "is missing" not in broker.log
        broker.restart(archive=f"s3://{BUCKET}/{prefix}")
        assert await reading == list(range(100))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"secret": "another-secret"}, "403 Forbidden, SignatureDoesNotMatch"),
        ({"key_id": "ANOTHERKEYID"}, "403 Forbidden, InvalidAccessKeyId"),
        ({"key_id": f"{KEY_ID}\n"}, "a variable is malformed"),
    ],
)
async def test_wrong_keys_lose_nothing_and_are_never_shown(processes, s3, prefix, keys, cause):
    broker = start_broker(processes, s3, prefix, **keys)
    async with connect(processes.address) as mq:
        await mq.admin.create_topic("t", queues=1, retention="forever")
        await send_numbered(mq, "t", range(100))
        problem = await until_problem(broker, cause)
        assert await read_numbers(mq, "t", 100) == list(range(100))
    assert (await status_of(broker)).log_start == 0
    await eventually(lambda: cause in broker.log)
    for secret in KEY_ID, SECRET, *keys.values():
        assert secret not in problem + broker.log
    assert s3.names(prefix) == []


async def test_the_log_and_readers_wait_while_the_store_is_down(processes, faulty, prefix, request):
    broker = start_broker(processes, faulty, prefix)
    async with connect(processes.address) as mq:
        await fill(mq, broker)
        faulty.close()
        await send_numbered(mq, "t", range(100, 200))
        await until_problem(broker, "the connection was refused")
        reading = asyncio.create_task(read_numbers(mq, "t", 200))
        await eventually(lambda: "a read has failed" in broker.log)
        request.addfinalizer(S3Proxy(faulty.target, faulty.server_port).close)
        assert await reading == list(range(200))
        await until_archived(broker)


@pytest.mark.parametrize(
    ("fault", "method", "cause"),
    [
        ("busy", "PUT", "503 Service Unavailable, SlowDown"),
        ("cut", "GET", "the connection broke"),
        ("forget", "PUT", "did not give back"),
        ("hang", "PUT", None),
    ],
)
async def test_the_log_keeps_what_was_not_stored_and_read_back(
    processes, faulty, prefix, fault, method, cause
):
    broker = start_broker(processes, faulty, prefix)
    async with connect(processes.address) as mq:
        await fill(mq, broker)
        faulty.inject(fault, method)
        before = await status_of(broker)
        await send_numbered(mq, "t", range(100, 200))
        await eventually(lambda: faulty.injected[fault])
        if cause:
            await until_problem(broker, cause)
        assert (await status_of(broker)).log_start <= before.log_end
        assert KEY_ID not in broker.log
        faulty.heal()
        await until_archived(broker)
        assert await read_numbers(mq, "t", 200) == list(range(200))


async def test_a_reader_outlasts_each_fault_while_the_tail_goes_on(processes, faulty, prefix):
    broker = start_broker(processes, faulty, prefix)
    async with connect(processes.address) as mq:
        await fill(mq, broker)
        for fault in "busy", "cut", "hang":
            broker.restart()  # This empties its cache.
            faulty.inject(fault, "GET")
            reading = asyncio.create_task(read_numbers(mq, "t", 100))
            if fault == "hang":
                await eventually(lambda: faulty.injected["hang"] > 1)  # One is the probe's.
            else:
                await eventually(lambda: "a read has failed" in broker.log)
            await mq.admin.create_topic(fault, queues=1)
            await send_numbered(mq, fault, range(2))
            assert await read_numbers(mq, fault, 2) == [0, 1]
            assert not reading.done()
            faulty.heal()
            assert await reading == list(range(100))


async def test_a_missing_or_damaged_object_is_reported_as_that(processes, s3, prefix):
    broker = start_broker(processes, s3, prefix)
    store = s3.store(prefix)
    async with connect(processes.address) as mq:
        await fill(mq, broker)
        broker.stop()
        saved = {name: bytes(store.get(name).bytes()) for name in s3.objects(prefix)}
        for damage, cause in (
            (lambda data: None, "it is missing"),
            (lambda data: b"", "cut short"),
            (lambda data: data[:-1], "cut short"),
            (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "fails its checksum"),
        ):
            for name, data in saved.items():
                store.delete(name) if damage(data) is None else store.put(name, damage(data))
            broker.restart()
            with pytest.raises(CorruptData, match=f"s3://{BUCKET}/{prefix}/.*{cause}"):
                await read_numbers(mq, "t", 100)
        for name, data in saved.items():
            store.put(name, data)
        broker.restart()
        assert await read_numbers(mq, "t", 100) == list(range(100))


async def test_two_clusters_with_the_same_names_share_a_prefix(processes, s3, prefix, request):
    others = Processes(processes.folder / "other")
    others.folder.mkdir()
    request.addfinalizer(others.close)
    first = start_broker(processes, s3, prefix)
    second = start_broker(others, s3, prefix)
    async with connect(processes.address) as one, connect(others.address) as other:
        await fill(one, first)
        await fill(other, second, numbers=range(500, 600))

        def logs():
            return {name.split("/")[0] for name in s3.objects(prefix)}

        assert len(logs()) == 2
        assert await read_numbers(one, "t", 100) == list(range(100))
        await one.admin.delete_topic("t")
        await eventually(lambda: len(logs()) == 1)
        assert await read_numbers(other, "t", 100) == list(range(500, 600))
