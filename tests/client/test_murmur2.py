"""`partitioner="murmur2"` puts a key where the Kafka clients' own partitioners put it."""

import asyncio
from random import Random
from types import SimpleNamespace

import aiokafka.partitioner
import kafka.partitioner

from keelmq.client import blocking

QUEUES = list(range(7))
KEYS = ["", "clé", *(Random(size).randbytes(size) for size in [*range(70), 1024])]


def queue_in_kafka(key):
    raw = key.encode() if isinstance(key, str) else key
    cluster = SimpleNamespace(
        topics=lambda: {"t"},
        partitions_for_topic=lambda topic: QUEUES,
        available_partitions_for_topic=lambda topic: QUEUES,
    )
    queue = kafka.partitioner.DefaultPartitioner().partition("t", key, raw, b"", b"", cluster)
    assert queue == aiokafka.partitioner.DefaultPartitioner()(raw, QUEUES, QUEUES)
    return queue


async def test_every_way_to_send_agrees_with_aiokafka_and_kafka_python(mq, cluster, take):
    def enqueue_blocking():
        with blocking.connect(cluster.address) as client:
            for key in KEYS:
                client.producer(partitioner="murmur2").enqueue("t", b"", key)

    await mq.admin.create_topic("t", queues=len(QUEUES))
    assert mq.producer(partitioner="crc32") is mq.producer()
    producer = mq.producer(partitioner="murmur2")
    for key in KEYS:
        await producer.enqueue("t", b"", key)
    await asyncio.gather(*(producer.send("t", b"", key=key) for key in KEYS))
    await asyncio.gather(*(producer.send_batch("t", [b""], key=key) for key in KEYS))
    await asyncio.to_thread(enqueue_blocking)
    messages = await take(mq.consumer("t"), 4 * len(KEYS))
    assert [it.queue for it in messages] == [queue_in_kafka(it.key) for it in messages]
    assert sorted([(await producer.send("t", b"")).queue for _ in QUEUES]) == QUEUES
