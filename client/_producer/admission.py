"""Admits calls to a producer's buffer in order, once their topic is known and there is room."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from keelmq.client._aio import Notifier, Tasks, copy_of
from keelmq.client._net.cluster import Cluster
from keelmq.client._producer.accumulator import Accumulator
from keelmq.client._producer.batch import OutgoingBatch, QueueBatches
from keelmq.client._producer.delivery import STUCK_S, DeliveryTracker
from keelmq.client._producer.options import ProducerOptions
from keelmq.client._producer.partitioner import TopicPartitioner
from keelmq.client._producer.sender import SenderPool
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import Closed, DeadlineExceeded, KeelError, UnknownTopic
from keelmq.protocol.rpc.retry import Retrier

# This puts a call's messages in a batch, and returns False if there is no room. It is given the
# topic, and whether it may reserve more of the buffer.
Append = Callable[[TopicPartitioner, bool], bool]

_IN_FLIGHT_POLL_S = 0.01


@dataclass(slots=True)
class _Waiter:
    append: Append
    admitted: asyncio.Future[None]
    timer: asyncio.TimerHandle = field(init=False)


class Admission:
    """Owns the producer's topics, and for each the line of calls that wait to enter the buffer.

    A topic that is in use is in one of three states:

    - It is being looked up: its calls wait, and its batches are not transmitted.
    - It is in `waiting_for_buffer`: its calls are admitted in order as room is freed.
    - It is in `ready_topics`: no call waits, so a new one goes straight to the accumulator.

    While any topic waits for the buffer, calls that are not in line must reserve no more of it.
    Small messages would otherwise starve a large one. They may still use the spare room.
    """

    def __init__(
        self,
        cluster: Cluster,
        tasks: Tasks,
        accumulator: Accumulator,
        senders: SenderPool,
        delivery: DeliveryTracker,
        options: ProducerOptions,
    ) -> None:
        self.ready_topics: dict[str, TopicPartitioner] = {}
        self.waiting_for_buffer: dict[str, None] = {}  # The first topic is served first.
        self._cluster = cluster
        self._tasks = tasks
        self._accumulator = accumulator
        self._senders = senders
        self._delivery = delivery
        self._options = options
        self._loop = asyncio.get_running_loop()
        self._topics: dict[str, TopicPartitioner] = {}
        self._waiters: dict[str, deque[_Waiter]] = {}
        self._looking_up: dict[str, KeelError | None] = {}  # The value is the latest error.
        self._line_emptied = Notifier()
        self._admission_scheduled = False
        self._spare_room_timer: asyncio.TimerHandle | None = None
        self._routes_revision = cluster.routes.changes.revision
        self._closed = False

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiters)

    @property
    def is_looking_up(self) -> bool:
        return bool(self._looking_up)

    def ready_topic(self, name: str, queue_id: int | None) -> TopicPartitioner | None:
        """Return the topic, unless a call for this queue of it must wait in line."""
        topic = self.ready_topics.get(name) if isinstance(name, str) else None
        return None if topic is None or (queue_id or 0) >= len(topic.queues) else topic

    async def wait_in_line(
        self, name: str, queue_id: int | None, append: Append, timeout_s: float
    ) -> None:
        """Return once `append` has succeeded. An error, unlike cancellation, means it has not."""
        if self._closed:
            raise Closed("the client is closed: connect again")
        waiter = _Waiter(append, self._loop.create_future())
        self._mark_not_ready(name)
        self._waiters.setdefault(name, deque()).append(waiter)
        if name not in self._topics:
            self._cluster.routes.subscribe(self._routes_changed)
            self._start_lookup(name, ask_catalog=False)
        elif (queue_id or 0) >= len(self._topics[name].queues):
            self.refresh_topic(name)  # The topic may have grown a moment ago.
        elif name not in self._looking_up:
            self.waiting_for_buffer[name] = None
            self.admit_soon()
        waiter.timer = self._loop.call_later(timeout_s, self._time_out, name, waiter, timeout_s)
        try:
            await waiter.admitted
        except BaseException:
            self._drop_finished_waiters(name)
            raise
        finally:
            waiter.timer.cancel()

    async def wait_for_current_waiters(self) -> None:
        if admitted := [waiter.admitted for line in self._waiters.values() for waiter in line]:
            await asyncio.wait(admitted)

    async def wait_for_a_line_to_empty(self) -> None:
        if self._waiters:
            await self._line_emptied.wait()

    def admit_soon(self) -> None:
        """Try the waiting calls again, since room may have been freed."""
        if self.waiting_for_buffer and not self._admission_scheduled:
            self._admission_scheduled = True
            self._loop.call_soon(self._admit_waiters)

    def refresh_topic(self, name: str) -> None:
        """Pause a topic's traffic until the catalog has confirmed or replaced its layout."""
        self._start_lookup(name, ask_catalog=not self._cluster.routes.catalog_is_down())

    def faster_queue(self, queue: QueueBatches) -> QueueBatches | None:
        topic = self._topics.get(queue.topic)
        return topic.faster_queue(queue.broker_group) if topic else None

    def forget_topics(self) -> None:
        """Call this only while no call waits, no batch is unresolved and no topic is looked up."""
        self._cluster.routes.unsubscribe(self._routes_changed)
        for name in self._topics:
            self._mark_not_ready(name)
        self.waiting_for_buffer.clear()
        self._topics.clear()

    def close(self, error: KeelError) -> None:
        self._closed = True
        self._cluster.routes.unsubscribe(self._routes_changed)
        for name in [*self._waiters, *self._topics]:
            self._mark_not_ready(name)
            self._fail_waiters(name, error)

    # The lines of waiting calls.

    def _mark_not_ready(self, name: str) -> None:
        self.ready_topics.pop(name, None)
        self._accumulator.withdraw_shortcuts(name)

    def _time_out(self, name: str, waiter: _Waiter, timeout_s: float) -> None:
        cause = "the producer's buffer stayed full: the brokers are slow or away"
        if name in self._looking_up:
            cause = str(self._looking_up[name] or "the cluster did not say where the topic is")
        elif topic := self._topics.get(name):
            left_s = self._delivery.progress.last_at(topic.broker_groups) + timeout_s - monotonic()
            if left_s > 0:
                waiter.timer = self._loop.call_later(
                    left_s, self._time_out, name, waiter, timeout_s
                )
                return
        if not waiter.admitted.done():
            waiter.admitted.set_exception(
                DeadlineExceeded(
                    f"a send to topic {name!r} timed out after {timeout_s:g} s and was not "
                    f"stored: {cause}"
                )
            )

    def _drop_finished_waiters(self, name: str) -> None:
        waiters = self._waiters.get(name)
        while waiters and waiters[0].admitted.done():
            waiters.popleft()
        if not waiters:
            self._waiters.pop(name, None)
            self._line_emptied.notify()
        self.admit_soon()

    def _fail_waiters(self, name: str, error: KeelError) -> None:
        for waiter in self._waiters.pop(name, ()):
            if not waiter.admitted.done():
                waiter.admitted.set_exception(copy_of(error))
        self.waiting_for_buffer.pop(name, None)
        self._line_emptied.notify()

    def _admit_waiters(self) -> None:
        self._admission_scheduled = False
        may_reserve = True
        for name in list(self.waiting_for_buffer):
            if not self._admit_line(name, may_reserve):
                if not may_reserve:
                    continue
                self._accumulator.free_room()
                if not self._admit_line(name, may_reserve):
                    # The topic goes last, so that the next room to be freed goes to another.
                    self.waiting_for_buffer[name] = self.waiting_for_buffer.pop(name)
                    may_reserve = False
                    continue
            del self.waiting_for_buffer[name]
            self._waiters.pop(name, None)
            self._line_emptied.notify()
            self.ready_topics[name] = self._topics[name]
        if self.waiting_for_buffer and self._spare_room_timer is None:
            self._spare_room_timer = self._loop.call_later(STUCK_S / 4, self._look_for_spare_room)

    def _look_for_spare_room(self) -> None:
        """No event tells that the buffer is stuck."""
        self._spare_room_timer = None
        self.admit_soon()

    def _admit_line(self, name: str, may_reserve: bool) -> bool:
        """Return whether all of the topic's waiters got in."""
        waiters = self._waiters.get(name)
        try:
            while waiters:
                waiter = waiters[0]
                if not waiter.admitted.done():
                    try:
                        if not waiter.append(self._topics[name], may_reserve):
                            return False
                        waiter.admitted.set_result(None)
                    except Exception as error:  # A custom partitioner may raise anything.
                        waiter.admitted.set_exception(error)
                waiters.popleft()
            return True
        finally:
            self._accumulator.withdraw_shortcuts(name)
            self._accumulator.seal_short_of_time()

    # The topics' layouts.

    def _routes_changed(self) -> None:
        changes = self._cluster.routes.changes
        names = changes.since(self._routes_revision)
        self._routes_revision = changes.revision
        for name in list(self._topics if names is None else names):
            if name in self._topics:
                self._follow_routes(self._topics[name])

    def _follow_routes(self, topic: TopicPartitioner) -> None:
        layout = self._cluster.routes.layouts.get(topic.name)
        if layout is None or layout.topic_id != topic.topic_id:
            self._start_lookup(topic.name, ask_catalog=False)
        elif layout.queues > len(topic.queues) and topic.name not in self._looking_up:
            self._accumulator.withdraw_shortcuts(topic.name)
            topic.grow(layout)

    def _start_lookup(self, name: str, *, ask_catalog: bool) -> None:
        if name in self._looking_up or self._closed:
            return
        self._looking_up[name] = None
        self._mark_not_ready(name)
        self.waiting_for_buffer.pop(name, None)
        self.admit_soon()
        for queue in self._queues(name):
            queue.suspended = True
            self._accumulator.seal_queue(queue)
        self._tasks.spawn(self._look_up(name, ask_catalog))

    def _queues(self, name: str) -> list[QueueBatches]:
        return self._topics[name].queues if name in self._topics else []

    def _batches(self, name: str) -> list[OutgoingBatch]:
        return [batch for queue in self._queues(name) for batch in queue.unresolved()]

    async def _look_up(self, name: str, ask_catalog: bool) -> None:
        find = self._cluster.refresh_topic if ask_catalog else self._cluster.find_topic
        retrier = Retrier()
        # With nothing to send the lookup ends, or it could create a deleted topic again.
        while name in self._waiters or self._batches(name):
            try:
                layout = await find(name, auto_create=True)
            except KeelError as error:
                if error.retriable:
                    self._looking_up[name] = error
                    # The layout that is known must do, or every queue would wait for the catalog.
                    find = self._cluster.find_topic
                    await retrier.failed()
                    continue
                await self._wait_in_flight(name)
                self._fail_waiters(name, error)
                for batch in self._batches(name):
                    self._delivery.fail(batch, error)
            else:
                if name in self._topics and layout.topic_id != self._topics[name].topic_id:
                    await self._wait_in_flight(name)
                self._apply_layout(layout)
                return
        self._topics.pop(name, None)
        del self._looking_up[name]

    async def _wait_in_flight(self, name: str) -> None:
        """Wait for the answers that are due, which say whether those batches were written."""
        while any(batch.in_flight for batch in self._batches(name)):
            await asyncio.sleep(_IN_FLIGHT_POLL_S)

    def _apply_layout(self, layout: TopicLayout) -> None:
        name = layout.name
        topic = self._topics.get(name)
        if topic is not None and topic.topic_id == layout.topic_id:
            topic.grow(layout)
            for queue in topic.queues:
                queue.suspended = False
                if queue.sealed:
                    self._senders.get(queue.broker_group).wake(queue)
        else:
            self._replace_topic(layout)
        del self._looking_up[name]
        self.waiting_for_buffer[name] = None
        self.admit_soon()
        self._follow_routes(self._topics[name])  # They may have changed during the lookup.

    def _replace_topic(self, layout: TopicLayout) -> None:
        """Start on a new topic, and take over the batches for a deleted one of the same name."""
        name = layout.name
        old_batches = sorted(self._batches(name), key=lambda batch: batch.serial)
        topic = TopicPartitioner(layout, self._options, self._senders.expected_delay_s)
        self._topics[name] = topic
        for batch in old_batches:
            queue = None if batch.outcome_unknown else topic.queue_after_recreate(batch)
            if queue and self._senders.may_take(queue, batch):
                self._senders.move(batch, queue)
            else:
                cause = f"topic {name!r} was deleted and made anew during the send: send again"
                self._delivery.fail(batch, UnknownTopic(cause))
