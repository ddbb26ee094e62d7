"""The messages that consumer groups have parked, and the dead letters that were given back."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, takewhile
from typing import Any, NamedTuple

from keelmq.broker.state.rows import add_to_count, check_width, in_parts
from keelmq.broker.state.topics import QueueKey
from keelmq.protocol.ranges import Ranges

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
        self.lines: dict[int, list[int]] = {}  # These are the offsets in each retry line.
        self.by_due_time: list[tuple[int, int]] = []  # Each pair is a due time and a line.
        self.record_bytes = 0

    def add(self, message: Parked) -> None:
        self._unschedule(message.line)
        self.messages[message.offset] = message
        self.record_bytes += message.size
        insort(self.lines.setdefault(message.line, []), message.offset)
        self._schedule(message.line)

    def discard(self, message: Parked) -> None:
        self._unschedule(message.line)
        offsets = self.lines[message.line]
        del offsets[bisect_left(offsets, message.offset)]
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


class Resent:
    """Owns the offsets of the dead letters that were resent, so that none is resent twice."""

    def __init__(self) -> None:
        self.by_queue: dict[QueueKey, Ranges] = {}

    def of(self, key: QueueKey) -> Ranges:
        return self.by_queue.get(key) or Ranges()

    def has(self, key: QueueKey, offset: int) -> bool:
        return offset in self.of(key)

    def add(self, key: QueueKey, begin: int, end: int) -> None:
        self.by_queue.setdefault(key, Ranges()).add(begin, end)

    def forget_before(self, start_of: Callable[[QueueKey], int | None]) -> None:
        """`start_of` gives a queue's oldest offset, or None if it is gone."""
        for key, ranges in list(self.by_queue.items()):
            start = start_of(key)
            bounds = ranges.bounds
            del bounds[: len(bounds) if start is None else bisect_right(bounds, start) // 2 * 2]
            if not bounds:
                del self.by_queue[key]

    def parts(self, elapsed_ms: int) -> Iterator[list[Any]]:
        spans = ((*key, *span) for key, ranges in self.by_queue.items() for span in ranges)
        for listed in in_parts(spans, tuple):
            yield [row for span in listed for row in self._still_in(*span)]

    def restore(self, rows: list[Any]) -> None:
        check_width(rows, 4, "resent")
        for topic_id, queue, begin, end in rows:
            self.add((topic_id, queue), begin, end)

    def _still_in(self, topic_id: int, queue: int, begin: int, end: int) -> list[tuple[int, ...]]:
        """A span may have been forgotten since it was listed, or lost a dismissed letter."""
        spans = self.of((topic_id, queue)).spans_after(begin)
        kept = takewhile(lambda span: span[0] < end, spans)
        return [(topic_id, queue, max(first, begin), min(stop, end)) for first, stop in kept]
