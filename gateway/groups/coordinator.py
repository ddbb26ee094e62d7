"""The groups that this gateway coordinates."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from kafka.errors import (
    CoordinatorLoadInProgressError,
    InconsistentGroupProtocolError,
    InvalidGroupIdError,
    NotCoordinatorError,
    UnknownMemberIdError,
)

from keelmq.client._aio import Tasks
from keelmq.gateway.directory import Directory
from keelmq.gateway.groups.group import Group, State
from keelmq.gateway.groups.hold import Hold
from keelmq.gateway.tenants import Tenant
from keelmq.protocol.commands.gateways import ExternalMember
from keelmq.protocol.errors import (
    AssignmentLost,
    GroupConflict,
    InvalidArgument,
    KeelError,
    PermissionDenied,
    Unavailable,
)
from keelmq.protocol.limits import MAX_GROUP_QUEUES
from keelmq.protocol.names import check_group_name
from keelmq.protocol.packing import digest
from keelmq.protocol.units import KIB, MIB

log = logging.getLogger("keelmq.gateway")

TICK_MS = 100
MAX_GROUPS = 10_000
# A leader gets all its group's metadata in one response.
_MAX_GROUP_BYTES = 32 * MIB
_MAX_ALL_GROUPS_BYTES = 256 * MIB
_RENEW_EVERY_TICKS = 10
# Brokers only show these, and all the members of a group must fit in one request.
_SHOWN_CHARACTERS = 100
# Assignments are decoded on the event loop, and only to show who owns a queue.
_SHOWN_ASSIGNMENT_BYTES = 256 * KIB


def checked_group_name(name: str) -> str:
    try:
        return check_group_name(name)
    except InvalidArgument as error:
        raise InvalidGroupIdError(str(error)) from None


class Coordinated:
    """One group from its first join until it is deserted, with its hold at the brokers."""

    def __init__(self, name: str, tenant: Tenant) -> None:
        self.name = name
        self.group = Group()
        self.hold = Hold(name, self._external_members)
        self.tenant = tenant  # The latest member's token renews the hold.
        self.joins_under_way = 0
        self.is_ended = False
        self.renewing: asyncio.Task[None] | None = None
        self.renewed_revision = 0
        self.ticks_since_renewal = 0

    def _external_members(self, tenant: Tenant) -> list[ExternalMember]:
        layouts = tenant.cluster.routes.layouts
        members = []
        room = MAX_GROUP_QUEUES
        bytes_left = _SHOWN_ASSIGNMENT_BYTES
        for member in self.group.members.values():
            bytes_left -= len(member.assignment)
            is_shown = self.group.state is State.STABLE and bytes_left >= 0
            owned = (
                (layouts[topic].topic_id, queue)
                for topic, queues in (member.assigned_partitions() if is_shown else ())
                if topic in layouts
                for queue in queues
                if queue >= 0
            )
            queues = list(islice(owned, room))
            room -= len(queues)
            client_id = member.client_id[:_SHOWN_CHARACTERS]
            members.append(ExternalMember(digest(member.id), client_id, member.address, queues))
        return members


class Coordinator:
    """Owns the groups, and ends one when it is deserted, has moved away, or has lost its hold.

    The members of a group that has ended are unknown, so they join again and read their offsets
    afresh. That is how they follow a reset.
    """

    def __init__(self, directory: Directory) -> None:
        self.groups: dict[str, Coordinated] = {}
        self._directory = directory
        self._tasks = Tasks()

    def is_mine(self, name: str) -> bool:
        return self._directory.coordinator_of(name) == self._directory.me

    def find(self, name: str) -> Coordinated | None:
        """Raise unless this gateway coordinates the group, and return it if it has members."""
        if not self.is_mine(checked_group_name(name)):
            raise NotCoordinatorError()
        return self.groups.get(name)

    def running(self, name: str) -> Coordinated:
        if (coordinated := self.find(name)) is None:
            raise UnknownMemberIdError()
        return coordinated

    async def authorize(self, name: str, tenant: Tenant) -> Group:
        """Return the group once a broker has said that this token may use it, and none objects."""
        with self._joining(name, tenant) as coordinated:
            outcomes = await coordinated.hold.renew(tenant, None)
        for error in outcomes:
            if isinstance(error, AssignmentLost | GroupConflict):
                self.lost(coordinated, error)
                if isinstance(error, GroupConflict) and not error.details.get("gateway"):
                    raise InconsistentGroupProtocolError(str(error))
            elif isinstance(error, KeelError) and not error.retriable:
                raise error
        if coordinated.is_ended or None not in outcomes:
            raise CoordinatorLoadInProgressError()
        tenant.acquire()
        coordinated.tenant.release()
        coordinated.tenant = tenant
        return coordinated.group

    def room_bytes(self, group: Group) -> int:
        """Tell by how much a group may grow."""
        used = sum(each.group.size_bytes for each in self.groups.values())
        return max(0, min(_MAX_GROUP_BYTES - group.size_bytes, _MAX_ALL_GROUPS_BYTES - used))

    def lost(self, coordinated: Coordinated, error: KeelError) -> None:
        if not coordinated.is_ended:
            log.warning("Kafka clients must join group %s again: %s", coordinated.name, error)
            self._end(coordinated, UnknownMemberIdError())

    def directory_changed(self) -> None:
        for name, coordinated in list(self.groups.items()):
            if not self.is_mine(name):
                self._end(coordinated, NotCoordinatorError())

    def tick(self) -> None:
        for coordinated in list(self.groups.values()):
            group = coordinated.group
            group.tick(TICK_MS)
            coordinated.ticks_since_renewal += 1
            is_due = coordinated.ticks_since_renewal >= _RENEW_EVERY_TICKS
            if group.is_deserted:
                self.end_if_deserted(coordinated)
            elif not coordinated.renewing and (
                is_due or coordinated.renewed_revision != group.revision
            ):
                coordinated.ticks_since_renewal = 0
                coordinated.renewed_revision = group.revision
                coordinated.renewing = self._tasks.spawn(self._renew(coordinated))

    def end_if_deserted(self, coordinated: Coordinated) -> asyncio.Task[None] | None:
        """Return the task that tells the brokers, if the group has now ended."""
        if coordinated.group.is_deserted and not coordinated.joins_under_way:
            return self._end(coordinated, UnknownMemberIdError())
        return None

    async def close(self, timeout_s: float) -> None:
        releases = [self._end(each, NotCoordinatorError()) for each in list(self.groups.values())]
        if releases:
            await asyncio.wait(releases, timeout=timeout_s)
        self._tasks.cancel()
        await self._tasks.ended()

    @contextmanager
    def _joining(self, name: str, tenant: Tenant) -> Iterator[Coordinated]:
        coordinated = self.find(name)
        if coordinated is None:
            if len(self.groups) >= MAX_GROUPS:
                raise Unavailable(f"the gateway is coordinating {MAX_GROUPS} groups")
            tenant.acquire()
            coordinated = self.groups[name] = Coordinated(name, tenant)
        coordinated.joins_under_way += 1
        try:
            yield coordinated
        finally:
            coordinated.joins_under_way -= 1

    async def _renew(self, coordinated: Coordinated) -> None:
        try:
            revision = coordinated.group.revision
            for error in await coordinated.hold.renew(coordinated.tenant, revision):
                if isinstance(error, AssignmentLost | GroupConflict | PermissionDenied):
                    self.lost(coordinated, error)
        finally:
            coordinated.renewing = None

    def _end(self, coordinated: Coordinated, error: Exception) -> asyncio.Task[None]:
        coordinated.is_ended = True
        del self.groups[coordinated.name]
        coordinated.group.dissolve(error)
        if coordinated.renewing is not None:
            coordinated.renewing.cancel()
        release = self._tasks.spawn(coordinated.hold.release(coordinated.tenant))
        release.add_done_callback(lambda _task: coordinated.tenant.release())
        return release
