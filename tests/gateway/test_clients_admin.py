"""Stock clients' admin calls, and what they are told of the things that KeelMQ lacks."""

import confluent_kafka as confluent
import pytest
from aiokafka import AIOKafkaProducer
from aiokafka import admin as aio_admin
from aiokafka import errors as aio_errors
from confluent_kafka import admin as confluent_admin
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition, errors
from kafka import admin as kafka_admin

from keelmq.client.blocking import connect
from support.waiting import eventually_blocking

pytestmark = [pytest.mark.slow, pytest.mark.timeout(60)]

COMPACT = {"cleanup.policy": "compact"}
WEEK_MS = "604800000"


@pytest.fixture
def sdk(processes):
    """Group "g" has read one of the three messages in "t"."""
    processes.broker()
    with connect(processes.address) as mq:
        mq.admin.create_topic("t", queues=1)
        for _ in range(3):
            mq.producer().send("t", b"x")
        mq.admin.reset_group("g", 1, topic="t")
        yield mq.admin


@pytest.fixture
def address(processes, sdk):
    return processes.gateway().address


def sizes(sdk):
    return {topic.name: topic.queues for topic in sdk.list_topics()}


def only(futures):
    (future,) = futures.values()
    return future.result(20)


def refusal(call):
    with pytest.raises(confluent.KafkaException) as caught:
        call()
    return caught.value.args[0].name()


def test_confluent_administers(address, sdk):
    admin = confluent_admin.AdminClient({"bootstrap.servers": address})
    only(admin.create_topics([confluent_admin.NewTopic("new", 2)]))
    only(admin.create_partitions([confluent_admin.NewPartitions("new", 3)]))
    assert sizes(sdk) == {"t": 1, "new": 3}
    assert set(admin.list_topics(timeout=20).topics) == {"t", "new"}
    assert len(only(admin.describe_topics(confluent.TopicCollection(["new"]))).partitions) == 3
    assert len(admin.describe_cluster().result(20).nodes) == 1
    configs = only(admin.describe_configs([confluent_admin.ConfigResource("topic", "t")]))
    assert configs["cleanup.policy"].value == "delete"
    latest = {confluent.TopicPartition("t", 0): confluent_admin.OffsetSpec.latest()}
    assert only(admin.list_offsets(latest)).offset == 3
    only(admin.delete_topics(["new"]))
    assert sizes(sdk) == {"t": 1}

    assert [it.group_id for it in admin.list_consumer_groups().result(20).valid] == ["g"]
    assert only(admin.describe_consumer_groups(["g"])).state.name == "EMPTY"
    found = only(admin.list_consumer_group_offsets([confluent.ConsumerGroupTopicPartitions("g")]))
    assert [(it.topic, it.offset) for it in found.topic_partitions] == [("t", 1)]
    moved = confluent.ConsumerGroupTopicPartitions("g", [confluent.TopicPartition("t", 0, 3)])
    only(admin.alter_consumer_group_offsets([moved]))
    assert sdk.describe_group("g").lag == 0
    only(admin.delete_consumer_groups(["g"]))
    assert sdk.list_groups() == []


def test_confluent_sets_a_retention(address):
    admin = confluent_admin.AdminClient({"bootstrap.servers": address})

    def retention():
        found = only(admin.describe_configs([confluent_admin.ConfigResource("topic", "new")]))
        entry = found["retention.ms"]
        return entry.value, confluent_admin.ConfigSource(entry.source).name

    def change(name, value, operation):
        operation = confluent_admin.AlterConfigOpType[operation]
        entry = confluent_admin.ConfigEntry(name, value, incremental_operation=operation)
        resource = confluent_admin.ConfigResource("topic", "new", incremental_configs=[entry])
        only(admin.incremental_alter_configs([resource]))

    only(admin.create_topics([confluent_admin.NewTopic("new", 1, config={"retention.ms": "-1"})]))
    assert retention() == ("-1", "DYNAMIC_TOPIC_CONFIG")
    change("retention.ms", "60000", "SET")
    assert refusal(lambda: change("cleanup.policy", "compact", "SET")) == "INVALID_CONFIG"
    assert retention() == ("60000", "DYNAMIC_TOPIC_CONFIG")
    change("retention.ms", None, "DELETE")
    assert retention() == (WEEK_MS, "DEFAULT_CONFIG")


@pytest.mark.parametrize("incremental", [True, False])
def test_kafka_python_sets_a_retention(address, incremental):
    def topic(configs=None):
        return [kafka_admin.ConfigResource("topic", "new", configs)]

    def retention():
        entry = admin.describe_configs(topic(), config_filter="all")["topic"]["new"]["retention.ms"]
        return entry["value"], entry["config_source"]

    with KafkaAdminClient(bootstrap_servers=address) as admin:
        admin.create_topics({"new": {"num_partitions": 1, "configs": {"retention.ms": "60000"}}})
        assert retention() == ("60000", "DYNAMIC_TOPIC_CONFIG")
        admin.alter_configs(topic({"retention.ms": "-1"}), incremental=incremental)
        assert retention() == ("-1", "DYNAMIC_TOPIC_CONFIG")
        admin.reset_configs(topic(["retention.ms"]), incremental=incremental)
        assert retention() == (WEEK_MS, "DEFAULT_CONFIG")


def test_confluent_is_told_what_is_missing(address):
    settings = {"bootstrap.servers": address}
    admin = confluent_admin.AdminClient(settings)
    compacted = confluent_admin.NewTopic("new", 1, config=COMPACT)
    assert refusal(lambda: only(admin.create_topics([compacted]))) == "INVALID_CONFIG"
    # librdkafka drops the error of a DescribeAcls, and returns no ACLs.
    acl = confluent_admin.AclBinding("topic", "t", "literal", "User:a", "*", "read", "allow")
    assert refusal(lambda: only(admin.create_acls([acl]))) == "SECURITY_DISABLED"
    producer = confluent.Producer(settings | {"transactional.id": "x"})
    assert (
        refusal(lambda: producer.init_transactions(20)) == "TRANSACTIONAL_ID_AUTHORIZATION_FAILED"
    )

    consumer = confluent.Consumer(settings | {"group.id": "g", "group.protocol": "consumer"})
    try:
        consumer.subscribe(["t"])
        assert "not supported" in eventually_blocking(lambda: error_of(consumer))
    finally:
        consumer.close()


def error_of(consumer):
    message = consumer.poll(0.1)
    return message is not None and str(message.error())


def test_kafka_python_administers_and_is_told_what_is_missing(address, sdk):
    with KafkaAdminClient(bootstrap_servers=address) as admin:
        admin.create_topics({"new": {"num_partitions": 2}})
        admin.create_partitions({"new": 3})
        assert sizes(sdk) == {"t": 1, "new": 3}
        assert sorted(admin.list_topics()) == ["new", "t"]
        assert len(admin.describe_cluster()["brokers"]) == 1
        admin.delete_topics(["new"])
        assert [it["group_id"] for it in admin.list_groups()] == ["g"]
        assert admin.describe_groups(["g"])["g"]["group_state"] == "Empty"
        assert admin.list_group_offsets("g")["g"][TopicPartition("t", 0)].offset == 1
        admin.delete_groups(["g"])
        assert (sizes(sdk), sdk.list_groups()) == ({"t": 1}, [])

        with pytest.raises(errors.InvalidConfigurationError):
            admin.create_topics({"new": {"configs": COMPACT}})
        any_acl = kafka_admin.ACLFilter(
            None,
            "*",
            kafka_admin.ACLOperation.ANY,
            kafka_admin.ACLPermissionType.ANY,
            kafka_admin.ResourcePattern(kafka_admin.ResourceType.TOPIC, "t"),
        )
        with pytest.raises(errors.SecurityDisabledError):
            admin.describe_acls(any_acl)
    producer = KafkaProducer(bootstrap_servers=address, transactional_id="x")
    try:
        with pytest.raises(errors.TransactionalIdAuthorizationFailedError):
            producer.init_transactions()
    finally:
        producer.close(timeout=1)


async def test_aiokafka_administers_and_is_told_what_is_missing(address):
    admin = aio_admin.AIOKafkaAdminClient(bootstrap_servers=address)
    await admin.start()
    try:
        await admin.create_topics([aio_admin.NewTopic("new", 2, 1)])
        await admin.create_partitions({"new": aio_admin.NewPartitions(3)})
        assert len((await admin.describe_topics(["new"]))[0]["partitions"]) == 3
        await admin.delete_topics(["new"])
        assert await admin.list_topics() == ["t"]
        assert await admin.list_consumer_groups() == [("g", "consumer")]
        (described,) = await admin.describe_consumer_groups(["g"])
        assert described.groups[0][:3] == (0, "g", "Empty")
        assert [it.offset for it in (await admin.list_consumer_group_offsets("g")).values()] == [1]
        refused = await admin.create_topics([aio_admin.NewTopic("new", 1, 1, None, COMPACT)])
        assert refused.topic_errors[0][1] == aio_errors.InvalidConfigurationError.errno
    finally:
        await admin.close()
    producer = AIOKafkaProducer(bootstrap_servers=address, transactional_id="x")
    try:
        with pytest.raises(aio_errors.TransactionalIdAuthorizationFailed):
            await producer.start()
    finally:
        await producer.stop()
