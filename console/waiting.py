"""The calls that list what waits: retries, delayed messages and open transactions."""

from typing import Any

from keelmq.client import GroupDescription
from keelmq.console.calls import PAGE_SIZE, ApiCall
from keelmq.console.content import listed_json
from keelmq.console.survey import MAX_SURVEYED, ask_each
from keelmq.console.viewers import Viewer


class RetryGroups(ApiCall):
    """Names the groups, first those with the most that waits for a retry."""

    async def answer(self, viewer: Viewer) -> Any:
        names = [group.name for group in await viewer.mq.admin.list_groups()]
        groups = await ask_each(viewer.mq.admin.describe_group, names[:MAX_SURVEYED])
        return {"groups": [group.name for group in sorted(groups, key=_held_back, reverse=True)]}


class _Page(ApiCall):
    topic: str | None = None
    start: str | None = None


class Retries(_Page):
    group: str

    async def answer(self, viewer: Viewer) -> Any:
        page = await viewer.mq.admin.list_retries(**dict(self), limit=PAGE_SIZE)
        return {"rows": list(map(listed_json, page.retries)), "next": page.next}


class Delayed(_Page):
    async def answer(self, viewer: Viewer) -> Any:
        page = await viewer.mq.admin.list_delayed(**dict(self), limit=PAGE_SIZE)
        return {"rows": list(map(listed_json, page.messages)), "next": page.next}


class Transactions(_Page):
    async def answer(self, viewer: Viewer) -> Any:
        page = await viewer.mq.admin.list_transactions(**dict(self), limit=PAGE_SIZE)
        return {"rows": list(map(listed_json, page.transactions)), "next": page.next}


def _held_back(group: GroupDescription) -> int:
    return group.waiting if group.shared else sum(queue.parked for queue in group.queues)
