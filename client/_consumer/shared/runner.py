"""`run` for a shared consumer: the tasks that call a handler, and the one that feeds them."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable
from math import inf
from time import monotonic
from typing import Any

from keelmq.client._aio import Notifier
from keelmq.client._consumer.handlers.failures import judge_failure, reason_of, traceback_of
from keelmq.client._consumer.handlers.signature import (
    MessageHandler,
    OffLoopHandler,
    RunOptions,
    call_with_timeout,
)
from keelmq.client._consumer.shared.inbox import Inbox
from keelmq.client._consumer.shared.leases import Failed, Lease, Verdict, lease_of
from keelmq.client._consumer.shared.membership import Membership
from keelmq.client._consumer.shared.session import session_of
from keelmq.client._message import Message
from keelmq.protocol.rpc.pacing import Pacer

_YIELD_INTERVAL_S = 0.001
_STREAK_S = 0.002
_IDLE_WAIT_S = 3600.0
# After jobs this quick, it takes as many more as it can finish in `_AHEAD_S`.
_QUICK_S = 0.005
_AHEAD_S = 0.01
_MOST_AHEAD = 1000
# A job that was taken ahead, and runs for this long, is reported as begun.
_REPORT_AFTER_S = 0.04


class _Pace:
    """Owns the count and the total time of the quick jobs since the last slow one or pause."""

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._jobs = 0
        self._total_s = 0.0

    def note(self, duration_s: float) -> None:
        if duration_s > _QUICK_S:
            self._jobs //= 2
            self._total_s += duration_s
        else:
            self._jobs += 1
            self._total_s += duration_s
        if self._jobs > 2 * _MOST_AHEAD or self._total_s > 10 * _AHEAD_S * self._concurrency:
            self._jobs //= 2
            self._total_s /= 2

    def forget(self) -> None:
        self._jobs = 0
        self._total_s = 0.0

    @property
    def ahead(self) -> int:
        """One quick job says little, so the number grows with the evidence."""
        in_time = self._concurrency * _AHEAD_S * self._jobs / (self._total_s or _AHEAD_S)
        return min(self._jobs // 2, int(in_time), _MOST_AHEAD)


class SharedRunner:
    """Owns the workers of one `run`, and the message that each is handling.

    It asks for no more than the idle workers can begin, plus a few while jobs are quick. The inbox
    returns those few if a slow job holds them up. As in an ordinary consumer, the thread of an
    `OffLoopHandler` may go on a streak, and take its next message without a trip to the loop.
    """

    def __init__(
        self,
        handler: MessageHandler | OffLoopHandler,
        options: RunOptions,
        membership: Membership,
        inbox: Inbox,
        may_go_on: Callable[[], bool],
    ) -> None:
        """`may_go_on` says whether to begin more, or raises why the run must end."""
        self.admitting = True
        self._handler = handler
        self._options = options
        self._sessions = membership.sessions
        self._inbox = inbox
        self._may_go_on = may_go_on
        self._loop = asyncio.get_running_loop()
        self._workers: list[asyncio.Task[None]] = []
        self._idle: list[asyncio.Future[None]] = []
        self._running: dict[int, tuple[Message, float]] = {}  # by worker, with when it began
        self._pace = _Pace(options.concurrency)
        self._pacer = Pacer(_YIELD_INTERVAL_S)
        self._has_room = Notifier()
        self._failure: asyncio.Future[Any] = self._loop.create_future()
        self._streaks_end_at = -inf
        self._report_scheduled = False
        self._dismissed = False

    def has_task(self, task: asyncio.Task[object] | None) -> bool:
        return task in self._workers

    async def run(self, stopped: asyncio.Future[None], grace_over: asyncio.Future[None]) -> None:
        inbox = self._inbox
        inbox.on_arrival = self._wake_worker
        inbox.on_unwanted = self._on_unwanted
        feeder = self._loop.create_task(self._ending_run_on_error(self._feed()))
        self._wake_worker()
        try:
            await asyncio.wait([stopped, self._failure], return_when=asyncio.FIRST_COMPLETED)
            self._stop_admitting()
            while not self._failure.done() and not grace_over.done():
                if not (workers := [task for task in self._workers if not task.done()]):
                    break
                ends = [*workers[:1], grace_over, self._failure]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._dismissed = True
            self._stop_admitting()
            inbox.on_arrival = inbox.on_unwanted = lambda: None
            for task in feeder, *self._workers:
                task.cancel()
            await asyncio.wait([feeder, *self._workers], timeout=1)
            for message, _began_at in list(self._running.values()):
                self._settle(lease_of(message), Verdict.RETURNED)
            inbox.return_all()
            self._flush()
        if self._failure.done():
            raise self._failure.result()

    def _stop_admitting(self) -> None:
        self.admitting = False
        while self._idle:
            _wake(self._idle.pop())

    async def _ending_run_on_error(self, work: Awaitable[None]) -> None:
        try:
            await work
        except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            if not self._failure.done():
                self._failure.set_result(error)

    # Feeding

    async def _feed(self) -> None:
        inbox = self._inbox
        while self.admitting and self._may_go_on():
            ahead = self._pace.ahead
            wanted = self._options.concurrency - len(self._running) + ahead - len(inbox.messages)
            if wanted <= ahead // 2:
                await self._has_room.wait()
            elif not await inbox.fill(wanted, _IDLE_WAIT_S, self._may_go_on, ahead=bool(ahead)):
                self._pace.forget()

    def _on_unwanted(self) -> None:
        self._pace.forget()
        self._has_room.notify()

    def _wake_worker(self) -> None:
        """Wake or start one worker. It wakes the next if it leaves a message."""
        if not self._inbox.messages or not self.admitting:
            return
        if self._idle:
            _wake(self._idle.pop())
        elif len(self._workers) < self._options.concurrency:
            work = self._ending_run_on_error(self._work(len(self._workers)))
            self._workers.append(self._loop.create_task(work))

    # Working

    async def _work(self, worker: int) -> None:
        messages = self._inbox.messages
        pacer = self._pacer
        handle = self._handler
        if isinstance(handle, OffLoopHandler):
            handle = partial(self._call_off_loop, handle, worker)
        while self.admitting:
            if not messages:
                self._catch_up()
                waiter: asyncio.Future[None] = self._loop.create_future()
                self._idle.append(waiter)
                await waiter
                pacer.restart()
                continue
            message = messages.popleft()
            self._running[worker] = message, monotonic()
            if messages and len(self._running) < self._options.concurrency:
                self._wake_worker()
            lease = lease_of(message)
            if self._try_begin(lease) or await self._begin_slowly(worker, message):
                await self._attempt(worker, handle, message)
            self._running.pop(worker, None)
            if monotonic() > pacer.due:
                self._catch_up()
                await pacer.yield_to_loop()

    def _try_begin(self, lease: Lease) -> bool:
        """This does not use the loop, unless no check of the running jobs is scheduled."""
        if lease.must_announce or lease.ended or not session_of(lease).is_joined:
            return False
        if not lease.begun:
            lease.begun = lease.unreported = True
            if not self._report_scheduled:
                self._schedule_report()
        return True

    async def _begin_slowly(self, worker: int, message: Message) -> bool:
        """Announce the message if need be. Give it back if its lease is in doubt."""
        lease = lease_of(message)
        if lease.must_announce and await session_of(lease).announce(lease):
            lease.begun = True
            self._running[worker] = message, monotonic()
            return True
        self._settle(lease, Verdict.RETURNED)
        return False

    async def _attempt(self, worker: int, handle: MessageHandler, message: Message) -> None:
        """After a streak, the outcome is that of the last message that the thread began."""
        try:
            if (timeout_s := self._options.timeout_s) is not None:
                await call_with_timeout(handle, message, timeout_s)
            elif (outcome := handle(message)) is not None and isawaitable(outcome):
                await outcome
        except BaseException as error:
            task = asyncio.current_task()
            if self._dismissed or task is None or task.cancelling():
                raise asyncio.CancelledError from error  # That is no failure of the message.
            # A handler that only awaited something which was cancelled has failed like any other.
            is_failure = isinstance(error, Exception | asyncio.CancelledError)
            exit_error = error.__cause__ or error
            if is_failure or isinstance(exit_error, SystemExit):
                self._fail(worker, error if is_failure else exit_error)
            if not is_failure:
                raise
        else:
            self._finish(worker)

    def _finish(self, worker: int) -> None:
        if running := self._running.pop(worker, None):
            message, began_at = running
            self._pace.note(monotonic() - began_at)
            self._settle(lease_of(message), Verdict.DONE)

    def _fail(self, worker: int, failure: BaseException) -> None:
        if running := self._running.pop(worker, None):
            message, began_at = running
            self._pace.note(monotonic() - began_at)
            delay_ms = judge_failure(self._options.retry, message, failure)
            failed = Failed.of(delay_ms, reason_of(failure))
            if delay_ms is None:
                failed = failed._replace(traceback=traceback_of(self._options.retry, failure))
            self._settle(lease_of(message), failed)

    def _settle(self, lease: Lease, verdict: Verdict | Failed) -> None:
        session = session_of(lease)
        session.settle(lease, verdict)
        if self._streaks_end_at == -inf:
            session.flush_soon()

    def _catch_up(self) -> None:
        """Send the verdicts, and have the feeder look at what the workers have made room for."""
        self._flush()
        self._has_room.notify()

    def _flush(self) -> None:
        for session in self._sessions.values():
            session.flush_soon()

    def _schedule_report(self) -> None:
        self._report_scheduled = True
        self._loop.call_later(_REPORT_AFTER_S, self._report_begun)

    def _report_begun(self) -> None:
        """From now on, the death of this worker counts against the jobs that it is running."""
        self._report_scheduled = False
        for message, _began_at in self._running.values():
            if (lease := lease_of(message)).unreported:
                lease.unreported = False
                session_of(lease).report_begun(lease)
        self._catch_up()

    # Streaks

    def _call_off_loop(
        self, handler: OffLoopHandler, worker: int, message: Message
    ) -> Awaitable[None]:
        if self._streaks_end_at == -inf and self._inbox.messages:
            self._streaks_end_at = monotonic() + _STREAK_S
            self._loop.call_later(_STREAK_S, self._end_streaks)
        return handler.call(message, partial(self._take_next, worker))

    def _take_next(self, worker: int) -> Message | None:
        """This is a `TakeNext`. It runs in another thread, so it must not use the loop."""
        messages = self._inbox.messages
        now = monotonic()
        if now >= self._streaks_end_at or not (messages and self.admitting):
            return None
        if not self._report_scheduled or not self._try_begin(lease_of(messages[0])):
            return None
        self._finish(worker)
        message = messages.popleft()
        self._running[worker] = message, now
        return message

    def _end_streaks(self) -> None:
        self._streaks_end_at = -inf
        self._catch_up()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
