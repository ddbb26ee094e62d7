"""What docs/operations.md says of an archive, run from the page itself."""

import asyncio
import json
import shutil

import pytest

from keelmq.client import CorruptData, connect
from support import Cluster, eventually
from support.archives import SMALL_LOG, objects_in, read_numbers, send_numbered
from support.groups import LocalGroup
from support.runbook import block, shell

pytestmark = pytest.mark.slow

BACKUP, RESTORE, RESUME = "users/backup", "users/restore", "Each leader writes"


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "outside"


@pytest.fixture
def steps(processes, tmp_path):
    """Returns the lines of a block, and a function that runs any of them."""

    def steps(containing, data, archive):
        places = {"/var/lib/keelmq/archive": archive, "/var/lib/keelmq": data}
        lines = block(containing, places | {"/backup/today": tmp_path / "backup"}).splitlines()

        def run(some):
            return asyncio.to_thread(shell, processes, "\n".join(some), {"ARCHIVE": str(archive)})

        return lines, run

    return steps


@pytest.fixture
def follow(steps):
    def follow(*arguments):
        lines, run = steps(*arguments)
        return run(lines)

    return follow


@pytest.fixture
async def other_cluster(tmp_path):
    cluster = Cluster(tmp_path / "other")
    await cluster.add_namesrv()
    yield cluster
    await cluster.close()


async def archive_numbers(mq, topic, numbers):
    await mq.admin.create_topic(topic, queues=1, retention="forever")
    await send_numbered(mq, topic, numbers)
    await mq.admin.trim("broker-a", to_size=1)


def is_paused(broker):
    return bool(broker.core.archive.leadership.collector.presence.others)


async def test_a_lone_brokers_backup_is_whole_though_objects_are_dropped_meanwhile(
    cluster, mq, steps, follow
):
    data = cluster.broker.settings.data
    archive = data / "archive"
    await archive_numbers(mq, "audit", range(10))
    await archive_numbers(mq, "deleted", range(10))
    before = objects_in(archive)
    lines, run = steps(BACKUP, data, archive)
    log_copied = next(at for at, line in enumerate(lines) if "commitlog" in line) + 1
    await run(lines[:log_copied])
    await archive_numbers(mq, "audit", range(10, 20))  # This replaces its small object.
    await mq.admin.delete_topic("deleted")
    await eventually(lambda: is_paused(cluster.broker))
    assert "2 objects of the archive: ok" in await run(lines[log_copied:])
    await eventually(lambda: not any(path.exists() for path in before), 40)

    await cluster.stop(cluster.broker)
    shutil.rmtree(data)
    await follow(RESTORE, data, archive)
    await follow(RESUME, data, archive)
    await cluster.restart(cluster.broker)
    await send_numbered(mq, "audit", [99])
    assert await read_numbers(mq, "audit", 11) == [*range(10), 99]
    assert await read_numbers(mq, "deleted", 10) == list(range(10))
    await mq.admin.delete_topic("deleted")
    await eventually(lambda: sum(path.exists() for path in before) == 1)


async def test_a_group_gets_a_new_replica_and_is_restored_with_its_archive(
    empty_cluster, archive, follow
):
    group = await LocalGroup.start(empty_cluster, 3, "raft", archive=str(archive), **SMALL_LOG)
    folders = [broker.settings.data for broker in group.brokers]
    async with connect(empty_cluster.address) as mq:
        await archive_numbers(mq, "audit", range(300))
        leader = await group.settled()
        await follow(BACKUP, leader.settings.data, archive)

        new = (group.brokers.index(leader) + 1) % 3
        await empty_cluster.stop(group[new])
        shutil.rmtree(folders[new])
        await group.restart(new)
        await group.settled()
        await group.transfer(group[new])
        assert await read_numbers(mq, "audit", 300) == list(range(300))
        segments = list((folders[new] / "commitlog").iterdir())
        assert segments and not any(bytes(1000) in path.read_bytes() for path in segments)
        assert not (folders[new] / "archive").exists()

    for broker in group.brokers:
        await empty_cluster.stop(broker)
    for folder in *folders, archive:
        shutil.rmtree(folder)
        folder.mkdir()
    await follow(RESTORE, folders[0], archive)
    for number in range(3):
        await group.restart(number)
    await group.settled()
    await follow(RESUME, folders[0], archive)
    await group.transfer(group[2])
    async with connect(empty_cluster.address) as mq:
        await archive_numbers(mq, "audit", range(300, 310))
        assert await read_numbers(mq, "audit", 310) == list(range(310))


async def test_a_drill_on_the_live_archive_is_told_what_is_missing_and_neither_copy_deletes(
    empty_cluster, other_cluster, archive, steps, follow, processes, tmp_path
):
    await empty_cluster.add_namesrv()
    live = await empty_cluster.add_broker(archive=str(archive))
    async with connect(empty_cluster.address) as mq, connect(other_cluster.address) as drill_mq:
        await archive_numbers(mq, "gone", range(5))
        (gone,) = objects_in(archive)
        for topic in "a", "b":
            await archive_numbers(mq, topic, range(5))
        await follow(BACKUP, live.settings.data, archive)
        await mq.admin.delete_topic("gone")
        await eventually(lambda: not gone.exists(), 40)

        data = tmp_path / "drill"
        data.mkdir()
        lines, run = steps(RESTORE, data, archive)
        await run([line for line in lines if "backup/archive" not in line and "verify" not in line])
        arguments = "store", "verify", data, "--archive", archive, "--json"
        done = await asyncio.to_thread(processes.run, *arguments, check=False)
        (problem,) = json.loads(done.stdout)["problems"]
        assert "offsets 0 to 4 of gone/0" in problem and "is missing" in problem
        drill = await other_cluster.add_broker(data=data, archive=str(archive))
        with pytest.raises(CorruptData, match="is missing"):
            await read_numbers(drill_mq, "gone", 5)

        await mq.admin.delete_topic("a")
        await drill_mq.admin.delete_topic("b")
        await eventually(lambda: is_paused(live) and is_paused(drill))
        assert await read_numbers(drill_mq, "a", 5) == list(range(5))
        assert await read_numbers(mq, "b", 5) == list(range(5))


async def test_an_archive_is_moved_and_an_empty_place_is_refused(cluster, mq, processes, tmp_path):
    async def status():
        env = {"KEELMQ_NAMESRV": cluster.address}
        return await asyncio.to_thread(shell, processes, "keelmq cluster status", env)

    async def shows_the_problem():
        return f"Broker 0: {new} lacks broker-a-" in await status()

    data, new = cluster.broker.settings.data, tmp_path / "new"
    await archive_numbers(mq, "audit", range(10))
    await cluster.restart(cluster.broker, archive=str(new))
    await eventually(shows_the_problem)
    await cluster.stop(cluster.broker)
    assert not new.exists()

    places = {"/mnt/old": data / "archive", "/mnt/new": new, "/var/lib/keelmq": data}
    await asyncio.to_thread(shell, processes, block("/mnt/old", places))
    shutil.rmtree(data / "archive")
    await cluster.restart(cluster.broker)
    await archive_numbers(mq, "audit", range(10, 20))
    assert await read_numbers(mq, "audit", 20) == list(range(20))
    assert "Broker 0:" not in await status()


async def test_two_clusters_with_the_same_names_share_a_place(
    empty_cluster, other_cluster, archive
):
    await empty_cluster.add_namesrv()
    for cluster in empty_cluster, other_cluster:
        await cluster.add_broker(archive=str(archive))
    async with connect(empty_cluster.address) as first, connect(other_cluster.address) as second:
        await archive_numbers(first, "audit", range(5))
        (firsts,) = objects_in(archive)
        await archive_numbers(second, "audit", range(5, 10))
        await eventually(lambda: len(list((archive / "users").iterdir())) == 2)
        await first.admin.delete_topic("audit")
        await eventually(lambda: not firsts.exists())
        assert await read_numbers(second, "audit", 5) == list(range(5, 10))
