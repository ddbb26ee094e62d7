"""What members ask: where the coordinator is, to join, to sync, to stay and to leave."""

import asyncio

from kafka.errors import (
    InconsistentGroupProtocolError,
    InvalidRequestError,
    InvalidSessionTimeoutError,
    RebalanceInProgressError,
    TransactionalIdAuthorizationFailedError,
)
from kafka.protocol.consumer import (
    HeartbeatRequest,
    HeartbeatResponse,
    JoinGroupRequest,
    JoinGroupResponse,
    LeaveGroupRequest,
    LeaveGroupResponse,
    SyncGroupRequest,
    SyncGroupResponse,
)
from kafka.protocol.metadata import FindCoordinatorRequest, FindCoordinatorResponse

from keelmq.gateway.caller import Caller
from keelmq.gateway.groups.coordinator import Coordinator
from keelmq.gateway.groups.expulsion import Expulsion
from keelmq.gateway.groups.group import Group, State
from keelmq.gateway.groups.member import Member
from keelmq.gateway.kafka.apis import Handlers, Request, Response
from keelmq.gateway.kafka.errors import GROUP_CODES, REFUSALS, refusal_of
from keelmq.gateway.kafka.new_groups import ConsumerGroupHeartbeatRequest, refuse_new_protocol
from keelmq.protocol.limits import MAX_SESSION_TIMEOUT_MS, MIN_SESSION_TIMEOUT_MS
from keelmq.protocol.units import MIB

_GROUP_KEY = 0
_MAX_MEMBER_BYTES = 1 * MIB
_MAX_REBALANCE_TIMEOUT_MS = 24 * 3_600_000
_RELEASE_S = 1.0


class MembershipHandlers:
    """A join checks the token's right to the group. Later requests show the member's secret id."""

    def __init__(self, caller: Caller, coordinator: Coordinator, expulsion: Expulsion) -> None:
        self._caller = caller
        self._coordinator = coordinator
        self._expulsion = expulsion

    def handlers(self) -> Handlers:
        return {
            FindCoordinatorRequest: self._find_coordinator,
            JoinGroupRequest: self._join,
            SyncGroupRequest: self._sync,
            HeartbeatRequest: self._heartbeat,
            LeaveGroupRequest: self._leave,
            ConsumerGroupHeartbeatRequest: refuse_new_protocol,
        }

    async def _find_coordinator(self, request: Request) -> Response:
        if request.key_type != _GROUP_KEY:
            # Clients would ask again for ever after any other error.
            return FindCoordinatorResponse(
                error_code=TransactionalIdAuthorizationFailedError.errno,
                error_message="KeelMQ has no Kafka transactions",
                node_id=-1,
                port=-1,
            )
        node = self._caller.directory.coordinator_of(request.key)
        place = self._caller.place_of(node)
        return FindCoordinatorResponse(node_id=node.id, error_message=None, **place)

    async def _join(self, request: Request) -> Response:
        member = self._member_of(request)
        try:
            if not MIN_SESSION_TIMEOUT_MS <= member.session_timeout_ms <= MAX_SESSION_TIMEOUT_MS:
                raise InvalidSessionTimeoutError()
            if member.size_bytes > _MAX_MEMBER_BYTES:
                raise InvalidRequestError()
            group = await self._coordinator.authorize(request.group_id, self._caller.tenant)
            room_bytes = self._coordinator.room_bytes(group)
            joined = await group.join(member, version=request.version, room_bytes=room_bytes)
        except REFUSALS as error:
            code = self._code_of(request, error)
            return JoinGroupResponse(error_code=code, member_id=member.id, members=[])
        self._expulsion.joined(request.group_id)
        listed = [
            JoinGroupResponse.JoinGroupResponseMember(
                member_id=each.id,
                group_instance_id=each.instance_id,
                metadata=each.protocols[joined.protocol],
            )
            for each in joined.members
        ]
        return JoinGroupResponse(
            generation_id=joined.generation,
            protocol_type=member.protocol_type,
            protocol_name=joined.protocol,
            leader=joined.leader_id,
            skip_assignment=joined.keeps_assignment,
            member_id=joined.member_id,
            members=listed,
        )

    def _member_of(self, request: Request) -> Member:
        has_own = request.version > 0 and request.rebalance_timeout_ms > 0
        rebalance_ms = request.rebalance_timeout_ms if has_own else request.session_timeout_ms
        return Member(
            id=request.member_id,
            instance_id=request.group_instance_id or None,
            client_id=self._caller.client_id,
            address=self._caller.address,
            protocol_type=request.protocol_type,
            protocols={protocol.name: protocol.metadata for protocol in request.protocols},
            session_timeout_ms=request.session_timeout_ms,
            rebalance_timeout_ms=min(rebalance_ms, _MAX_REBALANCE_TIMEOUT_MS),
        )

    def _code_of(self, request: Request, error: Exception) -> int:
        self._expulsion.note(request.group_id, error)
        return refusal_of(error, GROUP_CODES).code

    def _heard_from(self, request: Request) -> tuple[Group, Member]:
        group = self._coordinator.running(request.group_id).group
        member = group.heard_from(
            request.member_id, request.group_instance_id, request.generation_id
        )
        return group, member

    async def _sync(self, request: Request) -> Response:
        try:
            group, member = self._heard_from(request)
            protocol = group.protocol
            if request.protocol_name not in (None, protocol):
                raise InconsistentGroupProtocolError()
            assignments = {each.member_id: each.assignment for each in request.assignments}
            assignment = await group.sync(member, assignments, self._coordinator.room_bytes(group))
        except REFUSALS as error:
            return SyncGroupResponse(error_code=self._code_of(request, error))
        return SyncGroupResponse(
            protocol_type=member.protocol_type, protocol_name=protocol, assignment=assignment
        )

    async def _heartbeat(self, request: Request) -> Response:
        try:
            group, _member = self._heard_from(request)
            if group.state is State.JOINING:
                raise RebalanceInProgressError()
        except REFUSALS as error:
            return HeartbeatResponse(error_code=self._code_of(request, error))
        return HeartbeatResponse()

    async def _leave(self, request: Request) -> Response:
        leaving = [(each.member_id, each.group_instance_id) for each in request.members or ()]
        try:
            if not all(member_id for member_id, _instance_id in leaving):
                await self._coordinator.authorize(request.group_id, self._caller.tenant)
            coordinated = self._coordinator.running(request.group_id)
            if request.version < 3:
                coordinated.group.leave(request.member_id, None)
        except REFUSALS as error:
            return LeaveGroupResponse(error_code=refusal_of(error, GROUP_CODES).code, members=[])
        answers = []
        for member_id, instance_id in leaving:
            answer = LeaveGroupResponse.MemberResponse(
                member_id=member_id, group_instance_id=instance_id
            )
            try:
                coordinated.group.leave(member_id, instance_id)
            except REFUSALS as error:
                answer.error_code = refusal_of(error, GROUP_CODES).code
            answers.append(answer)
        # Once the last member has closed, the SDK or an administrator may have the group at once.
        if release := self._coordinator.end_if_deserted(coordinated):
            await asyncio.wait([release], timeout=_RELEASE_S)
        return LeaveGroupResponse(members=answers)
