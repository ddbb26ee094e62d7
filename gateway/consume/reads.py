"""The requests that one Kafka connection has under way at the brokers."""

import asyncio
from time import monotonic
from typing import Any, NamedTuple

from keelmq.client._aio import Notifier
from keelmq.gateway.tenants import Tenant
from keelmq.protocol.commands.messages import GetOffsets, Pull
from keelmq.protocol.errors import KeelError
from keelmq.protocol.rpc.retry import Retrier


class Read(NamedTuple):
    broker_group: str
    request: Pull | GetOffsets

    @property
    def identity(self) -> tuple[object, ...]:
        """Reads that have the same identity can stand for each other."""
        if isinstance(self.request, Pull):
            return self.broker_group, frozenset(self.request.cursors)
        return self.broker_group, self.request.topic_id, frozenset(self.request.queues)


class Answer(NamedTuple):
    request: Pull | GetOffsets
    outcome: tuple[Any, memoryview] | KeelError


class _Running(NamedTuple):
    is_lookup: bool
    began_at: float
    task: asyncio.Task[Answer]


class Reads:
    """Owns the reads that are wanted, and connections of its own for them.

    A read outlives the fetch that began it, and serves the next if that wants the same. So an idle
    client costs the brokers nothing, and no broker group is held up or starved by another.
    """

    def __init__(self, tenant: Tenant) -> None:
        self._leaders = tenant.cluster.new_leader_pool(use_stand_ins=False)
        self._running: dict[tuple[object, ...], _Running] = {}
        self._answered = Notifier()

    @property
    def latest_lookup_at(self) -> float:
        """When the latest of the running `GetOffsets` began, or 0."""
        return max((it.began_at for it in self._running.values() if it.is_lookup), default=0)

    def want(self, reads: list[Read]) -> None:
        """Have exactly these under way."""
        wanted = {read.identity: read for read in reads}
        for identity in self._running.keys() - wanted.keys():
            self._running.pop(identity).task.cancel()
        for identity, read in wanted.items():
            if identity not in self._running:
                task = self._leaders.tasks.spawn(self._read(read))
                task.add_done_callback(lambda _task: self._answered.notify())
                is_lookup = isinstance(read.request, GetOffsets)
                self._running[identity] = _Running(is_lookup, monotonic(), task)

    async def next_answer(self, timeout_s: float) -> Answer | None:
        """Take the answer that has been wanted longest, or wait a while for one."""
        if timeout_s > 0 and not any(it.task.done() for it in self._running.values()):
            await self._answered.wait(timeout_s)
        for identity, running in self._running.items():
            if running.task.done():
                del self._running[identity]
                return running.task.result()
        return None

    def close(self) -> None:
        self._leaders.close()

    async def _read(self, read: Read) -> Answer:
        """Ask until there is something to report. A failover is no more than a pause."""
        leader = self._leaders.get(read.broker_group)
        request: Any = read.request
        retrier = Retrier(longest_s=0.2)
        while True:
            try:
                reply, records = await leader.call_with_payload(request, timeout_s=None)
            except KeelError as error:
                if not error.retriable:
                    return Answer(request, error)
                await retrier.failed()
            else:
                if reply.queues or reply.failures:
                    return Answer(request, (reply, records))
