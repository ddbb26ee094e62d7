"""One group in Kafka's classic protocol, whose leader is a member and assigns the partitions.

    from              when                                         to
    EMPTY             a member joins                               JOINING
    JOINING           all have joined, or the others are too late  SYNCING
    SYNCING           the leader has sent the assignments          STABLE
    SYNCING, STABLE   a member comes, goes or changes              JOINING
    any               the last member goes                         EMPTY

It does no I/O, and its clock is the sum of its ticks.
"""

import asyncio
import uuid
from collections import Counter
from enum import Enum

from kafka.errors import (
    FencedInstanceIdError,
    GroupMaxSizeReachedError,
    IllegalGenerationError,
    InconsistentGroupProtocolError,
    MemberIdRequiredError,
    RebalanceInProgressError,
    UnknownMemberIdError,
)

from keelmq.gateway.groups.member import MEMBER_BYTES, Joined, Member
from keelmq.protocol.limits import MAX_GROUP_MEMBERS

# Members that start together then mostly share the first generation.
_FIRST_JOIN_DELAY_MS = 200
_MAX_CLIENT_ID_IN_MEMBER_ID = 128


class State(Enum):
    """The values are Kafka's names."""

    EMPTY = "Empty"
    JOINING = "PreparingRebalance"
    SYNCING = "CompletingRebalance"
    STABLE = "Stable"


class Group:
    """Owns the members and the generation. A call that is refused raises Kafka's error."""

    def __init__(self) -> None:
        self.state = State.EMPTY
        self.generation = 0
        self.protocol = ""
        self.members: dict[str, Member] = {}
        self.revision = 0  # It rises whenever the members or their assignments change.
        self._members_bytes = 0
        self._now_ms = 0
        self._leader_id = ""
        self._static_ids: dict[str, str] = {}  # These are members' ids, by instance id.
        self._offered_ids: dict[str, int] = {}  # Each has the time at which it expires.
        self._complete_from_ms = 0
        self._deadline_ms = 0  # The joins or the syncs must be in by then.

    @property
    def is_deserted(self) -> bool:
        return not self.members and not self._offered_ids

    @property
    def size_bytes(self) -> int:
        return self._members_bytes + MEMBER_BYTES * len(self._offered_ids)

    @property
    def protocol_type(self) -> str:
        return next((member.protocol_type for member in self.members.values()), "")

    def join(self, member: Member, *, version: int, room_bytes: int) -> asyncio.Future[Joined]:
        """A new member has an empty id, which is filled in even if the join is refused."""
        is_restart = not member.id and member.instance_id in self._static_ids
        old = None
        if is_restart:
            old = self.members[self._static_ids[str(member.instance_id)]]
        elif member.id and member.id not in self._offered_ids:
            old = self._known(member.id, member.instance_id)
            member.instance_id = old.instance_id
        self._check_protocols(member, old)
        if old is None and member.instance_id in self._static_ids:
            raise FencedInstanceIdError()
        if member.size_bytes - (old.size_bytes if old else 0) > room_bytes:
            raise GroupMaxSizeReachedError()
        if old is None and self._offered_ids.pop(member.id, None) is None:
            self._admit(member, must_confirm=version >= 4 and member.instance_id is None)
        elif is_restart:
            member.id = _new_id(member)

        joining = member.joining = asyncio.get_running_loop().create_future()
        was_leader = old is not None and old.id == self._leader_id
        self._put(member, old)
        if old is None or self._needs_rebalance(member, old, is_restart=is_restart):
            self._rebalance()
        elif is_restart and was_leader and version < 9:
            # Such a client would assign if it knew that it leads, and nobody would hear of it.
            self._answer_join(member, leader_id=old.id)
        else:
            self._answer_join(member, self._leader_id, keeps_assignment=is_restart and was_leader)
        return joining

    def sync(
        self, member: Member, assignments: dict[str, bytes], room_bytes: int
    ) -> asyncio.Future[bytes]:
        if self.state is State.JOINING:
            raise RebalanceInProgressError()
        assigns = self.state is State.SYNCING and member.id == self._leader_id
        if assigns:
            self._assign(assignments, room_bytes)
        member.refuse_waits(RebalanceInProgressError())
        syncing = member.syncing = asyncio.get_running_loop().create_future()
        member.has_synced = True
        if assigns:
            for each in self.members.values():
                self._answer_sync(each)
        elif self.state is State.STABLE:
            self._answer_sync(member)
        return syncing

    def heard_from(self, member_id: str, instance_id: str | None, generation: int) -> Member:
        """Check that a request is from a member of this generation, and renew its session."""
        member = self._known(member_id, instance_id)
        if generation != self.generation:
            raise IllegalGenerationError()
        member.heard_ms = self._now_ms
        return member

    def leave(self, member_id: str, instance_id: str | None) -> None:
        """An administrator names a static member by its instance id alone."""
        if self._offered_ids.pop(member_id, None) is None:
            member_id = member_id or self._static_ids.get(instance_id or "", "")
            self._remove(self._known(member_id, instance_id))
            self._rebalance()

    def dissolve(self, error: Exception) -> None:
        for member in list(self.members.values()):
            member.refuse_waits(error)
            self._remove(member)
        self._offered_ids.clear()
        self.state = State.EMPTY

    def tick(self, step_ms: int) -> None:
        now_ms = self._now_ms = self._now_ms + step_ms
        self._offered_ids = {key: at for key, at in self._offered_ids.items() if at > now_ms}
        is_late = now_ms > self._deadline_ms
        gone = [it for it in self.members.values() if self._has_lapsed(it, is_late=is_late)]
        for member in gone:
            self._remove(member)
        if gone:
            self._rebalance()
        elif self.state is State.JOINING:
            self._complete_joins()

    def _has_lapsed(self, member: Member, *, is_late: bool) -> bool:
        if member.joining or member.syncing:
            return False
        if self._now_ms > member.heard_ms + member.session_timeout_ms:
            return True
        if self.state is State.JOINING:  # A static member keeps its place while it restarts.
            return is_late and member.instance_id is None
        return is_late and not member.has_synced

    def _known(self, member_id: str, instance_id: str | None) -> Member:
        if self._static_ids.get(instance_id or "", member_id) != member_id:
            raise FencedInstanceIdError()
        if member_id not in self.members:
            raise UnknownMemberIdError()
        return self.members[member_id]

    def _check_protocols(self, member: Member, old: Member | None) -> None:
        others = [each for each in self.members.values() if each is not old]
        common = set(member.protocols).intersection(*(each.protocols for each in others))
        is_same_type = not others or others[0].protocol_type == member.protocol_type
        if not (member.protocol_type and common and is_same_type):
            raise InconsistentGroupProtocolError()

    def _admit(self, member: Member, *, must_confirm: bool) -> None:
        """A client that must confirm its id leaves no ghost behind if its first join times out."""
        if len(self.members) + len(self._offered_ids) >= MAX_GROUP_MEMBERS:
            raise GroupMaxSizeReachedError()
        member.id = _new_id(member)
        if must_confirm:
            self._offered_ids[member.id] = self._now_ms + member.session_timeout_ms
            raise MemberIdRequiredError()

    def _assign(self, assignments: dict[str, bytes], room_bytes: int) -> None:
        members = self.members.values()
        growth = sum(len(assignments.get(it.id, b"")) - len(it.assignment) for it in members)
        if growth > room_bytes:
            raise GroupMaxSizeReachedError()
        for member in members:
            member.assignment = assignments.get(member.id, b"")
        self._members_bytes += growth
        self.state = State.STABLE
        self.revision += 1

    def _put(self, member: Member, old: Member | None) -> None:
        member.heard_ms = self._now_ms
        self._members_bytes += member.size_bytes
        if old is not None:
            self._members_bytes -= old.size_bytes
            member.assignment = old.assignment
            member.has_synced = old.has_synced
            is_same = old.id == member.id
            old.refuse_waits(RebalanceInProgressError() if is_same else FencedInstanceIdError())
            del self.members[old.id]
            if self._leader_id == old.id:
                self._leader_id = member.id
        self.members[member.id] = member
        if member.instance_id is not None:
            self._static_ids[member.instance_id] = member.id
        self.revision += 1

    def _remove(self, member: Member) -> None:
        member.refuse_waits(UnknownMemberIdError())
        del self.members[member.id]
        self._members_bytes -= member.size_bytes + len(member.assignment)
        if member.instance_id is not None:
            del self._static_ids[member.instance_id]
        self.revision += 1

    def _needs_rebalance(self, member: Member, old: Member, *, is_restart: bool) -> bool:
        """Otherwise the member has only missed an answer, or is static and has restarted."""
        if self.state is State.JOINING:
            return True
        if is_restart:
            return (
                self.state is State.SYNCING  # The leader is assigning to the old id.
                or self.protocol not in member.protocols
                or member.subscribed_topics(self.protocol) != old.subscribed_topics(self.protocol)
            )
        # A leader joins again when its topics have grown.
        is_leader = self.state is State.STABLE and member.id == self._leader_id
        return is_leader or member.protocols != old.protocols

    def _rebalance(self) -> None:
        if not self.members:
            self.state = State.EMPTY
            return
        if self.state is not State.JOINING:
            delay_ms = _FIRST_JOIN_DELAY_MS if self.state is State.EMPTY else 0
            self._complete_from_ms = self._now_ms + delay_ms
            self.state = State.JOINING
            self._start_timeout()
            for member in self.members.values():
                if member.syncing:
                    member.heard_ms = self._now_ms
                    member.refuse_waits(RebalanceInProgressError())
        self._complete_joins()

    def _start_timeout(self) -> None:
        longest_ms = max(member.rebalance_timeout_ms for member in self.members.values())
        self._deadline_ms = self._now_ms + longest_ms

    def _complete_joins(self) -> None:
        is_late = self._now_ms > self._deadline_ms
        members = self.members.values()
        if self._now_ms < self._complete_from_ms or not all(
            member.joining or (is_late and member.instance_id is not None) for member in members
        ):
            return
        if not (joined := [member for member in members if member.joining]):
            return
        self.state = State.SYNCING
        self.generation += 1
        self.protocol = self._elect_protocol()
        if self.members.get(self._leader_id) not in joined:
            self._leader_id = joined[0].id
        self._start_timeout()
        for member in members:
            member.has_synced = member.joining is None  # An absent static member owes no sync.
        for member in joined:
            self._answer_join(member, self._leader_id)

    def _elect_protocol(self) -> str:
        """Each member votes for its favourite among those that all have."""
        offers = [member.protocols for member in self.members.values()]
        common = set(offers[0]).intersection(*offers)
        votes = Counter(next(name for name in offer if name in common) for offer in offers)
        ((winner, _votes),) = votes.most_common(1)
        return winner

    def _answer_join(
        self, member: Member, leader_id: str, *, keeps_assignment: bool = False
    ) -> None:
        members = list(self.members.values()) if member.id == leader_id else []
        joined = Joined(
            member.id, self.generation, self.protocol, leader_id, members, keeps_assignment
        )
        if member.joining is not None and not member.joining.done():
            member.joining.set_result(joined)
        member.joining = None
        member.heard_ms = self._now_ms

    def _answer_sync(self, member: Member) -> None:
        if member.syncing is not None:
            if not member.syncing.done():
                member.syncing.set_result(member.assignment)
            member.syncing = None
            member.heard_ms = self._now_ms


def _new_id(member: Member) -> str:
    return (
        f"{(member.instance_id or member.client_id)[:_MAX_CLIENT_ID_IN_MEMBER_ID]}-{uuid.uuid4()}"
    )
