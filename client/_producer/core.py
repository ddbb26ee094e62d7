"""The working part of a producer, under both the async and the blocking `Producer`."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from keelmq.client._aio import check_loop
from keelmq.client._net.cluster import Cluster
from keelmq.client._net.leader import LeaderPool
from keelmq.client._producer.accumulator import Accumulator
from keelmq.client._producer.admission import Admission, Append
from keelmq.client._producer.batch import OutgoingBatch, QueueBatches
from keelmq.client._producer.callers import Callers
from keelmq.client._producer.delivery import DeliveryTracker
from keelmq.client._producer.message import AtomicBatch, MessageValidator, OutgoingMessage
from keelmq.client._producer.options import ProducerOptions
from keelmq.client._producer.progress import Progress
from keelmq.client._producer.results import FailedMessage, FlushError, Receipt
from keelmq.client._producer.sender import SenderPool
from keelmq.client._producer.transactions import TransactionChecker
from keelmq.client._time import as_nearest_time
from keelmq.client._validate import seconds
from keelmq.protocol.batch import default_id
from keelmq.protocol.errors import Closed, KeelError
from keelmq.protocol.names import check_name


class Connections(NamedTuple):
    """One connection to each leader. The producers that share them share their progress too."""

    leaders: LeaderPool
    progress: Progress


class ProducerCore:
    """Owns a producer's parts, and passes valid messages to them.

    Messages enter the buffer in the order in which their calls begin. Each part uses only those
    that are made before it, and its events for later ones go through this class. After `abort`
    every send raises `Closed`.
    """

    def __init__(
        self,
        cluster: Cluster,
        connections: Connections,
        options: ProducerOptions,
        callers: Callers,
        loop: asyncio.AbstractEventLoop,
        on_active: Callable[["ProducerCore"], None],
    ) -> None:
        self.callers = callers
        self.cluster = cluster
        self.options = options
        self.validator = MessageValidator(options.timeout_s, options.codec)
        self._loop = loop
        self._on_active = on_active
        self._aborted = False
        self._wrappers: list[object] = []
        self._checker = None
        if options.group is not None and options.check is not None:
            self._checker = TransactionChecker(cluster, options.group, options.check)
        leaders, progress = connections
        self.delivery = DeliveryTracker(
            leaders, progress, options, callers, on_resolved=self._queue_advanced
        )
        self.senders = SenderPool(
            leaders,
            self.delivery,
            options.buffer_bytes,
            faster_queue=self._faster_queue,
            on_moved=self._queue_advanced,
            on_unknown_topic=self._refresh_topic,
            on_backlog_cleared=self._backlog_cleared,
        )
        self.accumulator = Accumulator(self.delivery, self.senders, options)
        self.admission = Admission(
            cluster,
            leaders.tasks,
            self.accumulator,
            self.senders,
            self.delivery,
            options,
        )

    def keep_alive(self, wrapper: object) -> None:
        """Have an object that stands before this producer live as long as it does."""
        self._wrappers.append(wrapper)

    async def send(self, message: OutgoingMessage) -> Receipt:
        check_loop(self._loop)
        receipt: asyncio.Future[Receipt] = self._loop.create_future()
        topic = self.admission.ready_topic(message.topic, message.queue_id)
        may_reserve = not self.admission.waiting_for_buffer
        if topic is None or not self.accumulator.append(
            message, receipt, None, None, topic, may_reserve
        ):
            deadline = monotonic() + message.timeout_s
            append = partial(self.accumulator.append, message, receipt, None, deadline)
            await self._submit(message, append, receipt)
        return await receipt

    async def enqueue(self, message: OutgoingMessage) -> None:
        owner = self.callers.enqueuing()
        if owner is None:  # No task of this loop is running.
            check_loop(self._loop)
        topic = self.admission.ready_topic(message.topic, message.queue_id)
        may_reserve = not self.admission.waiting_for_buffer
        if topic is None or not self.accumulator.append(
            message, None, owner, None, topic, may_reserve
        ):
            append = partial(self.accumulator.append, message, None, owner, None)
            with self.accumulator.waiting_for_room():
                await self._submit(message, append, None)
        elif self.accumulator.should_yield:
            await self.accumulator.yield_to_loop()

    def try_enqueue_many(self, topic: str, bodies: Sequence[bytes]) -> int:
        """Enqueue a run of messages that have only a body, with no Python statement for each.

        It never waits. It returns how many of the first ones an open batch had room for.
        """
        return self.accumulator.append_bodies(topic, bodies, self.callers.enqueuing())

    def try_enlarge(self, batch: OutgoingBatch, size_bytes: int) -> bool:
        """A fast path calls this for a message that its batch has no room for."""
        may_reserve = not self.admission.waiting_for_buffer
        return self.accumulator.try_enlarge(batch, size_bytes, may_reserve)

    def change_owner(self, batch: OutgoingBatch) -> None:
        """A fast path calls this before it adds to a batch behind another caller's message."""
        owner = self.callers.enqueuing()
        if owner is None:
            check_loop(self._loop)
        batch.change_owner(owner, self.callers.token())

    async def send_atomic(self, batch: AtomicBatch) -> Receipt:
        """Return the first message's receipt."""
        check_loop(self._loop)
        receipt: asyncio.Future[Receipt] = self._loop.create_future()
        deadline = monotonic() + batch.timeout_s
        append = partial(self.accumulator.append_atomic, batch, receipt, deadline)
        topic = self.admission.ready_topic(batch.topic, batch.queue_id)
        may_reserve = not self.admission.waiting_for_buffer
        if topic is None or not append(topic, may_reserve):
            await self._submit(batch, append, receipt)
        return await receipt

    async def _submit(
        self,
        outgoing: OutgoingMessage | AtomicBatch,
        append: Append,
        receipt: asyncio.Future[Receipt] | None,
    ) -> None:
        """Wait in line, for a call that could not go straight into the buffer."""
        if not self._aborted:
            self._on_active(self)  # A new or retired producer knows no topic, so it comes this way.
        try:
            topic = check_name(outgoing.topic, "topic name")
            await self.admission.wait_in_line(topic, outgoing.queue_id, append, outgoing.timeout_s)
        except BaseException:
            # The message may be buffered all the same, and then goes on as if it was enqueued.
            if receipt is not None and not receipt.cancel():
                receipt.exception()  # This keeps asyncio from logging an error as unseen.
            raise

    async def flush(self) -> None:
        check_loop(self._loop)
        with self.delivery.failures.flushing():
            await self.wait_resolved()

    async def wait_resolved(self) -> None:
        """Send what is buffered, and wait for its outcome."""
        self.accumulator.seal_all()
        await self.delivery.wait_resolved()

    def as_failed(self, message: OutgoingMessage, error: KeelError) -> FailedMessage:
        """Describe a message that never entered a batch."""
        return FailedMessage(
            topic=message.topic,
            body=message.body,
            key=message.key,
            tag=message.tag,
            headers=message.headers or {},
            id=message.id or default_id(self.delivery.new_id_prefix(), 0),
            error=error,
            delay=seconds(message.delay, "delay") if message.delay else None,
            deliver_at=message.deliver_at,
            created_at=None if message.created_ms is None else as_nearest_time(message.created_ms),
        )

    def take_unreported_failures(self) -> FlushError | None:
        """Return the failures that only the log has seen."""
        return None if self.options.on_error else self.delivery.failures.take_untold()

    @property
    def idle(self) -> bool:
        return not self.admission.has_waiters and not self.delivery.unresolved

    @property
    def may_retire(self) -> bool:
        has_duties = self._checker is not None or self.delivery.failures.has_any
        return self.idle and not self.admission.is_looking_up and not has_duties

    def retire(self) -> None:
        """Let go of all that refers to this producer, here and at the brokers."""
        self.say_goodbye()
        self.admission.forget_topics()
        self.delivery.stop_timer()

    def say_goodbye(self) -> list[asyncio.Future[Any]]:
        """Have the brokers forget this producer's id, if that is safe. Return their answers."""
        if not self.idle or not self.senders.all_answered:
            return []
        answers = self.senders.say_goodbye()
        self.delivery.change_producer_id()
        return answers

    async def finish_begun_calls(self) -> None:
        """Wait for the messages so far. Enclosing timeouts stand still while those make progress.

        Later calls are left out, or a caller that keeps sending would make the wait endless.
        """
        self.accumulator.seal_all()
        with self.delivery.progress.clock.awaited():
            await self.admission.wait_for_current_waiters()
            await self.wait_resolved()

    async def drain(self) -> None:
        """Wait until the producer is idle. Unlike `flush`, this includes the calls in line."""
        while not self.idle:
            await self.wait_resolved()
            await self.admission.wait_for_a_line_to_empty()

    def abort(self) -> None:
        """Fail what is left, and refuse what comes later."""
        self._aborted = True
        error = Closed("the client was closed before the send was acknowledged")
        self.admission.close(error)
        self.accumulator.close()
        self.delivery.close(error)
        self.senders.close()
        if self._checker is not None:
            self._checker.close()

    async def wait_closed(self) -> None:
        if self._checker is not None:
            await self._checker.wait_closed()

    def _queue_advanced(self, queue: QueueBatches) -> None:
        """A batch has left this queue, which makes way for others."""
        self.senders.queue_advanced(queue)
        self.accumulator.queue_advanced(queue)
        self.admission.admit_soon()

    def _backlog_cleared(self, broker_group: str) -> None:
        self.accumulator.backlog_cleared(broker_group)

    def _faster_queue(self, queue: QueueBatches) -> QueueBatches | None:
        return self.admission.faster_queue(queue)

    def _refresh_topic(self, name: str) -> None:
        self.admission.refresh_topic(name)
