"""Asks every broker for its status, and adds what its leader reports about it."""

import asyncio
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from keelmq.client._net.dialer import Dialer
from keelmq.protocol.commands.cluster import GetStatus
from keelmq.protocol.commands.routes import BrokerRoute
from keelmq.protocol.errors import KeelError
from keelmq.protocol.rpc.progress import ProgressTimeout


@dataclass(frozen=True)
class BrokerStatus:
    """A field is None if it could not be learned."""

    name: str
    id: int
    address: str
    leader: bool
    role: Literal["leader", "follower", "candidate", "recovering", "unreachable"]
    problem: str | None = None
    replication: str | None = None
    flush: str | None = None
    version: str | None = None
    epoch: int | None = None
    log_start: int | None = None
    log_end: int | None = None
    flushed: int | None = None
    committed: int | None = None
    free_disk_bytes: int | None = None
    read_only: bool | None = None
    # These three are the leader's view.
    lag_bytes: int | None = None
    in_sync: bool | None = None
    min_in_sync: int | None = None
    feature_level: int | None = None  # This is its log's.
    # A learner is joining or leaving. A broker is outside before it is added, and once removed.
    membership: Literal["voter", "joining", "leaving", "outside"] | None = None


@dataclass(frozen=True)
class ClusterStatus:
    brokers: list[BrokerStatus]
    missing_groups: list[str]  # These broker groups have queues, but no known broker.


class _Answer(NamedTuple):
    address: str
    version: str
    status: GetStatus.Reply


async def survey(dialer: Dialer, routes: list[BrokerRoute], timeout_s: float) -> list[BrokerStatus]:
    """Ask all brokers at once. The result is sorted by broker group and id."""
    outcomes = await asyncio.gather(*(_ask(dialer, route, timeout_s) for route in routes))
    parts: dict[str, list[tuple[BrokerRoute, _Answer | str]]] = {}
    for route, outcome in zip(routes, outcomes, strict=True):
        parts.setdefault(route.name, []).append((route, outcome))
    return [broker for name in sorted(parts) for broker in _merge(name, parts[name])]


async def _ask(dialer: Dialer, route: BrokerRoute, timeout_s: float) -> _Answer | str:
    """Return a broker's answer, or else the reason why there is none."""
    try:
        async with ProgressTimeout(timeout_s):
            with closing(await dialer.dial(route)) as connection:
                status = await connection.call(GetStatus(), timeout_s=None)
    except KeelError as error:
        return str(error)
    except TimeoutError:
        return f"it did not answer within {timeout_s:g} s"
    assert connection.peer is not None
    return _Answer(connection.address, connection.peer.software, status)


def _merge(
    broker_group: str, outcomes: list[tuple[BrokerRoute, _Answer | str]]
) -> list[BrokerStatus]:
    """Combine what the brokers of one broker group say about themselves and each other."""
    brokers: dict[int, BrokerStatus] = {}
    statuses: dict[int, GetStatus.Reply] = {}
    for route, outcome in outcomes:
        if isinstance(outcome, _Answer):
            brokers[route.broker_id] = _self_reported(route, outcome)
            statuses[route.broker_id] = outcome.status
        else:
            brokers[route.broker_id] = _unreachable(
                broker_group, route.broker_id, route.addresses[0], outcome
            )

    # A deposed leader may not know it yet, so the latest epoch decides.
    claimants = [broker_id for broker_id, status in statuses.items() if status.role == "leader"]
    leader_id = max(claimants, key=lambda each: (statuses[each].epoch, each), default=None)
    if not statuses:
        return [brokers[broker_id] for broker_id in sorted(brokers)]
    # Other replicas may list members that have long been removed.
    latest = max(
        statuses,
        key=lambda each: (
            each == leader_id,
            statuses[each].configuration,
            bool(statuses[each].members),
        ),
    )
    source = statuses[latest]
    peer_addresses = dict(zip(source.members, source.addresses, strict=False))
    for broker_id, address in peer_addresses.items():
        if broker_id not in brokers:
            problem = "its peers name it, but no NameServer does"
            brokers[broker_id] = _unreachable(broker_group, broker_id, address, problem)
    brokers = {key: _with_membership(broker, source) for key, broker in brokers.items()}

    if leader_id is not None:
        leader = statuses[leader_id]
        for broker_id, position, in_sync in leader.replicas:
            brokers[broker_id] = replace(
                brokers[broker_id],
                leader=broker_id == leader_id,
                lag_bytes=None if position is None else max(0, leader.log_end - position),
                in_sync=in_sync,
                min_in_sync=leader.min_in_sync,
            )
    return [brokers[broker_id] for broker_id in sorted(brokers)]


def _with_membership(broker: BrokerStatus, source: GetStatus.Reply) -> BrokerStatus:
    for learner in source.learners:
        if learner.broker_id == broker.id:
            return replace(
                broker, membership=learner.state, problem=learner.obstacle or broker.problem
            )
    return replace(broker, membership="voter" if broker.id in source.members else "outside")


def _unreachable(broker_group: str, broker_id: int, address: str, problem: str) -> BrokerStatus:
    return BrokerStatus(
        broker_group, broker_id, address, leader=False, role="unreachable", problem=problem
    )


def _self_reported(route: BrokerRoute, answer: _Answer) -> BrokerStatus:
    status = answer.status
    return BrokerStatus(
        name=route.name,
        id=route.broker_id,
        address=answer.address,
        leader=False,
        role=status.role,
        problem=status.problem,
        replication=status.mode,
        flush=status.flush,
        version=answer.version,
        epoch=status.epoch,
        log_start=status.log_start,
        log_end=status.log_end,
        flushed=status.flushed,
        committed=status.committed,
        free_disk_bytes=status.free_disk_bytes,
        read_only=status.read_only,
        feature_level=status.feature_level,
    )
