import asyncio
from datetime import UTC, datetime

import pytest
from kafka import errors
from kafka.protocol.producer import InitProducerIdRequest

from keelmq.client import connect
from keelmq.gateway.produce import numbering
from support.groups import LocalGroup
from support.kafka_wire import batch_of, produce_request
from support.waiting import eventually

OUT_OF_ORDER = errors.OutOfOrderSequenceNumberError.errno


async def put(client, bodies, sequence, epoch=0, **options):
    """Produce as idempotent producer 7, and return the offset, or the error's code negated."""
    answer = await client.produce("t", batch_of(bodies, producer=(7, epoch, sequence)), **options)
    return -answer.error_code or answer.base_offset


async def bodies_in(client, partition=0):
    return [record.value for record in await client.read_all("t", partition)]


async def test_every_version_stores_and_every_version_fetches(kafka):
    for version in range(10):
        batch = batch_of([b"%d" % version], magic=0 if version < 2 else 1 if version < 3 else 2)
        answer = await kafka.produce("t", batch, version, acks=1 if version % 2 else -1)
        assert (answer.error_code, answer.base_offset) == (0, version)
    for version in range(13):
        records = await kafka.read_all("t", version=version)
        assert [(it.offset, it.value) for it in records] == [(n, b"%d" % n) for n in range(10)]


async def test_the_sdk_reads_a_record_as_a_message(kafka, mq, take):
    headers = [("a", b"1"), ("a", b"\xff"), ("b", None)]
    await kafka.produce("t", batch_of([{"value": None, "key": b"k", "headers": headers}]))
    async with mq.consumer("t") as consumer:
        (message,) = await take(consumer, 1)
    assert (message.body, message.key, message.headers) == (b"", b"k", {"a": b"\xff", "b": b""})
    assert message.created_at == datetime.fromtimestamp(1, UTC) != message.timestamp


async def test_pipelined_batches_keep_their_order_and_acks_0_outlives_the_close(
    kafka, gateway, dial
):
    for number in range(200):
        kafka.send(produce_request("t", batch_of([b"%d" % number])))
    answers = [await kafka.receive() for _ in range(200)]
    assert [it.responses[0].partition_responses[0].base_offset for it in answers] == [*range(200)]

    silent = await dial(gateway)
    for number in range(200, 300):
        silent.send(produce_request("t", batch_of([b"%d" % number]), acks=0))
    silent.writer.write_eof()
    assert await silent.is_closed()
    assert await bodies_in(kafka) == [b"%d" % number for number in range(300)]


async def test_refusals_have_kafkas_codes(kafka, gateway, dial, mq):
    batch = batch_of([b"x"])
    for topic, options, error in [
        ("t", {"partition": 2}, errors.UnknownTopicOrPartitionError),
        ("t", {"partition": -1}, errors.UnknownTopicOrPartitionError),
        ("missing", {}, errors.UnknownTopicOrPartitionError),
        ("a b", {}, errors.InvalidTopicError),
        ("t", {"acks": 2}, errors.InvalidRequiredAcksError),
        ("t", {"transactional_id": "x"}, errors.TransactionalIdAuthorizationFailedError),
    ]:
        assert (await kafka.produce(topic, batch, **options)).error_code == error.errno
    silent = await dial(gateway)
    silent.send(produce_request("missing", batch, acks=0))
    assert await silent.is_closed()

    await mq.admin.update_topic("t", queues=3)
    assert (await kafka.produce("t", batch, partition=2)).error_code == 0
    await mq.admin.delete_topic("t")
    assert (await kafka.produce("t", batch)).error_code == errors.UnknownTopicOrPartitionError.errno
    await mq.admin.create_topic("t", queues=1)
    assert (await kafka.produce("t", batch)).base_offset == 0


async def test_producer_ids_differ_and_transactions_are_refused(kafka):
    answers = [await kafka.ask(InitProducerIdRequest, n, transactional_id=None) for n in range(5)]
    assert len({it.producer_id for it in answers if it.producer_id >= 0}) == 5
    refused = await kafka.ask(InitProducerIdRequest, transactional_id="x")
    assert refused.error_code == errors.TransactionalIdAuthorizationFailedError.errno


async def test_a_repeat_is_stored_once_through_any_gateway_and_a_restart(kafka, cluster, dial):
    for number in range(5):
        assert await put(kafka, [b"%d" % number] * 2, 2 * number) == 2 * number
    assert await put(kafka, [b"other"], 0, partition=1) == 0
    await cluster.restart(cluster.broker)
    other = await dial(await cluster.add_gateway())
    for number in range(5):
        assert await put(other, [b"%d" % number] * 2, 2 * number) == 2 * number
    assert await put(other, [b"gap"], 11) == -OUT_OF_ORDER
    assert await put(other, [b"5"], 10) == 10
    assert len(await bodies_in(kafka)) == 11


async def test_a_new_epoch_starts_at_0_and_fences_the_old(kafka):
    assert await put(kafka, [b"a"], 0) == 0
    assert await put(kafka, [b"gap"], 1, epoch=1) == -OUT_OF_ORDER
    assert await put(kafka, [b"b"], 0, epoch=1) == 1
    assert await put(kafka, [b"late"], 1) == -errors.InvalidProducerEpochError.errno
    assert await bodies_in(kafka) == [b"a", b"b"]


async def test_a_forgotten_producer_goes_on_and_its_sequences_wrap(kafka, gateway, dial):
    last = (1 << 31) - 1
    assert await put(kafka, [b"a"], last - 2) == 0
    assert await put(kafka, [b"b", b"c", b"d"], last - 1) == 1
    for sequence, offset in (1, 4), (1, 4), (2, 5):
        assert await put(await dial(gateway), [b"e"], sequence) == offset
    assert await put(await dial(gateway), [b"b", b"c", b"d"], last - 1) == 1
    assert await put(kafka, [b"f"], 3) == 6


async def test_sequences_wrap_to_exactly_0(kafka, gateway, dial, monkeypatch):
    monkeypatch.setattr(numbering, "_LAP", 64)
    for offset in range(0, 200, 2):
        client = kafka if offset % 64 else await dial(gateway)
        assert await put(client, [b"x"] * 2, offset % 64) == offset


async def test_a_batch_does_not_overtake_a_first_one_that_failed(kafka, mq):
    await mq.admin.drain("broker-a")
    assert await put(kafka, [b"a"], 0) == -errors.PolicyViolationError.errno
    await mq.admin.drain("broker-a", undo=True)
    assert await put(kafka, [b"b"], 1) == -OUT_OF_ORDER
    assert [await put(kafka, [b"a"], 0), await put(kafka, [b"b"], 1)] == [0, 1]


@pytest.mark.parametrize("producer", [(-1, -1, -1), (7, 0, 0)], ids=["plain", "idempotent"])
async def test_the_gateways_own_retry_stores_nothing_twice(
    proxied, proxy, empty_cluster, dial, producer
):
    client = await dial(await empty_cluster.add_gateway())
    cuts = [None, None]
    proxy.on_reply = lambda *frame: cuts.pop() if cuts and "results" in frame[0] else frame
    assert (await client.produce("t", batch_of([b"x"], producer=producer))).base_offset == 0
    assert not cuts
    assert await bodies_in(client) == [b"x"]


async def test_a_timeout_fails_the_batches_behind_too(kafka, cluster):
    await kafka.produce("t", batch_of([b"a"]))
    await cluster.stop(cluster.broker)
    kafka.send(produce_request("t", batch_of([b"b"]), timeout_ms=1))
    kafka.send(produce_request("t", batch_of([b"c"]), timeout_ms=100_000))
    for _ in range(2):
        (answer,) = (await kafka.receive()).responses[0].partition_responses
        assert answer.error_code == errors.RequestTimedOutError.errno


async def test_a_closed_connection_leaves_no_row_at_the_broker(kafka, cluster):
    producers = cluster.broker.core.store.state.producers
    await kafka.produce("t", batch_of([b"x"]))
    assert len(producers) == 1
    kafka.close()
    await eventually(lambda: not len(producers))


async def test_a_stop_answers_the_batches_under_way(proxied, proxy, empty_cluster, dial):
    gateway = await empty_cluster.add_gateway()
    client = await dial(gateway)
    await client.produce("t", batch_of([b"a"]))
    sent = asyncio.Event()
    proxy.on_request = lambda *frame: sent.set() or frame
    proxy.reply_delay_s = 0.2
    client.send(produce_request("t", batch_of([b"b"])))
    await sent.wait()
    await empty_cluster.stop(gateway)
    assert (await client.receive()).responses[0].partition_responses[0].base_offset == 1


@pytest.mark.slow
async def test_producing_and_fetching_go_on_through_failovers(empty_cluster, dial):
    await empty_cluster.add_namesrv()
    group = await LocalGroup.start(empty_cluster, 3, "raft")
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=1)
    gateway = await empty_cluster.add_gateway()
    writer, reader = await dial(gateway), await dial(gateway)
    read = []
    for first in range(0, 150, 50):
        leader = await group.settled()
        for number in range(first, first + 50):
            writer.send(produce_request("t", batch_of([b"%d" % number], producer=(7, 0, number))))
        await writer.receive()
        await empty_cluster.stop(leader)
        for number in range(first + 1, first + 50):
            assert (await writer.receive()).responses[0].partition_responses[
                0
            ].base_offset == number
        read += await reader.read_all("t", offset=len(read))
        await group.restart(leader.settings.id)
    read += await reader.read_all("t", offset=len(read))
    assert [record.value for record in read] == [b"%d" % number for number in range(150)]
