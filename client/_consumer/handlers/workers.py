"""The tasks that call a handler, and what they do with each outcome."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable
from math import inf
from time import monotonic
from types import CoroutineType

from keelmq.client._consumer.group.offsets import OffsetManager
from keelmq.client._consumer.group.owned_queue import OwnedQueue
from keelmq.client._consumer.handlers.failures import (
    Poison,
    attempts_of,
    judge_failure,
    reason_of,
    traceback_of,
)
from keelmq.client._consumer.handlers.poison import PoisonDetector
from keelmq.client._consumer.handlers.signature import (
    MessageHandler,
    OffLoopHandler,
    RunOptions,
    call_with_timeout,
)
from keelmq.client._consumer.handlers.window import InFlightWindow
from keelmq.client._consumer.retries.fetcher import RetryFetcher
from keelmq.client._consumer.retries.state import DueRetries, QueueRetries
from keelmq.client._message import Message
from keelmq.protocol.commands.pending import QUEUE_LINE, line_of_key, own_line
from keelmq.protocol.rpc.pacing import Pacer

_YIELD_INTERVAL_S = 0.001
_SESSION_POLL_S = 0.02
_STREAK_S = 0.002

# A message that has begun, with its window, its number there, and the key that it keeps busy.
_Begun = tuple[InFlightWindow, int, Message, bytes | None]


class _QueueLost(Exception):
    """The queue was lost before the message could begin."""


class Workers:
    """Owns the rotation of the windows that have a message to admit, and the idle workers.

    Each worker is a task that runs `work`. It takes a due retry if there is one, and otherwise a
    message from the next window. A message begins only while its queue's session is live.

    The workers are `admitting` until the run stops. They then finish what was begun, and idle.

    A trip between the loop and a thread costs far more than a short handler. So the thread of an
    `OffLoopHandler` may go on a streak: it finishes its worker's message and begins the next by
    itself, with `_take_next`. No message is set aside for it, so a slow one holds up no other.
    Whatever needs the loop, such as waking a worker, is done when the streaks end.
    """

    def __init__(
        self,
        handler: MessageHandler | OffLoopHandler,
        options: RunOptions,
        offsets: OffsetManager,
        retry_fetcher: RetryFetcher,
        on_refreshed: Callable[[InFlightWindow], object],
    ) -> None:
        self.admitting = True
        self.ready: set[InFlightWindow] = set()  # These are the windows in `_rotation`.
        self._rotation: deque[InFlightWindow] = deque()
        self._handlers: list[MessageHandler] = [
            partial(self._call_off_loop, handler, worker)
            if isinstance(handler, OffLoopHandler)
            else handler
            for worker in range(options.concurrency)
        ]
        self._options = options
        self._offsets = offsets
        self._retry_fetcher = retry_fetcher
        self._on_refreshed = on_refreshed
        self._began_at = [inf] * options.concurrency  # It is infinite for a worker with no handler.
        self._begun: list[_Begun | None] = [None] * options.concurrency  # Retries are not here.
        self._streaks_end_at = -inf  # It is finite while a timer is set for then.
        self._changed_by_streaks: set[InFlightWindow] = set()
        self._idle: list[asyncio.Future[None]] = []
        self._dismissed = False
        self._poison = PoisonDetector(offsets, self.any_handler_runs)
        self._pacer = Pacer(_YIELD_INTERVAL_S)

    def oldest_handler_began_at(self) -> float:
        return min(self._began_at)

    def any_handler_runs(self) -> bool:
        return self.oldest_handler_began_at() != inf

    def stop_admitting(self) -> None:
        """This is safe from any thread."""
        self.admitting = False

    def dismiss(self) -> None:
        """End the workers, even one whose handler swallows the cancellation of its task."""
        self.admitting = False
        self._dismissed = True

    def refresh(self, window: InFlightWindow) -> None:
        """Slide a window, and put it in the rotation if it has a message to admit."""
        if window.closed:
            return
        if self._slide(window):
            self.wake_one()
        self._on_refreshed(window)

    def _slide(self, window: InFlightWindow) -> bool:
        """Return whether the window has joined the rotation."""
        if window.slide() and window not in self.ready and window.queue.deliverable:
            self.ready.add(window)
            self._rotation.append(window)
            return True
        return False

    def wake_one(self) -> None:
        """Wake one idle worker. It wakes the next if it finds work."""
        if self._idle and not (waiter := self._idle.pop()).done():
            waiter.set_result(None)

    async def work(self, worker: int) -> None:
        rotation = self._rotation
        retry_fetcher = self._retry_fetcher
        pacer = self._pacer
        by_key = self._options.order == "key"
        while not self._dismissed:
            if monotonic() > pacer.due:
                await self._yield_to_loop()
            if not self.admitting or not (rotation or retry_fetcher.ready):
                await self._wait_for_work()
                continue
            if retry_fetcher.ready:
                if due := retry_fetcher.next_ready():
                    self.wake_one()
                    await self._handle_retries(worker, due)
                continue
            window = rotation[0]
            job = window.admit() if window.queue.deliverable else None
            if job is None:
                self.ready.remove(rotation.popleft())
                self.refresh(window)
                continue
            rotation.rotate(-1)
            number, message = job
            key = message.key if by_key else None
            if isinstance(key, str):
                key = key.encode()
            if window.try_begin(number, message, key):
                if self._idle:
                    self.wake_one()
                self._begun[worker] = window, number, message, key
                await self._handle_key(worker, window, message)

    def _wait_for_work(self) -> asyncio.Future[None]:
        self._offsets.schedule_auto_commit()
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._idle.append(waiter)
        return waiter

    async def _yield_to_loop(self) -> None:
        await self._pacer.yield_to_loop()
        self._offsets.schedule_auto_commit()

    async def _handle_key(self, worker: int, window: InFlightWindow, message: Message) -> None:
        """Handle a message, and then those of its key that were admitted meanwhile."""
        while True:
            failure = await self._attempt(worker, window.retries, message)
            # After a streak, the outcome is that of the last message that the thread began.
            if (begun := self._begun[worker]) is None:
                self._refresh_after_streaks()
                return
            window, number, message, key = begun
            if failure is None:
                window.finish(number)
            elif not isinstance(failure, _QueueLost):
                self._settle_failure(window, number, message, key, failure)
            job = None if key is None else window.begin_next_of_key(key)
            if window not in self.ready:
                self.refresh(window)
            if job is None:
                self._begun[worker] = None
                return
            number, message = job
            self._begun[worker] = window, number, message, key

    def _settle_failure(
        self,
        window: InFlightWindow,
        number: int,
        message: Message,
        key: bytes | None,
        failure: BaseException,
    ) -> None:
        """Park or dead-letter a message. It is finished only when the broker has confirmed that."""
        on_answer = partial(window.finish, number)
        if (delay_ms := judge_failure(self._options.retry, message, failure)) is None:
            attempts = attempts_of(message, failure)
            traceback = traceback_of(self._options.retry, failure)
            window.retries.dead_letter(message, attempts, reason_of(failure), on_answer, traceback)
            return
        if self._options.order == "queue":
            line = QUEUE_LINE
        else:
            line = own_line(message.offset) if key is None else line_of_key(key)
        window.retries.park(message, line, message.attempt, delay_ms, on_answer)

    async def _handle_retries(self, worker: int, due: DueRetries) -> None:
        """Handle the due messages of one retry line, in order, until one is postponed."""
        retries = due.retries
        while due.messages and self.admitting and retries.owned.queue.deliverable:
            message = retries.hand_out(due)
            try:
                failure = await self._attempt(worker, retries, message)
            except BaseException:
                retries.give_back(due)
                raise
            if failure is None:
                retries.acknowledge(due, message)
            elif isinstance(failure, _QueueLost):
                return
            elif (delay_ms := judge_failure(self._options.retry, message, failure)) is None:
                on_answer = partial(retries.on_left_line, due, message)
                attempts = attempts_of(message, failure)
                traceback = traceback_of(self._options.retry, failure)
                retries.dead_letter(message, attempts, reason_of(failure), on_answer, traceback)
            else:
                retries.postpone(due, message, delay_ms)
            if monotonic() > self._pacer.due:
                await self._yield_to_loop()
        retries.discard_rest(due)

    async def _attempt(
        self, worker: int, retries: QueueRetries, message: Message, *, isolated: bool = False
    ) -> BaseException | None:
        """Call the handler, and return what it raised."""
        poison = self._poison
        now = monotonic()
        if not isolated and (poison.isolating or not _is_safe(retries.owned, now)):
            return await self._attempt_when_safe(worker, retries, message)
        self._began_at[worker] = now
        try:
            if (timeout_s := self._options.timeout_s) is None:
                outcome = self._handlers[worker](message)
                if type(outcome) is CoroutineType or (outcome is not None and isawaitable(outcome)):
                    await outcome
            else:
                await call_with_timeout(self._handlers[worker], message, timeout_s)
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            return error  # Only something that the handler awaited was cancelled.
        except Exception as error:
            if self._dismissed:  # The handler was cut short, which is no failure of its message.
                raise asyncio.CancelledError from error
            return error
        finally:
            self._began_at[worker] = inf
            if poison.isolating:
                poison.on_handler_ended()
        return None

    async def _attempt_when_safe(
        self, worker: int, retries: QueueRetries, message: Message
    ) -> BaseException | None:
        """Do as `_attempt` does, during a search for a poison message or a lapsed session."""
        owned = retries.owned
        if self._poison.take_if_poison(owned, message):
            return Poison("the worker's process crashed each time that it handled the message")
        if owned.crashes.isolate_until > monotonic() and not owned.gone:
            async with self._poison.isolated(retries, message):
                if not await _wait_until_live(owned):
                    return _QueueLost()
                return await self._attempt(worker, retries, message, isolated=True)
        await self._poison.wait_until_none_isolated()
        if not await _wait_until_live(owned):
            return _QueueLost()
        return await self._attempt(worker, retries, message)

    # Streaks

    def _call_off_loop(
        self, handler: OffLoopHandler, worker: int, message: Message
    ) -> Awaitable[None]:
        if self._streaks_end_at == -inf:
            self._streaks_end_at = monotonic() + _STREAK_S
            asyncio.get_running_loop().call_later(_STREAK_S, self._end_streaks)
        return handler.call(message, partial(self._take_next, worker))

    def _take_next(self, worker: int) -> Message | None:
        """This is a `TakeNext`. It runs in another thread, so it must not use the loop."""
        now = monotonic()
        begun = self._begun[worker]
        if begun is None or now >= self._streaks_end_at:
            return None
        if not self.admitting or self._poison.isolating or self._retry_fetcher.ready:
            return None
        window, number, _, key = begun
        if not _is_safe(window.owned, now) or window.is_parked(key):
            return None
        window.finish(number)
        self._changed_by_streaks.add(window)
        if key is not None and (job := window.begin_next_of_key(key)):
            begun = window, *job, key
        else:
            if window not in self.ready:
                self._slide(window)
            begun = self._begin_in_streak()
        self._begun[worker] = begun
        if begun is None:
            return None
        self._began_at[worker] = now
        _, _, message, _ = begun
        return message

    def _begin_in_streak(self) -> _Begun | None:
        """Begin the message that `work` would, unless that needs the loop."""
        rotation = self._rotation
        while rotation and (now := monotonic()) < self._streaks_end_at:
            window = rotation[0]
            if not _is_safe(window.owned, now):
                return None
            if window.retries.lines and window.is_parked(self._key_of(window.peek())):
                return None
            job = window.admit() if window.queue.deliverable else None
            if job is None:
                self.ready.remove(rotation.popleft())
                self._slide(window)
                self._changed_by_streaks.add(window)
                continue
            rotation.rotate(-1)
            number, message = job
            key = self._key_of(message)
            if window.try_begin(number, message, key):
                return window, number, message, key
        return None

    def _key_of(self, message: Message | None) -> bytes | None:
        key = message.key if message is not None and self._options.order == "key" else None
        return key.encode() if isinstance(key, str) else key

    def _end_streaks(self) -> None:
        self._streaks_end_at = -inf
        self._refresh_after_streaks()

    def _refresh_after_streaks(self) -> None:
        if self._changed_by_streaks:
            self._offsets.schedule_auto_commit()
            while self._changed_by_streaks:
                self.refresh(self._changed_by_streaks.pop())
            if self._rotation:
                self.wake_one()


def _is_safe(owned: OwnedQueue, now: float) -> bool:
    """Tell whether the session is live, and no poison message is sought in the queue."""
    return owned.crashes.isolate_until <= now < owned.session.live_until and not owned.gone


async def _wait_until_live(owned: OwnedQueue) -> bool:
    """Return True once the queue's session is live, or False once it is gone."""
    while not owned.gone and monotonic() >= owned.session.live_until:
        await asyncio.sleep(_SESSION_POLL_S)
    return not owned.gone
