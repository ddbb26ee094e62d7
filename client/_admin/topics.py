"""The admin calls for topics, and the layout lookups that the other admin calls start with."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from keelmq.client._admin.retention import (
    RetentionSource,
    in_effect,
    shortest,
    source_of,
    try_retention,
)
from keelmq.client._net.cluster import Cluster
from keelmq.client._net.routes import Listing
from keelmq.client._validate import whole_number
from keelmq.protocol.commands.messages import GetOffsets
from keelmq.protocol.commands.topics import (
    CreateTopic,
    DeleteTopic,
    LayoutReply,
    ListTopics,
    TopicLayout,
    UpdateTopic,
)
from keelmq.protocol.errors import UnknownTopic
from keelmq.protocol.names import check_name
from keelmq.protocol.retention import show_retention
from keelmq.protocol.rpc.progress import ProgressTimeout
from keelmq.protocol.wire_model import RequestWithReply

# A partial description waits this long for each broker group.
_PARTIAL_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class TopicInfo:
    name: str
    queues: int
    brokers: list[str]  # These broker groups store the queues.
    retention: str = "default"  # This is the topic's own, as `retention=` takes it.


@dataclass(frozen=True)
class QueueInfo:
    queue: int
    broker: str
    start_offset: int  # The oldest message that is kept has this offset.
    end_offset: int  # The next message will get this offset.


@dataclass(frozen=True)
class TopicDescription:
    """`unreachable` gives the broker group of each queue that is missing from `queues`.

    `retention` is the one in effect, and the shortest if broker groups differ. What no broker group
    could tell is None, and so is `archived_bytes` unless all could.
    """

    name: str
    queues: list[QueueInfo]
    unreachable: dict[int, str] = field(default_factory=dict)
    # A description still equals one that a program builds from the fields above.
    retention: str | None = field(default=None, compare=False)
    retention_source: RetentionSource | None = field(default=None, compare=False)
    archived_bytes: int | None = field(default=None, compare=False)


class TopicAdmin:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def layout(self, name: str) -> TopicLayout:
        """Check a topic's name, and ask the catalog for its layout."""
        return await fetch_layout(self._cluster, check_name(name, "topic name"))

    async def layouts(self, broker_group: str | None = None) -> list[TopicLayout]:
        """Ask the catalog for all layouts, or else one broker group for its copies of them."""
        known = self._cluster.routes.listing
        layouts: list[TopicLayout] = []
        digests: set[int | None] = set()
        while True:
            after = layouts[-1].name if layouts else ""
            request = ListTopics(after=after, known_digest=known.digest)
            if broker_group is None:
                page = await self._cluster.call_catalog(request, what="list topics")
            else:
                page = await self._cluster.call(broker_group, request, what="list topics")
            if known.digest is not None and page.digest == known.digest:
                return list(known.layouts)
            layouts += page.topics
            digests.add(page.digest)
            if not page.more:
                digest = page.digest if len(digests) == 1 else None
                self._cluster.routes.listing = Listing(layouts, digest)
                return list(layouts)

    async def summaries(self) -> list[TopicInfo]:
        return [_topic_info(layout) for layout in await self.layouts()]

    async def create(self, request: CreateTopic) -> TopicInfo:
        return await self._change(request, f"create topic {request.name!r}")

    async def update(self, request: UpdateTopic) -> TopicInfo:
        return await self._change(request, f"update topic {request.name!r}")

    async def delete(self, name: str) -> None:
        layout = await self.layout(name)
        request = DeleteTopic(name=name, topic_id=layout.topic_id)
        # The topic was there a moment ago, so an earlier attempt or another client deleted it.
        with suppress(UnknownTopic):
            await self._cluster.call_catalog(request, what=f"delete topic {name!r}", writes=True)
        self._cluster.routes.set_layout(name, None)

    async def describe(self, name: str, *, allow_partial: bool) -> TopicDescription:
        layout = await (self._any_layout(name) if allow_partial else self.layout(name))
        timeout_s = _PARTIAL_TIMEOUT_S if allow_partial else None
        all_queues = range(layout.queues)
        calls = [
            self._describe_queues(layout, broker_group, queues, timeout_s)
            for broker_group, queues in sorted(by_broker_group(layout, all_queues).items())
        ]
        found: dict[int, QueueInfo] = {}
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if not isinstance(outcome, BaseException):
                found |= {info.queue: info for info in outcome}
            elif not (allow_partial and isinstance(outcome, TimeoutError)):
                raise outcome
        unreachable = {queue: layout.broker_of(queue) for queue in all_queues if queue not in found}
        topic = TopicDescription(name, [found[queue] for queue in sorted(found)], unreachable)
        return await self._with_retention(topic, layout)

    async def _with_retention(
        self, topic: TopicDescription, layout: TopicLayout
    ) -> TopicDescription:
        reachable = sorted({queue.broker for queue in topic.queues})
        calls = (try_retention(self._cluster, layout, name) for name in reachable)
        replies = [reply for reply in await asyncio.gather(*calls) if reply is not None]
        if not replies:
            return topic
        is_whole = len(replies) == len(reachable) and not topic.unreachable
        return replace(
            topic,
            retention=in_effect(shortest(replies)),
            retention_source=source_of(layout, shortest(replies)),
            archived_bytes=sum(reply.archived_bytes for reply in replies) if is_whole else None,
        )

    async def _change(self, request: RequestWithReply[LayoutReply], what: str) -> TopicInfo:
        reply = await self._cluster.call_catalog(request, what=what, writes=True)
        self._cluster.routes.set_layout(reply.layout.name, reply.layout)
        return _topic_info(reply.layout)

    async def _any_layout(self, name: str) -> TopicLayout:
        """Ask the catalog, and fall back on the NameServers if it does not answer soon."""
        try:
            async with ProgressTimeout(_PARTIAL_TIMEOUT_S):
                return await self.layout(name)
        except TimeoutError:
            find = partial(self._cluster.find_topic, name)
            return await self._cluster.retry(find, what=f"find topic {name!r}")

    async def _describe_queues(
        self, layout: TopicLayout, broker_group: str, queues: list[int], timeout_s: float | None
    ) -> list[QueueInfo]:
        request = GetOffsets(topic_id=layout.topic_id, queues=queues)
        what = f"describe topic {layout.name!r}"
        async with ProgressTimeout(timeout_s):
            reply = await self._cluster.call(broker_group, request, what=what, layout=layout)
        return [
            QueueInfo(offsets.queue, broker_group, offsets.start, offsets.end)
            for offsets in reply.queues
        ]


async def fetch_layout(cluster: Cluster, name: str) -> TopicLayout:
    return await cluster.retry(partial(cluster.refresh_topic, name), what=f"find topic {name!r}")


def by_broker_group(layout: TopicLayout, queues: Iterable[int]) -> dict[str, list[int]]:
    """Split queues by the broker group that stores them."""
    parts: dict[str, list[int]] = {}
    for queue in queues:
        parts.setdefault(layout.broker_of(queue), []).append(queue)
    return parts


def checked_queue(layout: TopicLayout, queue: int) -> int:
    return whole_number(queue, f"the queue of topic {layout.name!r}", most=layout.queues - 1)


def _topic_info(layout: TopicLayout) -> TopicInfo:
    retention = show_retention(layout.retention_ms)
    return TopicInfo(layout.name, layout.queues, list(layout.brokers), retention)
