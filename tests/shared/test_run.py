"""`run`, async and blocking."""

import asyncio
import sys
import threading
import time
from collections import Counter

import pytest
from pydantic import BaseModel

from keelmq.client import InvalidArgument, Reject, Retry, blocking
from support import eventually, eventually_blocking
from support.jobs import counts, dead_letters, receive, texts, until_counts, working


class Job(BaseModel):
    number: int


async def test_each_worker_takes_only_what_it_can_begin(mq):
    await mq.producer().send_batch("t", [b""] * 20)
    begun, gate = Counter(), asyncio.Event()

    def handler_of(name):
        async def handle(message):
            begun[name] += 1
            await gate.wait()

        return handle

    async with (
        working(mq.shared_consumer("t", group="g"), handler_of("a")),
        working(mq.shared_consumer("t", group="g"), handler_of("b"), concurrency=3),
    ):
        await until_counts(mq, 16, 4, 0, 0)
        assert begun == {"a": 1, "b": 3}
        gate.set()
        await until_counts(mq, 0, 0, 0, 0)
    assert begun.total() == 20


async def test_thousands_pass_a_slow_job_and_those_taken_ahead_are_given_back(mq):
    await mq.producer().send_batch("t", [*map(str, range(3000)), "slow", *["behind"] * 50])
    handled, gate = [], asyncio.Event()

    async def handle(message):
        handled.append(message.text())
        if message.text() == "slow":
            await gate.wait()

    async with working(mq.shared_consumer("t", group="g"), handle):
        await until_counts(mq, 50, 1, 0, 0)
        await mq.producer().send_batch("t", ["behind"] * 15_000)
        async with working(mq.shared_consumer("t", group="g"), handle):
            await until_counts(mq, 0, 1, 0, 0)
        gate.set()
        await until_counts(mq, 0, 0, 0, 0)
    assert Counter(handled) == Counter([*map(str, range(3000)), "slow", *["behind"] * 15_050])


async def test_failures_are_retried_and_dead_lettered_as_in_a_group(mq):
    for body in Job(number=1), Job(number=2), Job(number=3), Job(number=4), "junk":
        await mq.producer().send("t", body)
    attempts = []

    async def handle(job: Job, message):
        attempts.append((job.number, message.attempt))
        if job.number == 1 and message.attempt == 1:
            raise ValueError("not yet")
        if job.number == 2:
            raise Reject("never")
        if job.number == 3:
            await asyncio.Event().wait()

    consumer = mq.shared_consumer("t", group="g", retry=Retry(attempts=2, delays=[0]))
    async with working(consumer, handle, timeout=0.1, concurrency=2):
        await until_counts(mq, 0, 0, 0, 3)
    assert sorted(attempts) == [(1, 1), (1, 2), (2, 1), (3, 1), (3, 2), (4, 1)]
    errors = sorted(letter.error[:28] for letter in await dead_letters(mq))
    assert errors == ["TimeoutError: the handler ti", "never", "the body is not a valid Job:"]


@pytest.mark.parametrize("how", ["stop", "close", "no grace", "cancel"])
async def test_ending_finishes_or_gives_back_without_an_attempt(mq, how):
    await mq.producer().send_batch("t", list("ab"))
    begun, gate = asyncio.Event(), asyncio.Event()

    async def handle(message):
        begun.set()
        await gate.wait()

    consumer = mq.shared_consumer("t", group="g")
    run = asyncio.create_task(consumer.run(handle))
    await begun.wait()
    with pytest.raises(InvalidArgument, match="`run` is taking"):
        await consumer.receive()
    closing = asyncio.create_task(consumer.close() if how == "close" else asyncio.sleep(0))
    if how == "cancel":
        run.cancel()
    elif how == "no grace":
        consumer.stop(grace=0)
    else:
        if how == "stop":
            consumer.stop()
        assert not (await asyncio.wait([run], timeout=0.1))[0]
        gate.set()
    await asyncio.wait([run, closing])
    assert run.cancelled() or run.result() is None
    left = ["b"] if gate.is_set() else ["a", "b"]
    async with mq.shared_consumer("t", group="g") as other:
        got = await receive(other, len(left))
        assert (texts(got), {it.attempt for it in got}) == (left, {1})
        assert await counts(mq) == (0, len(left), 0, 0)


async def test_a_handler_may_close_its_consumer(mq):
    await mq.producer().send_batch("t", list("ab"))
    consumer = mq.shared_consumer("t", group="g")
    await consumer.run(lambda message: consumer.close())
    assert await counts(mq) == (1, 0, 0, 0)


def test_a_blocking_handler_keeps_its_lease_and_others_pass_it(processes):
    processes.broker()
    handled, gate = [], threading.Event()

    def handle(message):
        handled.append((message.text(), message.attempt))
        if message.text() == "slow":
            gate.wait()
        if message.text() == "7" and message.attempt == 1:
            raise ValueError("once")

    with blocking.connect(processes.address) as mq:
        mq.producer().send_batch("t", ["slow", *map(str, range(5000))])
        settings = {"group": "g", "lease": 1, "retry": Retry(delays=[0])}
        consumers = [mq.shared_consumer("t", **settings) for _ in range(2)]
        threads = [threading.Thread(target=each.run, args=[handle]) for each in consumers]
        for thread in threads:
            thread.start()
        eventually_blocking(lambda: len(handled) == 5002)
        time.sleep(1.5)  # This is longer than the lease.
        assert mq.admin.describe_group("g").running == 1
        for consumer in consumers:
            consumer.stop()
        gate.set()
        for thread in threads:
            thread.join()
        assert mq.admin.describe_group("g").lag == 0
    assert sorted(handled) == sorted([("slow", 1), ("7", 2), *((str(n), 1) for n in range(5000))])


def test_blocking_calls_and_an_exit_in_a_handler(processes):
    processes.broker()
    with blocking.connect(processes.address) as mq:
        mq.producer().send_batch("t", list("abcd"))
        with mq.shared_consumer("t", group="g", retry=Retry(attempts=2)) as consumer:
            a, b, c = consumer.receive(3)
            consumer.ack(it for it in [a])
            consumer.dead_letter(b, "no")
            consumer.nack(c, delay=0)
            with pytest.raises(SystemExit):
                consumer.run(lambda message: sys.exit(3))
        letters = mq.admin.list_dead_letters("g").letters
        assert sorted((it.body, it.error) for it in letters) == [
            (b"b", "no"),
            (b"c", "SystemExit: 3"),
        ]


# Starts a worker anew after each crash, by forking, which is far cheaper than a new interpreter.
SUPERVISOR = """
import asyncio, logging, os, signal, sys
from keelmq.client import Retry, blocking, connect

address, journal, sdk, concurrency, attempts = sys.argv[1:]
journal = os.open(journal, os.O_WRONLY | os.O_APPEND)
settings = {"group": "g", "retry": Retry(attempts=int(attempts))}
logging.disable(logging.WARNING)

def handle(message):
    os.write(journal, message.body + b"\\n")
    if message.body.startswith(b"poison"):
        os.kill(os.getpid(), signal.SIGKILL)

async def handle_later(message):
    await asyncio.sleep(0.01 * (int(concurrency) > 1))
    handle(message)

async def work():
    async with connect(address) as mq:
        await mq.shared_consumer("t", **settings).run(handle_later, concurrency=int(concurrency))

for _ in range(40):
    if not os.fork():
        if sdk == "async":
            asyncio.run(work())
        blocking.connect(address).shared_consumer("t", **settings).run(handle)
    os.wait()
"""


@pytest.mark.parametrize(
    ("sdk", "concurrency", "attempts"),
    [("async", 8, 17), ("async", 8, 2), ("async", 1, 3), ("blocking", 1, 3)],
)
@pytest.mark.slow
async def test_a_job_that_kills_its_workers_is_a_dead_letter_and_its_neighbours_are_not(
    cluster, mq, processes, tmp_path, sdk, concurrency, attempts
):
    bodies = [str(number) for number in range(200)]
    bodies[100:100] = ["poison-1", "between", "poison-2"]
    await mq.producer().send_batch("t", bodies)
    (journal := tmp_path / "journal").touch()
    arguments = map(str, [cluster.address, journal, sdk, concurrency, attempts])
    with processes.new_log("supervisor").open("wb") as log:
        processes.popen([sys.executable, "-c", SUPERVISOR, *arguments], stdout=log, stderr=log)
    await eventually(lambda: journal.read_text())
    await until_counts(mq, 0, 0, 0, 2)
    letters = await dead_letters(mq)
    assert sorted(letter.body for letter in letters) == [b"poison-1", b"poison-2"]
    assert all("died" in letter.error for letter in letters)
    assert set(journal.read_text().split()) == set(bodies)
