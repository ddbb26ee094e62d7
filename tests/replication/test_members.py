"""Changing a Raft group's members, on real sockets and under writes."""

import asyncio
import json

import pytest

from keelmq.client import InvalidArgument, PermissionDenied, StorageError, WouldLoseQuorum, connect
from support import eventually
from support.credentials import Credentials
from support.groups import Group, Load, LocalGroup, free_address

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_unexpected_failures")]

JOINING = {"name": "broker-a", "replication": "raft", "join": True}


async def voters(mq):
    brokers = (await mq.admin.cluster_status()).brokers
    return {broker.id: broker.address for broker in brokers if broker.membership == "voter"}


async def test_every_broker_is_replaced_under_writes_with_no_failed_send(processes):
    processes.namesrv()
    group = Group(processes, segment_size="64KiB")
    async with connect(processes.address) as mq, Load(mq) as load:
        for old_id, old in enumerate(group.brokers):
            new = await asyncio.to_thread(
                processes.broker, id=old_id + 3, listen=free_address(), **JOINING
            )
            await mq.admin.add_replica("broker-a", old_id + 3, new.address)
            await load.progress()
            await mq.admin.transfer_leader("broker-a", old_id)
            assert await mq.admin.remove_replica("broker-a", old_id)
            await load.progress()
            old.kill()
        assert list(await voters(mq)) == [3, 4, 5]

        # Neither a restart nor the loss of one of the three brings a founder back.
        await asyncio.to_thread(new.restart)
        await mq.admin.transfer_leader("broker-a", 5)
        new.kill()
        await load.progress()


async def test_a_broker_moves_to_another_address_with_its_data(empty_cluster):
    group = await LocalGroup.start(empty_cluster, 3, "raft")
    async with connect(empty_cluster.address) as mq, Load(mq) as load:
        for broker_id in range(3):
            address = free_address()
            await group.restart(broker_id, listen=address)
            await mq.admin.add_replica("broker-a", broker_id, address)
            await load.progress()
        statuses = await group.statuses()
        assert all(
            it.addresses == [each.address for each in group.brokers] for it in statuses.values()
        )
        await group.restart(0)
        await group.stop(1)
        await load.progress()


async def test_a_change_that_would_lose_the_quorum_is_refused_with_the_reason(empty_cluster):
    group = await LocalGroup.start(empty_cluster, 3, "raft")
    async with connect(empty_cluster.address) as mq, Load(mq) as load:
        await group.stop(2)
        with pytest.raises(
            WouldLoseQuorum, match=r"voters \[0, 2\] would need 2 .* \[2\] are down"
        ):
            await mq.admin.remove_replica("broker-a", 1)
        with pytest.raises(InvalidArgument, match=r"cannot use .* --join"):
            await mq.admin.add_replica("broker-a", 2, free_address())
        with pytest.raises(InvalidArgument, match="address of broker 0"):
            await mq.admin.add_replica("broker-a", 7, group[0].address)
        assert not await mq.admin.remove_replica("broker-a", 9)
        assert await mq.admin.remove_replica("broker-a", 2)
        with pytest.raises(WouldLoseQuorum, match="fewer than 2 voters"):
            await mq.admin.remove_replica("broker-a", 1)
        await load.progress()


async def test_a_removed_broker_that_returns_disturbs_nobody_and_can_be_added_again(empty_cluster):
    group = await LocalGroup.start(empty_cluster, 3, "raft")
    async with connect(empty_cluster.address) as mq, Load(mq) as load:
        await group.stop(2)
        await mq.admin.remove_replica("broker-a", 2)
        epoch = (await group.status(await group.leader())).epoch
        await group.restart(2)

        async def is_told():
            brokers = (await mq.admin.cluster_status()).brokers
            return "If it was removed" in (brokers[2].problem or "") and brokers[2]

        assert (await eventually(is_told)).membership == "outside"
        assert (await group.status(await group.leader())).epoch == epoch
        await mq.admin.add_replica("broker-a", 2, group[2].address)
        await group.stop(0)
        await load.progress()


async def test_a_lone_broker_grows_into_a_raft_group_with_its_data(cluster):
    async with connect(cluster.address) as mq, Load(mq) as load:
        peers = [f"0={cluster.broker.address}"]
        lone = await cluster.restart(cluster.broker, replication="raft", peers=peers)
        await load.progress()
        for broker_id in 1, 2:
            new = await cluster.add_broker(id=broker_id, **JOINING)
            await mq.admin.add_replica("broker-a", broker_id, new.address)
        await cluster.stop(lone)
        await load.progress()


async def test_only_a_raft_group_changes_its_members(mq):
    with pytest.raises(InvalidArgument, match="only a Raft group"):
        await mq.admin.add_replica("broker-a", 1, free_address())


async def test_settings_that_would_found_a_second_group_are_refused(cluster, mq):
    await mq.admin.create_topic("t")
    address = free_address()
    alone = {"name": "broker-b", "replication": "raft", "listen": address}
    for _ in range(2):
        with pytest.raises(StorageError, match="never had a topic"):
            await cluster.add_broker(peers=[f"0={address}"], **alone)
    with pytest.raises(StorageError, match="--join needs an empty data folder"):
        await cluster.restart(cluster.broker, **JOINING)


def test_the_command_line_adds_and_removes(processes):
    processes.namesrv()
    Group(processes)
    new = processes.broker(id=3, listen=free_address(), **JOINING)
    assert (
        "Broker 3 votes"
        in processes.run("cluster", "add", "broker-a", "3", new.address).stdout.decode()
    )
    assert "was removed" in processes.run("cluster", "remove", "broker-a", "0").stdout.decode()
    brokers = json.loads(processes.run("cluster", "status", "--json").stdout.decode())["brokers"]
    assert [broker["membership"] for broker in brokers] == ["outside", "voter", "voter", "voter"]
    assert "3 of 3 in sync" in processes.run("cluster", "status").stdout.decode()
    assert "has no broker 9" in processes.fails("cluster", "remove", "broker-a", "9")


@pytest.mark.parametrize("old_one_runs", [False, True])
async def test_a_replica_that_missed_a_move_follows_the_broker_that_moved(
    empty_cluster, monkeypatch, old_one_runs
):
    group = await LocalGroup.start(empty_cluster, 5, "raft")
    async with connect(empty_cluster.address) as mq, Load(mq) as load:
        await mq.admin.transfer_leader("broker-a", 0)
        monkeypatch.setattr(group[4].core.replica, "_on_stream", lambda *_: None)
        if old_one_runs:
            await group[2].core.leave_cluster()
            group.brokers[2] = await empty_cluster.add_broker(id=2, **JOINING)
        else:
            await group.restart(2, listen=free_address())
        await mq.admin.add_replica("broker-a", 2, group[2].address)
        await mq.admin.transfer_leader("broker-a", 2)
        monkeypatch.undo()
        await load.progress()

        async def has_caught_up():
            return (await group.status(group[4])).addresses[2] == group[2].address

        await eventually(has_caught_up)
        assert await group.leader() is group[2]


async def test_a_client_forgets_a_broker_that_was_removed_and_stopped(empty_cluster):
    group = await LocalGroup.start(empty_cluster, 3, "raft")
    async with connect(empty_cluster.address) as mq:
        await mq.admin.remove_replica("broker-a", 2)
        await group.stop(2)

        async def is_forgotten():
            return [broker.id for broker in (await mq.admin.cluster_status()).brokers] == [0, 1]

        await eventually(is_forgotten)


async def test_a_broker_is_added_under_tls_by_an_operator_alone(empty_cluster, tmp_path):
    certified = Credentials(tmp_path, tls=True)
    certified.token("reader", consume=["*"])
    cluster = await certified.start(empty_cluster)
    async with connect(cluster.address, **certified.client()) as mq, Load(mq) as load:
        await cluster.restart(
            cluster.broker, replication="raft", peers=[f"0={cluster.broker.address}"]
        )
        new = await cluster.add_broker(id=1, **JOINING | certified.broker())
        async with connect(cluster.address, **certified.client("reader")) as reader:
            with pytest.raises(PermissionDenied):
                await reader.admin.add_replica("broker-a", 1, new.address)
        await mq.admin.add_replica("broker-a", 1, new.address)
        await mq.admin.transfer_leader("broker-a", 1)
        await load.progress()
