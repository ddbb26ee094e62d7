"""Where a coordinator keeps each group's offsets, and the grant beside each offset."""

from random import Random
from typing import Protocol

from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.changes import GroupChange
from keelmq.broker.state.machine import State
from keelmq.broker.state.offsets import MAX_GROUPS, MAX_OFFSETS, Offsets, StoredOffset
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import InvalidArgument

_OFFSETS_PER_RECORD = 20_000


def check_room_for_offsets(table: Offsets, group: str, added: int) -> None:
    too_many_groups = group not in table.groups and len(table.groups) >= MAX_GROUPS
    if added and (too_many_groups or table.count + added > MAX_OFFSETS):
        raise InvalidArgument(
            f"a broker holds at most {MAX_GROUPS} groups and {MAX_OFFSETS} of their offsets: "
            "remove unused ones with `keelmq group delete`"
        )


class OffsetStore(Protocol):
    @property
    def durable(self) -> bool:
        """Whether `store` writes to the log. On a stand-in it does not."""

    @property
    def state(self) -> State:
        """The log's state. On a stand-in its offsets lag behind those of `offsets_of`."""

    def offsets_of(self, group: str) -> dict[QueueKey, StoredOffset]: ...

    def store(self, group: str, offsets: dict[QueueKey, StoredOffset]) -> None: ...

    def new_grant(self, group: str, key: QueueKey) -> int:
        """Draw a grant for a queue. It is never 0, which marks a released queue."""


class LogOffsetStore:
    """A leader's `OffsetStore`, which appends each change to the log."""

    durable = True

    def __init__(self, replica: Replica, random: Random) -> None:
        self._replica = replica
        self._random = random

    @property
    def state(self) -> State:
        return self._replica.store.state

    def offsets_of(self, group: str) -> dict[QueueKey, StoredOffset]:
        return self.state.offsets.of(group)

    def store(self, group: str, offsets: dict[QueueKey, StoredOffset]) -> None:
        known = self.offsets_of(group)
        check_room_for_offsets(self.state.offsets, group, sum(key not in known for key in offsets))
        rows = [(*key, *stored.fields()) for key, stored in offsets.items()]
        for first in range(0, len(rows), _OFFSETS_PER_RECORD):
            part = rows[first : first + _OFFSETS_PER_RECORD]
            self._replica.writer().append(GroupChange.model_construct(group=group, places=part))

    def new_grant(self, group: str, key: QueueKey) -> int:
        return self._random.getrandbits(63) + 1
