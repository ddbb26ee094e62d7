from datetime import UTC, datetime, timedelta, timezone

import pytest

from keelmq.client import FlushError, InvalidArgument
from support.wire import Wire, batch_of

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
NOON = datetime(2020, 2, 3, 12, 0, 0, 456_000, timezone(timedelta(hours=2)))


async def test_every_call_keeps_it_to_the_millisecond(mq, take):
    await mq.admin.create_topic("t", queues=1)
    producer = mq.producer(group="shop", check=bool)
    # The messages without a time open the fast paths, which must not take those that follow.
    for key in None, "k":
        for time in None, None, NOON + timedelta(microseconds=999):
            await producer.enqueue("t", b"", key, created_at=time)
    await producer.flush()
    await producer.enqueue("t", b"")
    await producer.send("t", b"", created_at=EPOCH)
    await producer.send_batch("t", [b"", b""], created_at=NOON)
    await producer.send_batch("t", [b"", b""], created_at=[None, EPOCH])
    await (await producer.begin("t", b"", created_at=NOON)).commit()

    given = [None, None, NOON] * 2 + [None, EPOCH, NOON, NOON, None, EPOCH, NOON]
    messages = await take(mq.consumer("t"), len(given))
    expected = [time or it.timestamp for time, it in zip(given, messages, strict=True)]
    assert [it.created_at for it in messages] == expected
    assert [it.created_at for it in await mq.admin.browse_messages("t", 0)] == expected


async def test_a_bad_time_is_refused_and_a_failed_message_keeps_a_good_one(mq):
    producer = mq.producer()
    for time, advice in (
        (datetime(2020, 1, 1), "no time zone"),
        (1_700_000_000, "give a datetime"),
        (NOON.date(), "give a datetime"),
        (EPOCH - timedelta(microseconds=1), "from 1970 on"),
    ):
        with pytest.raises(InvalidArgument, match=advice):
            await producer.enqueue("t", b"", created_at=time)
        with pytest.raises(InvalidArgument, match=advice):
            await producer.send_batch("t", [b"", b""], created_at=[NOON, time])

    await mq.admin.create_topic("t", queues=1)
    await mq.admin.drain("broker-a")
    for time in None, NOON, EPOCH:
        await producer.enqueue("t", b"", created_at=time)
    with pytest.raises(FlushError) as caught:
        await producer.flush()
    assert [it.created_at for it in caught.value.failed] == [None, NOON, EPOCH]


async def test_any_stored_number_can_be_read(mq, cluster, take):
    wire = await Wire.to(cluster.broker)
    batch = batch_of(*[b""] * 4, created=[-(1 << 63), -1000, -1, (1 << 64) - 1])
    await wire.send_bytes(await wire.create("t"), batch)
    messages = await take(mq.consumer("t"), 4)
    assert [it.created_at for it in messages] == [
        datetime.min.replace(tzinfo=UTC),
        EPOCH - timedelta(seconds=1),
        messages[2].timestamp,
        datetime.max.replace(microsecond=999_000, tzinfo=UTC),
    ]
