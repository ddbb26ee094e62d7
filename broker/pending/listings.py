"""Listing parked messages, delayed ones and open transactions, a page at a time."""

from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple, TypeVar, cast

from keelmq.broker.core.reads import Reads
from keelmq.broker.core.scheduler import YIELD_EVERY_S
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.core.writes import Writes
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.parking import Parked
from keelmq.broker.state.queries import StateQueries
from keelmq.broker.state.retry_queries import next_attempt
from keelmq.broker.state.timers import Timer
from keelmq.broker.state.transactions import Transaction
from keelmq.daemon.auth.rights import TopicRight
from keelmq.daemon.server import rights_of
from keelmq.protocol.batch import Columns, default_id, read_columns, read_head
from keelmq.protocol.commands.waiting import (
    DelayedRow,
    ListDelayed,
    ListRetries,
    ListTransactions,
    Place,
    RetryRow,
    Summary,
    TransactionRow,
)
from keelmq.protocol.errors import CorruptData
from keelmq.protocol.limits import MAX_ID_BYTES, MAX_KEY_BYTES, MAX_TAG_BYTES
from keelmq.protocol.rpc.connection import Call, Handlers
from keelmq.protocol.rpc.pacing import Pacer
from keelmq.protocol.units import MIB

# A timer does not name its topic, so a page may read many that it does not list.
_TIMERS_PER_PAGE = 5000
_BYTES_PER_PAGE = 32 * MIB
_TRANSACTIONS_PER_SLICE = 2000

TopicFilter = Callable[[int], bool]
CellT = TypeVar("CellT", bound=str | bytes | None)
MessageT = TypeVar("MessageT", Parked, Timer, Transaction)


def topic_filter(
    call: Call, topics: TopicLookup, topic_id: int | None, right: TopicRight
) -> TopicFilter:
    """Pass the given topic, or else all, if the caller has the right."""
    rights = rights_of(call)
    if topic_id is not None:
        topics.with_id(topic_id)

    @cache
    def is_wanted(other_id: int) -> bool:
        name = topics.topic_name(other_id)
        return topic_id in (None, other_id) and name is not None and rights.allows(right, name)

    return is_wanted


def parked_from(
    state: StateQueries, group: str, is_wanted: TopicFilter, first: Place
) -> Iterator[Parked]:
    """Yield a group's parked messages by place. The state must not change meanwhile."""
    keys = [key for name, key in state.queues_with_parked() if name == group and key >= first[:2]]
    for key in sorted(keys):
        if is_wanted(key[0]) and (retries := state.retries_of(group, key)):
            lowest = first[2] if key == first[:2] else 0
            offsets = retries.offsets
            for index in range(bisect_left(offsets, lowest), len(offsets)):
                yield retries.messages[offsets[index]]


def place_of(message: Parked | Timer | Transaction) -> Place:
    if isinstance(message, Parked):
        return message.topic_id, message.queue, message.offset
    if isinstance(message, Timer):
        return message.due_ms, message.id, 0
    return message.time_ms, message.id, 0


def _cell(column: list[CellT] | CellT, index: int, most_bytes: int) -> CellT:
    """Only the SDK enforces these limits, and longer values could overfill the reply's header."""
    value = column[index] if isinstance(column, list) else column
    if isinstance(value, str):
        return cast(CellT, value[:most_bytes].encode()[:most_bytes].decode(errors="ignore"))
    return cast(CellT, value[:most_bytes]) if isinstance(value, bytes) else value


class _Batch(NamedTuple):
    topic_id: int
    topic: str
    queue: int
    messages: int
    id_prefix: bytes
    columns: Columns

    def summary(self, index: int = 0) -> Summary:
        columns = self.columns
        return Summary(
            self.topic_id,
            self.topic,
            self.queue,
            _cell(columns.ids, index, MAX_ID_BYTES) or default_id(self.id_prefix, index),
            _cell(columns.keys, index, MAX_KEY_BYTES),
            _cell(columns.tags, index, MAX_TAG_BYTES),
        )


class _PageReader:
    """Reads the records for one reply, and owns that reply's `next` and `damaged`."""

    def __init__(self, replica: Replica, reads: Reads, is_wanted: TopicFilter) -> None:
        self.next: Place | None = None
        self.damaged = 0
        self._replica = replica
        self._reads = reads
        self._is_wanted = is_wanted

    async def read(
        self, messages: Iterable[MessageT], most: int
    ) -> AsyncIterator[tuple[MessageT, _Batch]]:
        """Yield those of the first `most` that still wait, each as it is at that moment."""
        pacer = Pacer(YIELD_EVERY_S)
        room_bytes = _BYTES_PER_PAGE
        for count, listed in enumerate(list(islice(messages, most + 1))):
            if count == most or room_bytes <= 0:
                self.next = place_of(listed)
                return
            room_bytes -= listed.size
            await pacer.yield_if_due()
            if current := self._replica.store.state.pending.find(listed):
                await self._reads.warm_pending([current])
            self._replica.check_leading()
            current = self._replica.store.state.pending.find(listed)
            if isinstance(current, type(listed)) and (batch := self._batch_of(current)):
                yield current, batch

    def _batch_of(self, message: MessageT) -> _Batch | None:
        try:
            found = self._reads.read_pending(message)
        except CorruptData:
            self.damaged += 1
            return None
        topic = found and self._replica.store.state.topic_name(found.topic_id)
        if found is None or not topic or not self._is_wanted(found.topic_id):
            return None
        batch = memoryview(found.batch)
        head = read_head(batch)
        columns = read_columns(batch, head)
        return _Batch(found.topic_id, topic, found.queue, head.messages, head.id_prefix, columns)


class ListingHandlers:
    def __init__(self, replica: Replica, topics: TopicLookup, reads: Reads, writes: Writes) -> None:
        self._replica = replica
        self._store = replica.store
        self._topics = topics
        self._reads = reads
        self._writes = writes

    def handlers(self) -> Handlers:
        return {
            ListRetries: self.retries,
            ListDelayed: self.delayed,
            ListTransactions: self.transactions,
        }

    def _begin(self, call: Call, topic_id: int | None) -> tuple[_PageReader, TopicFilter]:
        self._replica.check_leading()
        is_wanted = topic_filter(call, self._topics, topic_id, "consume")
        return _PageReader(self._replica, self._reads, is_wanted), is_wanted

    async def retries(self, call: Call, request: ListRetries) -> None:
        page, is_wanted = self._begin(call, request.topic_id)
        listed = parked_from(self._store.state, request.group, is_wanted, request.first)
        rows = [
            RetryRow(place_of(it), batch.summary(), it.time_ms, next_attempt(self._store.state, it))
            async for it, batch in page.read(listed, request.limit)
        ]
        reply = ListRetries.Reply.model_construct(rows=rows, next=page.next, damaged=page.damaged)
        self._writes.reply_when_committed(call, reply)

    async def delayed(self, call: Call, request: ListDelayed) -> None:
        page, _is_wanted = self._begin(call, request.topic_id)
        due_ms, timer_id, first_index = request.first
        timers = self._store.state.timers_in_order(after=Timer(due_ms, max(0, timer_id - 1), 0, 0))
        rows: list[DelayedRow] = []
        async for timer, batch in page.read(timers, _TIMERS_PER_PAGE):
            state = self._store.state
            cancelled = state.pending.cancellations.indexes_in(timer)
            first = first_index if (timer.due_ms, timer.id) == (due_ms, timer_id) else 0
            indexes = (index for index in range(first, batch.messages) if index not in cancelled)
            wall_ms = max(0, state.wall_time_ms(timer.due_ms))
            for index in islice(indexes, request.limit + 1 - len(rows)):
                rows.append(DelayedRow((*timer[:2], index), batch.summary(index), wall_ms))
            if len(rows) > request.limit:
                break
        after = rows.pop().place if len(rows) > request.limit else page.next
        reply = ListDelayed.Reply.model_construct(rows=rows, next=after, damaged=page.damaged)
        self._writes.reply_when_committed(call, reply)

    async def transactions(self, call: Call, request: ListTransactions) -> None:
        page, is_wanted = self._begin(call, request.topic_id)
        rights = rights_of(call)
        listed = await self._oldest_open(is_wanted, request.first, request.limit + 1)
        rows = [
            TransactionRow(
                place_of(each),
                batch.summary(),
                each.group if rights.sees_group(each.group) else None,
                each.checks,
                max(0, self._store.state.wall_time_ms(each.check_at_ms)),
            )
            async for each, batch in page.read(listed, request.limit)
        ]
        reply = ListTransactions.Reply.model_construct(
            rows=rows, next=page.next, damaged=page.damaged
        )
        self._writes.reply_when_committed(call, reply)

    async def _oldest_open(
        self, is_wanted: TopicFilter, first: Place, most: int
    ) -> list[Transaction]:
        pacer = Pacer(YIELD_EVERY_S)
        opened = list(self._store.state.pending.transactions.open.values())
        oldest: list[Transaction] = []
        for at in range(0, len(opened), _TRANSACTIONS_PER_SLICE):
            await pacer.yield_if_due()
            some = opened[at : at + _TRANSACTIONS_PER_SLICE]
            oldest += [it for it in some if is_wanted(it.topic_id) and place_of(it) >= first]
            oldest = sorted(oldest, key=place_of)[:most]
        return oldest
