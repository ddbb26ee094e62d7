"""Data folders written once by a real broker (see make_sample.py) must open in every release."""

import ast
import json
import shutil
from contextlib import closing
from pathlib import Path
from random import Random
from zlib import crc32

import pytest

from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.replication.config import ReplicationConfig
from keelmq.broker.state.machine import State
from keelmq.broker.store.local_disk import LocalDisk
from keelmq.broker.store.options import StoreOptions
from keelmq.broker.tools.dump import dump_log
from keelmq.broker.tools.pending_rows import STEP_FIELDS
from keelmq.broker.wiring import BrokerCore
from keelmq.client import ReadOnly, connect
from keelmq.protocol.batch import decode_batch
from keelmq.protocol.commands.groups import Claim, JoinGroup, ListGroups, Subscribed
from keelmq.protocol.commands.messages import BatchEntry, Send
from keelmq.protocol.commands.pending import (
    AdvanceClock,
    AwaitChecks,
    Deferral,
    EndTransaction,
    GetResent,
    TakeParked,
)
from keelmq.protocol.commands.share import JoinShare, LeaseClaim, RankedTopic, Receive, Span
from keelmq.protocol.commands.topics import GetTopic, WatchTopics
from keelmq.protocol.compression import Codec
from keelmq.protocol.errors import Busy, OutOfSequence, TransactionConflict
from keelmq.protocol.limits import MAX_DELAY_MS
from keelmq.protocol.record import HEADER_BYTES, Kind, read_records
from support.archives import objects_in
from support.disk_faults import flip_bit
from support.fake_disk import Clock, FakeScheduler
from support.groups import free_address
from support.wire import Wire, batch_of

SAMPLES = sorted((Path(__file__).parent / "samples").glob("*/"))
FOR_EVER = "36500d"
since_0_2 = pytest.mark.parametrize(
    "sample", [it for it in SAMPLES if it.name != "0.1"], ids=lambda sample: sample.name
)


@pytest.fixture(params=SAMPLES, ids=lambda sample: sample.name)
def sample(request):
    return request.param


@pytest.fixture
def expected(sample):
    return ast.literal_eval((sample / "expected.txt").read_text(encoding="utf-8"))


@pytest.fixture
def data(sample, tmp_path):
    return shutil.copytree(sample / "data", tmp_path / "data")


@pytest.fixture
def replica(sample, tmp_path):
    return shutil.copytree(sample / "replica", tmp_path / "replica")


@pytest.fixture(params=["as stored", "log alone"])
async def opened(request, empty_cluster, data):
    if request.param == "log alone":
        shutil.rmtree(data / "consumequeue")
        (data / "checkpoint").unlink()
    await empty_cluster.add_namesrv()
    await empty_cluster.add_broker(data=data, retention_time=FOR_EVER, test_clock=True)
    return empty_cluster


def test_the_samples_hold_everything_that_this_release_writes():
    rows = [
        row
        for sample in SAMPLES
        for folder in sample.glob("*/")
        for row in dump_log(folder, start=0, topic=None, payloads=True)
    ]
    assert {row["step"] for row in rows if row["type"] == "step"} == STEP_FIELDS.keys()
    rows = [row for row in rows if row["type"] == "record"]
    assert {row["kind"] for row in rows} == {kind.name.lower() for kind in Kind}
    assert {row["table"] for row in rows if "table" in row} == set(State("").tables)
    codecs = {row["compression"] for row in rows if row["kind"] == "messages"}
    assert codecs == {codec.name.lower() for codec in Codec}


async def test_every_message_comes_back(opened, expected):
    found = []
    earliest, latest = expected["stored_between"]
    async with connect(opened.address) as mq:
        topics = sorted({message[0] for message in expected["messages"]})
        listed = [topic.name for topic in await mq.admin.list_topics()]
        newer = ["audit", "clicks", "jobs", "reminders"] if "shared" in expected else []
        assert listed == sorted([*topics, "pending", "retrier.dlq", *newer])
        unfinished = 0
        for topic in topics:
            for queue in (await mq.admin.describe_topic(topic)).queues:
                offsets = [it[2] for it in expected["messages"] if it[:2] == (topic, queue.queue)]
                assert (queue.start_offset, queue.end_offset) == (offsets[0], offsets[-1] + 1)
                await mq.producer().send(topic, b"end", queue=queue.queue)
                unfinished += 1
        async with mq.consumer(topics) as consumer:
            async for it in consumer:
                if it.body != b"end":
                    place = it.topic, it.queue, it.offset
                    found.append((*place, it.id, it.key, it.tag, it.headers, it.body))
                    assert earliest <= it.timestamp.timestamp() <= latest
                elif not (unfinished := unfinished - 1):
                    break
    assert sorted(found) == expected["messages"]


@since_0_2
async def test_topics_keep_their_retention_their_start_and_their_archive(opened, expected, take):
    async with connect(opened.address) as mq:
        for topic, messages in expected["retained"].items():
            async with mq.consumer(topic, start="earliest") as consumer:
                found = await take(consumer, len(messages))
            assert sorted((it.queue, it.offset, it.body) for it in found) == messages
        async with mq.consumer("audit", start="earliest", tags="late") as consumer:
            assert [it.body for it in await take(consumer, 1)] == [b"archived later"]
    wire = await Wire.to(opened.broker)
    layouts = [(await wire.call(GetTopic(name=name))).layout for name in ("audit", "clicks")]
    assert [it.retention_ms for it in layouts] == [-1, 3_600_000]


@since_0_2
def test_store_dump_shows_objects_and_starts(processes, data):
    dump = processes.run("store", "dump", data, "--json", "--no-index")
    rows = list(map(json.loads, dump.stdout.splitlines()))
    objects = [row for row in rows if row["type"] == "object"]
    places = {(it["topic"], it["queue"], it["first_offset"], it["next_offset"]) for it in objects}
    assert places == {("audit", 0, 0, 3), ("audit", 1, 0, 1)}
    assert {(f"{it['first_offset']:020}-{it['id']}", it["size"]) for it in objects} == {
        (path.name, path.stat().st_size) for path in objects_in(data / "archive")
    }
    assert "archived" not in [row.get("body") for row in rows]
    text = processes.run("store", "dump", data, "--no-index", "--topic=clicks").stdout.decode()
    assert "start topic=clicks queue=0 offset=2" in text and "audit" not in text


@since_0_2
async def test_a_repair_of_a_damaged_archive_record_keeps_the_archive(
    empty_cluster, processes, data, expected, take
):
    rows = dump_log(data, start=0, topic=None, payloads=False)
    for position in [row["position"] for row in rows if row.get("kind") == "archive"]:
        segment = max(it for it in (data / "commitlog").iterdir() if int(it.name) <= position)
        content = bytearray(segment.read_bytes())
        content[position - int(segment.name) + HEADER_BYTES] ^= 1
        segment.write_bytes(content)
    assert b"Lost: " in processes.run("store", "repair", data).stdout
    assert json.loads(processes.run("store", "verify", data, "--json").stdout)["objects"] == 2
    await empty_cluster.add_namesrv()
    await empty_cluster.add_broker(data=data, retention_time=FOR_EVER)
    async with connect(empty_cluster.address) as mq:
        for topic, messages in expected["retained"].items():
            async with mq.consumer(topic, start="earliest") as consumer:
                found = await take(consumer, len(messages))
            assert sorted((it.queue, it.offset, it.body) for it in found) == messages


async def test_stored_tag_bits_still_select_their_messages(opened, expected):
    wanted = [message[-1] for message in expected["messages"] if message[5] == "paid"]
    async with connect(opened.address) as mq, mq.consumer("orders", tags="paid") as consumer:
        await mq.producer().send("orders", b"end", tag="paid", queue=0)
        found = []
        async for message in consumer:
            if message.body == b"end":
                break
            found.append(message.body)
    assert found == wanted


async def test_retries_are_still_recognised(opened, expected):
    window = expected["window"]
    wire, topic_id = await Wire.to(opened.broker), window["topic_id"]
    wire.producer_id = window["producer_id"]
    for sequence, previous, offset in window["batches"]:
        assert await wire.send(topic_id, b"once", sequence=sequence, previous=previous) == offset
    with pytest.raises(OutOfSequence):
        await wire.send(topic_id, b"overtaken", sequence=sequence - 1)
    assert await wire.send(topic_id, b"new", sequence=sequence + 1, previous=sequence) == offset + 1


async def test_groups_keep_their_offsets_grants_and_tags(opened, expected):
    groups, wire = expected["groups"], await Wire.to(opened.broker)
    claim = Claim(*groups["claim"])
    join = JoinGroup(
        group="held",
        member_id=1,
        topics=[Subscribed(claim.topic_id, 1)],
        session_timeout_ms=60_000,
        release_timeout_ms=60_000,
        claims=[claim],
    )
    with pytest.raises(Busy, match="other tags"):
        await wire.call(join)
    (granted,) = (await wire.call(join.model_copy(update={"tags": ["paid"]}))).queues
    assert granted[:3] == claim[:3]
    shared = {"workers"} if "shared" in expected else set()
    names = {it[0] for it in groups["offsets"]} | shared
    assert (await wire.call(ListGroups())).groups == sorted(names)
    async with connect(opened.address) as mq:
        for group, topic, queue, offset in groups["offsets"]:
            assert await mq.consumer(topic, group=group).committed(topic, queue) == offset


async def test_what_was_pending_still_comes(opened, sample, expected):
    wire, topic_id = await Wire.to(opened.broker), expected["pending"]["topic_id"]

    async def commit(number):
        return await wire.call(EndTransaction(transaction=number, topic_id=topic_id, commit=True))

    await wire.call(AdvanceClock(by_ms=2 * MAX_DELAY_MS))
    (check,) = (await wire.call(AwaitChecks(group="shop", wait_ms=0))).checks
    assert (check.transaction, check.number) == (3, 2)
    assert (await commit(1)).offset == 0
    with pytest.raises(TransactionConflict, match="was rolled back"):
        await commit(2)
    await commit(3)
    bodies = list((await wire.read_all(topic_id)).values())
    enqueued, waiting = expected["pending"].get("bundle", ([], []))
    before = [b"committed", b"fired", *[b"failed"] * 4, *enqueued]
    assert bodies == [*before, b"delayed", *waiting, b"open"]

    timeouts = {"session_timeout_ms": 60_000, "release_timeout_ms": 60_000}
    join = JoinGroup(group="retrier", member_id=1, topics=[Subscribed(topic_id, 1)], **timeouts)
    place = {"topic_id": topic_id, "queue": 0, "grant": (await wire.call(join)).queues[0].grant}
    taken = await wire.call(TakeParked(group="retrier", busy=[], max_bytes=1 << 20, **place))
    assert sorted((it.offset, it.attempts) for it in taken.messages) == [(2, 2), (3, 0)]
    resent = await wire.call(GetResent(topic_id=expected["pending"]["letters_id"], queue=0))
    closed = ([(0, 1)], []) if sample.name == "0.1" else ([(0, 2)], [(1, 2)])
    assert (resent.spans, resent.dismissed) == closed


@since_0_2
def test_a_replay_from_the_last_snapshot_has_the_dismissal(data, expected):
    rows = list(dump_log(data, start=0, topic=None, payloads=False))
    *_, start = (row["position"] for row in rows if row.get("kind") == "snapshot")
    later = list(dump_log(data, start=start, topic=None, payloads=False))
    assert "dismiss" not in [row.get("step") for row in later]
    log = b"".join(path.read_bytes() for path in sorted((data / "commitlog").iterdir()))
    first = min(int(path.name) for path in (data / "commitlog").iterdir())
    state = State("broker-a")
    for header, payload in read_records(memoryview(log)[start - first :]):
        state.apply(header, payload)
    key = expected["pending"]["letters_id"], 0
    assert state.complete
    assert list(state.pending.resent.of(key)) == [(0, 2)]
    assert list(state.pending.dismissed.of(key)) == [(1, 2)]


@since_0_2
async def test_cancelled_messages_stay_cancelled(opened, expected):
    wire, stored = await Wire.to(opened.broker), expected["cancellations"]
    await wire.call(AdvanceClock(by_ms=2 * MAX_DELAY_MS))
    bodies = list((await wire.read_all(stored["topic_id"])).values())
    assert bodies == [b"first", b"last", b"committed for later", b"sent twice"]
    async with connect(opened.address) as mq:
        handles = stored["handles"].items()
        cancelled = {body for body, handle in handles if await mq.producer().cancel(handle)}
    assert cancelled == {b"cancelled in a batch", b"cancelled alone"}


@since_0_2
async def test_a_repeated_commit_or_send_names_the_same_timer(opened, expected):
    wire, stored = await Wire.to(opened.broker), expected["cancellations"]
    ended = await wire.call(EndTransaction(transaction=4, topic_id=stored["topic_id"], commit=True))
    assert (ended.offset, ended.timer) == (None, stored["transaction_timer"])
    batch = batch_of(b"sent twice")
    send = Send(
        producer_id=stored["producer_id"],
        batches=[BatchEntry(stored["topic_id"], 0, 2, 0, len(batch), crc32(batch))],
        holds=[Deferral(delay_ms=MAX_DELAY_MS)],
        name_timers=True,
    )
    reply, _ = await wire.connection.request(send, [batch])
    assert (reply.results, reply.timers) == ([0], [[stored["send_timer"]]])


@since_0_2
async def test_a_shared_group_keeps_its_progress_and_its_roster(opened, expected):
    assert opened.broker.core.store.state.shares.rosters.groups == {"workers": {1}}
    wire, queue = await Wire.to(opened.broker), expected["shared"]["queue"]
    held, done = Span(*queue, 2, 3), Span(*queue, 4, 6)
    join = JoinShare(
        group="workers",
        member_id=1,
        topics=[RankedTopic(held.topic_id, 1, 0)],
        lease_ms=60_000,
        max_attempts=17,
        claims=[LeaseClaim(span, expected["shared"]["epoch"], 1, True) for span in (held, done)],
    )
    joined = await wire.call(join)
    assert (joined.finished, joined.lost) == ([done], [])

    await wire.call(AdvanceClock(by_ms=2 * MAX_DELAY_MS))
    reply, payload = await wire.connection.request(Receive(max_messages=10, wait_ms=10_000))
    jobs = []
    for leased in reply.batches:
        jobs.append((leased.offset, leased.attempt, decode_batch(payload[: leased.size]).bodies))
        payload = payload[leased.size :]
    assert jobs == [(1, 2, [b"job 1"]), (3, 2, [b"job 3"]), (6, 1, [b"job 6"])]


async def test_a_deleted_topic_is_remembered_for_groups_that_were_away(opened, expected):
    wire = await Wire.to(opened.broker)
    reply = await wire.call(WatchTopics(after=0, wait_ms=0))
    assert reply.deleted == [expected["deleted_topic_id"]]


async def test_a_raft_replica_keeps_its_promises_and_seeds_its_group(
    empty_cluster, replica, expected, take
):
    expected, peers = expected["replica"], {at: free_address() for at in range(3)}
    shared = {"name": "broker-a", "replication": "raft", "peers": peers, "retention_time": FOR_EVER}
    await empty_cluster.add_namesrv()
    await empty_cluster.add_broker(data=replica, listen=peers[0], **shared)
    async with connect(empty_cluster.address) as mq:
        alone = (await mq.admin.cluster_status()).brokers[0]
        assert (alone.epoch, alone.log_end) == (expected["epoch"], expected["log_end"])
        assert alone.role in ("follower", "candidate")
        for at in 1, 2:
            await empty_cluster.add_broker(id=at, listen=peers[at], **shared)
        await mq.admin.transfer_leader("broker-a", 1)
        async with mq.consumer("orders") as consumer:
            assert [it.body for it in await take(consumer, 3)] == expected["bodies"]
        with pytest.raises(ReadOnly):
            await mq.producer().send("orders", b"to a drained group")


@since_0_2
@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_replica_keeps_its_members(sample, expected, tmp_path, has_checkpoint):
    """It gets no network, since the members' addresses are those of the sample's making."""
    folder = shutil.copytree(sample / "grown", tmp_path / "grown")
    if not has_checkpoint:
        (folder / "checkpoint").unlink()
    config = BrokerConfig(ReplicationConfig("raft"), StoreOptions(broker_group="broker-a"))
    random = Random(0)
    scheduler = FakeScheduler(Clock(), random, lambda callback: callback())
    core = BrokerCore(config, LocalDisk(folder), scheduler, None, None, random)
    with closing(core.store):
        core.open(new_node_id=1)
        node = core.replica.node
        assert list(node.configuration.members.values()) == expected["members"]
        assert node.hard_state.settled == node.configuration.stamp


def test_a_replica_is_left_to_mend_itself(processes, replica):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in replica.rglob("*")}

    flip_bit(replica, b"led by 1")
    before = contents()
    assert "replica's folder" in processes.fails("store", "repair", replica)
    verdict = processes.run("store", "verify", replica, check=False)
    assert verdict.returncode == 1
    assert b"start the broker" in verdict.stdout and b"repair" not in verdict.stdout
    assert contents() == before


def test_store_dump_shows_drains_and_deletions(processes, data, expected):
    text = processes.run("store", "dump", data, "--no-index").stdout.decode()
    drains = [line.partition("payload=")[2] for line in text.splitlines() if "kind=access" in line]
    assert drains == ["{'read_only': True}", "{'read_only': False}"]
    parts = [line for line in text.splitlines() if "'table': 'deletions'" in line]
    assert str(expected["deleted_topic_id"]) in parts[-1]


def test_store_dump_shows_offsets_in_changes_and_snapshots(processes, data, expected):
    dump = processes.run("store", "dump", data, "--json", "--no-index", "--topic", "orders")
    shown, kind = {"group": [], "snapshot_part": []}, None
    for row in map(json.loads, dump.stdout.splitlines()):
        kind = row.get("kind", kind)
        if kind == "snapshot_part" and row["type"] == "record":
            shown[kind].clear()  # an earlier snapshot may have groups that were deleted since
        if row["type"] == "offset":
            shown[kind].append((row["group"], row["topic"], row["queue"], row["offset"]))
    wanted = {it for it in expected["groups"]["offsets"] if it[1] == "orders"}
    assert set(shown["snapshot_part"]) == wanted < set(shown["group"])


def test_store_dump_shows_held_messages_their_steps_and_their_tables(processes, data):
    dump = processes.run("store", "dump", data, "--json", "--no-index", "--topic", "pending")
    rows = list(map(json.loads, dump.stdout.splitlines()))
    at = next(at for at, row in enumerate(rows) if row.get("body") == "delayed")
    record, step, message = rows[at - 2 : at + 1]
    assert (record["kind"], record["count"], message["offset"]) == ("held", 1, None)
    assert (step["step"], step["id"]) == ("delay", record["position"])
    assert {row["offset"] for row in rows if row["type"] == "parked"} >= {2, 3}

    text = processes.run("store", "dump", data, "--no-index").stdout.decode()
    assert f"timer due_ms={step['due_ms']} id={step['id']} position={step['id']}" in text
    assert "decision transaction=0000000000000002 outcome=rolled_back" in text
    assert "resent topic=retrier.dlq queue=0 first_offset=0 next_offset=" in text


@since_0_2
def test_store_dump_shows_shared_groups_and_delayed_decisions(processes, data):
    dump = processes.run("store", "dump", data, "--json", "--no-index")
    last = {row["type"]: row for row in map(json.loads, dump.stdout.splitlines())}
    share = last["share"]
    assert (share["topic"], share["done"], share["crashes"]) == ("jobs", [0, 2, 4, 6], [[3, 1]])
    assert last["member"] == {"type": "member", "group": "workers", "member_id": 1}
    text = processes.run("store", "dump", data, "--no-index").stdout.decode()
    assert "decision transaction=0000000000000004 outcome=delayed" in text
    assert "resent topic=retrier.dlq queue=0 first_offset=0 next_offset=2" in text
    assert "dismissed topic=retrier.dlq queue=0 first_offset=1 next_offset=2" in text


def test_store_verify_passes(processes, data, expected):
    verdict = json.loads(processes.run("store", "verify", data, "--json").stdout)
    assert (verdict["ok"], verdict["notes"]) == (True, [])
    assert verdict["segments"] > 1
    assert verdict["messages"] >= len(expected["messages"])
    assert not (data / "commitlog" / ("0" * 20)).exists()
