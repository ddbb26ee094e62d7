"""What became of a message in one group, and the search of dead letters that this takes."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, NamedTuple

from keelmq.client._admin.dead_letters import DeadLetterTopic, LetterState
from keelmq.client._admin.stored_queue import StoredQueue
from keelmq.client._net.cluster import Cluster
from keelmq.protocol.batch import Headers
from keelmq.protocol.dead_letters import DeadLetterInfo
from keelmq.protocol.errors import CorruptData, PermissionDenied, UnknownTopic
from keelmq.protocol.units import MIB

# Dead letters have no index. So many are read for one group, from the oldest message's time on.
_MAX_LETTERS_READ = 10_000
_MAX_BYTES_READ = 64 * MIB
# Past those bounds, the broker searches its log for each message, if there are no more than this.
_MAX_SEARCHES = 5
_CLOCK_SLACK_MS = 60_000  # A later leader's clock may be behind.

DeliveryState = Literal["undelivered", "waiting", "delivered", "dead_lettered", "passed"]


@dataclass(frozen=True)
class Delivery:
    """What became of a message in one group.

    "passed" is "delivered" or "dead_lettered", where the dead letters could not be searched.
    """

    state: DeliveryState
    attempt: int | None = None  # It waits for this attempt, or was dead-lettered at it.
    due_at: datetime | None = None
    behind: int | None = None  # It also waits for the message at this offset, to keep their order.
    error: str | None = None  # This and the next are of its latest dead letter.
    dead_letter: LetterState | None = None

    def __str__(self) -> str:
        text = {
            "undelivered": "not yet delivered",
            "waiting": f"waiting for attempt {self.attempt}" if self.attempt else "waiting",
            "delivered": "delivered",
            "dead_lettered": f"dead-lettered at attempt {self.attempt}",
            "passed": "delivered or dead-lettered",
        }[self.state]
        if self.behind is not None:
            text += f" behind offset {self.behind}"
        elif self.due_at is not None:
            text += f" at {self.due_at.isoformat(timespec='seconds')}"
        if self.dead_letter == "resent":
            return f"dead-lettered, resent, {text}"
        return f"{text}, dismissed" if self.dead_letter == "dismissed" else text


class Original(NamedTuple):
    """Names a message as its dead letter does. The time tells apart two uses of one offset."""

    topic: str
    queue: int
    offset: int | None
    time_ms: int


class Letter(NamedTuple):
    offset: int
    headers: Headers


# It is given a queue, an id and a time, and finds the dead letters with that id from then on.
SearchById = Callable[[StoredQueue, str, int], Awaitable[list[Letter]]]


class LetterSearch:
    """Finds the latest dead letters of some messages, in one group and one broker group."""

    def __init__(self, ids: Mapping[Original, str], search_by_id: SearchById) -> None:
        self._ids = ids
        self._search_by_id = search_by_id
        self._found: dict[Original, tuple[DeadLetterInfo, LetterState]] = {}
        self._is_whole = True

    async def run(self, cluster: Cluster, group: str, broker_group: str) -> None:
        try:
            topic = await DeadLetterTopic.find(cluster, group)
            for queue in topic.queues:
                if queue.broker_group == broker_group:
                    await self._search(topic, queue)
        except (PermissionDenied, CorruptData, UnknownTopic):
            self._is_whole = False

    def amend(self, original: Original, delivery: Delivery) -> Delivery:
        """Correct what the group's offsets and retries say of a message."""
        if original not in self._found:
            is_sure = self._is_whole or delivery.state != "delivered"
            return delivery if is_sure else Delivery("passed")
        info, state = self._found[original]
        if state != "resent" and delivery.state != "waiting":
            delivery = Delivery("dead_lettered", info.attempts)
        elif not self._is_whole and delivery.state == "delivered":
            delivery = Delivery("passed")
        return replace(delivery, error=info.error, dead_letter=state)

    async def _search(self, topic: DeadLetterTopic, queue: StoredQueue) -> None:
        latest: dict[Original, tuple[int, DeadLetterInfo]] = {}
        async for letter in self._candidates(queue):
            info, _own = DeadLetterInfo.split_from(letter.headers)
            if info is not None and (original := Original(*info[:4])) in self._ids:
                latest[original] = max((letter.offset, info), latest.get(original, (-1, info)))
        states = await topic.states_of(queue, [offset for offset, _info in latest.values()])
        self._found |= {key: (info, states[offset]) for key, (offset, info) in latest.items()}

    async def _candidates(self, queue: StoredQueue) -> AsyncIterator[Letter]:
        since_ms = max(0, min(original.time_ms for original in self._ids) - _CLOCK_SLACK_MS)
        offsets = await queue.offsets(since_ms)
        may_search = len(self._ids) <= _MAX_SEARCHES
        stop = min(offsets.end, offsets.at_time + _MAX_LETTERS_READ)
        is_cut = stop < offsets.end
        room_bytes = _MAX_BYTES_READ
        if not (is_cut and may_search):
            async with aclosing(queue.read(offsets.at_time, stop)) as letters:
                async for message in letters:
                    yield Letter(message.offset, message.headers)
                    room_bytes -= len(message.body)
                    if room_bytes < 0:
                        is_cut = True
                        break
        if is_cut and may_search:
            for message_id in set(self._ids.values()):
                for letter in await self._search_by_id(queue, message_id, since_ms):
                    yield letter
        elif is_cut:
            self._is_whole = False
