"""Consumers while their broker group can take no writes, and when it can again."""

import asyncio

import pytest

from keelmq.client import DeadlineExceeded, InvalidArgument, connect
from keelmq.protocol.commands.groups import GetGroup
from support import eventually
from support.groups import Group, LocalGroup
from support.members import fill, offsets, until_committed, until_shared

pytestmark = pytest.mark.usefixtures("no_unexpected_failures")


@pytest.fixture
async def group(empty_cluster):
    return await LocalGroup.start(empty_cluster)


@pytest.fixture
async def mq(group, empty_cluster):
    async with connect(empty_cluster.address) as client:
        yield client


def places(messages):
    return sorted((message.queue, message.offset) for message in messages)


def grid(queues, offsets):
    return [(queue, offset) for queue in range(queues) for offset in offsets]


async def read_until(consumers, count):
    """From all of them, which goes on past `count` if something comes twice."""
    messages = []

    async def has_all():
        for consumer in consumers:
            messages.extend(await consumer.poll(timeout=0))
        return len(messages) >= count

    await eventually(has_all)
    return messages


async def until_joined(group, broker, count):
    async def have_joined():
        status = await group.status(broker)
        assert status.standing_in or status.role == "leader"
        return len((await group.call(broker, GetGroup(group="g"))).members) == count

    await eventually(have_joined)


@pytest.mark.parametrize(
    ("away", "ending"), [(0, "returns"), (0, "promotion"), (1, "returns")], ids=str
)
@pytest.mark.slow
async def test_running_consumers_switch_over_and_back(group, mq, take, away, ending):
    await fill(mq, 30)
    lost = []
    plain, member = mq.consumer("t"), mq.consumer("t", group="g", on_lost=lost.extend)
    for consumer in plain, member:
        assert offsets(await take(consumer, 10)) == list(range(10))
        consumer.pause([("t", 0)])  # drops what was fetched ahead
    await member.commit()

    await group.stop(away)
    for consumer in plain, member:
        consumer.resume([("t", 0)])
        assert offsets(await take(consumer, 20)) == list(range(10, 30))
    committing = member.commit_nowait()
    assert await member.committed("t", 0) == 10
    assert not committing.done()

    await (group.restart(away) if ending == "returns" else group.promote(group[1], min_in_sync=1))
    await committing
    assert await member.committed("t", 0) == 30
    await fill(mq, 2)
    for consumer in plain, member:
        assert offsets(await take(consumer, 2)) == [30, 31]
    assert lost == []


async def test_consumers_start_while_the_master_is_down(group, mq, empty_cluster, take):
    await fill(mq, 10)
    async with mq.consumer("t", group="old", auto_commit=False) as earlier:
        await take(earlier, 4)
        await earlier.commit()
    await group.stop(0)

    async with connect(empty_cluster.address) as newcomer:
        consumers = []
        for name, start, first in (
            (None, "earliest", 0),
            (None, "latest", 10),
            ("old", "earliest", 4),
            ("new", "earliest", 0),
            ("late", "latest", 10),
        ):
            consumer = await newcomer.consumer("t", group=name, start=start).__aenter__()
            assert offsets(await take(consumer, 10 - first)) == list(range(first, 10))
            assert await consumer.poll(timeout=0) == []
            consumers.append(consumer)

        await group.restart(0)
        await fill(mq, 2)
        for consumer in consumers:
            assert offsets(await take(consumer, 2)) == [10, 11]
        for member in consumers[2:]:
            await member.commit()
            assert await member.committed("t", 0) == 12


async def test_members_come_and_go_on_a_stand_in_and_repeat_nothing(group, mq, take):
    await fill(mq, 10, queues=4)
    first = mq.consumer("t", group="g")
    seen = await take(first, 3)
    await group.stop(0)
    await until_joined(group, group[1], 1)
    seen += await take(first, 12)

    second, third = mq.consumer("t", group="g"), mq.consumer("t", group="g")
    await second.__aenter__(), await third.__aenter__()
    first.stop()
    assert await first.poll() == []
    await first.close()
    seen += await read_until([second, third], 40 - len(seen))
    seen += await until_shared(second, third, counts=[2, 2])
    assert places(seen) == grid(4, range(10))

    await group.restart(0)
    await fill(mq, 1, queues=4)
    assert places(await read_until([second, third], 4)) == grid(4, [10])
    await read_until([second, third], 0)
    for queue in range(4):
        await until_committed(second, 11, queue)


@pytest.mark.parametrize("start", ["earliest", "latest"])
async def test_the_first_member_back_takes_nothing_from_the_others(group, mq, monkeypatch, start):
    """The group is unknown to the log, and its first member back is one that stands by."""
    await fill(mq, 10, queues=2)
    await group.stop(0)
    lost = []
    members = [mq.consumer("t", group="g", start=start, on_lost=lost.extend) for _ in range(3)]
    for member in members:
        await member.__aenter__()
    await until_joined(group, group[1], 3)
    seen = await until_shared(*members, counts=[1, 1, 0])
    expected = grid(2, range(10)) if start == "earliest" else []
    assert places(seen + await read_until(members, len(expected) - len(seen))) == expected

    members.sort(key=lambda member: len(member.assignment()))
    gates = [hold_back(member, monkeypatch) for member in members]
    await group.restart(0)
    await fill(mq, 1, queues=2)
    for count, gate in enumerate(gates, 1):
        gate.set()
        await until_joined(group, group[0], count)
    assert places(await read_until(members, 2)) == grid(2, [10])
    assert lost == []


def hold_back(consumer, monkeypatch):
    """Its next connection waits for the event that this returns."""
    gate, dialer = asyncio.Event(), consumer._core._leaders.dialer
    reach = dialer.dial

    async def reach_later(route):
        await gate.wait()
        return await reach(route)

    monkeypatch.setattr(dialer, "dial", reach_later)
    return gate


async def test_a_member_that_closes_as_the_master_returns_commits(group, mq, take, monkeypatch):
    await fill(mq, 10)
    await group.stop(0)
    member = mq.consumer("t", group="g")
    await take(member, 10)
    await member.poll(timeout=0)
    gate = hold_back(member, monkeypatch)
    await group.restart(0)
    await group.settled()
    closing = asyncio.create_task(member.close())
    await eventually(lambda: not member.assignment())
    gate.set()
    await closing
    assert await mq.consumer("t", group="g").committed("t", 0) == 10


async def test_manual_commits_and_closing_without_a_master(group, mq, take, monkeypatch, caplog):
    await fill(mq, 10)
    await group.stop(0)
    first = mq.consumer("t", group="g", auto_commit=False)
    await take(first, 6)
    with monkeypatch.context() as patch:
        patch.setattr("keelmq.client._consumer.group.offsets.COMMIT_TIMEOUT_S", 0.3)
        with pytest.raises(DeadlineExceeded, match="can take no writes") as raised:
            await first.commit({("t", 0): 4})
    assert raised.value.outcome_unknown
    await first.close()
    assert "not stored yet" in caplog.text

    second = mq.consumer("t", group="g", auto_commit=False)
    assert offsets(await take(second, 6)) == list(range(4, 10))
    with pytest.raises(InvalidArgument, match="beyond the end"):
        await second.commit({("t", 0): 1000})
    await group.restart(0)
    await fill(mq, 1)
    assert offsets(await take(second, 1)) == [10]
    assert await second.committed("t", 0) == 4


async def test_a_member_that_gave_a_queue_to_another_still_commits(group, mq, take):
    await fill(mq, 0, queues=2)
    await group.stop(0)
    members = [await mq.consumer("t", group="g").__aenter__()]
    await until_shared(*members, counts=[2])
    members.append(mq.consumer("t", group="g"))
    await until_shared(*members, counts=[1, 1])
    await group.restart(0)
    await fill(mq, 1, queues=2)
    for member in members:
        await take(member, 1)
        await asyncio.wait_for(member.commit(), 10)
    assert [await members[0].committed("t", queue) for queue in range(2)] == [1, 1]


async def test_a_replaced_member_does_not_set_its_group_back(group, mq, take, monkeypatch):
    monkeypatch.setattr("keelmq.broker.groups.coordinator.RECLAIM_MS", 0)
    await fill(mq, 10)
    await group.stop(0)
    stale, successor = (mq.consumer("t", group="g") for _ in range(2))
    await take(stale, 2)
    gate = hold_back(stale, monkeypatch)
    stale._core._leaders.get("broker-a").connection.close()
    await take(successor, 10)
    successor.stop()
    await successor.poll()

    gate.set()
    await until_joined(group, group[1], 1)
    await eventually(lambda: stale.assignment() and stale.position("t", 0) == 10)


async def test_members_that_chose_different_slaves_end_up_on_one(empty_cluster, monkeypatch):
    monkeypatch.setattr("keelmq.client._net.leader._STAND_IN_CHECK_S", 0.2)
    group = await LocalGroup.start(empty_cluster, 3, "async")
    async with connect(empty_cluster.address) as mq:
        await fill(mq, 0, queues=2)
        await group.settled()
        await group.stop(0, 1)
        early = mq.consumer("t", group="g")
        await until_shared(early, counts=[2])
        await group.restart(1)

        async def stands_in():
            return (await group.status(group[1])).standing_in

        await eventually(stands_in)
        await until_shared(early, mq.consumer("t", group="g"), counts=[1, 1])


@pytest.mark.slow
async def test_consumers_leave_a_frozen_master_for_its_slave(processes, take, monkeypatch):
    monkeypatch.setattr("keelmq.protocol.rpc.dial.TICK_S", 0.2)
    monkeypatch.setattr("keelmq.client._consumer.group.session._LONGEST_HEARTBEAT_S", 0.3)
    monkeypatch.setattr("keelmq.protocol.rpc.connection.SILENT_TICKS", 10_000)
    group = Group(processes, 2, "sync")
    await group.settled()
    async with connect(processes.address) as mq:
        await fill(mq, 10)
        consumers = mq.consumer("t"), mq.consumer("t", group="g")
        for consumer in consumers:
            await take(consumer, 4)
            consumer.pause([("t", 0)])
        group[0].pause()
        for consumer in consumers:
            consumer.resume([("t", 0)])
        for consumer in consumers:
            assert offsets(await take(consumer, 6)) == list(range(4, 10))
        group[0].resume()
        await fill(mq, 1)
        for consumer in consumers:
            assert offsets(await take(consumer, 1)) == [10]
        await consumers[1].commit()


@pytest.mark.parametrize(
    ("away", "ending"), [(0, "returns"), (0, "promotion"), (1, "returns")], ids=str
)
@pytest.mark.slow
async def test_a_start_chosen_at_a_stand_in_outlasts_its_member(group, mq, take, away, ending):
    await fill(mq, 3)
    await group.settled()
    await group.stop(away)
    await eventually(lambda: group[1 - away].core.replica.standing_in)
    async with mq.consumer("t", group="g", start="latest") as first:
        assert first.position("t", 0) == 3
    await (group.restart(away) if ending == "returns" else group.promote(group[1], min_in_sync=1))
    await fill(mq, 2)
    async with mq.consumer("t", group="g", start="latest") as second:
        assert second.position("t", 0) == 3
        assert offsets(await take(second, 2)) == [3, 4]


async def start_at_stand_in(group, mq):
    await fill(mq, 3)
    await group.settled()
    await group.stop(0)
    await eventually(lambda: group[1].core.replica.standing_in)
    async with mq.consumer("t", group="g", start="latest") as first:
        assert first.position("t", 0) == 3


async def test_a_start_outlasts_a_restart_of_its_stand_in(group, mq, take):
    await start_at_stand_in(group, mq)
    await group.stop(1)
    file = group[1].settings.data / "unstored-starts"
    file.write_bytes(file.read_bytes() + b'\n{"group":"torn')
    await group.restart(1)
    await group.restart(0)
    await fill(mq, 2)
    await eventually(lambda: not file.exists())
    assert offsets(await take(mq.consumer("t", group="g", start="latest"), 2)) == [3, 4]


@pytest.mark.parametrize("is_reset", [False, True])
async def test_a_start_that_reaches_the_leader_after_a_new_member_counts(
    group, mq, take, monkeypatch, is_reset
):
    await start_at_stand_in(group, mq)
    unstored = group[1].core._unstored_starts
    with monkeypatch.context() as patch:
        patch.setattr(unstored, "send_if_following", lambda: None)
        await group.restart(0)
        await fill(mq, 2)
        second = await mq.consumer("t", group="g", start="latest").__aenter__()
        assert await second.committed("t", 0) == 5
        if is_reset:
            await mq.admin.reset_group("g", 4)
    await eventually(lambda: not unstored.groups)
    first_offset = 4 if is_reset else 3
    assert await second.committed("t", 0) == first_offset
    assert offsets(await take(second, 1)) == [first_offset]


@pytest.mark.slow
@pytest.mark.parametrize("meanwhile", ["nothing", "newcomer", "restart"])
async def test_a_start_that_was_lost_with_a_tail_is_not_chosen_anew(
    empty_cluster, take, monkeypatch, meanwhile
):
    group = await LocalGroup.start(empty_cluster, 2, "async")
    async with connect(empty_cluster.address) as mq:
        await fill(mq, 3)
        await group.settled()
        await group.stop(1)
        member = await mq.consumer("t", group="g", start="latest").__aenter__()
        gate = asyncio.Event()
        session = member._core._group.member._sessions["broker-a"]
        connect_now = session.connect

        async def connect_later():
            await gate.wait()
            await connect_now()

        monkeypatch.setattr(session, "connect", connect_later)
        await group.stop(0)
        await group.restart(1)
        await group.promote(group[1], force=True)
        await fill(mq, 2)
        if meanwhile == "restart":
            await group.restart(1)
        elif meanwhile == "newcomer":
            async with mq.consumer("t", group="g", start="latest"):
                pass
        gate.set()
        assert offsets(await take(member, 2)) == [3, 4]


async def test_a_join_that_a_change_of_role_interrupts_keeps_its_claims(group, mq, take):
    await fill(mq, 10)
    await group.stop(0)
    lost = []
    member = mq.consumer("t", group="g", auto_commit=False, on_lost=lost.append)
    assert offsets(await take(member, 10)) == list(range(10))
    service = group[1].core.groups
    store_first_offsets = service._store_first_offsets

    async def then_change_role(*arguments):
        del service._store_first_offsets
        await store_first_offsets(*arguments)
        service._role = None
        service.role_changed()

    service._store_first_offsets = then_change_role
    service._role = None
    service.role_changed()
    await eventually(lambda: "_store_first_offsets" not in vars(service))
    assert (await member.poll(timeout=0.5), lost, member.assignment()) == ([], [], [("t", 0)])
