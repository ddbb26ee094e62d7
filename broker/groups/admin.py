"""Inspecting, resetting and deleting consumer groups."""

import heapq
import logging
from collections.abc import Collection
from typing import Protocol

from keelmq.broker.core.reads import Reads
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.core.writes import Writes
from keelmq.broker.groups.service import GroupService
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.changes import GroupChange
from keelmq.broker.state.offsets import StoredOffset
from keelmq.broker.state.retry_queries import parked_in_lag
from keelmq.broker.store.reader import QueueReader
from keelmq.daemon.server import rights_of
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
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import GroupConflict, InvalidArgument
from keelmq.protocol.rpc.connection import Call, Handlers, Steps

log = logging.getLogger("keelmq.groups")

_GROUPS_PER_PAGE = 1000


class SharedGroups(Protocol):
    """What only the service of shared groups knows and does."""

    def members_of(self, name: str) -> Collection[GroupMember]: ...

    def job_counts(self, name: str, key: QueueKey) -> JobCounts | None: ...

    def reset(self, name: str, offsets: dict[QueueKey, int], *, only_forward: bool) -> None: ...

    def deleted(self, name: str) -> None: ...


class GroupAdminHandlers:
    def __init__(
        self,
        replica: Replica,
        topics: TopicLookup,
        reads: Reads,
        writes: Writes,
        groups: GroupService,
        shared: SharedGroups,
    ) -> None:
        self._replica = replica
        self._store = replica.store
        self._topics = topics
        self._reads = reads
        self._writes = writes
        self._groups = groups
        self._shared = shared

    def handlers(self) -> Handlers:
        return {
            ListGroups: self.list_page,
            GetGroup: self.get,
            GetGroupOffsets: self.offsets,
            ResetOffsets: self.reset,
            DeleteGroup: self.delete,
        }

    def list_page(self, call: Call, request: ListGroups) -> None:
        coordinator = self._groups.coordinator()
        rights = rights_of(call)
        known = self._store.state.offsets.groups.keys() | coordinator.running_groups()
        rest = [name for name in known if name > request.after and rights.sees_group(name)]
        page = heapq.nsmallest(_GROUPS_PER_PAGE, rest)
        reply = ListGroups.Reply(groups=page, more=len(page) < len(rest))
        self._writes.reply_when_readable(call, reply)

    def get(self, call: Call, request: GetGroup) -> None:
        coordinator = self._groups.coordinator()
        rights = rights_of(call)
        offsets = coordinator.offset_store.offsets_of(request.group)
        reply = GetGroup.Reply(
            topics=[
                (topic_id, name)
                for topic_id in {topic_id for topic_id, _queue in offsets}
                if (name := self._topics.topic_name(topic_id)) and rights.sees_topic(name)
            ],
            members=self._members_of(request.group),
            shared=request.group in self._store.state.shares.groups,
            dead_letters=self._store.state.dead_letter_count(request.group),
        )
        self._writes.reply_when_readable(call, reply)

    def _members_of(self, name: str) -> list[GroupMember]:
        return [*self._groups.coordinator().listed_members(name), *self._shared.members_of(name)]

    async def offsets(self, call: Call, request: GetGroupOffsets) -> None:
        coordinator = self._groups.coordinator()
        store = self._store
        jobs: dict[int, JobCounts | None] = {}
        metadata: dict[int, str] = {}
        in_lag: dict[int, int] = {}

        def look_up(queue: int, reader: QueueReader) -> GroupOffset:
            key = request.topic_id, queue
            jobs[queue] = self._shared.job_counts(request.group, key)
            committed = None
            if stored := store.state.stored_offset(request.group, key):
                committed = self._reads.surviving_offset(reader, stored.offset, stored.epoch)
                if stored.metadata:
                    metadata[queue] = stored.metadata
            unread = max(committed or 0, reader.start)
            time_ms = reader.rough_time_at(unread) if request.ages and unread < reader.end else None
            age_ms = None if time_ms is None else max(0, store.scheduler.now_ms() - time_ms)
            retries = store.state.retries_of(request.group, key)
            if count := parked_in_lag(store.state, request.group, key, range(unread, reader.end)):
                in_lag[queue] = count
            return GroupOffset(
                queue=queue,
                committed=committed,
                start=reader.start,
                end=reader.end,
                unread_age_ms=age_ms,
                owner=coordinator.listed_owner_id(request.group, key),
                parked=store.state.parked_count(request.group, key),
                lines_due=retries.lines_due(store.pending_clock_ms()) if retries else 0,
            )

        queues = await self._reads.search_each(request.topic_id, request.queues, look_up)
        counts = [jobs[queue] for queue in request.queues] if any(jobs.values()) else None
        reply = GetGroupOffsets.Reply.model_construct(
            queues=queues,
            jobs=counts,
            metadata=list(metadata.items()),
            parked_in_lag=list(in_lag.items()),
        )
        self._writes.reply_when_readable(call, reply)

    def reset(self, call: Call, request: ResetOffsets) -> Steps:
        yield  # A large reset is atomic, and so needs a turn apart from its parsing.
        self._replica.writer()  # This raises unless the broker may write now.
        coordinator = self._groups.coordinator()
        for queue, offset in request.offsets:
            topic = self._topics.with_queue(request.topic_id, queue)
            if offset > topic.ends[queue]:
                raise InvalidArgument(
                    f"offset {offset} is beyond the end of topic {topic.layout.name!r} queue "
                    f"{queue}, which is {topic.ends[queue]}: nothing was reset"
                )
        offsets = {(request.topic_id, queue): offset for queue, offset in request.offsets}
        is_shared = request.group in self._store.state.shares.groups
        if is_shared:
            self._shared.reset(request.group, offsets, only_forward=request.skip)
        else:
            stored = {key: StoredOffset(offset) for key, offset in offsets.items()}
            coordinator.offset_store.store(request.group, stored)
            coordinator.offsets_replaced(request.group, stored)
        # A message that will be read again must not also come back from its retry line. But
        # one that retention has removed from the queue has no other way back.
        start_of = self._store.state.topics.start_of
        self._replica.writer().append_steps(
            [
                ("unpark_from", request.group, *key, max(offset, start_of(key) or 0))
                for key, offset in offsets.items()
                if self._store.state.parked_count(request.group, key)
                and not (is_shared and request.skip)
            ]
        )
        self._groups.rebalance_soon()
        log.info("reset %d offsets of group %s", len(offsets), request.group)
        self._writes.reply_when_committed(call, ResetOffsets.Reply())

    def delete(self, call: Call, request: DeleteGroup) -> None:
        writer = self._replica.writer()
        coordinator = self._groups.coordinator()
        if self._members_of(request.group):
            raise GroupConflict(
                f"group {request.group!r} has running members: close them first. "
                f"`keelmq group describe {request.group}` lists them"
            )
        if keys := list(coordinator.offset_store.offsets_of(request.group)):
            writer.append(GroupChange(group=request.group, places=None))
            coordinator.offsets_replaced(request.group, keys)
            self._shared.deleted(request.group)
            log.info("deleted group %s", request.group)
        self._writes.reply_when_committed(call, DeleteGroup.Reply())
