"""Commands that read and change topics, answered by the leader of the catalog's broker group."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Annotated, ClassVar

from pydantic import Field

from keelmq.protocol.features import IDENTITY, RETENTION
from keelmq.protocol.limits import (
    DEFAULT_TOPIC_QUEUES,
    MAX_FRAME_HEADER_BYTES,
    MAX_PULL_WAIT_MS,
    MAX_TOPIC_QUEUES,
    MAX_TOPICS_PER_PAGE,
)
from keelmq.protocol.names import Name
from keelmq.protocol.retention import DEFAULT_RETENTION, RetentionMs
from keelmq.protocol.wire_model import U32, U64, Request, WireModel

QueueKey = tuple[int, int]  # A topic's id and a queue's number.
QueueCount = Annotated[int, Field(ge=1, le=MAX_TOPIC_QUEUES)]


class TopicLayout(WireModel):
    """Says where a topic's queues live. Queue `n` is on broker group `brokers[placement[n]]`."""

    name: Name
    topic_id: U64  # It is never reused, even if the name is.
    version: U64  # This is the catalog's version at the topic's last change.
    brokers: list[Name]
    placement: Annotated[list[U32], Field(min_length=1, max_length=MAX_TOPIC_QUEUES)]
    confined_to: list[Name] | None = None  # Growth keeps to the broker groups named at creation.
    retention_ms: RetentionMs = DEFAULT_RETENTION

    def model_post_init(self, context: object, /) -> None:
        if max(self.placement) >= len(self.brokers):
            raise ValueError("a queue is placed on a broker group that the layout does not list")

    @property
    def queues(self) -> int:
        return len(self.placement)

    def broker_of(self, queue: int) -> str:
        return self.brokers[self.placement[queue]]


class LayoutReply(WireModel):
    layout: TopicLayout


class GetTopic(Request):
    """Look a topic up. Only this answer can prove that it does not exist.

    With `auto_create`, a broker that allows it creates a missing topic. An `unknown_topic` error
    says in `details["auto_create"]` whether it would have.
    """

    op = "get_topic"
    name: Name
    auto_create: bool = False

    class Reply(LayoutReply):
        pass


class CreateTopic(Request):
    """Succeeds again if the topic already has this layout, so it is safe to retry."""

    op = "create_topic"
    needs: ClassVar[Mapping[str, str]] = {"retention_ms": RETENTION}
    name: Name
    queues: QueueCount = DEFAULT_TOPIC_QUEUES
    brokers: Annotated[list[Name], Field(min_length=1, max_length=256)] | None = None
    retention_ms: RetentionMs | None = None  # Without it, an existing topic may have any.

    class Reply(LayoutReply):
        pass


class UpdateTopic(Request):
    """Grow a topic to `queues` queues. It never shrinks. None leaves a field as it is."""

    op = "update_topic"
    needs: ClassVar[Mapping[str, str]] = {"retention_ms": RETENTION}
    name: Name
    queues: QueueCount | None = None
    retention_ms: RetentionMs | None = None

    class Reply(LayoutReply):
        pass


class GetRetention(Request):
    """Ask the leader of any of a topic's broker groups how long it keeps the topic.

    With `proposed_ms`, the answer is what would hold if the topic had that retention.
    """

    op = "get_retention"
    needs: ClassVar[Mapping[str, str]] = {"op": RETENTION}
    cancellable = True
    topic_id: U64 | None  # None asks only about the log.
    proposed_ms: RetentionMs | None = None

    class Reply(WireModel):
        retention_ms: RetentionMs  # The default means that the topic follows the log.
        log_retention_ms: U64
        log_retention_bytes: U64 | None  # It is None if the log's size has no limit.
        has_archive: bool
        archived_bytes: U64
        expiring: U64  # The proposal would delete so many messages at once.


class DeleteTopic(Request):
    """Names the id too, so that a late retry cannot delete a newer topic of the same name."""

    op = "delete_topic"
    name: Name
    topic_id: U64

    class Reply(WireModel):
        pass


class ListTopics(Request):
    """List one page of topics in name order, starting after `after`.

    If the whole list still has the `known_digest`, the page may be left empty.
    """

    op = "list_topics"
    after: str = ""
    known_digest: U64 | None = None

    class Reply(WireModel):
        topics: list[TopicLayout]
        more: bool
        digest: U64 | None = None  # of the whole list; the first release sends none


class WatchTopics(Request):
    """Another broker group's leader waits for the changes after the version that it has."""

    op = "watch_topics"
    cancellable = True
    after: U64
    wait_ms: Annotated[int, Field(ge=0, le=MAX_PULL_WAIT_MS)]

    class Reply(WireModel):
        version: U64
        topics: list[TopicLayout]
        deleted: list[U64]
        cluster_id: U64 = 0


class JoinCatalog(Request):
    """Another broker group's leader shows that it is of this cluster, before it offers topics.

    The catalog deletes the topics that it had not known to be `deleted`.
    """

    op = "join_catalog"
    needs: ClassVar[Mapping[str, str]] = {"op": IDENTITY}
    cluster_id: U64
    catalog_version: U64
    topic_ids: list[U64]
    deleted: list[U64]

    class Reply(WireModel):
        pass


class OfferTopics(Request):
    """Another broker group's leader offers its topics. The catalog adopts those that it lacks."""

    op = "offer_topics"
    topics: Annotated[list[TopicLayout], Field(max_length=MAX_TOPICS_PER_PAGE)]

    class Reply(WireModel):
        pass


def first_page(layouts: Iterable[TopicLayout]) -> list[TopicLayout]:
    """Take as many leading layouts as fit in one frame's header, and at least one."""
    page: list[TopicLayout] = []
    size = 0
    for layout in islice(layouts, MAX_TOPICS_PER_PAGE):
        size += 300 + layout.queues + sum(map(len, layout.brokers + (layout.confined_to or [])))
        if page and size > MAX_FRAME_HEADER_BYTES // 4:
            break
        page.append(layout)
    return page
