"""confluent-kafka through one gateway, beside the SDK, on one broker with fsync. Linux only.

    make bench-gateway [ARGS="--rounds 5 --only rates|latency|failover"]

Each round gives both clients a new topic of 4 queues, and each reads back what it wrote. A rate
counts up to the last acknowledgement, or the last message. `failover` kills a Raft group's leader
under an idempotent producer, and fails if a message is then missing, doubled or out of order.
"""

import argparse
import asyncio
import itertools
import statistics
import time
from collections import defaultdict
from pathlib import Path

import confluent_kafka
import uvloop

from keelmq.client import connect
from support.groups import Group, throwaway_processes

BODY = bytes(100)
HEADERS = {"type": "order.paid", "trace": "4bf92f3577b34da6a3ce929d0e0e4736"}
KEYS = [f"order-{number}" for number in range(1000)]
MESSAGES = {"bare": 1_500_000, "events": 500_000}
LONE_SENDS = 1000

FAST_PRODUCER = {
    "enable.idempotence": True,
    "linger.ms": 20,
    "queue.buffering.max.messages": 2_000_000,
    "delivery.report.only.error": True,
}
FAST_CONSUMER = {"group.id": "unused", "enable.auto.commit": False, "fetch.queue.backoff.ms": 5}
LONE_PRODUCER = {"enable.idempotence": True, "linger.ms": 0, "socket.nagle.disable": True}


def kafka_producer(address, topic, settings):
    """Return once it has its id and its connection, by way of a message to another topic."""
    producer = confluent_kafka.Producer({"bootstrap.servers": address} | settings)
    producer.list_topics(topic, timeout=20)
    producer.produce("warm-up", BODY)
    assert not producer.flush(20)
    return producer


def kafka_consumer(address, topic, queues):
    consumer = confluent_kafka.Consumer({"bootstrap.servers": address} | FAST_CONSUMER)
    consumer.list_topics(topic, timeout=20)
    consumer.assign([confluent_kafka.TopicPartition(topic, queue, 0) for queue in range(queues)])
    return consumer


def kafka_produce(address, topic, kind):
    producer = kafka_producer(address, topic, FAST_PRODUCER)
    began_at = time.perf_counter()
    if kind == "bare":
        for _ in range(MESSAGES[kind]):
            producer.produce(topic, BODY)
    else:
        for key in itertools.islice(itertools.cycle(KEYS), MESSAGES[kind]):
            producer.produce(topic, BODY, key, headers=HEADERS)
    assert not producer.flush(120)
    return time.perf_counter() - began_at


def kafka_consume(address, topic, kind):
    consumer = kafka_consumer(address, topic, 4)
    began_at = time.perf_counter()
    left = MESSAGES[kind]
    while left:
        messages = consumer.consume(min(left, 1000), timeout=20)
        assert messages and messages[-1].value() == BODY
        left -= len(messages)
        for message in messages if kind == "events" else ():
            message.value(), message.key(), message.headers()
    elapsed_s = time.perf_counter() - began_at
    consumer.close()
    return elapsed_s


async def sdk_produce(mq, topic, kind):
    producer = mq.producer()
    began_at = time.perf_counter()
    if kind == "bare":
        for _ in range(MESSAGES[kind]):
            await producer.enqueue(topic, BODY)
    else:
        for key in itertools.islice(itertools.cycle(KEYS), MESSAGES[kind]):
            await producer.enqueue(topic, BODY, key, headers=HEADERS)
    await producer.flush()
    return time.perf_counter() - began_at


async def sdk_consume(mq, topic, kind):
    async with mq.consumer(topic) as consumer:
        began_at = time.perf_counter()
        left = MESSAGES[kind]
        while left:
            messages = await consumer.poll(1000, timeout=20)
            assert messages and messages[-1].body == BODY
            left -= len(messages)
            for message in messages if kind == "events" else ():
                message.body, message.key, message.headers  # noqa: B018
        return time.perf_counter() - began_at


def cpu_s(daemon):
    return int(Path(f"/proc/{daemon.pid}/schedstat").read_text().split()[0]) / 1e9


async def measure_rates(processes, rounds):
    processes.broker()
    gateway = processes.gateway()
    figures = defaultdict(list)
    steps = ("produce", sdk_produce, kafka_produce), ("consume", sdk_consume, kafka_consume)
    async with connect(processes.address) as mq:
        for number, kind in itertools.product(range(rounds), MESSAGES):
            ours, theirs = f"sdk-{kind}-{number}", f"kafka-{kind}-{number}"
            for topic in ours, theirs:
                await mq.admin.create_topic(topic)
            for step, by_sdk, by_kafka in steps:
                sdk_s = await by_sdk(mq, ours, kind)
                before_s = cpu_s(gateway)
                kafka_s = await asyncio.to_thread(by_kafka, gateway.address, theirs, kind)
                figures[kind, step].append((sdk_s, kafka_s, cpu_s(gateway) - before_s))
            for topic in ours, theirs:
                await mq.admin.delete_topic(topic)
    for (kind, step), times in figures.items():
        sdk_s, kafka_s, gateway_s = map(statistics.median, zip(*times, strict=True))
        ratios = sorted(sdk / kafka for sdk, kafka, _gateway in times)
        count = MESSAGES[kind]
        print(
            f"{step} {kind}: SDK {count / sdk_s:,.0f}/s, Kafka {count / kafka_s:,.0f}/s, ratio "
            f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}); the gateway "
            f"takes {gateway_s / count * 1e6:.2f} µs of CPU a message",
            flush=True,
        )


def kafka_lone_sends(producer):
    times_s = []
    for _ in range(LONE_SENDS):
        answers = []
        began_at = time.perf_counter()
        producer.produce("lone", BODY, on_delivery=lambda error, _, to=answers: to.append(error))
        while not answers:
            producer.poll(1)
        times_s.append(time.perf_counter() - began_at)
        assert answers == [None]
    return times_s


async def measure_latency(processes, rounds):
    processes.broker()
    gateway = processes.gateway()
    medians = []
    async with connect(processes.address) as mq:
        await mq.admin.create_topic("lone")
        producer = kafka_producer(gateway.address, "lone", LONE_PRODUCER)
        for _ in range(rounds):
            times_s = []
            for _ in range(LONE_SENDS):
                began_at = time.perf_counter()
                await mq.producer().send("lone", BODY)
                times_s.append(time.perf_counter() - began_at)
            kafka_times_s = await asyncio.to_thread(kafka_lone_sends, producer)
            medians.append((statistics.median(times_s), statistics.median(kafka_times_s)))
    sdk_s, kafka_s = map(statistics.median, zip(*medians, strict=True))
    ratios = sorted(kafka / sdk for sdk, kafka in medians)
    print(
        f"a lone send: SDK {sdk_s * 1000:.2f} ms, Kafka {kafka_s * 1000:.2f} ms, ratio "
        f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )


def pause_at_kill(address, topic, leader):
    """Return the longest gap between two acknowledgements."""
    producer = kafka_producer(address, topic, LONE_PRODUCER)
    answered_at = []
    count = 600
    for number in range(count):
        if number == count // 2:
            leader.kill()
        producer.produce(topic, b"%d" % number)
        assert not producer.flush(20)
        answered_at.append(time.perf_counter())
    consumer = kafka_consumer(address, topic, 1)
    assert [int(it.value()) for it in consumer.consume(count + 1, timeout=1)] == [*range(count)]
    consumer.close()
    return max(later - earlier for earlier, later in itertools.pairwise(answered_at))


async def measure_failover(processes, rounds):
    group = Group(processes)
    gateway = processes.gateway()
    gaps_s = []
    async with connect(processes.address) as mq:
        for number in range(2 * rounds):
            leader = await group.settled()
            topic = (await mq.admin.create_topic(f"round-{number}", queues=1)).name
            gaps_s.append(await asyncio.to_thread(pause_at_kill, gateway.address, topic, leader))
            await asyncio.to_thread(leader.start)
    print(
        f"writes resume after kill -9 of the leader: median {statistics.median(gaps_s):.2f} s, "
        f"worst of {len(gaps_s)} {max(gaps_s):.2f} s"
    )


MEASURES = {"rates": measure_rates, "latency": measure_latency, "failover": measure_failover}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 101), metavar="N")
    parser.add_argument("--only", choices=MEASURES)
    options = parser.parse_args()
    for name, measure in MEASURES.items():
        if options.only in (None, name):
            with throwaway_processes() as processes:
                uvloop.run(measure(processes, options.rounds))


if __name__ == "__main__":
    main()
