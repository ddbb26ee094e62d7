"""Checks the arguments of a send at the call, so that a bad message never spoils a batch."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple

from pydantic import BaseModel

from keelmq.client._time import UNIX_EPOCH
from keelmq.client._validate import (
    OVERHEAD_BYTES,
    Body,
    HeadersLike,
    Seconds,
    body_bytes,
    checked_created_at,
    checked_headers,
    checked_id,
    checked_key,
    checked_tag,
    delay_ms,
    send_timeout_s,
    whole_number,
)
from keelmq.protocol.batch import Columns, EncodedBatch, Headers, Key, encode_batch
from keelmq.protocol.compression import Codec
from keelmq.protocol.errors import InvalidArgument, MessageTooLarge
from keelmq.protocol.limits import (
    MAX_BATCH_BYTES,
    MAX_BATCH_MESSAGES,
    MAX_BODY_BYTES,
    MAX_DELAY_MS,
)
from keelmq.protocol.names import check_name
from keelmq.protocol.text import safe_repr

_MAX_KNOWN_TAGS = 1024
_MAX_KNOWN_NAMES = 1024
_MAX_KNOWN_NAME_LENGTH = 128
_NOT_LISTS_OF_BODIES = (str, bytes, bytearray, memoryview, Mapping, BaseModel)


class DeferralFields(NamedTuple):
    """Has the fields of the wire's `Deferral`, but is quicker to make and to compare."""

    delay_ms: int = 0
    at_ms: int = 0
    transaction: int = 0
    group: str | None = None
    check_after_ms: int = 0


class OutgoingMessage:
    """One valid message. Only its topic's name is unchecked, since a known topic's is valid."""

    # There is no __init__, which would cost a call for each message. The validator fills the slots.
    __slots__ = (
        "body",
        "created_ms",
        "deferral",
        "delay",
        "deliver_at",
        "headers",
        "id",
        "key",
        "queue_id",
        "size_bytes",
        "tag",
        "timeout_s",
        "topic",
    )

    topic: str
    body: bytes
    key: Key | None
    tag: str | None
    headers: Headers | None
    id: str | None
    created_ms: int | None
    queue_id: int | None
    deferral: DeferralFields | None
    # These two are kept as the caller gave them, for a `FailedMessage`.
    delay: Seconds | None
    deliver_at: datetime | None
    timeout_s: float
    size_bytes: int  # The message counts this much against the buffer.


@dataclass(slots=True)
class AtomicBatch:
    """The encoded messages of a `send_batch` or a transaction, which are stored all or none."""

    topic: str
    queue_id: int | None
    count: int
    columns: Columns
    encoded: EncodedBatch
    id_prefix: bytes
    deferral: DeferralFields | None
    timeout_s: float


class MessageValidator:
    """Turns a caller's arguments into messages. Any thread may use it.

    It owns `tag_costs`, which lists tags that it has found valid, each with what a message with
    that tag counts against the buffer beyond its body and key. Fast paths read that instead of
    checking a tag again. `header_costs` does the same for the names of headers.
    """

    def __init__(self, default_timeout_s: float, codec: Codec) -> None:
        self.tag_costs: dict[str | None, int] = {None: OVERHEAD_BYTES}
        self.header_costs: dict[str, int] = {}
        self._default_timeout_s = default_timeout_s
        self._codec = codec

    def validate(
        self,
        topic: str,
        body: Body,
        key: Key | None = None,
        tag: str | None = None,
        headers: HeadersLike | None = None,
        message_id: str | None = None,
        queue: int | None = None,
        delay: Seconds | None = None,
        deliver_at: datetime | None = None,
        timeout: Seconds | None = None,
        created_at: datetime | None = None,
    ) -> OutgoingMessage:
        if type(body) is not bytes or len(body) > MAX_BODY_BYTES:
            body = body_bytes(body)
        size_bytes = len(body) + OVERHEAD_BYTES
        copied_headers = None
        if key is not None:
            key, key_bytes = checked_key(key)
            size_bytes += key_bytes
        if tag is not None:
            tag, tag_bytes = checked_tag(tag)
            size_bytes += tag_bytes
            if len(self.tag_costs) < _MAX_KNOWN_TAGS:
                self.tag_costs[tag] = tag_bytes + OVERHEAD_BYTES
        if headers is not None:
            copied_headers, headers_bytes = checked_headers(headers)
            size_bytes += headers_bytes
            self._learn_names(copied_headers or {})
        if message_id is not None:
            message_id, id_bytes = checked_id(message_id)
            size_bytes += id_bytes
        created_ms = None
        if created_at is not None:
            created_ms, created_bytes = checked_created_at(created_at)
            size_bytes += created_bytes
        if queue is not None and (type(queue) is not int or queue < 0):
            queue = whole_number(queue, "queue")

        message = OutgoingMessage()
        message.topic = topic
        message.body = body
        message.key = key
        message.tag = tag
        message.headers = copied_headers
        message.id = message_id
        message.created_ms = created_ms
        message.queue_id = queue
        message.size_bytes = size_bytes
        message.timeout_s = self._default_timeout_s if timeout is None else send_timeout_s(timeout)
        message.delay = delay
        message.deliver_at = deliver_at
        message.deferral = (
            None if delay is None and deliver_at is None else _deferral(delay, deliver_at)
        )
        return message

    def _learn_names(self, headers: Headers) -> None:
        costs = self.header_costs
        for name in headers:
            is_new = name not in costs and len(costs) < _MAX_KNOWN_NAMES
            if is_new and len(name) <= _MAX_KNOWN_NAME_LENGTH:
                costs[name] = len(name.encode()) + OVERHEAD_BYTES

    def encode_atomic_batch(
        self,
        topic: str,
        bodies: object,
        *,
        keys: object,
        tags: object,
        headers: object,
        ids: object,
        created: object,
        queue: int | None,
        delay: Seconds | None,
        deliver_at: datetime | None,
        timeout: Seconds | None,
        id_prefix: bytes,
    ) -> AtomicBatch | None:
        """Return None if there are no bodies. Plain bytes cost no Python statement each."""
        topic = check_name(topic, "topic name")
        if queue is not None:
            queue = whole_number(queue, "queue")
        timeout_s = self._default_timeout_s if timeout is None else send_timeout_s(timeout)
        deferral = _deferral(delay, deliver_at)
        listed = _listed_bodies(bodies)
        if not listed:
            return None
        count = len(listed)
        if isinstance(ids, str) and count > 1:
            raise InvalidArgument(
                "one id cannot name several messages: give a list with one for each"
            )
        columns = Columns(
            _column(keys, count, "key", checked_key),
            _column(tags, count, "tag", checked_tag),
            _column(headers, count, "headers", checked_headers),
            _column(ids, count, "id", checked_id),
            _column(created, count, "created_at", checked_created_at),
        )
        encoded = encode_batch(listed, id_prefix, columns, self._codec)
        return AtomicBatch(topic, queue, count, columns, encoded, id_prefix, deferral, timeout_s)


def _deferral(delay: object, deliver_at: object) -> DeferralFields | None:
    if deliver_at is None:
        duration_ms = 0 if delay is None else delay_ms(delay, "delay")
        return DeferralFields(duration_ms) if duration_ms else None
    if delay is not None:
        raise InvalidArgument("give delay or deliver_at, not both")
    if not isinstance(deliver_at, datetime):
        raise InvalidArgument(
            f"deliver_at is {safe_repr(deliver_at)}: give a datetime, or use delay"
        )
    if deliver_at.utcoffset() is None:
        raise InvalidArgument("deliver_at has no time zone: give one, as in datetime.now(UTC)")
    at_ms = -((UNIX_EPOCH - deliver_at) // timedelta(milliseconds=1))  # This rounds up.
    if at_ms > time.time() * 1000 + MAX_DELAY_MS:
        raise InvalidArgument(f"deliver_at is {deliver_at.isoformat()}: give at most a year ahead")
    return DeferralFields(at_ms=max(1, at_ms))


def _listed_bodies(bodies: object) -> list[bytes]:
    if isinstance(bodies, _NOT_LISTS_OF_BODIES) or not isinstance(bodies, Iterable):
        raise InvalidArgument(
            f"bodies is a {type(bodies).__name__}: give a list of bodies, or use send for one"
        )
    listed = list(islice(bodies, MAX_BATCH_MESSAGES + 1))
    if len(listed) > MAX_BATCH_MESSAGES:
        raise MessageTooLarge(
            f"a batch may have {MAX_BATCH_MESSAGES} messages, so send smaller batches"
        )
    if set(map(type, listed)) == {bytes} and max(map(len, listed)) <= MAX_BODY_BYTES:
        _check_batch_bytes(sum(map(len, listed)))
        return listed
    encoded = []
    size_bytes = 0
    for body in map(body_bytes, listed):
        size_bytes += len(body)
        _check_batch_bytes(size_bytes)
        encoded.append(body)
    return encoded


def _check_batch_bytes(size_bytes: int) -> None:
    """Refuse a batch as soon as a part of it is too large, before encoding copies all of it."""
    if size_bytes > MAX_BATCH_BYTES:
        raise MessageTooLarge(
            f"a batch takes at least {size_bytes} bytes before compression; the limit is "
            f"{MAX_BATCH_BYTES}, so send smaller batches"
        )


def _column(
    values: object, count: int, name: str, checked: Callable[[object], tuple[Any, int]]
) -> Any:
    """Check one value for all messages, or a list with one for each."""
    if values is None:
        return None
    if not isinstance(values, list | tuple):
        value, _size_bytes = checked(values)
        return value
    if len(values) != count:
        raise InvalidArgument(
            f"{name} lists {len(values)} values for {count} bodies: give one for each, or a "
            "single value for all"
        )
    column = []
    column_bytes = 0
    for value in values:
        if value is not None:
            value, size_bytes = checked(value)
            column_bytes += size_bytes
            if isinstance(value, dict):
                column_bytes -= OVERHEAD_BYTES * len(value)  # Only the buffer counts that.
        column.append(value)
    if column.count(column[0]) < count:  # Equal values are stored once.
        _check_batch_bytes(column_bytes)
    return column
