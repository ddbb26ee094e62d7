"""The tables of a broker group's state, and the questions that features ask of them."""

from collections.abc import Iterator
from itertools import chain

from keelmq.broker.state.offsets import Offsets, StoredOffset
from keelmq.broker.state.parking import Parked, QueueRetries
from keelmq.broker.state.pending import Pending
from keelmq.broker.state.shares import Shares
from keelmq.broker.state.timers import Timer
from keelmq.broker.state.topics import Topics
from keelmq.broker.state.transactions import Outcome, Transaction
from keelmq.protocol.commands.topics import QueueKey, TopicLayout
from keelmq.protocol.dead_letters import dead_letter_topic


class StateQueries:
    """The read-only side of `State`. Nothing here changes a table."""

    topics: Topics
    offsets: Offsets
    shares: Shares
    pending: Pending

    def topic_name(self, topic_id: int) -> str | None:
        topic = self.topics.by_id.get(topic_id)
        return topic.layout.name if topic else None

    def layouts(self) -> list[TopicLayout]:
        return [topic.layout for topic in self.topics.by_id.values()]

    def stored_offset(self, group: str, queue: QueueKey) -> StoredOffset | None:
        return self.offsets.of(group).get(queue)

    def topics_of_group(self, group: str) -> set[int]:
        return set(self.offsets.topics_of(group))

    def retries_of(self, group: str, queue: QueueKey) -> QueueRetries | None:
        return self.pending.parking.by_queue.get((group, *queue))

    def parked_count(self, group: str, queue: QueueKey) -> int:
        return self.pending.parking.count_in((group, *queue))

    def parked_at(self, group: str, queue: QueueKey, offset: int) -> Parked | None:
        return self.pending.parking.get((group, *queue), offset)

    def queues_with_parked(self) -> Iterator[tuple[str, QueueKey]]:
        """Yield each group with each queue from which it has parked messages."""
        for group, topic_id, queue in self.pending.parking.by_queue:
            yield group, (topic_id, queue)

    @property
    def total_parked(self) -> int:
        return self.pending.parking.count

    def dead_letter_count(self, group: str) -> int:
        """Count the group's dead letters that are kept here, and neither resent nor dismissed."""
        return self.dead_letters_in(dead_letter_topic(group))

    def dead_letters_in(self, name: str) -> int:
        topic = self.topics.named(name)
        if topic is None:
            return 0
        return sum(
            self.pending.resent.of((topic.layout.topic_id, queue)).count_missing(start, end)
            for queue, (start, end) in enumerate(zip(topic.starts, topic.ends, strict=True))
        )

    def was_resent(self, queue: QueueKey, offset: int) -> bool:
        return self.pending.resent.has(queue, offset)

    def was_dismissed(self, queue: QueueKey, offset: int) -> bool:
        return self.pending.dismissed.has(queue, offset)

    def timer(self, due_ms: int, timer_id: int) -> Timer | None:
        return self.pending.timers.get(due_ms, timer_id)

    def timers_in_order(self, after: Timer | None = None) -> Iterator[Timer]:
        return chain.from_iterable(self.pending.timers.runs(after=after))

    @property
    def next_timer_due_ms(self) -> int | None:
        return self.pending.timers.next_due_ms

    @property
    def total_timers(self) -> int:
        return self.pending.timers.count

    def open_transaction(self, transaction_id: int) -> Transaction | None:
        return self.pending.transactions.open.get(transaction_id)

    def decision_of(self, transaction_id: int) -> tuple[Outcome, int | None] | None:
        """Return how a recent transaction ended, and the offset that its message got."""
        return self.pending.decisions.of(transaction_id)

    def transactions_to_check(self, group: str, now_ms: int) -> Iterator[Transaction]:
        return self.pending.transactions.due(group, now_ms)

    @property
    def total_open_transactions(self) -> int:
        return len(self.pending.transactions.open)

    def wall_time_ms(self, pending_ms: int) -> int:
        """Convert a due time back to the system's clock. This undoes `pending_now_ms`."""
        return pending_ms - self.pending.ahead_ms

    def pending_now_ms(self, wall_ms: int) -> int:
        """The time by which pending messages come due. A test can move it ahead."""
        return wall_ms + self.pending.ahead_ms
