"""Cancelling delayed messages by their handles."""

import asyncio
import pickle

import pytest

from keelmq.broker.state import cancellations
from keelmq.client import InvalidArgument, MessageTooLarge, UnknownTopic, blocking, connect
from support.handling import advance
from support.pending import MODES, Hosts, end_offset


async def delivered(mq):
    return {it.body: it.id for it in await mq.admin.browse_messages("t", 0, "earliest")}


async def send_together(mq, delays):
    """Sends of one turn share a batch if their delays are equal, and a bundle if not."""
    sends = [mq.producer().send("t", str(n), delay=delay) for n, delay in enumerate(delays)]
    return await asyncio.gather(*sends)


@pytest.mark.parametrize("shape", ["batch", "bundle", "atomic", "compressed"])
async def test_only_the_cancelled_message_is_kept_from_its_queue(cluster, mq, shape):
    await mq.producer().send("t", "now", delay=0.001)
    await advance(cluster.broker, 1)
    if shape in ("atomic", "compressed"):
        producer = mq.producer(compression="zstd" if shape == "compressed" else None)
        bodies = [str(n) * 300 for n in range(8)]
        receipts = list(await producer.send_batch("t", bodies, delay=600))
    else:
        receipts = await send_together(mq, [600 + n * (shape == "bundle") for n in range(8)])
    producer = mq.producer()
    assert [await producer.cancel(receipts[n].handle) for n in (0, 5, 5)] == [True] * 3
    await advance(cluster.broker, 700)
    kept = [it.id for n, it in enumerate(receipts) if n not in (0, 5)]
    assert list((await delivered(mq)).values())[1:] == kept
    answers = [await producer.cancel(it.handle) for it in receipts]
    assert answers == [n in (0, 5) for n in range(8)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
async def test_a_cancel_outlasts_failovers_and_retention(empty_cluster, mode):
    hosts = await Hosts.start(empty_cluster, mode, retention_time=1)
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=1)
        early, late, kept = await mq.producer().send_batch("t", ["a", "b", "kept"], delay=600)
        alone = await mq.producer().send("t", "alone", delay=601)
        assert await mq.producer().cancel(early.handle)
        await hosts.expire_the_log()
        await hosts.fail_over()
    async with connect(empty_cluster.address) as mq:
        assert await mq.producer().cancel(late.handle)
        assert await mq.producer().cancel(alone.handle)
        async with mq.consumer("t") as consumer:
            await hosts.advance(700)
            assert [it.id for it in await consumer.poll(timeout=20)] == [kept.id]
        await hosts.expire_the_log()
        await hosts.fail_over()
        answers = [await mq.producer().cancel(it.handle) for it in (early, late, alone, kept)]
        assert answers == [True, True, True, False]


async def test_a_send_whose_reply_was_lost_has_a_handle(proxy, proxied):
    def cut_once(header, payload):
        if "results" not in header:
            return header, payload
        proxy.on_reply = lambda *frame: frame
        return None

    proxy.on_reply = cut_once
    receipt = await proxied.producer().send("t", "x", delay=600)
    assert await proxied.producer().cancel(receipt.handle)


async def test_a_delayed_transaction_has_a_handle_once_committed(cluster, mq):
    producer = mq.producer(group="shop", check=lambda message: None)
    transaction = await producer.begin("t", "x", delay=600)
    await transaction.commit()
    assert transaction.receipt.offset is None
    assert await producer.cancel(transaction.receipt.handle)
    await advance(cluster.broker, 700)
    assert await delivered(mq) == {}


async def test_a_bad_handle_is_refused(cluster, mq):
    producer = mq.producer()
    assert (await producer.send("t", "now")).handle is None
    handle = pickle.loads(pickle.dumps(await producer.send("t", "x", delay=600))).handle
    assert len(handle) < 64
    mistyped = handle[:30] + ("A" if handle[30] != "A" else "B") + handle[31:]
    for bad in None, "", "junk", 7, "é:é", handle[:-4], mistyped:
        with pytest.raises(InvalidArgument, match="handle"):
            await producer.cancel(bad)
    await mq.admin.delete_topic("t")
    await advance(cluster.broker, 700)
    with pytest.raises(UnknownTopic):
        await producer.cancel(f" {handle}\n")


async def test_a_forgotten_cancel_is_never_called_delivered(cluster, mq, monkeypatch):
    monkeypatch.setattr(cancellations, "_REMEMBERED", 2)
    producer = mq.producer()
    old = await producer.send_batch("t", list("abcd"), delay=10)
    for receipt in old:
        await producer.cancel(receipt.handle)
    await advance(cluster.broker, 20)
    assert await delivered(mq) == {}
    await producer.cancel((await producer.send("t", "new", delay=600)).handle)
    with pytest.raises(InvalidArgument, match="cannot tell"):
        await producer.cancel(old[0].handle)


def test_the_blocking_producer_begins_and_cancels(processes):
    processes.broker()
    with blocking.connect(processes.address) as mq:
        mq.admin.create_topic("t", queues=1)
        producer = mq.producer(group="shop", check=lambda message: None)
        kept, dropped = producer.begin("t", "kept"), producer.begin("t", "dropped")
        assert mq.admin.browse_messages("t", 0) == []
        dropped.rollback()
        kept.commit()
        kept.commit()
        with pytest.raises(blocking.TransactionConflict):
            dropped.commit()
        with pytest.raises(blocking.TransactionConflict):
            kept.rollback()
        assert [it.id for it in mq.admin.browse_messages("t", 0)] == [kept.id]
        assert producer.cancel(producer.send("t", "later", delay=600).handle) is True


async def test_a_cancelled_message_is_found_as_such_and_gives_its_room_back(cluster, mq):
    producer = mq.producer()
    first, second = await producer.send_batch("t", list("ab"), delay=600)
    alone = await producer.send("t", "c", delay=601)
    for receipt in first, alone:
        await producer.cancel(receipt.handle)
    found = {it.id: it.state for it in await mq.admin.find_messages("t")}
    assert found == {first.id: "cancelled", second.id: "delayed", alone.id: "cancelled"}
    await producer.cancel(second.handle)
    await advance(cluster.broker, 700)
    assert not cluster.broker.core.store.state.pending.timers_by_topic


async def test_a_batch_that_could_not_be_stored_with_a_gap_refuses_the_cancel(cluster, mq):
    receipts = await mq.producer().send_batch("t", [bytes(110)] * 60_000, delay=600)
    with pytest.raises(MessageTooLarge, match="smaller batches"):
        await mq.producer().cancel(receipts[0].handle)
    await advance(cluster.broker, 700)
    assert await end_offset(mq) == 60_000
