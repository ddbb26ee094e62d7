"""What a search wants, and which messages of a batch that is."""

import re
from collections.abc import Container

from keelmq.broker.store.bundles import MessageRow
from keelmq.broker.store.clock import Timeline
from keelmq.protocol.batch import ID_PREFIX_BYTES, BatchHead
from keelmq.protocol.commands.lookup import Search
from keelmq.protocol.packing import peek
from keelmq.protocol.record import MAGIC, Kind, RecordHeader

# A message without an id of its own has its batch's prefix and its index, in hexadecimal.
_DEFAULT_ID = re.compile(f"(?P<prefix>[0-9a-f]{{{2 * ID_PREFIX_BYTES}}})(?P<index>[0-9a-f]{{4}})")


class Query:
    def __init__(self, request: Search, topic_ids: Container[int], timeline: Timeline) -> None:
        self.timeline = timeline
        self.since_ms = request.since_ms
        self.until_ms = (1 << 64) if request.until_ms is None else request.until_ms
        self.topic_ids = topic_ids
        self._key = request.key
        self._id = None if request.message_id is None else request.message_id.encode()
        default = _DEFAULT_ID.fullmatch(request.message_id or "")
        self._id_prefix = bytes.fromhex(default["prefix"]) if default else b""
        self._id_index = int(default["index"], 16) if default else 0
        # A record with a match has one of these before its bodies.
        self.needles = list(filter(None, (self._id or self._key, self._id_prefix)))
        if not self.needles:
            self.needles = [MAGIC if request.topic_id is None else request.topic_id.to_bytes(8)]

    def may_match(self, header: RecordHeader) -> bool:
        return (
            header.kind in (Kind.MESSAGES, Kind.HELD)
            and header.topic_id in self.topic_ids
            and self.timeline.may_lie_between(header, self.since_ms, self.until_ms)
        )

    def indexes_in(self, head: BatchHead, metadata: bytes, most: int) -> list[int]:
        """Return the indexes of the batch's last `most` messages that match."""
        found: range | list[int] = range(head.messages)
        if self._id is not None:
            found = _indexes_of(self._id, metadata, "ids", head.messages)
            if self._has_default_id(head, metadata):
                found = sorted([*found, self._id_index])
        if self._key is not None and found:
            keyed = _indexes_of(self._key, metadata, "keys", head.messages)
            found = keyed if self._id is None else sorted(set(found).intersection(keyed))
        return list(found[-most:])

    def matches_row(self, row: MessageRow) -> bool:
        key = row.key.encode() if isinstance(row.key, str) else row.key
        return self._key in (None, key) and self._id in (None, row.id.encode())

    def _has_default_id(self, head: BatchHead, metadata: bytes) -> bool:
        if head.id_prefix != self._id_prefix or self._id_index >= head.messages:
            return False
        ids = peek(metadata, "ids") if metadata else None
        return not (ids[self._id_index] if isinstance(ids, list) else ids)


def _indexes_of(value: bytes, metadata: bytes, name: str, count: int) -> range | list[int]:
    # In msgpack, text and bytes follow a byte that ends their length. Most near misses fail here.
    leads = [len(value) & 0xFF, *([0xA0 | len(value)] if len(value) < 32 else [])]
    if not any(bytes([lead]) + value in metadata for lead in leads):
        return []
    forms = {value, value.decode(errors="surrogateescape")}
    column = peek(metadata, name)
    if not isinstance(column, list):
        return range(count) if column in forms else []
    if forms.isdisjoint(column):
        return []
    return [index for index, cell in enumerate(column) if cell in forms]
