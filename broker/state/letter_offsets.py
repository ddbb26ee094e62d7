"""The dead letters that wait no more, because they were resent or dismissed."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from keelmq.broker.state.rows import check_width, in_parts
from keelmq.broker.state.topics import QueueKey
from keelmq.protocol.ranges import Ranges


class LetterOffsets:
    """Owns a set of offsets for each dead-letter queue, until that queue's start passes them."""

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
        check_width(rows, 4, "resent or dismissed letters")
        for topic_id, queue, begin, end in rows:
            self.add((topic_id, queue), begin, end)

    def _still_in(self, topic_id: int, queue: int, begin: int, end: int) -> list[tuple[int, ...]]:
        """A span may have been forgotten since it was listed, or lost a dismissed letter."""
        spans = self.of((topic_id, queue)).spans_after(begin)
        kept = takewhile(lambda span: span[0] < end, spans)
        return [(topic_id, queue, max(first, begin), min(stop, end)) for first, stop in kept]
