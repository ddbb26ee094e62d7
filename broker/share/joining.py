"""`join_share`: admitting a member, and giving it back the leases that it claims."""

from collections.abc import Callable
from functools import partial

from keelmq.broker.core.reads import Reads
from keelmq.broker.core.scheduler import YIELD_EVERY_S
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.core.writes import Writes
from keelmq.broker.groups.offset_store import check_room_for_offsets
from keelmq.broker.groups.service import GroupService, check_dead_letter_name, check_queue_count
from keelmq.broker.replication.replica import Replica
from keelmq.broker.share.group import ShareGroup
from keelmq.broker.share.leadership import Leadership
from keelmq.broker.share.leases import Member, SharedQueue
from keelmq.broker.state import shares
from keelmq.broker.state.offsets import StoredOffset
from keelmq.broker.state.pending import Step
from keelmq.broker.store.reader import QueueReader
from keelmq.protocol.commands.share import JoinShare, LeaseClaim, RankedTopic
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import AssignmentLost, GroupConflict, UnknownTopic
from keelmq.protocol.limits import MAX_SHARED_MEMBERS
from keelmq.protocol.rpc.connection import Call
from keelmq.protocol.rpc.pacing import Pacer
from keelmq.protocol.text import safe_repr

# For a queue and an epoch, this is where the messages end that were read there and still exist.
_SurvivingEnds = dict[tuple[QueueKey, int], int]


class JoinHandler:
    def __init__(
        self,
        replica: Replica,
        topics: TopicLookup,
        reads: Reads,
        writes: Writes,
        groups: GroupService,
        leadership: Callable[[], Leadership],
    ) -> None:
        self._replica = replica
        self._store = replica.store
        self._topics = topics
        self._reads = reads
        self._writes = writes
        self._groups = groups
        self._leadership = leadership

    async def join(self, call: Call, request: JoinShare) -> None:
        leadership = self._leadership()
        connection = call.connection
        if leadership.member_on(connection):
            leadership.renew(connection)  # It is alive, even if nothing can be written for now.
        self._replica.check_feature_level(shares.FROM_LEVEL, "a shared consumer")
        assert connection.peer is not None
        member = Member(
            id=request.member_id,
            group=request.group,
            connection=connection,
            client_id=connection.peer.name,
            tags=None if request.tags is None else frozenset(request.tags),
            lease_ms=request.lease_ms,
            max_attempts=request.max_attempts,
        )
        self._check_may_join(leadership, member)
        check_queue_count(self._store.state, {topic.topic_id for topic in request.topics})
        time_ms = self._store.scheduler.now_ms()
        pacer = Pacer(YIELD_EVERY_S)
        for topic in request.topics:
            await pacer.yield_if_due()
            await self._store_starts(leadership, member, request, topic)
        surviving_ends = await self._surviving_ends(request.claims)

        self._check_may_join(leadership, member)
        group = leadership.add(member)
        member.subscribe(request.topics)
        group.follow_state(leadership.now_ms)
        reply = JoinShare.Reply.model_construct(finished=[], failed=[], lost=[], time_ms=time_ms)
        steps: list[Step] = []
        for claim in request.claims:
            if queue := group.queue_of(claim.span):
                end = surviving_ends[queue.key, claim.epoch]
                steps += self._grant(group, member, queue, claim, end, reply)
            else:
                reply.lost.append(claim.span)
        leadership.append_if_possible(steps)
        self._writes.reply_when_committed(call, reply)

    def _check_may_join(self, leadership: Leadership, member: Member) -> None:
        if self._leadership() is not leadership:
            raise AssignmentLost("the broker's role changed during the join: join again")
        name = member.group
        state = self._store.state
        if name not in state.shares.groups:
            check_dead_letter_name(state, name)
            # A group that has only been reset is of neither kind yet.
            was_read = any(each.tags_digest for each in state.offsets.of(name).values())
            coordinator = self._groups.coordinator()
            is_running = coordinator.members_of(name) or coordinator.external_group(name)
            if was_read or is_running or name in state.pending.parking.count_by_group:
                raise GroupConflict(
                    f"group {name!r} is an ordinary group, so a shared consumer cannot join it: "
                    f"give it another group, or run `keelmq group delete {name}`"
                )
        others = leadership.groups[name].members if name in leadership.groups else {}
        if member.id in others:
            return
        if len(others) >= MAX_SHARED_MEMBERS:
            raise GroupConflict(f"group {name!r} has its limit of {MAX_SHARED_MEMBERS} members")
        if (other := next(iter(others.values()), None)) and other.tags != member.tags:
            theirs = "no tags" if other.tags is None else safe_repr(sorted(other.tags))
            raise GroupConflict(
                f"the members of group {name!r} filter by {theirs}, so one with other tags would "
                "skip their messages: close them all first, or use another group"
            )

    async def _store_starts(
        self, leadership: Leadership, member: Member, request: JoinShare, ranked: RankedTopic
    ) -> None:
        """Store where the group starts, in those of the topic's queues that are new to it."""
        topic_id = ranked.topic_id
        missing = self.unopened_queues(member.group, topic_id)
        if not missing:
            return
        layout = self._topics.with_queue(topic_id, missing[0]).layout
        is_new = topic_id not in self._store.state.offsets.topics_of(member.group)

        def find_start(queue: int, reader: QueueReader) -> int:
            if not is_new or request.start == "earliest" or queue >= ranked.start_below:
                return reader.start
            return reader.end if request.start == "latest" else reader.offset_at_time(request.start)

        starts = await self._reads.search_each(topic_id, missing, find_start)
        self._check_may_join(leadership, member)
        if is_new:
            offsets = self._store.state.offsets
            self._groups.reserve.take(offsets, member.group, member.client_id, layout, len(missing))
        self.open_queues(member.group, topic_id, dict(zip(missing, starts, strict=True)))

    def unopened_queues(self, group: str, topic_id: int) -> list[int]:
        """List the topic's queues here in which the group has no progress yet."""
        state = self._store.state
        topic = state.topics.by_id.get(topic_id)
        if topic is None:
            raise UnknownTopic(f"no topic has the id {topic_id}: it may have been deleted")
        known = state.shares.groups.get(group, {})
        queues = self._topics.local_queues(topic.layout)
        return [queue for queue in queues if (topic_id, queue) not in known]

    def open_queues(self, group: str, topic_id: int, starts: dict[int, int]) -> None:
        """Begin at these offsets, unless a reset or another member has come first."""
        state = self._store.state
        offsets = state.offsets.of(group)
        queues = [queue for queue in self.unopened_queues(group, topic_id) if queue in starts]
        added = sum((topic_id, queue) not in offsets for queue in queues)
        check_room_for_offsets(state.offsets, group, added)
        steps: list[Step] = []
        for queue in queues:
            stored = offsets.get((topic_id, queue)) or StoredOffset(starts[queue])
            steps.append(("share", group, topic_id, queue, stored.offset))
        self._replica.writer().append_steps(steps)

    async def _surviving_ends(self, claims: list[LeaseClaim]) -> _SurvivingEnds:
        """If an epoch lost its tail, the offsets of that tail now belong to other messages."""

        def find_end(epoch: int, reader: QueueReader) -> int:
            return self._reads.surviving_offset(reader, reader.end, epoch)

        ends: _SurvivingEnds = {}
        pacer = Pacer(YIELD_EVERY_S)
        for key, epoch in dict.fromkeys((claim.span.key, claim.epoch) for claim in claims):
            await pacer.yield_if_due()
            try:
                ends[key, epoch] = await self._reads.search(*key, partial(find_end, epoch))
            except UnknownTopic:
                ends[key, epoch] = 0
        return ends

    def _grant(
        self,
        group: ShareGroup,
        member: Member,
        queue: SharedQueue,
        claim: LeaseClaim,
        surviving_end: int,
        reply: JoinShare.Reply,
    ) -> list[Step]:
        """Lease what is still free of a claim, and return the steps that take its crashes back."""
        span = claim.span
        progress = queue.progress
        granted, finished, failed, lost = [], [], [], []
        steps: list[Step] = []
        for offset in range(span.first, span.end):
            parked = self._store.state.parked_at(group.name, queue.key, offset)
            is_with_another = offset in queue.out and (queue, offset) not in group.suspects
            if offset < surviving_end and parked and parked.attempts >= claim.attempt:
                failed.append(offset)
            elif offset >= surviving_end or is_with_another:
                lost.append(offset)
            elif offset in progress.done and parked is None:
                finished.append(offset)
            else:
                granted.append(offset)
                group.clear_suspect(queue, offset)
                # The member is alive after all, so the end of its connection was no crash.
                crashes = max(0, claim.attempt - 1 - (parked.attempts if parked else 0))
                if progress.crashes.get(offset, 0) > crashes:
                    steps.append(("crashes", group.name, *queue.key, offset, crashes))
                elif queue.is_suspect(offset):
                    member.take_suspect(queue, offset, self._leadership().now_ms)
        if granted:
            group.lease(member, queue, granted, begun=claim.begun)
        if finished or failed or lost:
            reply.failed += queue.spans_of(failed)
            reply.finished += queue.spans_of(finished)
            reply.lost += queue.spans_of(lost)
        return steps
