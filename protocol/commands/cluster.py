"""Commands with which an operator inspects and steers one broker."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from keelmq.protocol.addresses import Address
from keelmq.protocol.commands.replication import FOUNDING, MemberState, Mode, Stamp
from keelmq.protocol.features import FIRST_FEATURE_LEVEL, MEMBER_CHANGES
from keelmq.protocol.wire_model import U32, U64, Request, WireModel

Role = Literal["leader", "follower", "candidate", "recovering"]
MAX_UNREAD_ROWS = 1000
BrokerId = Annotated[int, Field(ge=0, le=255)]


class ReplicaProgress(NamedTuple):
    broker_id: U32
    position: U64 | None  # It has the log up to here. None means that this is unknown.
    in_sync: bool


class Learner(NamedTuple):
    broker_id: U32
    state: MemberState
    obstacle: str | None  # Only a leader says why it cannot vote yet.


class GetStatus(Request):
    """Every replica answers, for itself."""

    op = "get_status"
    needs: ClassVar[Mapping[str, str]] = {"of_leader": MEMBER_CHANGES}
    of_leader: bool = False  # If so, any other replica refuses.

    class Reply(WireModel):
        mode: Mode
        flush: str
        role: Role
        standing_in: bool  # It serves readers while its broker group can take no writes.
        epoch: U64
        leader_id: U32 | None
        members: list[U32]
        addresses: list[str]  # These are the members'.
        log_start: U64
        log_end: U64
        flushed: U64
        committed: U64
        read_only: bool
        min_in_sync: U32
        replicas: list[ReplicaProgress]  # Only a leader lists them, itself included.
        free_disk_bytes: U64
        feature_level: U32 = FIRST_FEATURE_LEVEL  # This is its log's level.
        problem: str | None  # This says why it stays out of its broker group, or waits.
        configuration: Stamp = FOUNDING  # This is the one that `members` is from.
        learners: list[Learner] = Field(default=[])  # These members do not vote.


class TransferLeader(Request):
    """Ask a Raft leader to step down for that replica. It answers when it has."""

    op = "transfer_leader"
    broker_id: U32

    class Reply(WireModel):
        pass


class AddReplica(Request):
    """Ask a Raft leader for a new member, or for a member's new address. It is safe to repeat.

    The reply comes once the replica is a learner. It votes by itself when it has caught up.
    """

    op = "add_replica"
    needs: ClassVar[Mapping[str, str]] = {"op": MEMBER_CHANGES}
    broker_id: BrokerId
    address: Address

    class Reply(WireModel):
        pass


class RemoveReplica(Request):
    """The reply comes once the replica has no vote. It is safe to repeat."""

    op = "remove_replica"
    needs: ClassVar[Mapping[str, str]] = {"op": MEMBER_CHANGES}
    broker_id: BrokerId

    class Reply(WireModel):
        pass


class SetReadOnly(Request):
    """Ask a leader that its broker group take no messages and get no new queues, or do so again."""

    op = "set_read_only"
    read_only: bool

    class Reply(WireModel):
        pass


class Promote(Request):
    """Ask a slave to become the master. It answers when it is."""

    op = "promote"
    force: bool = False
    min_in_sync: Annotated[int, Field(ge=1, le=256)] | None = None

    class Reply(WireModel):
        epoch: U64
        lossless: bool
        reached: list[U32]
        min_in_sync: U32


class Unread(NamedTuple):
    group: str | None  # It is None for a topic that no group reads.
    topic: str
    messages: U64


class PlanTrim(Request):
    """Ask a leader where its log could start. All the conditions given must hold."""

    op = "plan_trim"
    older_than_ms: U64 | None = None
    to_bytes: U64 | None = None
    consumed: bool = True
    dry_run: bool = False  # A real run rolls the newest segment, if that is to go too.

    class Reply(WireModel):
        log_start: U64
        position: U64
        messages: U64
        unread: list[Unread]
        kept_for: list[Unread]


class TrimLog(Request):
    """Ask a leader to move its log's start toward a planned one. Repeat until it is reached."""

    op = "trim_log"
    position: U64
    consumed: bool = True  # The leader then refuses if anything before it is unread.

    class Reply(WireModel):
        log_start: U64
        work: U64  # This changes while pending messages are being relocated.
