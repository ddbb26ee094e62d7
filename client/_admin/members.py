"""Changing a Raft group's members, and waiting for the leader to finish the change."""

import asyncio
from time import monotonic

from keelmq.client._net.cluster import Cluster
from keelmq.protocol.commands.cluster import AddReplica, GetStatus, Learner, RemoveReplica
from keelmq.protocol.errors import DeadlineExceeded, InvalidArgument

_POLL_S = 0.05
_STALL_S = 30.0


async def add_replica(cluster: Cluster, broker_group: str, request: AddReplica) -> None:
    """A long log may take hours to copy, so this gives up only when the replica gains nothing."""
    broker_id = request.broker_id
    what = f"add broker {broker_id} to {broker_group!r}"
    await cluster.call(broker_group, request, what=what, writes=True)
    least_lag_bytes = None
    gained_at = monotonic()
    while True:
        status = await _leader_status(cluster, broker_group, what)
        learner = _learner(status, broker_id)
        if broker_id not in status.members or (learner and learner.state == "leaving"):
            raise InvalidArgument(f"broker {broker_id} was removed while it was being added")
        if learner is None and _is_committed(status):
            return
        position = next(it.position for it in status.replicas if it.broker_id == broker_id)
        lag_bytes = status.log_end - (position or 0)
        if least_lag_bytes is None or lag_bytes < least_lag_bytes:
            least_lag_bytes = lag_bytes
            gained_at = monotonic()
        elif monotonic() - gained_at > _STALL_S:
            obstacle = learner and learner.obstacle
            raise DeadlineExceeded(
                f"broker {broker_id} does not vote yet: {obstacle or 'nothing is committed'}. It "
                f"will as soon as it can. To give up, run `keelmq cluster remove {broker_group} "
                f"{broker_id}`",
                outcome_unknown=True,
            )
        await asyncio.sleep(_POLL_S)


async def remove_replica(cluster: Cluster, broker_group: str, request: RemoveReplica) -> bool:
    broker_id = request.broker_id
    what = f"remove broker {broker_id} from {broker_group!r}"
    was_member = broker_id in (await _leader_status(cluster, broker_group, what)).members
    await cluster.call(broker_group, request, what=what, writes=True)
    deadline = monotonic() + _STALL_S
    while True:
        status = await _leader_status(cluster, broker_group, what)
        learner = _learner(status, broker_id)
        if broker_id not in status.members and _is_committed(status):
            return was_member
        if broker_id in status.members and not (learner and learner.state == "leaving"):
            raise InvalidArgument(f"broker {broker_id} was added again while it was being removed")
        if monotonic() > deadline:
            raise DeadlineExceeded(
                f"broker {broker_id} has lost its vote, and goes once the group can commit again",
                outcome_unknown=True,
            )
        await asyncio.sleep(_POLL_S)


async def _leader_status(cluster: Cluster, broker_group: str, what: str) -> GetStatus.Reply:
    return await cluster.call(broker_group, GetStatus(of_leader=True), what=what)


def _learner(status: GetStatus.Reply, broker_id: int) -> Learner | None:
    return next((each for each in status.learners if each.broker_id == broker_id), None)


def _is_committed(status: GetStatus.Reply) -> bool:
    _epoch, position = status.configuration
    return position < status.committed
