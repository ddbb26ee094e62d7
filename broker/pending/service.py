"""Wiring timers, transactions, retries and dead letters together."""

from collections.abc import Callable

from keelmq.broker.core.reads import Reads
from keelmq.broker.core.scheduler import BrokerScheduler, sleep
from keelmq.broker.core.stats import Stats
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.core.writes import Writes
from keelmq.broker.pending.cancelling import CancelHandler
from keelmq.broker.pending.dead_letters import DeadLetterQueues
from keelmq.broker.pending.dismissal import DismissHandler
from keelmq.broker.pending.listings import ListingHandlers
from keelmq.broker.pending.parking import ParkingHandlers
from keelmq.broker.pending.resend import ResendHandlers
from keelmq.broker.pending.retry_now import RetryNowHandler
from keelmq.broker.pending.room import RoomWatch
from keelmq.broker.pending.timers import TimerService
from keelmq.broker.pending.transactions import TransactionHandlers
from keelmq.broker.replication.replica import Replica
from keelmq.protocol.commands.pending import AdvanceClock, CancelDelayed
from keelmq.protocol.commands.waiting import Dismiss, RetryNow
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.rpc.connection import Call, Handlers

_TIMERS_POLL_MS = 2


class PendingService:
    def __init__(
        self,
        replica: Replica,
        scheduler: BrokerScheduler,
        topics: TopicLookup,
        reads: Reads,
        writes: Writes,
        stats: Stats,
        dead_letters: DeadLetterQueues,
        on_parking_changed: Callable[[str | None], None],
        *,
        test_clock: bool,
    ) -> None:
        """`on_parking_changed` is given the group whose retries may be due, or None for all."""
        self._replica = replica
        self._scheduler = scheduler
        self._writes = writes
        self._on_parking_changed = on_parking_changed
        self._test_clock = test_clock
        self.transactions = TransactionHandlers(
            replica, scheduler, topics, reads, writes, stats, dead_letters
        )
        self._room_watch = RoomWatch(replica.store)
        self._timers = TimerService(replica, scheduler)
        self._parking = ParkingHandlers(replica, reads, writes, stats, dead_letters)
        self._resend = ResendHandlers(replica, topics, reads, writes, on_parking_changed)
        self._cancelling = CancelHandler(replica, reads, writes)
        self._listings = ListingHandlers(replica, topics, reads, writes)
        self._retry_now = RetryNowHandler(replica, topics, writes, on_parking_changed)
        self._dismissal = DismissHandler(replica, topics, writes)

    def handlers(self) -> Handlers:
        return {
            AdvanceClock: self._advance_clock,
            CancelDelayed: self._cancelling.cancel,
            RetryNow: self._retry_now.retry_now,
            Dismiss: self._dismissal.dismiss,
            **self._listings.handlers(),
            **self.transactions.handlers(),
            **self._parking.handlers(),
            **self._resend.handlers(),
        }

    def tick(self) -> None:
        self._timers.tick()
        self.transactions.tick()
        if self._replica.leading:
            self._room_watch.tick()

    async def _advance_clock(self, call: Call, request: AdvanceClock) -> AdvanceClock.Reply:
        if not self._test_clock:
            raise InvalidArgument("only a broker that runs with --test-clock can be advanced")
        self._replica.writer().append_steps([("advance", request.by_ms)])
        self._on_parking_changed(None)
        self._scheduler.guarded(self.tick)
        await self._writes.committed()
        while self._timers.has_due:  # A caller that gives up closes its connection, to end this.
            await sleep(self._scheduler, _TIMERS_POLL_MS)
            await self._writes.committed()
        await self._writes.committed()
        return AdvanceClock.Reply()
