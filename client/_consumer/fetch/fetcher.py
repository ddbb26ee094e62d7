"""Keeps one long poll open to one broker group, for all of a consumer's queues there."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from keelmq.client._aio import Notifier, log
from keelmq.client._consumer.fetch.buffer import FetchBuffer, FetchedChunk, corrupt_at
from keelmq.client._consumer.fetch.long_poll import LongPoll
from keelmq.client._consumer.fetch.planner import FetchPlanner
from keelmq.client._consumer.fetch.queues import Position, QueueState, Status
from keelmq.client._consumer.fetch.replica import ReplicaReader
from keelmq.client._consumer.fetch.session import FetchSession
from keelmq.client._consumer.outages import retrier_for
from keelmq.client._net.leader import LeaderConnection
from keelmq.client._validate import Start
from keelmq.protocol.commands.messages import GetOffsets, Pull, Pulled, QueueOffsets
from keelmq.protocol.errors import (
    AssignmentLost,
    CorruptData,
    KeelError,
    NotLeader,
    OffsetGap,
    ProtocolError,
    UnknownTopic,
)
from keelmq.protocol.units import MIB

_PULL_BYTES = 2 * MIB
_PULL_WAIT_MS = 50_000
_PULLS_IN_RESERVE = 8


@dataclass(frozen=True)
class FetchOptions:
    start: Start
    tag_bits: list[int] | None
    gap_is_error: bool
    group: str | None


class Fetcher:
    """Locates its queues, pulls their records into the buffer, and fails those it cannot read.

    It has at most one pull open. What a reply says of a queue is ignored if that queue was rewound
    after the pull was sent.

    Its pulls belong to a fetch session. They follow the planner instead when they go to a replica
    or to a broker that keeps no session, and when they must leave topics out.

    Finding a time may need the archive. Queues for which that fails are *postponed*: a task of its
    own locates them one by one, while the others are read.
    """

    def __init__(
        self,
        leader: LeaderConnection,
        buffer: FetchBuffer,
        options: FetchOptions,
        all_fetchers: Sized,
        on_unknown_topic: Callable[[str], None],
    ) -> None:
        self.leader = leader
        self.queues: dict[QueueState, None] = {}  # an ordered set
        self._lacking_epoch: dict[QueueState, None] = {}  # an ordered set
        self._maybe_locating: dict[QueueState, None] = {}  # It has all that are `LOCATING`.
        self._postponed: dict[QueueState, None] = {}  # an ordered set
        self._postponed_locator: asyncio.Task[None] | None = None
        self._buffer = buffer
        self._options = options
        self._all_fetchers = all_fetchers  # They share the buffer, and include this one.
        self._on_unknown_topic = on_unknown_topic
        self._planner = FetchPlanner(self.queues)
        self._session = FetchSession(len(all_fetchers), self.queues)
        self._replica = ReplicaReader(leader)
        self._retrier = retrier_for(f"read from broker {leader.broker_group!r}")
        self._refreshes = 0
        self._refreshed = Notifier()
        self._long_poll = LongPoll(leader, is_member=options.group is not None)

    def add(self, queue: QueueState) -> None:
        self.queues[queue] = None
        self.refresh([queue])

    def remove(self, queue: QueueState) -> None:
        """The queue must have been rewound."""
        del self.queues[queue]
        self.refresh([queue])
        self._lacking_epoch.pop(queue, None)
        self._maybe_locating.pop(queue, None)
        self._postponed.pop(queue, None)

    def find_epoch(self, queue: QueueState) -> None:
        """Ask for the epoch of a seek's offset at the next refresh, so a lost tail is noticed."""
        self._lacking_epoch[queue] = None

    def refresh(self, changed: Collection[QueueState] = ()) -> None:
        """End the open pull, and start over. Name each queue that has moved or may be fetched."""
        self._session.changed(changed)
        self._maybe_locating |= dict.fromkeys(_locating(changed))
        self._refreshes += 1
        self._planner.end_scan()
        self._refreshed.notify()
        self._buffer.freed.notify()  # A new queue's topic may have a claim on the reserve.
        self._long_poll.interrupt()

    async def run(self) -> None:
        try:
            await self._keep_fetching()
        finally:
            self._replica.close()
            if self._postponed_locator is not None:
                self._postponed_locator.cancel()

    async def _keep_fetching(self) -> None:
        while True:
            try:
                if self._lacking_epoch or self._maybe_locating:
                    await self._locate()
                await self._fetch()
            except KeelError as error:
                self._planner.end_scan()
                if not error.retriable:
                    for queue in self.queues:
                        if queue.fetchable:
                            self._fail(queue, error)
                    self._lacking_epoch.clear()
                    self._session.restart()
                    self._buffer.wakeup.notify()
                await self._retrier.failed(error)

    async def _locate(self) -> None:
        """Turn `start` into an offset where there is none, and find the epochs of seeks."""
        topics: dict[int, dict[int, QueueState]] = {}
        self._maybe_locating = dict.fromkeys(_locating(self._maybe_locating))
        for queue in [*self._maybe_locating, *self._lacking_epoch]:
            topics.setdefault(queue.topic_id, {})[queue.number] = queue
        start = self._options.start
        for topic_id, queues in topics.items():
            time_ms = start if isinstance(start, int) and _locating(queues.values()) else None
            request = GetOffsets(topic_id=topic_id, queues=list(queues), time_ms=time_ms)
            seeks = {number: queue.seeks for number, queue in queues.items()}
            try:
                reply = await self.leader.call(request)
            except UnknownTopic as error:
                for queue in queues.values():
                    self._lacking_epoch.pop(queue, None)
                    self._fail(queue, error)
                continue
            except KeelError as error:
                if time_ms is None or not self._may_be_about_one_queue(error):
                    raise
                self._postpone(_locating(queues.values()), time_ms)
                continue
            for offsets in reply.queues:
                if (asked := queues.get(offsets.queue)) is None:
                    continue
                if not asked.is_located:  # A seek may have come meanwhile.
                    asked.start_at(Position(_start_offset(start, offsets), reply.epoch))
                elif asked.seeks == seeks[offsets.queue]:
                    self._lacking_epoch.pop(asked, None)
                    # An offset beyond the end belongs to no history yet.
                    if not asked.fetch_epoch and asked.fetch_offset <= offsets.end:
                        asked.set_epoch(reply.epoch)
            self._buffer.wakeup.notify()

    def _may_be_about_one_queue(self, error: KeelError) -> bool:
        if isinstance(error, NotLeader) or self.leader.connection is None:
            return False
        return error.retriable or isinstance(error, CorruptData)

    def _postpone(self, queues: list[QueueState], time_ms: int) -> None:
        for queue in queues:
            if queue in self.queues:  # It may have been removed meanwhile.
                queue.postpone()
                self._postponed[queue] = None
        self._buffer.wakeup.notify()
        if self._postponed_locator is None or self._postponed_locator.done():
            self._postponed_locator = asyncio.create_task(self._locate_postponed(time_ms))

    async def _locate_postponed(self, time_ms: int) -> None:
        retrier = retrier_for(f"find the start time on broker {self.leader.broker_group!r}")
        while self._postponed:
            failure = None
            for queue in list(self._postponed):
                try:
                    await self._locate_alone(queue, time_ms)
                except KeelError as error:
                    failure = error
            if failure is not None:
                await retrier.failed(failure)
        retrier.ok()

    async def _locate_alone(self, queue: QueueState, time_ms: int) -> None:
        """Raise only what another try may mend."""
        request = GetOffsets(topic_id=queue.topic_id, queues=[queue.number], time_ms=time_ms)
        outcome: GetOffsets.Reply | KeelError
        try:
            outcome = await self.leader.call(request)
        except KeelError as error:
            outcome = error
        if queue in self._postponed and queue.status is Status.POSTPONED:
            if not isinstance(outcome, KeelError):
                queue.start_at(Position(outcome.queues[0].at_time, outcome.epoch))
            elif outcome.retriable:
                raise outcome
            else:
                self._fail(queue, outcome)
            self.refresh([queue])
            self._buffer.wakeup.notify()
        self._postponed.pop(queue, None)

    async def _fetch(self) -> None:
        """Make one pull, or wait until one may be possible."""
        # Every fetcher may have a pull open, so there must be room for them all.
        fetchers = len(self._all_fetchers)
        max_bytes = max(1, min(self._buffer.limit_bytes // (2 * fetchers), _PULL_BYTES))
        buffer = self._buffer
        has_room = partial(buffer.has_room, max_bytes * fetchers)
        if in_reserve := not has_room():
            max_bytes = buffer.reserved_bytes // (_PULLS_IN_RESERVE * fetchers)
            has_reserve = max_bytes and buffer.has_room(max_bytes * fetchers, in_reserve=True)
            if not has_reserve or not self._has_unbuffered_topic():
                await buffer.freed.wait()
                return
            self._planner.end_scan()
        if not any(queue.fetchable for queue in self.queues):
            if not self._has_queues_to_locate():
                await self._refreshed.wait()
            return
        connection = await self._long_poll.connect()
        if self._has_queues_to_locate():
            return
        if in_reserve:
            # A replica would have nothing for the quiet topics, and so be given up.
            with self._refreshing_when(has_room):
                await self._pull_by_plan(self._long_poll, max_bytes, in_reserve=True)
        elif self._replica.active:
            await self._pull_by_plan(self._replica, max_bytes)
        elif self._session.use(connection):
            await self._pull_in_session(max_bytes)
        else:
            await self._pull_by_plan(self._long_poll, max_bytes)

    def _has_queues_to_locate(self) -> bool:
        return bool(self._lacking_epoch or _locating(self._maybe_locating))

    async def _pull_in_session(self, max_bytes: int) -> None:
        session = self._session
        opens, first_cursor, queues, forget = session.take_changes()
        request = Pull.trusted(
            **self._pull_fields(queues, max_bytes, may_wait=not session.has_more_to_name),
            session=session.id,
            opens=opens,
            first_cursor=first_cursor,
            forget=forget,
        )
        try:
            if (answer := await self._long_poll.pull(request)) is None:
                return
            reply, payload = answer
            numbers = self._reported(reply, payload, first_cursor + len(queues))
        except KeelError:
            session.restart()
            raise
        if reply.session_ended:
            session.refused()
            return
        self._planner.end_scan()
        self._replica.switch_to(reply.try_replica)
        self._take_reply(session.take_reported(numbers), reply, payload)

    async def _pull_by_plan(
        self, source: LongPoll | ReplicaReader, max_bytes: int, *, in_reserve: bool = False
    ) -> None:
        """Make a pull that stands alone, and names all the queues that it is about."""
        queues = self._planner.next_queues()
        if in_reserve:
            queues = [queue for queue in queues if queue.topic not in self._buffer.topics]
        if not queues:
            return
        refreshes = self._refreshes
        generations = [queue.generation for queue in queues]
        fields = self._pull_fields(queues, max_bytes, may_wait=not self._planner.scanning)
        if (answer := await source.pull(Pull.trusted(**fields))) is None:
            return
        reply, payload = answer
        if not in_reserve:
            self._replica.switch_to(reply.try_replica)
        current = {
            index: queues[index]
            for index in self._reported(reply, payload, len(queues))
            if queues[index].generation == generations[index]
        }
        try:
            self._take_reply(current, reply, payload)
        finally:
            self._session.changed(current.values())
        self._planner.on_reply(queues, reply.queues)
        if refreshes != self._refreshes:  # The pull may have named queues that are gone.
            self._planner.end_scan()

    def _pull_fields(
        self, queues: list[QueueState], max_bytes: int, *, may_wait: bool
    ) -> dict[str, object]:
        return {
            "cursors": [
                (queue.topic_id, queue.number, queue.fetch_offset, queue.fetch_epoch)
                for queue in queues
            ],
            "max_bytes": max_bytes,
            "wait_ms": _PULL_WAIT_MS if may_wait and not self._retrier.failing else 0,
            "tag_bits": self._options.tag_bits,
            "group": self._options.group,
            "grants": [queue.grant for queue in queues] if self._options.group else [],
        }

    def _has_unbuffered_topic(self) -> bool:
        buffered = self._buffer.topics
        return any(queue.fetchable and queue.topic not in buffered for queue in self.queues)

    @contextmanager
    def _refreshing_when(self, has_room: Callable[[], bool]) -> Iterator[None]:
        """End a pull that leaves topics out as soon as one of them may be fetched again."""
        topics = set(self._buffer.topics)

        async def watch() -> None:
            while not has_room() and topics <= self._buffer.topics:
                await self._buffer.freed.wait()
            self.refresh()

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()

    def _reported(self, reply: Pull.Reply, payload: memoryview, cursors: int) -> list[int]:
        """List the cursors that a reply speaks of, or refuse it."""
        numbers = [pulled.cursor for pulled in reply.queues]
        numbers += [failure.cursor for failure in reply.failures]
        size = sum(pulled.size for pulled in reply.queues)
        if size != len(payload) or max(numbers, default=-1) >= cursors:
            raise ProtocolError(
                f"broker {self.leader.broker_group!r} sent a reply that does not fit the pull"
            )
        return numbers

    def _take_reply(
        self, current: dict[int, QueueState], reply: Pull.Reply, payload: memoryview
    ) -> None:
        """`current` has the queue of each reported cursor, unless that queue has moved since."""
        self._buffer.wakeup.notify()
        start = 0
        for pulled in reply.queues:
            if queue := current.get(pulled.cursor):
                self._take_records(queue, pulled, reply.epoch, payload[start : start + pulled.size])
            start += pulled.size
        retriable = None
        for failure in reply.failures:
            error = failure.error.to_error()
            if error.retriable:
                self._long_poll.report_error(error)
                retriable = error
            elif queue := current.get(failure.cursor):
                self._fail(queue, error)
        if retriable is None:
            self._retrier.ok()
        elif payload:  # Backing off would hold up the queues that can be read.
            self._retrier.report(retriable)
        else:
            raise retriable

    def _take_records(
        self, queue: QueueState, pulled: Pulled, epoch: int, records: memoryview
    ) -> None:
        wanted = queue.fetch_offset
        if pulled.offset > wanted and not queue.from_earliest:
            gap = _gap(queue, wanted, pulled.offset)
            if self._options.gap_is_error:
                self._fail(queue, gap)
                return
            log.warning("%s", gap)
        elif pulled.offset < wanted:
            log.warning(
                "the broker lost the tail of topic %r queue %d: going back from offset %d to %d",
                *(queue.topic, queue.number, wanted, pulled.offset),
            )
        queue.fetched(pulled.offset, pulled.next_offset, epoch)
        self._buffer.add(FetchedChunk(queue, pulled.offset, pulled.next_offset, epoch, records))

    def _fail(self, queue: QueueState, error: KeelError) -> None:
        """Stop fetching a queue, and pass the error to whoever can deal with it."""
        queue.fail()
        if isinstance(error, AssignmentLost):
            return  # The member's session is about to hear of it.
        if isinstance(error, UnknownTopic):
            self._on_unknown_topic(queue.topic)
            return
        offset = queue.fetch_offset
        if isinstance(error, CorruptData):
            first = max(offset, error.details.get("offset", 0))
            after = max(first + 1, error.details.get("next_offset", 0))
            error = corrupt_at(queue, first, after, error)
        self._buffer.add(FetchedChunk(queue, offset, offset, queue.fetch_epoch, error=error))


def _locating(queues: Iterable[QueueState]) -> list[QueueState]:
    locating = Status.LOCATING  # Looking up an enum's member is slow, and there may be thousands.
    return [queue for queue in queues if queue.status is locating]


def _start_offset(start: Start, offsets: QueueOffsets) -> int:
    if start == "earliest":
        return offsets.start
    return offsets.end if start == "latest" else offsets.at_time


def _gap(queue: QueueState, offset: int, next_offset: int) -> OffsetGap:
    return OffsetGap(
        f"offsets {offset} to {next_offset - 1} of topic {queue.topic!r} queue {queue.number} "
        f"were removed before they were read; the next message is at offset {next_offset}",
        details={
            "topic": queue.topic,
            "queue": queue.number,
            "offset": offset,
            "next_offset": next_offset,
        },
    )
