"""Asks a topic's broker groups how long they keep it."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from keelmq.client._net.cluster import Cluster
from keelmq.protocol.commands.topics import GetRetention, TopicLayout
from keelmq.protocol.dead_letters import is_dead_letter_topic
from keelmq.protocol.errors import KeelError
from keelmq.protocol.retention import FOREVER, show_retention
from keelmq.protocol.rpc.progress import ProgressTimeout

RetentionSource = Literal["topic", "broker", "dead_letters", "log"]

_ONE_TRY_S = 2.0


@dataclass(frozen=True)
class RetentionPreview:
    """Retentions are text, as `retention=` takes it. Both are those in effect."""

    old_retention: str
    new_retention: str
    is_shorter: bool  # It is so on at least one broker group.
    messages: int  # So many would be deleted at once.


async def try_retention(
    cluster: Cluster, layout: TopicLayout, broker_group: str
) -> GetRetention.Reply | None:
    """A first-release broker cannot tell, nor can a slave that stands in, yet both have offsets."""
    try:
        async with ProgressTimeout(_ONE_TRY_S):
            return await cluster.leader(broker_group).call(GetRetention(topic_id=layout.topic_id))
    except (KeelError, TimeoutError):
        return None


async def preview_retention(
    cluster: Cluster, layout: TopicLayout, proposed_ms: int
) -> RetentionPreview:
    async def ask_all(proposed_ms: int | None) -> list[GetRetention.Reply]:
        request = GetRetention(topic_id=layout.topic_id, proposed_ms=proposed_ms)
        what = f"preview the retention of topic {layout.name!r}"
        calls = [
            asyncio.create_task(cluster.call(name, request, what=what, layout=layout))
            for name in layout.brokers
        ]
        try:
            return await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()

    old = await ask_all(None)
    new = await ask_all(proposed_ms)
    return RetentionPreview(
        old_retention=in_effect(shortest(old)),
        new_retention=in_effect(shortest(new)),
        is_shorter=any(_kept_ms(then) < _kept_ms(now) for now, then in zip(old, new, strict=True)),
        messages=sum(reply.expiring for reply in new),
    )


def shortest(replies: Iterable[GetRetention.Reply]) -> GetRetention.Reply:
    """Broker groups may have different defaults."""
    return min(replies, key=_kept_ms)


def in_effect(reply: GetRetention.Reply) -> str:
    return show_retention(reply.retention_ms or reply.log_retention_ms)


def source_of(layout: TopicLayout, reply: GetRetention.Reply) -> RetentionSource:
    if layout.retention_ms:
        return "topic"
    if not reply.retention_ms:
        return "log"
    return "dead_letters" if is_dead_letter_topic(layout.name) and reply.has_archive else "broker"


def _kept_ms(reply: GetRetention.Reply) -> float:
    if reply.retention_ms == FOREVER:
        return math.inf
    return reply.retention_ms or reply.log_retention_ms
