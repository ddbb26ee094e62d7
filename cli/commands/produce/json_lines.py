"""Turns lines of JSON into arguments of `enqueue`: those of `keelmq consume`, and those of kcat.

Nothing is lost silently. An unknown field is an error, and what a message cannot hold is a warning.
"""

import json
from base64 import b64decode
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from keelmq.cli.output import say
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.limits import MAX_BODY_BYTES
from keelmq.protocol.text import safe_repr
from keelmq.protocol.units import MIB

# A byte takes up to six characters, as in \u0000. The other fields then take under half a MiB.
MAX_JSON_LINE_BYTES = 6 * MAX_BODY_BYTES + 1 * MIB

_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NO_TIMESTAMP = -1  # A Kafka producer says by this that its record has no time.

Arguments = dict[str, Any]
Warn = Callable[[str], None]


def _text_or_base64(value: object) -> str | bytes:
    if isinstance(value, str):
        return value
    if not isinstance(value, dict) or value.keys() != {"base64"}:
        raise ValueError('give a string, or {"base64": "..."} for bytes')
    try:
        return b64decode(value["base64"], validate=True)
    except (TypeError, ValueError):
        raise ValueError("it is not valid base64") from None


def _aware_time(value: object) -> datetime:
    # pydantic's own type would take "20260131" for a count of seconds.
    if isinstance(value, str):
        with suppress(ValueError):
            if (time := datetime.fromisoformat(value)).tzinfo is not None:
                return time
    raise ValueError('give a time with its zone, such as "2026-01-31T09:00Z"')


def _original_bytes(value: object) -> bytes:
    if not isinstance(value, str):
        raise ValueError("give a string or null")
    return value.encode(errors="surrogateescape")


_Content = Annotated[str | bytes, PlainValidator(_text_or_base64)]
_KcatBytes = Annotated[bytes, PlainValidator(_original_bytes)]
_Time = Annotated[datetime, PlainValidator(_aware_time)]
_Queue = Annotated[int, Field(ge=0)]


class KeelLine(BaseModel):
    """A line of `keelmq consume --json`."""

    model_config = ConfigDict(extra="forbid", strict=True)

    body: _Content
    key: _Content | None = None
    tag: str | None = None
    headers: dict[str, _Content] | None = None
    id: str | None = None
    created_at: _Time | None = None
    timestamp: _Time | None = None
    queue: _Queue | None = None
    topic: str | None = None
    offset: int | None = None

    @classmethod
    def parse(cls, line: bytes) -> Self:
        return cls.model_validate_json(line)

    def arguments(self, warn: Warn) -> Arguments:
        return {
            "body": self.body,
            "key": self.key,
            "tag": self.tag,
            "headers": self.headers,
            "id": self.id,
            "created_at": self.created_at or self.timestamp,  # The first release has only that.
        }


class KcatLine(BaseModel):
    """A line of `kcat -C -J`."""

    model_config = ConfigDict(extra="forbid", strict=True)

    payload: _KcatBytes | None
    key: _KcatBytes | None = None
    headers: list[_KcatBytes | None] | None = None  # Names and values alternate.
    ts: int = _NO_TIMESTAMP
    queue: _Queue = Field(alias="partition")
    topic: str | None = None
    offset: int | None = None
    tstype: str | None = None
    broker: int | None = None

    @classmethod
    def parse(cls, line: bytes) -> Self:
        # kcat writes bytes that are not UTF-8 as they are, which pydantic's parser would refuse.
        try:
            fields = json.loads(line.decode(errors="surrogateescape"))
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(_not_json(error)) from None
        return cls.model_validate(fields)

    def arguments(self, warn: Warn) -> Arguments:
        if self.payload is None:
            warn("a null payload is sent as an empty body")
        return {
            "body": self.payload or b"",
            "key": self.key,
            "headers": self._headers(warn),
            "created_at": self._created_at(warn),
        }

    def _headers(self, warn: Warn) -> dict[str, bytes]:
        items = self.headers or []
        if len(items) % 2 or None in items[::2]:
            raise InvalidArgument("field 'headers': give a name and then a value for each")
        headers = {}
        for raw_name, value in zip(items[::2], items[1::2], strict=True):
            try:
                name = (raw_name or b"").decode()
            except UnicodeDecodeError:
                raise InvalidArgument(
                    f"field 'headers': the name {safe_repr(raw_name)} is not UTF-8"
                ) from None
            if name in headers:
                warn("a repeated header is sent with only its last value")
            if value is None:
                warn("a null header is sent with an empty value")
            headers[name] = value or b""
        return headers

    def _created_at(self, warn: Warn) -> datetime | None:
        if self.ts >= 0:
            with suppress(OverflowError):
                return _UNIX_EPOCH + timedelta(milliseconds=self.ts)
        if self.ts != _NO_TIMESTAMP:
            warn("a ts outside the years 1970 to 9999 is left out")
        return None


class LineDecoder:
    """Decodes the lines of one input. It gives each warning only at the first line that has it."""

    def __init__(
        self, model: type[KeelLine | KcatLine], overrides: Arguments, *, keep_queues: bool
    ) -> None:
        self._model = model
        self._overrides = overrides
        self._keep_queues = keep_queues
        self._warned: set[str] = set()

    def decode(self, line: bytes, number: int) -> Arguments | None:
        """Return None for a blank line. An error does not name the line."""
        line = line.removeprefix(BOM_UTF8)  # Files that were joined each bring their own.
        if not line or line.isspace():
            return None
        if line.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            raise InvalidArgument("the input looks like UTF-16: convert it to UTF-8")
        try:
            parsed = self._model.parse(line)
        except ValidationError as error:
            raise InvalidArgument(self._describe(error)) from None
        own = parsed.arguments(lambda warning: self._warn(warning, number))
        arguments = own | self._overrides
        if own["headers"] and "headers" in self._overrides:
            arguments["headers"] = own["headers"] | self._overrides["headers"]
        if self._keep_queues:
            if parsed.queue is None:
                raise InvalidArgument("field 'queue' is missing, and --keep-queues needs it")
            arguments["queue"] = parsed.queue
        return arguments

    def _warn(self, warning: str, number: int) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            say(f"warning: line {number}: {warning}, here and in any later line")

    def _describe(self, error: ValidationError) -> str:
        problems = error.errors()
        unknown = [it["loc"][0] for it in problems if it["type"] == "extra_forbidden"]
        if "payload" in unknown and "partition" in unknown:
            return "field 'payload' is unknown: for kcat's lines give --kcat instead of --json"
        # A misspelt field is also a missing one, but its own name is the better clue.
        if unknown:
            names = [field.alias or name for name, field in self._model.model_fields.items()]
            return f"field {safe_repr(unknown[0])} is unknown: use only {', '.join(names)}"
        problem = problems[0]
        if problem["type"] == "json_invalid":
            return _not_json(problem["ctx"]["error"])
        if not problem["loc"]:
            return "it is not a JSON object with the fields of a message"
        name = safe_repr(".".join(map(str, problem["loc"])))
        if problem["type"] == "missing":
            return f"field {name} is missing"
        reason = problem["msg"].removeprefix("Value error, ")
        return f"field {name}: {reason[0].lower()}{reason[1:]}"


def _not_json(cause: object) -> str:
    # The parser has seen only this line, so its own count of lines would mislead.
    reason = str(cause).replace("line 1 column", "column")
    return f"it is not valid JSON ({reason}): write one object a line, in UTF-8"
