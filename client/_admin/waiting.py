"""Lists what waits outside the queues, and makes retries due.

Each broker group lists its own part, in the order of the rows' places. A page merges those.
"""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self, TypeVar

from keelmq.client._aio import log
from keelmq.client._handles import TimerPlace, handle_of
from keelmq.client._net.cluster import Cluster
from keelmq.client._time import as_time
from keelmq.protocol.batch import Key
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.commands.waiting import (
    FIRST_PLACE,
    MAX_LISTED,
    DelayedRow,
    ListDelayed,
    ListingReply,
    ListRetries,
    ListTransactions,
    Place,
    RetryNow,
    RetryRow,
    TransactionRow,
)
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.limits import MAX_SETTLEMENTS
from keelmq.protocol.rpc.connection import ReplyT
from keelmq.protocol.text import safe_repr
from keelmq.protocol.wire_model import RequestWithReply

_REQUESTS_PER_PAGE = 50  # This is for each broker group.
_HIGHEST_NUMBER = (1 << 64) - 2
_MARK = re.compile(r"([0-9]{1,20}):([0-9]{1,20}):([0-9]{1,20}):(.{1,200})")

RowT = TypeVar("RowT", RetryRow, DelayedRow, TransactionRow)


@dataclass(frozen=True)
class WaitingRetry:
    id: str
    topic: str
    queue: int
    offset: int
    key: Key | None
    tag: str | None
    timestamp: datetime
    attempt: int  # It waits for this attempt.
    due_at: datetime
    behind: int | None  # It also waits for the message at this offset, to keep their order.


@dataclass(frozen=True)
class RetryPage:
    retries: list[WaitingRetry]
    next: str | None  # This is the `start` of the next page, if there is one.


@dataclass(frozen=True)
class DelayedMessage:
    id: str
    topic: str
    queue: int
    key: Key | None
    tag: str | None
    deliver_at: datetime
    handle: str  # This cancels it.


@dataclass(frozen=True)
class DelayedPage:
    messages: list[DelayedMessage]
    next: str | None


@dataclass(frozen=True)
class OpenTransaction:
    id: str  # This is its message's.
    topic: str
    queue: int
    key: Key | None
    tag: str | None
    group: str | None  # This group's producers check it. It is None if the token may not see that.
    timestamp: datetime
    checks: int
    next_check_at: datetime


@dataclass(frozen=True)
class TransactionPage:
    transactions: list[OpenTransaction]
    next: str | None


class Mark(NamedTuple):
    """A position in a listing of all broker groups. Callers see it only as text."""

    place: Place
    broker_group: str

    def __str__(self) -> str:
        return ":".join(map(str, [*self.place, self.broker_group]))

    @classmethod
    def checked(cls, start: object) -> Self:
        if start is None:
            return cls(FIRST_PLACE, "")
        if isinstance(start, str) and (match := _MARK.fullmatch(start)):
            place = int(match[1]), int(match[2]), int(match[3])
            if max(place) <= _HIGHEST_NUMBER:
                return cls(place, match[4])
        raise InvalidArgument(f"start is {safe_repr(start)}: give the `next` of the page before")

    def first_at(self, broker_group: str) -> Place:
        """Two broker groups may have a row at one place. Their names then give the order."""
        return (*self.place[:2], self.place[2] + (broker_group < self.broker_group))


class WaitingWork:
    """Serves one admin call, about one topic or about all."""

    def __init__(self, cluster: Cluster, layouts: list[TopicLayout], *, one_topic: bool) -> None:
        self._cluster = cluster
        self._layout = layouts[0] if one_topic else None
        self._topic_id = layouts[0].topic_id if one_topic else None
        self._broker_groups = sorted({name for layout in layouts for name in layout.brokers})

    async def retries(self, group: str, start: Mark, limit: int) -> RetryPage:
        async def ask(name: str, first: Place, most: int) -> tuple[list[RetryRow], ListingReply]:
            request = ListRetries(group=group, topic_id=self._topic_id, first=first, limit=most)
            reply = await self._call(name, request, f"list the retries of group {group!r}")
            return reply.rows, reply

        rows, after = await self._page(ask, start, limit)
        return RetryPage([_as_retry(row) for _name, row in rows], after)

    async def delayed(self, start: Mark, limit: int) -> DelayedPage:
        async def ask(name: str, first: Place, most: int) -> tuple[list[DelayedRow], ListingReply]:
            request = ListDelayed(topic_id=self._topic_id, first=first, limit=most)
            reply = await self._call(name, request, "list delayed messages")
            return reply.rows, reply

        rows, after = await self._page(ask, start, limit)
        return DelayedPage([_as_delayed(name, row) for name, row in rows], after)

    async def transactions(self, start: Mark, limit: int) -> TransactionPage:
        async def ask(
            name: str, first: Place, most: int
        ) -> tuple[list[TransactionRow], ListingReply]:
            request = ListTransactions(topic_id=self._topic_id, first=first, limit=most)
            reply = await self._call(name, request, "list open transactions")
            return reply.rows, reply

        rows, after = await self._page(ask, start, limit)
        return TransactionPage([_as_transaction(row) for _name, row in rows], after)

    async def retry_now(self, group: str, ids: set[str] | None) -> int:
        count = 0
        for broker_group in self._broker_groups:
            if ids is None:
                count += await self._retry_all(broker_group, group)
            else:
                count += await self._retry_chosen(broker_group, group, ids)
        return count

    async def _retry_all(self, broker_group: str, group: str) -> int:
        count = 0
        first: Place | None = FIRST_PLACE
        while first is not None:
            request = RetryNow(group=group, topic_id=self._topic_id, first=first)
            reply = await self._make_due(broker_group, request)
            count += reply.count
            first = reply.next
        return count

    async def _retry_chosen(self, broker_group: str, group: str, ids: set[str]) -> int:
        places: list[Place] = []
        first: Place | None = FIRST_PLACE
        while first is not None:
            listing = ListRetries(group=group, topic_id=self._topic_id, first=first)
            page = await self._call(broker_group, listing, f"list the retries of group {group!r}")
            places += [row.place for row in page.rows if row.message.id in ids]
            first = page.next
        count = 0
        for at in range(0, len(places), MAX_SETTLEMENTS):
            request = RetryNow(group=group, chosen=places[at : at + MAX_SETTLEMENTS])
            count += (await self._make_due(broker_group, request)).count
        return count

    async def _make_due(self, broker_group: str, request: RetryNow) -> RetryNow.Reply:
        what = f"make the retries of group {request.group!r} due"
        return await self._call(broker_group, request, what, writes=True)

    async def _call(
        self, broker_group: str, request: RequestWithReply[ReplyT], what: str, writes: bool = False
    ) -> ReplyT:
        return await self._cluster.call(
            broker_group, request, what=what, layout=self._layout, writes=writes
        )

    async def _page(
        self,
        ask: Callable[[str, Place, int], Awaitable[tuple[Sequence[RowT], ListingReply]]],
        start: Mark,
        limit: int,
    ) -> tuple[list[tuple[str, RowT]], str | None]:
        """Return the rows with their broker groups, and the start of the next page."""
        found: dict[Mark, RowT] = {}
        ends: list[Mark] = []  # The page must end before all of these.
        for name in self._broker_groups:
            first: Place | None = start.first_at(name)
            wanted = limit
            for _ in range(_REQUESTS_PER_PAGE):
                if first is None or not wanted:
                    break
                rows, reply = await ask(name, first, min(wanted, MAX_LISTED))
                if reply.damaged:
                    log.warning(
                        "the list leaves out damaged records on broker group %r: see `keelmq "
                        "store verify`",
                        name,
                    )
                found |= {Mark(row.place, name): row for row in rows}
                wanted -= len(rows)
                first = reply.next
            if first is not None:
                ends.append(Mark(first, name))
        marks = sorted(found)
        end = min(ends + marks[limit : limit + 1], default=None)
        page = [(mark.broker_group, found[mark]) for mark in marks if end is None or mark < end]
        return page, None if end is None else str(end)


def _as_retry(row: RetryRow) -> WaitingRetry:
    message = row.message
    return WaitingRetry(
        id=message.id,
        topic=message.topic,
        queue=message.queue,
        offset=row.next_attempt.offset,
        key=message.key,
        tag=message.tag,
        timestamp=as_time(row.time_ms),
        attempt=row.next_attempt.attempt,
        due_at=as_time(row.next_attempt.due_ms),
        behind=row.next_attempt.behind,
    )


def _as_delayed(broker_group: str, row: DelayedRow) -> DelayedMessage:
    message = row.message
    return DelayedMessage(
        id=message.id,
        topic=message.topic,
        queue=message.queue,
        key=message.key,
        tag=message.tag,
        deliver_at=as_time(row.due_ms),
        handle=handle_of(TimerPlace(broker_group, message.topic_id, *row.place), message.id),
    )


def _as_transaction(row: TransactionRow) -> OpenTransaction:
    message = row.message
    return OpenTransaction(
        id=message.id,
        topic=message.topic,
        queue=message.queue,
        key=message.key,
        tag=message.tag,
        group=row.group,
        timestamp=as_time(row.place[0]),
        checks=row.checks,
        next_check_at=as_time(row.check_at_ms),
    )
