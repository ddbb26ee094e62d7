import asyncio

import pytest

from keelmq.broker.archiving.service import ArchiveService
from keelmq.broker.store.retention import Retention
from keelmq.client import CorruptData, InvalidArgument, TopicExists, connect
from support import eventually
from support.archives import (
    SMALL_LOG,
    objects_in,
    read_numbers,
    send_numbered,
    start_of,
    until_log_is_small,
)
from support.groups import LocalGroup

pytestmark = pytest.mark.usefixtures("no_unexpected_failures")


async def test_a_long_lived_topic_outlasts_the_log_and_a_restart(empty_cluster):
    await empty_cluster.add_namesrv()
    broker = await empty_cluster.add_broker(**SMALL_LOG)
    archive = broker.settings.data / "archive"
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("audit", queues=1, retention="forever")
        await mq.admin.create_topic("clicks", queues=1)
        for first in range(0, 200, 20):
            await send_numbered(mq, "audit", range(first, first + 20))
            await send_numbered(mq, "clicks", range(first, first + 20))
        await until_log_is_small(broker)
        assert await start_of(mq, "clicks") > 100
        assert await read_numbers(mq, "audit", 200) == list(range(200))

        await empty_cluster.restart(broker)
        assert await read_numbers(mq, "audit", 200, group="g") == list(range(200))

        assert objects_in(archive)
        await mq.admin.delete_topic("audit")
        await eventually(lambda: not objects_in(archive))


@pytest.mark.slow
async def test_a_topic_deleted_before_a_new_leaders_first_tick_loses_its_objects(
    empty_cluster, monkeypatch
):
    await empty_cluster.add_namesrv()
    broker = await empty_cluster.add_broker(**SMALL_LOG)
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=1, retention="forever")
        await send_numbered(mq, "t", range(100))
        await until_log_is_small(broker)
        with monkeypatch.context() as patch:
            patch.setattr(ArchiveService, "tick", lambda service: None)
            patch.setattr(ArchiveService, "problem", None)
            patch.setattr(Retention, "enforce", lambda retention: None)
            await empty_cluster.restart(broker)
            await mq.admin.delete_topic("t")
            assert objects_in(broker.settings.data / "archive")
        await eventually(lambda: not objects_in(broker.settings.data / "archive"))


async def test_a_short_retention_moves_the_start_and_spares_later_messages(cluster, mq):
    await mq.admin.create_topic("t", queues=1, retention="1h")
    await send_numbered(mq, "t", range(3))
    await mq.admin.update_topic("t", retention=0.2)

    async def has_expired():
        return await start_of(mq, "t") == 3

    await eventually(has_expired)
    await mq.admin.update_topic("t", retention="default")
    await send_numbered(mq, "t", range(3, 5))
    await cluster.restart(cluster.broker)
    assert await read_numbers(mq, "t", 2) == [3, 4]


async def test_creating_a_topic_again_with_another_retention_is_refused(mq):
    await mq.admin.create_topic("t", retention="30d")
    await mq.admin.create_topic("t", retention=30 * 86_400)
    await mq.admin.create_topic("t")
    with pytest.raises(TopicExists, match="retention 30d"):
        await mq.admin.create_topic("t", retention="1d")


async def test_a_missing_object_is_reported_and_is_read_once_it_is_back(empty_cluster):
    await empty_cluster.add_namesrv()
    broker = await empty_cluster.add_broker(**SMALL_LOG)
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=1, retention="forever")
        await send_numbered(mq, "t", range(100))
        await until_log_is_small(broker)
        await empty_cluster.stop(broker)
        saved = {path: path.read_bytes() for path in objects_in(broker.settings.data / "archive")}
        for path in saved:
            path.unlink()
        await empty_cluster.restart(broker)
        with pytest.raises(CorruptData, match="is missing"):
            await read_numbers(mq, "t", 100)
        for path, data in saved.items():
            path.write_bytes(data)
        await asyncio.sleep(1.1)  # The broker remembers a failure for a second.
        assert await read_numbers(mq, "t", 100) == list(range(100))


@pytest.mark.slow
async def test_a_group_without_an_archive_refuses_to_outlive_its_log(empty_cluster):
    await LocalGroup.start(empty_cluster, 3, "raft")
    async with connect(empty_cluster.address) as mq:
        with pytest.raises(InvalidArgument, match="has no archive"):
            await mq.admin.create_topic("t", retention="8d")
        await mq.admin.create_topic("t", retention="7d")


@pytest.mark.slow
async def test_each_replica_serves_what_another_has_archived(empty_cluster, tmp_path):
    group = await LocalGroup.start(
        empty_cluster, 3, "raft", archive=str(tmp_path / "archive"), **SMALL_LOG
    )
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=1, retention="365d")
        for turn in range(3):
            await send_numbered(mq, "t", range(100 * turn, 100 * turn + 100))
            leader = await group.settled()
            await until_log_is_small(leader)
            await group.transfer(group[(group.brokers.index(leader) + 1) % 3])
            count = 100 * turn + 100
            assert await read_numbers(mq, "t", count) == list(range(count))


@pytest.mark.slow
async def test_replicas_with_folders_of_their_own_delete_nothing(empty_cluster, tmp_path):
    group = await LocalGroup.start(empty_cluster, 3, "raft", **SMALL_LOG)
    for number in range(3):
        await group.restart(number, archive=str(tmp_path / f"own-{number}"))
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=1, retention="forever")
        await send_numbered(mq, "t", range(100))

        async def problem():
            return (await group.status(await group.leader())).problem

        assert "same --archive" in await eventually(problem)
        assert (await group.status(await group.leader())).log_start == 0
        assert await read_numbers(mq, "t", 100) == list(range(100))
