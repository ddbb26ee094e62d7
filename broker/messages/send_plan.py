"""Numbering the batches of sends, and dropping the repeats among them."""

from itertools import repeat

from keelmq.broker.core.stats import Stats
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.messages.deduplication import Deduplication
from keelmq.broker.pending.cancelling import timers_at
from keelmq.broker.pending.deferral import held_draft, takes_bundles
from keelmq.broker.state.producers import Stream
from keelmq.broker.state.topics import QueueKey
from keelmq.broker.store.consumequeue import ENTRY
from keelmq.broker.store.store import Store
from keelmq.broker.store.writer import Draft
from keelmq.protocol.batch import BatchHead
from keelmq.protocol.commands.messages import BatchEntry, Send
from keelmq.protocol.commands.pending import Deferral, TimerName
from keelmq.protocol.errors import KeelError, OutOfSequence
from keelmq.protocol.record import HEADER_BYTES, OPENS_WINDOW, BatchFields, Kind
from keelmq.protocol.rpc.connection import Call
from keelmq.protocol.wire_model import Failure

# Each batch comes with its head, or with what is wrong with it.
CheckedBatches = list[tuple[memoryview, BatchHead | KeelError]]
CheckedSend = tuple[Call, Send, CheckedBatches]
_Results = list[int | Failure]


class SendPlan:
    """Owns the records that some sends will append, and the result for each of their batches.

    The state changes only at the append. So the plan itself tracks the sequences and offsets that
    its earlier batches will take, and nothing else may be appended until it is carried out.
    """

    def __init__(
        self, store: Store, topics: TopicLookup, deduplication: Deduplication, stats: Stats
    ) -> None:
        self._store = store
        self._producers = store.state.producers
        self._topics = topics
        self._deduplication = deduplication
        self._stats = stats
        self._last_sequences: dict[Stream, int] = {}
        self._ends: dict[QueueKey, int] = {}
        self._admitted = 0  # the last producer that was allowed to begin streams
        self._places: list[tuple[_Results, int]] = []  # where each draft's result is
        self._amounts: list[tuple[int, int, int]] = []  # each draft's topic id, messages and bytes
        self.drafts: list[Draft] = []
        self.size_bytes = 0  # what the drafts will take of the disk

    def add(self, call: Call, request: Send, checked: CheckedBatches) -> Send.Reply:
        """Return the send's reply, which `refuse_from` may still change."""
        results: _Results = []
        producer_id = request.producer_id
        deferrals = request.holds or repeat(None)
        for entry, (batch, head), deferral in zip(request.batches, checked, deferrals):  # noqa: B905
            try:
                offset = self._plan_batch(call, producer_id, entry, batch, head, deferral, results)
                results.append(offset)
            except KeelError as error:
                results.append(self._refuse(error))
        if request.holds:
            return Send.Reply.trusted(results=results, takes_bundles=takes_bundles(self._store))
        return Send.Reply.trusted(results=results)

    def timers_of(self, request: Send, reply: Send.Reply) -> list[list[TimerName]]:
        """Name the timers of a send's delayed batches, once they are stored."""
        timers: list[list[TimerName]] = []
        for entry, deferral, result in zip(
            request.batches, request.holds or (), reply.results, strict=False
        ):
            position = None
            if deferral is not None and not deferral.transaction and isinstance(result, int):
                stream = request.producer_id, entry.topic_id, entry.queue
                position = self._producers.offset_of(stream, entry.sequence)
            timers.append(timers_at(self._store, position) if position else [])
        return timers

    def refuse_from(self, first_draft: int, error: KeelError) -> None:
        for results, index in self._places[first_draft:]:
            results[index] = self._refuse(error)

    def count_stored(self, drafts: int) -> None:
        for topic_id, messages, size_bytes in self._amounts[:drafts]:
            self._stats.count_sent(topic_id, messages, size_bytes)

    def _refuse(self, error: KeelError) -> Failure:
        self._stats.count_refused_batch(error.code)
        return Failure.of(error)

    def _plan_batch(
        self,
        call: Call,
        producer_id: int,
        entry: BatchEntry,
        batch: memoryview,
        head: BatchHead | KeelError,
        deferral: Deferral | None,
        results: _Results,
    ) -> int:
        """Return the batch's first offset. A repeat gets the offset that it got before."""
        topic_id, queue, sequence, previous, size, crc = entry
        producers = self._producers
        key = topic_id, queue
        offset = self._ends.get(key)
        if offset is None:
            offset = self._topics.with_queue(topic_id, queue).ends[queue]
        stream = producer_id, topic_id, queue
        last = self._last_sequences.get(stream) or producers.last_sequence(stream)
        if sequence <= last:
            offset = self._offset_of_repeat(stream, sequence, last)
            return offset if deferral is None else 0
        if previous > last:
            raise OutOfSequence(
                f"batch {sequence} must wait for batch {previous}", details={"last": last}
            )
        if not last and producer_id != self._admitted:
            self._deduplication.admit_streams(producer_id, call.connection)
            self._admitted = producer_id
        if isinstance(head, KeelError):
            raise head

        messages = head.messages
        flags = 0 if previous else OPENS_WINDOW
        fields = BatchFields(
            topic_id,
            queue,
            offset,
            messages,
            head.tag_bits,
            head.codec,
            flags,
            producer_id,
            0,
            sequence,
        )
        if deferral is None:
            draft = Draft(Kind.MESSAGES, batch, crc, fields)
            self._ends[key] = offset + messages
            self.size_bytes += HEADER_BYTES + size + messages * ENTRY.size
        else:
            draft = held_draft(self._store, deferral, batch, crc, fields)
            offset = 0
            self.size_bytes += draft.size + messages * ENTRY.size
        self._last_sequences[stream] = sequence
        self._places.append((results, len(results)))
        self._amounts.append((topic_id, messages, size))
        self.drafts.append(draft)
        return offset

    def _offset_of_repeat(self, stream: Stream, sequence: int, last: int) -> int:
        offset = self._producers.offset_of(stream, sequence)
        if offset is not None:
            return offset
        producer_id, _topic_id, _queue = stream
        if sequence <= (floor := self._producers.floors.of(producer_id)):
            raise OutOfSequence(
                f"the broker's deduplication table was full, so it cannot tell whether it has "
                f"batch {sequence}: number new batches above {floor}, or use a new producer"
            )
        raise OutOfSequence(
            f"batch {sequence} comes after batch {last} was stored", details={"last": last}
        )
