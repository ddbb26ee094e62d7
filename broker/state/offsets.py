"""Each consumer group's committed offset in each queue, and the grant of the queue's owner."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from keelmq.broker.state.changes import GroupChange
from keelmq.broker.state.rows import ROWS_PER_PART, check_width
from keelmq.broker.state.topics import QueueKey
from keelmq.protocol.errors import AssignmentLost

MAX_GROUPS = 50_000
MAX_OFFSETS = 1_000_000


class StoredOffset(NamedTuple):
    offset: int  # The group reads this one next.
    epoch: int = 0  # The offset was read in this epoch, as in a pull's cursor.
    grant: int = 0  # It is 0 if the queue was released.
    tags_digest: int = 0  # It stands for the owner's tag filter.
    crashes: int = 0  # These three are as in `Granted`.
    suspect: int = 0
    strikes: int = 0
    metadata: str = ""  # An external commit may have some, from feature level 2 on.

    def fields(self) -> tuple[int | str, ...]:
        """Return what is stored. The first release can read a row that has no metadata."""
        return self if self.metadata else self[:-1]


def check_grant(group: str, stored: StoredOffset | None, grant: int) -> StoredOffset:
    """Fence a member whose grant is no longer the stored one."""
    if stored is None or not grant or stored.grant != grant:
        raise AssignmentLost(
            f"group {group!r} has moved the queue to another member, or its offset was reset"
        )
    return stored


class Offsets:
    """Owns the offsets of all groups, indexed by topic too. A group with no offset has no entry."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[QueueKey, StoredOffset]] = {}
        self.count = 0
        self._keys: dict[str, dict[int, list[QueueKey]]] = {}  # by group and topic id
        self._readers: dict[int, dict[str, None]] = {}  # the groups, by topic id
        self._counts = Counter[int]()  # by topic id

    def of(self, group: str) -> dict[QueueKey, StoredOffset]:
        return self.groups.get(group, {})

    def topics_of(self, group: str) -> Collection[int]:
        return self._keys.get(group, {}).keys()

    def groups_in(self, topic_id: int) -> Collection[str]:
        return self._readers.get(topic_id, {}).keys()

    def count_in(self, topic_id: int) -> int:
        return self._counts[topic_id]

    def apply(self, change: GroupChange) -> None:
        if change.places is None:
            for topic_id in list(self.topics_of(change.group)):
                self._forget(change.group, topic_id)
        else:
            self.restore([(change.group, *row) for row in change.places])

    def forget_topic(self, topic_id: int) -> None:
        for group in list(self.groups_in(topic_id)):
            self._forget(group, topic_id)

    def parts(self, elapsed_ms: int) -> Iterator[list[Any]]:
        waiting: list[tuple[str, QueueKey]] = []
        for group in list(self.groups):
            waiting += ((group, key) for key in self.of(group))
            while len(waiting) >= ROWS_PER_PART:
                yield self._rows(waiting[-ROWS_PER_PART:])
                del waiting[-ROWS_PER_PART:]
        yield self._rows(waiting)

    def restore(self, rows: list[Any]) -> None:
        check_width(rows, 3 + len(StoredOffset._fields), "offsets")
        for group, topic_id, queue, *fields in rows:
            offsets = self.groups.setdefault(group, {})
            key = topic_id, queue
            if key not in offsets:
                self._index(group, key)
            offsets[key] = StoredOffset(*fields)

    def _index(self, group: str, key: QueueKey) -> None:
        topic_id, _queue = key
        keys = self._keys.setdefault(group, {})
        if topic_id not in keys:
            keys[topic_id] = []
            self._readers.setdefault(topic_id, {})[group] = None
        keys[topic_id].append(key)
        self._counts[topic_id] += 1
        self.count += 1

    def _forget(self, group: str, topic_id: int) -> None:
        keys = self._keys[group].pop(topic_id)
        if self._keys[group]:
            offsets = self.groups[group]
            for key in keys:
                del offsets[key]
        else:
            del self._keys[group]
            del self.groups[group]
        self.count -= len(keys)
        self._counts[topic_id] -= len(keys)
        del self._readers[topic_id][group]
        if not self._readers[topic_id]:
            del self._readers[topic_id]
            del self._counts[topic_id]

    def _rows(self, keys: list[tuple[str, QueueKey]]) -> list[Any]:
        return [
            (group, *key, *stored.fields())
            for group, key in keys
            if (stored := self.of(group).get(key))
        ]
