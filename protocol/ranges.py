"""Sets of offsets that mostly lie side by side."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator


class Ranges:
    """Owns `bounds`, a sorted list of where its ranges begin and end, alternately."""

    __slots__ = ("bounds",)

    def __init__(self, bounds: Iterable[int] = ()) -> None:
        self.bounds = list(bounds)

    def __contains__(self, offset: int) -> bool:
        return bisect_right(self.bounds, offset) % 2 == 1

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.bounds[::2], self.bounds[1::2], strict=True)

    def add(self, first: int, end: int) -> None:
        self._set(first, end, inside=True)

    def remove(self, first: int, end: int) -> None:
        self._set(first, end, inside=False)

    def _set(self, first: int, end: int, *, inside: bool) -> None:
        if first < end:
            low = bisect_left(self.bounds, first)
            high = bisect_right(self.bounds, end)
            self.bounds[low:high] = [first] * (low % 2 != inside) + [end] * (high % 2 != inside)

    def spans_after(self, offset: int) -> Iterator[tuple[int, int]]:
        """Yield the ranges that end after this offset."""
        bounds = self.bounds
        for index in range(bisect_right(bounds, offset) // 2 * 2, len(bounds), 2):
            yield bounds[index], bounds[index + 1]

    def first_gap(self, first: int, end: int) -> range:
        """Return the first stretch between these offsets that the set lacks. It may be empty."""
        bounds = self.bounds
        index = bisect_right(bounds, first)
        if index % 2:
            first = bounds[index]
            index += 1
        return range(first, min(end, bounds[index]) if index < len(bounds) else end)

    def count_missing(self, first: int, end: int) -> int:
        """Count the offsets between these two that are not in the set."""
        if first >= end:
            return 0
        low = bisect_right(self.bounds, first)
        high = bisect_left(self.bounds, end)
        inner = [first] * (low % 2) + self.bounds[low:high] + [end] * (high % 2)
        return end - first - (sum(inner[1::2]) - sum(inner[::2]))


def runs_of(offsets: Collection[int]) -> list[tuple[int, int]]:
    """Return the first offset and the end of each run in these distinct offsets."""
    if not offsets:
        return []
    first = min(offsets)
    end = max(offsets) + 1
    if end - first == len(offsets):
        return [(first, end)]
    present = set(offsets)
    following = {offset + 1 for offset in offsets}
    return list(zip(sorted(present - following), sorted(following - present), strict=True))
