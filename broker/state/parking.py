"""The messages that consumer groups have parked."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from keelmq.broker.state.rows import add_to_count, check_width, in_parts

RetryKey = tuple[str, int, int]  # A group, a topic's id and a queue's number.


class Parked(NamedTuple):
    """A parked message. Its copy is in the record at `position`."""

    group: str
    topic_id: int
    queue: int
    offset: int
    line: int
    time_ms: int
    attempts: int
    due_ms: int
    position: int = 0
    size: int = 0

    @property
    def key(self) -> RetryKey:
        return self.group, self.topic_id, self.queue


class QueueRetries:
    """Owns what one group has parked from one queue.

    Each message stands in one retry line, in the order of offsets. Only a line's first can be due.
    """

    def __init__(self) -> None:
        self.messages: dict[int, Parked] = {}  # The key is the offset.
        self.offsets: list[int] = []  # These are the same keys, in order.
        self.lines: dict[int, list[int]] = {}  # These are the offsets in each retry line.
        self.by_due_time: list[tuple[int, int]] = []  # Each pair is a due time and a line.
        self.record_bytes = 0

    def add(self, message: Parked) -> None:
        self._unschedule(message.line)
        self.messages[message.offset] = message
        self.record_bytes += message.size
        insort(self.offsets, message.offset)
        insort(self.lines.setdefault(message.line, []), message.offset)
        self._schedule(message.line)

    def discard(self, message: Parked) -> None:
        self._unschedule(message.line)
        offsets = self.lines[message.line]
        del offsets[bisect_left(offsets, message.offset)]
        del self.offsets[bisect_left(self.offsets, message.offset)]
        del self.messages[message.offset]
        self.record_bytes -= message.size
        if offsets:
            self._schedule(message.line)
        else:
            del self.lines[message.line]

    def discard_from(self, first_offset: int) -> None:
        """Pass once over the messages, since discarding each would stall the loop for seconds."""
        for offset in [offset for offset in self.messages if offset >= first_offset]:
            message = self.messages.pop(offset)
            self.record_bytes -= message.size
            offsets = self.lines[message.line]
            offsets.pop()  # A line loses its last ones, in whatever order they are met.
            if not offsets:
                del self.lines[message.line]
        del self.offsets[bisect_left(self.offsets, first_offset) :]
        self.by_due_time = [due for due in self.by_due_time if due[1] in self.lines]

    def lines_due(self, now_ms: int) -> int:
        return bisect_left(self.by_due_time, (now_ms + 1,))

    def _schedule(self, line: int) -> None:
        insort(self.by_due_time, (self.messages[self.lines[line][0]].due_ms, line))

    def _unschedule(self, line: int) -> None:
        if offsets := self.lines.get(line):
            del self.by_due_time[
                bisect_left(self.by_due_time, (self.messages[offsets[0]].due_ms, line))
            ]


class Parking:
    """Owns all parked messages. A group and queue with none has no entry in `by_queue`."""

    def __init__(self) -> None:
        self.by_queue: dict[RetryKey, QueueRetries] = {}
        self.count = 0
        self.count_by_group: Counter[str] = Counter()
        self._count_by_topic: Counter[int] = Counter()
        self.record_bytes = 0

    def get(self, key: RetryKey, offset: int) -> Parked | None:
        retries = self.by_queue.get(key)
        return retries.messages.get(offset) if retries else None

    def count_in(self, key: RetryKey) -> int:
        retries = self.by_queue.get(key)
        return len(retries.messages) if retries else 0

    def put(self, message: Parked) -> None:
        key = message.key
        self.remove(key, message.offset)
        self.by_queue.setdefault(key, QueueRetries()).add(message)
        self._count(key, 1, message.size)

    def remove(self, key: RetryKey, offset: int) -> None:
        if message := self.get(key, offset):
            self._count(key, -1, -message.size)
            self.by_queue[key].discard(message)
            if not self.by_queue[key].messages:
                del self.by_queue[key]

    def remove_from(self, key: RetryKey, first_offset: int) -> None:
        if retries := self.by_queue.get(key):
            self._forget([key])
            if min(retries.messages) < first_offset:
                retries.discard_from(first_offset)
                self.by_queue[key] = retries
                self._count(key, len(retries.messages), retries.record_bytes)

    def forget_group(self, name: str) -> None:
        if name in self.count_by_group:
            self._forget(
                [(group, topic, queue) for group, topic, queue in self.by_queue if group == name]
            )

    def forget_topic(self, topic_id: int) -> None:
        if topic_id in self._count_by_topic:
            self._forget(
                [(name, topic, queue) for name, topic, queue in self.by_queue if topic == topic_id]
            )

    def parts(self, elapsed_ms: int) -> Iterator[list[Any]]:
        listed = chain.from_iterable(each.messages.values() for each in self.by_queue.values())
        return in_parts(listed, lambda message: self.get(message.key, message.offset))

    def restore(self, rows: list[Any]) -> None:
        check_width(rows, len(Parked._fields), "parked")
        for row in rows:
            self.put(Parked(*row))

    def _forget(self, keys: list[RetryKey]) -> None:
        for key in keys:
            retries = self.by_queue.pop(key)
            self._count(key, -len(retries.messages), -retries.record_bytes)

    def _count(self, key: RetryKey, messages: int, record_bytes: int) -> None:
        group, topic_id, _queue = key
        self.count += messages
        self.record_bytes += record_bytes
        add_to_count(self.count_by_group, group, messages)
        add_to_count(self._count_by_topic, topic_id, messages)
