"""Transactions: messages that are stored at once, and delivered only if they are committed."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NamedTuple, Self

from keelmq.client._aio import check_loop, log
from keelmq.client._handles import TimerPlace
from keelmq.client._message import Message, single_message
from keelmq.client._net.cluster import Cluster
from keelmq.client._net.leader import LeaderConnection
from keelmq.client._producer.results import Receipt
from keelmq.client._tracing.hooks import SendSpan
from keelmq.protocol.commands.pending import AwaitChecks, Check, EndTransaction, RunCheck
from keelmq.protocol.errors import InvalidArgument, KeelError, TransactionConflict
from keelmq.protocol.features import RUN_CHECK
from keelmq.protocol.limits import CHECK_TIMEOUT_MS
from keelmq.protocol.rpc.connection import Connection
from keelmq.protocol.rpc.retry import Retrier
from keelmq.protocol.text import safe_repr

# This is given a pending message, and may be async. It returns True to commit the message, False
# to drop it, or None to be asked again later.
CheckCallback = Callable[[Message], object]

_LONG_POLL_MS = 50_000
_CHECK_TIMEOUT_S = CHECK_TIMEOUT_MS / 1000
# Quick checks run one after another, so that they can share a database connection.
_HEAD_START_S = 0.25
MAX_RUNNING_CHECKS = 32


class LimitedCheck(ABC):
    """A check that cannot always begin at once. None is taken from a broker until it can."""

    @abstractmethod
    async def wait_for_room(self) -> None: ...


class _Stored(NamedTuple):
    """Says where a transaction's pending message is."""

    topic: str
    topic_id: int
    queue_id: int
    broker_group: str


class Transaction:
    """Made by `producer.transaction()` for one `async with`, or by `producer.begin()`.

    Entering stores the message, and leaving commits it unless it has ended. `receipt` is None until
    it is committed.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        cluster: Cluster,
        transaction_id: int,
        message_id: str,
        store: Callable[[], Awaitable[Receipt]],
        timeout_s: float,
        span: SendSpan,
    ) -> None:
        self.id = message_id
        self.receipt: Receipt | None = None
        self._loop = loop
        self._cluster = cluster
        self._transaction_id = transaction_id
        self._store: Callable[[], Awaitable[Receipt]] | None = store  # It is None once entered.
        self._timeout_s = timeout_s
        self._span = span
        self._stored: _Stored | None = None
        self._rolled_back = False

    async def __aenter__(self) -> Self:
        with self._span.ending_on_error():
            store = self._store
            if store is None:
                raise InvalidArgument("a transaction can be entered only once: make a new one")
            self._store = None
            receipt = await store()
            layout = await self._cluster.find_topic(receipt.topic)
            broker_group = layout.broker_of(receipt.queue)
            self._stored = _Stored(receipt.topic, layout.topic_id, receipt.queue, broker_group)
            return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        """After an exception only the check can tell whether the caller's own work was done."""
        with self._span:
            if error is None:
                await self._end()
            elif self._rolled_back and not isinstance(error, asyncio.CancelledError):
                await asyncio.gather(self._end(), return_exceptions=True)
            self._span.record_transaction(self.receipt, error)

    async def commit(self) -> None:
        """Put the message in its queue. After an error, a check decides it."""
        if self._rolled_back:
            raise TransactionConflict(
                "the transaction cannot be committed: it was rolled back",
                details={"outcome": "rolled_back"},
            )
        await self._end()

    def rollback(self) -> Awaitable[None]:
        """Drop the message at once if this is awaited, and otherwise when the block is left."""
        if self.receipt is not None:
            raise TransactionConflict("the transaction cannot be rolled back: it was committed")
        self._rolled_back = True
        return _IfAwaited(self._end)

    async def _end(self) -> None:
        check_loop(self._loop)
        stored = self._stored
        if stored is None:
            raise InvalidArgument("the transaction has not begun: use it in `async with`")
        if self.receipt is not None:
            return
        commit = not self._rolled_back
        request = EndTransaction(
            transaction=self._transaction_id, topic_id=stored.topic_id, commit=commit
        )
        what = f"{'commit' if commit else 'roll back'} a transaction, which its check will decide,"
        reply = await self._cluster.call(
            stored.broker_group, request, what=what, writes=True, timeout_s=self._timeout_s
        )
        if commit:
            timer = reply.timer and TimerPlace(
                stored.broker_group, stored.topic_id, *reply.timer, 0
            )
            self.receipt = Receipt(stored.topic, stored.queue_id, reply.offset, self.id, 0, timer)


class _IfAwaited:
    """Does its work only if awaited. Unlike a coroutine, it may be dropped without a warning."""

    def __init__(self, work: Callable[[], Awaitable[None]]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, None]:
        return self._work().__await__()


class TransactionChecker:
    """Answers the brokers' checks of a producer group's open transactions.

    It owns one long poll to each broker group that the routes have named, on connections of its
    own. It takes the next check when the last has ended or had its head start, so one that hangs
    holds up no other.
    """

    def __init__(self, cluster: Cluster, group: str, check: CheckCallback) -> None:
        self._leaders = cluster.new_leader_pool(use_stand_ins=False)
        self._routes = cluster.routes
        self._group = group
        self._check = check
        self._broker_groups: set[str] = set()
        self._running: set[asyncio.Task[None]] = set()
        self._routes.subscribe(self._routes_changed)
        self._routes_changed()

    def close(self) -> None:
        self._routes.unsubscribe(self._routes_changed)
        self._leaders.close()

    async def wait_closed(self) -> None:
        await self._leaders.tasks.ended()

    def _routes_changed(self) -> None:
        for broker_group in self._routes.broker_groups() - self._broker_groups:
            self._broker_groups.add(broker_group)
            self._leaders.tasks.spawn(self._serve(self._leaders.get(broker_group)))

    async def _serve(self, leader: LeaderConnection) -> None:
        retrier = Retrier(log, f"cannot check transactions at broker {leader.broker_group!r}")
        while True:
            try:
                await self._answer_next_checks(leader)
                retrier.ok()
            except KeelError as error:
                await retrier.failed(None if error.retriable else error)

    async def _answer_next_checks(self, leader: LeaderConnection) -> None:
        await self._wait_for_room()
        connection = await leader.connect()
        request = AwaitChecks(group=self._group, wait_ms=_LONG_POLL_MS, limit=1, will_report=True)
        reply, payload = await leader.call_with_payload(
            request, timeout_s=None, connection=connection
        )
        started = []
        for check in reply.checks:
            batch = payload[: check.size]
            payload = payload[check.size :]
            message = single_message(
                batch, check.topic, check.queue, -1, check.time_ms, check.number
            )
            await self._wait_for_room()
            task = self._leaders.tasks.spawn(self._answer(leader, connection, check, message))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
            started.append(task)
            await asyncio.wait([task], timeout=_HEAD_START_S)
        if started and RUN_CHECK not in connection.peer_features:
            # Such a broker would hand over the running ones again, and count that.
            await asyncio.wait(started)

    async def _wait_for_room(self) -> None:
        while len(self._running) >= MAX_RUNNING_CHECKS:
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        if isinstance(self._check, LimitedCheck):
            await self._check.wait_for_room()

    async def _answer(
        self, leader: LeaderConnection, connection: Connection, check: Check, message: Message
    ) -> None:
        request = RunCheck(
            group=self._group,
            transaction=check.transaction,
            topic_id=check.topic_id,
            number=check.number,
        )
        # If this fails, the check goes uncounted, or an earlier release has counted it already.
        running = connection.request(request)
        try:
            if (verdict := await self._verdict(message)) is not None:
                await self._send_verdict(leader, check, message, verdict)
        finally:
            if not running.cancel():
                running.exception()  # This keeps asyncio from logging an error as unseen.

    async def _verdict(self, message: Message) -> bool | None:
        try:
            verdict = self._check(message)
            if inspect.isawaitable(verdict):
                async with asyncio.timeout(_CHECK_TIMEOUT_S):
                    verdict = await verdict
        except (Exception, asyncio.CancelledError):
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            log.exception(
                "check failed for message %s, and will be asked again", safe_repr(message.id)
            )
            return None
        if verdict is None or isinstance(verdict, bool):
            return verdict
        log.error("check gave %s: it must give True, False or None", safe_repr(verdict))
        return None

    async def _send_verdict(
        self, leader: LeaderConnection, check: Check, message: Message, commit: bool
    ) -> None:
        request = EndTransaction(
            transaction=check.transaction, topic_id=check.topic_id, commit=commit
        )
        try:
            await leader.call(request)
        except KeelError as error:
            report = log.info if error.retriable else log.error
            report("check said %s of message %s, but %s", commit, safe_repr(message.id), error)
