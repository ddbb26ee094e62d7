"""The procedures of docs/operations.md, run from the page itself."""

import asyncio
import os
import shutil

import pytest
import trustme

from keelmq.client import DiskFull, Reject, Retry, connect
from support import eventually
from support.groups import Load, free_address
from support.runbook import block, shell

pytestmark = pytest.mark.slow

RESTORE = "# the log alone"


def run(processes, containing, replacements=None, env=None):
    return asyncio.to_thread(shell, processes, block(containing, replacements or {}), env)


async def until_whole(mq):
    async def is_whole():
        brokers = (await mq.admin.cluster_status()).brokers
        assert sorted(it.role for it in brokers) == ["follower", "follower", "leader"]
        return all(it.in_sync for it in brokers) and brokers

    return await eventually(is_whole, 40)


async def deploy(processes, folder):
    """With one NameServer. Returns the brokers, their folders, and the arguments of `connect`."""
    await run(processes, "token create brokers")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    namesrv = free_address()
    peers = {f"mq{number}:10911": free_address() for number in range(3)}
    hosts = {address.partition(":")[0] for address in (namesrv, *peers.values())}
    authority.issue_cert(*hosts).private_key_and_cert_chain_pem.write_to_path(folder / "host.pem")
    ours = {', "mq1:9876", "mq2:9876"': "", ",mq1:9876,mq2:9876": "", "mq0:9876": namesrv}
    ours |= peers | {"/etc/keelmq": folder}

    def start(command, own):
        config = folder / f"{command}-{own.get('id = 0', '')}.toml"
        config.write_text(block(f"# /etc/keelmq/{command}.toml", own | ours))
        return processes.daemon(command, config=config, wait=False, env={"KEELMQ_NAMESRV": None})

    processes.nameservers.append(start("namesrv", {}))
    folders = [folder / f"data-{number}" for number in range(3)]
    brokers = [
        start(
            "broker",
            {"id = 0": f"id = {at}", 'listen = "mq0': f'listen = "mq{at}', "/var/lib/keelmq": data},
        )
        for at, data in enumerate(folders)
    ]
    for daemon in processes.nameservers + brokers:
        daemon.wait_ready()
    assert "replication raft" in await run(processes, "export KEELMQ_NAMESRV", ours)
    token = (folder / "ops.token").read_text().strip()
    return brokers, folders, {"namesrv": namesrv, "token": token, "tls": folder / "ca.pem"}


async def test_a_raft_group_is_deployed_backed_up_given_a_new_node_and_restored(
    processes, tmp_path, take
):
    brokers, folders, access = await deploy(processes, tmp_path)
    backup = {"/backup/today": tmp_path / "backup"}
    async with connect(**access) as mq:
        await until_whole(mq)
        async with Load(mq, queues=1) as load:
            await mq.admin.reset_group("billing", 5, topic="load")
            dead = next(it.id for it in await until_whole(mq) if it.leader)
            backed_up = load.acknowledged[0]
            await run(processes, "mkdir /backup", backup | {"/var/lib/keelmq": folders[dead]})
            brokers[dead].kill()
            shutil.rmtree(folders[dead])
            await load.progress()
            brokers[dead].start()
            await until_whole(mq)

    for broker, folder in zip(brokers, folders, strict=True):
        broker.kill()
        shutil.rmtree(folder)
        folder.mkdir()
    await run(processes, RESTORE, backup | {"/var/lib/keelmq": folders[0]})
    for broker in brokers:
        broker.start(wait=False)
    async with connect(**access) as mq:
        await until_whole(mq)
        await mq.admin.transfer_leader("broker-a", 2)
        end = (await mq.producer().send("load", b"new")).offset
        assert backed_up <= end < load.acknowledged[0]
        async with mq.consumer("load", group="billing") as consumer:
            bodies = [it.body for it in await take(consumer, end - 4)]
        assert bodies == [b"%d" % it for it in range(5, end)] + [b"new"]


async def test_a_backup_that_ends_in_half_a_record_restores_a_lone_broker(
    cluster, processes, tmp_path, take
):
    data, backup = cluster.broker.settings.data, tmp_path / "backup"
    async with connect(cluster.address) as mq:
        await mq.producer().send("t", b"kept", queue=0)
        await mq.producer().send("t", b"timer", delay=3600, id="timer")
        await mq.producer().send("t", bytes(1000), queue=0)
    shutil.copytree(data / "commitlog", backup / "commitlog")
    (segment,) = (backup / "commitlog").iterdir()
    os.truncate(segment, segment.stat().st_size - 500)  # as when `cp` overtakes a write
    assert b"torn" in processes.run("store", "verify", backup).stdout

    await cluster.stop(cluster.broker)
    shutil.rmtree(data)
    data.mkdir()
    await run(processes, RESTORE, {"/backup/today": backup, "/var/lib/keelmq": data})
    await cluster.restart(cluster.broker)
    async with connect(cluster.address) as mq, mq.consumer("t") as consumer:
        await mq.producer().send("t", b"new", queue=0)
        assert [it.body for it in await take(consumer, 2)] == [b"kept", b"new"]
        assert [it.state for it in await mq.admin.find_messages(id="timer")] == ["delayed"]


async def test_trimming_frees_a_disk_with_no_byte_left(small_disk, processes):
    processes.broker(data=small_disk / "data", min_free_disk="2MiB")
    async with connect(processes.address) as mq:
        producer = mq.producer()
        await producer.send("orders", b"timer", delay=3600, id="timer")
        for _ in range(12):
            await producer.send("orders", bytes(1 << 20), queue=0)
        await mq.admin.reset_group("billing", "earliest", topic="orders")
        with pytest.raises(OSError, match="No space"):
            (small_disk / "hog").write_bytes(bytes(32 << 20))
        with pytest.raises(DiskFull):
            await producer.send("orders", bytes(1 << 20), timeout=0.5)

        assert "kept for" in await run(processes, "--consumed")
        report = " ".join((await run(processes, "--to-size", {"50GiB": "1MiB"})).split())
        assert "Would be lost unread: GROUP TOPIC UNREAD billing orders 12 Deleted 12 " in report
        assert (await producer.send("orders", bytes(1 << 20), queue=0)).offset == 12
        assert [it.state for it in await mq.admin.find_messages(id="timer")] == ["delayed"]


async def test_a_poison_message_is_skipped_a_dead_letter_resent_and_a_backlog_given_up(
    cluster, mq, processes, tmp_path
):
    env, seen = {"KEELMQ_NAMESRV": cluster.address}, []

    async def reject_once(message):
        seen.append(message.body)
        if len(seen) == 1:
            raise Reject("not yet")

    async def is_dead():
        return (await mq.admin.list_dead_letters("billing")).letters

    await mq.producer().send_batch("orders", [b"\xffpoison", b"next"], queue=3)
    await mq.admin.reset_group("billing", "earliest", topic="orders")
    await run(processes, "group skip", {"1500": 0}, env)
    assert (tmp_path / "poison.bin").read_bytes() == b"\xffpoison"
    async with mq.consumer("orders", group="billing") as consumer:
        running = asyncio.create_task(consumer.run(reject_once))
        await eventually(is_dead)
        assert "not yet" in await run(processes, "dlq resend", env=env)
        await eventually(lambda: seen == [b"next", b"next"])
        consumer.stop()
        await running

    await mq.producer().send("orders", b"backlog")
    await run(processes, "--to latest", env=env)
    assert (await mq.admin.describe_group("billing")).lag == 0


async def test_describe_tells_the_causes_of_growing_lag_apart(cluster, mq, processes):
    env, released = {"KEELMQ_NAMESRV": cluster.address}, asyncio.Event()

    async def keelmq(command):
        return await asyncio.to_thread(shell, processes, f"keelmq {command}", env)

    async def until_described(*wanted):
        async def is_so():
            lines = (await keelmq("group describe billing")).splitlines()
            headings = next(line.split() for line in lines if line.startswith("TOPIC"))
            rows = [line.split() for line in lines if line.startswith("orders")]
            named = [dict(zip(headings, row, strict=True)) for row in rows]
            seen = [(it["COMMITTED"], it["LAG"], it["PARKED"], it["OWNER"] != "-") for it in named]
            assert seen == list(wanted)
            return True

        await eventually(is_so, 30)

    async def handle(message):
        if message.body == b"stuck":
            await released.wait()
        elif message.body == b"failing":
            raise RuntimeError("on purpose")

    await mq.admin.create_topic("orders", queues=2)
    await mq.admin.reset_group("billing", "earliest", topic="orders")
    await mq.producer().send_batch("orders", [b"stuck", b"behind"], queue=0)
    await mq.producer().send_batch("orders", [b"fine", b"failing"], queue=1)
    await until_described(("0", "2", "0", False), ("0", "2", "0", False))
    async with mq.consumer("orders", group="billing") as consumer:
        running = asyncio.create_task(
            consumer.run(handle, concurrency=2, retry=Retry(delays=[3600]))
        )
        await until_described(("0", "2", "0", True), ("2", "0", "1", True))
        released.set()
        await keelmq("topic update orders --queues 16")
        await until_described(
            ("2", "0", "0", True), ("2", "0", "1", True), *[("0", "0", "0", True)] * 14
        )
        consumer.stop()
        await running
