"""What a shared consumer knows of each message that it was given."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Self

from keelmq.client._message import Message, Origin
from keelmq.protocol.batch import decode_batch
from keelmq.protocol.commands.share import Leased, Span
from keelmq.protocol.errors import InvalidArgument, KeelError
from keelmq.protocol.limits import MAX_REASON_CHARACTERS
from keelmq.protocol.ranges import runs_of
from keelmq.protocol.text import safe_repr


class Verdict(Enum):
    DONE = auto()
    RETURNED = auto()  # This counts as no attempt.


class Failed(NamedTuple):
    delay_ms: int | None  # None makes it a dead letter.
    reason: str
    traceback: str = ""

    @classmethod
    def of(cls, delay_ms: int | None, reason: str) -> Self:
        """Only a dead letter keeps its reason."""
        text = "" if delay_ms is not None else reason.encode(errors="backslashreplace").decode()
        return cls(delay_ms, text[:MAX_REASON_CHARACTERS])


class Delivery(NamedTuple):
    """What the leases of one batch have in common."""

    session: object
    topic_id: int
    queue: int
    generation: int
    epoch: int
    attempt: int


@dataclass(eq=False, slots=True)
class Lease:
    """It is held until it has a `verdict`, and has `ended` once the broker has answered that.

    It may also end at any time with an `error`, when it turns out to have gone to another member.
    Only its session writes it, but for `begun` and `unreported`.
    """

    delivery: Delivery
    offset: int
    begun: bool
    must_announce: bool  # If so, the broker must know that it has begun before it may.
    unreported: bool = False  # It has begun, and the broker does not know that yet.
    verdict: Verdict | Failed | None = None
    may_be_stored: bool = False  # This is true once the verdict may have reached the broker.
    ended: bool = False
    error: KeelError | None = None
    on_end: asyncio.Future[None] | None = None  # It is made only if somebody waits.

    @property
    def place(self) -> tuple[int, int, int, int]:
        delivery = self.delivery
        return delivery.topic_id, delivery.queue, delivery.generation, self.offset


class LeasedMessage(Message):
    __slots__ = ("_lease",)

    _lease: Lease


def leased_messages(
    session: object, topic: str, leased: Leased, epoch: int, batch: memoryview, *, begun: bool
) -> Iterator[Message]:
    head, columns, bodies = decode_batch(batch)
    topic_id, queue, generation, first, attempt, time_ms, _size, announce = leased
    origin = Origin(topic, queue, first, time_ms, head.id_prefix, *columns, epoch, attempt)
    delivery = Delivery(session, topic_id, queue, generation, epoch, attempt)
    for offset, body in enumerate(bodies, first):
        message = LeasedMessage()
        message.body = body
        message.offset = offset
        message._origin = origin
        message._lease = Lease(delivery, offset, begun, announce)
        yield message


def lease_of(message: object) -> Lease:
    if type(message) is not LeasedMessage:
        raise InvalidArgument(
            f"{safe_repr(message)} has no lease: give the very message that `receive` returned"
        )
    return message._lease


def spans_by_delivery(leases: Iterable[Lease]) -> Iterator[tuple[Delivery, Span]]:
    offsets: dict[Delivery, set[int]] = {}
    for lease in leases:
        offsets.setdefault(lease.delivery, set()).add(lease.offset)
    for delivery, some in offsets.items():
        for first, end in runs_of(some):
            yield delivery, Span(delivery.topic_id, delivery.queue, delivery.generation, first, end)


def spans_of(leases: Iterable[Lease]) -> list[Span]:
    return [span for _delivery, span in spans_by_delivery(leases)]


def places_in(spans: Iterable[Span]) -> set[tuple[int, int, int, int]]:
    return {
        (topic_id, queue, generation, offset)
        for topic_id, queue, generation, first, end in spans
        for offset in range(first, end)
    }
