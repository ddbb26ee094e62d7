"""Settings in Kafka's terms. A setting that would not be kept is refused, and never ignored."""

from collections.abc import Mapping

from kafka.errors import InvalidConfigurationError, InvalidRequestError
from kafka.protocol.admin import DescribeConfigsRequest, DescribeConfigsResponse

from keelmq.gateway.caller import Caller
from keelmq.gateway.kafka.apis import Handlers, Request, Response
from keelmq.gateway.kafka.errors import Refusal, refusal_of
from keelmq.gateway.outcomes import outcome_of
from keelmq.protocol.commands.gateways import MAX_COMMIT_METADATA_BYTES
from keelmq.protocol.limits import (
    DEFAULT_TOPIC_QUEUES,
    MAX_BODY_BYTES,
    MAX_GROUP_MEMBERS,
    MAX_SESSION_TIMEOUT_MS,
    MIN_SESSION_TIMEOUT_MS,
)
from keelmq.protocol.text import safe_repr

_TOPIC = 2
_BROKER = 4
_DEFAULT_SOURCE = 5
_BOOLEAN, _STRING, _INT, _LONG, _LIST = 1, 2, 3, 5, 7
_TYPES = {"cleanup.policy": _LIST, "log.cleanup.policy": _LIST, "retention.bytes": _LONG}

_TOPIC_CONFIGS = {
    "cleanup.policy": "delete",
    "compression.type": "producer",
    "max.message.bytes": str(MAX_BODY_BYTES),
    "message.timestamp.type": "CreateTime",
    "retention.bytes": "-1",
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


def check_topic_configs(configs: Mapping[str, str | None], replicas: int) -> None:
    for name, value in configs.items():
        # A write is on a majority of a Raft group.
        most = {"max.message.bytes": MAX_BODY_BYTES, "min.insync.replicas": replicas // 2 + 1}
        if name in most:
            if not (value and value.isdecimal() and len(value) < 20 and int(value) <= most[name]):
                raise InvalidConfigurationError(f"{name} may be at most {most[name]} here")
        elif name in _TOPIC_CONFIGS:
            if value != _TOPIC_CONFIGS[name]:
                raise InvalidConfigurationError(f"KeelMQ has only {name}={_TOPIC_CONFIGS[name]}")
        elif name not in _TUNING:
            raise InvalidConfigurationError(f"KeelMQ has no topic setting {safe_repr(name)}")


class ConfigHandlers:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def handlers(self) -> Handlers:
        return {DescribeConfigsRequest: self._describe}

    async def _describe(self, request: Request) -> Response:
        results = []
        for resource in request.resources:
            found = await outcome_of(self._configs_of(resource))
            code, message = refusal_of(found) if isinstance(found, Exception) else Refusal()
            configs = [
                _entry(name, value)
                for name, value in ({} if isinstance(found, Exception) else found).items()
                if not resource.configuration_keys or name in resource.configuration_keys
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

    async def _configs_of(self, resource: Request) -> dict[str, str]:
        name = resource.resource_name
        if resource.resource_type == _TOPIC:
            await self._caller.tenant.current_layout(name)
            return _TOPIC_CONFIGS
        ids = [str(node.id) for node in self._caller.directory.nodes]
        if resource.resource_type != _BROKER or name not in ("", *ids):
            raise InvalidRequestError("only topics and brokers have settings, and this is neither")
        return _BROKER_CONFIGS | ({"broker.id": name} if name else {})


def _type_of(name: str, value: str) -> int:
    plain = _INT if value.isdecimal() else _BOOLEAN if value in ("true", "false") else _STRING
    return _TYPES.get(name, plain)


def _entry(name: str, value: str) -> Response:
    return _Result.DescribeConfigsResourceResult(
        name=name,
        value=value,
        read_only=True,
        config_source=_DEFAULT_SOURCE,
        config_type=_type_of(name, value),
        is_default=True,
        synonyms=[],
        documentation=None,
    )
