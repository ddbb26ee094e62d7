import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import islice

import pytest

from keelmq.client.blocking import (
    Closed,
    DeadlineExceeded,
    FlushError,
    InvalidArgument,
    UnknownTopic,
    connect,
)
from keelmq.protocol.limits import MAX_BODY_BYTES, MAX_KEY_BYTES
from support import eventually_blocking


def test_every_argument_arrives(mq, topic):
    producer, headers = mq.producer(), {"a": "1"}
    for _ in range(2):  # the first time round waits for the topic, and learns the tag
        producer.enqueue(topic, "é", key="k", tag="t")
        producer.enqueue(topic, bytearray(b"b"), key="é", headers=headers, id="i", queue=0)
    headers.clear()
    producer.flush()
    consumer = mq.consumer(topic)
    messages = [next(consumer) for _ in range(4)]
    assert [(it.text(), it.key, it.tag, it.headers, it.id == "i") for it in messages] == [
        ("é", "k", "t", {}, False),
        ("b", "é", None, {"a": "1"}, True),
    ] * 2


def test_every_call_takes_created_at(mq, topic):
    producer, time = mq.producer(group=topic, check=bool), datetime(2020, 1, 1, tzinfo=UTC)
    producer.send(topic, b"", created_at=time)
    producer.enqueue(topic, b"", created_at=time)
    producer.send_batch(topic, [b""], created_at=[time])
    producer.begin(topic, b"", created_at=time).commit()
    with producer.transaction(topic, b"", created_at=time):
        pass
    assert [it.created_at for it in islice(mq.consumer(topic), 5)] == [time] * 5


def test_each_threads_calls_keep_their_order(address, topic, stored):
    def produce(name):
        for number in range(0, 3000, 100):
            for step in range(98):
                producer.enqueue(topic, f"{name} {number + step}")
            producer.send(topic, f"{name} {number + 98}")
            producer.send_batch(topic, [f"{name} {number + 99}"])

    with connect(address) as mq, ThreadPoolExecutor(4) as pool:
        producer = mq.producer(buffer_bytes=20_000)
        list(pool.map(produce, "abcd"))
    texts = stored()
    for name in "abcd":
        assert [int(text[2:]) for text in texts if text[0] == name] == list(range(3000))


def test_enqueue_needs_no_flush_and_no_trip_per_message(mq, topic, stored, trips):
    producer = mq.producer()
    for _ in range(5000):
        producer.enqueue(topic, b"")
    assert len(trips) < 50
    eventually_blocking(lambda: len(stored()) == 5000)


def test_enqueue_checks_at_the_call(mq, topic, stored):
    producer = mq.producer()
    producer.send(topic, "good")
    for bad in (
        {"body": 1},
        {"body": bytes(MAX_BODY_BYTES + 1)},
        {"topic": "a b"},
        {"topic": []},
        {"key": 1},
        {"key": "\ud800"},
        {"key": "k" * (MAX_KEY_BYTES + 1)},
        {"key": "k", "tag": []},
        {"headers": {"a": 1}},
        {"id": ""},
        {"queue": 1},
        {"timeout": 0},
    ):
        with pytest.raises(InvalidArgument):
            producer.enqueue(**{"topic": topic, "body": b""} | bad)
    producer.flush()
    assert stored() == ["good"]


def test_an_unknown_topic_is_refused_at_the_call(processes):
    processes.broker(auto_create_topics=False)
    with connect(processes.address) as mq, pytest.raises(UnknownTopic):
        mq.producer().enqueue("missing", b"")


def test_a_generator_of_bodies_runs_in_the_callers_thread(mq, topic, stored):
    mq.producer().send_batch(topic, (threading.current_thread().name for _ in range(1)))
    assert stored() == [threading.current_thread().name]


def test_a_partitioners_failure_reaches_flush(mq, topic, stored):
    producer = mq.producer(partitioner=lambda key, queues: int(key))
    for key in "0", "x", "0":
        producer.enqueue(topic, key, key=key)
    with pytest.raises(FlushError, match="partitioner raised ValueError") as caught:
        producer.flush()
    assert [failed.body for failed in caught.value.failed] == [b"x"]
    assert stored() == ["0", "0"]


def test_a_blocking_call_on_the_clients_thread_is_refused(mq, topic):
    with pytest.raises(InvalidArgument, match="client's own thread"):
        mq.producer(partitioner=lambda key, queues: mq.admin.list_topics()).send(topic, b"")

    refusals = []

    def on_error(failed):
        try:
            producer.send(topic, failed.body)
        except InvalidArgument as error:
            refusals.append(str(error))

    producer = mq.producer(partitioner=lambda key, queues: key, on_error=on_error)
    producer.enqueue(topic, b"")
    producer.enqueue(topic, b"", key="no queue")
    with pytest.raises(FlushError):
        producer.flush()
    assert ["client's own thread" in text for text in refusals] == [True]


@pytest.mark.slow
def test_a_frozen_broker_bounds_the_buffer_and_every_failure_is_told(processes):
    broker = processes.broker()
    mq = connect(processes.address)
    producer = mq.producer(buffer_bytes=100_000, timeout=300)
    producer.send("t", b"")
    broker.pause()
    accepted = []

    def produce():
        with pytest.raises(Closed):
            while True:
                producer.enqueue("t", b"%1000d" % len(accepted))
                accepted.append(len(accepted))

    with ThreadPoolExecutor(1) as pool:
        producing = pool.submit(produce)
        eventually_blocking(lambda: accepted and "t" not in producer._send_queue.ready_topics)
        with pytest.raises(DeadlineExceeded, match="buffer stayed full"):
            producer.enqueue("t", b"", timeout=0.2)
        with pytest.raises(FlushError) as caught:
            mq.close(timeout=0.1)
        producing.result()
    assert len(accepted) <= 200
    assert sorted(int(failed.body) for failed in caught.value.failed) == accepted


@pytest.mark.slow
def test_order_survives_a_stalled_broker(processes):
    broker = processes.broker()
    with connect(processes.address) as mq:
        mq.admin.create_topic("t", queues=1)
        producer = mq.producer(buffer_bytes=100_000)
        producer.send("t", "0")
        broker.pause()
        producer.enqueue("t", "1".ljust(100_000))  # which fills the buffer
        eventually_blocking(lambda: not producer._send_queue.awake[0])
        with producer._send_queue.thread.loop_lock:  # so that all get in before the loop can object
            for number in range(2, 1000):
                producer.enqueue("t", str(number))
        eventually_blocking(lambda: len(producer._send_queue._extra_feeders) == 998)
        broker.resume()
        assert producer.send("t", "1000").offset == 1000
        consumer = mq.consumer("t")
        assert [int(next(consumer).body) for _ in range(1001)] == list(range(1001))


def test_long_runs_of_mixed_messages_keep_their_topic_and_order(mq, topic):
    topics = [topic, mq.admin.create_topic(f"{topic}-b", queues=1).name]
    producer, sent = mq.producer(), {name: [] for name in topics}
    for number in range(30_000):
        name, key = topics[number // 700 % 2], None if number % 997 else "k"
        producer.enqueue(name, b"%d" % number, key=key)
        sent[name].append((b"%d" % number, key))
    producer.flush()
    for name, expected in sent.items():
        with mq.consumer(name) as consumer:
            assert [(it.body, it.key) for it in islice(consumer, len(expected))] == expected


def test_enqueue_takes_its_options_by_position(mq, topic):
    producer = mq.producer()
    for _ in range(2):  # The second round does not wait for the loop.
        producer.enqueue(topic, b"", "k", "tag")
        producer.enqueue(topic, b"", "k", "tag", {"a": "1"}, "mine", 0, 0, None, 30)
    producer.flush()
    messages = islice(mq.consumer(topic), 4)
    assert [(each.key, each.tag, each.headers, each.id == "mine") for each in messages] == [
        ("k", "tag", {}, False),
        ("k", "tag", {"a": "1"}, True),
    ] * 2


def test_a_body_that_joins_a_run_just_after_the_loop_took_it_is_sent(mq, topic, stored):
    producer = mq.producer()
    producer.send(topic, "0")
    send_queue = producer._send_queue

    class Overtaken(list):
        def append(self, body):
            holding_the_loop.close()
            eventually_blocking(lambda: not send_queue.items)
            super().append(body)

    with ExitStack() as holding_the_loop:
        holding_the_loop.enter_context(send_queue.thread.loop_lock)
        for body in "123":
            producer.enqueue(topic, body)
        run = send_queue.items[-1]
        run.bodies = Overtaken(run.bodies)
        producer.enqueue(topic, "4")
    producer.flush()
    assert stored() == list("01234")


def test_a_run_that_holds_other_kinds_of_message_keeps_its_order(mq, topic, stored):
    producer = mq.producer()
    producer.send(topic, "0")
    with producer._send_queue.thread.loop_lock:  # The loop then finds them all at once.
        for number in range(1, 1000):
            producer.enqueue(topic, str(number), id=None if number % 300 else "other")
    producer.flush()
    assert stored() == list(map(str, range(1000)))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"key": "k"}, {"headers": {"a": "b"}}])
def test_each_thread_hears_of_its_failures_also_after_the_close(processes, options):
    broker = processes.broker()
    mq = connect(processes.address)
    producer = mq.producer()
    producer.send("t", b"")
    mq.admin.drain("broker-a")

    def failed_at_flush():
        with pytest.raises(FlushError) as caught:
            producer.flush()
        producer.flush()
        return [failed.body for failed in caught.value.failed]

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for _ in range(300):
            one.submit(producer.enqueue, "t", b"one", **options).result()
        assert other.submit(failed_at_flush).result() == [b"one"] * 300
        assert one.submit(failed_at_flush).result() == [b"one"] * 300
        producer.flush()

        broker.pause()
        one.submit(producer.enqueue, "t", b"unsent", **options).result()
        with pytest.raises(FlushError):
            mq.close(timeout=0)
        assert one.submit(failed_at_flush).result() == [b"unsent"]
