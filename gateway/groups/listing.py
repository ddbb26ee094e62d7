"""Listing, describing and deleting groups, those of the SDK included."""

from kafka.errors import NonEmptyGroupError
from kafka.protocol.admin import (
    DeleteGroupsRequest,
    DeleteGroupsResponse,
    DescribeGroupsRequest,
    DescribeGroupsResponse,
    ListGroupsRequest,
    ListGroupsResponse,
)

from keelmq.gateway.groups.coordinator import Coordinator
from keelmq.gateway.groups.group import Group, State
from keelmq.gateway.groups.member import CONSUMER_PROTOCOL
from keelmq.gateway.kafka.apis import Handlers, Request, Response
from keelmq.gateway.kafka.errors import GROUP_CODES, REFUSALS, refusal_of
from keelmq.gateway.outcomes import outcomes_of
from keelmq.gateway.tenants import Tenant
from keelmq.protocol.commands.groups import GetGroup, GroupMember
from keelmq.protocol.errors import GroupConflict

_DEAD = "Dead"  # This is how Kafka describes a group that does not exist.

_Described = DescribeGroupsResponse.DescribedGroup


class ListingHandlers:
    def __init__(self, tenant: Tenant, coordinator: Coordinator) -> None:
        self._tenant = tenant
        self._coordinator = coordinator

    def handlers(self) -> Handlers:
        return {
            ListGroupsRequest: self._list,
            DescribeGroupsRequest: self._describe,
            DeleteGroupsRequest: self._delete,
        }

    async def _list(self, request: Request) -> Response:
        """Clients ask every gateway, so each lists the groups that it would coordinate."""
        try:
            groups = await self._tenant.admin.list_groups()
        except REFUSALS as error:
            return ListGroupsResponse(error_code=refusal_of(error, GROUP_CODES).code, groups=[])
        wanted = {state.lower() for state in request.states_filter or ()}
        listed = []
        sizes = {info.name: info.members for info in groups}
        # The brokers hear of a new group's members only at the next tick.
        new = [name for name in self._coordinator.groups if name not in sizes]
        for name, outcome in zip(new, await outcomes_of(self._describe_one, new), strict=True):
            if not isinstance(outcome, Exception) and outcome.members:
                sizes[name] = len(outcome.members)
        for name, size in sizes.items():
            group = self._running(name)
            state = group.state if group else State.STABLE if size else State.EMPTY
            if self._coordinator.is_mine(name) and (not wanted or state.value.lower() in wanted):
                listed.append(
                    ListGroupsResponse.ListedGroup(
                        group_id=name,
                        protocol_type=group.protocol_type if group else CONSUMER_PROTOCOL,
                        group_state=state.value,
                    )
                )
        return ListGroupsResponse(groups=listed)

    def _running(self, name: str) -> Group | None:
        coordinated = self._coordinator.groups.get(name)
        return coordinated.group if coordinated and coordinated.group.members else None

    async def _describe(self, request: Request) -> Response:
        described = []
        names = list(dict.fromkeys(request.groups))  # Or a small request could get a huge response.
        outcomes = await outcomes_of(self._describe_one, names)
        for name, outcome in zip(names, outcomes, strict=True):
            if isinstance(outcome, Exception):
                code = refusal_of(outcome, GROUP_CODES).code
                outcome = _Described(error_code=code, group_id=name, members=[])
            described.append(outcome)
        return DescribeGroupsResponse(groups=described)

    async def _describe_one(self, name: str) -> Response:
        self._coordinator.find(name)
        members: dict[int, GroupMember] = {}
        has_offsets = False
        # The brokers are always asked, since only they know whether the token may see the group.
        for broker_group in await self._tenant.broker_groups():
            reply = await self._tenant.call(broker_group, GetGroup(group=name))
            members |= {member.member_id: member for member in reply.members}
            has_offsets |= bool(reply.topics)
        if group := self._running(name):
            return _describe_running(name, group)
        if not (members or has_offsets):
            return _Described(group_id=name, group_state=_DEAD, members=[])
        listed = [
            _Described.DescribedGroupMember(
                member_id=f"{it.member_id:016x}",
                client_id=it.client_id,
                client_host=_host(it.address),
            )
            for it in members.values()
        ]
        state = State.STABLE if members else State.EMPTY
        return _Described(
            group_id=name, group_state=state.value, protocol_type=CONSUMER_PROTOCOL, members=listed
        )

    async def _delete(self, request: Request) -> Response:
        results = []
        outcomes = await outcomes_of(self._delete_one, request.groups_names)
        for name, error in zip(request.groups_names, outcomes, strict=True):
            code = refusal_of(error, GROUP_CODES).code if error else 0
            results.append(
                DeleteGroupsResponse.DeletableGroupResult(group_id=name, error_code=code)
            )
        return DeleteGroupsResponse(results=results)

    async def _delete_one(self, name: str) -> None:
        if (await self._describe_one(name)).members:
            raise NonEmptyGroupError()
        try:
            await self._tenant.admin.delete_group(name)
        except GroupConflict:
            raise NonEmptyGroupError() from None


def _describe_running(name: str, group: Group) -> Response:
    """As in Kafka, only a stable group shows its protocol and assignments."""
    is_stable = group.state is State.STABLE
    members = [
        _Described.DescribedGroupMember(
            member_id=member.id,
            group_instance_id=member.instance_id,
            client_id=member.client_id,
            client_host=_host(member.address),
            member_metadata=member.protocols[group.protocol] if is_stable else b"",
            member_assignment=member.assignment if is_stable else b"",
        )
        for member in group.members.values()
    ]
    return _Described(
        group_id=name,
        group_state=group.state.value,
        protocol_type=group.protocol_type,
        protocol_data=group.protocol if is_stable else "",
        members=members,
    )


def _host(address: str) -> str:
    host, _colon, _port = address.rpartition(":")
    return f"/{host}"
