"""One consumer group, as one broker group's leader sees it.

Each queue has at most one *owner*, who has its grant, and one *target*, who should have it. An
owner that is not the target is asked to release the queue. The target gets it then, or at a
deadline. After a restart or a failover, each queue with a grant in the log is *reserved* for a
while, so that its owner can come back to it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from keelmq.broker.groups.assignor import Balancer, favoured_members
from keelmq.broker.state.machine import State
from keelmq.broker.state.offsets import StoredOffset
from keelmq.protocol.commands.gateways import EXTERNAL_GROUP_TIMEOUT_MS, ExternalMember
from keelmq.protocol.commands.groups import Claim, Granted, GroupMember
from keelmq.protocol.commands.topics import QueueKey, TopicLayout
from keelmq.protocol.errors import Busy, GroupConflict
from keelmq.protocol.limits import MAX_GROUP_MEMBERS
from keelmq.protocol.packing import digest
from keelmq.protocol.text import safe_repr

GroupOffsets = Mapping[QueueKey, StoredOffset]

# Planning takes time in proportion to a group's members and queues. A group above this size
# pauses after each plan, so that a crowd that joins costs a few plans, and not several for each.
_LARGE_GROUP_SIZE = 100
_SIZE_PER_PAUSE_MS = 25
_LONGEST_PAUSE_MS = 400


@dataclass(eq=False)
class Member:
    """One consumer in a group. It owns its session and the version of its assignment.

    Its `Group` alone writes `owned`.
    """

    id: int
    group: str
    client_id: str
    address: str
    topics: frozenset[int]
    tags: list[str] | None
    session_timeout_ms: int
    release_timeout_ms: int
    notify: Callable[[], object]
    heard_ms: int = 0
    replies_waiting: int = 0  # These wait for the broker, so the member's session must not expire.
    version: int = 1
    notified: bool = True
    # Each queue has the time by which the member must release it, or None if it may keep it.
    owned: dict[QueueKey, int | None] = field(default_factory=dict)

    @cached_property
    def tags_digest(self) -> int:
        return digest(self.tags)

    def heard(self, now_ms: int) -> None:
        self.heard_ms = now_ms

    def assignment_changed(self) -> None:
        """Send at most one notice for each sync, so none pile up for a member that reads none."""
        self.version += 1
        if not self.notified:
            self.notified = True
            self.notify()

    @contextmanager
    def waiting_for_broker(self) -> Iterator[None]:
        self.replies_waiting += 1
        try:
            yield
        finally:
            self.replies_waiting -= 1

    def reply_prepared(self) -> None:
        """Note that a reply with the present assignment is waiting for a commit."""
        self.notified = False
        self.replies_waiting += 1

    def reply_sent(self, now_ms: int) -> None:
        self.replies_waiting -= 1
        self.heard_ms = now_ms

    def assignment(self, offsets: GroupOffsets, state: State) -> list[Granted]:
        return [
            Granted(
                *key,
                grant=stored.grant,
                offset=stored.offset,
                epoch=stored.epoch,
                revoked=release_by is not None,
                parked=state.parked_count(self.group, key),
                crashes=stored.crashes,
                suspect=stored.suspect,
                strikes=stored.strikes,
            )
            for key, release_by in self.owned.items()
            if (stored := offsets.get(key))
        ]


class Group:
    """Owns a group's members, and the owner and the target of each queue.

    `owners` and the members' `owned` always agree. A queue is granted only while it has no owner
    and is not reserved.
    """

    def __init__(self, name: str, reserved: Iterable[QueueKey]) -> None:
        self.name = name
        self.members: dict[int, Member] = {}
        self.owners: dict[QueueKey, Member] = {}
        self.reserved = set(reserved)
        self.never_owned: set[QueueKey] = set()  # This leader stored their start offsets.
        self.next_plan_ms = 0
        self._targets: dict[QueueKey, int] = {}

    def check_may_join(self, member: Member, offsets: GroupOffsets) -> None:
        """Offsets are shared, so a member with another filter would skip the others' messages."""
        for other in self.members.values():
            if other.tags != member.tags and other.id != member.id and other.topics & member.topics:
                raise GroupConflict(
                    f"group {self.name!r} reads this topic with {_describe_filter(other)} (member "
                    f"{safe_repr(other.client_id)}), and this consumer asks for "
                    f"{_describe_filter(member)}: use the same tags or another group. To change a "
                    "group's tags, close all its members first"
                )
        reserved_filters = {
            stored.tags_digest
            for topic_id, queue in self.reserved
            if topic_id in member.topics
            and (stored := offsets.get((topic_id, queue)))
            and stored.grant
        }
        if reserved_filters - {member.tags_digest}:
            raise Busy(f"group {self.name!r} had other tags, and its members may yet return")
        if len(self.members) >= MAX_GROUP_MEMBERS and member.id not in self.members:
            raise GroupConflict(f"group {self.name!r} is full, with {MAX_GROUP_MEMBERS} members")

    def reads_any(self, topic_ids: set[int]) -> bool:
        return any(not topic_ids.isdisjoint(member.topics) for member in self.members.values())

    def join(self, member: Member, claims: Iterable[Claim], offsets: GroupOffsets) -> None:
        """Add the member. It replaces an earlier one of the same id, and takes over its queues."""
        earlier = self.members.get(member.id)
        self.members[member.id] = member
        if earlier is not None:
            for key, release_by in list(earlier.owned.items()):
                self.give(key, member)
                member.owned[key] = release_by
        for claim in claims:
            key = claim.key
            is_valid = claim.grant and key in offsets and offsets[key].grant == claim.grant
            if is_valid and key not in self.owners:
                self.give(key, member)
                self._targets[key] = member.id

    def leave(self, member: Member) -> None:
        del self.members[member.id]
        for key in member.owned:
            del self.owners[key]

    def give(self, key: QueueKey, member: Member) -> None:
        self.free(key)
        self.owners[key] = member
        member.owned[key] = None
        member.assignment_changed()

    def free(self, key: QueueKey) -> None:
        self.reserved.discard(key)
        self.never_owned.discard(key)
        if owner := self.owners.pop(key, None):
            del owner.owned[key]
            owner.assignment_changed()

    def reserve(self, keys: Iterable[QueueKey]) -> None:
        self.reserved.update(key for key in keys if key not in self.owners)

    def end_reservations(self) -> None:
        self.reserved.clear()

    def starts_stored(self, keys: Iterable[QueueKey]) -> None:
        self.never_owned.update(keys)

    def grants_adopted(self, keys: Iterable[QueueKey]) -> None:
        self.never_owned.difference_update(keys)

    def plan(self, layouts: list[TopicLayout], here: str) -> Iterator[int]:
        """Choose the targets, and yield the cost of each step. `here` names this broker group.

        The group may change between two steps. It is then planned for again, afterwards.
        """
        queues: list[QueueKey] = []
        queues_before = 0
        spans_brokers = False
        for layout in layouts:
            homes = [layout.brokers[index] for index in layout.placement]
            queues += [(layout.topic_id, queue) for queue, home in enumerate(homes) if home == here]
            queues_before += sum(home < here for home in homes)
            spans_brokers |= homes.count(here) < len(homes)
        if self.reserved:
            queues = [key for key in queues if key not in self.reserved]
        assignable = set(queues)
        for key in [key for key in self.owners if key not in assignable]:
            self.free(key)
        favoured: set[int] = set()
        if self.members and spans_brokers:
            favoured = favoured_members(self.members, queues_before, len(queues))
        subscriptions = {member.id: member.topics for member in self.members.values()}
        balancer = Balancer(queues, subscriptions, self._targets, favoured)
        self._targets = {}  # This gathers the queues that members claim meanwhile, which they keep.
        yield len(queues) + len(subscriptions)
        yield from balancer.even_out()
        self._targets = balancer.result() | self._targets
        yield len(queues)

    def ask_for_releases(self, now_ms: int) -> None:
        """Have each owner that is not the target release the queue."""
        for key, owner in self.owners.items():
            if self.reserved:  # The loads are not known yet, so nothing is worth moving.
                self._targets[key] = owner.id
            stays = self._targets.get(key) == owner.id
            if stays != (owner.owned[key] is None):
                owner.owned[key] = None if stays else now_ms + owner.release_timeout_ms
                owner.assignment_changed()

    def free_queues(self) -> list[QueueKey]:
        return [key for key in self._targets if key not in self.owners]

    def next_owner(self, key: QueueKey) -> Member | None:
        """Return the queue's target, if that may be granted it now."""
        topic_id, _queue = key
        member = self.members.get(self._targets[key])
        is_free = key not in self.owners and key not in self.reserved
        return member if member and is_free and topic_id in member.topics else None

    def pause_if_large(self, now_ms: int) -> None:
        size = len(self.members) + len(self._targets)
        if size > _LARGE_GROUP_SIZE:
            self.next_plan_ms = now_ms + min(size // _SIZE_PER_PAUSE_MS, _LONGEST_PAUSE_MS)


class ExternalGroup:
    """A group whose members are at a gateway. It owns what that gateway last said of them."""

    def __init__(self, grant: int) -> None:
        self.grant = grant
        self.members: list[GroupMember] = []
        self.owner_ids: dict[QueueKey, int] = {}
        self._heard_ms = 0
        self._is_connected: Callable[[], bool] = lambda: False

    def heard(self, now_ms: int, is_connected: Callable[[], bool]) -> None:
        self._heard_ms = now_ms
        self._is_connected = is_connected

    def is_live(self, now_ms: int) -> bool:
        return now_ms - self._heard_ms <= EXTERNAL_GROUP_TIMEOUT_MS and self._is_connected()

    def set_members(self, members: list[ExternalMember]) -> None:
        self.members = [GroupMember(it.member_id, it.client_id, it.address) for it in members]
        self.owner_ids = {key: member.member_id for member in members for key in member.queues}


def _describe_filter(member: Member) -> str:
    return "no tag filter" if member.tags is None else f"the tags {safe_repr(member.tags)}"
