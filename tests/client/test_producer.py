import asyncio
import zlib
from collections import Counter, UserString
from datetime import UTC, datetime, timedelta

import pydantic
import pytest

from keelmq.client import (
    Closed,
    DeadlineExceeded,
    FlushError,
    InvalidArgument,
    MessageTooLarge,
    UnknownTopic,
    connect,
)
from keelmq.protocol.limits import MAX_BODY_BYTES
from support import eventually


class Order(pydantic.BaseModel):
    number: int


async def ends(mq, topic):
    return [queue.end_offset for queue in (await mq.admin.describe_topic(topic)).queues]


async def test_every_field_comes_back_as_sent(mq, take):
    await mq.admin.create_topic("t", queues=1)
    producer, headers = mq.producer(), {"a": "é", "b": b"\xff"}
    receipts = await asyncio.gather(
        producer.send("t", b""),
        producer.send("t", "text é", key="k", tag="paid", headers=headers, id="mine"),
        producer.send("t", Order(number=7), key=b"\x00"),
        producer.send("t", bytearray(b"last")),
    )
    bare, full, model, last = messages = await take(mq.consumer("t"), 4)
    assert [(it.id, it.topic, it.queue, it.offset) for it in messages] == [
        (it.id, it.topic, it.queue, it.offset) for it in receipts
    ]
    assert len({it.id for it in messages}) == 4
    assert (bare.body, bare.key, bare.tag, bare.headers, bare.attempt) == (b"", None, None, {}, 1)
    assert (full.text(), full.key, full.tag, full.id) == ("text é", "k", "paid", "mine")
    assert full.headers == headers
    assert (model.decode(Order), model.key) == (Order(number=7), b"\x00")
    assert (last.body, last.key) == (b"last", None)
    assert abs(bare.timestamp - datetime.now(UTC)) < timedelta(minutes=1)


@pytest.mark.parametrize("compression", [None, "gzip", "snappy", "lz4", "zstd"])
async def test_mixed_messages_keep_their_order_under_each_codec(mq, take, compression):
    await mq.admin.create_topic("t", queues=1)
    producer = mq.producer(compression=compression, buffer_bytes=100_000)
    sent = [
        (b"%d" % n * 20, f"k{n}" if n % 700 > 500 else None, "x" if n % 900 > 850 else None)
        for n in range(5000)
    ]
    for body, key, tag in sent:
        await producer.enqueue("t", body, key=key, tag=tag)
    await producer.flush()
    assert [(it.body, it.key, it.tag) for it in await take(mq.consumer("t"), 5000)] == sent


async def test_a_key_picks_the_queue_also_after_growth(mq, take):
    producer, consumer = mq.producer(), mq.consumer("t")
    await mq.admin.create_topic("t", queues=3)
    for queues in 3, 7:
        await mq.admin.update_topic("t", queues=queues)
        for n in range(300):
            await producer.enqueue("t", b"", key=f"é{n}")
        await producer.flush()
        for message in await take(consumer, 300):
            assert message.queue == zlib.crc32(message.key.encode()) % queues


async def test_unkeyed_sends_go_by_turns(mq):
    queues = [(await mq.producer().send("t", b"")).queue for _ in range(8)]
    assert Counter(queues) == {0: 2, 1: 2, 2: 2, 3: 2}


async def test_a_queue_or_a_partitioner_overrides_the_key(mq):
    producer = mq.producer(partitioner=lambda key, queues: {"last": queues - 1, "bad": 9}.get(key))
    assert (await producer.send("t", b"", key="last")).queue == 3
    assert (await producer.send("t", b"", key="last", queue=1)).queue == 1
    assert (await producer.send("t", b"", key="k")).queue == zlib.crc32(b"k") % 4
    with pytest.raises(InvalidArgument, match="partitioner returned 9"):
        await producer.enqueue("t", b"", key="bad")


async def test_gathered_sends_keep_their_order_through_a_full_buffer(mq):
    producer = mq.producer(buffer_bytes=4096)
    receipts = await asyncio.gather(*(producer.send("t", b"x" * n, key="k") for n in range(500)))
    assert [receipt.offset for receipt in receipts] == list(range(500))


@pytest.mark.parametrize("buffer_bytes", [4096, 1 << 20])
async def test_each_receipt_names_its_own_message_in_a_shared_batch(mq, take, buffer_bytes):
    await mq.admin.create_topic("t", queues=1)
    producer = mq.producer(buffer_bytes=buffer_bytes)
    await producer.send("t", b"0")
    calls = [
        (producer.send if n % 3 else producer.enqueue)("t", b"%d" % n, tag=None if n % 50 else "t")
        for n in range(1, 600)
    ]
    receipts = await asyncio.gather(*calls)
    await producer.flush()
    stored = await take(mq.consumer("t"), 600)
    assert [int(it.body) for it in stored] == list(range(600))
    assert [(it.offset, it.id) for it in receipts if it] == [
        (n, stored[n].id) for n in range(600) if n % 3
    ]


async def test_the_largest_message_passes_tiny_buffers(mq, take):
    body, headers = b"x" * MAX_BODY_BYTES, {"h": b"y" * 65_535}
    await mq.producer(buffer_bytes=1).send("t", body, key="k" * 1024, headers=headers)
    (message,) = await take(mq.consumer("t", prefetch_bytes=1), 1)
    assert (message.body, message.headers) == (body, headers)


async def test_bad_messages_are_refused_at_the_call_and_spoil_no_batch(mq):
    producer = mq.producer(linger=10)
    await mq.admin.create_topic("t", queues=1)
    bad = [
        ({"body": 5}, InvalidArgument),
        ({"body": "\ud800"}, InvalidArgument),
        ({"body": bytes(MAX_BODY_BYTES + 1)}, MessageTooLarge),
        ({"key": 5}, InvalidArgument),
        ({"key": bytearray(b"k")}, InvalidArgument),
        ({"key": "\ud800"}, InvalidArgument),
        ({"key": "é" * 513}, MessageTooLarge),
        ({"tag": b"x"}, InvalidArgument),
        ({"tag": ["x"]}, InvalidArgument),
        ({"tag": "\ud800"}, InvalidArgument),
        ({"tag": "x" * 129}, MessageTooLarge),
        ({"headers": {"a": 1}}, InvalidArgument),
        ({"headers": {"\ud800": ""}}, InvalidArgument),
        ({"headers": [("a", "b")]}, InvalidArgument),
        ({"headers": {"a": "x" * 65_536}}, MessageTooLarge),
        ({"headers": {"a": "\ud800"}}, InvalidArgument),
        ({"headers": {UserString("a"): ""}}, InvalidArgument),
        ({"headers": dict.fromkeys(map(str, range(257)), "")}, MessageTooLarge),
        ({"id": 5}, InvalidArgument),
        ({"queue": -1}, InvalidArgument),
        ({"queue": 1}, InvalidArgument),
        ({"timeout": 0}, InvalidArgument),
        ({"timeout": 901}, InvalidArgument),
        ({"topic": "../t"}, InvalidArgument),
        ({"topic": ["t"]}, InvalidArgument),
    ]
    for call in producer.enqueue, producer.send:
        for change, error in bad:
            await producer.enqueue("t", b"good", key="k", headers={"a": "b"})
            with pytest.raises(error):
                await call(**{"topic": "t", "body": b"", "key": "k"} | change)
    await producer.flush()
    assert await ends(mq, "t") == [2 * len(bad)]


async def test_bad_settings_are_refused(mq):
    for settings in (
        {"compression": "zip"},
        {"linger": -1},
        {"timeout": float("nan")},
        {"buffer_bytes": 0},
        {"on_error": asyncio.sleep},
        {"partitioner": 3},
        {"partitioner": "murmur3"},
    ):
        with pytest.raises(InvalidArgument, match=next(iter(settings))):
            mq.producer(**settings)
    assert mq.producer(linger=1) is mq.producer(linger=timedelta(seconds=1)) is not mq.producer()


async def test_send_batch_is_all_or_nothing_on_one_queue(mq, take):
    producer = mq.producer()
    receipts = await producer.send_batch("t", [b"a", "b", b"c"], key="k", tag=["x", None, "y"])
    messages = await take(mq.consumer("t"), 3)
    assert [(it.body, it.key, it.tag) for it in messages] == [
        (b"a", "k", "x"),
        (b"b", "k", None),
        (b"c", "k", "y"),
    ]
    assert [(it.id, it.offset) for it in receipts] == [(it.id, it.offset) for it in messages]
    assert await producer.send_batch("t", []) == []
    for bodies, options in (
        ([b"a", 5], {}),
        (b"ab", {}),
        ([b"a"], {"tag": ["x", "y"]}),
        ([b""] * 20, {"key": list(map(str, range(20)))}),
        ([bytes(MAX_BODY_BYTES)] * 3, {}),
    ):
        with pytest.raises(InvalidArgument):
            await producer.send_batch("t", bodies, **options)
    assert sum(await ends(mq, "t")) == 3


async def test_linger_holds_a_batch_until_its_time_or_a_flush(mq):
    await mq.admin.create_topic("t", queues=1)
    patient = mq.producer(linger=100, timeout=900)
    await patient.enqueue("t", b"held")
    assert (await mq.producer(linger=0.05).send("t", b"")).offset == 0
    await patient.flush()
    assert await ends(mq, "t") == [2]


@pytest.mark.slow
async def test_a_loop_of_enqueues_that_never_waits_still_sends(mq):
    await mq.admin.create_topic("t", queues=1)
    sending = asyncio.create_task(mq.producer().send("t", b"beside"))
    for _ in range(5_000_000):
        await mq.producer(buffer_bytes=1 << 40).enqueue("t", b"")
        if sending.done():
            break
    assert sending.done()


async def test_an_unknown_topic_names_the_command_that_creates_it(empty_cluster):
    await empty_cluster.add_namesrv()
    await empty_cluster.add_broker(auto_create_topics=False)
    async with connect(empty_cluster.address) as mq:
        with pytest.raises(UnknownTopic, match="keelmq topic create"):
            await mq.producer().enqueue("t", b"")
        await mq.admin.create_topic("t")
        assert (await mq.producer().send("t", b"")).offset == 0


async def test_sends_follow_a_topic_that_was_made_anew_unannounced(cluster, mq):
    async with connect(cluster.address) as other:
        await other.admin.create_topic("t", queues=8)
        await mq.producer().send("t", b"old", key="key")
        await cluster.stop(cluster.namesrv)
        await other.admin.delete_topic("t")
        await other.admin.create_topic("t", queues=3)
    receipt = await mq.producer().send("t", b"new", key="key")
    assert (receipt.queue, receipt.offset) == (zlib.crc32(b"key") % 3, 0)


async def test_failed_enqueues_reach_on_error_and_one_flush(cluster, mq):
    told = []
    producer = mq.producer(timeout=0.3, on_error=told.append)
    await mq.producer().send("t", b"")
    await producer.send("t", b"", timeout=10)
    await cluster.stop(cluster.broker)
    await producer.enqueue("t", b"one", key="k", headers={"a": "b"})
    with pytest.raises(DeadlineExceeded, match=cluster.broker.address):
        await producer.send("t", b"awaited", key="k")
    with pytest.raises(FlushError) as raised:
        await producer.flush()
    (failed,) = raised.value.failed
    assert told == [failed]
    assert (failed.topic, failed.body, failed.key, failed.headers) == ("t", b"one", "k", {"a": "b"})
    await producer.flush()


async def test_a_full_buffer_makes_even_empty_messages_wait(cluster, mq):
    producer = mq.producer(buffer_bytes=64_000, timeout=60, on_error=lambda failed: None)
    await producer.send("t", b"")
    await cluster.stop(cluster.broker)
    taken = 0

    async def fill():
        nonlocal taken
        while True:
            await producer.enqueue("t", b"")
            taken += 1

    filling = asyncio.create_task(fill())
    await eventually(lambda: taken)
    with pytest.raises(DeadlineExceeded, match="buffer stayed full"):
        await producer.enqueue("t", b"", timeout=0.1)
    assert taken <= 1000
    await mq.close(timeout=0)
    with pytest.raises(Closed):
        await filling


async def test_a_cancelled_send_is_still_sent(mq):
    producer = mq.producer(linger=10)
    await mq.admin.create_topic("t", queues=1)
    await producer.enqueue("t", b"first")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(producer.send("t", b"cancelled"), 0.01)
    await producer.flush()
    assert await ends(mq, "t") == [2]


async def test_close_flushes_and_then_refuses(cluster, mq):
    client = await connect(cluster.address)
    producer = client.producer(linger=10)
    await producer.enqueue("t", b"")
    await client.close()
    await client.close()
    assert sum(await ends(mq, "t")) == 1
    for call in producer.enqueue("t", b""), producer.send("t", b""), client.admin.list_topics():
        with pytest.raises(Closed):
            await call


async def test_enqueue_takes_its_options_by_position(mq, take):
    await mq.admin.create_topic("t", queues=2)
    producer = mq.producer()
    for _ in range(2):  # The second round takes the fast path.
        await producer.enqueue("t", b"", "k", "tag")
    await producer.enqueue("t", b"", "k", "tag", {"a": "1"}, "mine", 0, 0, None, 30)
    await producer.flush()
    messages = sorted(await take(mq.consumer("t"), 3), key=lambda message: message.queue)
    assert [(each.key, each.tag, each.headers, each.queue) for each in messages] == [
        ("k", "tag", {"a": "1"}, 0),
        ("k", "tag", {}, 1),
        ("k", "tag", {}, 1),
    ]
    assert messages[0].id == "mine"


async def test_a_run_of_bodies_joins_the_open_batch_only_if_it_has_room(mq, take):
    await mq.admin.create_topic("t", queues=1)
    producer = mq.producer(linger=10)
    core = producer._core
    assert not core.try_enqueue_many("t", [b"no batch is open"])
    for body in b"a", b"b":
        await producer.enqueue("t", body)
    assert core.try_enqueue_many("t", [b"c", b"d"])
    assert core.try_enqueue_many("t", [b"fits", bytes(100_000)]) == 0
    await producer.enqueue("t", b"e")
    await producer.flush()
    assert await ends(mq, "t") == [5]
    assert b"".join(message.body for message in await take(mq.consumer("t"), 5)) == b"abcde"


@pytest.mark.parametrize("key", [None, "k", "k" * 1024])
async def test_headers_are_those_at_the_call(mq, take, key):
    await mq.admin.create_topic("t", queues=1)
    producer = mq.producer(linger=10)
    headers = {}
    sent = []
    for number in range(100):
        headers["n"] = [str(number), b"%d" % number, f"é{number}"][number % 3]
        given = [headers, headers, headers, None, {}][number % 5]
        await producer.enqueue("t", b"", key=key, headers=given)
        sent.append((key, dict(given or {})))
    headers.clear()
    await producer.flush()
    assert [(it.key, it.headers) for it in await take(mq.consumer("t"), 100)] == sent
