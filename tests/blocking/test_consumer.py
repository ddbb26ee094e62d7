import threading
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import pytest

from keelmq.client.blocking import InvalidArgument, connect
from keelmq.client.blocking._consumer import bridge
from support import eventually_blocking


def offsets(messages):
    return [message.offset for message in messages]


@pytest.mark.parametrize("each", [1, 1000])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.slow
def test_the_message_in_hand_is_not_committed(mq, topic, fill, committed, each, fails):
    fill(30, each)
    try:
        with mq.consumer(topic, group=topic) as consumer:
            for message in consumer:
                if message.offset == 17:
                    if fails:
                        raise ZeroDivisionError
                    break
    except ZeroDivisionError:
        assert fails
    assert committed() == 17


def test_what_is_done_is_committed_while_the_handler_works(mq, topic, fill, committed):
    fill(30)
    with mq.consumer(topic, group=topic) as consumer:
        assert offsets(islice(consumer, 8)) == list(range(8))
        eventually_blocking(lambda: committed() == 7)


def test_position_commit_seek_and_pause_follow_the_iteration(mq, topic, fill, committed):
    fill(30)
    with mq.consumer(topic, group=topic, auto_commit=False) as consumer:
        assert offsets(islice(consumer, 5)) == [0, 1, 2, 3, 4]
        assert consumer.position(topic, 0) == 5
        consumer.commit()
        assert committed() == 5
        next(consumer)
        commit = consumer.commit_nowait()
        next(consumer)
        assert isinstance(commit, Future)
        assert commit.result(20) is None
        consumer.seek(topic, 0, 20)
        assert offsets(islice(consumer, 2)) == [20, 21]
        consumer.pause(consumer.assignment())
        assert consumer.poll(timeout=0.05) == []
        consumer.resume(consumer.assignment())
        assert consumer.poll_batches(20)[0].bodies[0] == b"22"
    assert committed() == 6


def test_small_batches_cost_no_trip_each_and_keep_their_fields(mq, topic, trips):
    tags = ["wanted", "wanted", "other"] * 100
    sent = [mq.producer().send(topic, b"", key=str(n), tag=tag) for n, tag in enumerate(tags)]
    wanted = [(it.offset, it.id, str(it.offset)) for it in sent if tags[it.offset] == "wanted"]
    with mq.consumer(topic, tags="wanted") as consumer:
        trips.clear()
        messages = list(islice(consumer, 150))
        assert len(trips) < 30
        while len(messages) < 200:
            messages += consumer.poll(7)
        assert [(it.offset, it.id, it.key) for it in messages] == wanted
        eventually_blocking(lambda: not consumer.poll(1, 0) and consumer.position(topic, 0) == 300)


def test_callbacks_run_in_the_callers_thread_and_may_block(mq, topic, fill, committed):
    fill(30)
    threads = []

    def on_assign(queues):
        threads.append(threading.current_thread())
        consumer.seek(*queues[0], 10)

    def on_revoke(queues):
        threads.append(threading.current_thread())
        consumer.commit()

    consumer = mq.consumer(
        topic, group=topic, auto_commit=False, on_assign=on_assign, on_revoke=on_revoke
    )
    with consumer:
        assert offsets(islice(consumer, 3)) == [10, 11, 12]
    assert threads == [threading.current_thread()] * 2
    assert committed() == 13


def test_on_revoke_may_close_the_consumer(mq, topic, fill, committed, monkeypatch):
    monkeypatch.setattr(
        "keelmq.client._consumer.group.member._LEAVE_TIMEOUT_S", 1000
    )  # so that a wait shows
    fill(3, 3)
    with mq.consumer(topic, group=topic, on_revoke=lambda queues: consumer.close()) as consumer:
        assert offsets(islice(consumer, 3)) == [0, 1, 2]
    assert committed() == 2


def test_closing_the_client_runs_on_revoke(address, topic, fill, committed):
    fill(30)
    with connect(address) as mq:
        consumer = mq.consumer(
            topic, group=topic, auto_commit=False, on_revoke=lambda queues: consumer.commit()
        )
        next(consumer)
    assert committed() == 1


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_a_callback_that_fails_is_called_again(mq, topic, fill, failure):
    fill(1)
    failures = [failure]

    def on_assign(queues):
        if failures:
            raise failures.pop()
        calls.append(queues)

    calls = []
    with mq.consumer(topic, group=topic, on_assign=on_assign) as consumer:
        with pytest.raises(failure):
            next(consumer)
        assert next(consumer).offset == 0
    assert calls == [[(topic, 0)]]


def test_a_lost_queue_ends_the_slice(mq, topic, fill, monkeypatch):
    monkeypatch.setattr(bridge, "_SLICE_S", 100)  # so that only the loss can end it
    fill(30)
    lost = []
    with mq.consumer(topic, group=topic, max_processing_time=0.3, on_lost=lost.append) as slow:
        assert offsets(islice(slow, 3)) == [0, 1, 2]
        with mq.consumer(topic, group=topic) as other:
            assert offsets(islice(other, 10)) == list(range(2, 12))
        assert lost == []
        assert next(slow).offset == 11
        assert lost == [[(topic, 0)]]


def test_a_rebalance_in_mid_slice_delivers_nothing_twice(mq, topic, fill):
    mq.admin.update_topic(topic, queues=2)
    for queue in 0, 1:
        fill(2000, queue=queue)
    seen = []

    def take(consumer):
        for message in consumer:
            seen.append((message.queue, message.offset))

    first, second = mq.consumer(topic, group=topic), mq.consumer(topic, group=topic)
    with ThreadPoolExecutor(1) as pool:
        try:
            for message in islice(first, 3):
                seen.append((message.queue, message.offset))
            taking = pool.submit(take, second)
            for message in first:
                seen.append((message.queue, message.offset))
                if second.assignment() or len(seen) >= 1500:
                    first.stop()
            eventually_blocking(lambda: len(set(seen)) == 4000)
        finally:
            second.stop()
        taking.result()
    assert sorted(seen) == [(queue, offset) for queue in (0, 1) for offset in range(2000)]


def test_a_second_thread_may_not_take_messages(mq, topic, fill, committed):
    fill(30)
    with mq.consumer(topic, group=topic) as consumer, ThreadPoolExecutor(1) as pool:
        assert offsets(islice(consumer, 3)) == [0, 1, 2]
        for take in consumer.poll, consumer.poll_batches, consumer.__next__:
            with pytest.raises(InvalidArgument, match="a consumer for each thread"):
                pool.submit(take).result()
        assert pool.submit(consumer.position, topic, 0).result() == 3
    assert committed() == 2


def test_what_an_ended_thread_had_in_hand_comes_again(mq, topic, fill):
    fill(30)
    with mq.consumer(topic, group=topic) as consumer:
        with ThreadPoolExecutor(1) as pool:
            assert offsets(pool.submit(list, islice(consumer, 3)).result()) == [0, 1, 2]
        assert next(consumer).offset == 2


def test_stop_ends_iteration_after_the_message_in_hand(mq, topic, fill, committed):
    fill(30)
    consumer = mq.consumer(topic, group=topic)
    for message in consumer:
        if message.offset == 5:
            consumer.stop()
    assert (consumer.stopped, message.offset, committed()) == (True, 5, 6)


def test_stop_wakes_a_waiting_thread_and_may_come_first(mq, topic):
    with mq.consumer(topic) as consumer, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(list, consumer)
        eventually_blocking(lambda: consumer._taker)
        consumer.stop()
        assert waiting.result(20) == []
    early = mq.consumer(topic, group=topic)
    early.stop()
    assert list(early) == []


def test_polls_within_a_batch_cost_no_trip_and_commit_only_what_is_done(
    mq, topic, fill, committed, trips, monkeypatch
):
    monkeypatch.setattr(bridge, "_SLICE_S", 100)
    fill(200, 100)
    with pytest.raises(ZeroDivisionError), mq.consumer(topic, group=topic) as consumer:
        messages = consumer.poll(10, 20)
        trips.clear()
        for _ in range(8):
            messages += consumer.poll(10)
        assert trips == []
        with pytest.raises(InvalidArgument):
            consumer.poll(0)
        assert [(it.offset, it.text()) for it in messages] == [(n, str(n)) for n in range(90)]
        consumer.seek(topic, 0, 120)
        assert offsets(consumer.poll(2, 20) + consumer.poll(2)) == [120, 121, 122, 123]
        assert next(consumer).offset == 124
        assert offsets(consumer.poll(2) + consumer.poll(2)) == [125, 126, 127, 128]
        raise ZeroDivisionError
    assert committed() == 127


def test_a_lost_queue_ends_the_polls_within_a_batch(mq, topic, fill, monkeypatch):
    monkeypatch.setattr(bridge, "_SLICE_S", 100)
    fill(30)
    with mq.consumer(topic, group=topic, max_processing_time=0.3) as slow:
        assert offsets(slow.poll(2, 20) + slow.poll(2)) == [0, 1, 2, 3]
        with mq.consumer(topic, group=topic) as other:
            assert offsets(islice(other, 10)) == list(range(2, 12))
        assert offsets(slow.poll(1, 20)) == [11]


def test_run_goes_on_in_the_joined_batches_that_iteration_left(mq, topic, committed):
    for number in range(20):
        mq.producer().send(topic, b"", key=str(number))
    seen = []

    def handle(message):
        seen.append((message.offset, message.key))
        if message.offset == 19:
            consumer.stop()

    with mq.consumer(topic, group=topic) as consumer:
        assert offsets(islice(consumer, 3)) == [0, 1, 2]
        consumer.run(handle)
    assert seen == [(number, str(number)) for number in range(3, 20)]
    assert committed() == 20
