"""All the consumer groups of one leadership: members come and go, and grants follow."""

import logging
from collections.abc import Collection, Iterable, Iterator

from keelmq.broker.groups.group import ExternalGroup, Group, Member
from keelmq.broker.groups.offset_store import OffsetStore
from keelmq.broker.groups.stand_in import is_provisional
from keelmq.broker.state.offsets import StoredOffset
from keelmq.protocol.commands.groups import Claim, GroupMember
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import GroupConflict, KeelError
from keelmq.protocol.text import safe_repr

log = logging.getLogger("keelmq.groups")

# A new leader reserves queues for their owners this long. Clients retry twice a second.
RECLAIM_MS = 3000
# Deadlines are checked when one is due, but no more and no less often than this.
_SHORTEST_CHECK_GAP_MS = 250
_LONGEST_CHECK_GAP_MS = 60_000
# A member may have been heard just before a tick, and must see its session lapse before we do.
_TICK_SLACK_MS = 50
# Rebalancing counts its work in these units, each of which takes a few microseconds.
_SLICE_COST = 2000
_GROUP_COST = 50
_GRANT_COST = 2
_GRANTS_PER_STEP = _SLICE_COST // _GRANT_COST


class Coordinator:
    """Owns the groups that have members or reserved queues, and ends the sessions that time out.

    A change only marks its group, and `rebalance` then serves the marked ones in turn, a slice at
    a time. A grant is in the offset store before its member gets the queue. The clock is the sum
    of the ticks, so neither a pause of the process nor a step of the system's clock ends a session.
    """

    def __init__(self, offset_store: OffsetStore) -> None:
        self.offset_store = offset_store
        self.groups: dict[str, Group] = {}
        self.external: dict[str, ExternalGroup] = {}  # Some of these may have lapsed.
        self.now_ms = 0
        self._needs_plan: set[str] = set()  # These have changed since their last plan began.
        self._under_way: dict[str, Iterator[int]] = {}  # the remaining steps of each rebalance
        # Each group of those two is in one of these: it is served in its turn, or after a tick.
        self._due: dict[str, None] = {}
        self._postponed: dict[str, None] = {}
        self._failing: set[str] = set()  # Their grants could not be stored, and that is logged.
        # The starts that "latest" has meant here, by topic id, and then by group and queue.
        self._latest_starts: dict[int, dict[tuple[str, int], StoredOffset]] = {}
        self._topics_revision = offset_store.state.topics.changes.revision
        self._deadlines_checked_ms = 0
        self._next_deadline_ms = 0  # None is earlier, unless a group has changed since.

    def has(self, member: Member) -> bool:
        group = self.groups.get(member.group)
        return group is not None and group.members.get(member.id) is member

    def members_of(self, name: str) -> Collection[Member]:
        group = self.groups.get(name)
        return group.members.values() if group else ()

    def owner_of(self, name: str, key: QueueKey) -> Member | None:
        group = self.groups.get(name)
        return group.owners.get(key) if group else None

    def external_group(self, name: str) -> ExternalGroup | None:
        group = self.external.get(name)
        return group if group and group.is_live(self.now_ms) else None

    def begin_external(self, name: str, grant: int) -> ExternalGroup:
        group = self.external[name] = ExternalGroup(grant)
        return group

    def end_external(self, name: str) -> None:
        self.external.pop(name, None)

    def running_groups(self) -> set[str]:
        names = {name for name, group in self.groups.items() if group.members}
        return names.union(filter(self.external_group, self.external))

    def listed_members(self, name: str) -> list[GroupMember]:
        """List a group's members, whether they are here or at a gateway."""
        if external := self.external_group(name):
            return external.members
        return [GroupMember(it.id, it.client_id, it.address) for it in self.members_of(name)]

    def listed_owner_id(self, name: str, key: QueueKey) -> int | None:
        if external := self.external_group(name):
            return external.owner_ids.get(key)
        return owner.id if (owner := self.owner_of(name, key)) else None

    def check_may_join(self, member: Member) -> None:
        if self.external_group(member.group):
            raise GroupConflict(
                f"group {member.group!r} has members that use a Kafka client: close them first"
            )
        if member.group in self.offset_store.state.shares.groups:
            raise GroupConflict(
                f"group {member.group!r} is shared, so an ordinary consumer cannot join it: give "
                f"it another group, or run `keelmq group delete {member.group}`"
            )
        self._group(member.group).check_may_join(member, self.offset_store.offsets_of(member.group))

    def join(self, member: Member, claims: Iterable[Claim]) -> None:
        self.check_may_join(member)
        member.heard(self.now_ms)
        group = self._group(member.group)
        if member.id not in group.members:
            log.info("%s joined group %s", safe_repr(member.client_id), group.name)
        group.join(member, claims, self.offset_store.offsets_of(group.name))
        self._mark(group.name)

    def store_starts(
        self, name: str, starts: dict[QueueKey, StoredOffset], *, are_latest: bool = False
    ) -> None:
        """Store where a group starts, in those of these queues in which it has no offset yet.

        Starts that `are_latest` hold only until it turns out that the group began earlier.
        """
        known = self.offset_store.offsets_of(name)
        offsets = {key: start for key, start in starts.items() if key not in known}
        self.offset_store.store(name, offsets)
        self._group(name).starts_stored(offsets)
        if are_latest:
            for (topic_id, queue), start in offsets.items():
                self._latest_starts.setdefault(topic_id, {})[name, queue] = start

    def latest_start(self, name: str, key: QueueKey) -> StoredOffset | None:
        topic_id, queue = key
        return self._latest_starts.get(topic_id, {}).get((name, queue))

    def move_starts_back(self, name: str, starts: dict[QueueKey, StoredOffset]) -> None:
        """The group had these starts already, so undo any later ones that "latest" gave it here."""
        known = self.offset_store.offsets_of(name)
        moved = {
            key: StoredOffset(min(start.offset, known[key].offset), start.epoch)
            for key, start in starts.items()
            if (latest := self.latest_start(name, key)) and _is_before(start, latest)
        }
        if moved:
            log.warning("group %s began earlier than was known here, and goes back there", name)
            self.offset_store.store(name, moved)
            self.grants_ended(name, moved)
            for topic_id, queue in moved:
                self._latest_starts[topic_id][name, queue] = moved[topic_id, queue]

    def offsets_replaced(self, name: str, keys: Collection[QueueKey]) -> None:
        """The caller has reset or deleted these offsets, which ends their grants and starts."""
        self.grants_ended(name, keys)
        self.end_external(name)
        self._forget_starts(name, keys)

    def reserve(self, name: str, keys: Iterable[QueueKey]) -> None:
        """Keep these queues for members on their way from a stand-in, if this leader is new."""
        if self.now_ms < RECLAIM_MS:
            self._group(name).reserve(keys)

    def can_adopt(self, name: str, key: QueueKey, grant: int) -> bool:
        """Tell whether a stand-in gave this grant, and nobody has owned the queue here since."""
        if group := self.groups.get(name):
            if key in group.owners:
                return False
            if key in group.never_owned and is_provisional(name, key, None, grant):
                return True
        logged = self.offset_store.state.stored_offset(name, key)
        is_untouched = self.offset_store.offsets_of(name).get(key) == logged
        return is_untouched and is_provisional(name, key, logged, grant)

    def adopt(self, name: str, claims: Iterable[Claim], tags_digest: int) -> None:
        """Store the grants that a stand-in gave, and the progress that was made under them."""
        offsets = self.offset_store.offsets_of(name)
        topics = self.offset_store.state.topics.by_id
        adopted = {}
        for claim in claims:
            key = claim.key
            exists = claim.topic_id in topics and claim.queue < len(topics[claim.topic_id].ends)
            is_stored = key in offsets and offsets[key].grant == claim.grant
            if exists and not is_stored and self.can_adopt(name, key, claim.grant):
                if claim.offset is None:
                    progress = offsets.get(key) or StoredOffset(0)
                else:
                    progress = StoredOffset(claim.offset, claim.epoch)
                adopted[key] = StoredOffset(
                    progress.offset, progress.epoch, claim.grant, tags_digest
                )
        if adopted:
            self.offset_store.store(name, adopted)
            self._group(name).grants_adopted(adopted)
            self._forget_starts(name, adopted)

    def remove(self, member: Member, why: str) -> None:
        """Its grants stay valid until others get the queues, so it may yet come back to them."""
        if self.has(member):
            log.info("%s is out of group %s: %s", safe_repr(member.client_id), member.group, why)
            self.groups[member.group].leave(member)
            self._mark(member.group)

    def grants_ended(self, name: str, keys: Iterable[QueueKey]) -> None:
        """Free these queues, whose grants the caller has ended in the offset store."""
        if group := self.groups.get(name):
            for key in keys:
                group.free(key)
                self._mark(name)

    def topics_changed(self) -> None:
        """Mark the groups that read the topics which have changed since the last call."""
        topics = self.offset_store.state.topics
        changes = topics.changes.since(self._topics_revision)
        self._topics_revision = topics.changes.revision
        changed = set(self._latest_starts) if changes is None else {key[0] for key in changes}
        for group in self.groups.values():
            if changes is None or group.reads_any(changed):
                self._mark(group.name)
        for topic_id in changed:
            if topic_id not in topics.by_id:
                self._latest_starts.pop(topic_id, None)

    def tick(self, step_ms: int) -> None:
        self.now_ms += step_ms
        self._due |= self._postponed
        self._postponed.clear()
        earliest_check_ms = self._deadlines_checked_ms + _SHORTEST_CHECK_GAP_MS
        if self.now_ms >= max(self._next_deadline_ms, earliest_check_ms):
            self._deadlines_checked_ms = self.now_ms
            self._enforce_deadlines()

    def rebalance(self) -> bool:
        """Do one slice of the rebalancing, and tell whether another is due at once.

        Call it after each tick too, for what has had to wait.
        """
        budget = _SLICE_COST
        while self._due and budget > 0:
            budget -= self._advance(next(iter(self._due)), budget)
        return bool(self._due)

    def rebalance_group(self, name: str) -> bool:
        """Do as `rebalance` does, for one group."""
        if name in self._due:
            self._advance(name, _SLICE_COST)
        return name in self._under_way

    def _mark(self, name: str) -> None:
        self._needs_plan.add(name)
        if name not in self._postponed:
            self._due[name] = None

    def _advance(self, name: str, budget: int) -> int:
        """Go on with one group, send it to the back of the line, and return the cost."""
        del self._due[name]
        self._next_deadline_ms = 0
        if name not in self._under_way:
            if self.now_ms < self.groups[name].next_plan_ms:
                self._postponed[name] = None
                return 1
            self._needs_plan.remove(name)
            self._under_way[name] = self._rebalance_steps(self.groups[name])
        spent = _GROUP_COST
        try:
            for cost in self._under_way[name]:
                spent += cost
                if spent >= budget:
                    self._due[name] = None
                    return spent
        except KeelError as error:
            if name not in self._failing:
                log.warning("group %s cannot be given its queues for now: %s", name, error)
            self._failing.add(name)
            self._needs_plan.add(name)
            self._postponed[name] = None
        else:
            self._failing.discard(name)
        del self._under_way[name]
        if name in self._needs_plan:
            self._mark(name)
        return spent

    def _group(self, name: str) -> Group:
        if name not in self.groups:
            offsets = self.offset_store.offsets_of(name) if self.now_ms < RECLAIM_MS else {}
            granted = (key for key, stored in offsets.items() if stored.grant)
            self.groups[name] = Group(name, reserved=granted)
            self._mark(name)
        return self.groups[name]

    def _forget_starts(self, name: str, keys: Iterable[QueueKey]) -> None:
        for topic_id, queue in keys:
            self._latest_starts.get(topic_id, {}).pop((name, queue), None)

    def _enforce_deadlines(self) -> None:
        now_ms = self.now_ms
        self._next_deadline_ms = 0 if now_ms < RECLAIM_MS else now_ms + _LONGEST_CHECK_GAP_MS
        self.external = {name: it for name, it in self.external.items() if it.is_live(now_ms)}
        for group in self.groups.values():
            if not group.members or (group.reserved and now_ms >= RECLAIM_MS):
                self._mark(group.name)
            for member in list(group.members.values()):
                if member.replies_waiting:
                    member.heard(now_ms)
                expires_ms = member.heard_ms + member.session_timeout_ms + _TICK_SLACK_MS
                deadline_ms = min([expires_ms, *filter(None, member.owned.values())])
                self._next_deadline_ms = min(self._next_deadline_ms, deadline_ms)
                if expires_ms < now_ms:
                    self.remove(member, "it was silent for its session timeout")
                elif deadline_ms < now_ms and not member.replies_waiting:
                    self.remove(member, "it did not release a queue in time")

    def _rebalance_steps(self, group: Group) -> Iterator[int]:
        """Yield the cost of each step. Anything may change between two of them."""
        if self.now_ms >= RECLAIM_MS:
            group.end_reservations()
            if not group.members:
                del self.groups[group.name]
                return
        state = self.offset_store.state
        topics = state.topics.by_id
        subscribed = set().union(*{member.topics for member in group.members.values()})
        layouts = [topics[topic_id].layout for topic_id in sorted(subscribed & topics.keys())]
        yield from group.plan(layouts, state.broker_group)
        group.ask_for_releases(self.now_ms)
        group.pause_if_large(self.now_ms)
        free = group.free_queues()
        yield len(group.owners) + len(free)
        for first in range(0, len(free), _GRANTS_PER_STEP):
            keys = free[first : first + _GRANTS_PER_STEP]
            self._grant(group, keys)
            yield len(keys) * _GRANT_COST

    def _grant(self, group: Group, keys: list[QueueKey]) -> None:
        start_of = self.offset_store.state.topics.start_of
        grants = {
            key: member
            for key in keys
            if (member := group.next_owner(key)) and start_of(key) is not None
        }
        changes = {key: self._granted_offset(key, member) for key, member in grants.items()}
        if changes:
            self.offset_store.store(group.name, changes)
        for key, member in grants.items():
            group.give(key, member)

    def _granted_offset(self, key: QueueKey, member: Member) -> StoredOffset:
        """Return the queue's stored offset with a new grant for this member."""
        topic_id, queue = key
        state = self.offset_store.state
        topic = state.topics.by_id[topic_id]
        offsets = self.offset_store.offsets_of(member.group)
        stored = offsets.get(key) or StoredOffset(topic.starts[queue])
        has_work = stored.offset < topic.ends[queue] or state.parked_count(member.group, key)
        if stored.grant and has_work:  # The last owner vanished, perhaps because of a message.
            stored = stored._replace(crashes=stored.crashes + 1)
        grant = self.offset_store.new_grant(member.group, key)
        return stored._replace(grant=grant, tags_digest=member.tags_digest, metadata="")


def _is_before(start: StoredOffset, later: StoredOffset) -> bool:
    """A higher offset in an earlier epoch was in a tail that has been lost."""
    return start.offset < later.offset or (
        start.offset > later.offset and start.epoch < later.epoch
    )
