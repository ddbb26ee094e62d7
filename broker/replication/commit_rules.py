"""The rules by which a leader counts a record as committed, and the in-sync set."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from keelmq.broker.replication.config import ticks
from keelmq.broker.replication.node import Node, log
from keelmq.broker.replication.progress import FollowerProgress


class InSyncSet:
    """The followers that have caught up with the leader's log within the allowed lag.

    The set need not be persisted. A promotion relies only on how many replicas have each record.
    """

    def __init__(self, node: Node) -> None:
        # Each value is the tick as of which that follower has everything.
        self.followers: dict[FollowerProgress, int] = {}
        self._node = node
        # Each follower's next goal is where the log ended at some tick.
        self._goals: dict[FollowerProgress, tuple[int, int]] = {}

    def update(self, follower: FollowerProgress) -> None:
        node = self._node
        log_end = node.store.log.end
        if not follower.votes:
            self.forget(follower)
            return
        if not follower.counts_toward_commit:
            self._remove(follower, "it has gone or is catching up")
            return
        goal, at_tick = self._goals.setdefault(follower, (log_end, node.ticks))
        if follower.durable < goal:
            return
        self._goals[follower] = log_end, node.ticks
        if follower.durable == log_end:
            at_tick = node.ticks
        if follower in self.followers:
            self.followers[follower] = at_tick
        elif node.ticks - at_tick <= ticks(node.config.max_lag_ms) // 2:
            # It joins while a little behind, and commits then wait for it. Otherwise it might never
            # catch up with a busy leader.
            log.info("broker %d is in sync", follower.peer)
            self.followers[follower] = at_tick

    def forget(self, follower: FollowerProgress) -> None:
        self.followers.pop(follower, None)
        self._goals.pop(follower, None)

    def tick(self) -> None:
        max_lag_ms = self._node.config.max_lag_ms
        for follower, at_tick in list(self.followers.items()):
            if self._node.ticks - at_tick > ticks(max_lag_ms):
                self._remove(follower, f"it has not caught up for {max_lag_ms / 1000:g} s")

    def _remove(self, follower: FollowerProgress, why: str) -> None:
        if self.followers.pop(follower, None) is not None:
            log.warning("broker %d is out of sync: %s", follower.peer, why)


class CommitRule(ABC):
    quorum: int  # the fewest replicas that a committed record is on
    # Whether followers hear of each commit before the client does. A dead master has no successor
    # that would tell them, and they must still serve what it acknowledged.
    announces_commits: bool

    @abstractmethod
    def position(self) -> int:
        """Return how far the log is durable on as many replicas as the rule requires."""

    @property
    def below_min_in_sync(self) -> bool:
        """Whether writes must be refused because the in-sync set is too small."""
        return False


class LeaderOnly(CommitRule):
    """The rule of a lone broker and of `async`: the leader waits for no follower."""

    quorum = 1
    announces_commits = True

    def __init__(self, node: Node) -> None:
        self._store = node.store

    def position(self) -> int:
        return self._store.durable


class AllInSync(CommitRule):
    """The rule of `sync`: the leader waits for the whole in-sync set, which has a minimum size."""

    announces_commits = True

    def __init__(self, node: Node, in_sync: InSyncSet) -> None:
        self.quorum = node.hard_state.min_in_sync or node.config.quorum
        self._store = node.store
        self._in_sync = in_sync

    def position(self) -> int:
        durable = [self._store.durable, *(each.durable for each in self._in_sync.followers)]
        return min(durable) if len(durable) >= self.quorum else 0

    @property
    def below_min_in_sync(self) -> bool:
        return len(self._in_sync.followers) + 1 < self.quorum


class Majority(CommitRule):
    """The rule of `raft`. Any majority will do, so the leader's own slow disk delays nothing."""

    announces_commits = False

    def __init__(self, node: Node, followers: Collection[FollowerProgress]) -> None:
        self.quorum = node.configuration.majority
        self._store = node.store
        self._followers = followers

    def position(self) -> int:
        durable = [each.durable if each.counts_toward_commit else 0 for each in self._followers]
        return sorted([self._store.durable, *durable])[-self.quorum]


def commit_rule_for(
    node: Node, followers: Collection[FollowerProgress], in_sync: InSyncSet
) -> CommitRule:
    match node.config.mode:
        case "raft":
            return Majority(node, followers)
        case "sync":
            return AllInSync(node, in_sync)
        case "none" | "async":
            return LeaderOnly(node)
