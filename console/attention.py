"""Finds what needs attention in a survey, the most urgent first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from keelmq.client import BrokerStatus, ClusterStatus
from keelmq.console.history import History
from keelmq.console.survey import MAX_LETTERS_COUNTED, MAX_SURVEYED, Survey, Work, leaderless
from keelmq.protocol.units import GIB, MIB

# A broker does not tell its own --min-free-disk, so this is the default one.
_FULL_DISK_BYTES = 256 * MIB
_LOW_DISK_BYTES = GIB
_FULL_SOON_S = 4 * 3600


@dataclass(frozen=True)
class Finding:
    severity: Literal["critical", "warning"]
    title: str
    detail: str
    page: Literal["cluster", "group", "dead-letters"] | None = "cluster"
    group: str | None = None  # This is the consumer group that the page should show.


def find_all(survey: Survey, history: History) -> list[Finding]:
    found = list(_of_broker_groups(survey.cluster))
    # One that is down comes first, since its peers report it as their problem.
    for broker in sorted(survey.cluster.brokers, key=lambda it: it.role != "unreachable"):
        found += _of_replica(broker)
        found += _of_disk(broker, history.seconds_until_full(broker.name, broker.id))
    if survey.work:
        found += _of_work(survey.work)
    if survey.failure:
        found.append(Finding("warning", "Rates and lag are unknown", survey.failure, None))
    return sorted(found, key=lambda finding: finding.severity != "critical")


def _of_broker_groups(cluster: ClusterStatus) -> Iterator[Finding]:
    if not cluster.brokers:
        yield Finding("critical", "No broker has registered", "start one with `keelmq broker`")
    for name in leaderless(cluster):
        yield Finding("critical", f"{name} has no leader", "its queues take no messages")
    for leader in (broker for broker in cluster.brokers if broker.leader):
        in_sync = sum(it.name == leader.name and bool(it.in_sync) for it in cluster.brokers)
        if leader.replication == "sync" and in_sync < (leader.min_in_sync or 0):
            detail = f"it has {in_sync}, and a send needs {leader.min_in_sync}"
            yield Finding("critical", f"{leader.name} has too few replicas in sync", detail)


def _of_replica(broker: BrokerStatus) -> Iterator[Finding]:
    who = _name_of(broker)
    if broker.role == "unreachable":
        yield Finding("warning", f"{who} is unreachable", broker.problem or "it does not answer")
    elif broker.problem:
        yield Finding("warning", f"{who} reports a problem", broker.problem)
    elif broker.membership == "outside":
        detail = "add it with `keelmq cluster add`, or stop it"
        yield Finding("warning", f"{who} is outside its group", detail)
    elif broker.in_sync is False and broker.membership not in ("joining", "leaving"):
        detail = "its leader has not heard from it"
        if broker.lag_bytes is not None:
            detail = f"it is {broker.lag_bytes:,} bytes behind its leader"
        yield Finding("warning", f"{who} is out of sync", detail)


def _of_disk(broker: BrokerStatus, full_in_s: float | None) -> Iterator[Finding]:
    if (free := broker.free_disk_bytes) is None:
        return
    disk = f"The disk of {_name_of(broker)}"
    detail = f"{free // MIB:,} MiB are free"
    if free <= _FULL_DISK_BYTES:
        detail += ", and a broker refuses messages at its --min-free-disk"
        yield Finding("critical", f"{disk} is almost full", detail)
    elif full_in_s is not None and full_in_s < _FULL_SOON_S:
        detail += f", which at this pace last {_counted(math.ceil(full_in_s / 60), 'minute')}"
        yield Finding("warning", f"{disk} is filling", detail)
    elif free < _LOW_DISK_BYTES:
        yield Finding("warning", f"{disk} has little room", detail)


def _of_work(work: Work) -> Iterator[Finding]:
    consumer_groups = {group.name for group in work.groups}
    for name, count in sorted(work.dead_letters.items(), key=lambda item: -item[1]):
        is_capped = name not in consumer_groups and count == MAX_LETTERS_COUNTED
        title = f"{name} has {'at least ' * is_capped}{_counted(count, 'dead letter')}"
        detail = "a dead letter waits until it is resent or dismissed"
        yield Finding("warning", title, detail, "dead-letters", name)
    for group in sorted(work.groups, key=lambda group: -group.outstanding):
        if group.outstanding and not group.members:
            title = f"{group.name} has work but no consumer"
            detail = f"{_counted(group.outstanding, 'message')} outstanding"
            yield Finding("warning", title, detail, "group", group.name)
    if not work.is_whole:
        detail = f"they cover the first {MAX_SURVEYED} topics and groups, by name"
        yield Finding("warning", "These figures are partial", detail, None)


def _name_of(broker: BrokerStatus) -> str:
    return f"{broker.name} replica {broker.id}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
