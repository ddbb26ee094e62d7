"""Kafka's group protocol, one request at a time."""

import asyncio

import pytest
from kafka.protocol.admin import DescribeGroupsRequest, ListGroupsRequest
from kafka.protocol.consumer import LeaveGroupRequest
from kafka.protocol.metadata import FindCoordinatorRequest

from keelmq.gateway.groups import coordinator
from keelmq.gateway.kafka.new_groups import ConsumerGroupHeartbeatRequest
from support import kafka_groups as codes
from support.kafka_groups import (
    Member,
    assignment,
    coordinator_address,
    delete,
    describe,
    subscription,
)
from support.waiting import eventually


@pytest.fixture(autouse=True)
def _no_wait_for_others(monkeypatch, request):
    if "start_together" not in request.node.name:
        monkeypatch.setattr("keelmq.gateway.groups.group._FIRST_JOIN_DELAY_MS", 0)


@pytest.fixture
def member(gateway, dial, kafka):
    async def member(group="g", **options):
        return Member(await dial(gateway), group, **options)

    return member


async def add(leader, newcomer):
    """Take both through the joins of a rebalance, and return the leader's answer."""
    joining = asyncio.create_task(newcomer.join())
    await leader.until_told(codes.REBALANCING)
    answer = await leader.join()
    assert (answer.error_code, (await joining).error_code) == (0, 0)
    return answer


async def pair(first, second):
    await first.settle()
    await add(first, second)
    await first.sync({first: assignment(0), second: assignment(1)})
    assert (await second.sync()).assignment == assignment(1)
    return first, second


async def test_every_version_takes_a_member_through_its_life(member, gateway, kafka):
    for version in range(10):
        name = f"g{version}"
        one = await member(name)
        assert await coordinator_address(kafka, name, min(version, 3)) == gateway.address
        one.send_join(version)
        joined = await one.joined()
        if version >= 4:
            assert joined.error_code == codes.MEMBER_ID_REQUIRED
            joined = await one.join(version)
        assert (joined.error_code, joined.generation_id, joined.leader) == (0, 1, one.id)
        assert joined.protocol_name == "range"
        assert [(it.member_id, it.metadata) for it in joined.members] == [
            (one.id, subscription("t"))
        ]
        assert (await one.sync({one: b"mine"}, min(version, 5))).assignment == b"mine"
        assert await one.heartbeat(min(version, 4)) == 0
        assert await one.commit({0: 0}, min(version + 1, 8)) == [0]
        described = await describe(kafka, name, min(version, 5))
        assert (described.group_state, described.protocol_data) == ("Stable", "range")
        assert [(it.client_id, it.member_assignment) for it in described.members] == [
            ("test", b"mine")
        ]
        listed = await kafka.ask(ListGroupsRequest, min(version, 4))
        assert [(it.group_id, it.protocol_type) for it in listed.groups] == [(name, "consumer")]
        assert await delete(kafka, name, min(version, 2)) == codes.NON_EMPTY_GROUP

        assert await one.leave(min(version, 5)) == 0
        assert await one.leave(min(version, 5)) == codes.UNKNOWN_MEMBER
        assert await one.heartbeat(min(version, 4)) == codes.UNKNOWN_MEMBER
        assert (await one.sync(version=min(version, 5))).error_code == codes.UNKNOWN_MEMBER
        assert (await describe(kafka, name)).group_state == "Empty"
        assert await delete(kafka, name, min(version, 2)) == 0
        assert await delete(kafka, name, min(version, 2)) == codes.GROUP_NOT_FOUND
        assert (await describe(kafka, name, min(version, 5))).group_state == "Dead"
        assert (await one.join(version)).error_code == codes.UNKNOWN_MEMBER


async def test_a_rebalance_fences_the_generation_before_it(member, kafka):
    first, second = await (await member()).settle(), await member()
    joining = asyncio.create_task(second.join())
    await first.until_told(codes.REBALANCING)
    assert (await describe(kafka)).group_state == "PreparingRebalance"
    assert await first.commit({0: 0}) == [0]  # A member commits before it gives a partition up.
    assert (await first.sync()).error_code == codes.REBALANCING
    assert {it.member_id for it in (await first.join()).members} == {first.id, second.id}
    follower = await joining
    assert (follower.leader, follower.members, follower.generation_id) == (first.id, [], 2)

    assert (await describe(kafka)).group_state == "CompletingRebalance"
    assert await first.commit({0: 0}) == [codes.REBALANCING]
    second.send_sync({second: b"only a leader assigns"})
    assert (await first.sync({first: b"a", second: b"b"})).assignment == b"a"
    assert (await second.client.receive()).assignment == b"b"

    second.generation = 1
    assert await second.heartbeat() == codes.ILLEGAL_GENERATION
    assert await second.commit({0: 0}) == [codes.ILLEGAL_GENERATION]
    assert (await second.join()).generation_id == 2  # It has only missed an answer.
    assert await first.heartbeat() == 0

    assert await first.leave() == 0
    assert await second.heartbeat() == codes.REBALANCING
    assert (await second.join()).leader == second.id


@pytest.mark.slow
async def test_members_that_start_together_share_the_first_generation(member, monkeypatch):
    monkeypatch.setattr("keelmq.gateway.groups.group._FIRST_JOIN_DELAY_MS", 1500)
    members = [await member() for _ in range(5)]
    answers = await asyncio.gather(*(it.join() for it in members))
    assert [it.generation_id for it in answers] == [1] * 5


async def test_members_vote_among_the_protocols_that_all_have(member):
    first = await (await member(protocols={"own": b"", "a": b"1", "b": b""})).settle()
    assert (await (await member(protocols={"c": b""})).join()).error_code == (
        codes.INCONSISTENT_PROTOCOL
    )
    answer = await add(first, await member(protocols={"a": b"2", "b": b""}))
    assert answer.protocol_name == "a"
    assert sorted(it.metadata for it in answer.members) == [b"1", b"2"]


async def test_a_follower_whose_subscription_changes_starts_a_rebalance(member):
    first, second = await pair(await member(), await member())
    second.protocols = {"range": subscription("t", "u")}
    assert (await add(first, second)).generation_id == 3


@pytest.mark.slow
async def test_a_silent_member_loses_its_place_and_a_waiting_one_does_not(member):
    first = await (await member(session_timeout_ms=1500)).settle()
    second = await member(session_timeout_ms=700)
    assert [it.member_id for it in (await second.join()).members] == [second.id]
    assert await first.heartbeat() == codes.UNKNOWN_MEMBER


@pytest.mark.slow
async def test_heartbeats_do_not_hold_up_a_rebalance(member):
    first = await (await member(rebalance_timeout_ms=1000)).settle()
    second = await member(rebalance_timeout_ms=1000)
    joining = asyncio.create_task(second.join())
    await first.until_told(codes.UNKNOWN_MEMBER)
    assert (await joining).leader == second.id


@pytest.mark.slow
async def test_a_leader_that_never_assigns_is_replaced(member):
    first = await (await member(rebalance_timeout_ms=1000)).settle()
    second = await member(rebalance_timeout_ms=1000)
    await add(first, second)
    assert (await second.sync()).error_code == codes.REBALANCING
    assert (await second.join()).leader == second.id
    assert await first.heartbeat() == codes.UNKNOWN_MEMBER


@pytest.mark.parametrize("version", [5, 9])
async def test_a_static_member_restarts_without_a_rebalance(member, version):
    old, other = await pair(await member(instance="a"), await member(instance="b"))
    new = await member(instance="a")
    answer = await new.join(version)
    assert answer.generation_id == other.generation
    # It led, and must not assign anew.
    assert answer.skip_assignment if version == 9 else answer.leader != new.id
    assert (await new.sync()).assignment == assignment(0)
    assert await other.heartbeat() == 0
    assert await old.heartbeat() == codes.FENCED_INSTANCE
    assert await old.commit({0: 0}) == [codes.FENCED_INSTANCE]
    assert (await old.join()).error_code == codes.FENCED_INSTANCE

    changed = await member(instance="a", protocols={"range": subscription("u")})
    assert (await add(other, changed)).generation_id == 3


@pytest.mark.slow
async def test_an_absent_static_member_stays_until_it_is_removed(member, kafka):
    absent = await (await member(instance="a", rebalance_timeout_ms=1000)).settle()
    second = await member(rebalance_timeout_ms=1000)
    answer = await second.join()
    assert answer.leader == second.id
    assert {it.member_id for it in answer.members} == {absent.id, second.id}
    await second.sync()

    named = [{"member_id": "", "group_instance_id": name} for name in ("a", "nobody")]
    left = await kafka.ask(LeaveGroupRequest, group_id="g", members=named)
    assert [it.error_code for it in left.members] == [0, codes.UNKNOWN_MEMBER]
    assert await second.heartbeat() == codes.REBALANCING


async def test_bad_joins_are_refused(member, kafka):
    async def code(group="g", **options):
        return (await (await member(group, **options)).join()).error_code

    assert await code("") == await code("a b") == codes.INVALID_GROUP
    assert await code(session_timeout_ms=1) == codes.INVALID_SESSION_TIMEOUT
    assert await code(protocols={"range": bytes(2 << 20)}) == codes.INVALID_REQUEST
    long_names = {f"{number:030000}": b"" for number in range(50)}
    assert await code(protocols=long_names) == codes.INVALID_REQUEST
    assert (await kafka.ask(FindCoordinatorRequest, key="x", key_type=1)).error_code == 53
    for version in 0, 1:
        assert (await kafka.ask(ConsumerGroupHeartbeatRequest, version)).error_code == 35


async def test_all_groups_share_a_bound_on_memory(member, monkeypatch):
    monkeypatch.setattr(coordinator, "_MAX_ALL_GROUPS_BYTES", 150_000)
    large = {"range": bytes(100_000)}
    first = await (await member("a", protocols=large)).settle()
    second = await member("b", protocols=large)
    assert (await second.join()).error_code == codes.GROUP_FULL
    for _ in range(3):  # A member that joins again takes no more room.
        assert (await first.join()).error_code == 0
        assert (await first.sync({first: bytes(100_000)})).error_code == codes.GROUP_FULL
        assert (await first.sync({first: bytes(40_000)})).error_code == 0
    await first.leave()
    assert (await second.join()).error_code == 0


async def test_groups_are_listed_by_state_and_described_once(member, kafka, monkeypatch):
    # The brokers are then never told the members, as just after a join.
    monkeypatch.setattr(coordinator.Coordinator, "tick", lambda self: None)
    await (await member("running")).settle()
    await (await member("idle")).commit({0: 0})
    for state, name in ("Stable", "running"), ("Empty", "idle"):
        listed = await kafka.ask(ListGroupsRequest, states_filter=[state])
        assert [(it.group_id, it.group_state) for it in listed.groups] == [(name, state)]
    assert len((await kafka.ask(DescribeGroupsRequest, groups=["running"] * 9)).groups) == 1


@pytest.mark.slow
async def test_a_group_follows_its_coordinator_to_a_new_gateway(cluster, gateway, member, dial):
    members = [await (await member(f"g{number}")).settle() for number in range(30)]
    for each in members:
        assert await each.commit({0: 0}) == [0]
    other = await cluster.add_gateway()
    there = await dial(other)
    moved = [it for it in members if await coordinator_address(there, it.group) == other.address]
    await moved[0].until_told(codes.NOT_COORDINATOR)
    assert [it for it in members if await it.heartbeat()] == moved
    assert [it.error_code for it in await moved[0].fetch()] == [codes.NOT_COORDINATOR] * 2
    assert await (await Member(there, moved[0].group).settle()).offsets() == [0, -1]

    async def each_is_listed_once():
        lists = [await client.ask(ListGroupsRequest) for client in (there, moved[0].client)]
        names = [group.group_id for listed in lists for group in listed.groups]
        return sorted(names) == sorted(it.group for it in members)

    await eventually(each_is_listed_once)
