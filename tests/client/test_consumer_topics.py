"""One topic's backlog or trouble does not starve a consumer's other topics."""

import asyncio
import contextlib
import time

import pytest

from keelmq.client import InvalidArgument, UnknownTopic, blocking
from support import eventually
from support.handling import running

BACKLOG = 6000


@pytest.fixture
async def backlog(mq):
    for topic in "bulk", "quiet":
        await mq.admin.create_topic(topic, queues=1)
    for first in range(0, BACKLOG, 1000):
        await mq.producer().send_batch("bulk", [b"%100d" % n for n in range(first, first + 1000)])


@pytest.mark.parametrize("prefetch_bytes", ["16MiB", "256KiB"])
@pytest.mark.parametrize("way", ["iterate", "run"])
@pytest.mark.slow
async def test_a_quiet_topic_passes_a_backlog(mq, backlog, way, prefetch_bytes):
    seen = {"bulk": [], "quiet": []}
    passed_at = []

    async def handle(message):
        seen[message.topic].append(int(message.body))
        if message.topic == "quiet":
            passed_at.append(len(seen["bulk"]))
        elif len(seen["bulk"]) == 10:
            await mq.producer().send("quiet", "7")
        elif not passed_at and len(seen["bulk"]) < 1000:
            await asyncio.sleep(0.01)

    def has_all():
        return len(seen["bulk"]) >= BACKLOG and seen["quiet"]

    topics = ["bulk", "quiet"]
    if way == "run":
        async with running(mq, handle, topics=topics, consumer={"prefetch_bytes": prefetch_bytes}):
            await eventually(has_all)
    else:
        async with mq.consumer(topics, group="g", prefetch_bytes=prefetch_bytes) as consumer:
            async for message in consumer:
                await handle(message)
                if has_all():
                    consumer.stop()
    assert passed_at[0] < 1000, "it waited for a whole batch"
    assert seen == {"bulk": list(range(BACKLOG)), "quiet": [7]}
    assert (await mq.admin.describe_group("g")).lag == 0


@pytest.mark.slow
@pytest.mark.parametrize("call", ["poll", "poll_batches"])
async def test_a_quiet_topic_passes_a_backlog_in_the_blocking_sdk(cluster, mq, call):
    for topic in "bulk", "quiet":
        await mq.admin.create_topic(topic, queues=1)
    for _ in range(20):
        await mq.producer().send_batch("bulk", [bytes(50_000)] * 10)

    def read_until_quiet():
        with (
            blocking.connect(cluster.address) as client,
            client.consumer(["bulk", "quiet"]) as consumer,
        ):
            take = consumer.poll_batches if call == "poll_batches" else lambda: consumer.poll(5)
            is_sent = False
            while "quiet" not in {each.topic for each in take()}:
                time.sleep(0.3)  # This stands for slow work, during which the buffer fills.
                if not is_sent:
                    is_sent = client.producer().send("quiet", "7")
            return consumer.position("bulk", 0)

    assert await asyncio.to_thread(read_until_quiet) < 200


async def test_a_turn_that_ends_in_a_batch_commits_none_of_its_rest(mq, backlog):
    seen = []
    async with mq.consumer(["bulk", "quiet"], group="g") as consumer:
        async for message in consumer:
            if message.topic == "quiet":
                break
            seen.append(message.offset)
            if len(seen) == 1:
                await mq.producer().send("quiet", "7")
            await asyncio.sleep(0.01)
    bulk, quiet = (await mq.admin.describe_group("g")).queues
    assert (bulk.committed_offset, quiet.committed_offset) == (len(seen), 0)


@pytest.mark.parametrize("group", [None, "g"])
@pytest.mark.slow
async def test_a_deleted_topic_is_reported_and_the_other_is_read(cluster, mq, group):
    await cluster.restart(cluster.broker, auto_create_topics=False)
    for topic in "old", "live":
        await mq.admin.create_topic(topic, queues=1)
    async with mq.consumer(["old", "live"], group=group) as consumer, asyncio.timeout(20):
        await mq.admin.delete_topic("old")
        with pytest.raises(UnknownTopic, match="old"):
            await consumer.poll(timeout=20)
        await mq.producer().send("live", "still read")
        messages = []
        while not messages:
            with contextlib.suppress(UnknownTopic):
                messages = await consumer.poll()
        assert [message.text() for message in messages] == ["still read"]
        with pytest.raises(UnknownTopic, match="old"):
            await consumer.poll(timeout=20)


@pytest.mark.parametrize("tags", ["*", "a || b", ["a", "*"]])
async def test_a_tag_pattern_is_refused(mq, tags):
    with pytest.raises(InvalidArgument, match="looks like a pattern"):
        mq.consumer("t", group="g", tags=tags)
