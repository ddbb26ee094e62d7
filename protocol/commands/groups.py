"""Commands about consumer groups. Each broker group's leader answers for its own queues.

A *grant* is the random number under which a member owns a queue: a fencing token. It is stored
beside the queue's offset, so it fences pulls and commits across restarts and failovers.
"""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.limits import (
    MAX_GROUP_QUEUES,
    MAX_GROUP_TAGS,
    MAX_GROUP_TOPICS,
    MAX_SESSION_TIMEOUT_MS,
    MIN_SESSION_TIMEOUT_MS,
)
from keelmq.protocol.names import GroupName
from keelmq.protocol.wire_model import U32, U64, Failure, Request, ShortText, WireModel


class Subscribed(NamedTuple):
    topic_id: U64
    start_below: U32  # `start` applies to the queues below this one. Later ones are read whole.


class Claim(NamedTuple):
    """A queue that a member owned before it joined again."""

    topic_id: U64
    queue: U32
    grant: U64
    offset: U64 | None = None  # This is the latest that it has committed, or tried to.
    epoch: U64 = 0

    @property
    def key(self) -> QueueKey:
        return self.topic_id, self.queue


class Granted(NamedTuple):
    """A queue that a member owns, and the offset from which it reads.

    `crashes` counts the owners in a row that vanished with work to do and nothing committed. After
    some, an owner handles messages singly and first stores each one's offset as `suspect`.
    `strikes` counts how often the handling of that message has begun.
    """

    topic_id: U64
    queue: U32
    grant: U64
    offset: U64
    epoch: U64  # The first pull's cursor takes this.
    revoked: bool  # The member should finish what is in progress, and release the queue.
    parked: U32 = 0
    crashes: U32 = 0
    suspect: U64 = 0
    strikes: U32 = 0

    @property
    def key(self) -> QueueKey:
        return self.topic_id, self.queue


class AssignmentReply(WireModel):
    version: U64
    queues: list[Granted] | None  # These are all that it owns. None means that it knows them.
    stand_in: bool = False  # These queues come from a broker that can store nothing.


class JoinGroup(Request):
    """Become a member until this connection closes. Joining again changes the topics."""

    op = "join_group"
    group: GroupName
    member_id: U64  # It is the same at every broker, and higher for later members.
    topics: Annotated[list[Subscribed], Field(max_length=MAX_GROUP_TOPICS)]
    tags: Annotated[list[ShortText], Field(max_length=MAX_GROUP_TAGS)] | None = None
    start: Literal["earliest", "latest"] | U64 = "earliest"  # A number is a time in ms.
    session_timeout_ms: Annotated[int, Field(ge=MIN_SESSION_TIMEOUT_MS, le=MAX_SESSION_TIMEOUT_MS)]
    release_timeout_ms: U64
    claims: Annotated[list[Claim], Field(max_length=MAX_GROUP_QUEUES)] = Field(default=[])
    from_stand_in: bool = False  # Its group may then own queues under grants that are not stored.

    class Reply(AssignmentReply):
        pass


class SyncGroup(Request):
    """A member's heartbeat. After `assignment_lost` it must join again."""

    op = "sync_group"
    version: U64

    class Reply(AssignmentReply):
        pass


class GroupChanged(Request):
    """A notice to a member that it should sync now."""

    op = "group_changed"


class LeaveGroup(Request):
    op = "leave_group"

    class Reply(WireModel):
        pass


class OffsetCommit(NamedTuple):
    topic_id: U64
    queue: U32
    grant: U64
    offset: U64 | None  # None keeps the stored offset.
    epoch: U64
    release: bool
    suspect: U64 = 0
    strikes: U32 = 0

    @property
    def key(self) -> QueueKey:
        return self.topic_id, self.queue

    def claim(self) -> Claim:
        return Claim(self.topic_id, self.queue, self.grant, self.offset, self.epoch)


class SettledAt(NamedTuple):
    """A log position, from a reply to `settle`, and the commits that rely on it."""

    epoch: U64
    position: U64
    commits: Annotated[list[U32], Field(max_length=MAX_GROUP_QUEUES)]  # by index in `offsets`


class CommitOffsets(Request):
    op = "commit_offsets"
    group: GroupName
    offsets: Annotated[list[OffsetCommit], Field(max_length=MAX_GROUP_QUEUES)]
    # A commit may pass a parked message or a dead letter only while the log has that record.
    settled: Annotated[list[SettledAt], Field(max_length=MAX_GROUP_QUEUES)] = Field(default=[])

    class Reply(WireModel):
        # Each kind of failure comes once, with the indexes of the offsets that met it.
        failures: list[tuple[Failure, list[U32]]]
        # A stand-in says False. It only keeps them for the next owners, so send them again.
        stored: bool = True


class Start(NamedTuple):
    topic_id: U64
    queue: U32
    offset: U64
    epoch: U64


class StoreStarts(Request):
    """From a former stand-in to the leader: store these, wherever the group has no offset."""

    op = "store_starts"
    group: GroupName
    starts: Annotated[list[Start], Field(max_length=MAX_GROUP_QUEUES)]

    class Reply(WireModel):
        pass


class ListGroups(Request):
    """List one page of groups in name order, starting after `after`."""

    op = "list_groups"
    after: str = ""

    class Reply(WireModel):
        groups: list[GroupName]
        more: bool


class GroupMember(NamedTuple):
    member_id: U64
    client_id: str
    address: str


class GetGroup(Request):
    """Both lists are empty if this broker group has never heard of it."""

    op = "get_group"
    group: GroupName

    class Reply(WireModel):
        topics: list[tuple[U64, str]]  # These are ids and names of those that it has offsets in.
        members: list[GroupMember]
        shared: bool = False
        dead_letters: U64 = 0  # These are kept here, and neither resent nor dismissed.


class GroupOffset(NamedTuple):
    queue: U32
    committed: U64 | None
    start: U64
    end: U64
    unread_age_ms: U64 | None  # It is None unless it was asked for and can be read.
    owner: U64 | None  # This is a member's id.
    parked: U32 = 0
    lines_due: U32 = 0


class JobCounts(NamedTuple):
    """A shared group's messages in one queue."""

    lag: U64  # These are neither done nor parked.
    ready: U64
    running: U64
    waiting: U64  # These are parked, and not yet due.


class GetGroupOffsets(Request):
    op = "get_group_offsets"
    cancellable = True
    group: GroupName
    topic_id: U64
    queues: Annotated[list[U32], Field(max_length=MAX_GROUP_QUEUES)]
    ages: bool = False

    class Reply(WireModel):
        queues: list[GroupOffset]
        jobs: list[JobCounts | None] | None = None  # A shared group has an item for each queue.
        metadata: list[tuple[U32, str]] = Field(default=[])  # An external commit's, by queue.
        # By queue, so many messages count both as parked and in the lag.
        parked_in_lag: list[tuple[U32, U32]] = Field(default=[])


class ResetOffsets(Request):
    """Store (queue, offset) pairs whoever owns the queues. Those are granted afresh."""

    op = "reset_offsets"
    group: GroupName
    topic_id: U64
    offsets: Annotated[list[tuple[U32, U64]], Field(max_length=MAX_GROUP_QUEUES)]
    skip: bool = False  # If so, a shared group keeps what it has finished after those offsets.

    class Reply(WireModel):
        pass


class DeleteGroup(Request):
    """Forget a group's offsets. Refused while it has members."""

    op = "delete_group"
    group: GroupName

    class Reply(WireModel):
        pass
