"""A topic's retention: how people write it, and how it is sent and stored, in milliseconds."""

import math
from typing import Annotated

from pydantic import Field

from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.text import safe_repr
from keelmq.protocol.units import parse_duration

DEFAULT_RETENTION = 0  # The topic names none, so its brokers' settings decide.
FOREVER = -1

RetentionMs = Annotated[int, Field(ge=FOREVER, le=10**15)]

_WORDS = {"default": DEFAULT_RETENTION, "forever": FOREVER}
_UNITS_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}


def parse_retention(value: object) -> int:
    """Take seconds, a `timedelta`, a word, or text with a unit. Bare `30` might mean days."""
    text = value.strip().lower() if isinstance(value, str) else None
    if text in _WORDS or value == math.inf:
        return _WORDS.get(text or "", FOREVER)
    try:
        retention_ms = round(parse_duration(value) * 1000)
    except InvalidArgument:
        retention_ms = 0
    if not retention_ms or (text and text[-1].isdigit()):
        raise InvalidArgument(
            f"{safe_repr(value)} is not a retention: write a time with its unit, such as 90m, 12h "
            "or 365d, or forever, or default"
        )
    return retention_ms


def show_retention(retention_ms: int) -> str:
    """Write it as `parse_retention` reads it."""
    for word, meaning in _WORDS.items():
        if retention_ms == meaning:
            return word
    unit = next(unit for unit, ms in _UNITS_MS.items() if retention_ms % ms == 0)
    return f"{retention_ms // _UNITS_MS[unit]}{unit}"
