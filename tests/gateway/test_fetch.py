import asyncio
import shutil
from datetime import UTC, datetime, timedelta

from kafka import errors
from kafka.protocol.consumer import ListOffsetsRequest

from keelmq.client import connect
from keelmq.gateway.consume import offsets
from support.kafka_wire import batch_of, fetch_request, records_in
from support.waiting import eventually

OUT_OF_RANGE = errors.OffsetOutOfRangeError.errno
T0, T1 = ("t", 0), ("t", 1)
LONG = {"max_wait_ms": 60_000}


def values(part):
    return [record.value for record in records_in(part.records)]


async def offset_at(client, timestamp, version=None, topic="t"):
    topics = [{"name": topic, "partitions": [{"partition_index": 0, "timestamp": timestamp}]}]
    return (await client.ask(ListOffsetsRequest, version, topics=topics)).topics[0].partitions[0]


async def test_a_long_poll_ends_with_a_message_or_with_its_wait(kafka, mq):
    idle = await kafka.fetch({T0: 0, T1: 0})
    assert [(it.error_code, it.high_watermark, values(it)) for it in idle.values()] == [
        (0, 0, [])
    ] * 2
    polling = asyncio.create_task(kafka.fetch({T0: 0, T1: 0}, **LONG))
    await mq.producer().send("t", b"x", queue=1)
    assert [values(it) for it in (await polling).values()] == [[], [b"x"]]


async def test_min_bytes_gathers_several_sends(kafka, mq):
    polling = asyncio.create_task(kafka.fetch({T0: 0, T1: 0}, min_bytes=2500, **LONG))
    for queue in 0, 1, 0:
        await mq.producer().send("t", bytes(1000), queue=queue)
    assert [len(values(it)) for it in (await polling).values()] == [2, 1]


async def test_size_limits_hold_and_starve_no_partition(kafka, mq):
    for queue in 0, 1:
        await mq.producer().send_batch("t", [bytes(1000)] * 30, queue=queue)
    for limits in {"max_bytes": 3500}, {"partition_bytes": 3500}, {"max_bytes": 1}:
        reached = {T0: 0, T1: 0}
        for _ in range(4):
            parts = await kafka.fetch(reached, max_wait_ms=0, **limits)
            counts = {key: len(values(part)) for key, part in parts.items()}
            assert sum(counts.values()) == (1 if 1 in limits.values() else 3)
            reached = {key: reached[key] + counts[key] for key in reached}
        assert reached[T0] == reached[T1]


async def test_a_seek_may_land_within_a_batch_and_beyond_the_end(kafka, mq):
    await mq.producer().send_batch("t", [b"%d" % number for number in range(5)], queue=0)
    for offset in 3, 1, 5:
        assert values((await kafka.fetch({T0: offset}))[T0]) == [
            b"%d" % n for n in range(offset, 5)
        ]
    for offset in 6, -1:
        parts = await kafka.fetch({T1: offset, T0: 4, ("t", 2): 0, ("none", 0): 0}, **LONG)
        unknown = errors.UnknownTopicOrPartitionError.errno
        assert [part.error_code for part in parts.values()] == [OUT_OF_RANGE, 0, unknown, unknown]
        assert values(parts[T0]) == [b"4"]
    stale = await kafka.call(fetch_request({T0: 0}, session_id=5))
    assert stale.error_code == errors.FetchSessionIdNotFoundError.errno


async def test_what_retention_has_deleted_is_out_of_range(empty_cluster, dial):
    await empty_cluster.add_namesrv()
    await empty_cluster.add_broker(segment_size=4096, retention_size=16384)
    client = await dial(await empty_cluster.add_gateway())
    async with connect(empty_cluster.address) as mq:
        await mq.producer().send("t", b"first", queue=0)
        await client.read_all("t")
        await client.fetch({("t", 1): 0})  # This ends the pull that would have read on.
        for _ in range(40):
            await mq.producer().send("t", bytes(1000), queue=0)

        async def has_moved():
            return (await offset_at(client, -2)).offset > 1

        await eventually(has_moved)
    assert (await client.fetch({T0: 1}, **LONG))[T0].error_code == OUT_OF_RANGE


async def test_a_client_ahead_of_a_lost_tail_is_told_and_not_given_the_rest(
    kafka, cluster, mq, tmp_path
):
    data = cluster.settings_of(cluster.broker).data
    await mq.producer().send("t", b"kept", queue=0)
    await cluster.stop(cluster.broker)
    shutil.copytree(data, tmp_path / "backup")
    await cluster.restart(cluster.broker)
    await mq.producer().send("t", b"lost", queue=0)
    assert len(await kafka.read_all("t")) == 2
    await kafka.fetch({T0: 2})
    await cluster.stop(cluster.broker)
    await cluster.restart(cluster.namesrv)
    await cluster.restart(cluster.broker, data=tmp_path / "backup")
    await cluster.restart(cluster.broker)  # Within one second, the first has the lost tail's epoch.
    await mq.producer().send_batch("t", [b"new", b"newer"], queue=0)
    assert (await kafka.fetch({T0: 2}, **LONG))[T0].error_code == OUT_OF_RANGE


async def test_a_broker_group_that_is_down_holds_up_no_other(cluster, gateway, dial, mq):
    second = await cluster.add_broker()
    await mq.admin.create_topic("t", queues=2)
    queues = {it.broker: ("t", it.queue) for it in (await mq.admin.describe_topic("t")).queues}
    up, down = queues["broker-a"], queues["broker-b"]
    for _topic, queue in up, down:
        await mq.producer().send("t", b"x", queue=queue)
    await cluster.stop(second)
    client = await dial(gateway)
    parts = await client.fetch({up: 0, down: 0}, **LONG)
    assert (values(parts[up]), parts[down].error_code) == (
        [b"x"],
        errors.NotLeaderForPartitionError.errno,  # Java throws at LEADER_NOT_AVAILABLE.
    )
    await cluster.restart(second)
    assert values((await client.fetch({up: 1, down: 0}, **LONG))[down]) == [b"x"]


async def test_a_deleted_topic_ends_the_poll(kafka, mq):
    await kafka.fetch({T0: 0})
    polling = asyncio.create_task(kafka.fetch({T0: 0}, **LONG))
    await mq.admin.delete_topic("t")
    assert (await polling)[T0].error_code == errors.UnknownTopicOrPartitionError.errno


async def test_pending_messages_appear_once_they_are_released(kafka, mq):
    producer = mq.producer(group="shop", check=lambda message: None)
    transaction = await producer.begin("t", b"decided", queue=0)
    await producer.send("t", b"never", queue=0, delay=3600)
    await producer.send("t", b"delayed", queue=0, delay=0.05)
    assert values((await kafka.fetch({T0: 0}, **LONG))[T0]) == [b"delayed"]
    await transaction.commit()
    assert values((await kafka.fetch({T0: 1}, **LONG))[T0]) == [b"decided"]


async def test_every_version_finds_the_ends_and_a_records_own_time(kafka):
    times = [1000, 3000, 2000, 5000]
    await kafka.produce("t", batch_of({"timestamp": time} for time in times))
    for version in range(1, 7):
        found = [await offset_at(kafka, time, version) for time in (-2, -1, 0, 1500, 3001, 5001)]
        assert [(it.offset, it.timestamp) for it in found] == [
            (0, -1), (4, -1), (0, 1000), (1, 3000), (3, 5000), (-1, -1),
        ]  # fmt: skip
    old = [(await offset_at(kafka, time, 0)).old_style_offsets for time in (-2, -1, 5001)]
    assert old == [[0], [4], [4]]
    missing = await offset_at(kafka, -1, topic="none")
    assert missing.error_code == errors.UnknownTopicOrPartitionError.errno


async def test_a_time_is_found_among_records_from_a_clock_that_was_ahead(kafka, mq, monkeypatch):
    ahead = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    for number in range(100):
        created_at = ahead + timedelta(seconds=number)
        await mq.producer().send("t", bytes(5000), queue=0, created_at=created_at)
    at_70 = int(ahead.timestamp() + 70) * 1000
    for number in 0, 30, 70, 99:
        assert (await offset_at(kafka, at_70 + (number - 70) * 1000)).offset == number

    await mq.admin.create_topic("old", queues=1)
    for number in range(4):
        await kafka.produce("old", batch_of([{"value": bytes(300_000), "timestamp": number}]))
    assert (await offset_at(kafka, 3, topic="old")).offset == 3
    monkeypatch.setattr(offsets, "_SCAN_S", 0)  # A search that runs out of time errs early.
    assert (await offset_at(kafka, 3, topic="old")).offset == 1
