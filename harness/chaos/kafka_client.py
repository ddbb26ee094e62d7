"""A Kafka producer, or a member of a Kafka group. Each writes down its events as `client.py` does.

Every setting that is not named here is librdkafka's default.
"""

import itertools
import signal
import sys
import time
from functools import partial
from pathlib import Path

from confluent_kafka import Consumer, Producer

from chaos.bodies import body_of, identify_record
from chaos.history import Recorder
from chaos.hosts import GATEWAYS, KAFKA_QUEUES, KAFKA_READERS, KAFKA_TOPIC

_BOOTSTRAP = {"bootstrap.servers": ",".join(GATEWAYS.values())}
_BURST_GAP_S = 0.04
_POLL_S = 0.1


def produce(recorder, rate, signals):
    def note_outcome(message, error, record):
        if error is None:
            recorder.note("acknowledged", *message, record.partition(), record.offset())
        else:
            print(f"{message} was not acknowledged: {error}", flush=True)
            recorder.note("unknown", *message)

    producer = Producer(_BOOTSTRAP | {"enable.idempotence": True})
    producer.list_topics(KAFKA_TOPIC, timeout=30)
    _say_ready()
    numbers = itertools.count()
    due_at = time.monotonic()
    owed = 0
    while signal.SIGTERM not in signals:
        if signal.SIGUSR1 not in signals:
            count, owed = divmod(owed + rate * _BURST_GAP_S, 1)
            for number in itertools.islice(numbers, int(count)):
                # A partition has one key, so that a key's order is the whole partition's.
                queue = number % KAFKA_QUEUES
                key = f"kafka-{queue}"
                recorder.note("sent", key, number, queue)
                body = body_of(key, number, "plain")
                on_delivery = partial(note_outcome, (key, number))
                producer.produce(KAFKA_TOPIC, body, key, queue, on_delivery=on_delivery)
        recorder.flush()
        due_at = max(due_at + _BURST_GAP_S, time.monotonic())
        while (left_s := due_at - time.monotonic()) > 0:
            producer.poll(max(left_s, 0.001))  # A shorter wait is rounded to none, and would spin.


def consume(recorder, signals):
    # By default a new group would skip what was sent before it had joined.
    consumer = Consumer(_BOOTSTRAP | {"group.id": KAFKA_READERS, "auto.offset.reset": "earliest"})
    consumer.subscribe([KAFKA_TOPIC])
    _say_ready()
    while signal.SIGTERM not in signals:
        for record in consumer.consume(10_000, _POLL_S):
            if record.error():
                print(record.error(), flush=True)
            else:
                message = identify_record(record.key(), record.value())
                recorder.note("delivered", *message, record.partition(), record.offset())
        recorder.flush()
    consumer.close()


def _say_ready():
    print(f"Kafka client ready on {KAFKA_TOPIC}", flush=True)


def main(path, rate=None):
    """With a rate it produces. SIGUSR1 ends the sending, and SIGTERM the rest."""
    signals = set()
    for number in signal.SIGUSR1, signal.SIGTERM:
        signal.signal(number, lambda number, frame: signals.add(number))
    recorder = Recorder(Path(path))
    if rate is None:
        consume(recorder, signals)
    else:
        produce(recorder, float(rate), signals)
    recorder.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
