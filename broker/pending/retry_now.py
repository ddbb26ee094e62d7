"""Making parked messages due before their time."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import islice

from keelmq.broker.core.scheduler import YIELD_EVERY_S
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.core.writes import Writes
from keelmq.broker.pending.listings import parked_from, place_of, topic_filter
from keelmq.broker.pending.parking import check_same_epoch
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.parking import Parked
from keelmq.protocol.commands.waiting import RetryNow
from keelmq.protocol.rpc.connection import Call
from keelmq.protocol.rpc.pacing import Pacer

_MESSAGES_PER_PAGE = 20_000
_STEPS_PER_RECORD = 200


class RetryNowHandler:
    """Only due times change, so each retry line keeps its order and each message its attempts."""

    def __init__(
        self,
        replica: Replica,
        topics: TopicLookup,
        writes: Writes,
        on_parking_changed: Callable[[str], None],
    ) -> None:
        self._replica = replica
        self._store = replica.store
        self._topics = topics
        self._writes = writes
        self._on_parking_changed = on_parking_changed

    async def retry_now(self, call: Call, request: RetryNow) -> None:
        epoch = self._replica.writer().epoch
        state = self._store.state
        group = request.group
        is_wanted = topic_filter(call, self._topics, request.topic_id, "admin")
        after = None
        if request.chosen is None:
            listed = parked_from(state, group, is_wanted, request.first)
            chosen = to_move = list(islice(listed, _MESSAGES_PER_PAGE))
            if following := next(listed, None):
                after = place_of(following)
        else:
            chosen = [
                parked
                for topic_id, queue, offset in sorted(set(request.chosen))
                if is_wanted(topic_id)
                and (parked := state.parked_at(group, (topic_id, queue), offset))
            ]
            to_move = self._with_those_ahead(chosen)
        try:
            await self._make_due(to_move)
        finally:
            self._on_parking_changed(group)
        check_same_epoch(self._store, epoch)
        self._writes.reply_when_committed(call, RetryNow.Reply(count=len(chosen), next=after))

    def _with_those_ahead(self, in_order: list[Parked]) -> list[Parked]:
        last_offsets = {(parked.key, parked.line): parked.offset for parked in in_order}
        found: list[Parked] = []
        for (key, line), last_offset in last_offsets.items():
            retries = self._store.state.pending.parking.by_queue[key]
            offsets = retries.lines[line]
            found += map(
                retries.messages.__getitem__, offsets[: bisect_right(offsets, last_offset)]
            )
        return found

    async def _make_due(self, messages: list[Parked]) -> None:
        pacer = Pacer(YIELD_EVERY_S)
        for first in range(0, len(messages), _STEPS_PER_RECORD):
            await pacer.yield_if_due()
            writer = self._replica.writer()
            now_ms = self._store.pending_clock_ms()
            steps = []
            for listed in messages[first : first + _STEPS_PER_RECORD]:
                parked = self._store.state.pending.parking.get(listed.key, listed.offset)
                # One that has failed again meanwhile has had its attempt.
                if parked and parked.attempts == listed.attempts and parked.due_ms > now_ms:
                    steps.append(("postpone", *parked.key, parked.offset, parked.attempts, now_ms))
            writer.append_steps(steps)
