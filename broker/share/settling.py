"""What becomes of leased messages: they are acknowledged, returned, parked or dead-lettered."""

import logging
from collections.abc import Callable
from functools import partial

from keelmq.broker.core.reads import Reads
from keelmq.broker.core.scheduler import YIELD_EVERY_S
from keelmq.broker.core.stats import Stats
from keelmq.broker.core.writes import Writes
from keelmq.broker.groups.service import check_dead_letter_name
from keelmq.broker.pending.dead_letters import DeadLetterQueues
from keelmq.broker.pending.parking import check_same_epoch
from keelmq.broker.pending.room import check_room_to_park
from keelmq.broker.replication.replica import Replica
from keelmq.broker.share.group import ShareGroup
from keelmq.broker.share.leadership import Leadership, Poison
from keelmq.broker.share.leases import Member, SharedQueue
from keelmq.broker.share.reading import BatchReader
from keelmq.broker.state.parking import Parked
from keelmq.broker.state.pending import Step, step_to_add
from keelmq.broker.store.archive.cache import ArchiveMiss
from keelmq.broker.store.pending_records import AddressedBatch
from keelmq.broker.store.reader import IndexMismatch
from keelmq.protocol.batch import cut_batch, decode_batch
from keelmq.protocol.commands.pending import own_line
from keelmq.protocol.commands.share import FailedAttempt, LeaveShare, Nack, Span, UpdateLeases
from keelmq.protocol.dead_letters import DeadLetterInfo
from keelmq.protocol.errors import AssignmentLost, Busy, KeelError, OffsetGap
from keelmq.protocol.ranges import runs_of
from keelmq.protocol.rpc.connection import Call
from keelmq.protocol.rpc.pacing import Pacer
from keelmq.protocol.wire_model import Failure

log = logging.getLogger("keelmq.groups")

_POISON_REASON = "the worker's process died each time that it handled the message"
_PUT_OFF_MS = 10_000

_Held = dict[SharedQueue, set[int]]


class SettleHandlers:
    """A lease ends only after the record that says what became of its message."""

    def __init__(
        self,
        replica: Replica,
        reads: Reads,
        writes: Writes,
        batches: BatchReader,
        stats: Stats,
        dead_letters: DeadLetterQueues,
        leadership: Callable[[], Leadership],
    ) -> None:
        self._replica = replica
        self._store = replica.store
        self._reads = reads
        self._writes = writes
        self._batches = batches
        self._stats = stats
        self._dead_letters = dead_letters
        self._leadership = leadership

    def update(self, call: Call, request: UpdateLeases) -> UpdateLeases.Reply | None:
        leadership = self._leadership()
        member = leadership.renew(call.connection)
        group = leadership.groups[member.group]
        lost: list[Span] = []
        done = _held(group, member, request.done, lost)
        if done:
            steps = [step for each in done.items() for step in self._finishing(group, *each)]
            self._replica.writer().append_steps(steps)
        for queue, offsets in done.items():
            group.end_leases(member, queue, offsets)
        for queue, offsets in _held(group, member, request.returned, lost).items():
            group.take_back(member, queue, offsets, leadership.now_ms)
        for queue, offsets in _held(group, member, request.begun, lost).items():
            member.begin(queue, offsets)
        reply = UpdateLeases.Reply.trusted(lost=lost)
        if not done and not lost:
            return reply
        self._writes.reply_when_committed(call, reply)
        return None

    def leave(self, call: Call, request: LeaveShare) -> None:
        leadership = self._leadership()
        if member := leadership.member_on(call.connection):
            leadership.leave(member)
        self._writes.reply_when_committed(call, LeaveShare.Reply())

    async def nack(self, call: Call, request: Nack) -> None:
        leadership = self._leadership()
        member = leadership.renew(call.connection)
        group = leadership.groups[member.group]
        epoch = self._replica.writer().epoch
        if any(failure.delay_ms is None for failure in request.failures):
            await self._dead_letters.prepare(group.name)
        results: list[Failure | None] = []
        pacer = Pacer(YIELD_EVERY_S)
        for failure in request.failures:
            await pacer.yield_if_due()
            try:
                await self._nack_one(group, member, failure)
                results.append(None)
            except KeelError as error:
                if not error.retriable:
                    _put_off(group, member, failure, leadership.now_ms + _PUT_OFF_MS)
                results.append(Failure.of(error))
        check_same_epoch(self._store, epoch)
        self._writes.reply_when_committed(call, Nack.Reply.model_construct(results=results))

    async def _nack_one(self, group: ShareGroup, member: Member, failure: FailedAttempt) -> None:
        offset = failure.offset

        def held_queue() -> SharedQueue:
            queue = group.queue_of(failure)
            if queue is None or not member.held_of(queue, offset, offset + 1):
                raise AssignmentLost("the member does not hold this lease")
            return queue

        await self._warm(group, held_queue(), offset)
        queue = held_queue()
        if failure.delay_ms is None:
            self._dead_letter(
                group, queue, offset, failure.attempt, failure.reason, failure.traceback
            )
        else:
            delay_ms = failure.delay_ms
            due_ms = self._store.due_in(delay_ms) if delay_ms else self._store.pending_clock_ms()
            if not self._store.state.parked_at(group.name, queue.key, offset):
                check_room_to_park(self._store.state, group.name)
            self._park(group, queue, offset, failure.attempt, due_ms)
        group.end_leases(member, queue, {offset})
        group.mark_ready(queue)

    async def dead_letter_poison(self, leadership: Leadership) -> None:
        """One that cannot be stored stays a suspect, and is judged again after its next crash."""
        pacer = Pacer(YIELD_EVERY_S)
        while leadership.poison and not leadership.ended:
            await pacer.yield_if_due()
            poison = leadership.poison[0]
            try:
                await self._dead_letter_poison(poison)
            except KeelError as error:
                log.warning("group %s cannot dead-letter a message: %s", poison.group.name, error)
            leadership.poison.popleft()

    async def _dead_letter_poison(self, poison: Poison) -> None:
        group, queue, offset, attempts = poison
        await self._dead_letters.prepare(group.name)
        await self._warm(group, queue, offset)
        if (queue, offset) in group.suspects:  # Its member may have come back for it.
            self._dead_letter(group, queue, offset, attempts, _POISON_REASON)
            group.clear_suspect(queue, offset)

    def keep_from_retention(self, group: ShareGroup, queue: SharedQueue, offset: int) -> None:
        """Park a message that is out, so that it can still come again once its segment is gone."""
        crashes = queue.progress.crashes.get(offset, 0)
        count_crashes = "crashes", group.name, *queue.key, offset, crashes
        self._park(group, queue, offset, 0, self._store.pending_clock_ms(), count_crashes)

    def _finishing(self, group: ShareGroup, queue: SharedQueue, offsets: set[int]) -> list[Step]:
        about = group.name, *queue.key
        steps: list[Step] = [("done", *about, *run) for run in runs_of(offsets)]
        if retries := self._store.state.retries_of(group.name, queue.key):
            steps += [("unpark", *about, each) for each in offsets if each in retries.messages]
        return steps

    async def _warm(self, group: ShareGroup, queue: SharedQueue, offset: int) -> None:
        """Spare `_copy_of` a wait for the disk."""
        if parked := self._store.state.parked_at(group.name, queue.key, offset):
            await self._reads.warm_pending([parked])
        else:
            await self._reads.search(*queue.key, partial(self._batches.message_at, offset=offset))

    def _copy_of(
        self, group: ShareGroup, queue: SharedQueue, offset: int
    ) -> tuple[AddressedBatch, int]:
        """Return the message and its timestamp."""
        if parked := self._store.state.parked_at(group.name, queue.key, offset):
            if batch := self._reads.read_pending(parked):
                return batch, parked.time_ms
        else:
            try:
                found = self._batches.message_at(
                    self._batches.reader(queue.key, may_wait=True), offset
                )
            except IndexMismatch:
                raise Busy("the broker must first rebuild its indexes") from None
            except ArchiveMiss:
                raise Busy("the message must first be read from the archive") from None
            if found is not None:
                encoded, time_ms = found
                return AddressedBatch(*queue.key, b"".join(encoded.parts), encoded.crc), time_ms
        raise OffsetGap(f"a full disk or a repair has taken the message at offset {offset}")

    def _park(
        self,
        group: ShareGroup,
        queue: SharedQueue,
        offset: int,
        attempts: int,
        due_ms: int,
        *more_steps: Step,
    ) -> None:
        about = group.name, *queue.key, offset
        steps = [("done", *about, offset + 1), *more_steps]
        if self._store.state.parked_at(group.name, queue.key, offset):
            self._replica.writer().append_steps([("postpone", *about, attempts, due_ms), *steps])
            return
        batch, time_ms = self._copy_of(group, queue, offset)
        parked = Parked(*about, own_line(offset), time_ms, attempts, due_ms)
        self._writes.append(batch.pending_draft([step_to_add(parked), *steps]))

    def _dead_letter(
        self,
        group: ShareGroup,
        queue: SharedQueue,
        offset: int,
        attempts: int,
        reason: str,
        traceback: str = "",
    ) -> None:
        state = self._store.state
        check_dead_letter_name(state, group.name)
        target = self._dead_letters.find(group.name)
        batch, time_ms = self._copy_of(group, queue, offset)
        topic_id, number = queue.key
        topic = state.topics.by_id[topic_id].layout.name
        info = DeadLetterInfo(topic, number, offset, time_ms, attempts, reason, traceback)
        message = decode_batch(memoryview(batch.batch))
        (headers,) = message.column("headers")
        columns = message.columns._replace(headers=info.added_to(headers))
        letter = cut_batch(message._replace(columns=columns), range(1))
        self._writes.release(
            AddressedBatch(*target, b"".join(letter.parts), letter.crc),
            self._finishing(group, queue, {offset}),
        )
        self._stats.count_dead_letter()


def _put_off(group: ShareGroup, member: Member, failure: FailedAttempt, until_ms: int) -> None:
    """A message that cannot be parked or dead-lettered must still come again, but not at once."""
    queue = group.queue_of(failure)
    if queue is not None and (held := member.held_of(queue, failure.offset, failure.offset + 1)):
        group.end_leases(member, queue, held)
        group.set_aside(queue, failure.offset, until_ms)


def _held(group: ShareGroup, member: Member, spans: list[Span], lost: list[Span]) -> _Held:
    """Return the leases that the member holds among these, and add the others to `lost`."""
    held: _Held = {}
    for span in spans:
        if (queue := group.queue_of(span)) is None:
            lost.append(span)
            continue
        if offsets := member.held_of(queue, span.first, span.end):
            held.setdefault(queue, set()).update(offsets)
        if len(offsets) < span.end - span.first:
            lost += queue.spans_of(set(range(span.first, span.end)) - offsets)
    return held
