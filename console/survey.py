"""One look at the whole cluster, as far as one token may see it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from keelmq.client import (
    Admin,
    ClusterStatus,
    GroupDescription,
    KeelError,
    PermissionDenied,
    TopicDescription,
    Unauthenticated,
    UnknownGroup,
    UnknownTopic,
)
from keelmq.protocol.dead_letters import dead_letter_topic, is_dead_letter_topic

MAX_SURVEYED = 500
MAX_LETTERS_COUNTED = 100
_AT_ONCE = 16
_TIMEOUT_S = 30.0
_LEADERLESS_TIMEOUT_S = 3.0

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Work:
    """The topics and groups. `is_whole` is false if there were more than `MAX_SURVEYED`."""

    topics: list[TopicDescription]
    groups: list[GroupDescription]
    dead_letters: dict[str, int]  # A group with none is left out.
    is_whole: bool = True


@dataclass(frozen=True)
class Survey:
    """`work` is None if it could not be learned, and `failure` then says why."""

    cluster: ClusterStatus
    work: Work | None
    failure: str | None = None
    clock_s: float = field(default_factory=time.monotonic)


async def take_survey(admin: Admin) -> Survey:
    cluster = await admin.cluster_status()
    if not cluster.brokers:
        return Survey(cluster, None)
    # A broker group without a leader would hold up the very page that reports it.
    timeout_s = _LEADERLESS_TIMEOUT_S if leaderless(cluster) else _TIMEOUT_S
    try:
        async with asyncio.timeout(timeout_s):
            return Survey(cluster, await _survey_work(admin))
    except Unauthenticated:
        raise
    except KeelError as error:
        return Survey(cluster, None, str(error))
    except TimeoutError:
        return Survey(cluster, None, f"not every broker group answered within {timeout_s:g} s")


def leaderless(cluster: ClusterStatus) -> list[str]:
    names = {broker.name for broker in cluster.brokers}.union(cluster.missing_groups)
    return sorted(names - {broker.name for broker in cluster.brokers if broker.leader})


async def ask_each(
    ask: Callable[[_Item], Awaitable[_Answer]], items: Sequence[_Item]
) -> list[_Answer]:
    """Ask a few at a time, and leave out the topics and groups that have just been deleted."""
    found: list[_Answer] = []
    for first in range(0, len(items), _AT_ONCE):
        calls = map(ask, items[first : first + _AT_ONCE])
        for answer in await asyncio.gather(*calls, return_exceptions=True):
            if not isinstance(answer, BaseException):
                found.append(answer)
            elif not isinstance(answer, UnknownTopic | UnknownGroup):
                raise answer
    return found


async def _survey_work(admin: Admin) -> Work:
    names = [topic.name for topic in await admin.list_topics()]
    topic_names = [name for name in names if not is_dead_letter_topic(name)]
    group_names = [group.name for group in await admin.list_groups()]
    # A producers' group has dead letters but no offsets, and so may a deleted group.
    suffix = dead_letter_topic("")
    with_letters = {name.removesuffix(suffix) for name in names if is_dead_letter_topic(name)}
    others = sorted(with_letters.difference(group_names))

    groups = await ask_each(admin.describe_group, group_names[:MAX_SURVEYED])
    counts = [(group.name, group.dead) for group in groups]
    counts += await ask_each(partial(_count_letters, admin), others[:MAX_SURVEYED])
    return Work(
        topics=await ask_each(admin.describe_topic, topic_names[:MAX_SURVEYED]),
        groups=groups,
        dead_letters={name: count for name, count in counts if count},
        is_whole=max(map(len, (topic_names, group_names, others))) <= MAX_SURVEYED,
    )


async def _count_letters(admin: Admin, group: str) -> tuple[str, int]:
    try:
        page = await admin.list_dead_letters(group, limit=MAX_LETTERS_COUNTED, max_body_bytes=0)
    except Unauthenticated:
        raise
    except PermissionDenied:  # A token may see a topic that it may not read.
        return group, 0
    return group, len(page.letters)
