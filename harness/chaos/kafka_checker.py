"""Judges the Kafka clients' history by the rules of `checker.py`, and by one more.

Their topic's final read is the SDK's, so it owes nothing to a gateway.
"""

from dataclasses import replace

from chaos import checker
from chaos.faults import FAULTS
from chaos.hosts import KAFKA_MEMBERS, KAFKA_QUEUES, MAIN
from chaos.recovery import DOWN_S, measure_recovery

# The other findings are of work that Kafka's clients cannot ask for.
_BROKEN = ("lost", "skipped", "unexpected", "stored_twice", "out_of_order", "in_wrong_queue")
_FATAL = (*_BROKEN, "not_acknowledged")


def judge_messages(history, final, retention_s):
    findings = checker.judge_messages(history, final, [retention_s] * KAFKA_QUEUES)
    kept = {name: findings[name] for name in (*_BROKEN, "redelivered", "expired")}
    # The producer retries for five minutes, so no fault excuses a send that failed.
    return kept | {"not_acknowledged": sorted(_not_acknowledged(history))}


def unfinished(history):
    in_flight = {message for message, send in history.sends.items() if send.ended is None}
    return in_flight | checker.unfinished(history)


def measure_pauses(history, periods):
    """Give each period its longest pause of one partition, so that no gateway hides the other."""
    own = [
        replace(period, recovery_s=0, stops=MAIN if FAULTS[period.fault].stops_kafka else None)
        for period in periods
    ]
    measure_recovery(history, own, [MAIN] * KAFKA_QUEUES, by_queue=True)
    for period, measured in zip(periods, own, strict=True):
        period.kafka_recovery_s = measured.recovery_s


def longest_delivery_s(history):
    """Return the longest time from an acknowledgement to the group's first sight of the message."""
    first_at = {each.message: each.at for each in reversed(history.deliveries)}
    waits_s = (
        first_at[message] - send.ended
        for message, send in history.sends.items()
        if send.outcome == "acknowledged" and message in first_at
    )
    return max(waits_s, default=0)


def work_not_done(history, final):
    read = {queue for queue, _offset in final.stored}
    not_done = [
        f"a final read of Kafka partition {queue}"
        for queue in range(KAFKA_QUEUES)
        if queue not in read
    ]
    # A member writes down only its deliveries.
    return not_done + [
        f"a delivery to {member}" for member in KAFKA_MEMBERS if member not in history.last_heard
    ]


def failures(findings, periods):
    found = [
        f"Kafka: {len(findings[name])} {name.replace('_', ' ')}, such as {findings[name][:3]}"
        for name in _FATAL
        if findings[name]
    ]
    return found + [
        f"Kafka: a partition had no acknowledgement for {period.kafka_recovery_s:.1f} s "
        f"around {period.fault}"
        for period in periods
        if period.kafka_recovery_s > DOWN_S
    ]


def _not_acknowledged(history):
    """An acknowledgement without an offset is none, since its place could not be checked."""
    return {message for message, send in history.sends.items() if send.place is None}
