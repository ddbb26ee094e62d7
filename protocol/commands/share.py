"""Commands of shared groups, whose members lease single messages from any queue.

A lease belongs to a member, and a member to a connection. A queue's *generation* changes at each
reset, which fences the leases from before it.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from keelmq.protocol.commands.pending import Delay
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.features import SHARED_GROUPS
from keelmq.protocol.limits import (
    MAX_GROUP_TAGS,
    MAX_GROUP_TOPICS,
    MAX_LEASES,
    MAX_PULL_WAIT_MS,
    MAX_REASON_CHARACTERS,
    MAX_RECEIVE_MESSAGES,
    MAX_SESSION_TIMEOUT_MS,
    MAX_SETTLEMENTS,
    MAX_TRACEBACK_CHARACTERS,
    MIN_SESSION_TIMEOUT_MS,
)
from keelmq.protocol.names import GroupName
from keelmq.protocol.wire_model import U32, U64, Failure, Request, ShortText, WireModel


class Span(NamedTuple):
    """The messages from `first` up to, but not including, `end`."""

    topic_id: U64
    queue: U32
    generation: U64
    first: U64
    end: U64

    @property
    def key(self) -> QueueKey:
        return self.topic_id, self.queue


Spans = Annotated[list[Span], Field(max_length=MAX_LEASES)]


def _check_size(spans: Iterable[Span]) -> None:
    if sum(max(0, span.end - span.first) for span in spans) > MAX_LEASES:
        raise ValueError(f"the spans may cover {MAX_LEASES} messages")


class RankedTopic(NamedTuple):
    topic_id: U64
    start_below: U32  # `start` applies to the queues below this one. Later ones are read whole.
    rank: U32  # A topic is served only while those of lower ranks have nothing ready.


class LeaseClaim(NamedTuple):
    """Leases that a member held before it joined again."""

    span: Span
    epoch: U64  # They were received in this epoch.
    attempt: U32
    begun: bool


class JoinShare(Request):
    """Become a member until this connection closes. To join again keeps only what is claimed."""

    op = "join_share"
    needs: ClassVar[Mapping[str, str]] = {"op": SHARED_GROUPS}
    group: GroupName
    member_id: U64
    topics: Annotated[list[RankedTopic], Field(max_length=MAX_GROUP_TOPICS)]
    tags: Annotated[list[ShortText], Field(max_length=MAX_GROUP_TAGS)] | None = None
    start: Literal["earliest", "latest"] | U64 = "earliest"  # A number is a time in ms.
    lease_ms: Annotated[int, Field(ge=MIN_SESSION_TIMEOUT_MS, le=MAX_SESSION_TIMEOUT_MS)]
    max_attempts: U32  # With 0, no message becomes a dead letter by killing this member.
    claims: Annotated[list[LeaseClaim], Field(max_length=MAX_LEASES)] = Field(default=[])

    def model_post_init(self, context: object, /) -> None:
        _check_size(claim.span for claim in self.claims)

    class Reply(WireModel):
        # The claims in none of these lists stand.
        finished: list[Span]  # Somebody has acknowledged or dead-lettered these.
        failed: list[Span]  # Somebody has nacked the claimed attempt at these.
        lost: list[Span]
        time_ms: U64  # This is the time that "latest" has meant.


class Leased(NamedTuple):
    """Describes the next `size` bytes of the payload: a batch, whose first message has `offset`."""

    topic_id: U64
    queue: U32
    generation: U64
    offset: U64
    attempt: U32
    time_ms: U64
    size: U32
    announce: bool  # The member must name these as `begun`, and be answered, before it begins one.


class Receive(Request):
    """Lease messages, waiting up to `wait_ms` for there to be any."""

    op = "receive"
    cancellable = True
    needs: ClassVar[Mapping[str, str]] = {"op": SHARED_GROUPS}
    max_messages: Annotated[int, Field(ge=1, le=MAX_RECEIVE_MESSAGES)]
    wait_ms: Annotated[int, Field(ge=0, le=MAX_PULL_WAIT_MS)]
    max_rank: U32 | None = None
    ahead: bool = False  # If so, they count as begun only once the member says so.

    class Reply(WireModel):
        epoch: U64
        batches: list[Leased]
        warnings: list[str] = Field(default=[])  # These tell of messages that cannot be had.


class UpdateLeases(Request):
    """Renew all of the member's leases. Answered when what it changes is committed."""

    op = "update_leases"
    needs: ClassVar[Mapping[str, str]] = {"op": SHARED_GROUPS}
    done: Spans = Field(default=[])
    returned: Spans = Field(default=[])  # These go to another member, and count as no attempt.
    begun: Spans = Field(default=[])

    def model_post_init(self, context: object, /) -> None:
        _check_size([*self.done, *self.returned, *self.begun])

    class Reply(WireModel):
        lost: list[Span]  # The member did not hold these.


class FailedAttempt(NamedTuple):
    topic_id: U64
    queue: U32
    generation: U64
    offset: U64
    attempt: U32
    delay_ms: Delay | None  # None makes it a dead letter.
    reason: Annotated[str, Field(max_length=MAX_REASON_CHARACTERS)]
    traceback: Annotated[str, Field(max_length=MAX_TRACEBACK_CHARACTERS)] = ""

    @property
    def key(self) -> QueueKey:
        return self.topic_id, self.queue


class Nack(Request):
    """Park or dead-letter leased messages, which ends their leases."""

    op = "nack"
    needs: ClassVar[Mapping[str, str]] = {"op": SHARED_GROUPS}
    failures: Annotated[list[FailedAttempt], Field(min_length=1, max_length=MAX_SETTLEMENTS)]

    class Reply(WireModel):
        results: list[Failure | None]


class LeaveShare(Request):
    """Return all of the member's leases, which counts as no attempt."""

    op = "leave_share"
    needs: ClassVar[Mapping[str, str]] = {"op": SHARED_GROUPS}

    class Reply(WireModel):
        pass
