"""Chooses the queue for a message."""

from collections.abc import Callable
from random import SystemRandom

from keelmq.client._producer.batch import OutgoingBatch, QueueBatches
from keelmq.client._producer.options import ProducerOptions
from keelmq.protocol.batch import Key
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.text import safe_repr

# Messages without a key avoid a broker group that is this much slower than the fastest.
_SLOW_FACTOR = 4
_SLOW_MARGIN_S = 0.05


class TopicPartitioner:
    """Owns one topic's list of queues, and the round-robin position for messages without a key.

    A message goes to the queue that the caller or the custom partitioner names, or else to its
    key's queue. Without a key it goes round robin, past slow broker groups. The list only grows:
    a topic that is deleted and created again gets a new partitioner.
    """

    def __init__(
        self,
        layout: TopicLayout,
        options: ProducerOptions,
        expected_delay_s: Callable[[str], float],
    ) -> None:
        self.name = layout.name
        self.topic_id = layout.topic_id
        self.queues: list[QueueBatches] = []
        self.spans_broker_groups = False
        self._custom = options.partitioner
        self._hash_key = options.hash_key
        self._expected_delay_s = expected_delay_s
        self.broker_groups: list[str] = []
        self.grow(layout)
        # Short-lived producers would otherwise all start at queue 0.
        self._position = SystemRandom().randrange(len(self.queues))

    def grow(self, layout: TopicLayout) -> None:
        for queue_id in range(len(self.queues), layout.queues):
            broker_group = layout.broker_of(queue_id)
            self.queues.append(QueueBatches(self.name, self.topic_id, queue_id, broker_group))
        self.broker_groups = list({queue.broker_group for queue in self.queues})
        self.spans_broker_groups = len(self.broker_groups) > 1

    def queue(self, queue_id: int) -> QueueBatches:
        if queue_id >= len(self.queues):
            raise InvalidArgument(
                f"topic {self.name!r} has no queue {queue_id}: use 0 to {len(self.queues) - 1}"
            )
        return self.queues[queue_id]

    def custom_queue_id(self, key: Key | None) -> int | None:
        """Return the custom partitioner's choice, if there is one and it makes one."""
        if self._custom is None:
            return None
        queue_id = self._custom(key, len(self.queues))
        if queue_id is None:
            return None
        is_number = isinstance(queue_id, int) and not isinstance(queue_id, bool)
        if is_number and 0 <= queue_id < len(self.queues):
            return int(queue_id)
        raise InvalidArgument(
            f"the partitioner returned {safe_repr(queue_id)}: for topic {self.name!r} it must "
            f"return a queue from 0 to {len(self.queues) - 1}, or None"
        )

    def queue_id_of_key(self, key: Key) -> int:
        return self._hash_key(key.encode() if isinstance(key, str) else key) % len(self.queues)

    def common_queue_id(self, keys: list[Key | None] | Key | None) -> tuple[int | None, bool]:
        """Return the one queue for all these keys, or None if any will do.

        The second result tells whether the custom partitioner chose it.
        """
        queue_ids = set()
        explicit = False
        for key in set(keys) if isinstance(keys, list) else [keys]:
            if (chosen := self.custom_queue_id(key)) is not None:
                queue_ids.add(chosen)
                explicit = True
            elif key is not None:
                queue_ids.add(self.queue_id_of_key(key))
        if len(queue_ids) > 1:
            raise InvalidArgument(
                f"a batch goes to one queue, but its keys belong to {len(queue_ids)}: give one key "
                "or a queue, or enqueue the messages one by one"
            )
        return next(iter(queue_ids), None), explicit

    def current_queue(self) -> QueueBatches:
        """Return the queue that messages without a key are going to."""
        return self.queues[self._position]

    def next_queue(self) -> QueueBatches:
        """Advance to the next queue whose broker group is not much slower than the fastest."""
        if self.spans_broker_groups:
            return self._advance_to(self._fast_broker_groups())
        return self._advance_to(self.broker_groups)

    def faster_queue(self, broker_group: str) -> QueueBatches | None:
        """Advance to a queue of a much faster broker group than this one, if there is any."""
        fast = self._fast_broker_groups()
        return None if broker_group in fast else self._advance_to(fast)

    def queue_after_recreate(self, batch: OutgoingBatch) -> QueueBatches | None:
        """Find one queue for all of a batch that was made for a deleted topic of this name."""
        if batch.movable:
            return self.next_queue()
        queue_ids = {batch.queue.queue_id}
        if not batch.explicit_queue:
            keys = batch.decode().columns.keys
            listed = keys if isinstance(keys, list) else [keys]
            queue_ids = {self.queue_id_of_key(key) for key in listed if key is not None}
        queue_id = queue_ids.pop()
        return self.queues[queue_id] if not queue_ids and queue_id < len(self.queues) else None

    def _fast_broker_groups(self) -> list[str]:
        delays_s = {name: self._expected_delay_s(name) for name in self.broker_groups}
        limit_s = _SLOW_FACTOR * min(delays_s.values()) + _SLOW_MARGIN_S
        return [name for name, delay_s in delays_s.items() if delay_s <= limit_s]

    def _advance_to(self, broker_groups: list[str]) -> QueueBatches:
        while True:
            self._position = (self._position + 1) % len(self.queues)
            if self.queues[self._position].broker_group in broker_groups:
                return self.queues[self._position]
