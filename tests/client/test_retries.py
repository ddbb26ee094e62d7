import asyncio
import random

import pytest

from keelmq.client import DeadlineExceeded, DiskFull
from keelmq.protocol.limits import DEDUPLICATION_WINDOW
from support import eventually


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
async def test_lost_requests_and_replies_never_duplicate_or_reorder(proxy, proxied, take, seed):
    chance, cuts = random.Random(seed), []

    def cut_sometimes(header, payload):
        is_send = header.get("op") == "send" or "results" in header
        if is_send and len(cuts) < 12 and chance.random() < 0.3:
            cuts.append(header)
            return None
        return header, payload

    proxy.on_request = proxy.on_reply = cut_sometimes
    await proxied.admin.update_topic("t", queues=3)
    producer = proxied.producer(buffer_bytes=20_000)
    receipts = await asyncio.gather(*(producer.send("t", str(n), queue=n % 3) for n in range(3000)))
    assert any("results" in header for header in cuts)
    assert [receipt.offset for receipt in receipts] == [n // 3 for n in range(3000)]
    described = await proxied.admin.describe_topic("t")
    assert [queue.end_offset for queue in described.queues] == [1000] * 3
    for message in await take(proxied.consumer("t"), 3000):
        assert int(message.body) == 3 * message.offset + message.queue


async def test_no_batch_is_sent_a_window_ahead_of_an_unresolved_one(proxy, proxied):
    sequences = set()

    def note(header, payload):
        sequences.update(entry[2] for entry in header.get("batches", ()))
        return header, payload

    proxy.on_request = note
    proxy.on_reply = lambda header, payload: None if "results" in header else (header, payload)
    producer = proxied.producer()
    sends = [asyncio.create_task(producer.send_batch("t", [b""])) for _ in range(40)]
    await eventually(lambda: sequences)
    with pytest.raises(DeadlineExceeded) as raised:
        await producer.send("t", b"behind the window", timeout=0.3)
    assert not raised.value.outcome_unknown
    assert len(sequences) == DEDUPLICATION_WINDOW
    proxy.on_reply = lambda header, payload: (header, payload)
    assert [receipts[0].offset for receipts in await asyncio.gather(*sends)] == list(range(40))


async def test_a_send_whose_replies_are_all_lost_has_an_unknown_outcome(proxy, proxied):
    await proxied.producer().send("t", b"")
    proxy.on_reply = lambda header, payload: None if "results" in header else (header, payload)
    with pytest.raises(DeadlineExceeded) as raised:
        await proxied.producer().send("t", b"", timeout=0.3)
    assert raised.value.outcome_unknown
    assert (await proxied.admin.describe_topic("t")).queues[0].end_offset == 2


async def test_a_full_disk_fails_a_send_without_retries(cluster, mq):
    await mq.producer().send("t", b"")
    await cluster.restart(cluster.broker, min_free_disk=1 << 60)
    with pytest.raises(DiskFull) as raised:
        await mq.producer(timeout=900).send("t", b"")
    assert not raised.value.outcome_unknown
