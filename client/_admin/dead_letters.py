"""Lists a group's dead letters, resends them to it, and dismisses them."""

import re
from bisect import bisect_left
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Literal, NamedTuple, Self

from keelmq.client._admin.stored_queue import DamageCallback, StoredQueue
from keelmq.client._admin.topics import fetch_layout
from keelmq.client._aio import log
from keelmq.client._message import Message, encode_single, given_time_of
from keelmq.client._net.cluster import Cluster
from keelmq.client._time import as_time
from keelmq.client._validate import checked_id
from keelmq.protocol.batch import Headers, Key
from keelmq.protocol.commands.pending import GetResent, Letter, Resend
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.commands.waiting import Dismiss
from keelmq.protocol.dead_letters import DeadLetterInfo, dead_letter_topic
from keelmq.protocol.errors import CorruptData, InvalidArgument, UnknownTopic
from keelmq.protocol.limits import MAX_SETTLEMENTS
from keelmq.protocol.ranges import Ranges
from keelmq.protocol.text import safe_repr
from keelmq.protocol.units import MIB
from keelmq.protocol.wire_model import Failure

_REQUEST_BYTES = 1 * MIB
_MAX_PROBLEMS = 100
_PAGE_START = re.compile(r"(?P<queue>[0-9]{1,5}):(?P<offset>[0-9]{1,19})")

LetterState = Literal["kept", "resent", "dismissed"]


@dataclass(frozen=True)
class DeadLetter:
    """`topic` to `error` are None if the message was sent straight to the dead-letter topic."""

    id: str
    topic: str | None
    queue: int | None
    offset: int | None  # It is None for a transaction's message too.
    timestamp: datetime | None  # The message was first stored at this time.
    attempts: int | None
    error: str | None
    died_at: datetime
    resent: bool
    key: Key | None
    tag: str | None
    headers: Headers  # These are only the message's own.
    size: int  # This counts the whole body, even if `body` is cut short.
    body: bytes = field(repr=False)
    created_at: datetime | None = None  # It equals `timestamp` unless the producer gave a time.
    dismissed: bool = False
    traceback: str | None = field(default=None, repr=False)  # See `Retry.keep_traceback`.


@dataclass(frozen=True)
class DeadLetterPage:
    letters: list[DeadLetter]
    next: str | None  # This is the `start` of the next page, if there is one.


@dataclass(frozen=True)
class ResendReport:
    resent: int = 0
    resent_before: int = 0  # These were chosen by id, or raced with another resend.
    failed: int = 0
    problems: tuple[str, ...] = ()  # These give the reasons for the first 100 failures.


class PageStart(NamedTuple):
    """A position in the dead-letter topic. Callers see it only as text."""

    queue: int
    offset: int

    def __str__(self) -> str:
        return f"{self.queue}:{self.offset}"

    @classmethod
    def checked(cls, start: object) -> Self:
        if start is None:
            return cls(0, 0)
        if isinstance(start, str) and (match := _PAGE_START.fullmatch(start)):
            return cls(int(match["queue"]), int(match["offset"]))
        raise InvalidArgument(f"start is {safe_repr(start)}: give the `next` of the page before")


def checked_ids(ids: object) -> set[str]:
    listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    return {message_id for message_id, _size in map(checked_id, listed)}


class DeadLetterTopic:
    """Reads one group's dead letters for one admin call.

    It has no queues if the group never had a dead letter.
    """

    def __init__(self, cluster: Cluster, group: str, queues: list[StoredQueue]) -> None:
        self.group = group
        self.queues = queues
        self._cluster = cluster

    @classmethod
    async def find(cls, cluster: Cluster, group: str) -> Self:
        layout = await _layout_if_any(cluster, dead_letter_topic(group))
        if layout is None:
            return cls(cluster, group, [])
        queues = [StoredQueue(cluster, layout, queue) for queue in range(layout.queues)]
        return cls(cluster, group, queues)

    async def page(
        self, start: PageStart, limit: int, include_resent: bool, max_body_bytes: int | None
    ) -> DeadLetterPage:
        letters: list[DeadLetter] = []
        for queue in self.queues[start.queue :]:
            first = start.offset if queue.number == start.queue else 0
            end = (await queue.offsets()).end
            async with aclosing(self.read(queue, first, end, include_resent, self._warn)) as found:
                async for message, state in found:
                    if len(letters) == limit:
                        return DeadLetterPage(letters, str(PageStart(queue.number, message.offset)))
                    letters.append(_as_dead_letter(message, state, max_body_bytes))
        return DeadLetterPage(letters, None)

    async def read(
        self,
        queue: StoredQueue,
        offset: int,
        end: int,
        include_resent: bool,
        on_damage: DamageCallback,
    ) -> AsyncGenerator[tuple[Message, LetterState], None]:
        """Yield each dead letter from `offset` up to `end`, and what became of it."""
        async for first, stop, state in self._ranges(queue, offset, end):
            if include_resent or state == "kept":
                async for message in queue.read(first, min(stop, end), on_damage):
                    yield message, state

    async def states_of(self, queue: StoredQueue, offsets: list[int]) -> dict[int, LetterState]:
        states: dict[int, LetterState] = {}
        if offsets := sorted(offsets):
            async for first, stop, state in self._ranges(queue, offsets[0], offsets[-1] + 1):
                inside = offsets[bisect_left(offsets, first) : bisect_left(offsets, stop)]
                states |= dict.fromkeys(inside, state)
        return states

    async def dismiss(self, ids: set[str] | None) -> int:
        # The ends are fixed first, so that a letter which comes meanwhile is not dismissed unseen.
        ends = [(await queue.offsets()).end for queue in self.queues]
        count = 0
        for queue, end in zip(self.queues, ends, strict=True):
            chosen = Ranges()
            if ids is None:
                chosen.add(0, end)
            else:
                async for message, _state in self.read(queue, 0, end, False, self._warn):
                    if message.id in ids:
                        chosen.add(message.offset, message.offset + 1)
            spans = list(chosen)
            for at in range(0, len(spans), MAX_SETTLEMENTS):
                count += await self._dismiss_spans(queue, spans[at : at + MAX_SETTLEMENTS])
        return count

    async def _dismiss_spans(self, queue: StoredQueue, spans: list[tuple[int, int]]) -> int:
        request = Dismiss(
            group=self.group, topic_id=queue.layout.topic_id, queue=queue.number, spans=spans
        )
        what = f"dismiss dead letters of group {self.group!r}"
        count = 0
        while True:
            reply = await self._cluster.call(queue.broker_group, request, what=what, writes=True)
            count += reply.count
            if not reply.more:
                return count

    def _warn(self, error: CorruptData) -> None:
        log.warning("some dead letters of group %r cannot be read: %s", self.group, error)

    async def _ranges(
        self, queue: StoredQueue, offset: int, end: int
    ) -> AsyncIterator[tuple[int, int, LetterState]]:
        """Split the offsets into ranges, and yield each one's bounds and what became of it."""
        what = f"read the dead letters of group {self.group!r}"
        more = True
        while more and offset < end:
            request = GetResent(topic_id=queue.layout.topic_id, queue=queue.number, first=offset)
            reply = await self._cluster.call(queue.broker_group, request, what=what)
            dismissed = Ranges(bound for span in reply.dismissed for bound in span)
            for first, stop in reply.spans:
                yield offset, first, "kept"
                offset = max(offset, first)
                while resent := dismissed.first_gap(offset, stop):
                    yield offset, resent.start, "dismissed"
                    yield resent.start, resent.stop, "resent"
                    offset = resent.stop
                yield offset, stop, "dismissed"
                offset = stop
            more = reply.more
        yield offset, end, "kept"


class _Outgoing(NamedTuple):
    """A dead letter that is ready for a `Resend` request."""

    id: str
    letter: Letter
    payload: tuple[bytes, ...]


class Resender:
    """Resends dead letters for one admin call, and owns that call's report.

    The broker resends each dead letter only once, so a request is safe to repeat. A dead letter
    that cannot be resent is counted in the report, and does not stop the others.
    """

    def __init__(
        self,
        cluster: Cluster,
        dead_letters: DeadLetterTopic,
        ids: set[str] | None,
        on_progress: Callable[[ResendReport], object] | None,
    ) -> None:
        self._ids = ids
        self._cluster = cluster
        self._dead_letters = dead_letters
        self._on_progress = on_progress
        self._origin_layouts: dict[str, TopicLayout | None] = {}
        self._report = ResendReport()

    async def resend(self) -> ResendReport:
        queues = self._dead_letters.queues
        # The ends are fixed first, so that a message that fails again cannot keep this going.
        ends = [(await queue.offsets()).end for queue in queues]
        unseen = set(self._ids or ())
        for queue, end in zip(queues, ends, strict=True):
            unseen -= await self._resend_queue(queue, end)
        for message_id in sorted(unseen):
            self._count_failure(message_id, "the group has no dead letter with this id")
        return self._report

    async def _resend_queue(self, queue: StoredQueue, end: int) -> set[str]:
        """Resend one queue's chosen dead letters, and return those of `ids` that it has."""
        ids = self._ids
        seen: set[str] = set()
        outgoing: list[_Outgoing] = []
        size = 0
        letters = self._dead_letters.read(
            queue, 0, end, include_resent=ids is not None, on_damage=self._count_damage
        )
        async for message, state in letters:
            if ids is not None:
                if message.id not in ids:
                    continue
                seen.add(message.id)
            if state == "resent":
                self._count_resent(just_now=False)
            elif prepared := await self._prepare(message, queue.broker_group):
                outgoing.append(prepared)
                size += prepared.letter.size
                if len(outgoing) == MAX_SETTLEMENTS or size >= _REQUEST_BYTES:
                    await self._send(queue, outgoing)
                    outgoing = []
                    size = 0
        if outgoing:
            await self._send(queue, outgoing)
        return seen

    async def _prepare(self, message: Message, broker_group: str) -> _Outgoing | None:
        """Address a dead letter to the queue that it came from, or count it as failed."""
        info, headers = DeadLetterInfo.split_from(message.headers)
        if info is None:
            problem = "it names no origin: it was sent to the dead-letter topic"
        elif (origin := await self._origin_layout(info.topic)) is None:
            problem = f"its topic {info.topic!r} does not exist"
        elif info.queue >= origin.queues or origin.broker_of(info.queue) != broker_group:
            problem = f"its topic {info.topic!r} has been deleted and made again"
        else:
            batch = encode_single(message, headers)
            letter = Letter(
                letter_offset=message.offset,
                topic_id=origin.topic_id,
                queue=info.queue,
                offset=info.offset,
                time_ms=info.timestamp,
                size=batch.size,
                crc=batch.crc,
            )
            return _Outgoing(message.id, letter, batch.parts)
        self._count_failure(message.id, problem)
        return None

    async def _origin_layout(self, topic: str) -> TopicLayout | None:
        if topic not in self._origin_layouts:
            self._origin_layouts[topic] = await _layout_if_any(self._cluster, topic)
        return self._origin_layouts[topic]

    async def _send(self, queue: StoredQueue, outgoing: list[_Outgoing]) -> None:
        attempt = partial(self._send_once, queue, unanswered=list(outgoing))
        what = f"resend dead letters to group {self._dead_letters.group!r}"
        await self._cluster.retry(attempt, what=what, writes=True)
        if self._on_progress is not None:
            self._on_progress(self._report)

    async def _send_once(self, queue: StoredQueue, unanswered: list[_Outgoing]) -> None:
        """Remove what is answered from `unanswered`, so that a retry sends only the rest."""
        request = Resend(
            group=self._dead_letters.group,
            topic_id=queue.layout.topic_id,
            queue=queue.number,
            letters=[outgoing.letter for outgoing in unanswered],
            even_dismissed=self._ids is not None,
        )
        payload = [part for outgoing in unanswered for part in outgoing.payload]
        reply = await self._cluster.leader(queue.broker_group).call(request, payload)
        for result in reply.results:
            if isinstance(result, Failure) and result.retriable:
                raise result.to_error()
            answered = unanswered.pop(0)
            if isinstance(result, Failure):
                self._count_failure(answered.id, result.message)
            else:
                self._count_resent(just_now=result)

    def _count_resent(self, *, just_now: bool) -> None:
        if just_now:
            self._report = replace(self._report, resent=self._report.resent + 1)
        else:
            self._report = replace(self._report, resent_before=self._report.resent_before + 1)

    def _count_failure(self, message_id: str, problem: str) -> None:
        self._add_problem(f"{message_id!r}: {problem}", count=1)

    def _count_damage(self, error: CorruptData) -> None:
        count = error.details.get("next_offset", 0) - error.details.get("offset", 0)
        self._add_problem(str(error), count=max(1, count))

    def _add_problem(self, problem: str, count: int) -> None:
        problems = (*self._report.problems, problem)[:_MAX_PROBLEMS]
        self._report = replace(self._report, failed=self._report.failed + count, problems=problems)


async def _layout_if_any(cluster: Cluster, topic: str) -> TopicLayout | None:
    try:
        return await fetch_layout(cluster, topic)
    except UnknownTopic:
        return None


def _as_dead_letter(message: Message, state: LetterState, max_body_bytes: int | None) -> DeadLetter:
    info, headers = DeadLetterInfo.split_from(message.headers)
    timestamp = info and as_time(info.timestamp)
    return DeadLetter(
        id=message.id,
        topic=info and info.topic,
        queue=info and info.queue,
        offset=info and info.offset,
        timestamp=timestamp,
        attempts=info and info.attempts,
        error=info and info.error,
        died_at=message.timestamp,
        resent=state == "resent",
        dismissed=state == "dismissed",
        traceback=(info.traceback or None) if info else None,
        key=message.key,
        tag=message.tag,
        headers=headers,
        size=len(message.body),
        body=message.body[:max_body_bytes],
        created_at=given_time_of(message) or timestamp,
    )
