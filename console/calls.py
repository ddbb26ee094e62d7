"""The calls that read. Each is a model of its arguments, and runs with the viewer's client."""

import asyncio
import dataclasses
import math
import time
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from keelmq.client import InvalidArgument, Unavailable
from keelmq.console.content import SHOWN_BODY_BYTES, message_json
from keelmq.console.survey import ask_each
from keelmq.console.viewers import Viewer
from keelmq.protocol.dead_letters import dead_letter_topic
from keelmq.protocol.limits import MAX_REASON_CHARACTERS

PAGE_SIZE = 50
_CATALOG_TIMEOUT_S = 2.0

_Offset = Annotated[int, Field(ge=0, lt=1 << 63)]


class ApiCall(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    @abstractmethod
    async def answer(self, viewer: Viewer) -> Any: ...


class _Listing(ApiCall):
    filter: str = ""
    page: _Offset = 0

    def select(self, names: list[str]) -> tuple[list[str], dict[str, int]]:
        """Return the names on the wanted page, and the fields that say which page that is."""
        matching = [name for name in names if self.filter.lower() in name.lower()]
        pages = max(1, math.ceil(len(matching) / PAGE_SIZE))
        page = min(self.page, pages - 1)
        paging = {"total": len(matching), "page": page, "pages": pages}
        return matching[page * PAGE_SIZE :][:PAGE_SIZE], paging


class Positioned(ApiCall):
    position: Literal["earliest", "latest", "offset", "time"] = "latest"
    offset: _Offset | None = None
    time: AwareDatetime | None = None

    def offset_spec(self) -> Any:
        spec = {"offset": self.offset, "time": self.time}.get(self.position, self.position)
        if spec is None:
            raise InvalidArgument(f"give the {self.position}")
        return spec


class Cluster(ApiCall):
    async def answer(self, viewer: Viewer) -> Any:
        return await viewer.mq.admin.cluster_status()


class Names(ApiCall):
    async def answer(self, viewer: Viewer) -> Any:
        names, is_stale = await _topic_names(viewer)
        suffix = dead_letter_topic("")
        groups = [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
        return {"topics": names, "groups_with_dead_letters": groups, "stale": is_stale}


class Topics(_Listing):
    async def answer(self, viewer: Viewer) -> Any:
        all_names, is_stale = await _topic_names(viewer)
        names, paging = self.select(all_names)
        topics = await ask_each(lambda name: Topic(name=name).answer(viewer), names)
        for topic in topics:
            topic["queues"] = len(topic["queues"]) + len(topic["unreachable"])
            topic["unreachable"] = len(topic["unreachable"])
        return {"topics": topics, "stale": is_stale, **paging}


class Topic(ApiCall):
    name: str

    async def answer(self, viewer: Viewer) -> Any:
        topic = await viewer.mq.admin.describe_topic(self.name, partial=True)
        return dataclasses.asdict(topic) | {
            "brokers": sorted(
                {*(queue.broker for queue in topic.queues), *topic.unreachable.values()}
            ),
            "kept": sum(queue.end_offset - queue.start_offset for queue in topic.queues),
            # The page works out rates from these two.
            "written": None
            if topic.unreachable
            else sum(queue.end_offset for queue in topic.queues),
            "clock_s": time.monotonic(),
        }


class Groups(_Listing):
    async def answer(self, viewer: Viewer) -> Any:
        names, paging = self.select([group.name for group in await viewer.mq.admin.list_groups()])
        groups = await ask_each(lambda name: Group(name=name).answer(viewer), names)
        for group in groups:
            del group["queues"]
            group["members"] = len(group["members"])
        return {"groups": groups, **paging}


class Group(ApiCall):
    name: str

    async def answer(self, viewer: Viewer) -> Any:
        group = await viewer.mq.admin.describe_group(self.name)
        ages = [
            queue.oldest_unread_age for queue in group.queues if queue.oldest_unread_age is not None
        ]
        return dataclasses.asdict(group) | {
            "topics": sorted({queue.topic for queue in group.queues}),
            "lag": group.lag,
            "outstanding": group.outstanding,
            "ready": group.ready,
            "running": group.running,
            "waiting": group.waiting,
            "parked": sum(queue.parked for queue in group.queues),
            "oldest_unread_age": max(ages, default=None),
            "clock_s": time.monotonic(),
        }


class Browse(Positioned):
    topic: str
    queue: int

    async def answer(self, viewer: Viewer) -> Any:
        found = await viewer.mq.admin.browse_messages(
            self.topic,
            self.queue,
            self.offset_spec(),
            limit=PAGE_SIZE,
            max_body_bytes=SHOWN_BODY_BYTES,
        )
        return {"messages": list(map(message_json, found)), "limit": PAGE_SIZE}


class Search(ApiCall):
    topic: str | None = None
    key: str | None = None
    id: str | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None

    async def answer(self, viewer: Viewer) -> Any:
        found = await viewer.mq.admin.find_messages(
            **dict(self), limit=PAGE_SIZE, max_body_bytes=SHOWN_BODY_BYTES
        )
        return {"messages": list(map(message_json, found)), "limit": PAGE_SIZE}


class DeadLetters(ApiCall):
    group: str
    include_resent: bool = False
    start: str | None = None

    async def answer(self, viewer: Viewer) -> Any:
        page = await viewer.mq.admin.list_dead_letters(
            **dict(self), limit=PAGE_SIZE, max_body_bytes=SHOWN_BODY_BYTES
        )
        letters = [
            message_json(it) | {"error_is_cut": len(it.error or "") >= MAX_REASON_CHARACTERS}
            for it in page.letters
        ]
        return {"letters": letters, "next": page.next}


class PreviewRetention(ApiCall):
    topic: str
    retention: str

    async def answer(self, viewer: Viewer) -> Any:
        return await viewer.mq.admin.preview_retention(self.topic, self.retention)


async def _topic_names(viewer: Viewer) -> tuple[list[str], bool]:
    """Return the names, and whether they are only those that were last known."""
    try:
        async with asyncio.timeout(None if viewer.topics is None else _CATALOG_TIMEOUT_S):
            viewer.topics = [topic.name for topic in await viewer.mq.admin.list_topics()]
    except (TimeoutError, Unavailable):
        if viewer.topics is None:
            raise
        return viewer.topics, True
    return viewer.topics, False
