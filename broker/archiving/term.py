"""What the parts of archiving share during one leadership."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from random import Random
from typing import TypeVar

from keelmq.broker.archiving.policy import Policy
from keelmq.broker.core.reads import Reads
from keelmq.broker.core.scheduler import BrokerScheduler, move_on_after, run_off_loop, sleep
from keelmq.broker.core.writes import Writes
from keelmq.broker.replication.leader import Leader
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.changes import ArchiveChanged
from keelmq.broker.store.archive.names import new_id
from keelmq.broker.store.store import Store
from keelmq.protocol.errors import Busy, KeelError, Unavailable
from keelmq.protocol.rpc.connection import as_keel_error
from keelmq.protocol.rpc.retry import Retrier

log = logging.getLogger("keelmq.archive")

_FLUSH_POLL_MS = 10
_FOLLOWERS_MS = 5000
_RETRY_MS = 1000
_WARN_EVERY_S = 60

T = TypeVar("T")


async def call_archive(store: Store, operation: str, work: Callable[[], T]) -> T:
    """Run on a thread, and count a failure. Once begun, the work goes on even if cancelled."""
    outcome = await run_off_loop(store.scheduler, "archive_write", work)
    if isinstance(outcome, Exception):
        store.archive.errors[operation] += 1
        raise as_keel_error(outcome)
    return outcome


class Term:
    """One leadership. Nothing that it decided is written under another."""

    def __init__(
        self,
        replica: Replica,
        scheduler: BrokerScheduler,
        reads: Reads,
        writes: Writes,
        policy: Policy,
        random: Random,
        leader: Leader,
    ) -> None:
        self.leader = leader
        self.store = replica.store
        self.scheduler = scheduler
        self.reads = reads
        self.policy = policy
        self._replica = replica
        self._writes = writes
        self._random = random

    def steady_ms(self) -> int:
        return self.leader.writer.clock.steady_ms()

    def new_id(self) -> int:
        return new_id(self.store.scheduler.now_ms(), self._random)

    def append(self, change: ArchiveChanged) -> None:
        """It may use the disk's reserve, since retention waits for it."""
        if self._replica.writer() is not self.leader.writer:
            raise Busy("the broker group's leadership has changed hands")
        self.leader.writer.append(change, vital=True)

    async def commit(self, change: ArchiveChanged) -> None:
        """Return once this change and all before it are committed, and flushed here."""
        self.append(change)
        end = self.store.log.end
        self.store.flusher.flush()
        await self._writes.committed()
        while self.store.stable_position < end:
            await sleep(self.scheduler, _FLUSH_POLL_MS)

    async def outlast_failover(self) -> None:
        """Return once no replica that may lead next can lack what has been committed so far.

        Without Raft any replica may be promoted. If its log listed an object that had been deleted,
        it would lose old messages, and not only its master's latest.
        """
        if not self.leader.progress:
            return
        if not self._replica.config.is_raft:
            await self._reach_followers(self.store.watermark.position)
        if not self.store.options.sync_flush:
            await sleep(self.scheduler, 2 * self.store.options.flush_interval_ms)

    async def _reach_followers(self, position: int) -> None:
        def behind() -> list[int]:
            return [peer for peer, it in self.leader.progress.items() if it.durable < position]

        async with move_on_after(self.scheduler, _FOLLOWERS_MS):
            while behind():
                await sleep(self.scheduler, _FLUSH_POLL_MS)
        if ids := behind():
            raise Unavailable(f"the brokers with the ids {ids} are behind, and may be promoted")


class Chore:
    """Owns the task of one kind of background work, and spaces out its attempts after a failure."""

    def __init__(
        self, scheduler: BrokerScheduler, work: Callable[[], Awaitable[None]], warning: str
    ) -> None:
        self.error: KeelError | None = None  # The latest attempt ended with this.
        self._scheduler = scheduler
        self._work = work
        self._retrier = Retrier(log, warning, warn_every_s=_WARN_EVERY_S)
        self._task: asyncio.Task[None] | None = None
        self._start_from_ms = 0

    def start(self) -> None:
        """Do nothing if it runs, or has just failed."""
        if self._task is None and self._scheduler.monotonic_ms() >= self._start_from_ms:
            self._task = asyncio.get_running_loop().create_task(self._run())

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _run(self) -> None:
        try:
            await self._work()
        except Exception as error:
            self._start_from_ms = self._scheduler.monotonic_ms() + _RETRY_MS
            if not isinstance(error, Busy):  # That is a moment's wait for the broker itself.
                self.error = as_keel_error(error)
                self._retrier.report(self.error)
        else:
            self.error = None
            self._retrier.ok()
        finally:
            self._task = None
