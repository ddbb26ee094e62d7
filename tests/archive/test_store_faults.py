"""A lone broker whose archive fails, and what its collector may and may not delete."""

import asyncio
from unittest.mock import patch

import pytest

from keelmq.broker.archiving import collector, gate, term
from keelmq.broker.store.archive.names import topic_folder
from keelmq.client import connect
from support import eventually
from support.archives import SMALL_LOG, read_numbers, send_numbered, until_log_is_small
from support.object_store import ObjectStore

pytestmark = [pytest.mark.usefixtures("no_unexpected_failures"), pytest.mark.slow]


@pytest.fixture
async def broker(empty_cluster, monkeypatch):
    monkeypatch.setattr(collector, "_ROUND_GAP_MS", 0)
    monkeypatch.setattr(collector, "ORPHAN_AFTER_MS", 1000)
    monkeypatch.setattr(collector, "SWEEP_EVERY_MS", 500)
    monkeypatch.setattr(term, "_RETRY_MS", 0)
    await empty_cluster.add_namesrv()
    return await empty_cluster.add_broker(**SMALL_LOG)


@pytest.fixture
def store(broker):
    broker.core.store.archive.backend = ObjectStore()
    return broker.core.store.archive.backend


@pytest.fixture
async def mq(empty_cluster, store):
    async with connect(empty_cluster.address) as client:
        yield client


async def archive_some(mq, broker):
    await mq.admin.create_topic("t", queues=1, retention="forever")
    await send_numbered(mq, "t", range(100))
    await until_log_is_small(broker)
    return broker.core.store.state.topics.named("t").layout.topic_id


async def test_a_full_archive_gets_room_from_a_deleted_topic(mq, broker, store):
    await archive_some(mq, broker)
    store.faults["full"] = 1
    await mq.admin.delete_topic("t")
    await eventually(lambda: not store.objects())


async def test_a_leader_writes_no_new_file_while_it_cannot_delete_its_last(mq, broker, store):
    await archive_some(mq, broker)
    await eventually(lambda: any(name.startswith("users/") for name in store.files))
    store.faults["keeps"] = 1
    await mq.admin.delete_topic("t")
    deletes = store.calls["delete"]
    await eventually(lambda: store.calls["delete"] >= deletes + 4)
    assert sum(name.startswith("users/") for name in store.files) <= 2


async def test_a_sweep_spares_a_topic_whose_deletion_was_lost(mq, broker, store):
    """The orphan is from a clock that was a lifetime ahead."""
    topic_id = await archive_some(mq, broker)
    state = broker.core.store.state
    state.deletions.add(topic_id, 1)
    orphan = f"{topic_folder(state, topic_id)}/0/{0:020}-f000000000000001"
    store.files[orphan] = b"left over"
    await eventually(lambda: orphan not in store.files)
    assert await read_numbers(mq, "t", 100) == list(range(100))


async def test_retention_goes_on_if_writes_are_refused_in_the_middle_of_its_tick(mq, broker):
    topic_id = await archive_some(mq, broker)
    leader = broker.core.replica.leader
    leader.pause_writes()
    assert broker.core.archive.give_up({topic_id: [100]})
    leader.resume_writes()
    assert (await mq.admin.describe_topic("t")).queues[0].start_offset == 100


async def test_what_a_trim_wanted_is_dropped_once_the_topic_follows_the_log(mq, broker, store):
    store.faults["down"] = 1
    await mq.admin.create_topic("t", queues=1, retention="forever")
    await send_numbered(mq, "t", range(3))
    service = broker.core.archive
    topic_id = broker.core.store.state.topics.named("t").layout.topic_id
    service.leadership.uploader.want({(topic_id, 0): 3})
    await eventually(lambda: service.problem)
    await mq.admin.update_topic("t", retention="default")
    await eventually(lambda: service.problem is None)


@pytest.mark.parametrize("fault", ["down", "full", "drops", "garbles", "late"])
async def test_the_log_waits_for_a_store_that_fails(mq, broker, store, fault):
    await archive_some(mq, broker)
    store.faults[fault] = 1
    await send_numbered(mq, "t", range(100, 200))
    await eventually(lambda: broker.core.archive.problem)
    store.faults[fault] = 0
    await until_log_is_small(broker)
    await eventually(lambda: len(store.objects()) == 1)  # The small ones have been merged.
    assert await read_numbers(mq, "t", 200) == list(range(200))


async def test_with_many_topics_a_look_reads_one_snapshot(mq, broker, store, monkeypatch):
    monkeypatch.setattr(gate, "_FEW_TOPICS", 0)
    store.faults["down"] = 1
    await mq.admin.create_topic("t", queues=1, retention="forever")
    await send_numbered(mq, "t", range(100))
    cuts = broker.core.store.log.starts[1:]
    assert len(cuts) > 4
    leadership = broker.core.archive.leadership
    retention = leadership.term.leader.retention
    fresh = gate.Gate(leadership.term, leadership.uploader, None)
    with patch.object(retention, "ends_at", wraps=retention.ends_at) as ends_at:
        assert fresh.passable(cuts) == []
    assert ends_at.call_count == 1

    store.faults["down"] = 0
    await until_log_is_small(broker)
    assert await read_numbers(mq, "t", 100) == list(range(100))


async def test_a_broker_that_needs_no_archive_never_calls_it(mq, broker, store):
    await mq.admin.create_topic("t", queues=1)
    await mq.admin.create_topic("brief", queues=1, retention="1h")
    await send_numbered(mq, "t", range(100))
    await until_log_is_small(broker)
    await asyncio.sleep(1.6)  # A sweep would be due by now.
    assert not store.calls
