"""How long clients went without an acknowledgement, and which fault is to blame."""

from dataclasses import dataclass, field
from itertools import pairwise

# With a connected majority, this long without an acknowledgement means that the group is down.
DOWN_S = 5.0


@dataclass
class Period:
    """A fault, and the calm after it."""

    fault: str
    began: float
    ended: float
    calm_until: float
    stops: str | None  # This broker group can take no writes until the fault has ended.
    victims: list[int] = field(default_factory=list)
    hit_leader: bool = False
    recovery_s: float = 0.0
    kafka_recovery_s: float = 0.0


def measure_recovery(history, periods, broker_groups, *, by_queue=False):
    """Give each period its longest pause. `broker_groups` has the broker group of each queue.

    A pause is one client's at one broker group, so that neither hides the other's silence.
    With `by_queue`, it is one client's at one queue.
    """
    for (_client, broker_group, _queue), marks in _marks(history, broker_groups, by_queue).items():
        outages = [period for period in periods if period.stops == broker_group]
        ahead = list(periods)
        for pause in pairwise(marks):
            while ahead and ahead[0].calm_until <= pause[0]:
                del ahead[0]
            for start, end in _outside(outages, *pause):
                _charge(ahead, start, end)


def _marks(history, broker_groups, by_queue):
    """The first and last sends stand in for acknowledgements, so silence at either end shows."""
    sends = {}
    for send in history.sends.values():
        if send.work == "plain":
            sender = send.client, broker_groups[send.queue], send.queue if by_queue else None
            sends.setdefault(sender, []).append(send)
    return {
        sender: sorted(
            {own[0].began, own[-1].began}
            | {send.ended for send in own if send.outcome == "acknowledged"}
        )
        for sender, own in sends.items()
    }


def _outside(outages, start, end):
    """Yield the parts of a pause in which the broker group could have answered."""
    for outage in outages:
        if outage.began < end and start < outage.ended:
            if start < outage.began:
                yield start, outage.began
            start = outage.ended
    if start < end:
        yield start, end


def _charge(periods, start, end):
    """The period that has most of a pause is charged all of it, and any other only its own part.

    A pause begins at the last acknowledgement before its fault, which is in the period before.
    """
    parts = []
    for period in periods:
        if period.began >= end:
            break
        if (part_s := min(end, period.calm_until) - max(start, period.began)) > 0:
            period.recovery_s = max(period.recovery_s, part_s)
            parts.append((part_s, period))
    if parts:
        _, period = max(parts, key=lambda part: part[0])
        period.recovery_s = max(period.recovery_s, end - start)
