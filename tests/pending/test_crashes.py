"""Messages that kill their worker's process."""

import asyncio
import json
import sys

import pytest

from keelmq.client import Retry
from support.handling import advance, dead_letters, parked, running, send_numbers, until_parked
from support.members import until_committed
from support.waiting import eventually

# Starts a worker anew after each crash, by forking, which is far cheaper than a new interpreter.
SUPERVISOR = """
import asyncio, json, logging, os, signal, sys
from keelmq.client import Retry, connect
from keelmq.client._consumer.group import crashes

crashes._PROBATION_S = 0
journal = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)
logging.disable(logging.WARNING)

async def handle(message):
    body = message.text()
    if body.startswith("retry") and message.attempt == 1:
        raise ValueError("not now")
    if body.endswith("slow poison"):  # by then, its neighbours' progress is committed
        await mq.producer().send("t", "filler")
        await asyncio.sleep(0.3)
    await asyncio.sleep(0.001)
    os.write(journal, f"{body}\\n".encode())
    if body.endswith("poison"):
        os.kill(os.getpid(), signal.SIGKILL)

async def work():
    global mq
    async with connect(sys.argv[1]) as mq:
        await mq.consumer("t", group="g").run(handle, retry=Retry(delays=[0]), **options)

options = json.loads(sys.argv[3])
for _ in range(30):
    if not os.fork():
        asyncio.run(work())
    os.wait()
"""


@pytest.fixture
def supervise(cluster, processes, tmp_path):
    """Returns a function that gives the bodies that were handled, or crashed the worker."""

    def supervise(**options):
        (journal := tmp_path / "journal").touch()
        command = [sys.executable, "-c", SUPERVISOR, cluster.address, journal, json.dumps(options)]
        with processes.new_log("supervisor").open("wb") as log:
            processes.popen(command, stdout=log, stderr=log)
        return lambda: journal.read_text().splitlines()

    return supervise


async def until_drained(mq, broker):
    async def is_drained():
        return (await mq.admin.describe_group("g")).lag == 0 and not parked(broker)

    await eventually(is_drained)


@pytest.mark.parametrize(("concurrency", "queues"), [(1, 1), (8, 3)])
@pytest.mark.slow
async def test_the_culprits_are_dead_lettered_and_their_neighbours_are_not(
    mq, cluster, supervise, concurrency, queues
):
    await mq.admin.update_topic("t", queues=queues)
    bodies = [[f"{queue}-{number}" for number in range(12)] for queue in range(queues)]
    bodies[0][5:7] = culprits = ["first poison", "second poison"]
    for queue in range(queues):
        await mq.producer().send_batch("t", bodies[queue], queue=queue)
    handled = supervise(concurrency=concurrency)
    await dead_letters(mq, 2)
    await until_drained(mq, cluster.broker)
    letters = await dead_letters(mq, 2)
    assert sorted(it.text() for it in letters) == culprits
    assert all("process crashed" in it.headers["keelmq-error"] for it in letters)
    assert set(handled()) == {body for queue in bodies for body in queue}
    assert sum(map(handled().count, culprits)) <= 8


async def test_a_message_that_crashes_only_on_a_retry_in_a_busy_queue(mq, cluster, supervise):
    for body in "before", "retry slow poison", "behind":
        await mq.producer().send("t", body, key="k")
    handled = supervise(concurrency=4)
    (letter,) = await dead_letters(mq, 1)
    await until_drained(mq, cluster.broker)
    assert (letter.text(), handled().count("behind")) == ("retry slow poison", 1)


async def test_key_order_survives_a_worker_that_dies_before_it_commits(mq, cluster):
    await send_numbers(mq, 6, keys=2)
    done = []

    def handle(message):
        if (message.offset, message.attempt) == (3, 1):
            raise ValueError("not now")
        done.append(message.offset)

    async with running(mq, handle, retry=Retry(delays=[3600])) as consumer:
        consumer._core._group.ownership.offsets.close()
        await until_parked(cluster.broker, [3, 5])
        consumer._core.abort()
    await send_numbers(mq, 2, keys=2)
    async with running(mq, handle) as consumer:
        await until_committed(consumer, 8)
        await until_parked(cluster.broker, [3, 5, 7])
        await advance(cluster.broker, 3600)
        await until_parked(cluster.broker, [])
    assert [it for it in done if it % 2 == 0] == [0, 2, 4, 0, 2, 4, 6]
    assert [it for it in done if it % 2 == 1] == [1, 1, 3, 5, 7]


async def test_a_slow_message_is_not_blamed_for_workers_that_were_stopped(mq, cluster):
    await send_numbers(mq, 1)
    begun = []

    async def hang(message):
        begun.append(message.offset)
        await eventually(lambda: False)

    for ending in "crash", "crash", "stop", "stop", "stop":
        async with running(mq, hang) as consumer:
            await eventually(lambda: begun)
            begun.clear()
            consumer._core.abort() if ending == "crash" else consumer.stop(grace=0)
    assert [topic.name for topic in await mq.admin.list_topics()] == ["t"]


async def test_workers_that_are_killed_in_a_row_do_not_condemn_a_message(mq, cluster, monkeypatch):
    monkeypatch.setattr("keelmq.client._consumer.group.crashes._PROBATION_S", 3600)
    await send_numbers(mq, 1)
    begun = []

    async def hang(message):
        begun.append(message.offset)
        await asyncio.Event().wait()

    async def kill_a_worker(runs):
        async with running(mq, hang) as consumer:
            windows = (await eventually(lambda: consumer._core._runner))._windows
            await eventually(lambda: any(window.unfinished for window in windows.values()))
            await eventually(lambda: len(begun) >= runs)
            await consumer.committed("t", 0)
            consumer._core.abort()

    for runs in 1, 2, 3, 3, 3, 3:
        await kill_a_worker(runs)
    assert len(begun) == 3
    assert [topic.name for topic in await mq.admin.list_topics()] == ["t"]


async def test_a_handler_that_turns_its_cancellation_into_an_error_has_not_failed(mq, cluster):
    await send_numbers(mq, 1)
    begun = asyncio.Event()

    async def handle(message):
        begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            raise ConnectionError("the query was interrupted")

    async with mq.consumer("t", group="g") as consumer:
        run = asyncio.create_task(consumer.run(handle))
        await begun.wait()
        run.cancel()
        await asyncio.wait([run])
    assert parked(cluster.broker) == []


async def test_a_member_that_lost_its_queue_and_lives_has_not_crashed(mq, cluster, monkeypatch):
    monkeypatch.setattr("keelmq.client._consumer.group.crashes._PROBATION_S", 0)
    monkeypatch.setattr("keelmq.client._consumer.group.crashes._OWNER_CRASHES_TO_ISOLATE", 0)
    await send_numbers(mq, 1)
    runs = []

    async def handle(message):
        runs.append(asyncio.Event())
        await runs[-1].wait()

    async with running(mq, handle) as consumer:
        coordinator = cluster.broker.core.groups.coordinator()
        queues = consumer._core._group.ownership.queues
        for count in 1, 2, 3:
            await eventually(lambda count=count: len(runs) == count, 10)
            owned = queues["t", 0]
            # The broker grants the queue afresh, as it does after a session's timeout.
            coordinator.grants_ended("g", coordinator.offset_store.offsets_of("g"))
            await eventually(lambda owned=owned: owned.gone)
            runs[-1].set()
        await eventually(lambda: len(runs) == 4, 10)
        runs[-1].set()
        await until_committed(consumer, 1)
    assert [topic.name for topic in await mq.admin.list_topics()] == ["t"]
