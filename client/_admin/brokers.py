"""The admin calls that inspect and steer broker groups."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from time import monotonic

from keelmq.client._admin import members
from keelmq.client._admin.status import BrokerStatus, ClusterStatus, survey
from keelmq.client._admin.topics import TopicAdmin
from keelmq.client._net.cluster import Cluster
from keelmq.client._net.leader import REQUEST_TIMEOUT_S
from keelmq.protocol.commands.cluster import (
    AddReplica,
    GetStatus,
    PlanTrim,
    Promote,
    RemoveReplica,
    SetReadOnly,
    TransferLeader,
    TrimLog,
    Unread,
)
from keelmq.protocol.commands.routes import BrokerRoute
from keelmq.protocol.errors import DeadlineExceeded, InvalidArgument, KeelError, Unavailable
from keelmq.protocol.rpc.connection import ReplyT
from keelmq.protocol.rpc.progress import ProgressTimeout
from keelmq.protocol.wire_model import RequestWithReply

MAX_BROKER_ID = 255
STATUS_TIMEOUT_S = 2.0
_PROMOTION_TIMEOUT_S = 120.0  # The slave may have to copy a better log first.
_TRIM_POLL_S = 0.1
_TRIM_STALL_S = 60.0


@dataclass(frozen=True)
class BrokerInfo:
    cluster: str
    name: str
    id: int
    address: str
    leader: bool


@dataclass(frozen=True)
class Promotion:
    name: str
    id: int
    epoch: int
    lossless: bool  # It is false if the promotion needed `force`.
    reached: list[int]  # The new master compared the logs of these replicas.
    min_in_sync: int


@dataclass(frozen=True)
class UnreadMessages:
    group: str | None  # It is None for a topic that no group reads.
    topic: str
    messages: int


@dataclass(frozen=True)
class Trim:
    name: str
    log_start: int  # The log starts here after the trim.
    freed_bytes: int
    messages: int
    unread: list[UnreadMessages]  # These are among `messages`.
    kept_for: list[UnreadMessages]  # These kept the next segment from counting as consumed.


class BrokerAdmin:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def brokers(self) -> list[BrokerInfo]:
        await self._refresh_routes()
        routes = self._cluster.routes
        known = routes.listed if self._cluster.nameservers.reachable else routes.remembered
        return [self._broker_info(known[key]) for key in sorted(known)]

    async def status(self, timeout_s: float) -> ClusterStatus:
        brokers = await self._survey(await self._known_brokers(), timeout_s)
        brokers = self._forget_removed(brokers)
        with_queues: set[str] = set()
        # NameServers forget a broker group that is down, but the others' layouts still name it.
        if leaders := [broker for broker in brokers if broker.leader]:
            # A leader with uncommitted records would delay its answer until they are committed.
            source = min(leaders, key=lambda leader: leader.committed != leader.log_end)
            with suppress(KeelError, TimeoutError):
                async with ProgressTimeout(timeout_s):
                    layouts = await TopicAdmin(self._cluster).layouts(source.name)
                with_queues = {
                    layout.brokers[index] for layout in layouts for index in set(layout.placement)
                }
        return ClusterStatus(brokers, sorted(with_queues - {broker.name for broker in brokers}))

    def _forget_removed(self, brokers: list[BrokerStatus]) -> list[BrokerStatus]:
        """Return the rest. A client that runs for long would show them as down for ever."""
        routes = self._cluster.routes
        with_leader = {broker.name for broker in brokers if broker.leader}
        rest = []
        for broker in brokers:
            key = broker.name, broker.id
            is_gone = broker.role == "unreachable" and key not in routes.listed
            if is_gone and broker.membership == "outside" and broker.name in with_leader:
                routes.forget(key)
            else:
                rest.append(broker)
        return rest

    async def transfer_leader(self, broker_group: str, broker_id: int) -> None:
        async def attempt() -> None:
            await self._cluster.leader(broker_group).call(TransferLeader(broker_id=broker_id))
            status = await self._call_replica(
                broker_group, broker_id, GetStatus(), REQUEST_TIMEOUT_S
            )
            if status.role != "leader":
                raise Unavailable(f"broker {broker_id} has not taken over")

        await self._require_replicas(broker_group)
        what = f"make broker {broker_id} the leader of {broker_group!r}"
        await self._cluster.retry(attempt, what=what, writes=True)

    async def add_replica(self, broker_group: str, request: AddReplica) -> None:
        await self._require_replicas(broker_group)
        await members.add_replica(self._cluster, broker_group, request)

    async def remove_replica(self, broker_group: str, request: RemoveReplica) -> bool:
        await self._require_replicas(broker_group)
        return await members.remove_replica(self._cluster, broker_group, request)

    async def promote(self, broker_group: str, broker_id: int, request: Promote) -> Promotion:
        """Try only once. After a lost reply, a retry would call a forced promotion lossless."""
        reply = await self._call_replica(broker_group, broker_id, request, _PROMOTION_TIMEOUT_S)
        return Promotion(
            broker_group, broker_id, reply.epoch, reply.lossless, reply.reached, reply.min_in_sync
        )

    async def set_read_only(self, broker_group: str, read_only: bool) -> None:
        await self._require_replicas(broker_group)
        request = SetReadOnly(read_only=read_only)
        what = f"{'drain' if read_only else 'reopen'} {broker_group!r}"
        await self._cluster.call(broker_group, request, what=what, writes=True)

    async def trim(
        self, broker_group: str, request: PlanTrim, on_progress: Callable[[int, int], object] | None
    ) -> Trim:
        """Have the leader plan a trim, and then drive that to its end."""
        await self._require_replicas(broker_group)
        plan = await self._cluster.call(
            broker_group, request, what=f"plan a trim of {broker_group!r}"
        )
        total_bytes = plan.position - plan.log_start
        if total_bytes and not request.dry_run:
            trim = TrimLog(position=plan.position, consumed=request.consumed)
            await self._drive_trim(broker_group, trim, plan.log_start, on_progress)
        return Trim(
            name=broker_group,
            log_start=plan.position,
            freed_bytes=total_bytes,
            messages=plan.messages,
            unread=_unread_messages(plan.unread),
            kept_for=_unread_messages(plan.kept_for),
        )

    async def _drive_trim(
        self,
        broker_group: str,
        request: TrimLog,
        old_start: int,
        on_progress: Callable[[int, int], object] | None,
    ) -> None:
        """Repeat the request until the log starts at its position, or its replies stop changing."""
        what = f"trim {broker_group!r}"
        total_bytes = request.position - old_start
        last_reply = None
        changed_at = monotonic()
        while True:
            reply = await self._cluster.call(broker_group, request, what=what, writes=True)
            if on_progress is not None:
                on_progress(min(total_bytes, max(0, reply.log_start - old_start)), total_bytes)
            if reply.log_start >= request.position:
                return
            if reply != last_reply:
                last_reply = reply
                changed_at = monotonic()
            elif monotonic() - changed_at > _TRIM_STALL_S:
                raise DeadlineExceeded(
                    f"the trim of {broker_group!r} is stuck at position {reply.log_start}: a "
                    "pending message is damaged, or the disk has no room to carry it forward. See "
                    "the leader's log",
                    outcome_unknown=True,
                )
            await asyncio.sleep(_TRIM_POLL_S)

    def _broker_info(self, route: BrokerRoute) -> BrokerInfo:
        # A deposed leader's route may still say that it leads.
        leader = self._cluster.routes.leader(route.name)
        leads = route.leader and leader is not None and leader.broker_id == route.broker_id
        return BrokerInfo(route.cluster, route.name, route.broker_id, route.addresses[0], leads)

    async def _refresh_routes(self) -> None:
        self._cluster.check_open()
        await self._cluster.nameservers.look_up([])

    async def _known_brokers(self) -> list[BrokerRoute]:
        await self._refresh_routes()
        known = list(self._cluster.routes.remembered.values())
        nameservers = self._cluster.nameservers
        if not known and (clusters := ", ".join(nameservers.clusters)):
            raise Unavailable(
                f"the NameServers know only the clusters {clusters}: choose one with "
                f"KEELMQ_CLUSTER, or as in {nameservers.addresses[0]}/NAME"
            )
        return known

    async def _require_replicas(self, broker_group: str) -> list[BrokerRoute]:
        """Return a broker group's brokers, or fail at once if none is known."""
        known = await self._known_brokers()
        if replicas := [route for route in known if route.name == broker_group]:
            return replicas
        others = ", ".join(sorted({route.name for route in known})) or "none"
        raise Unavailable(
            f"broker group {broker_group!r} is down or misspelt: the NameServers know {others}"
        )

    async def _survey(self, routes: list[BrokerRoute], timeout_s: float) -> list[BrokerStatus]:
        with closing(self._cluster.new_leader_pool()) as pool:
            return await survey(pool.dialer, routes, timeout_s)

    async def _call_replica(
        self, broker_group: str, broker_id: int, request: RequestWithReply[ReplyT], timeout_s: float
    ) -> ReplyT:
        """Send a request once to one broker, whether or not it leads."""
        replicas = await self._require_replicas(broker_group)
        route = next((replica for replica in replicas if replica.broker_id == broker_id), None)
        if route is None:
            brokers = await self._survey(replicas, STATUS_TIMEOUT_S)
            ids = [broker.id for broker in brokers]
            if broker_id not in ids and any(broker.role != "unreachable" for broker in brokers):
                raise InvalidArgument(
                    f"broker group {broker_group!r} has no id {broker_id}, only {ids}"
                )
            raise Unavailable(
                f"no NameServer knows id {broker_id} of {broker_group!r}: start that broker"
            )
        with (
            closing(self._cluster.new_leader_pool()) as pool,
            closing(await pool.dialer.dial(route)) as connection,
        ):
            return await connection.call(request, timeout_s=timeout_s)


def _unread_messages(rows: list[Unread]) -> list[UnreadMessages]:
    return [UnreadMessages(row.group, row.topic, row.messages) for row in rows]
