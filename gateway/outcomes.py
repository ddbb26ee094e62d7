"""Kafka answers for each part of a request, so one part's refusal must not end the others."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from keelmq.gateway.kafka.errors import REFUSALS

_CALLS_AT_ONCE = 64

T = TypeVar("T")
R = TypeVar("R")


async def outcome_of(work: Awaitable[R]) -> R | Exception:
    try:
        return await work
    except REFUSALS as error:
        return error


async def outcomes_of(call: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R | Exception]:
    """Call for several items at once, and return each one's result or refusal."""

    async def outcome(item: T) -> R | Exception:
        return await outcome_of(call(item))

    listed = list(items)
    outcomes = []
    for first in range(0, len(listed), _CALLS_AT_ONCE):
        outcomes += await asyncio.gather(*map(outcome, listed[first : first + _CALLS_AT_ONCE]))
    return outcomes
