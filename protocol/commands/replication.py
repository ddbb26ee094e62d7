"""The messages that the replicas of one broker group send to each other.

All but `Introduce` are notices, and each may be lost, repeated or late. Their `op`s, field names
and literal values are on the wire and cannot change, so some differ from Raft's words.
"""

from typing import Annotated, Literal

from pydantic import Field

from keelmq.protocol.addresses import Address
from keelmq.protocol.features import FIRST_FEATURE_LEVEL
from keelmq.protocol.wire_model import U32, U64, Request, WireModel

Mode = Literal["none", "async", "sync", "raft"]
VoteKind = Literal["survey", "trial", "vote"]
MemberState = Literal["voter", "joining", "leaving"]

# A configuration is known by its record's epoch and position. That of `--peers` has no record.
Stamp = tuple[U64, U64]
FOUNDING: Stamp = 0, 0


class Introduce(Request):
    """Follows the hello on each of the two connections that a replica opens to every other."""

    op = "introduce"
    node_id: U64
    mode: Mode
    members: Annotated[list[U32], Field(max_length=256)]
    bulk: bool  # whether this connection carries records
    configuration: Stamp = FOUNDING
    address: Address | None = None  # the sender's, for a receiver whose log does not have it yet

    class Reply(WireModel):
        node_id: U64


class PeerMessage(Request):
    epoch: U64 = 0  # the sender's current epoch, which is on its disk
    lineage: U64 = 0  # the id of the sender's log, or 0 until that log has had a topic

    def stamp(self, epoch: int, log_id: int) -> None:
        """Fill in the sender's two fields. Pydantic's assignment is too slow for every append."""
        self.__dict__.update(epoch=epoch, lineage=log_id)


class LogSummary(WireModel):
    """What a follower needs to find where its log diverges from the sender's."""

    log_id: U64
    start: U64
    epochs: list[tuple[U64, U64]]  # each epoch with its first position
    forced_epoch: U64  # the latest epoch that a forced promotion opened


class LeaderHeartbeat(PeerMessage):
    """A leader sends this regularly, and so does a replica whose log a promotion is collecting."""

    op = "lead"
    commit: U64
    quorum: U32  # the fewest replicas that a committed record may be on
    offer: LogSummary | None = None  # sent until the receiver's log is known to match
    echo: U64 | None = None  # the `tick` of the receiver's latest `Ack`, to time the round trip
    settled: Stamp = FOUNDING  # the latest configuration that is committed and on its disk


class Append(PeerMessage):
    """The payload is whole records, from `position` on."""

    op = "append"
    position: U64
    commit: U64
    seed: bool  # whether the sender's log begins here, so that an empty log may begin here too


class CommitNotice(PeerMessage):
    """A master announces its commit position without waiting for the next heartbeat."""

    op = "committed"
    commit: U64


class Ack(PeerMessage):
    """A follower reports its state after each heartbeat and each flush."""

    op = "ack"
    tick: U64 | None = None  # by the sender's own count
    matched: bool = False  # whether its log is a prefix of the leader's; if not, it needs a summary
    end: U64 = 0
    durable: U64 = 0
    gap: bool = False  # whether records arrived that begin after `end`
    intact: bool = False
    eligible: bool = False  # whether it could become the leader
    full: bool = False  # whether its disk is down to --min-free-disk
    feature_level: U32 = FIRST_FEATURE_LEVEL  # the highest that it can read
    sync_flush: bool | None = None  # whether it runs with --flush sync, if it says
    probe_id: U64 = 0  # It has found this probe in its archive.


class VoteRequest(PeerMessage):
    """Raft's RequestVote, which promotions use too. It has three kinds.

    survey  only asks for the receiver's state, and is always granted
    trial   is Raft's pre-vote: it asks whether the receiver would vote, and binds nobody
    vote    asks the receiver to follow `epoch` and no lower one
    """

    op = "ask"
    kind: VoteKind
    round: U64  # a random id, which the reply repeats
    last_epoch: U64
    end: U64
    quorum: U32
    configuration: Stamp = FOUNDING


class VoteReply(PeerMessage):
    op = "answer"
    round: U64
    granted: bool
    intact: bool
    leading: bool
    in_touch: bool  # whether it has led or followed since its process started
    last_epoch: U64
    end: U64
    quorum: U32
    configuration: Stamp = FOUNDING


class NotAMember(PeerMessage):
    """The answer to a replica that the sender's configuration does not list."""

    op = "not_a_member"
    settled: Stamp


class TimeoutNow(PeerMessage):
    """A Raft leader tells its successor to campaign at once, with no pre-vote."""

    op = "take_over"
    pinned: bool  # whether an operator asked, so that the preferred leader does not get it back


class Resign(PeerMessage):
    """A leader says that it has stepped down, so that nobody waits for a timeout."""

    op = "resign"


class CollectLog(PeerMessage):
    """A replica that is being promoted asks for the receiver's log."""

    op = "collect"


class RepairRequest(PeerMessage):
    """A replica asks for a sound copy of its damaged records."""

    op = "fetch"
    position: U64
    record_epoch: U64


class RepairReply(PeerMessage):
    """The payload is whole records, from `position` on."""

    op = "fetched"
    position: U64


PEER_MESSAGES = PeerMessage.__subclasses__()
