"""A shared consumer's membership at one broker group."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

from keelmq.client._aio import Notifier, log
from keelmq.client._consumer.shared.leases import (
    Failed,
    Lease,
    Verdict,
    lease_of,
    leased_messages,
    places_in,
    spans_by_delivery,
    spans_of,
)
from keelmq.client._message import Message
from keelmq.client._net.leader import LeaderConnection
from keelmq.protocol.commands.share import (
    FailedAttempt,
    JoinShare,
    LeaseClaim,
    LeaveShare,
    Nack,
    Receive,
    UpdateLeases,
)
from keelmq.protocol.errors import AssignmentLost, KeelError
from keelmq.protocol.limits import MAX_LEASES
from keelmq.protocol.rpc.connection import Connection
from keelmq.protocol.rpc.retry import Retrier

_HEARTBEATS_PER_LEASE = 4
# An unanswered heartbeat is how a quiet worker finds a new leader, which waits only a few seconds.
_LONGEST_HEARTBEAT_S = 2.0
_MAX_UNANSWERED = 64
_MAX_UNANSWERED_BEATS = 500
_UPDATES_PER_REQUEST = MAX_LEASES // 2
_NACKS_PER_REQUEST = 16  # So many of the longest reasons and tracebacks fit in a frame's header.

Answer = asyncio.Future[tuple[Any, memoryview]]


def lease_lost() -> AssignmentLost:
    return AssignmentLost(
        "the message's lease has gone: this worker was silent or cut off for too long, or the "
        "group was reset. Another worker may have run the message too"
    )


class ShareSession:
    """Owns the leases from one broker group, and the verdicts that are on their way to it.

    It is joined from a `join` until a request fails, and `on_stale` then asks for the next join.
    That claims every lease that has not ended, and sends again each verdict that went unanswered.
    Verdicts go out before a later `receive`, and at most one `receive` is unanswered.
    """

    def __init__(
        self,
        leader: LeaderConnection,
        lease_s: float,
        topic_names: Mapping[int, str],
        on_stale: Callable[[str], None],
    ) -> None:
        self.leader = leader
        self.leases: dict[Lease, None] = {}  # The oldest comes first.
        self.on_answer = Notifier()
        self._heartbeat_s = min(lease_s / _HEARTBEATS_PER_LEASE, _LONGEST_HEARTBEAT_S)
        self._topic_names = topic_names
        self._on_stale = on_stale
        self._loop = asyncio.get_running_loop()
        self._connection: Connection | None = None  # It is set while joined.
        self._watched: Connection | None = None
        self._unsent: list[Lease] = []
        self._newly_begun: list[Lease] = []
        self._unanswered = 0
        self._unanswered_beats = 0
        self._flush_scheduled = False
        self._heartbeat: asyncio.TimerHandle | None = None
        self._receiving: Answer | None = None
        self._interrupted = False
        self._nack_retrier = Retrier(log, "a failed message cannot be stored yet", longest_s=2)

    @property
    def is_joined(self) -> bool:
        return self._connection is not None

    @property
    def is_receiving(self) -> bool:
        return self._receiving is not None

    @property
    def is_settling(self) -> bool:
        return any(lease.verdict is not None for lease in self.leases)

    # Joining and leaving

    async def join(self, request: JoinShare) -> JoinShare.Reply:
        """Add the claims to the request, and send it."""
        # A request that crossed the join would leave the two ends at odds about a lease.
        self._connection = None
        self.stop_receiving()
        while self._unanswered or self._receiving is not None:
            await self.on_answer.wait()
        connection = await self.leader.connect()
        if connection is not self._watched:
            self._watched = connection
            connection.on_close(partial(self._fail, connection, None))
        claimed = self._distinct_leases()
        request.claims = [
            LeaseClaim(span, delivery.epoch, delivery.attempt, begun)
            for begun in (True, False)
            for delivery, span in spans_by_delivery(it for it in claimed if it.begun is begun)
        ]
        reply = await self.leader.call(request, connection=connection)
        finished = places_in(reply.finished)
        failed = places_in(reply.failed)
        ended = finished | failed | places_in(reply.lost)
        for lease in claimed if ended else ():
            is_retry = isinstance(lease.verdict, Failed) and lease.verdict.delay_ms is not None
            as_we_said = lease.place in finished or (is_retry and lease.place in failed)
            if as_we_said and lease.may_be_stored:
                self._end(lease)
            elif lease.place in ended:
                self._end(lease, lease_lost())
        if connection.error is None:
            self._connection = connection
            self.flush()
        return reply

    def _distinct_leases(self) -> list[Lease]:
        """A message that has come again shows that the verdict on its earlier lease arrived."""
        by_place: dict[tuple[int, ...], Lease] = {}
        for lease in list(self.leases):
            if earlier := by_place.get(lease.place):
                self._end(earlier, None if earlier.may_be_stored else lease_lost())
            by_place[lease.place] = lease
        # Only verdicts that the broker has had can bring the count over its limit.
        by_need = sorted(by_place.values(), key=lambda lease: lease.may_be_stored)
        for lease in by_need[MAX_LEASES:]:
            self._end(lease, lease_lost())
        return by_need[:MAX_LEASES]

    def _fail(self, connection: Connection, error: KeelError | None) -> None:
        if error is not None:
            self.leader.report_error(connection, error)
        if connection is self._connection:
            self._connection = None
            self._on_stale(self.leader.broker_group)

    def leave(self) -> Answer | None:
        """Give back all that has no verdict, and end every lease. Return the broker's answer."""
        self.flush()
        connection = self._watched
        answer = None
        if connection is not None and connection.error is None:
            answer = connection.request(LeaveShare())
            answer.add_done_callback(_mark_seen)
        self._connection = self._watched = None
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        for lease in list(self.leases):
            if lease.verdict is None:
                lease.verdict = Verdict.RETURNED
            problem = "the consumer left its group before the broker had stored the outcome"
            self._end(lease, AssignmentLost(problem, outcome_unknown=lease.may_be_stored))
        return answer

    # Receiving

    def receive(self, request: Receive, on_messages: Callable[[list[Message]], None]) -> None:
        """A request that fails is answered with no messages."""
        connection = self._connection
        assert connection is not None and self._receiving is None
        self.flush()
        self._interrupted = False
        self._receiving = connection.request(request)
        self._receiving.add_done_callback(partial(self._received, connection, request, on_messages))
        if self._heartbeat is None:
            self._heartbeat = self._loop.call_later(self._heartbeat_s, self._beat)

    def stop_receiving(self) -> None:
        if self._receiving is not None and self._watched is not None and not self._interrupted:
            self._interrupted = True
            self._watched.interrupt(self._receiving)

    def _received(
        self,
        connection: Connection,
        request: Receive,
        on_messages: Callable[[list[Message]], None],
        answer: Answer,
    ) -> None:
        self._receiving = None
        messages: list[Message] = []
        try:
            reply, payload = answer.result()
        except KeelError as error:
            if not (self._interrupted and error.code == "unavailable"):
                self._fail(connection, error)
        else:
            if connection is self._watched:  # Otherwise the consumer has left.
                messages = self._take_up(reply, payload, begun=not request.ahead)
        self.on_answer.notify()
        on_messages(messages)

    def _take_up(self, reply: Receive.Reply, payload: memoryview, *, begun: bool) -> list[Message]:
        for warning in reply.warnings:
            log.warning("%s", warning)
        messages: list[Message] = []
        at = 0
        for leased in reply.batches:
            batch = payload[at : at + leased.size]
            at += leased.size
            topic = self._topic_names[leased.topic_id]
            messages += leased_messages(self, topic, leased, reply.epoch, batch, begun=begun)
        self.leases.update(dict.fromkeys(map(lease_of, messages)))
        return messages

    def _beat(self) -> None:
        """It waits for no answer, which on a slow line may be behind a large message."""
        self._heartbeat = None
        if (connection := self._watched) is None or not (self.leases or self._receiving):
            return
        self._heartbeat = self._loop.call_later(self._heartbeat_s, self._beat)
        # The lease of a message runs while that is still arriving.
        if (self.leases or connection.mid_frame) and self._unanswered_beats < _MAX_UNANSWERED_BEATS:
            self._unanswered_beats += 1
            answer = connection.request(UpdateLeases())
            answer.add_done_callback(partial(self._beat_answered, connection))

    def _beat_answered(self, connection: Connection, answer: Answer) -> None:
        self._unanswered_beats -= 1
        if isinstance(error := answer.exception(), KeelError):
            self._fail(connection, error)

    # Verdicts

    def settle(self, lease: Lease, verdict: Verdict | Failed) -> None:
        """Note the verdict, unless it has one. This does not use the loop, so `flush` next."""
        if lease.verdict is None and not lease.ended:
            lease.verdict = verdict
            self._unsent.append(lease)

    def report_begun(self, lease: Lease) -> None:
        self._newly_begun.append(lease)

    async def announce(self, lease: Lease) -> bool:
        """Tell the broker that a message begins, and return whether it may."""
        self.flush()
        if (connection := self._connection) is None:
            return False
        await asyncio.wait([self._send_update(connection, [], [], [lease])])
        return connection is self._connection and not lease.ended

    def flush_soon(self) -> None:
        if not self._flush_scheduled and (self._unsent or self._newly_begun):
            self._flush_scheduled = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        self._flush_scheduled = False
        while (
            (self._unsent or self._newly_begun)
            and (connection := self._connection) is not None
            and self._unanswered < _MAX_UNANSWERED
        ):
            some = [lease for lease in self._unsent[:_UPDATES_PER_REQUEST] if not lease.ended]
            begun = [it for it in self._newly_begun[:_UPDATES_PER_REQUEST] if it.verdict is None]
            del self._unsent[:_UPDATES_PER_REQUEST], self._newly_begun[:_UPDATES_PER_REQUEST]
            done = [lease for lease in some if lease.verdict is Verdict.DONE]
            returned: list[Lease] = []
            failed: list[Lease] = []
            if len(done) < len(some):
                returned = [lease for lease in some if lease.verdict is Verdict.RETURNED]
                failed = [lease for lease in some if isinstance(lease.verdict, Failed)]
            if done or returned or begun:
                self._send_update(connection, done, returned, begun)
            for first in range(0, len(failed), _NACKS_PER_REQUEST):
                self._send_nacks(connection, failed[first : first + _NACKS_PER_REQUEST])

    def _send_update(
        self, connection: Connection, done: list[Lease], returned: list[Lease], begun: list[Lease]
    ) -> Answer:
        def on_reply(reply: UpdateLeases.Reply) -> None:
            if lost := places_in(reply.lost):
                for lease in *done, *returned, *begun:
                    if lease.place in lost:
                        self._end(lease, lease_lost())
            for lease in *done, *returned:
                self._end(lease)

        request = UpdateLeases.trusted(
            done=spans_of(done), returned=spans_of(returned), begun=spans_of(begun)
        )
        return self._send(connection, request, done + returned, on_reply)

    def _send_nacks(self, connection: Connection, leases: list[Lease]) -> None:
        def on_reply(reply: Nack.Reply) -> None:
            refused = []
            for lease, failure in zip(leases, reply.results, strict=True):
                error = None if failure is None else failure.to_error()
                if error is not None and error.retriable:
                    self._nack_retrier.report(error)
                    refused.append(lease)
                else:
                    self._end(lease, lease_lost() if isinstance(error, AssignmentLost) else error)
            if refused:
                self._loop.call_later(self._nack_retrier.next_delay_s(), self._send_again, refused)
            else:
                self._nack_retrier.ok()

        failures = [
            FailedAttempt(*lease.place, lease.delivery.attempt, *lease.verdict)
            for lease in leases
            if isinstance(lease.verdict, Failed)
        ]
        self._send(connection, Nack.trusted(failures=failures), leases, on_reply)

    def _send(
        self,
        connection: Connection,
        request: UpdateLeases | Nack,
        leases: list[Lease],
        on_reply: Callable[[Any], None],
    ) -> Answer:
        first_time = [lease for lease in leases if not lease.may_be_stored]
        for lease in first_time:
            lease.may_be_stored = True

        def answered(answer: Answer) -> None:
            self._unanswered -= 1
            try:
                reply, _payload = answer.result()
            except KeelError as error:
                for lease in () if error.outcome_unknown else first_time:
                    lease.may_be_stored = False
                self._fail(connection, error)
                self._send_again(leases)
            else:
                on_reply(reply)
                self.flush_soon()
            self.on_answer.notify()

        self._unanswered += 1
        answer: Answer = connection.request(request)
        answer.add_done_callback(answered)
        return answer

    def _send_again(self, leases: list[Lease]) -> None:
        self._unsent += leases
        self.flush_soon()

    def _end(self, lease: Lease, error: KeelError | None = None) -> None:
        if lease.ended:
            return
        lease.ended = True
        lease.error = error
        del self.leases[lease]
        if lease.on_end is not None:
            lease.on_end.set_result(None)
        elif error is not None and lease.begun and lease.verdict is not Verdict.RETURNED:
            topic = self._topic_names[lease.delivery.topic_id]
            log.warning(
                "topic %r queue %d offset %d: %s", topic, lease.delivery.queue, lease.offset, error
            )


def session_of(lease: Lease) -> ShareSession:
    return cast(ShareSession, lease.delivery.session)


def _mark_seen(answer: Answer) -> None:
    """Keep asyncio from logging an error as unseen."""
    if not answer.cancelled():
        answer.exception()
