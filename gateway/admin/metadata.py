"""`Metadata` and `DescribeCluster`."""

import asyncio
from functools import partial
from typing import Any
from uuid import UUID

from kafka.errors import MismatchedEndpointTypeError
from kafka.protocol.admin import DescribeClusterRequest, DescribeClusterResponse
from kafka.protocol.metadata import MetadataRequest, MetadataResponse

from keelmq.gateway.caller import Caller
from keelmq.gateway.kafka.apis import Handlers, Request, Response
from keelmq.gateway.kafka.errors import refusal_of
from keelmq.gateway.outcomes import outcomes_of
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import DeadlineExceeded, Unavailable
from keelmq.protocol.names import DEFAULT_CLUSTER
from keelmq.protocol.rpc.pacing import Pacer

_BROKERS_ENDPOINT = 1
_SLICE_S = 0.005
_CATALOG_TIMEOUT_S = 1.0

_Topic = MetadataResponse.MetadataResponseTopic


def uuid_of(layout: TopicLayout) -> UUID:
    return UUID(int=layout.topic_id)


class MetadataHandlers:
    """A gateway is a partition's only replica to Kafka's clients, since brokers have the copies."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._tenant = caller.tenant
        self._directory = caller.directory

    def handlers(self) -> Handlers:
        return {MetadataRequest: self._metadata, DescribeClusterRequest: self._describe_cluster}

    async def _metadata(self, request: Request) -> Response:
        found: dict[str, TopicLayout | Exception]
        if request.topics is None or (request.version == 0 and not request.topics):
            found = {layout.name: layout for layout in await self._all_layouts()}
        else:
            names = list(dict.fromkeys(topic.name or "" for topic in request.topics))
            find = partial(
                self._tenant.current_layout, auto_create=request.allow_auto_topic_creation
            )
            found = dict(zip(names, await outcomes_of(find, names), strict=True))
        topics = []
        pacer = Pacer(_SLICE_S)
        for name, layout in found.items():
            await pacer.yield_if_due()
            topics.append(self._topic(name, layout))
        brokers = [
            MetadataResponse.MetadataResponseBroker(node_id=node.id, **self._caller.place_of(node))
            for node in self._directory.nodes
        ]
        return MetadataResponse(brokers=brokers, topics=topics, **self._cluster_fields())

    async def _all_layouts(self) -> list[TopicLayout]:
        """Some clients cannot start without this, so the last listing outlasts the catalog."""
        routes = self._tenant.cluster.routes
        try:
            async with asyncio.timeout(_CATALOG_TIMEOUT_S if routes.listing.layouts else None):
                return await self._tenant.all_layouts()
        except TimeoutError:
            return [*routes.listing.layouts, *routes.layouts.values()]

    def _topic(self, name: str, layout: TopicLayout | Exception) -> Response:
        if isinstance(layout, Exception):
            # Clients ask again after this error, and give up after a timeout.
            error = Unavailable(str(layout)) if isinstance(layout, DeadlineExceeded) else layout
            return _Topic(name=name, error_code=refusal_of(error).code, partitions=[])
        leaders = [[node.id] for node in self._directory.ranked(name)]
        partitions = []
        for index in range(layout.queues):
            replicas = leaders[index % len(leaders)]
            partitions.append(
                _Topic.MetadataResponsePartition(
                    error_code=0,
                    partition_index=index,
                    leader_id=replicas[0],
                    leader_epoch=-1,
                    replica_nodes=replicas,
                    isr_nodes=replicas,
                    offline_replicas=[],
                )
            )
        return _Topic(name=name, topic_id=uuid_of(layout), partitions=partitions)

    async def _describe_cluster(self, request: Request) -> Response:
        if request.endpoint_type != _BROKERS_ENDPOINT:
            return DescribeClusterResponse(error_code=MismatchedEndpointTypeError.errno, brokers=[])
        brokers = [
            DescribeClusterResponse.DescribeClusterBroker(
                broker_id=node.id, **self._caller.place_of(node)
            )
            for node in self._directory.nodes
        ]
        return DescribeClusterResponse(brokers=brokers, **self._cluster_fields())

    def _cluster_fields(self) -> dict[str, Any]:
        """Any gateway can do a controller's work, and this one is known to be up."""
        name = self._tenant.cluster.routes.cluster or DEFAULT_CLUSTER
        return {"cluster_id": f"keelmq-{name}", "controller_id": self._directory.me.id}
