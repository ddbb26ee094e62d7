"""The calls that change something. The brokers judge whether the viewer's token may."""

from typing import Any, Literal

from keelmq.client import InvalidArgument
from keelmq.console.calls import ApiCall, Positioned
from keelmq.console.viewers import Viewer
from keelmq.protocol.limits import DEFAULT_TOPIC_QUEUES

_SEND_TIMEOUT_S = 10.0


class CreateTopic(ApiCall):
    name: str
    queues: int = DEFAULT_TOPIC_QUEUES
    retention: str | None = None

    async def answer(self, viewer: Viewer) -> Any:
        return await viewer.mq.admin.create_topic(self.name, self.queues, retention=self.retention)


class UpdateTopic(ApiCall):
    name: str
    queues: int | None = None
    retention: str | None = None
    # The page sets this only once it has shown that the change deletes messages sooner.
    shorten: bool = False

    async def answer(self, viewer: Viewer) -> Any:
        admin = viewer.mq.admin
        if self.retention is not None and not self.shorten:
            preview = await admin.preview_retention(self.name, self.retention)
            if preview.is_shorter or preview.messages:
                raise InvalidArgument(
                    f"that would shorten the retention from {preview.old_retention} to "
                    f"{preview.new_retention}: review the change again, and confirm it"
                )
        return await admin.update_topic(self.name, queues=self.queues, retention=self.retention)


class Send(ApiCall):
    topic: str
    body: str
    encoding: Literal["text", "hex"] = "text"
    key: str | None = None
    tag: str | None = None
    headers: dict[str, str | bytes] | None = None

    async def answer(self, viewer: Viewer) -> Any:
        try:
            body = bytes.fromhex(self.body) if self.encoding == "hex" else self.body
        except ValueError:
            raise InvalidArgument("the body is not hex: write pairs of 0-9 and a-f") from None
        receipt = await viewer.mq.producer(timeout=_SEND_TIMEOUT_S).send(
            self.topic, body, key=self.key, tag=self.tag, headers=self.headers
        )
        return {name: getattr(receipt, name) for name in ("id", "topic", "queue", "offset")}


class Reset(Positioned):
    # Neither has a default, so that leaving something out cannot skip a group's messages.
    position: Literal["earliest", "latest", "offset", "time"]
    dry_run: bool
    group: str
    topic: str | None = None
    queue: int | None = None

    async def answer(self, viewer: Viewer) -> Any:
        changes = await viewer.mq.admin.reset_group(
            self.group, self.offset_spec(), topic=self.topic, queue=self.queue, dry_run=self.dry_run
        )
        return {"changes": changes}


class Resend(ApiCall):
    group: str
    ids: list[str] | Literal["all"]

    async def answer(self, viewer: Viewer) -> Any:
        ids = None if self.ids == "all" else self.ids
        return await viewer.mq.admin.resend_dead_letters(self.group, ids)


class Dismiss(ApiCall):
    group: str
    ids: list[str] | Literal["all"]

    async def answer(self, viewer: Viewer) -> Any:
        ids = None if self.ids == "all" else self.ids
        return {"dismissed": await viewer.mq.admin.dismiss_dead_letters(self.group, ids)}


class RetryNow(ApiCall):
    group: str
    topic: str | None = None
    ids: list[str] | Literal["all"]

    async def answer(self, viewer: Viewer) -> Any:
        ids = None if self.ids == "all" else self.ids
        return {"retried": await viewer.mq.admin.retry_now(self.group, topic=self.topic, ids=ids)}


class Cancel(ApiCall):
    handle: str

    async def answer(self, viewer: Viewer) -> Any:
        return {"cancelled": await viewer.mq.admin.cancel_delayed(self.handle)}
