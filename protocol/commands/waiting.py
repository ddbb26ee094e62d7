"""An operator's commands about what waits: retries, delayed messages, transactions, dead letters.

A listing is ordered by its rows' `place`. A request asks for the rows from the place `first` on.
"""

from collections.abc import Mapping
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from keelmq.protocol.features import WAITING_WORK
from keelmq.protocol.limits import MAX_SETTLEMENTS
from keelmq.protocol.names import GroupName
from keelmq.protocol.wire_model import U32, U64, Request, WireModel

MAX_LISTED = 400  # So many rows with the longest keys fit in a frame's header.

Place = tuple[U64, U64, U64]
FIRST_PLACE: Place = 0, 0, 0


class Summary(NamedTuple):
    """What a listing tells of a message."""

    topic_id: U64
    topic: str
    queue: U32
    id: str
    key: str | bytes | None
    tag: str | None


class NextAttempt(NamedTuple):
    offset: U64
    attempt: U32
    due_ms: U64
    behind: U64 | None  # The message at this offset is the first of its retry line.


class RetryRow(NamedTuple):
    place: Place  # This is its topic's id, its queue and its offset.
    message: Summary
    time_ms: U64
    next_attempt: NextAttempt


class DelayedRow(NamedTuple):
    place: Place  # This is its timer's name, and its index in the timer's batch.
    message: Summary
    due_ms: U64


class TransactionRow(NamedTuple):
    place: Place  # This is its time, its id and 0.
    message: Summary
    group: str | None  # It is None if the token may not see the group.
    checks: U32
    check_at_ms: U64


class Listing(Request):
    needs: ClassVar[Mapping[str, str]] = {"op": WAITING_WORK}
    cancellable = True
    topic_id: U64 | None = None  # None stands for all that the token may consume from.
    first: Place = FIRST_PLACE
    limit: Annotated[int, Field(ge=1, le=MAX_LISTED)] = MAX_LISTED


class ListingReply(WireModel):
    next: Place | None  # Go on from here. A reply may have this and no rows.
    damaged: U32  # So many records could not be read, and are left out.


class ListRetries(Listing):
    op = "list_retries"
    group: GroupName

    class Reply(ListingReply):
        rows: list[RetryRow]


class ListDelayed(Listing):
    op = "list_delayed"

    class Reply(ListingReply):
        rows: list[DelayedRow]


class ListTransactions(Listing):
    op = "list_transactions"

    class Reply(ListingReply):
        rows: list[TransactionRow]


class RetryNow(Request):
    """Make parked messages due: the `chosen` and those before them in their lines, or a page."""

    op = "retry_now"
    needs: ClassVar[Mapping[str, str]] = {"op": WAITING_WORK}
    group: GroupName
    topic_id: U64 | None = None  # None stands for all that the token may administer.
    first: Place = FIRST_PLACE
    chosen: Annotated[list[Place], Field(max_length=MAX_SETTLEMENTS)] | None = None

    class Reply(WireModel):
        count: U32  # So many of the chosen, or of the page, were parked.
        next: Place | None


class Dismiss(Request):
    """Dismiss the dead letters in these ranges of offsets, but for the resent. Safe to repeat."""

    op = "dismiss"
    needs: ClassVar[Mapping[str, str]] = {"op": WAITING_WORK}
    group: GroupName
    topic_id: U64  # This is the dead-letter topic.
    queue: U32
    spans: Annotated[list[tuple[U64, U64]], Field(max_length=MAX_SETTLEMENTS)]

    class Reply(WireModel):
        count: U64
        more: bool  # If so, send the request again.
