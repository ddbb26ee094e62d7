"""One run: start everything, alternate calm and faults, drain, and judge."""

import asyncio
import secrets
import signal
from random import Random
from time import monotonic

from chaos import checker, kafka_checker, network, pool_checker, report
from chaos.bodies import identify
from chaos.faults import FAULTS
from chaos.history import FinalRead, History
from chaos.hosts import (
    DEAD_LETTERS,
    GATEWAYS,
    KAFKA_QUEUES,
    KAFKA_TOPIC,
    MAIN,
    NAMESRVS,
    NODES,
    POOL,
    POOL_DEAD_LETTERS,
    QUEUES,
    READERS,
    SECOND,
    SECOND_NODE,
    TOPIC,
    Hosts,
    healthy,
)
from chaos.recovery import DOWN_S, Period, measure_recovery
from chaos.work import SHORT_WAIT_S, Timing
from keelmq.client import OffsetGap, connect

_DRAIN_S = 60
_FINAL_READ_S = 120


async def run(plan):
    """Returns the exit code."""
    plan.seed = secrets.randbits(32) if plan.seed is None else plan.seed
    timing = Timing.of(len(plan.faults) * plan.periods * (plan.on + plan.off), plan.on)
    logs = plan.out / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    network.build([*NODES, SECOND_NODE, *GATEWAYS])
    hosts = Hosts(plan.scratch, logs, timing)
    for daemon in (*hosts.nameservers, *hosts.nodes):
        daemon.start()
    for daemon in (*hosts.nameservers, *hosts.nodes):
        daemon.wait_ready()
    async with connect(NAMESRVS) as mq:
        await healthy(mq.admin)
        broker_groups = await _create_topics(mq.admin)
        hosts.start_clients(plan.rate)
        ends_at = monotonic() + timing.run_s
        asyncio.get_running_loop().call_later(
            timing.run_s - timing.long_wait_s, hosts.closing.touch
        )
        periods = await _alternate(plan, hosts, mq.admin)
        await asyncio.sleep(ends_at - monotonic())
        history, kafka_history = await _drain(hosts, mq.admin, timing)
        kafka_final = await _read_everything(mq, KAFKA_TOPIC, KAFKA_QUEUES)
        final = await _read_everything(mq, TOPIC, QUEUES)
        await healthy(mq.admin, level=True)
    hosts.check_alive()
    digests = hosts.log_digests()

    retention_s = {MAIN: timing.main_retention_s, SECOND: timing.second_retention_s}
    findings = checker.judge_messages(history, final, [retention_s[name] for name in broker_groups])
    outages = [(it.began, it.calm_until) for it in periods if FAULTS[it.fault].may_end_leases]
    findings |= pool_checker.judge_pool(history, outages)
    measure_recovery(history, periods, broker_groups)
    not_done = checker.work_not_done(history, findings, broker_groups)
    not_done += pool_checker.work_not_done(history)
    kafka_findings = kafka_checker.judge_messages(kafka_history, kafka_final, retention_s[MAIN])
    kafka_checker.measure_pauses(kafka_history, periods)
    not_done += kafka_checker.work_not_done(kafka_history, kafka_final)
    failures = checker.failures(findings, periods, digests, not_done)
    failures += kafka_checker.failures(kafka_findings, periods)
    report.write(plan, timing, history, findings, kafka_history, kafka_findings, periods, failures)
    return 1 if failures else 0


async def _create_topics(admin):
    """Return the broker group of each queue."""
    await admin.create_topic(TOPIC, queues=QUEUES, brokers=[MAIN, SECOND])
    await admin.create_topic(KAFKA_TOPIC, queues=KAFKA_QUEUES, brokers=[MAIN])
    for topic in DEAD_LETTERS, POOL_DEAD_LETTERS:
        await admin.create_topic(topic, queues=2, brokers=[MAIN, SECOND])
    broker_groups = [queue.broker for queue in (await admin.describe_topic(TOPIC)).queues]
    assert set(broker_groups) == {MAIN, SECOND}, broker_groups
    return broker_groups


async def _alternate(plan, hosts, admin):
    random = Random(plan.seed)
    periods = []
    await asyncio.sleep(plan.off)
    names = [name for name in plan.faults for _ in range(plan.periods)]
    for count, name in enumerate(names, 1):
        fault = FAULTS[name]
        leader = await healthy(admin)
        victims = fault.choose(hosts, leader, random)
        print(f"{count}/{len(names)} {name} {victims}, with leader {leader}", flush=True)
        began = monotonic()
        with fault.apply(hosts, victims, random):
            await asyncio.sleep(plan.on)
        ended = monotonic()
        await asyncio.sleep(plan.off if count < len(names) else min(plan.off, 2 * DOWN_S))
        hosts.check_alive()
        await healthy(admin)
        times = began, ended, monotonic()
        periods.append(Period(name, *times, fault.stops, victims, leader in victims))
    return periods


async def _drain(hosts, admin, timing):
    """Stop the clients once they have seen all that is owed, or never will.

    Return the history of the SDK's clients, and that of Kafka's.
    """

    async def is_drained():
        group = await admin.describe_group(READERS)
        pool = await admin.describe_group(POOL)
        history.catch_up(hosts.histories)
        kafka_history.catch_up(hosts.kafka_histories)
        if kafka_checker.unfinished(kafka_history):
            return False
        # Only the lag tells of the sends whose outcome is unknown.
        has_lag = group.lag or pool.lag
        return not (has_lag or checker.unfinished(history) or pool_checker.unfinished(history))

    history = History()
    kafka_history = History()
    for client in hosts.all_clients:
        client.signal(signal.SIGUSR1)
    # A late check whose answer was lost comes again after as long a wait.
    deadline = monotonic() + timing.long_wait_s + _DRAIN_S
    calm_rounds = 0
    while calm_rounds < 3 and monotonic() < deadline:  # At first a send may still be in flight.
        await asyncio.sleep(SHORT_WAIT_S)
        hosts.check_alive()
        calm_rounds = calm_rounds + 1 if await is_drained() else 0
    await asyncio.gather(*(client.stop() for client in hosts.all_clients))
    history.catch_up(hosts.histories)
    kafka_history.catch_up(hosts.kafka_histories)
    return history, kafka_history


async def _read_everything(mq, topic, queue_count):
    """The brokers' offsets say only when to stop. What the read lacks is for the checker."""

    async def has_all():
        queues = (await mq.admin.describe_topic(topic)).queues
        return all(
            queue.start_offset == queue.end_offset or queue.end_offset - 1 in found[queue.queue]
            for queue in queues
        )

    found = [{} for _ in range(queue_count)]
    began_at = {}
    async with asyncio.timeout(_FINAL_READ_S), mq.consumer(topic, on_gap="error") as consumer:
        while not await has_all():
            try:
                messages = await consumer.poll(10_000, timeout=0.2)
            except OffsetGap as gap:  # Retention overtook the read, so that queue's begins again.
                queue = gap.details["queue"]
                found[queue].clear()
                began_at.pop(queue, None)
                await consumer.seek(topic, queue, gap.details["next_offset"])
                continue
            now = monotonic()
            for message in messages:
                began_at.setdefault(message.queue, now)
                found[message.queue][message.offset] = identify(message)
    stored = {
        (queue, offset): message
        for queue, messages in enumerate(found)
        for offset, message in messages.items()
    }
    return FinalRead(stored, dict.fromkeys(range(queue_count), monotonic()) | began_at)
