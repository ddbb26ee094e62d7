"""Converts between datetimes and the wire's milliseconds since 1970."""

from datetime import UTC, datetime, timedelta

UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)
# A datetime holds the times between these two.
_FIRST_TIME_MS = (datetime.min.replace(tzinfo=UTC) - UNIX_EPOCH) // MILLISECOND
_LAST_TIME_MS = (datetime.max.replace(tzinfo=UTC) - UNIX_EPOCH) // MILLISECOND


def as_time(time_ms: int) -> datetime:
    return UNIX_EPOCH + timedelta(milliseconds=time_ms)


def as_nearest_time(time_ms: int) -> datetime:
    """Convert a producer's time, which may be any number, to the nearest that a datetime holds."""
    return as_time(min(max(time_ms, _FIRST_TIME_MS), _LAST_TIME_MS))


def as_time_ms(time: datetime) -> int:
    """Round down to milliseconds. Any time before 1970 gives 0."""
    return max(0, (time - UNIX_EPOCH) // MILLISECOND)
