"""What becomes of a message whose handler fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from keelmq.client._validate import Seconds, checked_reason, delay_ms, whole_number
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.text import safe_repr

_DELAYS_S = (10, 30, *range(60, 601, 60), 1200, 1800, 3600, 7200)
_MAX_ATTEMPTS = 1_000_000


class Reject(Exception):
    """Raise it in a handler to dead-letter the message at once, with this reason."""

    def __str__(self) -> str:
        return checked_reason(self.args[0]) if len(self.args) == 1 else super().__str__()


@dataclass(frozen=True)
class Retry:
    """`attempts` counts the first one too, and the last of `delays` repeats.

    After the last attempt a message is dead-lettered. With `exhausted="block"` it is instead tried
    for ever, and goes on holding up its key or queue.

    With `keep_traceback`, a dead letter has its exception's traceback, for all who may read it.
    """

    attempts: int = 17
    delays: Sequence[Seconds] = _DELAYS_S
    exhausted: Literal["dlq", "block"] = "dlq"
    keep_traceback: bool = False

    def __post_init__(self) -> None:
        whole_number(self.attempts, "attempts", least=1, most=_MAX_ATTEMPTS)
        if self.exhausted not in ("dlq", "block"):
            raise InvalidArgument(
                f"exhausted is {safe_repr(self.exhausted)}: give 'dlq' or 'block'"
            )
        delays: object = self.delays
        if not isinstance(delays, Sequence) or isinstance(delays, str | bytes) or not delays:
            raise InvalidArgument(f"delays is {safe_repr(delays)}: give a list of durations")
        object.__setattr__(self, "delays", tuple(delays))
        for delay in delays:
            delay_ms(delay, "a delay")


def checked_retry(retry: object) -> Retry:
    if retry is not None and not isinstance(retry, Retry):
        raise InvalidArgument(f"retry is {safe_repr(retry)}: give a Retry, as in Retry(attempts=3)")
    return retry or Retry()


def delay_ms_after(retry: Retry, attempt: int) -> int | None:
    """Return the delay after a failed attempt, or None if the message is to be dead-lettered."""
    if attempt >= retry.attempts and retry.exhausted == "dlq":
        return None
    return delay_ms(retry.delays[min(attempt, len(retry.delays)) - 1], "a delay")
