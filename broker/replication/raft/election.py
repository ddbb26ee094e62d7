"""Raft's leader election, with pre-vote.

A replica votes by persisting the candidate's epoch, which names both the term and the candidate.
A pre-vote ("trial" on the wire) comes first and changes nothing, so a replica that cannot win
disturbs nobody.

A candidate wins with a majority of intact voters, or with every voter. The second way is not in
Raft. It is how a broker group forms, and how it goes on when too many replicas may have lost data:
the one with the best remaining log leads. What was lost may have made a learner a voter, so every
learner must then have answered too, with no later configuration.

A replica votes whether or not it takes itself for a voter, since its log may be behind.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from keelmq.broker.replication.config import ELECTION_TICKS, VOTE_LIFE_MS, ticks
from keelmq.broker.replication.node import LastLog, Node, log
from keelmq.broker.state.epochs import epoch_of_next_term, term_of
from keelmq.protocol.commands.replication import VoteKind, VoteReply, VoteRequest

_PRE_VOTE: VoteKind = "trial"

# The time until the next pre-vote is drawn from one of these ranges.
_PRE_VOTE_TICKS = ticks(150), ticks(300)
_VOTE_TICKS = ticks(300), ticks(600)
_YIELD_TICKS = ticks(100)
_MAX_OPEN_PRE_VOTES = 8
_REPORT_AFTER_PRE_VOTES = 20


@dataclass
class _Round:
    """One request to all peers for their votes or pre-votes."""

    id: int
    epoch: int  # this replica's epoch when it asked
    began_ms: int
    pinned: bool
    votes: dict[int, bool] = field(default_factory=dict)  # whether each voter is intact, by id
    heard: set[int] = field(default_factory=set)  # These have no later configuration.


class Election:
    """Owns the election timer and the open rounds, and decides this replica's votes.

    When the timer runs out it starts a pre-vote. Winning that starts a vote in the next term, and
    winning the vote calls `on_won`. A round counts only while the epoch is the one it began in.
    """

    def __init__(self, node: Node, on_won: Callable[[bool, bool], None]) -> None:
        """`on_won` is told whether the broker group is forming, and whether an operator asked."""
        self.campaigns = 0
        self._node = node
        self._on_won = on_won
        self._pre_votes: list[_Round] = []  # Several stay open, since replies may be slow.
        self._vote: _Round | None = None
        self._pre_votes_tried = 0
        is_preferred = node.config.preferred == node.config.me
        self._ticks_left = 1 if is_preferred else self._draw(_PRE_VOTE_TICKS)

    @property
    def campaigning(self) -> bool:
        return self._node.is_voter and (self._pre_votes_tried > 0 or self._vote is not None)

    def reset_timer(self) -> None:
        """Abandon all rounds, since there is a leader, or a candidate that may soon be one."""
        self._pre_votes = []
        self._vote = None
        self._pre_votes_tried = 0
        self._ticks_left = self._draw(ELECTION_TICKS)
        self._node.clear_problem("election")

    def tick(self) -> None:
        if self._node.persisted:  # Until then its requests and replies have not been sent.
            self._ticks_left -= 1
            if self._vote is not None:
                self._count(self._vote)  # A group's only voter gets no reply.
        if self._ticks_left <= 0:
            self.start_pre_vote()

    def start_pre_vote(self) -> None:
        self._ticks_left = self._draw(_PRE_VOTE_TICKS)
        if self._node.eligible:
            self._pre_votes_tried += 1
            self._pre_votes.append(self._start_round(_PRE_VOTE, pinned=False))
            del self._pre_votes[:-_MAX_OPEN_PRE_VOTES]
            self._count(self._pre_votes[-1])
        if self._node.is_voter and self._pre_votes_tried > _REPORT_AFTER_PRE_VOTES:
            self._node.report_problem(
                "election",
                "the group has no leader that this broker can reach: it needs a majority of "
                "intact brokers, or, as at first start, all of them",
            )

    def campaign(self, *, pinned: bool = False) -> None:
        node = self._node
        now_ms = node.store.scheduler.now_ms()
        node.persist(epoch=epoch_of_next_term(node.epoch, node.config.me, now_ms))
        self.campaigns += 1
        log.info("standing for election in term %d", term_of(node.epoch))
        self._ticks_left = self._draw(_VOTE_TICKS)
        self._pre_votes = []
        self._vote = self._start_round("vote", pinned=pinned)

    def on_vote_request(self, peer: int, request: VoteRequest, *, has_leader: bool) -> bool:
        """Return whether it is granted. A higher term has been adopted before this is called."""
        node = self._node
        if request.configuration < node.hard_state.settled:
            return False
        if not self.is_up_to_date(request):
            if not has_leader:  # This replica has the better log, so it tries at once itself.
                self._ticks_left = min(self._ticks_left, 1)
            return False
        if request.kind == "vote":
            if request.epoch == node.epoch:
                self.reset_timer()
            return request.epoch == node.epoch
        if has_leader or term_of(request.epoch) < term_of(node.epoch):
            return False
        # Two replicas that try at once would split the vote, so one gives way.
        theirs = self._priority(peer, LastLog.of(request))
        if theirs > self._priority(node.config.me, node.last_log):
            self._pre_votes = []
            self._ticks_left = max(self._ticks_left, _YIELD_TICKS)
        return True

    def is_up_to_date(self, request: VoteRequest) -> bool:
        return LastLog.of(request) >= self._node.last_log

    def on_vote_reply(self, peer: int, reply: VoteReply) -> None:
        node = self._node
        open_rounds = filter(None, [*self._pre_votes, self._vote])
        round_ = next((each for each in open_rounds if each.id == reply.round), None)
        if round_ is None or round_.epoch != node.epoch:
            return
        if reply.granted:
            round_.votes[peer] = reply.intact
        if reply.configuration <= node.configuration.stamp:
            round_.heard.add(peer)
        self._count(round_)

    def _count(self, round_: _Round) -> None:
        node = self._node
        configuration = node.configuration
        votes = [round_.votes[voter] for voter in configuration.voters if voter in round_.votes]
        has_majority = sum(votes) >= configuration.majority
        is_unanimous = len(votes) == len(configuration.voters) and all(
            learner.id in round_.heard for learner in configuration.learners
        )
        if not (has_majority or is_unanimous):
            return
        if round_ is not self._vote:
            if node.eligible:
                self.campaign()
        elif (
            node.is_voter and node.store.scheduler.monotonic_ms() - round_.began_ms <= VOTE_LIFE_MS
        ):
            self.reset_timer()
            self._on_won(not has_majority, round_.pinned)

    def _priority(self, broker_id: int, last_log: LastLog) -> tuple[LastLog, bool, int]:
        """The better log comes first, then the preferred leader, and then the lower id."""
        return last_log, broker_id == self._node.config.preferred, -broker_id

    def _start_round(self, kind: VoteKind, *, pinned: bool) -> _Round:
        node = self._node
        now_ms = node.store.scheduler.monotonic_ms()
        round_ = _Round(node.new_round_id(), node.epoch, now_ms, pinned)
        round_.votes[node.config.me] = node.hard_state.intact
        for peer in node.peers:
            node.request_vote(peer, kind, round_.id)
        return round_

    def _draw(self, span: tuple[int, int]) -> int:
        return self._node.random.randint(*span)
