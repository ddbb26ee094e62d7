"""What the SDK, the CLI and searches make of retention, and of an archive in trouble."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack
from datetime import timedelta

import pytest

from keelmq.broker.lookup import archive_scan, handlers
from keelmq.broker.store.archive.backend import ArchiveFailed
from keelmq.client import CorruptData, DeadlineExceeded, RetentionPreview, blocking, connect
from keelmq.client._net import cluster as client_cluster
from keelmq.protocol.commands.topics import GetRetention
from support import eventually
from support.archives import SMALL_LOG, body_of, objects_in, send_numbered, until_log_is_small

pytestmark = pytest.mark.usefixtures("no_unexpected_failures")


class Archived:
    """A lone broker whose topic `t` is mostly in the archive. Reads of it can be made to fail."""

    def __init__(self, cluster, broker, mq):
        self.address = cluster.address
        self.broker = broker
        self.mq = mq
        self.sent = []
        self.is_away = False
        self.answers = threading.Event()
        self.answers.set()
        self.reads = 0
        backend = broker.core.store.archive.backend
        self._get = backend.get
        backend.get = self.get

    def get(self, *arguments):
        self.reads += 1
        self.answers.wait(30)
        if self.is_away:
            raise ArchiveFailed("the archive is away")
        return self._get(*arguments)

    async def send(self, count, queues=1):
        producer = self.mq.producer()
        for number in range(len(self.sent), len(self.sent) + count):
            options = {"key": f"k{number % 5}", "queue": number % queues}
            self.sent.append(await producer.send("t", body_of(number), **options))
            await asyncio.sleep(0.002)  # Each gets a timestamp of its own.

    async def push_out(self):
        """Make all that was sent leave the log."""
        log = self.broker.core.store.log
        end = log.end
        await send_numbered(self.mq, "filler", range(80))
        await eventually(lambda: log.start >= end)
        await until_log_is_small(self.broker)
        # An object that was merged into a later one stays for a moment.
        archive = self.broker.core.store.state.archive
        await eventually(lambda: len(self.objects()) == archive.totals().objects)

    async def find(self, topic="t", **conditions):
        return numbers_of(await self.mq.admin.find_messages(topic, **conditions))

    def objects(self):
        return objects_in(self.broker.settings.data / "archive")


def numbers_of(messages):
    return [int(message.body.split()[0]) for message in messages]


@pytest.fixture
async def archived(empty_cluster):
    await empty_cluster.add_namesrv()
    broker = await empty_cluster.add_broker(**SMALL_LOG)
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=3, retention="forever")
        await mq.admin.create_topic("filler", queues=1)
        archived = Archived(empty_cluster, broker, mq)
        yield archived
        archived.answers.set()


async def test_retention_is_listed_described_and_previewed(mq):
    assert (await mq.admin.create_topic("t", retention=timedelta(days=30))).retention == "30d"
    await mq.admin.create_topic("plain")
    await mq.admin.create_topic("g.dlq")
    assert [it.retention for it in await mq.admin.list_topics()] == ["default", "default", "30d"]
    for name, expected in {
        "t": ("30d", "topic", 0),
        "plain": ("7d", "log", 0),
        "g.dlq": ("30d", "dead_letters", 0),
    }.items():
        topic = await mq.admin.describe_topic(name)
        assert (topic.retention, topic.retention_source, topic.archived_bytes) == expected

    await send_numbered(mq, "t", range(5))
    preview = mq.admin.preview_retention
    assert await preview("t", "forever") == RetentionPreview("30d", "forever", False, 0)
    assert await preview("t", "default") == RetentionPreview("30d", "7d", True, 0)

    async def all_would_go():
        return await preview("t", "1ms") == RetentionPreview("30d", "1ms", True, 5)

    await eventually(all_would_go)
    assert len(await mq.admin.find_messages("t")) == 5


async def test_a_broker_that_knows_no_retention_is_still_described(mq, monkeypatch):
    await mq.admin.create_topic("t", queues=2)
    monkeypatch.setattr(GetRetention, "needs", {"op": "what this broker lacks"})
    topic = await mq.admin.describe_topic("t")
    assert (len(topic.queues), topic.retention, topic.archived_bytes) == (2, None, None)


@pytest.mark.slow
async def test_searches_give_the_newest_across_the_log_and_the_archive(archived, monkeypatch):
    # Tiny rounds, pages and blocks put a boundary of each kind between the matches.
    monkeypatch.setattr("keelmq.broker.lookup.archive_search._FIRST_ROUND_MS", 10)
    monkeypatch.setattr("keelmq.broker.store.archive.objects._BLOCK_BYTES", 4096)
    monkeypatch.setattr("keelmq.broker.archiving.uploader._READ_BYTES", 2048)
    monkeypatch.setattr("keelmq.broker.archiving.uploader.SMALL_OBJECT_BYTES", 16_384)
    monkeypatch.setattr(archive_scan, "_READ_BYTES", 10_000)
    monkeypatch.setattr(handlers, "_PAGE_MS", 0)
    await archived.send(150, queues=3)
    await archived.push_out()
    await archived.send(10, queues=3)
    admin = archived.mq.admin
    everything = await admin.find_messages("t", limit=1000)
    newest_first = list(range(159, -1, -1))
    assert numbers_of(everything) == newest_first
    for limit in 1, 11, 17, 100:
        assert await archived.find(limit=limit) == newest_first[:limit]
    assert await archived.find(None, key="k2", limit=9) == list(range(157, 0, -5))[:9]
    assert await archived.find(None, id=archived.sent[7].id) == [7]
    assert await archived.find(key="no such key") == []
    since, until = everything[-21].timestamp, everything[-41].timestamp
    assert await archived.find(since=since, until=until) == list(range(40, 19, -1))
    assert not archived.broker.core.store.archive._loaded

    reads = archived.reads
    assert await archived.find(since=everything[0].timestamp) == [159]
    assert await archived.find(until=since - timedelta(hours=1)) == []
    assert archived.reads == reads

    assert numbers_of(await admin.browse_messages("t", 1, "earliest", limit=3)) == [1, 4, 7]
    assert numbers_of(await admin.browse_messages("t", 2, since, limit=1)) == [20]
    assert numbers_of([await admin.get_message("t", 0, 2)]) == [6]
    assert (await admin.describe_topic("t")).archived_bytes > 150_000


@pytest.mark.slow
@pytest.mark.parametrize("scan", [handlers.LogScan, archive_scan.ObjectScan])
async def test_a_message_that_moves_during_a_search_is_found_once(archived, monkeypatch, scan):
    """The log's file is deleted under the one scan, and the object is replaced under the other."""
    await archived.send(60)
    await until_log_is_small(archived.broker)
    begun, moved = threading.Event(), threading.Event()
    run = scan.run

    def run_late(*arguments):
        begun.set()
        moved.wait(30)
        return run(*arguments)

    monkeypatch.setattr(scan, "run", run_late)
    before = archived.objects()
    search = asyncio.create_task(archived.find())
    await eventually(begun.is_set)
    await archived.send(20)
    await archived.push_out()
    await eventually(lambda: set(before).isdisjoint(archived.objects()))
    moved.set()
    assert await search == list(range(59, -1, -1))


@pytest.mark.slow
async def test_a_search_tells_of_an_archive_in_trouble(archived, monkeypatch, caplog):
    await archived.send(30, queues=3)
    await archived.push_out()
    archived.is_away = True
    with monkeypatch.context() as patch, pytest.raises(DeadlineExceeded, match="archive is away"):
        patch.setattr(client_cluster, "REQUEST_TIMEOUT_S", 0.5)
        await archived.find()
    archived.is_away = False

    paths = {path.parent.name: path for path in archived.objects()}
    paths["0"].unlink()
    paths["1"].write_bytes(paths["1"].read_bytes()[:-1] + b"!")
    with pytest.raises(CorruptData, match="found nothing, but the archive's object"):
        await archived.find(id=archived.sent[1].id)
    assert await archived.find() == list(range(29, 0, -3))
    assert "may have missed messages" in caplog.text


@pytest.mark.slow
async def test_archived_dead_letters_are_listed_found_and_resent(archived, take):
    mq = archived.mq
    await archived.send(1)
    async with mq.consumer("t", group="g", start="earliest") as consumer:
        (message,) = await take(consumer, 1)
        await consumer.dead_letter(message, "no good")
        await consumer.commit()
    await archived.push_out()
    assert numbers_of((await mq.admin.list_dead_letters("g")).letters) == [0]
    story = await mq.admin.find_messages(id=message.id)
    assert {it.topic: it.groups for it in story} == {"g.dlq": {}, "t": {"g": "consumed"}}
    assert (await mq.admin.resend_dead_letters("g")).resent == 1
    assert (await mq.admin.resend_dead_letters("g")).resent == 0
    async with mq.consumer("t", group="g") as consumer:
        assert numbers_of(await take(consumer, 1)) == [0]


async def start_reading(stack, archived, kind, start):
    """Return the list to which a consumer of this kind adds each message that it gets."""
    got = []
    mq = archived.mq
    if kind == "blocking":
        stop = threading.Event()

        def read():
            with blocking.connect(archived.address) as mq, mq.consumer("t", start=start) as it:
                while not stop.is_set():
                    got.extend(it.poll(timeout=0.05))

        stack.push_async_callback(
            asyncio.wait_for, asyncio.create_task(asyncio.to_thread(read)), 30
        )
        stack.callback(stop.set)
        return got

    async def handle(message):
        got.append(message)

    async def iterate():
        async for message in consumer:
            got.append(message)

    if kind == "shared":
        consumer = mq.shared_consumer("t", group="g", start=start)
    else:
        consumer = mq.consumer("t", group="g" if kind == "group" else None, start=start)
    reading = asyncio.create_task(iterate() if kind == "plain" else consumer.run(handle))
    stack.push_async_callback(consumer.close)
    stack.push_async_callback(asyncio.wait_for, reading, 30)
    stack.callback(consumer.stop)
    return got


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["away", "slow"])
@pytest.mark.parametrize("kind", ["plain", "group", "shared", "blocking"])
async def test_a_consumer_waits_for_the_archive_and_reads_on_elsewhere(
    archived, caplog, kind, trouble
):
    await archived.send(20)
    await archived.push_out()
    if trouble == "away":
        archived.is_away = True
    else:
        archived.answers.clear()
    async with AsyncExitStack() as stack:
        got = await start_reading(stack, archived, kind, "earliest")
        for number in 100, 101:
            await send_numbered(archived.mq, "t", [number], queue=1)
            await eventually(lambda number=number: number in numbers_of(got))
        if trouble == "away":
            await eventually(lambda: warnings_of_client(caplog, "archive is away"))
        assert numbers_of(got) == [100, 101]
        archived.is_away = False
        archived.answers.set()
        await eventually(lambda: len(got) >= 22)
    later = numbers_of(got)[2:]
    assert (sorted(later) if kind == "shared" else later) == list(range(20))


def warnings_of_client(caplog, text):
    return [it for it in caplog.records if "client" in it.name and text in it.getMessage()]


@pytest.mark.slow
async def test_a_start_time_in_an_absent_archive_holds_up_only_its_queue(archived, caplog):
    await archived.send(20)
    await archived.push_out()
    (tenth,) = await archived.mq.admin.find_messages(id=archived.sent[10].id)
    await send_numbered(archived.mq, "t", [100], queue=1)
    archived.is_away = True
    async with AsyncExitStack() as stack:
        got = await start_reading(stack, archived, "plain", tenth.timestamp)
        await eventually(lambda: got and warnings_of_client(caplog, "archive is away"))
        archived.is_away = False
        await eventually(lambda: len(got) >= 11)
    assert numbers_of(got) == [100, *range(10, 20)]


@pytest.mark.slow
async def test_a_damaged_object_is_never_skipped(archived, caplog):
    await archived.send(20)
    await archived.push_out()
    (tenth,) = await archived.mq.admin.find_messages(id=archived.sent[10].id)
    (path,) = archived.objects()
    sound = path.read_bytes()
    path.write_bytes(sound[:-1] + b"!")
    for options in {"start": "earliest"}, {"start": tenth.timestamp}, {"group": "c"}:
        with pytest.raises(CorruptData, match="checksum"):
            async with archived.mq.consumer("t", **{"start": "earliest"} | options) as consumer:
                await consumer.poll(timeout=20)
    assert (await archived.mq.admin.describe_group("c")).lag == 20

    async with AsyncExitStack() as stack:
        got = await start_reading(stack, archived, "shared", "earliest")
        await send_numbered(archived.mq, "t", [100], queue=1)
        await eventually(lambda: got and warnings_of_client(caplog, "checksum"))
        path.write_bytes(sound)
        await eventually(lambda: len(got) >= 21)
    assert sorted(numbers_of(got)) == [*range(20), 100]


@pytest.mark.slow
async def test_the_commands_show_retention_and_refuse_to_shorten_it_unasked(archived, processes):
    def keelmq(command, call=processes.run):
        return asyncio.to_thread(call, *command.split(), "--namesrv", archived.address)

    await archived.send(20)
    await archived.push_out()
    assert b"retention is 1h" in (await keelmq("topic create u --retention 1h")).stdout
    await keelmq("topic update u --retention 2d")
    listed = (await keelmq("topic list")).stdout.decode().splitlines()
    assert [line.split()[-1] for line in listed] == ["RETENTION", "default", "forever", "2d"]
    described = json.loads((await keelmq("topic describe t --json")).stdout)
    assert (described["retention"], described["retention_source"]) == ("forever", "topic")
    assert described["archived_bytes"] == sum(it.stat().st_size for it in archived.objects())
    assert "Retention: forever" in (await keelmq("topic describe t")).stderr
    consumed = await keelmq("consume t --start earliest --count 20")
    assert consumed.stdout.count(b"\n") == 20

    assert "with its unit" in await keelmq("topic update t --retention 30", processes.fails)
    assert "--queues, --retention" in await keelmq("topic update t", processes.fails)
    refusal = await keelmq("topic update t --retention 1ms", processes.fails)
    assert "deletes 20 messages now" in refusal and "--yes" in refusal
    assert len(await archived.find()) == 20
    await keelmq("topic update t --retention 1ms --yes")
    await eventually(lambda: not archived.objects())
    assert await archived.find() == []
