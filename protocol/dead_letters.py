"""A dead letter is the message as it was, with headers that say where it came from and why."""

from typing import NamedTuple, Self

from keelmq.protocol.batch import Headers
from keelmq.protocol.limits import MAX_REASON_CHARACTERS
from keelmq.protocol.names import check_name

_PREFIX = "keelmq-"
_SUFFIX = ".dlq"
_LAST_TIME_MS = 253_402_300_799_999  # A datetime can hold no later one.


def dead_letter_topic(group: str) -> str:
    return group + _SUFFIX


def is_dead_letter_topic(name: str) -> bool:
    return name.endswith(_SUFFIX)


class DeadLetterInfo(NamedTuple):
    topic: str
    queue: int
    offset: int | None  # A transaction's message never had one.
    timestamp: int  # It is in Unix milliseconds.
    attempts: int
    error: str
    traceback: str = ""  # Its header is left out if there is none.

    def added_to(self, headers: Headers | None) -> Headers:
        error = self.error[:MAX_REASON_CHARACTERS].encode(errors="backslashreplace").decode()
        fields = self._replace(error=error)._asdict().items()
        ours = {_PREFIX + name: "" if value is None else str(value) for name, value in fields}
        merged = {**(headers or {}), **ours}
        if not self.traceback:
            del merged[_PREFIX + "traceback"]
        return merged

    @classmethod
    def split_from(cls, headers: Headers) -> tuple[Self | None, Headers]:
        """Part ours from the message's own headers. One that was sent by hand has none of ours."""
        own = dict(headers)
        try:
            topic, queue, offset, timestamp, attempts, error = (
                str(own.pop(_PREFIX + name)) for name in cls._fields[:-1]
            )
            origin = check_name(topic), _number(queue), _number(offset) if offset else None
            counts = _number(timestamp, _LAST_TIME_MS), _number(attempts)
            return cls(*origin, *counts, error, str(own.pop(_PREFIX + "traceback", ""))), own
        except (KeyError, ValueError):
            return None, headers


def _number(text: str, limit: int = (1 << 63) - 1) -> int:
    if not 0 <= (number := int(text)) <= limit:
        raise ValueError(text)
    return number
