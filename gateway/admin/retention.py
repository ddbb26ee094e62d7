"""A topic's retention, as Kafka's `retention.ms` and `retention.bytes`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from kafka.errors import InvalidConfigurationError

from keelmq.gateway.tenants import Tenant
from keelmq.protocol.commands.topics import GetRetention, TopicLayout
from keelmq.protocol.errors import InvalidArgument, Unavailable
from keelmq.protocol.retention import DEFAULT_RETENTION, FOREVER
from keelmq.protocol.text import safe_repr

RETENTION_MS = "retention.ms"
RETENTION_BYTES = "retention.bytes"
_UNLIMITED = "-1"
_LONGEST_MS = 10**15


def parse(value: str | None) -> int:
    if value == _UNLIMITED:
        return FOREVER
    if not (value and value.isdecimal() and len(value) < 20):
        raise InvalidConfigurationError(
            f"{RETENTION_MS} is a number of milliseconds, or -1, and not {safe_repr(value)}"
        )
    # Some tools write the largest number for "forever". To a broker, 0 would mean the default.
    return FOREVER if int(value) > _LONGEST_MS else max(int(value), 1)


async def describe(tenant: Tenant, layout: TopicLayout) -> dict[str, str]:
    """Tell the shortest time for which any of the topic's broker groups keeps it.

    `retention.bytes` is left out where the log's size limit applies, since all topics share that.
    """
    request = GetRetention(topic_id=layout.topic_id)
    replies = [await tenant.call(name, request, layout) for name in layout.brokers]
    times_ms = [layout.retention_ms or it.retention_ms or it.log_retention_ms for it in replies]
    shortest_ms = min((ms for ms in times_ms if ms != FOREVER), default=FOREVER)
    configs = {RETENTION_MS: str(shortest_ms)}
    if all(_has_no_size_limit(it, layout.retention_ms or it.retention_ms) for it in replies):
        configs[RETENTION_BYTES] = _UNLIMITED
    return configs


async def check(
    tenant: Tenant,
    broker_groups: Sequence[str],
    retention_ms: int,
    configs: Mapping[str, str | None],
    *,
    dry_run: bool,
) -> None:
    """Refuse what these broker groups would not keep. The catalog checks a real change's time."""
    if RETENTION_BYTES in configs:
        if configs[RETENTION_BYTES] != _UNLIMITED:
            raise InvalidConfigurationError(
                f"{RETENTION_BYTES} can only be -1: all topics share the brokers' --retention-size"
            )
        for name in broker_groups:
            reply = await tenant.call(name, GetRetention(topic_id=None))
            if not _has_no_size_limit(reply, retention_ms):
                raise InvalidConfigurationError(
                    f"broker group {name!r} has a --retention-size, so a {RETENTION_BYTES} of -1 "
                    f"needs a {RETENTION_MS} and an archive"
                )
    if dry_run and retention_ms != DEFAULT_RETENTION:
        longest_ms = _longest_ms(tenant, broker_groups)
        if longest_ms != FOREVER and not 0 < retention_ms <= longest_ms:
            raise InvalidConfigurationError(
                f"a broker group has no archive, so {RETENTION_MS} may be at most {longest_ms}"
            )


@contextmanager
def refused_as_config() -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise InvalidConfigurationError(str(error)) from None


def _has_no_size_limit(reply: GetRetention.Reply, retention_ms: int) -> bool:
    outlives_log = reply.has_archive and retention_ms != DEFAULT_RETENTION
    return outlives_log or reply.log_retention_bytes is None


def _longest_ms(tenant: Tenant, broker_groups: Iterable[str]) -> int:
    limits_ms = []
    for name in broker_groups:
        route = tenant.cluster.routes.leader(name)
        if route is None or route.longest_retention_ms is None:
            raise Unavailable(f"broker group {name!r} has not said how long it can keep a topic")
        limits_ms.append(route.longest_retention_ms)
    return min((ms for ms in limits_ms if ms != FOREVER), default=FOREVER)
