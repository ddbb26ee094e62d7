"""Follows each batch from its opening to its outcome."""

import asyncio
import math
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from time import monotonic

from keelmq.client._aio import Notifier, copy_of
from keelmq.client._handles import TimerPlace
from keelmq.client._net.leader import LeaderPool
from keelmq.client._producer.batch import OutgoingBatch, QueueBatches
from keelmq.client._producer.callers import Callers
from keelmq.client._producer.failures import Failures
from keelmq.client._producer.options import ProducerOptions
from keelmq.client._producer.progress import Progress
from keelmq.client._producer.results import Receipt
from keelmq.protocol.batch import ID_PREFIX_BYTES
from keelmq.protocol.commands.pending import TimerName
from keelmq.protocol.errors import DeadlineExceeded, KeelError

# Each search for expired batches looks at them all, so deadlines that are close share one.
_EXPIRY_SPACING_S = 0.02
# The spare room opens once a batch has been in the buffer for this long.
STUCK_S = 1.0
# These are the spare room and one topic's share of it, as parts of the buffer's size.
_SPARE_ROOM = 1 / 2
_SPARE_SHARE = 1 / 32
# A topic has its share for this long after an acknowledgement.
_FLOWING_S = 1.0


def _new_producer_id() -> int:
    return secrets.randbits(64) or 1


class DeliveryTracker:
    """Owns a producer's unresolved batches: their room in the buffer, deadlines and outcomes.

    `used_bytes` is the sum of what those batches are charged. Each batch is resolved exactly once.
    A failed message is reported to the caller that awaits it, or else to `failures`.
    """

    def __init__(
        self,
        leaders: LeaderPool,
        progress: Progress,
        options: ProducerOptions,
        callers: Callers,
        on_resolved: Callable[[QueueBatches], None],
    ) -> None:
        self.producer_id = _new_producer_id()
        self.serial = 0  # This is the newest batch's.
        self.used_bytes = 0
        self.unresolved: dict[OutgoingBatch, None] = {}  # The oldest comes first.
        # This has room for a full buffer, and for as much again that fails while it drains.
        self.failures = Failures(options.on_error, 2 * options.buffer_bytes, callers)
        self.progress = progress
        self._leaders = leaders
        self._buffer_bytes = options.buffer_bytes
        self._on_resolved = on_resolved
        self._loop = asyncio.get_running_loop()
        self._bytes_by_topic: Counter[str] = Counter()
        self._acknowledged_at: dict[str, float] = {}  # The keys are topics.
        self._batch_resolved = Notifier()
        self._expire_at = math.inf
        self._expiry_timer: asyncio.TimerHandle | None = None

    def fits(self, topic: str, size_bytes: int, may_reserve: bool) -> bool:
        """Tell whether there is room in the buffer, or else in the spare room beyond it.

        An empty buffer takes anything, or a message larger than it could never be sent. The spare
        room keeps topics that clog the buffer from holding up the others. A topic gets one batch
        there, and a small share while its batches are being acknowledged.
        """
        wanted_bytes = self.used_bytes + size_bytes
        if may_reserve and (not self.used_bytes or wanted_bytes <= self._buffer_bytes):
            return True
        topic_bytes = self._bytes_by_topic[topic]
        limit_bytes = self._buffer_bytes * (1 + _SPARE_ROOM)
        if topic_bytes == self.used_bytes or self.used_bytes >= limit_bytes:
            return False
        if monotonic() < next(iter(self.unresolved)).opened_at + STUCK_S:
            return False
        return not topic_bytes or (
            topic_bytes + size_bytes <= self._buffer_bytes * _SPARE_SHARE
            and monotonic() < self._acknowledged_at.get(topic, -math.inf) + _FLOWING_S
        )

    def change_producer_id(self) -> None:
        self.producer_id = _new_producer_id()

    def new_id_prefix(self) -> bytes:
        self.serial += 1
        return self.producer_id.to_bytes(8) + self.serial.to_bytes(ID_PREFIX_BYTES - 8)

    def open(
        self,
        queue: QueueBatches,
        size_bytes: int,
        timeout_s: float,
        deadline: float,
        id_prefix: bytes = b"",
    ) -> OutgoingBatch:
        """Make a batch with this much room. Give `id_prefix` if it is encoded already."""
        new_prefix = self.new_id_prefix()  # This also advances the serial.
        batch = OutgoingBatch(queue, self.serial, id_prefix or new_prefix, size_bytes)
        batch.opened_at = monotonic()
        batch.timeout_s = timeout_s
        self._charge(batch, size_bytes)
        self.unresolved[batch] = None
        self.set_deadline(batch, deadline)
        return batch

    def enlarge(self, batch: OutgoingBatch, size_bytes: int) -> None:
        batch.charged_bytes += size_bytes
        batch.room_bytes += size_bytes
        self._charge(batch, size_bytes)

    def release_unused_room(self, batch: OutgoingBatch) -> None:
        self._charge(batch, -batch.room_bytes)
        batch.charged_bytes -= batch.room_bytes
        batch.room_bytes = 0

    def set_deadline(self, batch: OutgoingBatch, deadline: float) -> None:
        batch.deadline = deadline
        if deadline < self._expire_at:
            self._schedule_expiry(deadline)

    async def wait_resolved(self) -> None:
        """Wait until each batch that exists at the call is resolved."""
        newest = self.serial
        while self.unresolved and next(iter(self.unresolved)).serial <= newest:
            await self._batch_resolved.wait()

    def acknowledge(
        self, batch: OutgoingBatch, first_offset: int, timers: Sequence[TimerName]
    ) -> None:
        topic = batch.queue.topic
        queue_id = batch.queue.queue_id
        self.progress.acknowledged(batch.queue.broker_group)
        self._acknowledged_at[topic] = monotonic()
        for index, receipt in batch.receipts.items():
            if not receipt.done():
                message_id = batch.ids.get(index, batch.id_prefix)
                offset = None if batch.deferral else first_offset + index
                timer = None
                if timers:
                    queue = batch.queue
                    timer = TimerPlace.of(queue.broker_group, queue.topic_id, timers, index)
                receipt.set_result(Receipt(topic, queue_id, offset, message_id, index, timer))
        self._resolve(batch)

    def fail(self, batch: OutgoingBatch, cause: KeelError) -> None:
        if batch.resolved:
            return
        error = copy_of(cause)
        error.outcome_unknown = batch.outcome_unknown or batch.in_flight
        unawaited = batch.unawaited_messages(error)
        for receipt in batch.receipts.values():
            if not receipt.done():
                receipt.set_exception(copy_of(error))
        if unawaited:
            self.failures.report(unawaited, batch.charged_bytes)
        self._resolve(batch)

    def close(self, error: KeelError) -> None:
        for batch in list(self.unresolved):
            self.fail(batch, error)
        self.stop_timer()

    def stop_timer(self) -> None:
        """Call this only while no batch is unresolved."""
        self._expire_at = math.inf
        if self._expiry_timer is not None:
            self._expiry_timer.cancel()

    def _charge(self, batch: OutgoingBatch, size_bytes: int) -> None:
        self.used_bytes += size_bytes
        self._bytes_by_topic[batch.queue.topic] += size_bytes

    def _resolve(self, batch: OutgoingBatch) -> None:
        batch.mark_resolved()
        del self.unresolved[batch]
        self._charge(batch, -batch.charged_bytes)
        self._batch_resolved.notify()
        self._on_resolved(batch.queue)

    def _schedule_expiry(self, at: float) -> None:
        if self._expiry_timer is not None:
            self._expiry_timer.cancel()
        self._expire_at = at
        self._expiry_timer = self._loop.call_later(at - monotonic(), self._expire)

    def _expire(self) -> None:
        now = monotonic()
        # A batch is still open at its deadline only after a blocked loop, and will soon be sealed.
        expired = [
            batch for batch in self.unresolved if batch.deadline <= now and not batch.is_open
        ]
        for batch in expired:
            batch.deadline = self.progress.deadline_of(batch)
            if batch.deadline <= now:
                self.fail(batch, self._timeout_error(batch))
        self._expire_at = math.inf
        if self.unresolved:
            soonest = min(batch.deadline for batch in self.unresolved)
            self._schedule_expiry(max(soonest, now + _EXPIRY_SPACING_S))

    def _timeout_error(self, batch: OutgoingBatch) -> DeadlineExceeded:
        queue = batch.queue
        cause = self._leaders.get(queue.broker_group).connect_error or batch.error
        outcome = "may or may not be" if batch.outcome_unknown or batch.in_flight else "was not"
        return DeadlineExceeded(
            f"a send to topic {queue.topic!r} timed out after {batch.timeout_s:g} s and {outcome} "
            f"stored: {cause or f'broker {queue.broker_group!r} did not answer'}"
        )
