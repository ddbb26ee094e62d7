"""Finds and browses messages, and tells what became of them in each group."""

import asyncio
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from keelmq.client._admin.stored_queue import OffsetSpec, StoredQueue, decode_messages
from keelmq.client._admin.story import Delivery, Letter, LetterSearch, Original
from keelmq.client._admin.topics import checked_queue
from keelmq.client._aio import log
from keelmq.client._message import Message
from keelmq.client._net.cluster import Cluster
from keelmq.client._time import UNIX_EPOCH, as_time, as_time_ms
from keelmq.client._validate import checked_id, checked_key, utf8, whole_number
from keelmq.protocol.batch import Headers, Key
from keelmq.protocol.commands.lookup import (
    MAX_FOUND,
    FindArchived,
    FindMessages,
    GetProgress,
    Hit,
    MessageState,
    Search,
)
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import CorruptData, InvalidArgument, UnknownTopic
from keelmq.protocol.record import read_records
from keelmq.protocol.text import safe_repr

Progress = Literal["consumed", "parked", "unread"]
_DELIVERIES: dict[Progress, Delivery] = {
    "consumed": Delivery("delivered"),
    "parked": Delivery("waiting"),
    "unread": Delivery("undelivered"),
}
# By group and broker group, these messages may have dead letters.
_MaybeDead = dict[tuple[str, str], list["StoredMessage"]]


@dataclass(frozen=True)
class StoredMessage:
    id: str
    topic: str
    queue: int
    offset: int | None  # It is None unless the message is queued.
    timestamp: datetime
    key: Key | None
    tag: str | None
    headers: Headers
    size: int  # This counts the whole body, even if `body` is cut short.
    body: bytes = field(repr=False)
    state: MessageState = "queued"
    deliver_at: datetime | None = None  # Only a delayed or cancelled message has one.
    groups: dict[str, Progress] = field(default_factory=dict)
    created_at: datetime = UNIX_EPOCH  # The default is for programs that build one themselves.
    story: dict[str, Delivery] = field(default_factory=dict, compare=False)  # by group


def checked_limit(limit: object) -> int:
    return whole_number(limit, "limit", 1, MAX_FOUND)


def checked_body_limit(max_body_bytes: object) -> int | None:
    return None if max_body_bytes is None else whole_number(max_body_bytes, "max_body_bytes")


def checked_search(
    key: Key | None, id: str | None, since: datetime | None, until: datetime | None, limit: int
) -> FindMessages:
    """Build a request that searches all topics."""
    if key is not None:
        checked_key(key)
    if id is not None:
        checked_id(id)
    request = FindMessages(
        topic_id=None,
        key=utf8(key, "the key") if isinstance(key, str) else key,
        message_id=id,
        since_ms=0 if since is None else _checked_time_ms(since, "since"),
        until_ms=None if until is None else _checked_time_ms(until, "until"),
        limit=checked_limit(limit),
        with_cancelled=True,
    )
    if request.until_ms is not None and request.until_ms < request.since_ms:
        raise InvalidArgument(f"since ({since}) is later than until ({until}): swap them")
    return request


def _checked_time_ms(time: object, what: str) -> int:
    if not isinstance(time, datetime) or time.utcoffset() is None:
        raise InvalidArgument(
            f"{what} is {safe_repr(time)}: give a datetime with a time zone, as in "
            "datetime.now(UTC)"
        )
    return as_time_ms(time)


class MessageFinder:
    """Serves one admin call about the given topics, and cuts bodies to `max_body_bytes`."""

    def __init__(
        self, cluster: Cluster, layouts: list[TopicLayout], max_body_bytes: int | None
    ) -> None:
        self._cluster = cluster
        self._layouts = {layout.name: layout for layout in layouts}
        self._max_body_bytes = checked_body_limit(max_body_bytes)
        self._archive_damage: str | None = None

    async def find(self, request: FindMessages) -> list[StoredMessage]:
        """Search all broker groups at once."""
        broker_groups = {name for layout in self._layouts.values() for name in layout.brokers}
        newest: list[StoredMessage] = []
        searches = [
            asyncio.create_task(self._search(broker_group, request, newest))
            for broker_group in sorted(broker_groups)
        ]
        try:
            await asyncio.gather(*searches)
        finally:
            for search in searches:
                search.cancel()
        if self._archive_damage is not None:
            if not newest:
                raise CorruptData(f"the search found nothing, but {self._archive_damage}")
            log.warning("the search may have missed messages: %s", self._archive_damage)
        return await self._with_progress(newest)

    async def browse(
        self, topic: str, queue: int, start: OffsetSpec, limit: int
    ) -> list[StoredMessage]:
        stored = self._queue(topic, queue)
        offsets = await stored.offsets(start.time_ms)
        if start.offset is not None:
            first = start.offset
        elif start.time_ms is not None:
            first = offsets.at_time
        else:
            first = offsets.end - limit if start.start == "latest" else 0
        first = max(first, offsets.start)
        return await self._read(stored, first, min(first + limit, offsets.end))

    async def get(self, topic: str, queue: int, offset: int) -> StoredMessage | None:
        stored = self._queue(topic, queue)
        offsets = await stored.offsets()
        found = await self._read(stored, offset, min(offset + 1, offsets.end))
        return found[0] if found else None

    def _queue(self, topic: str, queue: int) -> StoredQueue:
        layout = self._layouts[topic]
        return StoredQueue(self._cluster, layout, checked_queue(layout, queue))

    async def _read(self, stored: StoredQueue, first: int, stop: int) -> list[StoredMessage]:
        found = [self._as_stored(message) async for message in stored.read(first, stop)]
        return await self._with_progress(found)

    async def _search(
        self, broker_group: str, request: FindMessages, newest: list[StoredMessage]
    ) -> None:
        """Merge one broker group's matches into `newest`, which all the searches share."""
        by_id = {layout.topic_id: layout for layout in self._layouts.values()}
        layout = None if request.topic_id is None else by_id.get(request.topic_id)
        what = f"search broker group {broker_group!r}"
        limit = request.limit
        damaged = 0

        def merge(search: Search, hits: list[Hit], records: memoryview) -> int:
            """Narrow the search by what is found, and return how much of its limit is left."""
            remaining = search.limit
            for hit in hits:
                newest.extend(self._decode_hit(hit, records[: hit.size], remaining))
                records = records[hit.size :]
                remaining = max(0, remaining - len(hit.indexes))
            newest.sort(key=lambda message: message.timestamp, reverse=True)
            del newest[limit:]
            if len(newest) == limit:  # Nothing older can enter the list now.
                search.since_ms = as_time_ms(newest[-1].timestamp)
            return remaining

        request = request.model_copy()
        while True:
            reply, records = await self._cluster.call_with_payload(
                broker_group, request, what=what, layout=layout
            )
            damaged += reply.damaged
            request.limit = merge(request, reply.hits, records)
            request.before = reply.before
            if not request.limit or reply.before is None:
                break
        if damaged:
            log.warning(
                "the search passed over damaged records on broker group %r: see `keelmq store "
                "verify`",
                broker_group,
            )
        if not request.limit or reply.archived_before is None:
            return
        older = FindArchived.model_validate(dict(request) | {"before": reply.archived_before})
        while True:
            page, records = await self._cluster.call_with_payload(
                broker_group, older, what=what, layout=layout
            )
            self._archive_damage = self._archive_damage or page.damage
            merge(older, page.hits, records)  # The limit stays, since a later page may be newer.
            older.cursor = page.cursor
            if page.cursor is None:
                return

    def _decode_hit(self, hit: Hit, record: memoryview, limit: int) -> list[StoredMessage]:
        """Return up to `limit` of one record's matches, the newest first."""
        ((header, batch),) = read_records(record)
        newest_first = hit.indexes[::-1]
        messages = decode_messages(hit.topic, header, batch, newest_first[:limit])
        found = [self._as_stored(message) for message in messages]
        if hit.state == "queued":
            return found
        due = None if hit.due_ms is None else as_time(hit.due_ms)
        return [replace(message, offset=None, state=hit.state, deliver_at=due) for message in found]

    def _as_stored(self, message: Message) -> StoredMessage:
        return StoredMessage(
            id=message.id,
            topic=message.topic,
            queue=message.queue,
            offset=message.offset,
            timestamp=message.timestamp,
            created_at=message.created_at,
            key=message.key,
            tag=message.tag,
            headers=message.headers,
            size=len(message.body),
            body=message.body[: self._max_body_bytes],
        )

    async def _with_progress(self, messages: list[StoredMessage]) -> list[StoredMessage]:
        """Fill in each queued message's `groups` and `story`."""
        queues: dict[tuple[str, int], dict[int, StoredMessage]] = {}
        for message in messages:
            if message.offset is not None:
                queues.setdefault((message.topic, message.queue), {})[message.offset] = message
        maybe_dead: _MaybeDead = {}
        for (topic, queue), by_offset in queues.items():
            # A topic may have been made, grown or deleted since the call began.
            if (layout := self._layouts.get(topic)) and queue < layout.queues:
                try:
                    await self._add_progress(layout, queue, by_offset, maybe_dead)
                except UnknownTopic:
                    continue
        for (group, broker_group), some in maybe_dead.items():
            search = LetterSearch({_original(it): it.id for it in some}, self._letters_with_id)
            await search.run(self._cluster, group, broker_group)
            for message in some:
                message.story[group] = search.amend(_original(message), message.story[group])
        return messages

    async def _letters_with_id(self, queue: StoredQueue, id: str, since_ms: int) -> list[Letter]:
        request = FindMessages(
            topic_id=queue.layout.topic_id, message_id=id, since_ms=since_ms, limit=MAX_FOUND
        )
        found: list[StoredMessage] = []
        finder = MessageFinder(self._cluster, [queue.layout], max_body_bytes=0)
        await finder._search(queue.broker_group, request, found)
        if finder._archive_damage is not None:
            raise CorruptData(finder._archive_damage)
        return [
            Letter(letter.offset, letter.headers)
            for letter in found
            if letter.offset is not None and letter.queue == queue.number
        ]

    async def _add_progress(
        self,
        layout: TopicLayout,
        queue: int,
        messages: dict[int, StoredMessage],
        maybe_dead: _MaybeDead,
    ) -> None:
        request = GetProgress(topic_id=layout.topic_id, queue=queue, offsets=list(messages))
        what = f"list the groups of topic {layout.name!r}"
        while True:
            page = await self._cluster.call(layout.broker_of(queue), request, what=what)
            for group, committed, parked in page.groups:
                for offset, message in messages.items():
                    message.groups[group] = "consumed" if offset < committed else "unread"
                for offset in page.finished.get(group, ()):
                    messages[offset].groups[group] = "consumed"
                for offset in parked:
                    messages[offset].groups[group] = "parked"
                for message in messages.values():
                    message.story[group] = _DELIVERIES[message.groups[group]]
                for offset, attempt, due_ms, behind in page.attempts.get(group, ()):
                    messages[offset].story[group] = Delivery(
                        "waiting", attempt, as_time(due_ms), behind
                    )
                if page.with_dead_letters is None or group in page.with_dead_letters:
                    maybe_dead.setdefault((group, layout.broker_of(queue)), []).extend(
                        messages.values()
                    )
            if not page.more:
                return
            request.after = page.groups[-1].group


def _original(message: StoredMessage) -> Original:
    return Original(message.topic, message.queue, message.offset, as_time_ms(message.timestamp))
