"""A member of a Kafka group that takes one step at a time, over a `KafkaClient`."""

from kafka.protocol import admin, consumer
from kafka.protocol.consumer.metadata import (
    ConsumerProtocolAssignment,
    ConsumerProtocolSubscription,
)
from kafka.protocol.metadata import FindCoordinatorRequest

from support.kafka_wire import build
from support.waiting import eventually

# Kafka's error codes, from its protocol guide.
OFFSET_OUT_OF_RANGE = 1
UNKNOWN_TOPIC = 3
METADATA_TOO_LARGE = 12
LOADING = 14
NOT_COORDINATOR = 16
ILLEGAL_GENERATION = 22
INCONSISTENT_PROTOCOL = 23
INVALID_GROUP = 24
UNKNOWN_MEMBER = 25
INVALID_SESSION_TIMEOUT = 26
REBALANCING = 27
TOPIC_DENIED = 29
GROUP_DENIED = 30
INVALID_REQUEST = 42
NON_EMPTY_GROUP = 68
GROUP_NOT_FOUND = 69
MEMBER_ID_REQUIRED = 79
GROUP_FULL = 81
FENCED_INSTANCE = 82


def subscription(*topics):
    return bytes(ConsumerProtocolSubscription(version=0, topics=[*topics], user_data=b"").encode())


def assignment(*partitions, topic="t"):
    listed = [(topic, [*partitions])]
    made = ConsumerProtocolAssignment(version=0, assigned_partitions=listed, user_data=b"")
    return bytes(made.encode())


class Member:
    """Until it has joined, it commits as a client that is outside the group."""

    def __init__(self, client, group="g", *, instance=None, protocols=None, **timeouts):
        self.client = client
        self.group = group
        self.instance = instance
        self.protocols = protocols or {"range": subscription("t")}
        self.timeouts = {"session_timeout_ms": 30_000, "rebalance_timeout_ms": 30_000} | timeouts
        self.id = ""
        self.generation = -1

    def send_join(self, version=None):
        request = build(
            consumer.JoinGroupRequest,
            protocol_type="consumer",
            protocols=[{"name": name, "metadata": data} for name, data in self.protocols.items()],
            **self._names() | self.timeouts,
        )
        self.client.send(request, version)

    async def joined(self):
        response = await self.client.receive()
        if response.error_code in (0, MEMBER_ID_REQUIRED):
            self.id = response.member_id
            self.generation = response.generation_id
        return response

    async def join(self, version=None):
        self.send_join(version)
        response = await self.joined()
        return await self.join(version) if response.error_code == MEMBER_ID_REQUIRED else response

    def send_sync(self, assignments=None, version=None):
        listed = [{"member_id": it.id, "assignment": to} for it, to in (assignments or {}).items()]
        fields = {"generation_id": self.generation, "assignments": listed, **self._names()}
        self.client.send(build(consumer.SyncGroupRequest, **fields), version)

    async def sync(self, assignments=None, version=None):
        self.send_sync(assignments, version)
        return await self.client.receive()

    async def settle(self):
        """Become the only member, with both partitions of "t"."""

        async def has_joined():
            self.forget()
            assert (await self.join()).error_code == 0
            return True

        await eventually(has_joined)
        assert (await self.sync({self: assignment(0, 1)})).error_code == 0
        return self

    def forget(self):
        self.id = ""
        self.generation = -1

    async def heartbeat(self, version=None):
        fields = {"generation_id": self.generation, **self._names()}
        return (await self.client.ask(consumer.HeartbeatRequest, version, **fields)).error_code

    async def until_told(self, code):
        async def is_told():
            assert await self.heartbeat() == code
            return True

        await eventually(is_told)

    async def leave(self, version=5):
        me = {"member_id": self.id, "group_instance_id": self.instance}
        who = {"members": [me]} if version >= 3 else {"member_id": self.id}
        kind = consumer.LeaveGroupRequest
        response = await self.client.ask(kind, version, group_id=self.group, **who)
        return response.error_code or (response.members[0].error_code if version >= 3 else 0)

    async def commit(self, offsets, version=None, *, topic="t", metadata=""):
        """Return each partition's error code."""
        partitions = [
            {"partition_index": index, "committed_offset": offset, "committed_metadata": metadata}
            for index, offset in offsets.items()
        ]
        response = await self.client.ask(
            consumer.OffsetCommitRequest,
            version,
            generation_id_or_member_epoch=self.generation,
            topics=[{"name": topic, "partitions": partitions}],
            **self._names(),
        )
        return [partition.error_code for partition in response.topics[0].partitions]

    async def fetch(self, partitions=(0, 1), version=None, *, topic="t"):
        """Return each partition's response."""
        topics = [{"name": topic, "partition_indexes": [*partitions]}]
        kind = consumer.OffsetFetchRequest
        response = await self.client.ask(kind, version, group_id=self.group, topics=topics)
        return [partition for topic in response.topics for partition in topic.partitions]

    async def offsets(self, partitions=(0, 1), **options):
        found = await self.fetch(partitions, **options)
        assert [partition.error_code for partition in found] == [0] * len(partitions)
        return [partition.committed_offset for partition in found]

    def _names(self):
        return {"group_id": self.group, "member_id": self.id, "group_instance_id": self.instance}


async def describe(client, group="g", version=None):
    return (await client.ask(admin.DescribeGroupsRequest, version, groups=[group])).groups[0]


async def delete(client, group="g", version=None):
    response = await client.ask(admin.DeleteGroupsRequest, version, groups_names=[group])
    return response.results[0].error_code


async def coordinator_address(client, group="g", version=None):
    found = await client.ask(FindCoordinatorRequest, version, key=group)
    assert found.error_code == 0
    return f"{found.host}:{found.port}"
