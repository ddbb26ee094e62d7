"""`CreateTopics`, `CreatePartitions` and `DeleteTopics`."""

from uuid import UUID

from kafka.errors import (
    InvalidPartitionsError,
    InvalidReplicationAssignmentError,
    InvalidReplicationFactorError,
    TopicAlreadyExistsError,
    UnknownTopicIdError,
)
from kafka.protocol.admin import (
    CreatePartitionsRequest,
    CreatePartitionsResponse,
    CreateTopicsRequest,
    CreateTopicsResponse,
    DeleteTopicsRequest,
    DeleteTopicsResponse,
)

from keelmq.client._admin.topics import TopicAdmin
from keelmq.gateway.admin import retention
from keelmq.gateway.admin.configs import check_topic_configs
from keelmq.gateway.admin.metadata import uuid_of
from keelmq.gateway.kafka.apis import Handlers, Request, Response
from keelmq.gateway.kafka.errors import Refusal, refusal_of
from keelmq.gateway.outcomes import outcome_of
from keelmq.gateway.tenants import Tenant, check_topic_name
from keelmq.protocol.commands.cluster import GetStatus
from keelmq.protocol.commands.topics import CreateTopic
from keelmq.protocol.errors import UnknownTopic
from keelmq.protocol.limits import DEFAULT_TOPIC_QUEUES, MAX_TOPIC_QUEUES
from keelmq.protocol.retention import DEFAULT_RETENTION

_DEFAULT = -1  # This is how a client leaves a number to the cluster.

_Created = CreateTopicsResponse.CreatableTopicResult


class TopicHandlers:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant

    def handlers(self) -> Handlers:
        return {
            CreateTopicsRequest: self._create,
            CreatePartitionsRequest: self._grow,
            DeleteTopicsRequest: self._delete,
        }

    async def _create(self, request: Request) -> Response:
        results = []
        for topic in request.topics:
            result = await outcome_of(self._create_one(topic, dry_run=request.validate_only))
            if isinstance(result, Exception):
                code, message = refusal_of(result)
                result = _Created(
                    name=topic.name, error_code=code, error_message=message, configs=None
                )
            results.append(result)
        return CreateTopicsResponse(topics=results)

    async def _create_one(self, topic: Request, *, dry_run: bool) -> Response:
        name = check_topic_name(topic.name)
        _check_unassigned(topic.assignments)
        queues = DEFAULT_TOPIC_QUEUES if topic.num_partitions == _DEFAULT else topic.num_partitions
        if not 1 <= queues <= MAX_TOPIC_QUEUES:
            raise InvalidPartitionsError(f"a topic has 1 to {MAX_TOPIC_QUEUES} partitions")
        existing = await outcome_of(self._tenant.current_layout(name))
        if not isinstance(existing, Exception):
            raise TopicAlreadyExistsError(f"topic {name!r} exists")
        if not isinstance(existing, UnknownTopic):
            raise existing
        status = await self._tenant.cluster.call_catalog(GetStatus(), what="count the replicas")
        replicas = len(status.members)
        if topic.replication_factor != _DEFAULT and not 1 <= topic.replication_factor <= replicas:
            raise InvalidReplicationFactorError(
                f"the cluster keeps {replicas} of each message: ask for at most that, or for -1"
            )
        configs = {config.name: config.value for config in topic.configs}
        check_topic_configs(configs, _least_copies(status))
        retention_ms = await self._checked_retention(configs, dry_run=dry_run)
        result = _Created(
            name=name,
            error_message=None,
            num_partitions=queues,
            replication_factor=replicas,
            configs=[],
        )
        if not dry_run:
            creation = CreateTopic(name=name, queues=queues, retention_ms=retention_ms or None)
            with retention.refused_as_config():
                await TopicAdmin(self._tenant.cluster).create(creation)
            result.topic_id = uuid_of(await self._tenant.layout(name, ()))
        return result

    async def _checked_retention(self, configs: dict[str, str | None], *, dry_run: bool) -> int:
        retention_ms = DEFAULT_RETENTION
        if retention.RETENTION_MS in configs:
            retention_ms = retention.parse(configs[retention.RETENTION_MS])
        routes = self._tenant.cluster.routes.listed.values()
        takers = [route.name for route in routes if route.leader and not route.read_only]
        await retention.check(self._tenant, takers, retention_ms, configs, dry_run=dry_run)
        return retention_ms

    async def _grow(self, request: Request) -> Response:
        results = []
        for topic in request.topics:
            error = await outcome_of(self._grow_one(topic, dry_run=request.validate_only))
            code, message = refusal_of(error) if error else Refusal()
            results.append(
                CreatePartitionsResponse.CreatePartitionsTopicResult(
                    name=topic.name, error_code=code, error_message=message
                )
            )
        return CreatePartitionsResponse(results=results)

    async def _grow_one(self, topic: Request, *, dry_run: bool) -> None:
        _check_unassigned(topic.assignments)
        layout = await self._tenant.current_layout(topic.name)
        if not layout.queues < topic.count <= MAX_TOPIC_QUEUES:
            raise InvalidPartitionsError(
                f"topic {layout.name!r} has {layout.queues} partitions, and can only grow, up to "
                f"{MAX_TOPIC_QUEUES}"
            )
        if not dry_run:
            await self._tenant.admin.update_topic(layout.name, queues=topic.count)

    async def _delete(self, request: Request) -> Response:
        results = []
        if request.version < 6:
            asked = [(name, None) for name in request.topic_names]
        else:
            asked = [(topic.name, topic.topic_id) for topic in request.topics]
        for name, topic_id in asked:
            found = await outcome_of(self._delete_one(name, topic_id))
            error = found if isinstance(found, Exception) else None
            code, message = refusal_of(error) if error else Refusal()
            results.append(
                DeleteTopicsResponse.DeletableTopicResult(
                    name=name if error else found,
                    topic_id=topic_id,
                    error_code=code,
                    error_message=message,
                )
            )
        return DeleteTopicsResponse(responses=results)

    async def _delete_one(self, name: str | None, topic_id: UUID | None) -> str:
        """Return the name of the topic, which a client may have given by its id."""
        if name is None:
            layouts = await self._tenant.all_layouts()
            name = next((it.name for it in layouts if uuid_of(it) == topic_id), None)
            if name is None:
                raise UnknownTopicIdError(f"no topic has the id {topic_id}")
        await self._tenant.admin.delete_topic(check_topic_name(name))
        return name


def _least_copies(status: GetStatus.Reply) -> int:
    """Tell on how many replicas an acknowledged write is sure to be."""
    if status.mode == "raft":
        return len(status.members) // 2 + 1
    return status.min_in_sync if status.mode == "sync" else 1


def _check_unassigned(assignments: list[Request] | None) -> None:
    if assignments:
        raise InvalidReplicationAssignmentError("the cluster places partitions: assign none")
