"""A Kafka group's offsets are the cluster's own, and only one coordinator may write them."""

import pytest
from kafka.protocol.admin import ListGroupsRequest
from kafka.protocol.consumer import OffsetFetchRequest

from keelmq.client import GroupConflict, Retry, connect
from keelmq.gateway.directory import Directory
from support import kafka_groups as codes
from support.credentials import Credentials
from support.groups import LocalGroup
from support.handling import running, until_parked
from support.kafka_groups import Member, delete, describe
from support.kafka_wire import batch_of
from support.waiting import eventually


@pytest.fixture(autouse=True)
def _no_wait_for_others(monkeypatch):
    monkeypatch.setattr("keelmq.gateway.groups.group._FIRST_JOIN_DELAY_MS", 0)


@pytest.fixture
def short_patience(monkeypatch):
    monkeypatch.setattr("keelmq.gateway.tenants.PATIENCE_S", 0.3)


async def fill(client):
    """Put ten messages in each partition of "t"."""
    for partition in 0, 1:
        batch = batch_of([b"x"] * 10)
        assert (await client.produce("t", batch, partition=partition)).error_code == 0


@pytest.fixture
async def one(kafka):
    await fill(kafka)
    return Member(kafka)


async def committed(mq):
    return [queue.committed_offset for queue in (await mq.admin.describe_group("g")).queues]


async def until_commits(member, offsets):
    async def commits():
        found = await member.commit(offsets)
        if set(found) - {0, codes.LOADING}:
            pytest.fail(f"the commit was refused for good: {found}")
        return not any(found)

    await eventually(commits)


async def test_every_version_commits_and_fetches(one, mq, kafka):
    assert await one.offsets() == [-1, -1]
    for version in range(9):
        assert await one.commit({0: version}, version, metadata=f"é{version}") == [0]
        found = await one.fetch(version=min(version, 7))
        assert [(it.committed_offset, it.metadata, it.error_code) for it in found] == [
            (version, f"é{version}", 0),
            (-1, "", 0),
        ]
        assert await committed(mq) == [version, None]
    for version in range(2, 8):
        (topic,) = (await kafka.ask(OffsetFetchRequest, version, group_id="g", topics=None)).topics
        found = [(topic.name, it.partition_index, it.committed_offset) for it in topic.partitions]
        assert found == [("t", 0, 8)]


async def test_a_partition_that_is_refused_does_not_fail_the_others(one):
    beyond, unknown = codes.OFFSET_OUT_OF_RANGE, codes.UNKNOWN_TOPIC
    assert await one.commit({0: 11, 1: 10, 2: 0, -1: 0}) == [beyond, 0, unknown, unknown]
    assert await one.commit({0: -5}) == [beyond]
    assert await one.commit({0: 1}, metadata="x" * 257) == [codes.METADATA_TOO_LARGE]
    assert await one.commit({0: 0}, topic="missing") == [unknown]
    assert await one.offsets([0, 1, 2]) == [-1, 10, -1]
    assert await one.offsets(topic="missing") == await one.offsets(topic="a b") == [-1, -1]


async def test_the_sdk_sees_lag_members_and_owners(one, mq, gateway, dial):
    await one.settle()
    assert await one.commit({0: 3, 1: 10}) == [0, 0]
    assert await Member(await dial(gateway)).commit({0: 9}) == [codes.UNKNOWN_MEMBER]

    async def is_shown():
        group = await mq.admin.describe_group("g")
        assert [member.client_id for member in group.members] == ["test"]
        assert [(it.lag, it.owner) for it in group.queues] == [
            (7, group.members[0]),
            (0, group.members[0]),
        ]
        return True

    await eventually(is_shown)
    with pytest.raises(GroupConflict):
        await mq.admin.delete_group("g")
    await one.leave()
    assert (await mq.admin.describe_group("g")).members == []


@pytest.mark.parametrize("told_by", ["commit", pytest.param("heartbeat", marks=pytest.mark.slow)])
async def test_members_follow_a_reset_and_cannot_undo_it(one, mq, told_by):
    await one.settle()
    await one.commit({0: 8, 1: 8})
    await mq.admin.reset_group("g", 2, topic="t", queue=0)
    if told_by == "commit":
        assert await one.commit({0: 9}) == [codes.UNKNOWN_MEMBER]
    else:
        await one.until_told(codes.UNKNOWN_MEMBER)
    one.forget()  # aiokafka now commits once more, as if it had never been a member.
    assert await one.commit({0: 9}) == [codes.UNKNOWN_MEMBER]
    await one.settle()
    assert await one.offsets() == [2, 8]
    await one.leave()
    one.forget()
    assert await one.commit({0: 3}) == [0]


async def test_a_group_moves_to_the_sdk_and_back(one, mq, take):
    await one.settle()
    await one.commit({0: 7, 1: 10})
    with pytest.raises(GroupConflict, match="Kafka client"):
        async with mq.consumer("t", group="g") as consumer:
            await take(consumer, 1)
    await one.leave()
    one.forget()
    async with mq.consumer("t", group="g") as consumer:
        assert [(it.queue, it.offset) for it in await take(consumer, 2)] == [(0, 7), (0, 8)]
        await consumer.commit()
        assert (await one.join()).error_code == codes.INCONSISTENT_PROTOCOL
        assert await one.commit({0: 0}) == [codes.UNKNOWN_MEMBER]
        described = await describe(one.client)
        assert (described.group_state, len(described.members)) == ("Stable", 1)
        assert await delete(one.client) == codes.NON_EMPTY_GROUP
    assert await (await one.settle()).offsets() == [9, 10]


async def test_a_shared_group_is_refused(one, mq):
    async with mq.shared_consumer("t", group="g"):
        await eventually(mq.admin.list_groups)
    assert (await one.join()).error_code == codes.INCONSISTENT_PROTOCOL
    assert await one.commit({0: 5}) == [codes.UNKNOWN_MEMBER]


async def test_a_group_with_parked_messages_is_refused(kafka, mq, cluster):
    def fail(message):
        raise ValueError("not now")

    await kafka.produce("t", batch_of([b"x"]))
    async with running(mq, fail, retry=Retry(delays=[3600])):
        await until_parked(cluster.broker, [0])
    assert (await Member(kafka).join()).error_code == codes.INCONSISTENT_PROTOCOL


@pytest.mark.slow
async def test_two_gateways_that_both_coordinate_cannot_both_commit(
    one, cluster, gateway, dial, mq, monkeypatch
):
    monkeypatch.setattr(Directory, "coordinator_of", lambda self, group: self.me)
    await one.settle()
    await one.commit({0: 1})
    rival = Member(await dial(await cluster.add_gateway()))
    assert (await rival.join()).error_code == codes.LOADING
    assert await rival.commit({0: 9}) == [codes.UNKNOWN_MEMBER]

    # The first gateway stalls, and so its hold lapses.
    monkeypatch.setattr(gateway._shared.coordinator, "tick", lambda: None)
    await rival.settle()
    assert await rival.commit({0: 2}) == [0]
    await rival.leave()
    assert await one.commit({0: 9}) == [codes.UNKNOWN_MEMBER]
    assert await committed(mq) == [2, None]


@pytest.mark.slow
async def test_a_member_and_its_metadata_outlast_a_restart_and_a_snapshot(one, cluster):
    await one.settle()
    await one.commit({0: 1}, metadata="before")
    cluster.broker.core.replica.writer().snapshot(roll=True)
    await one.commit({1: 2}, metadata="after")
    await cluster.restart(cluster.broker)
    found = await one.fetch()
    assert [(it.committed_offset, it.metadata) for it in found] == [(1, "before"), (2, "after")]
    await until_commits(one, {0: 3})
    assert await one.heartbeat() == 0


@pytest.mark.slow
async def test_a_member_keeps_its_place_through_a_failover(empty_cluster, dial):
    group = await LocalGroup.start(empty_cluster, 3, "raft")
    one = Member(await dial(await empty_cluster.add_gateway()))
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=2)
        await fill(one.client)
        await one.settle()
        await one.commit({0: 1})
        await empty_cluster.stop(await group.leader())
        await until_commits(one, {1: 2})
        assert await committed(mq) == [1, 2]

        async def is_shown():
            return (await mq.admin.describe_group("g")).members

        await eventually(is_shown)


@pytest.mark.slow
async def test_a_broker_group_that_is_down_is_never_told_as_no_offset(
    cluster, gateway, dial, mq, short_patience
):
    await cluster.add_broker()
    await mq.admin.create_topic("t", queues=2)
    homes = [queue.broker for queue in (await mq.admin.describe_topic("t")).queues]
    up, down = homes.index("broker-a"), homes.index("broker-b")
    one = Member(await dial(gateway))
    await fill(one.client)
    assert await one.commit({0: 4, 1: 4}) == [0, 0]
    await cluster.stop(cluster.brokers[1])

    await one.settle()
    assert await one.commit({up: 5, down: 5}) == [0, codes.LOADING]
    assert await one.offsets([up]) == [5]
    for version in range(8):  # aiokafka looks only at the partitions, in any version.
        assert [it.error_code for it in await one.fetch([down], version)] == [codes.LOADING]
    everything = await one.client.ask(OffsetFetchRequest, group_id="g", topics=None)
    assert everything.error_code == codes.LOADING

    await cluster.restart(cluster.brokers[1])
    await eventually(lambda: one.offsets([down]))
    assert await one.offsets([down]) == [4]
    await until_commits(one, {down: 6})


async def test_an_old_layout_does_not_hide_the_offsets_of_a_new_topic(one, mq, gateway):
    routes = gateway._shared.tenants._by_token[""].cluster.routes
    old = routes.layouts["t"]
    await mq.admin.delete_topic("t")
    await mq.admin.create_topic("t", queues=2)
    await mq.admin.reset_group("g", "earliest", topic="t")
    await eventually(lambda: one.offsets())
    routes.layouts["t"] = old
    assert await one.offsets() == [0, 0]


async def test_a_token_needs_rights_on_the_group_and_the_topic(empty_cluster, tmp_path, dial):
    credentials = Credentials(tmp_path)
    team = credentials.token("team", consume=["t"], groups=["g"])
    stranger = credentials.token("stranger", consume=["t"], groups=["other"])
    await credentials.start(empty_cluster)
    async with connect(empty_cluster.address, **credentials.client()) as mq:
        await mq.admin.create_topic("t", queues=2)
        await mq.admin.create_topic("secret", queues=1)
        await mq.admin.reset_group("g", "earliest", topic="secret")
    gateway = await empty_cluster.add_gateway(token_file=credentials.token_file("brokers"))
    one, outsider = Member(await dial(gateway)), Member(await dial(gateway))
    await one.client.log_in(team)
    await outsider.client.log_in(stranger)

    assert await outsider.commit({0: 0}) == [codes.GROUP_DENIED]
    await one.settle()
    assert await one.commit({0: 0}) == [0]
    assert await one.commit({0: 0}, topic="secret") == [codes.TOPIC_DENIED]
    assert [it.error_code for it in await one.fetch([0], topic="secret")] == [codes.TOPIC_DENIED]
    everything = await one.client.ask(OffsetFetchRequest, group_id="g", topics=None)
    assert [topic.name for topic in everything.topics] == ["t"]

    assert (await outsider.join()).error_code == codes.GROUP_DENIED
    assert [it.error_code for it in await outsider.fetch([0])] == [codes.GROUP_DENIED]
    assert (await describe(outsider.client)).error_code == codes.GROUP_DENIED
    assert (await outsider.client.ask(ListGroupsRequest)).groups == []
    assert await delete(outsider.client) == codes.GROUP_DENIED
    outsider.instance = "anyone"
    assert await outsider.leave() == codes.GROUP_DENIED
    assert await one.heartbeat() == 0
