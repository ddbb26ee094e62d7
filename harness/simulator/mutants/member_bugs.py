"""Planted bugs in changes of members. Most are those that other Rafts have had."""

from simulator import member_scenarios as scenarios
from simulator.mutants.planting import Edit, ReplicationBug

_SPLIT = "commits another record|lost |not fsynced|two leaders|changed at once|stale replica"
_STUCK = "did not happen"

_MAY_CHANGE = "broker.replication.raft.members:MemberChanges.may_change"
_COUNT = "broker.replication.raft.election:Election._count"


def _bug(name, edit, kinds=_SPLIT, scenario=None):
    within = 1 if scenario else 100
    return ReplicationBug(name, [edit], kinds, within, traits="members", scenario=scenario)


MEMBER_BUGS = [
    _bug(
        "a leader changes the members before it has committed a record",
        Edit(_MAY_CHANGE, "self._leader.refusal() is None", "True"),
        scenario=scenarios.two_leaders_each_remove_another_voter,
    ),
    _bug(
        "the members change again before the last change is committed",
        Edit(_MAY_CHANGE, "return is_settled and", "return"),
        scenario=scenarios.a_cut_off_leader_removes_the_other_side,
    ),
    _bug(
        "a learner's copy counts toward a commit",
        Edit(
            "broker.replication.leader:Leader._take_up_configuration",
            "peer in self._configuration.voters",
            "True",
        ),
    ),
    _bug(
        "a leader goes on with the majority that it was elected by",
        Edit(
            "broker.replication.leader:Leader._take_up_configuration",
            "self._rule = commit_rule_for(",
            "self._rule = getattr(self, '_rule', None) or commit_rule_for(",
        ),
    ),
    _bug(
        "a learner's vote counts in an election",
        Edit(_COUNT, "has_majority = sum(votes)", "has_majority = sum(round_.votes.values())"),
        scenario=scenarios.a_voter_and_a_learner_are_cut_off,
    ),
    _bug(
        "a voter gets its own demotion before that is committed",
        Edit(
            "broker.replication.progress:FollowerProgress._may_send",
            "self.votes or self._is_configuration_committed()",
            "True",
        ),
        kinds=_STUCK,
        scenario=scenarios.the_leader_dies_as_it_removes_a_voter,
    ),
    _bug(
        "a removed replica's term deposes the leader",
        Edit(
            "broker.replication.replica:Replica.receive",
            "if self._is_from_outsider(peer, message):",
            "if False:",
        ),
        kinds="deposed the leader",
        scenario=scenarios.a_removed_voter_returns_from_a_later_term,
    ),
    _bug(
        "an emptied replica votes for a log with outdated members",
        Edit(
            "broker.replication.raft.election:Election.on_vote_request",
            "request.configuration < node.hard_state.settled",
            "False",
        ),
        scenario=scenarios.an_emptied_voter_meets_one_that_missed_every_change,
    ),
    _bug(
        "a unanimous election does not wait for the learners",
        Edit(_COUNT, "learner.id in round_.heard", "True"),
        scenario=scenarios.a_voter_loses_the_record_that_promoted_a_learner,
    ),
]
