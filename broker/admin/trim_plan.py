"""Planning a trim: where an operator's conditions let the log start, and who would miss what.

A *cut* is a position at which the log could start, which is the start of a segment. The log's end
counts as one too, since a roll would begin a segment there.
"""

from keelmq.broker.core.scheduler import YIELD_EVERY_S
from keelmq.broker.replication.replica import Replica
from keelmq.broker.store.keeper import QueueEnds
from keelmq.protocol.commands.cluster import MAX_UNREAD_ROWS, PlanTrim, Unread
from keelmq.protocol.errors import Busy
from keelmq.protocol.rpc.pacing import Pacer


class TrimPlanner:
    """Serves one request, and owns a picture of the log's end as it was at the start.

    It yields to the loop as it goes, and raises if the broker can no longer write as the same
    leader.
    """

    def __init__(self, replica: Replica) -> None:
        store = self._store = replica.store
        self._replica = replica
        self._writer = replica.writer()
        self._retention = replica.check_leading().retention
        self._pacer = Pacer(YIELD_EVERY_S)
        self._log_end = store.log.end
        self._log_end_age_ms = self._writer.clock.steady_ms() - store.state.data_steady_ms
        self._queue_ends = {
            topic_id: list(topic.ends) for topic_id, topic in store.state.topics.by_id.items()
        }

    async def plan(self, request: PlanTrim) -> PlanTrim.Reply:
        cuts = await self._cuts(request, with_end=self._store.state.segment_has_data)
        count, kept_for = await self._count_allowed(cuts, request.consumed)
        if count and cuts[count - 1] == self._log_end and not request.dry_run:
            self._retention.roll()
            if self._log_end not in self._store.log.starts:  # The log has grown, or cannot roll.
                cuts = await self._cuts(request, with_end=False)
                count, kept_for = await self._count_allowed(cuts, request.consumed)
        start = self._store.state.log_start
        position = max(start, cuts[count - 1]) if count else start
        ends = self._ends_at(position) or {}
        topics = self._store.state.topics.by_id
        messages = sum(
            max(0, end - first)
            for topic_id in ends.keys() & topics.keys()
            for first, end in zip(topics[topic_id].starts, ends[topic_id], strict=False)
        )
        unread = await self.unread(ends)
        return PlanTrim.Reply(
            log_start=start,
            position=position,
            messages=messages,
            unread=unread[:MAX_UNREAD_ROWS],
            kept_for=kept_for[:MAX_UNREAD_ROWS],
        )

    async def unread(self, ends: QueueEnds) -> list[Unread]:
        """List what lies before these offsets and is not committed, the largest counts first."""
        state = self._store.state
        rows: list[Unread] = []
        topics_with_groups: set[int] = set()

        def add(group: str | None, topic_id: int) -> None:
            topic = state.topics.by_id.get(topic_id)
            if topic is None:
                return
            offsets = state.offsets.of(group) if group else {}
            count = 0
            for queue, end in enumerate(ends.get(topic_id, ())):
                stored = offsets.get((topic_id, queue))
                count += max(0, end - max(topic.starts[queue], stored.offset if stored else 0))
            if count:
                rows.append(Unread(group, topic.layout.name, count))

        for group in list(state.offsets.groups):
            for topic_id in state.topics_of_group(group):
                topics_with_groups.add(topic_id)
                add(group, topic_id)
            await self._yield_and_check()
        for topic_id in ends.keys() - topics_with_groups:
            add(None, topic_id)
        return sorted(rows, key=lambda row: (-row.messages, row.topic, row.group or ""))

    async def _cuts(self, request: PlanTrim, *, with_end: bool) -> list[int]:
        """Return the cuts that the age and the size allow, in order."""
        log = self._store.log
        now_ms = self._writer.clock.steady_ms()
        log_end = log.end
        oldest = self._store.state.log_start
        candidates = [start for start in log.starts if start > oldest]
        if with_end:
            candidates.append(self._log_end)
        cuts: list[int] = []
        for cut in candidates:
            if request.to_bytes is not None and log_end - oldest <= request.to_bytes:
                break
            oldest = cut
            if cut <= self._store.state.log_start:
                continue  # Retention got there first.
            is_end = cut == self._log_end
            age_ms = self._log_end_age_ms if is_end else self._retention.age_ms(cut, now_ms)
            if age_ms is None:
                continue  # As in retention, a segment of unknown age goes with a later one.
            if request.older_than_ms is not None and max(0, age_ms) < request.older_than_ms:
                break
            cuts.append(cut)
            await self._yield_and_check()
        return cuts

    async def _count_allowed(self, cuts: list[int], consumed: bool) -> tuple[int, list[Unread]]:
        """Return how many of the cuts may be made, and what is unread before the next."""
        low = 0
        high = len(cuts)
        kept_for: list[Unread] = []
        while consumed and low < high:
            middle = (low + high) // 2
            ends = self._ends_at(cuts[middle])
            unread = await self.unread(ends or {})
            if unread or ends is None:
                high = middle
                kept_for = unread
            else:
                low = middle + 1
        while high and self._ends_at(cuts[high - 1]) is None:
            high -= 1
        return high, kept_for

    def _ends_at(self, cut: int) -> QueueEnds | None:
        """A topic that goes to the archive loses nothing, and is left out."""
        if cut <= self._store.state.log_start:
            return {}
        ends = self._queue_ends if cut == self._log_end else self._retention.ends_at(cut)
        return None if ends is None else self._store.keeper.losses(cut, ends)

    async def _yield_and_check(self) -> None:
        await self._pacer.yield_if_due()
        if self._replica.writer() is not self._writer:
            raise Busy("the broker group's leadership has changed hands")
