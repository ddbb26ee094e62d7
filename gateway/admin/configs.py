"""Settings in Kafka's terms. A setting that would not be kept is refused, and never ignored."""

from collections.abc import Mapping

from kafka.errors import InvalidConfigurationError, InvalidRequestError
from kafka.protocol.admin import (
    AlterConfigsRequest,
    AlterConfigsResponse,
    DescribeConfigsRequest,
    DescribeConfigsResponse,
    IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse,
)

from keelmq.client._admin.topics import TopicAdmin
from keelmq.gateway.admin import retention
from keelmq.gateway.admin.retention import RETENTION_BYTES, RETENTION_MS
from keelmq.gateway.caller import Caller
from keelmq.gateway.kafka.apis import Handlers, Request, Response
from keelmq.gateway.kafka.errors import Refusal, refusal_of
from keelmq.gateway.outcomes import outcome_of
from keelmq.protocol.commands.gateways import MAX_COMMIT_METADATA_BYTES
from keelmq.protocol.commands.topics import UpdateTopic
from keelmq.protocol.limits import (
    DEFAULT_TOPIC_QUEUES,
    MAX_BODY_BYTES,
    MAX_GROUP_MEMBERS,
    MAX_SESSION_TIMEOUT_MS,
    MIN_SESSION_TIMEOUT_MS,
)
from keelmq.protocol.retention import DEFAULT_RETENTION
from keelmq.protocol.text import safe_repr

_TOPIC = 2
_BROKER = 4
_TOPIC_SOURCE = 1
_DEFAULT_SOURCE = 5
_SET, _DELETE = 0, 1
_BOOLEAN, _STRING, _INT, _LONG, _LIST = 1, 2, 3, 5, 7
_TYPES = {
    "cleanup.policy": _LIST,
    "log.cleanup.policy": _LIST,
    RETENTION_BYTES: _LONG,
    RETENTION_MS: _LONG,
}

_TOPIC_CONFIGS = {
    "cleanup.policy": "delete",
    "compression.type": "producer",
    "max.message.bytes": str(MAX_BODY_BYTES),
    "message.timestamp.type": "CreateTime",
    "unclean.leader.election.enable": "false",
}
_BROKER_CONFIGS = {
    "compression.type": "producer",
    "delete.topic.enable": "true",
    "group.max.session.timeout.ms": str(MAX_SESSION_TIMEOUT_MS),
    "group.max.size": str(MAX_GROUP_MEMBERS),
    "group.min.session.timeout.ms": str(MIN_SESSION_TIMEOUT_MS),
    "log.cleanup.policy": "delete",
    "log.message.timestamp.type": "CreateTime",
    "message.max.bytes": str(MAX_BODY_BYTES),
    "num.partitions": str(DEFAULT_TOPIC_QUEUES),
    "offset.metadata.max.bytes": str(MAX_COMMIT_METADATA_BYTES),
}
# These only tune Kafka's files, and promise a client nothing.
_TUNING = {
    "index.interval.bytes",
    "preallocate",
    "segment.bytes",
    "segment.jitter.ms",
    "segment.ms",
}

_Result = DescribeConfigsResponse.DescribeConfigsResult


def check_topic_configs(configs: Mapping[str, str | None], in_sync: int) -> None:
    """Check a new topic's settings but its retention. A write is on `in_sync` replicas at least."""
    for name, value in configs.items():
        most = {"max.message.bytes": MAX_BODY_BYTES, "min.insync.replicas": in_sync}
        if name in most:
            if not (value and value.isdecimal() and len(value) < 20 and int(value) <= most[name]):
                raise InvalidConfigurationError(f"{name} may be at most {most[name]} here")
        elif name in _TOPIC_CONFIGS:
            if value != _TOPIC_CONFIGS[name]:
                raise InvalidConfigurationError(f"KeelMQ has only {name}={_TOPIC_CONFIGS[name]}")
        elif name not in (*_TUNING, RETENTION_MS, RETENTION_BYTES):
            raise InvalidConfigurationError(f"KeelMQ has no topic setting {safe_repr(name)}")


class ConfigHandlers:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._tenant = caller.tenant

    def handlers(self) -> Handlers:
        return {
            DescribeConfigsRequest: self._describe,
            AlterConfigsRequest: self._alter,
            IncrementalAlterConfigsRequest: self._alter,
        }

    async def _describe(self, request: Request) -> Response:
        results = []
        for resource in request.resources:
            found = await outcome_of(self._entries_of(resource))
            code, message = refusal_of(found) if isinstance(found, Exception) else Refusal()
            configs = [
                entry
                for entry in ([] if isinstance(found, Exception) else found)
                if not resource.configuration_keys or entry.name in resource.configuration_keys
            ]
            results.append(
                _Result(
                    error_code=code,
                    error_message=message,
                    resource_type=resource.resource_type,
                    resource_name=resource.resource_name,
                    configs=configs,
                )
            )
        return DescribeConfigsResponse(results=results)

    async def _entries_of(self, resource: Request) -> list[Response]:
        if resource.resource_type != _TOPIC:
            return [_entry(*config) for config in self._broker_configs(resource).items()]
        layout = await self._tenant.current_layout(resource.resource_name)
        configs = _TOPIC_CONFIGS | await retention.describe(self._tenant, layout)
        own = RETENTION_MS if layout.retention_ms != DEFAULT_RETENTION else None
        return [_entry(name, value, is_own=name == own) for name, value in configs.items()]

    def _broker_configs(self, resource: Request) -> dict[str, str]:
        name = resource.resource_name
        ids = [str(node.id) for node in self._caller.directory.nodes]
        if resource.resource_type != _BROKER or name not in ("", *ids):
            raise InvalidRequestError("only topics and brokers have settings, and this is neither")
        return _BROKER_CONFIGS | ({"broker.id": name} if name else {})

    async def _alter(self, request: Request) -> Response:
        is_incremental = isinstance(request, IncrementalAlterConfigsRequest)
        kind = IncrementalAlterConfigsResponse if is_incremental else AlterConfigsResponse
        responses = []
        for resource in request.resources:
            error = await outcome_of(
                self._alter_one(resource, is_incremental, dry_run=request.validate_only)
            )
            code, message = refusal_of(error) if error else Refusal()
            responses.append(
                kind.AlterConfigsResourceResponse(
                    error_code=code,
                    error_message=message,
                    resource_type=resource.resource_type,
                    resource_name=resource.resource_name,
                )
            )
        return kind(responses=responses)

    async def _alter_one(self, resource: Request, is_incremental: bool, *, dry_run: bool) -> None:
        """As in Kafka, a request that is not incremental deletes the settings that it omits."""
        wanted, deleted = _changes_in(resource, is_incremental)
        if resource.resource_type != _TOPIC:
            _check_unchanged(wanted, self._broker_configs(resource))
            return
        layout = await self._tenant.current_layout(resource.resource_name)
        retention_ms = None
        if RETENTION_MS in wanted:
            retention_ms = retention.parse(wanted.pop(RETENTION_MS))
        elif RETENTION_MS in deleted or not is_incremental:
            retention_ms = DEFAULT_RETENTION
        resulting_ms = layout.retention_ms if retention_ms is None else retention_ms
        await retention.check(self._tenant, layout.brokers, resulting_ms, wanted, dry_run=dry_run)
        wanted.pop(RETENTION_BYTES, None)
        _check_unchanged(wanted, _TOPIC_CONFIGS)
        if retention_ms is not None and not dry_run:
            update = UpdateTopic(name=layout.name, retention_ms=retention_ms)
            with retention.refused_as_config():
                await TopicAdmin(self._tenant.cluster).update(update)


def _changes_in(resource: Request, is_incremental: bool) -> tuple[dict[str, str | None], set[str]]:
    """Return the settings to set, and the names of those to delete."""
    if len({config.name for config in resource.configs}) < len(resource.configs):
        raise InvalidRequestError("a setting is named twice")
    wanted = {}
    deleted = set()
    for config in resource.configs:
        operation = config.config_operation if is_incremental else _SET
        if operation == _SET:
            wanted[config.name] = config.value
        elif operation == _DELETE:
            deleted.add(config.name)
        else:
            raise InvalidConfigurationError("a setting can only be set or deleted here")
    return wanted, deleted


def _check_unchanged(wanted: Mapping[str, str | None], holding: Mapping[str, str]) -> None:
    for name, value in wanted.items():
        if name not in holding or value != holding[name]:
            raise InvalidConfigurationError(
                f"only a topic's {RETENTION_MS} can change, and not {safe_repr(name)}"
            )


def _type_of(name: str, value: str) -> int:
    plain = _INT if value.isdecimal() else _BOOLEAN if value in ("true", "false") else _STRING
    return _TYPES.get(name, plain)


def _entry(name: str, value: str, *, is_own: bool = False) -> Response:
    return _Result.DescribeConfigsResourceResult(
        name=name,
        value=value,
        read_only=name != RETENTION_MS,
        config_source=_TOPIC_SOURCE if is_own else _DEFAULT_SOURCE,
        config_type=_type_of(name, value),
        is_default=not is_own,
        synonyms=[],
        documentation=None,
    )
