"""The last hour of the overview's figures, as one token has seen them."""

from collections import deque
from dataclasses import dataclass, field

from keelmq.console.survey import Survey, Work

KEPT_S = 3600.0
STEP_S = 4.0
# A hidden tab asks only once a minute. After a longer silence, a rate would be a guess.
LONGEST_GAP_S = 150.0
_SHORTEST_TREND_S = 300.0

_Counters = dict[tuple[str, ...], int]


@dataclass(frozen=True)
class Point:
    """A figure that is not known is None."""

    clock_s: float
    written_per_s: float | None = None
    read_per_s: float | None = None
    lag: int | None = None
    outstanding: int | None = None
    dead_letters: int | None = None


@dataclass(frozen=True)
class Rates:
    """These are messages a second, by topic and by group."""

    written: dict[str, float] = field(default_factory=dict)
    read: dict[str, float] = field(default_factory=dict)


class History:
    """Owns the points, which are at least `STEP_S` apart and span at most `KEPT_S`.

    Surveys must be added in order. `rates` are those between the last two points.
    """

    def __init__(self) -> None:
        self.points: deque[Point] = deque()
        self.rates = Rates()
        self._last: Survey | None = None
        self._free_disk: deque[tuple[float, dict[tuple[str, int], int | None]]] = deque()

    def add(self, survey: Survey) -> None:
        now_s = survey.clock_s
        last = self._last
        if last and now_s - last.clock_s < STEP_S:
            return
        self._last = survey
        if last and now_s - last.clock_s > LONGEST_GAP_S:
            self.points.append(Point(last.clock_s + STEP_S))
            last = None
        rates = _rates_between(last, survey) if last else None
        self.rates = rates or Rates()
        self.points.append(point_of(survey, rates))
        free = {(it.name, it.id): it.free_disk_bytes for it in survey.cluster.brokers}
        self._free_disk.append((now_s, free))
        while self.points[0].clock_s < now_s - KEPT_S:
            self.points.popleft()
        while self._free_disk[0][0] < now_s - KEPT_S:
            self._free_disk.popleft()

    def seconds_until_full(self, name: str, broker_id: int) -> float | None:
        """Tell when a broker's disk will be full at its pace so far, if it is filling."""
        known = [
            (clock_s, free)
            for clock_s, brokers in self._free_disk
            if (free := brokers.get((name, broker_id))) is not None
        ]
        if not known:
            return None
        (then_s, free_then), (now_s, free_now) = known[0], known[-1]
        if now_s - then_s < _SHORTEST_TREND_S or free_now >= free_then:
            return None
        return free_now * (now_s - then_s) / (free_then - free_now)


def point_of(survey: Survey, rates: Rates | None = None) -> Point:
    if survey.work is None:
        return Point(survey.clock_s)
    return Point(
        survey.clock_s,
        written_per_s=round(sum(rates.written.values()), 2) if rates else None,
        read_per_s=round(sum(rates.read.values()), 2) if rates else None,
        lag=sum(group.lag for group in survey.work.groups),
        outstanding=sum(group.outstanding for group in survey.work.groups),
        dead_letters=sum(survey.work.dead_letters.values()),
    )


def _rates_between(before: Survey, after: Survey) -> Rates | None:
    if before.work is None or after.work is None:
        return None
    seconds = after.clock_s - before.clock_s
    return Rates(
        _per_second(_written(before.work), _written(after.work), seconds),
        _per_second(_read(before.work), _read(after.work), seconds),
    )


def _written(work: Work) -> _Counters:
    return {(it.name,): sum(queue.end_offset for queue in it.queues) for it in work.topics}


def _read(work: Work) -> _Counters:
    counters: _Counters = {}
    for group in work.groups:
        for queue in group.queues:
            key = group.name, queue.topic
            counters[key] = counters.get(key, 0) + queue.end_offset - queue.lag
    return counters


def _per_second(before: _Counters, after: _Counters, seconds: float) -> dict[str, float]:
    """A counter that is new adds nothing, nor does one that fell by a reset or a deletion."""
    rates: dict[str, float] = {}
    for key, count in after.items():
        rates[key[0]] = rates.get(key[0], 0) + max(0, count - before.get(key, count)) / seconds
    return rates
