"""Commands about messages that are in no queue for now: delayed, in a transaction, or parked.

A consumer *parks* a message to try it again later. Parked messages stand in *retry lines*. Only
the first of a line is ever due, so that messages with one key keep their order.
"""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.features import CANCEL_DELAYED, RUN_CHECK
from keelmq.protocol.limits import (
    MAX_BATCH_MESSAGES,
    MAX_BUNDLE_MESSAGES,
    MAX_BUSY_LINES,
    MAX_CHECKS,
    MAX_DELAY_MS,
    MAX_PULL_BYTES,
    MAX_PULL_WAIT_MS,
    MAX_SETTLEMENTS,
)
from keelmq.protocol.names import GroupName, Name
from keelmq.protocol.packing import digest
from keelmq.protocol.wire_model import U32, U64, Failure, Request, WireModel

Delay = Annotated[int, Field(ge=0, le=MAX_DELAY_MS)]
Moment = Annotated[int, Field(ge=0, lt=1 << 63)]

QUEUE_LINE = 0  # A message in this line blocks its whole queue.
FIRST_KEY_LINE = 1 << 63


def own_line(offset: int) -> int:
    """Give the line of a message that no other waits for."""
    return offset + 1


def line_of_key(key: bytes) -> int:
    return FIRST_KEY_LINE | digest(key)


class Deferral(WireModel):
    """Says why a batch of a `send` is kept from its queue. With both times, the later counts."""

    delay_ms: Delay = 0  # It runs from when the batch is stored, or its transaction committed.
    at_ms: Moment = 0
    transaction: U64 = 0  # The id is random, or 0 if there is no transaction.
    group: GroupName | None = None  # This group's producers can check the transaction.
    check_after_ms: Delay = 0
    # A *bundle* has a `delay_ms` and an `at_ms` for each message here, and none of the above.
    times: Annotated[list[tuple[Delay, Moment]], Field(max_length=MAX_BUNDLE_MESSAGES)] | None = (
        None
    )


class TimerName(NamedTuple):
    due_ms: Moment
    id: U64


class CancelDelayed(Request):
    """Keep one delayed message from ever entering its queue. Safe to repeat."""

    op = "cancel_delayed"
    needs: ClassVar[Mapping[str, str]] = {"op": CANCEL_DELAYED}
    topic_id: U64
    timer: TimerName
    index: Annotated[int, Field(ge=0, lt=MAX_BATCH_MESSAGES)]  # It counts in the timer's batch.
    id_crc: U32  # This is the CRC-32 of the message's id.

    class Reply(WireModel):
        cancelled: bool  # It is False if the message has entered its queue.


class EndTransaction(Request):
    """Safe to repeat. The first decision stands, and another gets `transaction_conflict`."""

    op = "end_transaction"
    transaction: U64
    topic_id: U64
    commit: bool

    class Reply(WireModel):
        offset: U64 | None  # It is None if the message was rolled back or is delayed.
        timer: TimerName | None = None  # A delayed one has this.


class Check(NamedTuple):
    """Describes the next `size` bytes of the payload: a batch of one message."""

    transaction: U64
    topic_id: U64
    topic: str
    queue: U32
    time_ms: U64
    number: U32  # A transaction's checks are counted from 1.
    size: U32


class AwaitChecks(Request):
    """From a producer: wait for transactions of its group that nobody has ended in time."""

    op = "await_checks"
    cancellable = True
    group: GroupName
    wait_ms: Annotated[int, Field(ge=0, le=MAX_PULL_WAIT_MS)]
    # A broker without `run_check` ignores these two, and the producer copes with that.
    limit: Annotated[int, Field(ge=1)] = 16
    will_report: bool = False  # If so, a check counts at its `run_check`, and not before.

    class Reply(WireModel):
        checks: list[Check]


class RunCheck(Request):
    """From a producer: this check begins now, so count it. Cancel it when the check has ended.

    Meanwhile the transaction is neither put to a producer again nor dead-lettered.
    """

    op = "run_check"
    cancellable = True
    needs: ClassVar[Mapping[str, str]] = {"op": RUN_CHECK}
    group: GroupName
    transaction: U64
    topic_id: U64
    number: Annotated[int, Field(ge=1, le=MAX_CHECKS)]

    class Reply(WireModel):
        pass


class Settlement(NamedTuple):
    """`park` and `bury` own the next `size` bytes of the payload: a batch of one message.

    park      keep it in `line`, after so many `attempts`, for `delay_ms` at least
    postpone  the same, for one that is parked
    finish    forget a parked one
    bury      put it in the group's dead-letter topic, and forget it if it is parked
    """

    action: Literal["park", "postpone", "finish", "bury"]
    topic_id: U64
    queue: U32
    grant: U64
    offset: U64
    line: U64 = 0
    attempts: U32 = 0
    delay_ms: Delay = 0
    time_ms: U64 = 0  # This is the message's timestamp.
    size: U32 = 0
    crc: U32 = 0

    @property
    def key(self) -> QueueKey:
        return self.topic_id, self.queue


class Settle(Request):
    """The owner of queues settles messages, in order. A repeat with the same numbers is safe."""

    op = "settle"
    group: GroupName
    sender_id: Annotated[U64, Field(gt=0)]  # It is random.
    # A sender numbers its `bury` settlements, and this is the number of the first one here.
    first_number: Annotated[int, Field(ge=1, lt=1 << 63)]
    settlements: Annotated[list[Settlement], Field(min_length=1, max_length=MAX_SETTLEMENTS)]

    class Reply(WireModel):
        # It stops after any failure but `assignment_lost`, so the list may be shorter.
        results: list[Failure | None]
        # The log ended here after these settlements. Later commits of their queues name this.
        epoch: U64 = 0
        position: U64 = 0


class Line(NamedTuple):
    line: U64
    messages: U32
    last_offset: U64


class ListLines(Request):
    """List one page of the lines that block a key or the queue, in order, from `first` on."""

    op = "list_lines"
    group: GroupName
    topic_id: U64
    queue: U32
    first: U64 = 0

    class Reply(WireModel):
        lines: list[Line]
        more: bool


class Returned(NamedTuple):
    """Describes the next `size` bytes of the payload: a batch of one message."""

    line: U64
    offset: U64
    attempts: U32
    time_ms: U64
    size: U32


class TakeParked(Request):
    """Fetch the first messages of the lines that are due. They stay parked until settled."""

    op = "take_parked"
    group: GroupName
    topic_id: U64
    queue: U32
    grant: U64
    busy: Annotated[list[U64], Field(max_length=MAX_BUSY_LINES)]  # These lines are left out.
    max_bytes: Annotated[int, Field(ge=1, le=MAX_PULL_BYTES)]

    class Reply(WireModel):
        messages: list[Returned]
        next_in_ms: U64 | None  # Another line is due after this time.


class Letter(NamedTuple):
    """A dead letter, and where it came from. It owns the next `size` bytes of the payload."""

    letter_offset: U64
    topic_id: U64
    queue: U32
    offset: U64 | None  # A transaction's message has none, and is put in its queue.
    time_ms: U64
    size: U32
    crc: U32


class Resend(Request):
    """Give dead letters back to their group alone. Each is resent once, however often asked."""

    op = "resend"
    group: GroupName
    topic_id: U64  # This is the dead-letter topic.
    queue: U32
    letters: Annotated[list[Letter], Field(min_length=1, max_length=MAX_SETTLEMENTS)]
    even_dismissed: bool = False  # Otherwise a dismissed one counts as resent before.

    class Reply(WireModel):
        # True means resent now, and False before. It stops after a retriable failure.
        results: list[bool | Failure]


class GetResent(Request):
    op = "get_resent"
    topic_id: U64
    queue: U32
    first: U64 = 0

    class Reply(WireModel):
        spans: list[tuple[U64, U64]]  # These are ranges of offsets that end after `first`.
        more: bool
        # These parts of the spans were not resent, but dismissed.
        dismissed: list[tuple[U64, U64]] = Field(default=[])


class ProvideQueue(Request):
    """From a leader to the catalog: create or grow a topic so that `broker` has a queue of it."""

    op = "provide_queue"
    name: Name
    broker: Name

    class Reply(WireModel):
        pass


class AdvanceClock(Request):
    """For tests: make all that is pending due this much sooner. Answered once timers have fired."""

    op = "advance_clock"
    by_ms: Annotated[int, Field(ge=0, le=10 * MAX_DELAY_MS)]

    class Reply(WireModel):
        pass
