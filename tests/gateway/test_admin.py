"""Metadata, topics, configs and ACLs, in every version. Numbers are Kafka's error codes."""

import pytest
from kafka.protocol import admin
from kafka.protocol.metadata import MetadataRequest

from keelmq.client import connect
from support.credentials import Credentials
from support.waiting import eventually

TOPIC, BROKER = 2, 4


async def create(kafka, name, version=None, *, configs=None, dry_run=False, **fields):
    listed = [{"name": key, "value": value} for key, value in (configs or {}).items()]
    topic = {"name": name, "num_partitions": 3, "replication_factor": 1, "assignments": []}
    topics = [topic | {"configs": listed} | fields]
    kind = admin.CreateTopicsRequest
    return (
        (await kafka.ask(kind, version, topics=topics, validate_only=dry_run)).topics[0].error_code
    )


async def grow(kafka, name, count, version=None, **fields):
    topics = [{"name": name, "count": count, "assignments": None}]
    response = await kafka.ask(admin.CreatePartitionsRequest, version, topics=topics, **fields)
    return response.results[0].error_code


async def delete(kafka, name, version=None):
    named = {"topics": [{"name": name}]} if version in (None, 6) else {"topic_names": [name]}
    response = await kafka.ask(admin.DeleteTopicsRequest, version, **named)
    return response.responses[0].error_code


async def metadata(kafka, *names, version=None, may_create=False):
    topics = [{"name": name} for name in names] or ([] if version == 0 else None)
    return await kafka.ask(
        MetadataRequest, version, topics=topics, allow_auto_topic_creation=may_create
    )


async def configs(kafka, kind, name, version=None, keys=None):
    resources = [{"resource_type": kind, "resource_name": name, "configuration_keys": keys}]
    (found,) = (await kafka.ask(admin.DescribeConfigsRequest, version, resources=resources)).results
    return found.error_code or {config.name: config.value for config in found.configs}


async def sizes(mq):
    return {topic.name: topic.queues for topic in await mq.admin.list_topics()}


async def test_every_version_creates_grows_and_deletes_a_topic(kafka, mq):
    for version in range(8):
        assert await create(kafka, "new", version) == 0
        assert await create(kafka, "new", version) == 36
        assert await grow(kafka, "new", 5, min(version, 3)) == 0
        assert await grow(kafka, "new", 5, min(version, 3)) == 37
        assert await sizes(mq) == {"t": 2, "new": 5}
        assert await delete(kafka, "new", min(version, 6)) == 0
        assert await delete(kafka, "new", min(version, 6)) == 3
        assert await grow(kafka, "new", 9, min(version, 3)) == 3


async def test_a_topic_is_deleted_by_its_id_and_its_successor_is_not(kafka, mq):
    topics = [{"name": None, "topic_id": (await metadata(kafka, "t")).topics[0].topic_id}]
    (deleted,) = (await kafka.ask(admin.DeleteTopicsRequest, topics=topics)).responses
    assert (deleted.name, deleted.error_code, await sizes(mq)) == ("t", 0, {})
    await create(kafka, "t")
    (refused,) = (await kafka.ask(admin.DeleteTopicsRequest, topics=topics)).responses
    assert (refused.error_code, await sizes(mq)) == (100, {"t": 3})


async def test_what_is_refused_or_only_validated_changes_nothing(kafka, mq):
    assert await create(kafka, "a b") == 17
    assert await create(kafka, "new", num_partitions=0) == 37
    assert await create(kafka, "new", replication_factor=3) == 38
    assert await create(kafka, "new", assignments=[{"partition_index": 0, "broker_ids": [1]}]) == 39
    for refused in {"cleanup.policy": "compact"}, {"min.insync.replicas": "2"}, {"odd": None}:
        assert await create(kafka, "new", configs=refused) == 40
    assert await create(kafka, "new", dry_run=True) == 0
    assert await grow(kafka, "t", 3, validate_only=True) == 0
    assert await sizes(mq) == {"t": 2}

    kept = {"cleanup.policy": "delete", "segment.ms": "1000"}
    assert await create(kafka, "new", num_partitions=-1, replication_factor=-1, configs=kept) == 0
    assert await sizes(mq) == {"t": 2, "new": 4}


async def test_every_version_of_metadata(kafka, gateway, mq):
    for version in range(12):
        for names in (), ("t",):
            found = await metadata(kafka, *names, version=version)
            (broker,), (topic,) = found.brokers, found.topics
            assert (f"{broker.host}:{broker.port}", topic.name) == (gateway.address, "t")
            assert [(it.partition_index, it.leader_id) for it in topic.partitions] == [
                (0, broker.node_id),
                (1, broker.node_id),
            ]
        assert (await metadata(kafka, "a b", version=version)).topics[0].error_code == 17
    for version in range(3):
        cluster = await kafka.ask(admin.DescribeClusterRequest, version)
        assert [it.broker_id for it in cluster.brokers] == [broker.node_id]
        assert cluster.controller_id == broker.node_id
        assert cluster.cluster_id == found.cluster_id == "keelmq-default"
    assert (await kafka.ask(admin.DescribeClusterRequest, endpoint_type=2)).error_code == 114

    assert (await metadata(kafka, "unasked")).topics[0].error_code == 3
    await metadata(kafka, "asked", may_create=True)
    await metadata(kafka, "old", version=3)  # It cannot ask, and so always does.
    assert await sizes(mq) == {"t": 2, "asked": 4, "old": 4}


async def test_every_version_describes_configs_and_refuses_acls(kafka):
    node = str((await metadata(kafka)).controller_id)
    for version in range(5):
        found = await configs(kafka, TOPIC, "t", version, ["cleanup.policy"])
        assert found == {"cleanup.policy": "delete"}
        assert (await configs(kafka, BROKER, node, version))["broker.id"] == node
        assert await configs(kafka, TOPIC, "missing", version) == 3
        assert await configs(kafka, BROKER, "x", version) == 42
    resources = [{"resource_type": TOPIC, "resource_name": "t", "configuration_keys": None}]
    (described,) = (await kafka.ask(admin.DescribeConfigsRequest, resources=resources)).results
    types = {it.name: it.config_type for it in described.configs}
    assert (types["retention.ms"], types["max.message.bytes"]) == (5, 3)
    acl = {"resource_type": TOPIC, "resource_name": "t", "principal": "User:a", "host": "*"}
    for version in range(3):
        described = await kafka.ask(admin.DescribeAclsRequest, version)
        created = await kafka.ask(admin.CreateAclsRequest, version, creations=[acl])
        deleted = await kafka.ask(admin.DeleteAclsRequest, version, filters=[{"operation": 1}])
        answers = described, *created.results, *deleted.filter_results
        assert [it.error_code for it in answers] == [54] * 3


@pytest.mark.slow
async def test_known_topics_are_listed_while_the_catalog_is_away(kafka, cluster):
    await metadata(kafka)
    await metadata(kafka, "t")
    await cluster.stop(cluster.broker)
    for names in (), ("t",):
        found = await metadata(kafka, *names)
        assert [(it.name, len(it.partitions)) for it in found.topics] == [("t", 2)]


@pytest.mark.slow
async def test_gateways_share_the_partitions_and_agree(kafka, cluster, dial):
    other = await dial(await cluster.add_gateway())

    async def agree():
        answers = [await metadata(client, "t") for client in (kafka, other)]
        first, second = ([it.leader_id for it in each.topics[0].partitions] for each in answers)
        return first == second and len(set(first)) == 2

    await eventually(agree)


async def test_a_token_administers_only_its_own_topics(empty_cluster, tmp_path, dial):
    credentials = Credentials(tmp_path)
    token = credentials.token("team", admin=["ours"], consume=["read"])
    await credentials.start(empty_cluster)
    gateway = await empty_cluster.add_gateway(token_file=credentials.token_file("brokers"))
    kafka = await dial(gateway)
    await kafka.log_in(token)
    async with connect(empty_cluster.address, **credentials.client()) as mq:
        for name in "read", "secret":
            await mq.admin.create_topic(name, queues=1)
        assert await create(kafka, "ours") == 0
        assert await create(kafka, "theirs") == 29
        assert await grow(kafka, "read", 2) == await delete(kafka, "read") == 29
        assert await configs(kafka, TOPIC, "secret") == 29
        assert [it.name for it in (await metadata(kafka)).topics] == ["ours", "read"]
        found = await metadata(kafka, "read", "secret", may_create=True)
        assert [it.error_code for it in found.topics] == [0, 29]
        assert await sizes(mq) == {"ours": 3, "read": 1, "secret": 1}
