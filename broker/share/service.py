"""Wiring shared groups together, and answering the rest of the broker about them."""

import asyncio
import logging
from collections.abc import Collection, Iterator
from contextlib import suppress

from keelmq.broker.core.reads import Reads
from keelmq.broker.core.scheduler import BrokerScheduler
from keelmq.broker.core.stats import Stats
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.core.writes import Writes
from keelmq.broker.groups.offset_store import check_room_for_offsets
from keelmq.broker.groups.service import GroupService
from keelmq.broker.pending.dead_letters import DeadLetterQueues
from keelmq.broker.replication.leader import Leader
from keelmq.broker.replication.replica import Replica
from keelmq.broker.share.group import ShareGroup
from keelmq.broker.share.joining import JoinHandler
from keelmq.broker.share.leadership import Leadership
from keelmq.broker.share.leases import SharedQueue
from keelmq.broker.share.reading import BatchReader
from keelmq.broker.share.receiving import ReceiveHandler
from keelmq.broker.share.settling import SettleHandlers
from keelmq.broker.state.pending import Step
from keelmq.broker.store.keeper import QueueEnds
from keelmq.protocol.commands.groups import GroupMember, JobCounts
from keelmq.protocol.commands.share import JoinShare, LeaveShare, Nack, Receive, UpdateLeases
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import DiskFull, KeelError
from keelmq.protocol.rpc.connection import Handlers
from keelmq.protocol.units import MIB

log = logging.getLogger("keelmq.groups")

# Retention comes back for more twice a second.
_KEPT_PER_PASS = 200
_KEPT_BYTES_PER_PASS = 8 * MIB


class ShareService:
    """Owns the `Leadership`, which there is only while this broker leads. No stand-in leases."""

    def __init__(
        self,
        replica: Replica,
        scheduler: BrokerScheduler,
        topics: TopicLookup,
        reads: Reads,
        writes: Writes,
        stats: Stats,
        groups: GroupService,
        dead_letters: DeadLetterQueues,
    ) -> None:
        self._replica = replica
        self._store = replica.store
        self._leader: Leader | None = None
        self._leadership: Leadership | None = None
        self._topics_revision = 0
        self._may_have_grown: set[tuple[str, int]] = set()  # Each is a group and a topic's id.
        self._dead_lettering: asyncio.Task[None] | None = None
        batches = BatchReader(replica.store, topics)
        self._joining = JoinHandler(replica, topics, reads, writes, groups, self._current)
        self._receiving = ReceiveHandler(replica, scheduler, reads, batches, stats, self._current)
        self._settling = SettleHandlers(
            replica, reads, writes, batches, stats, dead_letters, self._current
        )

    def handlers(self) -> Handlers:
        return {
            JoinShare: self._joining.join,
            Receive: self._receiving.receive,
            UpdateLeases: self._settling.update,
            Nack: self._settling.nack,
            LeaveShare: self._settling.leave,
        }

    def _current(self) -> Leadership:
        self._replica.check_leading()
        assert self._leadership is not None
        return self._leadership

    def _group(self, name: str) -> ShareGroup | None:
        return self._leadership.groups.get(name) if self._leadership else None

    # Events

    def role_changed(self) -> None:
        leader = self._replica.leader if self._replica.leading else None
        if leader is self._leader:
            return
        if self._leadership is not None:
            self._leadership.end()
        if self._dead_lettering is not None:
            self._dead_lettering.cancel()
        self._leader = leader
        self._leadership = None if leader is None else Leadership(self._replica)
        self._topics_revision = self._store.state.topics.changes.revision
        self._may_have_grown.clear()

    def topics_changed(self) -> None:
        """The record that changed them is still being applied, so new queues wait for a tick."""
        if (leadership := self._leadership) is None:
            return
        journal = self._store.state.topics.changes
        changes = journal.since(self._topics_revision)
        self._topics_revision = journal.revision
        changed = None if changes is None else {topic_id for topic_id, _name in changes}
        for group in leadership.groups.values():
            read = group.topic_ids if changed is None else group.topic_ids & changed
            if read:
                self._may_have_grown.update((group.name, topic_id) for topic_id in read)
                group.follow_state(leadership.now_ms)

    def parking_changed(self, only_group: str | None) -> None:
        """Look again at what is parked, in one group or in all."""
        for name, key in self._store.state.queues_with_parked() if self._leadership else ():
            group = self._group(name) if only_group in (None, name) else None
            if group is not None and key in group.queues:
                group.mark_ready(group.queues[key])

    def tick(self, step_ms: int) -> None:
        if (leadership := self._leadership) is None:
            return
        leadership.tick(step_ms)
        if self._may_have_grown:
            self._open_new_queues(leadership)
        if leadership.poison and (self._dead_lettering is None or self._dead_lettering.done()):
            work = self._settling.dead_letter_poison(leadership)
            self._dead_lettering = asyncio.get_running_loop().create_task(work)

    def _open_new_queues(self, leadership: Leadership) -> None:
        for name, topic_id in sorted(self._may_have_grown):
            group = self._group(name)
            with suppress(KeelError):  # The next tick tries again.
                if group is not None and topic_id in group.topic_ids:
                    starts = dict.fromkeys(self._joining.unopened_queues(name, topic_id), 0)
                    self._joining.open_queues(name, topic_id, starts)
                    group.follow_state(leadership.now_ms)
                self._may_have_grown.remove((name, topic_id))

    def prepare_for_retention(self, starts: QueueEnds) -> bool:
        """Park the running jobs that lie before these offsets. Return whether all are safe."""
        if (leadership := self._leadership) is None:
            return True
        if leadership.awaits_claims():
            return False
        stop_at = self._store.log.end + _KEPT_BYTES_PER_PASS
        for count, (group, queue, offset) in enumerate(_out_before(leadership, starts)):
            if count == _KEPT_PER_PASS or self._store.log.end > stop_at:
                return False
            try:
                self._settling.keep_from_retention(group, queue, offset)
            except DiskFull:  # Only retention can make room, so it must not wait.
                log.error("the disk is full, so running jobs cannot come again if they fail")
                break
            except KeelError as error:
                if error.retriable:
                    return False
                log.error("retention takes a running job of group %s: %s", group.name, error)
        return True

    # What the admin's handlers and the metrics ask

    def members_of(self, name: str) -> Collection[GroupMember]:
        group = self._group(name)
        members = group.members.values() if group else ()
        return [GroupMember(member.id, member.client_id, member.address) for member in members]

    def job_counts(self, name: str, key: QueueKey) -> JobCounts | None:
        """Return None unless the group is shared, and reads this queue."""
        store = self._store
        progress = store.state.shares.get(name, key)
        if progress is None:
            return None
        topic_id, number = key
        topic = store.state.topics.by_id[topic_id]
        end = store.watermark.visible_end(key, topic.ends[number])
        unfinished = progress.done.count_missing(topic.starts[number], end)
        running: set[int] = set()
        if (group := self._group(name)) and (queue := group.queues.get(key)):
            running = queue.out - {offset for each, offset in group.suspects if each is queue}
        due = waiting = running_from_log = 0
        if retries := store.state.retries_of(name, key):
            now_ms = store.pending_clock_ms()
            held = [retries.messages[each] for each in retries.messages.keys() & running]
            held_due = sum(parked.due_ms <= now_ms for parked in held)
            due = retries.lines_due(now_ms) - held_due
            waiting = len(retries.messages) - len(held) - due
            running_from_log -= len(held)
        running_from_log += len(running)
        return JobCounts(
            unfinished, max(0, unfinished - running_from_log) + due, len(running), waiting
        )

    def reset(self, name: str, offsets: dict[QueueKey, int], *, only_forward: bool) -> None:
        """Make these the first unfinished offsets. A reset finishes nothing after them."""
        leadership = self._current()
        state = self._store.state
        known = state.shares.groups[name]
        added = len(offsets.keys() - state.offsets.of(name).keys())
        check_room_for_offsets(state.offsets, name, added)
        skipped = {key: offset for key, offset in offsets.items() if only_forward and key in known}
        steps: list[Step] = [
            ("done", name, *key, 0, offset) if key in skipped else ("share", name, *key, offset)
            for key, offset in offsets.items()
        ]
        self._replica.writer().append_steps(steps)
        if group := self._group(name):
            group.follow_state(leadership.now_ms)
            for key, offset in skipped.items():
                group.skip_to(group.queues[key], offset)

    def deleted(self, name: str) -> None:
        self._current().forget(name)


def _out_before(
    leadership: Leadership, starts: QueueEnds
) -> Iterator[tuple[ShareGroup, SharedQueue, int]]:
    """Yield the messages that are out, lie before these offsets, and have no parked copy."""
    for group in leadership.groups.values():
        for (topic_id, number), queue in group.queues.items():
            ends = starts.get(topic_id, ())
            start = ends[number] if number < len(ends) else 0
            if queue.progress.first_unfinished < start:
                for offset in sorted(each for each in queue.out if each < start):
                    if offset not in queue.progress.done:
                        yield group, queue, offset
