"""Groups, seeks and dead letters, once their messages are only in the archive."""

import asyncio
from datetime import UTC, datetime

import pytest

from keelmq.client import connect
from support.archives import SMALL_LOG, read_numbers, send_numbered, until_log_is_small

pytestmark = [pytest.mark.usefixtures("no_unexpected_failures"), pytest.mark.slow]


@pytest.fixture
async def mq(empty_cluster):
    await empty_cluster.add_namesrv()
    await empty_cluster.add_broker(**SMALL_LOG)
    async with connect(empty_cluster.address) as client:
        await client.admin.create_topic("t", queues=1, retention="forever")
        await client.admin.create_topic("filler", queues=1)
        yield client


async def push_out_of_the_log(mq, cluster):
    await send_numbered(mq, "filler", range(100))
    await until_log_is_small(cluster.broker)
    await cluster.restart(cluster.broker)


async def test_a_group_goes_on_from_an_offset_of_a_forgotten_epoch(mq, empty_cluster):
    await send_numbered(mq, "t", range(10))
    async with mq.consumer("t", group="g", start="earliest", auto_commit=False) as consumer:
        await consumer.poll(timeout=10)
        await consumer.commit({("t", 0): 1})
    for first in 10, 20, 30:
        await push_out_of_the_log(mq, empty_cluster)
        await send_numbered(mq, "t", range(first, first + 10))
    assert (await mq.admin.describe_group("g")).queues[0].committed_offset == 1
    assert await read_numbers(mq, "t", 39, group="g") == list(range(1, 40))


async def test_a_seek_by_time_finds_the_very_message(mq, empty_cluster):
    await send_numbered(mq, "t", range(7))
    await asyncio.sleep(0.02)
    between = datetime.now(UTC)
    await asyncio.sleep(0.02)
    await send_numbered(mq, "t", range(7, 20))
    await push_out_of_the_log(mq, empty_cluster)
    (found,) = await mq.admin.browse_messages("t", 0, between, limit=1)
    assert found.offset == 7


async def test_a_dead_letter_outlives_the_log_and_is_resent_once(mq, empty_cluster):
    await send_numbered(mq, "filler", [7])
    async with mq.consumer("filler", group="g", start="earliest") as consumer:
        (message,) = await consumer.poll(timeout=10)
        await consumer.dead_letter(message, "rejected")
    await push_out_of_the_log(mq, empty_cluster)
    (letter,) = (await mq.admin.list_dead_letters("g")).letters
    assert letter.body == message.body
    assert (await mq.admin.resend_dead_letters("g", [letter.id])).resent

    await push_out_of_the_log(mq, empty_cluster)
    assert not (await mq.admin.list_dead_letters("g")).letters
    assert (await mq.admin.list_dead_letters("g", include_resent=True)).letters
    async with mq.consumer("filler", group="g") as consumer:
        async for again in consumer:
            if again.offset == message.offset:
                assert again.body == message.body
                break
