"""A broker that is short of file descriptors, or whose disk must follow its retention."""

import asyncio
import itertools
import os
import resource
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from keelmq.broker.store import relocator
from keelmq.broker.store.local_disk import LocalDisk
from keelmq.broker.store.pending_records import AddressedBatch
from keelmq.client import connect
from keelmq.protocol.addresses import split_address
from keelmq.protocol.batch import encode_batch
from keelmq.protocol.errors import Busy
from keelmq.protocol.units import KIB, MIB
from support.lone_store import LoneStore
from support.waiting import eventually
from support.wire import Wire

QUEUES = 80


def limit_open_files(broker, limit):
    _soft, hard = resource.prlimit(broker.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, (limit, hard))


def body_for(queue):
    return b"%05d" % queue * 1000


async def send_to_each_queue(wire, topic):
    for queue in range(QUEUES):
        await wire.send(topic, body_for(queue), queue=queue)


async def read_each_queue(wire, topic):
    return [list((await wire.read_all(topic, queue)).values()) for queue in range(QUEUES)]


def test_views_that_slow_readers_keep_take_no_descriptors_and_their_maps_end(tmp_path):
    def count_maps():
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    disk = LocalDisk(tmp_path)
    disk.open("file", create=True).write([b"x" * 64 * KIB], 0)
    descriptors = len(os.listdir("/proc/self/fd"))
    views = [disk.open("file").view(1, 40 * KIB) for _ in range(50)]
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert count_maps() == 50
    assert all(view == b"x" * 40 * KIB for view in views)
    views.clear()
    assert count_maps() == 0


@pytest.mark.slow
async def test_a_broker_serves_on_when_sockets_have_every_descriptor(processes):
    broker = processes.broker(segment_size="16KiB")
    wire = await Wire.to(broker)
    topic = await wire.create(queues=QUEUES)
    limit = broker.open_files() + 10
    limit_open_files(broker, limit)
    with ExitStack() as sockets:
        for _ in range(20):
            sockets.enter_context(socket.create_connection(split_address(broker.address)))
        await eventually(lambda: broker.open_files() >= limit)
        await send_to_each_queue(wire, topic)
        assert await read_each_queue(wire, topic) == [[body_for(n)] for n in range(QUEUES)]
    assert len(os.listdir(broker.data / "commitlog")) > 20
    assert "out of file descriptors" in broker.log
    assert broker.stop() == 0
    processes.run("store", "verify", broker.data)


@pytest.mark.slow
async def test_a_broker_outlives_a_time_in_which_no_file_can_be_opened(processes):
    broker = processes.broker(segment_size="16KiB")
    wire = await Wire.to(broker)
    topic = await wire.create(queues=QUEUES)
    await send_to_each_queue(wire, topic)
    limit_open_files(broker, 3)
    await send_to_each_queue(wire, topic)
    reading = asyncio.create_task(read_each_queue(wire, topic))
    await asyncio.wait([reading], timeout=0.7)  # The broker's chores come round meanwhile.
    assert not reading.done()
    limit_open_files(broker, 1000)
    assert await reading == [[body_for(n)] * 2 for n in range(QUEUES)]
    assert broker.stop() == 0
    processes.run("store", "verify", broker.data)


@pytest.mark.slow
async def test_indexes_are_freed_with_their_segments(processes):
    broker = processes.broker(retention_size="512KiB")

    def index_bytes():
        files = (broker.data / "consumequeue").glob("*/*/*")
        return sum(path.stat().st_blocks * 512 for path in files)

    async with connect(processes.address) as mq:
        await mq.admin.create_topic("orders", queues=4)
        producer = mq.producer(compression=None)
        for number in range(40):
            await producer.send_batch("orders", [b"0123456789"] * 5000, queue=number % 4)
        await eventually(lambda: index_bytes() < 1.1 * MIB)  # All entries take 4 MB.

        async def holds_what_is_kept():
            queues = (await mq.admin.describe_topic("orders")).queues
            kept = sum(each.end_offset - each.start_offset for each in queues)
            return 0 < kept * 20 <= index_bytes()

        # Retention may still be at work, and the newest entries may still be in a buffer.
        await eventually(holds_what_is_kept)
    assert broker.stop() == 0
    assert "rebuilding" not in broker.log
    processes.run("store", "verify", broker.data)


def store_with_timers(count, **options):
    lone = LoneStore(**options)
    lone.create(1)
    encoded = encode_batch([bytes(100)], bytes(14))
    batch = AddressedBatch(1, 0, b"".join(encoded.parts), encoded.crc)
    drafts = [batch.pending_draft([("delay", (1 << 50) + n, 0)]) for n in range(count)]
    lone.replica.writer().append_batches(drafts)
    return lone


def send_if_admitted(lone, size):
    try:
        lone.replica.leader.admit_messages(size)
    except Busy:
        return False
    return lone.send(1, 0, [bytes(size)])


@pytest.mark.slow
@pytest.mark.parametrize("turn_ms", [0.1, 20])
def test_waiting_timers_do_not_hold_retention_up(monkeypatch, turn_ms):
    """With long turns the relocator cannot keep up, and the sender is slowed instead."""
    monkeypatch.setattr(relocator, "_TICK_RECORDS", 30)
    monkeypatch.setattr(relocator, "_SLICE_RECORDS", 30)
    monkeypatch.setattr(relocator, "_MAX_OWED_BYTES", 256 * KIB)
    lone = store_with_timers(4000, retention_bytes=2 * MIB)
    lone.scheduler.soon = lambda callback: lone.scheduler.after(turn_ms, callback)
    pending = lone.store.state.pending
    limit = 2 * MIB + 3 * pending.record_bytes
    peak = refused = 0
    for _ in itertools.takewhile(lambda _: lone.store.log.start < 3 * limit, range(2000)):
        refused += not send_if_admitted(lone, 80 * KIB)
        assert send_if_admitted(lone, 100)
        lone.clock.run(50)
        peak = max(peak, lone.store.log.end - lone.store.log.start)
    assert lone.store.log.start >= 3 * limit
    assert peak < 1.5 * limit
    assert bool(refused) == (turn_ms > 1)
    lone.start()
    assert lone.store.state.pending.timers.count == 4000
    timers = itertools.chain.from_iterable(lone.store.state.pending.runs())
    assert min(timer.position for timer in timers) >= lone.store.log.start


def test_a_burst_does_not_outrun_retention():
    lone = LoneStore(retention_bytes=256 * KIB)
    lone.create(1)
    peak = 0
    for _ in range(30):
        lone.send(1, 0, [bytes(64 * KIB)])
        lone.clock.run(50)
        peak = max(peak, lone.store.log.end - lone.store.state.log_start)
    assert 256 * KIB / 2 < peak < 2 * 256 * KIB


@pytest.mark.slow
def test_relocation_rests_when_nothing_is_sent():
    lone = store_with_timers(1000, retention_bytes=256 * KIB)
    for _ in range(20):
        send_if_admitted(lone, 60 * KIB)
        lone.clock.run(50)
    lone.clock.run(5000)
    end = lone.store.log.end
    lone.clock.run(5000)
    assert lone.store.log.start > 0
    assert lone.store.log.end == end
