"""Retention as Kafka's settings, and reading from the archive. Numbers are Kafka's error codes."""

import asyncio
import time

import confluent_kafka as confluent
import pytest
from kafka.protocol import admin
from kafka.protocol.consumer import ListOffsetsRequest

from keelmq.client import connect
from support.archives import SMALL_LOG, body_of, objects_in, send_numbered, until_log_is_small
from support.credentials import Credentials
from support.groups import LocalGroup
from support.waiting import eventually

TOPIC = 2
SET, DELETE, APPEND = 0, 1, 2
OWN, DEFAULT = 1, 5
MS, BYTES = "retention.ms", "retention.bytes"
WEEK = "604800000"


async def create(kafka, configs, name="new", **fields):
    listed = [{"name": key, "value": value} for key, value in configs.items()]
    topic = {"name": name, "num_partitions": 1, "replication_factor": -1, "assignments": []}
    topics = [topic | {"configs": listed}]
    response = await kafka.ask(admin.CreateTopicsRequest, topics=topics, **fields)
    return response.topics[0].error_code


async def alter(kafka, configs, operation=None, version=None, name="t", **fields):
    """With an operation it is incremental."""
    kind = admin.AlterConfigsRequest if operation is None else admin.IncrementalAlterConfigsRequest
    how = {} if operation is None else {"config_operation": operation}
    listed = [{"name": key, "value": value} | how for key, value in configs.items()]
    resources = [{"resource_type": TOPIC, "resource_name": name, "configs": listed}]
    return (await kafka.ask(kind, version, resources=resources, **fields)).responses[0].error_code


async def described(kafka, name="t", key=MS):
    resources = [{"resource_type": TOPIC, "resource_name": name, "configuration_keys": [key]}]
    (found,) = (await kafka.ask(admin.DescribeConfigsRequest, resources=resources)).results
    return found.error_code or next(((it.value, it.config_source) for it in found.configs), None)


async def test_every_version_sets_and_deletes_a_retention(kafka):
    for version in range(3):
        assert await alter(kafka, {MS: "5000", "cleanup.policy": "delete"}, None, version) == 0
        assert await described(kafka) == ("5000", OWN)
        assert await alter(kafka, {}, None, version) == 0
        assert await described(kafka) == (WEEK, DEFAULT)
    for version in range(2):
        assert await alter(kafka, {MS: "-1"}, SET, version) == 0
        assert await alter(kafka, {"cleanup.policy": "delete"}, SET, version) == 0
        assert await described(kafka) == ("-1", OWN)
        assert await alter(kafka, {MS: None}, DELETE, version) == 0
        assert await described(kafka) == (WEEK, DEFAULT)
    for given, kept in ("0", "1"), (str(2**63 - 1), "-1"):
        assert await alter(kafka, {MS: given}, SET) == 0
        assert await described(kafka) == (kept, OWN)


async def test_what_is_refused_or_only_validated_changes_no_retention(kafka, mq):
    await mq.admin.update_topic("t", retention="1h")
    bad = [{MS: value} for value in ("-2", "1h", "", None, "9" * 30)]
    for configs in *bad, {MS: "5", BYTES: "100"}, {MS: "5", "cleanup.policy": "compact"}:
        assert (
            await create(kafka, configs) == await create(kafka, configs, validate_only=True) == 40
        )
        assert await alter(kafka, configs) == await alter(kafka, configs, SET) == 40
    assert await alter(kafka, {MS: "5"}, APPEND) == 40
    assert await alter(kafka, {MS: "5"}, name="missing") == 3
    assert await alter(kafka, {MS: "5"}, validate_only=True) == 0
    assert await create(kafka, {MS: "-1"}, validate_only=True) == 0
    assert (await described(kafka), await described(kafka, "new")) == (("3600000", OWN), 3)


async def test_a_log_without_a_size_limit_promises_none_to_any_topic(kafka):
    assert await described(kafka, key=BYTES) == ("-1", DEFAULT)
    assert await create(kafka, {BYTES: "-1"}) == await alter(kafka, {BYTES: "-1"}, SET) == 0


async def test_no_size_limit_is_promised_to_a_topic_that_follows_a_limited_log(empty_cluster, dial):
    await empty_cluster.add_namesrv()
    await empty_cluster.add_broker(retention_size="1GiB")
    kafka = await dial(await empty_cluster.add_gateway())
    assert await create(kafka, {}, "t") == 0
    assert await described(kafka, key=BYTES) is None
    assert await create(kafka, {BYTES: "-1"}) == await alter(kafka, {BYTES: "-1"}, SET) == 40
    assert await create(kafka, {MS: WEEK, BYTES: "-1"}) == 0
    assert await described(kafka, "new", BYTES) == ("-1", DEFAULT)


async def test_the_default_is_the_shortest_of_the_broker_groups(empty_cluster, dial):
    await empty_cluster.add_namesrv()
    await empty_cluster.add_broker(topic_retention="forever")
    await empty_cluster.add_broker(topic_retention="2h")
    kafka = await dial(await empty_cluster.add_gateway())
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=2)
        await mq.admin.create_topic("first", brokers=["broker-a"])
    assert await described(kafka) == ("7200000", DEFAULT)
    assert await described(kafka, "first") == ("-1", DEFAULT)


async def test_a_token_that_only_reads_cannot_change_a_retention(empty_cluster, tmp_path, dial):
    credentials = Credentials(tmp_path)
    token = credentials.token("team", consume=["t"])
    await credentials.start(empty_cluster)
    kafka = await dial(await empty_cluster.add_gateway())
    await kafka.log_in(token)
    async with connect(empty_cluster.address, **credentials.client()) as mq:
        await mq.admin.create_topic("t", retention="forever")
    assert await alter(kafka, {MS: "1"}, SET) == await alter(kafka, {}) == 29
    assert await described(kafka) == ("-1", OWN)


@pytest.mark.slow
async def test_a_group_refuses_what_it_would_not_keep(empty_cluster, dial):
    await LocalGroup.start(empty_cluster, 2, "async")
    kafka = await dial(await empty_cluster.add_gateway())

    async def takes_a_week():
        return await create(kafka, {MS: WEEK}, validate_only=True) == 0

    await eventually(takes_a_week)
    assert await create(kafka, {MS: WEEK}, "t") == 0
    assert await create(kafka, {MS: WEEK, BYTES: "-1"}, "unlimited") == 0
    for configs in {MS: "-1"}, {"min.insync.replicas": "2"}:
        for dry_run in True, False:
            assert await create(kafka, configs, validate_only=dry_run) == 40
            assert await alter(kafka, configs, SET, validate_only=dry_run) == 40
    assert await described(kafka) == (WEEK, OWN)
    assert await described(kafka, key=BYTES) == ("-1", DEFAULT)


@pytest.fixture
async def archived(empty_cluster):
    """Return a time between messages 19 and 20, of the 200 in "t". The log has under 64."""
    await empty_cluster.add_namesrv()
    broker = await empty_cluster.add_broker(**SMALL_LOG)
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=1, retention="forever")
        await send_numbered(mq, "t", range(20))
        await asyncio.sleep(0.01)
        between_ms = round(time.time() * 1000)
        await asyncio.sleep(0.01)
        await send_numbered(mq, "t", range(20, 200))
    await until_log_is_small(broker)
    return between_ms


def read_until_error(address, time_ms=None):
    """Return the offsets read, and the name of the first error. The end counts as one."""
    # A reset to the end is the default, and would show here as a skip.
    settings = {"bootstrap.servers": address, "group.id": "g", "enable.partition.eof": True}
    consumer = confluent.Consumer(settings)
    try:
        start = [confluent.TopicPartition("t", 0, time_ms or 0)]
        consumer.assign(consumer.offsets_for_times(start, 20) if time_ms else start)
        offsets = []
        while not (message := consumer.poll(20)).error():
            assert message.value() == body_of(message.offset())
            offsets.append(message.offset())
        return offsets, message.error().name()
    finally:
        consumer.close()


@pytest.mark.slow
async def test_a_consumer_reads_and_seeks_through_the_archive(archived, empty_cluster):
    address = (await empty_cluster.add_gateway()).address
    for time_ms, first in (None, 0), (archived, 20):
        read = await asyncio.to_thread(read_until_error, address, time_ms)
        assert read == ([*range(first, 200)], "_PARTITION_EOF")


@pytest.mark.slow
async def test_a_missing_object_is_an_error_and_no_skip(archived, empty_cluster, dial):
    broker = empty_cluster.broker
    await empty_cluster.stop(broker)
    for path in objects_in(broker.settings.data / "archive"):
        if body_of(20) in path.read_bytes():
            path.unlink()
    await empty_cluster.restart(broker)
    gateway = await empty_cluster.add_gateway()

    offsets, error = await asyncio.to_thread(read_until_error, gateway.address)
    assert (offsets, error) == ([*range(len(offsets))], "INVALID_MSG")
    assert len(offsets) <= 20
    topics = [{"name": "t", "partitions": [{"partition_index": 0, "timestamp": archived}]}]
    found = await (await dial(gateway)).ask(ListOffsetsRequest, topics=topics)
    assert found.topics[0].partitions[0].error_code == 2
