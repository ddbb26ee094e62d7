"""The admin calls for consumer groups.

Each broker group stores a consumer group's offsets and members only for its own queues, so these
calls ask every broker group and merge the answers.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

from keelmq.client._admin.stored_queue import OffsetSpec, StoredQueue
from keelmq.client._admin.topics import by_broker_group, checked_queue
from keelmq.client._net.cluster import Cluster
from keelmq.protocol.commands.groups import (
    DeleteGroup,
    GetGroup,
    GetGroupOffsets,
    GroupMember,
    GroupOffset,
    JobCounts,
    ListGroups,
    ResetOffsets,
)
from keelmq.protocol.commands.messages import GetOffsets
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import (
    CorruptData,
    GroupConflict,
    InvalidArgument,
    KeelError,
    UnknownGroup,
    UnknownTopic,
)
from keelmq.protocol.rpc.connection import ReplyT
from keelmq.protocol.text import safe_repr
from keelmq.protocol.wire_model import RequestWithReply

_GROUPS_AT_ONCE = 100


@dataclass(frozen=True)
class GroupInfo:
    name: str
    topics: list[str]  # The group has offsets in these.
    members: int


@dataclass(frozen=True)
class MemberInfo:
    id: str  # This is unique, which `client_id` need not be.
    client_id: str
    address: str


@dataclass(frozen=True)
class GroupQueueInfo:
    topic: str
    queue: int
    broker: str
    committed_offset: int | None
    start_offset: int
    end_offset: int
    lag: int  # This counts the offsets that are kept and not yet committed.
    oldest_unread_age: float | None  # This is in seconds.
    owner: MemberInfo | None
    parked: int  # These messages wait for a retry, or behind one. `lag` leaves them out.
    due: int  # This counts the retries whose time has come.
    # Only a shared group has these three. Its `lag` leaves out what it has finished out of order.
    ready: int | None = None
    running: int | None = None
    waiting: int | None = None  # These wait for a retry that is not yet due.
    # This counts the lag and the parked messages, each once.
    outstanding: int = field(default=0, compare=False)


@dataclass(frozen=True)
class GroupDescription:
    name: str
    members: list[MemberInfo]
    queues: list[GroupQueueInfo]
    shared: bool = False
    dead: int = 0  # This counts the dead letters that are kept, and neither resent nor dismissed.

    @property
    def lag(self) -> int:
        return sum(queue.lag for queue in self.queues)

    @property
    def outstanding(self) -> int:
        return sum(queue.outstanding for queue in self.queues)

    @property
    def ready(self) -> int:
        return sum(queue.ready or 0 for queue in self.queues)

    @property
    def running(self) -> int:
        return sum(queue.running or 0 for queue in self.queues)

    @property
    def waiting(self) -> int:
        return sum(queue.waiting or 0 for queue in self.queues)


@dataclass(frozen=True)
class OffsetChange:
    topic: str
    queue: int
    old_offset: int | None
    new_offset: int


@dataclass(frozen=True)
class Skipped:
    """The offsets from `offset` up to, but not including, `next_offset` were skipped."""

    topic: str
    queue: int
    offset: int
    next_offset: int
    unreadable: bool  # The range ends with a batch that cannot be read.


class _Group(NamedTuple):
    """What all broker groups together know of one consumer group."""

    layouts: list[TopicLayout]  # It has offsets in these topics, which are sorted by name.
    members: dict[int, MemberInfo]
    shared: bool
    dead: int


class _Queue(NamedTuple):
    offsets: GroupOffset
    jobs: JobCounts | None
    parked_in_lag: int


class GroupAdmin:
    """Serves one admin call, with the layouts of all topics as they were when the call began."""

    def __init__(self, cluster: Cluster, layouts: list[TopicLayout]) -> None:
        self._cluster = cluster
        self._layouts = {layout.topic_id: layout for layout in layouts}
        # The layouts also name broker groups that are down, whose part must not be overlooked.
        with_queues = {broker_group for layout in layouts for broker_group in layout.brokers}
        with_leader = {route.name for route in cluster.routes.listed.values() if route.leader}
        self._broker_groups = sorted(with_queues | with_leader)

    async def summaries(self) -> list[GroupInfo]:
        unique: set[str] = set()
        for broker_group in self._broker_groups:
            unique.update(await self._names_at(broker_group))
        names = sorted(unique)
        found: list[GroupInfo] = []
        for first in range(0, len(names), _GROUPS_AT_ONCE):
            calls = map(self._summary, names[first : first + _GROUPS_AT_ONCE])
            for outcome in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(outcome, GroupInfo):
                    found.append(outcome)
                elif not isinstance(outcome, UnknownGroup):  # A group may have just been deleted.
                    raise outcome
        return found

    async def describe(self, name: str) -> GroupDescription:
        layouts, members, shared, dead = await self._find(name)
        found: list[tuple[TopicLayout, _Queue]] = []
        for layout in layouts:
            with suppress(UnknownTopic):  # The topic may have just been deleted.
                found += [(layout, queue) for queue in await self._queues_with_ages(name, layout)]
        owners = {queue.offsets.owner for _layout, queue in found} - {None}
        if not owners.issubset(members):  # A member has just joined.
            members |= (await self._find(name)).members
        queues = [_queue_info(layout, *queue, members) for layout, queue in found]
        listed = [members[key] for key in sorted(members)]
        return GroupDescription(name, listed, queues, shared, dead)

    async def reset(
        self, name: str, to: OffsetSpec, topic: TopicLayout | None, queue: int | None, dry_run: bool
    ) -> list[OffsetChange]:
        layouts = [topic] if topic else (await self._find(name)).layouts
        if queue is not None and len(layouts) > 1:
            names = safe_repr([layout.name for layout in layouts])
            raise InvalidArgument(f"group {name!r} reads {names}: name the queue's topic as well")
        # Every change is planned, and so checked, before any is stored.
        plan = [(layout, await self._plan_reset(name, to, layout, queue)) for layout in layouts]
        if not dry_run:
            await self._store(name, plan)
        return [change for _layout, changes in plan for change in changes]

    async def skip(
        self, name: str, layout: TopicLayout, queue: int, count: int, dry_run: bool
    ) -> Skipped:
        stored = StoredQueue(self._cluster, layout, checked_queue(layout, queue))
        group = await self._find(name)
        if layout.name not in [topic.name for topic in group.layouts]:
            raise InvalidArgument(
                f"group {name!r} does not read topic {layout.name!r}: "
                f"`keelmq group describe {name}` lists its topics"
            )
        offsets = (await self._queues(name, layout, [queue]))[0].offsets
        first = _first_unread(offsets)
        if first < offsets.end:
            first = (await stored.probe(first)).offset
        if first >= offsets.end:
            raise InvalidArgument(
                f"group {name!r} is at the end of topic {layout.name!r} queue {queue}: there is "
                "nothing to skip"
            )
        next_offset = min(first + count, offsets.end)
        unreadable_until = (await stored.probe(next_offset - 1)).unreadable_until
        next_offset = max(next_offset, unreadable_until or 0)
        if not dry_run:
            change = OffsetChange(layout.name, queue, offsets.committed, next_offset)
            await self._store(name, [(layout, [change])], skip=True)
        return Skipped(layout.name, queue, first, next_offset, unreadable_until is not None)

    async def delete(self, name: str) -> None:
        # Without this check, the broker groups that have no members would delete their part.
        if (await self._find(name)).members:
            raise GroupConflict(
                f"group {name!r} has running members: close them first. "
                f"`keelmq group describe {name}` lists them"
            )
        requests = [(broker_group, DeleteGroup(group=name)) for broker_group in self._broker_groups]
        await self._write_all(requests, f"delete group {name!r}")

    async def check_exists(self, name: str) -> None:
        await self._find(name)

    async def _names_at(self, broker_group: str) -> list[str]:
        names: list[str] = []
        while True:
            request = ListGroups(after=names[-1] if names else "")
            page = await self._cluster.call(broker_group, request, what="list groups")
            names += page.groups
            if not page.more:
                return names

    async def _summary(self, name: str) -> GroupInfo:
        group = await self._find(name)
        return GroupInfo(name, [layout.name for layout in group.layouts], len(group.members))

    async def _find(self, name: str) -> _Group:
        request = GetGroup(group=name)
        topics: dict[int, str] = {}
        members: dict[int, MemberInfo] = {}
        shared = False
        dead = 0
        for broker_group in self._broker_groups:
            part = await self._cluster.call(broker_group, request, what=f"find group {name!r}")
            topics.update(part.topics)
            shared |= part.shared
            dead += part.dead_letters
            members |= {member.member_id: _member_info(member) for member in part.members}
        if not topics and not members:
            raise UnknownGroup(f"group {name!r} does not exist: `keelmq group list` shows all")
        layouts = [self._layouts[topic_id] for topic_id in topics.keys() & self._layouts.keys()]
        return _Group(sorted(layouts, key=lambda layout: layout.name), members, shared, dead)

    async def _queues_with_ages(self, name: str, layout: TopicLayout) -> list[_Queue]:
        try:
            return await self._queues(name, layout, range(layout.queues), ages=True)
        except CorruptData:  # A group that is stuck at damage most needs to be described.
            return await self._queues(name, layout, range(layout.queues))

    async def _queues(
        self, name: str, layout: TopicLayout, queues: Iterable[int], *, ages: bool = False
    ) -> list[_Queue]:
        what = f"read the offsets of {name!r}"
        found: list[_Queue] = []
        for broker_group, part in by_broker_group(layout, queues).items():
            request = GetGroupOffsets(group=name, topic_id=layout.topic_id, queues=part, ages=ages)
            reply = await self._cluster.call(broker_group, request, what=what, layout=layout)
            in_lag = dict(reply.parked_in_lag)
            overlaps = [in_lag.get(offsets.queue, 0) for offsets in reply.queues]
            found += map(_Queue, reply.queues, reply.jobs or repeat(None), overlaps)
        return sorted(found, key=lambda queue: queue.offsets.queue)

    async def _offsets_at_time(
        self, layout: TopicLayout, queues: Iterable[int], time_ms: int
    ) -> dict[int, int]:
        what = f"search topic {layout.name!r}"
        found: dict[int, int] = {}
        for broker_group, part in by_broker_group(layout, queues).items():
            request = GetOffsets(topic_id=layout.topic_id, queues=part, time_ms=time_ms)
            reply = await self._cluster.call(broker_group, request, what=what, layout=layout)
            found |= {offsets.queue: offsets.at_time for offsets in reply.queues}
        return found

    async def _plan_reset(
        self, name: str, to: OffsetSpec, layout: TopicLayout, queue: int | None
    ) -> list[OffsetChange]:
        queues = range(layout.queues) if queue is None else [checked_queue(layout, queue)]
        at_time: dict[int, int] = {}
        if to.time_ms is not None:
            at_time = await self._offsets_at_time(layout, queues, to.time_ms)
        changes = []
        for old, *_counts in await self._queues(name, layout, queues):
            if to.offset is None:
                offset = old.end if to.start == "latest" else at_time.get(old.queue, old.start)
            elif old.start <= to.offset <= old.end:
                offset = to.offset
            else:
                raise InvalidArgument(
                    f"offset {to.offset} is not in topic {layout.name!r} queue {old.queue}: give "
                    f"one from {old.start} to {old.end}, or name another queue. Nothing was reset"
                )
            changes.append(OffsetChange(layout.name, old.queue, old.committed, offset))
        return changes

    async def _store(
        self, name: str, plan: list[tuple[TopicLayout, list[OffsetChange]]], *, skip: bool = False
    ) -> None:
        requests = []
        for layout, changes in plan:
            new_offsets = {change.queue: change.new_offset for change in changes}
            for broker_group, part in by_broker_group(layout, new_offsets).items():
                offsets = [(queue, new_offsets[queue]) for queue in part]
                request = ResetOffsets(
                    group=name, topic_id=layout.topic_id, offsets=offsets, skip=skip
                )
                requests.append((broker_group, request))
        await self._write_all(requests, f"move the offsets of group {name!r}")

    async def _write_all(
        self, requests: Iterable[tuple[str, RequestWithReply[ReplyT]]], what: str
    ) -> None:
        """Send each request to its broker group in turn. An error says if some were stored."""
        for stored_count, (broker_group, request) in enumerate(requests):
            try:
                await self._cluster.call(broker_group, request, what=what, writes=True)
            except KeelError as error:
                if stored_count == 0:
                    raise
                raise type(error)(
                    f"{error}. A part of the change was stored: `keelmq group describe` shows it",
                    outcome_unknown=True,
                    details=error.details,
                ) from None


def _first_unread(offsets: GroupOffset) -> int:
    return max(offsets.committed or 0, offsets.start)


def _member_info(member: GroupMember) -> MemberInfo:
    return MemberInfo(f"{member.member_id:016x}", member.client_id, member.address)


def _queue_info(
    layout: TopicLayout,
    offsets: GroupOffset,
    jobs: JobCounts | None,
    parked_in_lag: int,
    members: dict[int, MemberInfo],
) -> GroupQueueInfo:
    lag = jobs.lag if jobs else max(0, offsets.end - _first_unread(offsets))
    return GroupQueueInfo(
        topic=layout.name,
        queue=offsets.queue,
        broker=layout.broker_of(offsets.queue),
        committed_offset=offsets.committed,
        start_offset=offsets.start,
        end_offset=offsets.end,
        lag=lag,
        oldest_unread_age=None if offsets.unread_age_ms is None else offsets.unread_age_ms / 1000,
        owner=None if offsets.owner is None else members.get(offsets.owner),
        parked=offsets.parked,
        due=offsets.lines_due,
        ready=jobs.ready if jobs else None,
        running=jobs.running if jobs else None,
        waiting=jobs.waiting if jobs else None,
        outstanding=lag + offsets.parked - parked_in_lag,
    )
