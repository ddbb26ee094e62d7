"""Moves each queue's start past the messages that are older than its topic's retention."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice

from keelmq.broker.archiving.collector import Collector
from keelmq.broker.archiving.term import Term
from keelmq.broker.core.scheduler import YIELD_EVERY_S
from keelmq.broker.state.changes import ArchiveChanged, QueueStart
from keelmq.broker.store.archive.names import object_name
from keelmq.broker.store.keeper import QueueEnds
from keelmq.broker.store.reader import QueueReader
from keelmq.protocol.errors import Busy, CorruptData, KeelError, UnknownTopic
from keelmq.protocol.rpc.pacing import Pacer

# A message thus outlasts its retention by a sixteenth at most.
_PASSES_PER_RETENTION = 16
_SHORTEST_GAP_MS = 500
_LONGEST_GAP_MS = 86_400_000
_STARTS_PER_RECORD = 20_000
_NAMES_PER_RECORD = 2000  # To name more would hold up the loop, so a sweep finds them.


def first_unexpired(retention_ms: float | None, steady_ms: int, reader: QueueReader) -> int:
    """Ages go by the log's steady time, so that no wall clock can make a message seem older."""
    if retention_ms is None:
        return reader.log_start
    if retention_ms == math.inf:
        return reader.start
    return reader.offset_at_steady_time(steady_ms - int(retention_ms))


class Expiry:
    """Owns the time at which each topic is next looked at. A change of retention makes it due."""

    def __init__(
        self, term: Term, collector: Collector, may_lose: Callable[[QueueEnds], bool]
    ) -> None:
        """`may_lose` is given new starts, and is asked again until it returns True."""
        self._term = term
        self._store = term.store
        self._collector = collector
        self._may_lose = may_lose
        self._passes: dict[int, tuple[float | None, int]] = {}  # a retention, and the next time
        self._retained: object = None  # The last run went by these retentions.
        self._next_ms = math.inf

    @property
    def is_due(self) -> bool:
        """It is asked twice a second, so it looks at no topic."""
        retained = self._term.policy.retained()
        if not retained and not self._store.state.archive.by_topic:
            return False
        is_time = self._store.scheduler.monotonic_ms() >= self._next_ms
        return is_time or retained is not self._retained

    async def run(self) -> None:
        """One topic's trouble must not keep the others' messages."""
        retained = self._retained = self._term.policy.retained()
        self._next_ms = 0
        known = retained.keys() | self._store.state.archive.by_topic.keys()
        for topic_id in self._passes.keys() - known:
            del self._passes[topic_id]
        failure = None
        next_ms = math.inf
        pacer = Pacer(YIELD_EVERY_S)
        for topic_id in known:
            await pacer.yield_if_due()
            retention_ms, due_ms = self._passes.get(topic_id, (None, 0))
            now_ms = self._store.scheduler.monotonic_ms()
            if retention_ms != retained.get(topic_id) or due_ms <= now_ms:
                try:
                    await self._expire(topic_id, pacer)
                except UnknownTopic:
                    pass
                except KeelError as error:
                    failure = error
                _retention_ms, due_ms = self._passes.get(topic_id, (None, 0))
            next_ms = min(next_ms, due_ms)
        if failure is not None:
            raise failure
        self._next_ms = next_ms

    def before_log_start(self, losses: QueueEnds) -> bool:
        """What is older in the archive must go too, or the queue would have a hole."""
        if not self._may_lose(losses):
            return False
        with_objects = {
            topic_id: ends
            for topic_id, queues in self._store.state.archive.by_topic.items()
            if any(map(len, queues.values())) and (ends := losses.get(topic_id))
        }
        # Retention runs in a tick, where `Term.append` would stop the broker by raising `Busy`.
        self._move_starts(with_objects, partial(self._term.leader.writer.append, vital=True))
        return True

    async def _expire(self, topic_id: int, pacer: Pacer) -> None:
        term = self._term
        retention_ms = term.policy.retained().get(topic_id)
        topic = self._store.state.topics.by_id.get(topic_id)
        if topic is None:
            return
        starts = list(topic.starts)
        for queue, start in enumerate(starts):
            await pacer.yield_if_due()
            if start < topic.ends[queue]:
                starts[queue] = await self._first_kept(topic_id, queue, retention_ms)
        if retention_ms != term.policy.retained().get(topic_id):
            return  # It has changed meanwhile, and may now be longer.
        if any(map(int.__gt__, starts, topic.starts)):
            if not self._may_lose({topic_id: starts}):
                raise Busy("running jobs must first be parked")
            self._move_starts({topic_id: starts}, term.append)
        gap_ms = min(
            max((retention_ms or math.inf) / _PASSES_PER_RETENTION, _SHORTEST_GAP_MS),
            _LONGEST_GAP_MS,
        )
        self._passes[topic_id] = retention_ms, self._store.scheduler.monotonic_ms() + int(gap_ms)

    async def _first_kept(self, topic_id: int, queue: int, retention_ms: float | None) -> int:
        steady_ms = self._term.steady_ms()
        find = partial(first_unexpired, retention_ms, steady_ms)
        with suppress(CorruptData):
            return await self._term.reads.search(topic_id, queue, find)
        # Damage hides the exact place, but the log knows which objects are wholly too old.
        objects = self._store.state.archive.get((topic_id, queue)) or ()
        too_old = (it.end for it in objects if it.steady_ms < steady_ms - (retention_ms or 0))
        return max(too_old, default=0)

    def _move_starts(self, starts: QueueEnds, append: Callable[[ArchiveChanged], None]) -> None:
        state = self._store.state
        moves = [
            QueueStart(topic_id, queue, start)
            for topic_id, each in starts.items()
            for queue, start in enumerate(each)
            if (old := state.topics.start_of((topic_id, queue))) is not None and old < start
        ]
        for first in range(0, len(moves), _STARTS_PER_RECORD):
            some = moves[first : first + _STARTS_PER_RECORD]
            names = (
                object_name(state, (topic_id, queue), objects[at])
                for topic_id, queue, start in some
                if (objects := state.archive.get((topic_id, queue)))
                for at in range(objects.index_at(start))
            )
            expired = list(islice(names, _NAMES_PER_RECORD))
            append(ArchiveChanged(starts=some))
            self._collector.discard(expired)
            if len(expired) == _NAMES_PER_RECORD:
                self._collector.sweep_soon()
