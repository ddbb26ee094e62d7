"""Checks arguments at the call, so that a bad message never spoils a batch."""

import math
from collections.abc import Mapping
from datetime import datetime, timedelta
from itertools import starmap
from typing import Any, Literal

from pydantic import BaseModel

from keelmq.client._time import MILLISECOND, UNIX_EPOCH, as_time_ms
from keelmq.protocol.batch import Headers, Key
from keelmq.protocol.errors import InvalidArgument, MessageTooLarge
from keelmq.protocol.limits import (
    MAX_BODY_BYTES,
    MAX_DELAY_MS,
    MAX_HEADERS,
    MAX_HEADERS_BYTES,
    MAX_ID_BYTES,
    MAX_KEY_BYTES,
    MAX_SEND_TIMEOUT_S,
    MAX_TAG_BYTES,
)
from keelmq.protocol.text import plain_text, safe_repr
from keelmq.protocol.units import DURATION_RANGE, parse_duration, parse_size

Seconds = float | timedelta
Start = Literal["earliest", "latest"] | int  # An int is a time in ms.
Body = bytes | bytearray | memoryview | str | BaseModel
HeadersLike = Mapping[str, str | bytes]

# A message, and each of its headers, counts this much against a buffer on top of its bytes.
OVERHEAD_BYTES = 64

_MAX_INT = (1 << 63) - 1
_PACKED_TIME_BYTES = 9


def seconds(value: object, what: str) -> float:
    try:
        return parse_duration(value)
    except InvalidArgument:
        raise InvalidArgument(
            f"{what} is {safe_repr(value)}: give a timedelta, or {DURATION_RANGE}"
        ) from None


def send_timeout_s(value: object) -> float:
    timeout_s = seconds(value, "timeout")
    if not 0 < timeout_s <= MAX_SEND_TIMEOUT_S:
        raise InvalidArgument(
            f"timeout is {timeout_s:g} s: give more than 0 and at most {MAX_SEND_TIMEOUT_S}"
        )
    return timeout_s


def delay_ms(duration: object, what: str) -> int:
    duration_ms = seconds(duration, what) * 1000
    if duration_ms > MAX_DELAY_MS:
        raise InvalidArgument(f"{what} is {safe_repr(duration)}: give at most a year")
    return math.ceil(duration_ms)


def checked_start(start: object, what: str) -> Start:
    if isinstance(start, datetime):
        if start.utcoffset() is None:
            raise InvalidArgument(f"{what} has no time zone: give one, as in datetime.now(UTC)")
        return as_time_ms(start)
    if isinstance(start, str) and start in ("earliest", "latest"):
        return "earliest" if start == "earliest" else "latest"
    raise InvalidArgument(f"{what} is {safe_repr(start)}: give 'earliest', 'latest' or a datetime")


def size_bytes(value: object, what: str) -> int:
    return whole_number(parse_size(value) if isinstance(value, str) else value, what, least=1)


def whole_number(value: object, what: str, least: int = 0, most: int = _MAX_INT) -> int:
    if isinstance(value, int) and not isinstance(value, bool) and least <= value <= most:
        return int(value)
    span = f"from {least} up" if most == _MAX_INT else f"from {least} to {most}"
    raise InvalidArgument(f"{what} is {safe_repr(value)}: give a whole number {span}")


def checked_bool(value: object, what: str) -> bool:
    """Accept only a real bool, so that the text "false" cannot force anything."""
    if not isinstance(value, bool):
        raise InvalidArgument(f"{what} is {safe_repr(value)}: give True or False")
    return value


def utf8(text: str, what: str) -> bytes:
    try:
        return str.encode(text)
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"{what} has a lone surrogate at index {error.start}, which UTF-8 cannot hold: "
            "remove it, or encode the text yourself where bytes are allowed"
        ) from None


def body_bytes(body: object) -> bytes:
    if isinstance(body, str):
        encoded = _bounded_utf8(body, MAX_BODY_BYTES, "the body")
    elif isinstance(body, bytes | bytearray | memoryview):
        size = body.nbytes if isinstance(body, memoryview) else len(body)
        _check_length(size, MAX_BODY_BYTES, "the body")
        encoded = bytes(body)
    elif isinstance(body, BaseModel):
        try:
            encoded = body.model_dump_json(by_alias=True).encode()
        except ValueError as error:
            raise InvalidArgument(f"the body cannot be written as JSON: {error}") from None
    else:
        raise InvalidArgument(
            f"a body is bytes, str or a pydantic model, not {type(body).__name__}: encode it "
            "first, as with json.dumps"
        )
    _check_length(len(encoded), MAX_BODY_BYTES, "the body")
    return encoded


# Each of the checks below returns the value to send, and the bytes that it counts for.


def checked_key(key: object) -> tuple[Key, int]:
    if not isinstance(key, str | bytes):
        raise InvalidArgument(f"a key is str or bytes, not {type(key).__name__}: use str(key)")
    size = len(_bounded_utf8(key, MAX_KEY_BYTES, "the key") if isinstance(key, str) else key)
    _check_length(size, MAX_KEY_BYTES, "the key")
    return key if type(key) is str else _plain(key), size


def checked_tag(tag: object) -> tuple[str, int]:
    return _checked_text(tag, MAX_TAG_BYTES, "the tag")


def checked_id(message_id: object) -> tuple[str, int]:
    if message_id == "":
        raise InvalidArgument("the id is empty: leave it out to have one made")
    return _checked_text(message_id, MAX_ID_BYTES, "the id")


def checked_created_at(time: object) -> tuple[int, int]:
    """The value to send is in milliseconds, rounded down."""
    if not isinstance(time, datetime):
        raise InvalidArgument(
            f"created_at is {safe_repr(time)}: give a datetime, as in datetime.now(UTC)"
        )
    if time.utcoffset() is None:
        raise InvalidArgument("created_at has no time zone: give one, as in datetime.now(UTC)")
    time_ms = (time - UNIX_EPOCH) // MILLISECOND
    if time_ms < 0:
        raise InvalidArgument(f"created_at is {time.isoformat()}: give a time from 1970 on, in UTC")
    return time_ms, _PACKED_TIME_BYTES


def checked_headers(headers: object) -> tuple[Headers | None, int]:
    """Return a copy, so that the caller is free to change its own."""
    # Most messages of a service come through here, so the usual case makes no further call.
    if type(headers) is not dict or len(headers) > MAX_HEADERS:
        headers = _headers_dict(headers)
    copied = headers.copy()
    size = 0
    for name in copied:
        value = copied[name]
        if type(name) is str and type(value) is str and name.isascii() and value.isascii():
            size += len(name) + len(value)
        elif type(name) is str and (type(value) is bytes or type(value) is str):
            size += _header_bytes(name, "a header's name") + _header_bytes(
                value, "a header's value"
            )
        else:
            return checked_headers(dict(starmap(_plain_header, copied.items())))
    if size > MAX_HEADERS_BYTES:
        raise _too_large(size, MAX_HEADERS_BYTES, "the set of headers")
    return copied or None, size + OVERHEAD_BYTES * len(copied)


def checked_reason(reason: object) -> str:
    return plain_text(reason if isinstance(reason, str) else str(reason))


def _headers_dict(headers: object) -> dict[Any, Any]:
    if not isinstance(headers, Mapping):
        raise InvalidArgument(f"headers are a dict, not {type(headers).__name__}")
    if len(headers) > MAX_HEADERS:
        raise MessageTooLarge(f"there are {len(headers)} headers; the limit is {MAX_HEADERS}")
    return dict(headers)


def _header_bytes(part: str | bytes, what: str) -> int:
    return len(part if isinstance(part, bytes) else _bounded_utf8(part, MAX_HEADERS_BYTES, what))


def _plain_header(name: object, value: object) -> tuple[str, str | bytes]:
    if not isinstance(name, str) or not isinstance(value, str | bytes):
        raise InvalidArgument(
            f"header {safe_repr(name)} is {safe_repr(value)}: names are str, and values str or "
            "bytes"
        )
    return plain_text(name), _plain(value)


def _plain(value: str | bytes) -> str | bytes:
    """Take an enum, or another subclass of `str` or `bytes`, by its value."""
    return plain_text(value) if isinstance(value, str) else bytes.__bytes__(value)


def _checked_text(text: object, limit_bytes: int, what: str) -> tuple[str, int]:
    if not isinstance(text, str):
        raise InvalidArgument(f"{what} must be a str, not {type(text).__name__}")
    size = len(_bounded_utf8(text, limit_bytes, what))
    _check_length(size, limit_bytes, what)
    return text if type(text) is str else plain_text(text), size


def _bounded_utf8(text: str, limit_bytes: int, what: str) -> bytes:
    """Refuse a text that is surely too long, before encoding makes a copy of it."""
    if len(text) > limit_bytes:
        raise _too_large(len(text) if text.isascii() else f"over {len(text)}", limit_bytes, what)
    return utf8(text, what)


def _check_length(size: int, limit_bytes: int, what: str) -> None:
    if size > limit_bytes:
        raise _too_large(size, limit_bytes, what)


def _too_large(size: int | str, limit_bytes: int, what: str) -> MessageTooLarge:
    return MessageTooLarge(f"{what} has {size} bytes; the limit is {limit_bytes}")
