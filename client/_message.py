"""What a consumer hands out: `Message` and `Batch`.

Only this module touches a message's private `_origin`. The rest of the SDK uses the functions here.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import repeat, starmap
from typing import Any, TypeVar

from pydantic import BaseModel

from keelmq.client._time import as_nearest_time, as_time
from keelmq.protocol.batch import (
    ID_PREFIX_BYTES,
    Columns,
    EncodedBatch,
    Headers,
    Key,
    decode_batch,
    default_id,
    encode_batch,
)

ModelT = TypeVar("ModelT", bound=BaseModel)

_NO_TIMESTAMP = -1  # A Kafka producer says by this that its record has no time.


def cell(column: object, index: int) -> Any:
    """Return one message's value from a column, which is a list or one value for all."""
    return column[index] if isinstance(column, list) else column


@dataclass(slots=True)
class Origin:
    """What the messages of one stored batch share, or of a run of batches with one message each.

    A run's `time_ms` and `id_prefix` are lists, with an item for each message.
    """

    topic: str
    queue: int
    first_offset: int
    time_ms: list[int] | int
    id_prefix: list[bytes] | bytes
    # These six are the batch's `Columns`. Slots are quicker to read than a tuple's fields.
    keys: list[Key | None] | Key | None
    tags: list[str | None] | str | None
    headers: list[Headers | None] | Headers | None
    ids: list[str | None] | str | None
    created: list[int | None] | int | None
    kafka: list[bytes | None] | bytes | None
    epoch: int = 0
    attempt: int = 1


class Message:
    """One message. All but `body` and `offset` is looked up in its batch when asked for."""

    # There is no __init__, because filling the slots directly takes half the time. Likewise the
    # properties that are read for every message do without a call to `cell`.
    __slots__ = ("_origin", "body", "offset")

    body: bytes
    offset: int
    _origin: Origin

    @property
    def topic(self) -> str:
        return self._origin.topic

    @property
    def queue(self) -> int:
        return self._origin.queue

    @property
    def key(self) -> Key | None:
        """As it was sent: str or bytes."""
        origin = self._origin
        keys = origin.keys
        return keys[self.offset - origin.first_offset] if isinstance(keys, list) else keys

    @property
    def tag(self) -> str | None:
        origin = self._origin
        tags = origin.tags
        return tags[self.offset - origin.first_offset] if isinstance(tags, list) else tags

    @property
    def headers(self) -> Headers:
        """A new dict each time, empty if there are none."""
        origin = self._origin
        headers = origin.headers
        if isinstance(headers, list):
            headers = headers[self.offset - origin.first_offset]
        return headers.copy() if headers else {}

    @property
    def id(self) -> str:
        origin = self._origin
        index = self.offset - origin.first_offset
        if given := cell(origin.ids, index):
            return str(given)
        prefix = origin.id_prefix
        return (
            default_id(prefix[index], 0) if isinstance(prefix, list) else default_id(prefix, index)
        )

    @property
    def timestamp(self) -> datetime:
        """When the broker stored it, by the broker's clock."""
        return as_time(time_ms_of(self))

    @property
    def created_at(self) -> datetime:
        """The time that its producer gave it, or else `timestamp`."""
        return given_time_of(self) or self.timestamp

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1. Only a handler's failures count, and not crashes."""
        return self._origin.attempt

    def text(self) -> str:
        """The body as UTF-8."""
        return self.body.decode()

    def decode(self, model: type[ModelT]) -> ModelT:
        """The body as JSON, validated by a pydantic model."""
        return model.model_validate_json(self.body)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only this message's part of its batch."""
        index = self.offset - self._origin.first_offset
        origin = replace(
            self._origin,
            first_offset=self.offset,
            time_ms=time_ms_of(self),
            id_prefix=b"",
            keys=self.key,
            tags=self.tag,
            headers=self.headers,
            ids=self.id,
            created=cell(self._origin.created, index),
            kafka=cell(self._origin.kafka, index),
        )
        return message_of, (self.body, self.offset, origin)

    def __repr__(self) -> str:
        body = repr(self.body[:40]) + ("..." if len(self.body) > 40 else "")
        return (
            f"Message(topic={self.topic!r}, queue={self.queue}, offset={self.offset}, "
            f"key={self.key!r}, tag={self.tag!r}, body={body})"
        )


def origin_of(message: Message) -> Origin:
    return message._origin


def time_ms_of(message: Message) -> int:
    origin = message._origin
    time_ms: int = cell(origin.time_ms, message.offset - origin.first_offset)
    return time_ms


def given_time_of(message: Message) -> datetime | None:
    """Return the time that the message's producer gave it, if any."""
    origin = message._origin
    created_ms = cell(origin.created, message.offset - origin.first_offset)
    return None if created_ms in (None, _NO_TIMESTAMP) else as_nearest_time(created_ms)


def message_of(body: bytes, offset: int, origin: Origin) -> Message:
    message = Message()
    message.body = body
    message.offset = offset
    message._origin = origin
    return message


def iter_messages(
    bodies: Iterable[bytes], offsets: Iterable[int], origins: Iterable[Origin]
) -> Iterator[Message]:
    """Make messages one at a time. Resuming a generator costs less than calling a function."""
    for body, offset, origin in zip(bodies, offsets, origins):  # noqa: B905
        message = Message()
        message.body = body
        message.offset = offset
        message._origin = origin
        yield message


def messages_of(bodies: list[bytes], offsets: Sequence[int], origin: Origin) -> list[Message]:
    """Make a list of one batch's messages. This is the inner loop of `poll`."""
    messages: list[Message] = list(starmap(Message, repeat((), len(bodies))))
    message: Message
    for message, message.body, message.offset in zip(messages, bodies, offsets):  # noqa: B905
        message._origin = origin
    return messages


def single_message(
    batch: memoryview, topic: str, queue: int, offset: int, time_ms: int, attempt: int
) -> Message:
    """Decode a pending message, which comes as a batch of one."""
    head, columns, bodies = decode_batch(batch)
    origin = Origin(topic, queue, offset, time_ms, head.id_prefix, *columns, attempt=attempt)
    return message_of(bodies[0], offset, origin)


def encode_single(message: Message, headers: Headers) -> EncodedBatch:
    """Encode a message as a batch of one, with other headers."""
    origin = message._origin
    index = message.offset - origin.first_offset
    columns = Columns(
        message.key,
        message.tag,
        headers or None,
        message.id,
        cell(origin.created, index),
        cell(origin.kafka, index),
    )
    return encode_batch([message.body], bytes(ID_PREFIX_BYTES), columns)


@dataclass(frozen=True, slots=True)
class Batch:
    """Bodies from one queue, in order. `next_offset` is where to go on after them."""

    topic: str
    queue: int
    next_offset: int
    bodies: list[bytes] = field(repr=False)
