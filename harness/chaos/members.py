"""An operator who changes the Raft group's members, for faults that are not coroutines."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from chaos import network
from chaos.hosts import MAIN, NAMESRVS
from keelmq.client import connect
from support.waiting import eventually


def _as_operator(work, *arguments):
    async def run():
        async with connect(NAMESRVS) as mq:
            return await work(mq.admin, *arguments)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, run()).result()


def _add(admin, node):
    return admin.add_replica(MAIN, node, f"{network.host_of(node)}:10911")


async def _leader_once(admin, node, membership):
    async def found():
        brokers = [it for it in (await admin.cluster_status()).brokers if it.name == MAIN]
        assert [it.membership for it in brokers if it.id == node] == [membership], brokers
        return next((it for it in brokers if it.leader), None)

    return await eventually(found, 60)


async def _begin_to_add(admin, node):
    adding = asyncio.create_task(_add(admin, node))
    appended = await _leader_once(admin, node, "joining")

    async def committed():
        leader = await _leader_once(admin, node, "joining")
        return leader.committed >= appended.log_end and leader

    leader = await eventually(committed, 60)
    assert adding.cancel(), f"the change ended too soon: {adding}"
    return leader


def add(node):
    _as_operator(_add, node)


def begin_to_add(node):
    """Return the leader's status once the node is a learner. It must be unable to catch up."""
    return _as_operator(_begin_to_add, node)


def remove(node):
    was_member = _as_operator(lambda admin: admin.remove_replica(MAIN, node))
    assert was_member, f"{node} was no member"


def leader_once(node, membership):
    """Return the leader's status once the node has that membership."""
    return _as_operator(_leader_once, node, membership)
