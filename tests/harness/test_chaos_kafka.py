"""The checker must find each broken promise to Kafka's clients, and none in a sound history."""

import pytest

from chaos import kafka_checker
from chaos.bodies import body_of, identify_record
from chaos.history import FinalRead, History
from chaos.hosts import KAFKA_MEMBERS, KAFKA_QUEUES
from chaos.recovery import Period

RETENTION_S = 100


def history_of(acknowledged, delivered):
    """Messages 0 and 1 of one key were sent. Each argument lists (number, offset) pairs."""
    history = History()
    for number in 0, 1:
        history.add("producer", "sent", 0, ("a", number), (0, -1))
    for number, offset in acknowledged:
        history.add("producer", "acknowledged", 1, ("a", number), (0, offset))
    for at, (number, offset) in enumerate(delivered, 2):
        history.add(KAFKA_MEMBERS[0], "delivered", at, ("a", number), (0, offset))
    return history


SOUND = [(0, 0), (1, 1)]
SWAPPED = [(1, 0), (0, 1)]
DOUBLED = [*SOUND, (1, 2)]
GAPPED = [(0, 0), (1, 2)]
CASES = {
    "sound": (SOUND, SOUND, SOUND, set()),
    "delivered again": (SOUND, SOUND, SOUND * 2, {"redelivered"}),
    "not stored": (SOUND, SOUND[:1], SOUND[:1], {"lost"}),
    "gone after its delivery": (SOUND, SOUND[:1], SOUND, {"lost", "unexpected"}),
    "gone before its time": (SOUND, SOUND[1:], SOUND, {"lost", "unexpected", "skipped"}),
    "acknowledged at another offset": (GAPPED, SOUND, SOUND, {"lost"}),
    "missed by the group": (SOUND, SOUND, SOUND[1:], {"lost"}),
    "delivered at another offset": (SOUND, SOUND, GAPPED, {"unexpected"}),
    "stored twice": (SOUND, DOUBLED, SOUND, {"stored_twice"}),
    "stored out of order": (SWAPPED, SWAPPED, SWAPPED[::-1], {"out_of_order"}),
    "delivered out of order": (SOUND, SOUND, SOUND[::-1], {"out_of_order"}),
    "an offset skipped": (GAPPED, GAPPED, GAPPED, {"skipped"}),
    "never sent": (SOUND, [*SOUND, (2, 2)], [*SOUND, (2, 2)], {"unexpected"}),
    "never answered": (SOUND[:1], SOUND, SOUND, {"not_acknowledged"}),
    "acknowledged with no offset": ([(0, 0), (1, -1)], SOUND, SOUND, {"not_acknowledged"}),
}


@pytest.mark.parametrize(
    ("acknowledged", "stored", "delivered", "expected"), CASES.values(), ids=CASES
)
def test_each_finding(acknowledged, stored, delivered, expected):
    final = FinalRead({(0, offset): ("a", number) for number, offset in stored}, {0: 10})
    history = history_of(acknowledged, delivered)
    findings = kafka_checker.judge_messages(history, final, RETENTION_S)
    assert {name for name, messages in findings.items() if messages} == expected
    assert len(kafka_checker.failures(findings, [])) == len(expected - {"redelivered"})


def test_a_record_in_another_partition_is_found():
    history = history_of(SOUND, SOUND[:1])
    final = FinalRead({(0, 0): ("a", 0), (1, 0): ("a", 1)}, {0: 10, 1: 10})
    findings = kafka_checker.judge_messages(history, final, RETENTION_S)
    assert findings["in_wrong_queue"] == [("a", 1)]


def test_a_record_with_another_key_or_a_cut_body_was_never_sent():
    body = body_of("a", 7, "plain")
    assert identify_record(b"a", body) == identify_record("a", body) == ("a", 7)
    assert identify_record(b"b", body) == identify_record(b"a", body[:-1]) == ("a", -1)


def test_the_run_waits_for_answers_and_deliveries():
    assert not kafka_checker.unfinished(history_of(SOUND, SOUND))
    assert kafka_checker.unfinished(history_of(SOUND[:1], SOUND)) == {("a", 1)}
    assert kafka_checker.unfinished(history_of(SOUND, SOUND[:1])) == {("a", 1)}


def test_an_idle_member_or_an_unread_partition_proves_nothing():
    final = FinalRead({(queue, 0): ("a", queue) for queue in range(1, KAFKA_QUEUES)}, {})
    assert kafka_checker.work_not_done(history_of(SOUND, SOUND), final) == [
        "a final read of Kafka partition 0",
        f"a delivery to {KAFKA_MEMBERS[1]}",
    ]


@pytest.mark.parametrize(
    ("fault", "pause_s"),
    [("gateway-kill", 12), ("second-kill", 12), ("gateway-suspend", 2), ("major-kill", 2)],
)
def test_one_partition_does_not_hide_the_pause_of_another(fault, pause_s):
    history = History()
    for second in range(40):
        for queue in 0, 1:
            history.add("producer", "sent", second, (queue, second), (queue, -1))
            if queue == 0 or not 10 < second < 22:
                history.add("producer", "acknowledged", second, (queue, second), (queue, second))
    period = Period(fault, 10, 20, 30, None)
    kafka_checker.measure_pauses(history, [period])
    assert (period.kafka_recovery_s, period.recovery_s) == (pause_s, 0)
    findings = kafka_checker.judge_messages(History(), FinalRead({}, {}), RETENTION_S)
    assert bool(kafka_checker.failures(findings, [period])) == (pause_s == 12)
