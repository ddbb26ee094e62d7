"""The columns `created` and `kafka` last through everything that encodes a message again."""

import pickle

from keelmq.broker.store.bundles import MessageRow, pack_row, unpack_rows
from keelmq.broker.tools.dump import dump_log
from keelmq.client._message import cell, origin_of
from keelmq.client._time import as_time
from keelmq.protocol.commands.pending import Deferral
from keelmq.protocol.packing import unpack
from support.handling import advance, dead_letters, park
from support.jobs import receive
from support.wire import Wire, batch_of

HOUR_MS = 3_600_000
# No datetime holds the third time, so it lasts only where it is copied as a number.
VALUES = [(None, None), (0, None), (1_700_000_000_123_456_789, b"\x01"), (None, b"")]


async def store(cluster, values=VALUES, **options):
    wire = await Wire.to(cluster.broker)
    created, kafka = map(list, zip(*values, strict=True))
    batch = batch_of(*[b""] * len(values), created=created, kafka=kafka)
    await wire.send_bytes(await wire.create("t"), batch, **options)


def values_of(messages):
    values = []
    for message in sorted(messages, key=lambda it: it.offset):
        origin = origin_of(message)
        index = message.offset - origin.first_offset
        values.append((cell(origin.created, index), cell(origin.kafka, index)))
    return values


async def test_through_a_pickle_a_retry_a_dead_letter_and_its_resend(mq, cluster, take):
    await store(cluster)
    await park(mq, cluster.broker, range(4), end=4)
    await advance(cluster.broker, 7200)
    async with mq.consumer("t", group="g") as consumer:
        retried = await take(consumer, 4)
        assert values_of(retried) == VALUES
        for message in sorted(retried, key=lambda it: it.offset):
            await consumer.dead_letter(message, "no good")
        await consumer.commit()
        letters = (await mq.admin.list_dead_letters("g")).letters
        assert [it.created_at for it in letters[:2]] == [retried[0].timestamp, as_time(0)]
        await mq.admin.resend_dead_letters("g")
        assert values_of(await take(consumer, 4)) == VALUES
    stored = await take(mq.consumer("t"), 4)
    assert values_of(pickle.loads(pickle.dumps(it)) for it in stored) == VALUES


async def test_through_a_shared_groups_lease_retry_and_dead_letter(mq, cluster):
    await store(cluster)
    async with mq.shared_consumer("t", group="g") as consumer:
        leased = [*await receive(consumer, 1), *await receive(consumer, 3)]
        assert values_of(leased) == VALUES
        for message in leased:
            await consumer.nack(message, delay=3600)
        await advance(cluster.broker, 7200)
        for message in sorted(await receive(consumer, 4), key=lambda it: it.offset):
            await consumer.dead_letter(message, "no good")
    assert values_of(await dead_letters(mq, 4)) == VALUES


async def test_through_a_bundle_and_the_gathering_of_lone_timers(mq, cluster, take):
    await store(cluster, hold=Deferral(times=[(HOUR_MS + number, 0) for number in range(4)]))
    waiting = await mq.admin.find_messages("t")
    assert as_time(0) in [it.created_at for it in waiting]
    rows = dump_log(cluster.broker.settings.data, start=0, topic="t", payloads=True)
    dumped = [(it.get("created"), it.get("kafka")) for it in rows if it["type"] == "message"]
    assert dumped == VALUES
    for values in VALUES:
        await store(cluster, [values], hold=Deferral(delay_ms=2 * HOUR_MS))
    await advance(cluster.broker, 3 * 3600)
    assert values_of(await take(mq.consumer("t"), 8)) == VALUES * 2


async def test_through_an_undecided_transactions_dead_letter(mq, cluster, take):
    await store(cluster, VALUES[2:3], hold=Deferral(transaction=1, group="shop"))
    mq.producer(group="shop", check=lambda message: None)
    await take(mq.consumer("shop.dlq"), 1)
    await mq.admin.resend_dead_letters("shop")
    assert values_of(await take(mq.consumer("t"), 1)) == VALUES[2:3]


def test_a_bundles_row_is_only_as_wide_as_its_values_need():
    rows = [MessageRow(1, 2, 3, b"", None, None, None, "id", *values) for values in VALUES]
    packed = list(map(pack_row, rows))
    assert [len(unpack(it[4:])) for it in packed] == [8, 9, 10, 10]
    assert unpack_rows(packed) == rows
