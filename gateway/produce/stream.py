"""Sends one producer's batches for one partition, in order and through failovers."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from itertools import chain, islice
from time import monotonic

from kafka.errors import KafkaStorageError

from keelmq.client._aio import Tasks
from keelmq.gateway.kafka.errors import REFUSALS
from keelmq.gateway.kafka.produced import ProducedBatch
from keelmq.gateway.produce.numbering import Numbering, Numbers
from keelmq.gateway.tenants import Tenant
from keelmq.protocol.commands.messages import BatchEntry, Send
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import DeadlineExceeded, DiskFull, KeelError, OutOfSequence
from keelmq.protocol.limits import DEDUPLICATION_WINDOW, MAX_SEND_BYTES, MAX_SEND_MESSAGES

_LEAST_TIMEOUT_S = 0.001

Outcome = int | Exception  # This is a batch's first offset, or why it was refused.


@dataclass(eq=False)
class _Waiting:
    batch: ProducedBatch
    deadline: float
    outcome: asyncio.Future[Outcome]
    numbers: Numbers = field(default_factory=Numbers)


class Stream:
    """Owns the batches that wait, and has one send under way while there are any.

    A send takes all that have come meanwhile, up to a broker's limits. The broker drops repeats, so
    a send is simply made again until the oldest batch has an outcome.
    """

    def __init__(
        self, tenant: Tenant, tasks: Tasks, layout: TopicLayout, queue: int, numbering: Numbering
    ) -> None:
        self._tenant = tenant
        self._tasks = tasks
        self._layout = layout
        self._queue = queue
        self._numbering = numbering
        self._leader = tenant.send_leaders.get(layout.broker_of(queue))
        self._waiting: deque[_Waiting] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def add(self, batch: ProducedBatch, deadline: float) -> asyncio.Future[Outcome]:
        waiting = _Waiting(batch, deadline, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        if len(self._waiting) == 1:
            self._tasks.spawn(self._send_all())
        return waiting.outcome

    async def _send_all(self) -> None:
        """It does not wait after the last batch's outcome, so `add` never starts a second."""
        try:
            while self._waiting:
                timeout_s = max(self._waiting[0].deadline - monotonic(), _LEAST_TIMEOUT_S)
                try:
                    await self._tenant.cluster.retry(
                        self._send, what="store a batch", layout=self._layout, timeout_s=timeout_s
                    )
                except (DeadlineExceeded, KafkaStorageError) as error:
                    # The client will send it again, and those behind must not get ahead of it.
                    while self._waiting:
                        self._resolve(error)
                except REFUSALS as error:
                    self._resolve(error)
        finally:
            while self._waiting:
                self._resolve(KeelError("the gateway gave the batch up", outcome_unknown=True))

    async def _send(self) -> None:
        """Resolve the oldest batches, or else raise why the first is not stored."""
        taken = self._take()
        entries = []
        for index, waiting in enumerate(taken):
            numbers = waiting.numbers
            self._numbering.number(
                waiting.batch, numbers, taken[index - 1].numbers if index else None
            )
            encoded = waiting.batch.encoded
            entries.append(
                BatchEntry(
                    self._layout.topic_id,
                    self._queue,
                    numbers.sequence,
                    numbers.previous,
                    encoded.size,
                    encoded.crc,
                )
            )
        request = Send.trusted(producer_id=self._numbering.producer_id, batches=entries)
        payload = list(chain.from_iterable(waiting.batch.encoded.parts for waiting in taken))
        reply = await self._leader.call(request, payload, timeout_s=None)
        if not isinstance(first := reply.results[0], int):
            error = first.to_error()
            if isinstance(error, DiskFull):  # Waiting would only hide the cause from the client.
                raise KafkaStorageError(str(error))
            if not isinstance(error, OutOfSequence):
                raise error
            self._numbering.recover(taken[0].batch, taken[0].numbers, error)
        for result in reply.results:
            if not isinstance(result, int):
                return
            self._resolve(result)

    def _take(self) -> list[_Waiting]:
        taken = []
        size_bytes = messages = 0
        # The broker must still know the offsets of those before, which a client may send again.
        for waiting in islice(self._waiting, DEDUPLICATION_WINDOW // 2):
            size_bytes += waiting.batch.encoded.expanded_bytes
            messages += waiting.batch.messages
            if size_bytes > MAX_SEND_BYTES or messages > MAX_SEND_MESSAGES:
                break
            taken.append(waiting)
        return taken

    def _resolve(self, outcome: Outcome) -> None:
        waiting = self._waiting.popleft()
        self._numbering.resolved(waiting.numbers, stored=isinstance(outcome, int))
        if not waiting.outcome.done():
            waiting.outcome.set_result(outcome)
