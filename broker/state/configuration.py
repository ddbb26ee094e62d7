"""Raft's configuration: the replicas of a broker group, and which of them vote."""

from collections.abc import Iterable, Iterator
from typing import Any

from keelmq.broker.state.changes import Member
from keelmq.broker.state.rows import check_width
from keelmq.protocol.commands.replication import FOUNDING, Stamp

FROM_LEVEL = 2


class Configuration:
    """It never changes. Its `stamp` is its record's epoch and position, so a later one's is higher.

    A member that does not vote is a *learner*: it gets the log, and counts toward nothing.
    """

    def __init__(self, members: Iterable[Member], stamp: Stamp = FOUNDING) -> None:
        self.stamp = stamp
        self.members = {member.id: member for member in sorted(members)}
        self.voters = [each.id for each in self.members.values() if each.state == "voter"]
        self.learners = [each for each in self.members.values() if each.state != "voter"]
        self.majority = len(self.voters) // 2 + 1

    def lies_before(self, position: int) -> bool:
        _epoch, own_position = self.stamp
        return self.stamp == FOUNDING or own_position < position

    def members_but(self, broker_id: int) -> list[Member]:
        return [member for member in self.members.values() if member.id != broker_id]


class LoggedConfiguration:
    """Owns the log's latest configuration. A group has none until its members first change."""

    def __init__(self) -> None:
        self.latest: Configuration | None = None

    def parts(self, elapsed_ms: int) -> Iterator[list[Any]]:
        if self.latest is not None:
            yield [(*self.latest.stamp, list(self.latest.members.values()))]

    def restore(self, rows: list[Any]) -> None:
        check_width(rows, 3, "configuration")
        ((epoch, position, members),) = rows
        check_width(members, len(Member._fields), "configuration")
        self.latest = Configuration(map(Member._make, members), (epoch, position))
