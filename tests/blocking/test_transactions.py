"""Transactions and delays without `await`."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from keelmq.client.blocking import FlushError, InvalidArgument, TransactionConflict, connect
from support import eventually_blocking


def test_a_block_commits_rolls_back_or_leaves_it_to_a_check_that_may_use_the_sdk(mq, topic, stored):
    def check(message):
        if message.attempt == 1:
            raise SystemExit  # which must end nothing but this check
        return producer.send(topic, b"from the check").offset is not None

    producer = mq.producer(group=topic, check=check)
    assert mq.producer(group=topic, check=check) is producer
    producer.enqueue(topic, b"before")
    with producer.transaction(topic, b"committed", id="mine") as tx:
        assert (tx.id, tx.receipt) == ("mine", None)
    assert (tx.receipt.id, tx.receipt.offset) == ("mine", 1)
    with pytest.raises(TransactionConflict):
        tx.rollback()
    with producer.transaction(topic, b"dropped") as tx:
        tx.rollback()
    with (
        pytest.raises(KeyboardInterrupt),
        producer.transaction(topic, b"checked", check_after=0.01),
    ):
        raise KeyboardInterrupt
    eventually_blocking(lambda: stored() == ["before", "committed", "from the check", "checked"])


@pytest.mark.slow
def test_a_producer_that_never_sends_answers_checks_once_the_cluster_is_there(processes, caplog):
    namesrv = processes.namesrv()
    broker = processes.broker()
    with connect(processes.address) as mq, pytest.raises(ZeroDivisionError):
        producer = mq.producer(group="shop", check=lambda message: None)
        with producer.transaction("t", b"left open", check_after=0.3):
            raise ZeroDivisionError
    namesrv.kill()
    with connect(processes.address) as mq:
        mq.producer(group="shop", check=lambda message: True)
        eventually_blocking(lambda: "cannot check transactions yet" in caplog.text)
        namesrv.start()
        with connect(processes.address) as reader:
            eventually_blocking(lambda: broker.address in str(reader.admin.brokers()))
            assert next(iter(reader.consumer("t"))).body == b"left open"
    eventually_blocking(lambda: "keelmq" not in [it.name for it in threading.enumerate()])


def test_a_forked_child_has_transactions_and_checks_of_its_own(run, stored):
    run("""
        parent = os.getpid()
        producer = connect().producer(group=topic, check=lambda it: os.getpid() != parent or None)
        with producer.transaction(topic, b"the parent's") as tx:
            if not (child := os.fork()):
                try:
                    tx.rollback()
                except Closed:
                    producer.transaction(topic, b"checked", check_after=0.02).__enter__()
                    next(iter(connect().consumer(topic)))
                os._exit(0)
            os.waitpid(child, 0)
    """)
    assert stored() == ["checked", "the parent's"]


def test_a_hanging_check_does_not_keep_the_program_from_ending(run):
    run("""
        asked = threading.Event()
        producer = connect().producer(group=topic, check=lambda it: asked.set() or time.sleep(600))
        producer.transaction(topic, b"open", check_after=0.01).__enter__()
        asked.wait()
    """)


def test_bad_arguments_are_refused(mq, topic):
    async def check(message):
        return True

    with pytest.raises(InvalidArgument, match="check is async"):
        mq.producer(group="g", check=check)
    with pytest.raises(InvalidArgument, match="needs a checker"):
        mq.producer(group="g").transaction(topic, b"")
    mq.producer().send(topic, b"")
    with pytest.raises(InvalidArgument, match="time zone"):
        mq.producer().enqueue(topic, b"", deliver_at=datetime(2030, 1, 1))


def test_a_message_that_fails_behind_the_callers_back_keeps_its_time(mq, topic):
    producer = mq.producer(partitioner=lambda key, queues: 0 if key is None else 1 // 0)
    producer.send(topic, b"opens the way")
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    producer.enqueue(topic, b"", key="k", delay=timedelta(minutes=1))
    producer.enqueue(topic, b"", key="k", deliver_at=tomorrow)
    producer.enqueue(topic, b"", key="k", created_at=datetime(2020, 1, 1, tzinfo=UTC))
    with pytest.raises(FlushError) as caught:
        producer.flush()
    times = [(it.delay, it.deliver_at) for it in caught.value.failed]
    assert times == [(60, None), (None, tomorrow), (None, None)]
    assert [it.created_at and it.created_at.year for it in caught.value.failed] == [
        None,
        None,
        2020,
    ]
