"""How a replica that may have lost records or votes becomes intact again.

Until then its vote counts only in a unanimous election, and its copy counts toward no commit. It
must learn the highest epoch that it can have voted for, and copy all that the leader had after the
loss.

Hearing from a quorum of the others reveals each election that its forgotten vote has decided, but
not one that is still open. So unless it hears from all, it asks again once such a vote has expired.

The others are the voters of its configuration, once it has caught up. While that is uncommitted,
the one before may still elect a leader, so it must hear from all, and from the learners too.
"""

from keelmq.broker.replication.config import VOTE_LIFE_MS, ticks
from keelmq.broker.replication.follower import Follower
from keelmq.broker.replication.node import Node, log
from keelmq.protocol.commands.replication import VoteReply

_SURVEY_EVERY_TICKS = ticks(200)


class Rejoin:
    """Surveys the peers, and owns their answers, for as long as the replica is not intact."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._began_ms = node.store.scheduler.monotonic_ms()
        self._early_round_id = node.new_round_id()
        self._late_round_id = node.new_round_id()  # used once any forgotten vote has expired
        self._answered: set[int] = set()
        self._answered_late_and_intact: set[int] = set()
        # The replica must catch up to where the log of the latest leader ended when it answered.
        self._goal_epoch = 0
        self._goal_end = 0

    def tick(self) -> None:
        if self._node.ticks % _SURVEY_EVERY_TICKS == 0:
            self.survey()

    def survey(self) -> None:
        node = self._node
        is_late = node.store.scheduler.monotonic_ms() - self._began_ms > VOTE_LIFE_MS
        round_id = self._late_round_id if is_late else self._early_round_id
        for peer in node.peers:
            node.request_vote(peer, "survey", round_id)

    def on_vote_reply(self, peer: int, answer: VoteReply) -> None:
        if answer.round in (self._early_round_id, self._late_round_id):
            self._answered.add(peer)
            if answer.intact and answer.round == self._late_round_id:
                self._answered_late_and_intact.add(peer)
            if answer.leading and answer.epoch > self._goal_epoch:
                self._goal_epoch = answer.epoch
                self._goal_end = answer.end

    def is_complete(self, follower: Follower) -> bool:
        node = self._node
        caught_up = (
            follower.replicating
            and follower.epoch == self._goal_epoch
            and node.store.durable >= self._goal_end
        )
        if not caught_up or not self._knows_epoch():
            return False
        log.info("caught up with broker %d: this replica is intact", follower.source)
        return True

    def _knows_epoch(self) -> bool:
        node = self._node
        configuration = node.configuration
        if node.config.me not in configuration.members or node.is_outdated:
            return False
        if not configuration.lies_before(node.store.watermark.position):
            return self._answered.issuperset(node.peers)
        others = set(configuration.voters) - {node.config.me}
        quorum = configuration.majority if node.config.is_raft else node.hard_state.quorum
        return others <= self._answered or len(others & self._answered_late_and_intact) >= quorum
