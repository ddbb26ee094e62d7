"""Decides whether a message that has failed is retried or dead-lettered, and words the reason."""

from traceback import format_exception

from keelmq.client._aio import log
from keelmq.client._consumer.group.crashes import MAX_CRASHES
from keelmq.client._consumer.retries.policy import Reject, Retry, delay_ms_after
from keelmq.client._message import Message
from keelmq.protocol.limits import MAX_REASON_CHARACTERS, MAX_TRACEBACK_CHARACTERS

_CUT = "\n[a part is left out here]\n"


class Poison(Exception):
    """The message has crashed earlier owners, so its handler was not called."""


def judge_failure(retry: Retry, message: Message, failure: BaseException) -> int | None:
    """Log a failure, and return the delay before its retry, or None for a dead letter."""
    attempt = retry.attempts if isinstance(failure, Poison) else message.attempt
    delay_ms = None if isinstance(failure, Reject) else delay_ms_after(retry, attempt)
    action = "dead-lettering it" if delay_ms is None else f"retrying in {delay_ms / 1000:g} s"
    reason = reason_of(failure)
    is_too_long = len(reason) == MAX_REASON_CHARACTERS
    log.warning(
        "attempt %d at topic %r queue %d offset %d failed, %s: %r",
        *(message.attempt, message.topic, message.queue, message.offset, action, reason),
        exc_info=None if is_too_long or isinstance(failure, Reject | Poison) else failure,
    )
    return delay_ms


def attempts_of(message: Message, failure: BaseException) -> int:
    """Count a dead letter's attempts. A poison message has had its crashes, but not this one."""
    return message.attempt - 1 + MAX_CRASHES if isinstance(failure, Poison) else message.attempt


def traceback_of(retry: Retry, failure: BaseException) -> str:
    """A long one loses its middle, since its two ends say where it began and what went wrong."""
    if not retry.keep_traceback or isinstance(failure, Poison):
        return ""
    text = "".join(format_exception(failure)).encode(errors="backslashreplace").decode()
    if len(text) <= MAX_TRACEBACK_CHARACTERS:
        return text
    half = (MAX_TRACEBACK_CHARACTERS - len(_CUT)) // 2
    return text[:half] + _CUT + text[-half:]


def reason_of(failure: BaseException) -> str:
    try:
        text = str(failure)[:MAX_REASON_CHARACTERS]
    except Exception:
        text = "(it cannot be printed)"
    if isinstance(failure, Reject | Poison):
        return text or "rejected"
    return f"{type(failure).__name__}: {text}".removesuffix(": ")[:MAX_REASON_CHARACTERS]
