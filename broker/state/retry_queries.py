"""What an operator is told of a group's parked messages."""

from bisect import bisect_left

from keelmq.broker.state.parking import Parked
from keelmq.broker.state.queries import StateQueries
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.commands.waiting import NextAttempt
from keelmq.protocol.ranges import Ranges


def parked_in_lag(state: StateQueries, group: str, key: QueueKey, unread: range) -> int:
    """Count the parked messages that the lag counts too, since no commit has passed them yet."""
    retries = state.retries_of(group, key)
    if retries is None:
        return 0
    progress = state.shares.get(group, key)
    done = progress.done if progress else Ranges()
    offsets = retries.offsets
    count = 0
    index = bisect_left(offsets, unread.start)
    while index < len(offsets) and (gap := done.first_gap(offsets[index], unread.stop)):
        index = bisect_left(offsets, gap.stop)
        count += index - bisect_left(offsets, gap.start)
    return count


def next_attempt(state: StateQueries, parked: Parked) -> NextAttempt:
    key = parked.topic_id, parked.queue
    retries = state.pending.parking.by_queue[parked.key]
    first = retries.messages[retries.lines[parked.line][0]]
    progress = state.shares.get(parked.group, key)
    crashes = progress.crashes.get(parked.offset, 0) if progress else 0
    return NextAttempt(
        offset=parked.offset,
        attempt=parked.attempts + crashes + 1,
        due_ms=max(0, state.wall_time_ms(max(parked.due_ms, first.due_ms))),
        behind=None if first.offset == parked.offset else first.offset,
    )
