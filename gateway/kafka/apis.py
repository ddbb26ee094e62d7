"""The requests and versions that the gateway serves. docs/kafka.md has the same table."""

from collections.abc import Awaitable, Callable
from typing import Any

from kafka.protocol import admin, consumer, metadata, producer, sasl

from keelmq.gateway.kafka.new_groups import ConsumerGroupHeartbeatRequest

# kafka-python makes its classes from Kafka's schemas at run time, so they have no static types.
Request = Any
Response = Any
Handlers = dict[type, Callable[[Request], Awaitable[Response]]]

# Each is served from version 0 up. Most stop short of the versions that name topics by their ids.
LATEST_VERSIONS: dict[Any, int] = {
    producer.ProduceRequest: 9,
    consumer.FetchRequest: 12,
    consumer.ListOffsetsRequest: 6,
    metadata.MetadataRequest: 11,
    consumer.OffsetCommitRequest: 8,
    consumer.OffsetFetchRequest: 7,
    metadata.FindCoordinatorRequest: 3,
    consumer.JoinGroupRequest: 9,
    consumer.HeartbeatRequest: 4,
    consumer.LeaveGroupRequest: 5,
    consumer.SyncGroupRequest: 5,
    admin.DescribeGroupsRequest: 5,
    admin.ListGroupsRequest: 4,
    sasl.SaslHandshakeRequest: 1,
    metadata.ApiVersionsRequest: 4,
    admin.CreateTopicsRequest: 7,
    admin.DeleteTopicsRequest: 6,
    producer.InitProducerIdRequest: 4,
    admin.DescribeAclsRequest: 2,
    admin.CreateAclsRequest: 2,
    admin.DeleteAclsRequest: 2,
    admin.DescribeConfigsRequest: 4,
    admin.AlterConfigsRequest: 2,
    admin.IncrementalAlterConfigsRequest: 1,
    sasl.SaslAuthenticateRequest: 2,
    admin.CreatePartitionsRequest: 3,
    admin.DeleteGroupsRequest: 2,
    admin.DescribeClusterRequest: 2,
    ConsumerGroupHeartbeatRequest: 1,
}
REQUESTS_BY_KEY = {request.API_KEY: request for request in LATEST_VERSIONS}


def name_of(kind: type) -> str:
    return kind.__name__.removesuffix("Request")


def api_versions(error_code: int = 0) -> Response:
    reply = metadata.ApiVersionsResponse
    listed = [
        reply.ApiVersion(api_key=request.API_KEY, min_version=0, max_version=latest)
        for request, latest in LATEST_VERSIONS.items()
    ]
    return reply(error_code=error_code, api_keys=listed)
