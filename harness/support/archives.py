"""Small logs that soon outgrow their limit, and what their archives hold."""

from pathlib import Path

from support.waiting import eventually

SMALL_LOG = {"segment_size": "16KiB", "retention_size": "32KiB"}


def body_of(number):
    return b"%d " % number + bytes(1000)


async def send_numbered(mq, topic, numbers, **options):
    producer = mq.producer()
    for number in numbers:
        await producer.send(topic, body_of(number), **options)


async def read_numbers(mq, topic, count, **options):
    """Read so many messages from the start, and check that each is whole."""
    numbers = []
    async with mq.consumer(topic, start="earliest", **options) as consumer:
        while len(numbers) < count:
            for message in await consumer.poll(timeout=1):
                numbers.append(int(message.body.split()[0]))
                assert message.body == body_of(numbers[-1])
    return numbers


async def until_log_is_small(broker):
    log = broker.core.store.log
    await eventually(lambda: log.end - log.start <= 64 * 1024)


def objects_in(folder):
    return sorted(path for path in Path(folder).glob("*/*/*/*") if path.is_file())


async def start_of(mq, topic):
    return (await mq.admin.describe_topic(topic)).queues[0].start_offset
