"""Giving dead letters back to their group."""

from collections.abc import Callable
from functools import partial
from itertools import islice

from keelmq.broker.core.reads import Reads
from keelmq.broker.core.scheduler import YIELD_EVERY_S
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.core.writes import Writes
from keelmq.broker.pending.parking import check_same_epoch, check_single_message, split_payload
from keelmq.broker.pending.room import check_room_to_park
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.parking import Parked
from keelmq.broker.state.pending import Step, step_to_add
from keelmq.broker.store.pending_records import AddressedBatch
from keelmq.broker.store.reader import QueueReader
from keelmq.protocol.commands.pending import GetResent, Letter, Resend, own_line
from keelmq.protocol.dead_letters import dead_letter_topic
from keelmq.protocol.errors import CorruptData, InvalidArgument, KeelError, Unavailable
from keelmq.protocol.rpc.connection import Call, Handlers
from keelmq.protocol.rpc.pacing import Pacer
from keelmq.protocol.wire_model import Failure

_SPANS_PER_PAGE = 20_000


class ResendHandlers:
    def __init__(
        self,
        replica: Replica,
        topics: TopicLookup,
        reads: Reads,
        writes: Writes,
        on_parking_changed: Callable[[str], None],
    ) -> None:
        self._replica = replica
        self._store = replica.store
        self._topics = topics
        self._reads = reads
        self._writes = writes
        self._on_parking_changed = on_parking_changed

    def handlers(self) -> Handlers:
        return {Resend: self.resend, GetResent: self.get_resent}

    async def resend(self, call: Call, request: Resend) -> None:
        epoch = self._replica.writer().epoch  # This raises unless the broker may write now.
        topic = self._topics.with_queue(request.topic_id, request.queue)
        if topic.layout.name != dead_letter_topic(request.group):
            raise InvalidArgument(f"{topic.layout.name!r} is not the group's dead-letter topic")
        batches = list(split_payload(call.payload, [letter.size for letter in request.letters]))
        results: list[bool | Failure] = []
        pacer = Pacer(YIELD_EVERY_S)
        try:
            for letter, batch in zip(request.letters, batches, strict=True):
                await pacer.yield_if_due()
                try:
                    results.append(await self._resend_one(request, letter, batch))
                except KeelError as error:
                    results.append(Failure.of(error))
                    if error.retriable:
                        break
        finally:
            self._on_parking_changed(request.group)
        check_same_epoch(self._store, epoch)
        self._writes.reply_when_committed(call, Resend.Reply.model_construct(results=results))

    async def _resend_one(self, request: Resend, letter: Letter, batch: memoryview) -> bool:
        """Return False if the letter was resent before."""
        check_single_message(batch, letter.crc)
        if not await self._reads.search(letter.topic_id, letter.queue, partial(_came_from, letter)):
            raise InvalidArgument(
                "its topic never had it at that offset, or has been deleted and made again"
            )
        key = request.topic_id, request.queue
        if letter.letter_offset >= self._topics.with_queue(*key).ends[request.queue]:
            raise InvalidArgument(f"there is no dead letter at offset {letter.letter_offset}")
        state = self._store.state
        is_wanted_back = request.even_dismissed and state.was_dismissed(key, letter.letter_offset)
        if state.was_resent(key, letter.letter_offset) and not is_wanted_back:
            return False
        self._give_back(request.group, ("resend", *key, letter.letter_offset), letter, batch)
        return True

    def _give_back(self, group: str, mark_resent: Step, letter: Letter, batch: memoryview) -> None:
        key = letter.topic_id, letter.queue
        message = AddressedBatch(*key, batch, letter.crc)
        offset = letter.offset
        if offset is None:  # A transaction's message was never in its queue.
            self._writes.release(message, [mark_resent])
        elif waiting := self._store.state.parked_at(group, key, offset):
            if waiting.time_ms != letter.time_ms:
                raise InvalidArgument(
                    "another message is parked under its offset: resend it when that one is done"
                )
            # It is on its way already.
            self._replica.writer().append_steps([mark_resent])
        else:
            check_room_to_park(self._store.state, group)
            now_ms = self._store.pending_clock_ms()
            parked = Parked(
                group, *key, offset, own_line(offset), letter.time_ms, attempts=0, due_ms=now_ms
            )
            self._writes.append(message.pending_draft([mark_resent, step_to_add(parked)]))

    def get_resent(self, call: Call, request: GetResent) -> None:
        self._replica.check_reading()
        if self._replica.standing_in and self._store.watermark.position < self._store.log.end:
            raise Unavailable("only a leader can tell which of the latest resends were committed")
        key = request.topic_id, request.queue
        pending = self._store.state.pending
        closed = pending.resent.of(key).spans_after(request.first)
        spans = list(islice(closed, _SPANS_PER_PAGE))
        more = next(closed, None) is not None
        others = pending.dismissed.of(key).spans_after(request.first)
        dismissed = list(islice(others, _SPANS_PER_PAGE))
        if next(others, None):  # The page ends where either list does.
            _first, stop = dismissed[-1]
            spans = [(first, min(end, stop)) for first, end in spans if first < stop]
            more = True
        reply = GetResent.Reply(spans=spans, more=more, dismissed=dismissed)
        self._writes.reply_when_readable(call, reply)


def _came_from(letter: Letter, reader: QueueReader) -> bool:
    """The letter will be parked under its old offset, which must not belong to another message."""
    if letter.offset is None or letter.offset < reader.start:
        return True
    if letter.offset >= reader.end:
        return False
    try:
        return reader.time_at(letter.offset) in (None, letter.time_ms)
    except CorruptData:
        return True  # The letter may be the only sound copy.
