"""The mode and founders of a broker group, and the timeouts of replication."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from keelmq.broker.state.changes import Member
from keelmq.broker.state.configuration import Configuration
from keelmq.broker.state.epochs import term_of
from keelmq.broker.store.housekeeping import TICK_MS
from keelmq.protocol.commands.replication import Mode


def ticks(duration_ms: float) -> int:
    return max(1, round(duration_ms / TICK_MS))


HEARTBEAT_TICKS = ticks(100)
# A follower that heard its leader this recently grants no pre-vote.
LEASE_TICKS = ticks(1000)
# In Raft, a heartbeat that ends a slower round trip than this is no sign of life. Over a lossy link
# old heartbeats trickle in for seconds, and would keep a leader that can commit nothing.
ROUND_TRIP_TICKS = ticks(700)
# The election timeout is drawn from this range.
ELECTION_TICKS = ticks(1200), ticks(1700)
CHECK_QUORUM_TICKS = ticks(1800)
DISK_STALL_TICKS = ticks(3000)
# A vote that is older than this, by the clock, no longer counts. `repair/rejoin.py` relies on that.
VOTE_LIFE_MS = 5000


@dataclass(frozen=True)
class ReplicationConfig:
    """What the settings say. `Node.configuration` has the members as they are now."""

    mode: Mode = "none"
    me: int = 0  # this broker's id
    peers: tuple[int, ...] = ()  # the ids of the other replicas in --peers
    min_in_sync: int = 2
    max_lag_ms: int = 10_000
    preferred: int | None = None  # the id of the preferred leader
    addresses: Mapping[int, str] = field(default_factory=dict)  # by id
    joins: bool = False  # If so, it founds nothing, and learns the members from the log.

    @property
    def members(self) -> list[int]:
        return [] if self.joins else sorted((self.me, *self.peers))

    @property
    def founding(self) -> Configuration:
        return Configuration(Member(it, self.addresses.get(it, ""), "voter") for it in self.members)

    @property
    def is_raft(self) -> bool:
        return self.mode == "raft"

    @property
    def quorum(self) -> int:
        """The fewest replicas that a record is on when it is committed."""
        return {"raft": self.founding.majority, "sync": self.min_in_sync}.get(self.mode, 1)

    def rank(self, epoch: int) -> int:
        """Return the key by which epochs are compared.

        Raft's candidates in one term rank the same, since only one of them can win. The epochs of
        masters are totally ordered.
        """
        return term_of(epoch) if self.is_raft else epoch
