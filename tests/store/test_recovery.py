"""The store on a disk that loses and tears whatever was not synced."""

import contextlib

import pytest

from keelmq.broker.store.checkpoint import PATH as CHECKPOINT
from keelmq.protocol.errors import CorruptData, StorageError
from support.fake_disk import PowerCut
from support.lone_store import LoneStore

SMALL = {"segment_bytes": 8192, "snapshot_every_records": 15}


def work_at_random(lone, steps):
    random = lone.random
    for _ in range(steps):
        topics = lone.store.state.topics.by_id
        if not topics or random.random() < 0.03:
            topic_id = random.getrandbits(32) + 1
            name = random.choice("abc")
            if old := lone.store.state.topics.named(name):
                lone.deleted.add(old.layout.topic_id)
                lone.create(old.layout.topic_id, queues=0)
            lone.create(topic_id, random.randint(1, 3), name)
        else:
            topic_id = random.choice(list(topics))
            bodies = [random.randbytes(random.randint(0, 300)) for _ in range(random.randint(1, 5))]
            lone.send(topic_id, random.randrange(len(topics[topic_id].ends)), bodies)
        lone.clock.run(random.choice([0, 0, 1, 5, 120]))


def assert_all_acknowledged_are_there(lone):
    stored = {
        (topic_id, queue): lone.read(topic_id, queue)
        for topic_id, topic in lone.store.state.topics.by_id.items()
        for queue in range(len(topic.ends))
    }
    checked = 0
    for (topic_id, queue, offset), body in lone.acknowledged.items():
        if topic_id not in lone.deleted:
            start = lone.store.state.topics.by_id[topic_id].starts[queue]
            assert start == 0 or lone.options.retention_bytes
            assert offset < start or stored[topic_id, queue][offset] == body
            checked += offset >= start
    return checked


@pytest.mark.parametrize("retention_bytes", [None, 32_768])
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_acknowledged_messages_survive_power_cuts_at_any_step(seed, retention_bytes):
    lone = LoneStore(seed, retention_bytes=retention_bytes, **SMALL)
    lone.deleted = set()
    checked = 0
    for _ in range(6):
        lone.disk.cut_power_after = lone.random.randint(0, 300)
        with contextlib.suppress(PowerCut):
            work_at_random(lone, 120)
        while True:  # recovery may be cut short too
            lone.scheduler.alive = False
            if lone.random.random() < 0.8:
                lone.disk.lose_power(lone.random)
            lone.disk.cut_power_after = lone.random.choice([None, lone.random.randint(0, 15)])
            with contextlib.suppress(PowerCut):
                lone.start()
                break
        lone.disk.cut_power_after = None
        checked += assert_all_acknowledged_are_there(lone)
    assert checked > 0


@pytest.mark.parametrize("seed", range(20))
def test_async_flush_loses_only_a_tail(seed):
    lone = LoneStore(seed, sync_flush=False, **SMALL)
    lone.create(1)
    lone.clock.run(600)
    for number in range(200):
        lone.send(1, 0, [b"%d" % number * 20])
        lone.clock.run(10)
    lone.disk.lose_power(lone.random)
    lone.start()
    stored = lone.read(1)
    assert len(stored) >= 200 - 60  # what the flush interval allows
    assert stored == {number: b"%d" % number * 20 for number in range(len(stored))}


@pytest.mark.parametrize("seed", range(30))
def test_anything_but_the_log_can_be_deleted_or_scribbled_on(seed):
    lone = LoneStore(seed, **SMALL)
    lone.deleted = set()
    work_at_random(lone, 150)
    lone.clock.run(2000)
    for path, file in list(lone.disk.files.items()):
        if path.startswith(("consumequeue/", CHECKPOINT)) and file.data:
            at = lone.random.randrange(len(file.data))
            match lone.random.choice(["delete", "cut", "flip", "zero"]):
                case "delete":
                    lone.disk.remove(path)
                case "cut":
                    file.truncate(at)
                case "flip":
                    file.data[at] ^= 1 << lone.random.randrange(8)
                case "zero":
                    file.data[at:] = bytes(len(file.data) - at)
    lone.start()
    assert assert_all_acknowledged_are_there(lone)


@pytest.mark.parametrize("with_checkpoint", [True, False])
@pytest.mark.parametrize("seed", range(30))
def test_a_flipped_bit_is_never_served_and_never_cut_away(seed, with_checkpoint):
    lone = LoneStore(seed, **SMALL)
    lone.create(1)
    for number in range(100):
        lone.send(1, 0, [b"%d" % number * 30])
        lone.clock.run(20)
    if not with_checkpoint:
        lone.disk.remove(CHECKPOINT)
    files = lone.segment_files()
    victim = lone.random.choice(files)
    victim.data[lone.random.randrange(len(victim.data) - 250)] ^= 1 << lone.random.randrange(8)
    before = [bytes(file.data) for file in files]
    try:
        lone.start()
        stored = lone.read(1)
    except CorruptData as error:
        assert "commitlog/0" in str(error)
        assert "position" in error.details
    else:  # the bit was in a record that nothing needs any more
        assert stored == {number: b"%d" % number * 30 for number in range(100)}
    assert all(file.data.startswith(old) for file, old in zip(files, before, strict=True))


def test_a_torn_tail_is_set_aside():
    lone = LoneStore()
    lone.create(1)
    lone.send(1, 0, [b"whole"])
    lone.clock.run(50)
    lone.send(1, 0, [b"half written" * 10])
    del lone.segment_files()[-1].data[-20:]
    lone.start()
    assert lone.read(1) == {0: b"whole"}
    (name,) = lone.disk.names_in("set-aside")
    assert b"half written" in lone.disk.files[f"set-aside/{name}"].data


def test_a_log_shorter_than_was_flushed_is_refused():
    lone = LoneStore()
    lone.create(1)
    lone.clock.run(50)
    size = len(lone.segment_files()[-1].data)
    lone.send(1, 0, [b"acknowledged"])
    lone.clock.run(50)
    del lone.segment_files()[-1].data[size:]
    with pytest.raises(CorruptData, match="was flushed up to"):
        lone.start()


def test_a_restart_replays_only_from_the_last_snapshot(monkeypatch):
    lone = LoneStore(snapshot_every_records=50)
    lone.create(1)
    for _ in range(1000):
        lone.send(1, 0, [b"x"])
        lone.clock.run(5)
    lone.clock.run(500)
    replayed = []
    apply = type(lone.store).apply
    monkeypatch.setattr(
        type(lone.store), "apply", lambda *args: replayed.append(args) or apply(*args)
    )
    lone.start()
    assert 0 < len(replayed) < 60
    assert len(lone.read(1)) == 1000


def test_a_snapshot_taken_in_slices_amid_writes_restores_every_producer():
    lone = LoneStore()
    lone.create(1)
    for producer in range(1, 5001):
        lone.send(1, 0, [b""], producer)
    lone.replica.writer().snapshot()
    for producer in range(1, 5001, 7):
        lone.send(1, 0, [b""], producer)
        lone.clock.run(0.001)
    lone.clock.run(1000)
    began_at, end = lone.store.state.last_snapshot
    assert lone.store.checkpoint.snapshot == began_at > 0
    assert lone.store.log.read(began_at, end - began_at).count(b"KEEL") > 50  # sends came between
    before = dict(lone.store.state.producers._streams)
    lone.start()
    assert dict(lone.store.state.producers._streams) == before


def test_what_a_failed_fsync_left_in_the_cache_is_written_again():
    lone = LoneStore()
    lone.create(1)
    lone.clock.run(100)
    lone.segment_files()[-1].fail_next_sync()
    lone.send(1, 0, [b"order" * 1000])
    with pytest.raises(StorageError, match="fsync failed"):
        lone.clock.run(100)
    lone.start()
    assert lone.read(1) == {0: b"order" * 1000}  # so a retry would be told that it is stored
    file = lone.segment_files()[-1]
    assert file.durable == file.data
