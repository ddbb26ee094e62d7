"""Random faults, and proof that the simulator notices a broken rule."""

import logging
import re

import pytest

from keelmq.broker.pending.transactions import TransactionHandlers
from keelmq.broker.replication.commit_rules import AllInSync, Majority
from keelmq.broker.replication.config import ReplicationConfig
from keelmq.broker.replication.raft.election import Election
from keelmq.broker.replication.repair.rejoin import Rejoin
from keelmq.broker.state.timers import Timers
from keelmq.broker.state.transactions import Outcome
from keelmq.broker.store.hard_state import read_hard_state
from keelmq.broker.store.relocator import PendingRelocator
from keelmq.broker.store.retention import Retention
from keelmq.broker.store.store import Store
from simulator.checker import Violation
from simulator.scenarios import lose_the_leader_once_a_wiped_replica_counts
from simulator.seeds import run_seed
from simulator.world import World

pytestmark = pytest.mark.slow

SEEDS = {"raft": 200, "sync": 50, "async": 50, "members": 100}
SEEDS_PER_TEST = 25


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize(
    ("mode", "first"),
    [(mode, first) for mode, count in SEEDS.items() for first in range(0, count, SEEDS_PER_TEST)],
)
def test_the_promises_hold_under_random_faults(mode, first):
    worlds = [run_seed(mode, seed) for seed in range(first, first + SEEDS_PER_TEST)]
    assert sum(len(world.checker.leaders) for world in worlds) > 1.5 * SEEDS_PER_TEST


def test_two_leaders_at_once_each_get_their_own_requests():
    assert run_seed("raft", 792).acknowledged


def test_a_sole_voter_leads_only_once_its_vote_is_on_disk():
    world = World(size=1, config=ReplicationConfig("none"))
    world.grow_into_raft()
    (machine,) = world.others()
    for _ in range(100_000):
        world.clock.run(0.05)
        if machine.replica.leader is not None:
            break
    assert read_hard_state(machine.disk).epoch == machine.replica.leader.epoch


def test_wipes_and_isolation_alone_break_no_rule():
    for seed in range(16):
        assert run_seed("raft", seed, ("wipe", "isolate")).acknowledged


def test_a_seed_replays_exactly():
    def outcome(world):
        return world.story, world.checker.committed, world.clock.now_ms

    assert outcome(run_seed("raft", 7)) == outcome(run_seed("raft", 7))


def one_short_of_a_majority(rule):
    durable = [each.durable for each in rule._followers if each.counts_toward_commit]
    return sorted([0, 0, rule._store.durable, *durable])[1 - rule.quorum]


def drop_every_message(retention, position):
    topics = retention._store.state.topics.by_id
    return {topic_id: list(topic.ends) for topic_id, topic in topics.items()}


def always_deciding(outcome, decide=TransactionHandlers.decide):
    return lambda handlers, transaction, wanted: decide(handlers, transaction, outcome)


def drop_but_say_committed(handlers, transaction, outcome):
    handlers._replica.writer().append_steps([("end", transaction.id, int(outcome))])


BROKEN_RULES = {
    "commit": ("raft", Majority, "position", one_short_of_a_majority),
    "vote": ("raft", Election, "is_up_to_date", lambda election, ask: True),
    "fsync before reply": ("raft", Store, "durable", property(lambda store: store.log.end)),
    "wait for the slaves": ("sync", AllInSync, "position", lambda rule: rule._store.durable),
    "carry before deleting": (
        "raft",
        PendingRelocator,
        "_draft_for",
        lambda relocator, found: None,
    ),
    "snapshot the timers": ("raft", Timers, "parts", lambda timers, elapsed_ms: iter(())),
    "wait until due": ("raft", Store, "due_in", lambda store, delay_ms: store.pending_clock_ms()),
    "retention drops every message": ("raft", Retention, "ends_at", drop_every_message),
    "retention is always due": ("raft", Retention, "age_ms", lambda *anything: 1 << 40),
    "a commit rolls back": (
        "raft",
        TransactionHandlers,
        "decide",
        always_deciding(Outcome.ROLLED_BACK),
    ),
    "a rollback commits": (
        "raft",
        TransactionHandlers,
        "decide",
        always_deciding(Outcome.COMMITTED),
    ),
    "a commit enqueues nothing": ("raft", TransactionHandlers, "decide", drop_but_say_committed),
}


def breaks_a_promise(mode, seed):
    try:
        run_seed(mode, seed)
    except Violation as violation:
        broken = "commits another record|lost |not fsynced|is early|state differs|as nobody asked"
        return bool(re.search(broken, str(violation)))
    return False


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_a_broken_rule_is_caught(rule, monkeypatch):
    mode, *patch = BROKEN_RULES[rule]
    monkeypatch.setattr(*patch)
    assert any(breaks_a_promise(mode, seed) for seed in range(300))


def test_a_replica_that_counts_before_it_has_caught_up_is_caught(monkeypatch):
    """Too few random seeds show this one, so its faults are scripted."""
    lose_the_leader_once_a_wiped_replica_counts()
    monkeypatch.setattr(Rejoin, "is_complete", lambda rejoin, follower: True)
    with pytest.raises(Violation, match=r"commits another record|lost "):
        lose_the_leader_once_a_wiped_replica_counts()
