"""Transactional messages: the first durable decision stands, and at most one copy is delivered."""

import asyncio
import random

import pytest

from keelmq.client import InvalidArgument, TransactionConflict, connect
from keelmq.protocol.commands.pending import AwaitChecks, Deferral, EndTransaction
from keelmq.protocol.errors import NotLeader
from keelmq.protocol.features import RUN_CHECK
from keelmq.protocol.limits import MAX_BODY_BYTES, MAX_CHECKS, MAX_HEADERS
from keelmq.protocol.rpc.connection import Connection
from support import eventually
from support.groups import LocalGroup
from support.handling import advance
from support.pending import MODES, Hosts, end_offset
from support.wire import Wire

HOUR_S = 3600


def never_asked(message):
    pytest.fail(f"{message} was checked")


def open_count(broker):
    return len(broker.core.store.state.pending.transactions.open)


async def leave_open(producer, body, **options):
    with pytest.raises(ZeroDivisionError):
        async with producer.transaction("t", body, **options) as tx:
            raise ZeroDivisionError
    return tx


async def test_leaving_the_block_commits_unless_it_was_rolled_back(mq, cluster, take):
    producer = mq.producer(group="shop", check=never_asked)
    async with producer.transaction("t", b"dropped") as tx:
        tx.rollback()
    async with producer.transaction("t", b"dropped at once") as tx:
        await tx.rollback()
        assert open_count(cluster.broker) == 0
    with pytest.raises(ZeroDivisionError):
        async with producer.transaction("t", b"dropped on the way out") as tx:
            tx.rollback()
            raise ZeroDivisionError
    assert (tx.receipt, open_count(cluster.broker)) == (None, 0)

    async with producer.transaction("t", b"kept", key="k", tag="a", headers={"v": "1"}) as tx:
        await producer.send("t", b"overtakes")
        assert await end_offset(mq) == 1
    _, it = await take(mq.consumer("t"), 2)
    assert (it.body, it.key, it.tag, it.headers) == (b"kept", "k", "a", {"v": "1"})
    assert (it.id, it.offset) == (tx.id, 1) == (tx.receipt.id, tx.receipt.offset)
    with pytest.raises(TransactionConflict, match="was committed"):
        tx.rollback()
    with pytest.raises(InvalidArgument, match="only once"):
        await tx.__aenter__()


async def test_a_delay_counts_from_the_commit(mq, cluster, take):
    producer = mq.producer(group="shop", check=never_asked, compression="zstd")
    async with producer.transaction("t", b"x" * 999, delay=HOUR_S, check_after=9 * HOUR_S) as tx:
        await advance(cluster.broker, 2 * HOUR_S)
    await cluster.restart(cluster.broker)
    await advance(cluster.broker, HOUR_S / 2)
    assert (tx.receipt.offset, await end_offset(mq)) == (None, 0)
    await advance(cluster.broker, HOUR_S / 2)
    assert [(it.id, it.body) for it in await take(mq.consumer("t"), 1)] == [(tx.id, b"x" * 999)]


async def test_another_producer_of_the_group_settles_what_one_left_open(mq, cluster, take, caplog):
    asked = []

    async def check(message):
        asked.append((message.body, message.attempt))
        if message.attempt == 1 and message.body == b"commit":
            raise asyncio.CancelledError  # as from something that it awaited
        return {1: "yes", 2: None}.get(message.attempt, message.body == b"commit")

    async with connect(cluster.address) as gone:
        producer = gone.producer(group="shop", check=never_asked)
        tx = await leave_open(producer, b"commit")
        await leave_open(producer, b"drop")
    mq.producer(group="another", check=never_asked)
    for _ in range(2 * MAX_CHECKS):  # nobody is there, so none of these counts
        await advance(cluster.broker, 61)
    mq.producer(group="shop", check=check)
    for count in 2, 4, 6:
        await eventually(lambda count=count: len(asked) == count)
        await advance(cluster.broker, 61)
    await eventually(lambda: open_count(cluster.broker) == 0)
    assert sorted(asked) == [(body, at) for body in (b"commit", b"drop") for at in (1, 2, 3)]
    assert [it.id for it in await take(mq.consumer("t"), await end_offset(mq))] == [tx.id]
    assert "must give True, False or None" in caplog.text


async def test_the_largest_message_is_dead_lettered_after_its_last_check(mq, cluster, take):
    asked, body = [], random.Random(0).randbytes(MAX_BODY_BYTES)
    headers = {f"{number:03}": "v" * 253 for number in range(MAX_HEADERS)}
    producer = mq.producer(group="shop", check=lambda message: asked.append(message.attempt))
    with pytest.raises(TransactionConflict, match="dead-lettered") as caught:
        async with producer.transaction("t", body, key="k", headers=headers, check_after=0) as tx:
            (letter,) = await take(mq.consumer("shop.dlq"), 1)
    assert caught.value.details == {"outcome": "dead_lettered"}
    assert asked == list(range(1, MAX_CHECKS + 1))
    assert (letter.id, letter.key, letter.body == body) == (tx.id, "k", True)
    assert letter.headers.items() > headers.items() | {("keelmq-topic", "t")}
    assert (await end_offset(mq), await end_offset(mq, "shop.dlq")) == (0, 1)


async def test_a_block_that_a_check_has_overruled_is_told(mq, cluster):
    producer = mq.producer(group="shop", check=lambda message: message.body == b"yes")
    for body in b"yes", b"no":
        with pytest.raises(TransactionConflict, match="cannot be"):
            async with producer.transaction("t", body, check_after=0) as tx:
                await eventually(lambda: open_count(cluster.broker) == 0)
                if body == b"yes":
                    tx.rollback()
    assert await end_offset(mq) == 1
    with pytest.raises(TransactionConflict, match="topic was deleted"):
        async with producer.transaction("t", b""):
            await mq.admin.delete_topic("t")


async def test_bad_arguments_are_refused_before_anything_is_sent(mq, cluster):
    end = cluster.broker.core.store.log.end
    for settings, words in [
        ({"check": never_asked}, "needs a group"),
        ({"group": "shop", "check": True}, "give a function"),
        ({"group": "a b", "check": never_asked}, "name"),
        ({"group": "shop"}, "needs a checker"),
        ({}, "needs a checker"),
    ]:
        with pytest.raises(InvalidArgument, match=words):
            mq.producer(**settings).transaction("t", b"")
    producer = mq.producer(group="shop", check=never_asked)
    for bad in {"check_after": -1}, {"check_after": 1e9}, {"id": ""}, {"key": 1}, {"queue": -1}:
        with pytest.raises(InvalidArgument, match=next(iter(bad))):
            producer.transaction("t", b"", **bad)
    with pytest.raises(InvalidArgument, match="has not begun"):
        await producer.transaction("t", b"").rollback()
    assert cluster.broker.core.store.log.end == end


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
async def test_the_first_decision_stands_however_they_are_repeated_across_a_failover(
    empty_cluster, no_unexpected_failures, mode
):
    hosts, shuffle = await Hosts.start(empty_cluster, mode), random.Random(0).shuffle
    first, offsets = {}, {}

    async def decide_every_way(wire, numbers):
        decisions = [(number, commit) for number in numbers for commit in (True, False) * 2]
        shuffle(decisions)
        requests = [
            EndTransaction(transaction=n, topic_id=topic_id, commit=c) for n, c in decisions
        ]
        replies = await asyncio.gather(*map(wire.call, requests), return_exceptions=True)
        for (number, commit), reply in zip(decisions, replies, strict=True):
            if first.setdefault(number, commit) != commit:
                assert isinstance(reply, TransactionConflict)
            else:
                assert offsets.setdefault(number, reply.offset) == reply.offset

    async with hosts.wire() as wire:
        topic_id = await wire.create()
        for number in range(1, 17):
            await wire.send(
                topic_id, b"%d" % number, hold=Deferral(transaction=number, group="shop")
            )
        with pytest.raises(InvalidArgument, match="has been used"):
            await wire.send(topic_id, b"", hold=Deferral(transaction=1, group="shop"))
        await hosts.advance(1)
        assert len((await wire.call(AwaitChecks(group="shop", wait_ms=0))).checks) == 16
        await decide_every_way(wire, range(1, 9))
    await hosts.fail_over()
    async with hosts.wire() as wire:
        checks = (await wire.call(AwaitChecks(group="shop", wait_ms=5000))).checks
        assert {it[::5] for it in checks} == {(number, 2) for number in range(9, 17)}
        await decide_every_way(wire, range(1, 17))
        committed = {offsets[number]: b"%d" % number for number in first if first[number]}
        assert await wire.read_all(topic_id) == committed
        assert 0 < len(committed) < 16


@pytest.mark.slow
async def test_a_leader_that_may_be_deposed_does_not_call_a_transaction_unknown(empty_cluster):
    group = await LocalGroup.start(empty_cluster, 3, "raft")
    leader = await group.leader()
    wire = await Wire.to(leader, broker_id=leader.settings.id)
    for other in group.others(leader):
        other.core.replica.stop()
    with pytest.raises(NotLeader):
        await wire.call(EndTransaction(transaction=1, topic_id=1, commit=True))
    wire.connection.close()


@pytest.mark.parametrize(
    "replicas", [pytest.param(it, marks=pytest.mark.keelmq(replicas=it)) for it in (1, 3)]
)
@pytest.mark.slow
async def test_transactions_ride_out_a_killed_leader(keelmq_cluster, take, replicas):
    async def transact(worker):
        for number in range(worker * 30, worker * 30 + 30):
            try:
                async with producer.transaction("t", b"%d" % number, check_after=HOUR_S) as tx:
                    begun.append(number)
                    if number % 3 == 1:
                        tx.rollback()
                    elif number % 3 == 2:
                        raise ZeroDivisionError
            except ZeroDivisionError:
                continue

    async with connect() as mq:
        await mq.admin.create_topic("t", queues=2)
        producer = mq.producer(group="shop", check=lambda message: int(message.body) % 3 != 1)
        begun, leader = [], keelmq_cluster.leader()
        workers = asyncio.gather(*map(transact, range(8)))
        while len(begun) < 40 and not workers.done():
            await asyncio.sleep(0)
        keelmq_cluster.kill(leader)
        if replicas == 1:
            keelmq_cluster.restart(leader)
        await workers
        assert await end_offset(mq) == 80
        keelmq_cluster.advance(HOUR_S + 1)
        found = sorted(int(it.body) for it in await take(mq.consumer("t"), 160))
        assert found == [number for number in range(240) if number % 3 != 1]
        assert await end_offset(mq) == 160


async def test_a_check_that_hangs_neither_holds_up_the_others_nor_counts_again(mq, cluster, take):
    asked, release = [], asyncio.Event()

    async def check(message):
        asked.append((message.body, message.attempt))
        if message.body == b"hangs":
            await release.wait()
        return message.attempt == 3 or None

    producer = mq.producer(group="shop", check=check)
    await leave_open(producer, b"hangs", check_after=0)
    await leave_open(producer, b"other", check_after=0)
    consumer = mq.consumer("t")
    assert [it.body for it in await take(consumer, 1)] == [b"other"]
    assert [attempt for body, attempt in asked if body == b"hangs"] == [1]
    release.set()
    assert [it.body for it in await take(consumer, 1)] == [b"hangs"]


@pytest.mark.parametrize(("features", "numbers"), [({RUN_CHECK}, [1, 1]), (set(), [1, 2])])
async def test_a_check_that_is_only_handed_over_counts_only_for_an_earlier_release(
    cluster, monkeypatch, features, numbers
):
    complete_hello = Connection.complete_hello
    monkeypatch.setattr(
        Connection,
        "complete_hello",
        lambda self, peer, version, _: complete_hello(self, peer, version, features),
    )
    wire = await Wire.to(cluster.broker)
    topic_id = await wire.create()
    for number in 1, 2:
        hold = Deferral(transaction=number, group="shop", check_after_ms=1000)
        await wire.send(topic_id, b"open", hold=hold)
    handed = []
    request = AwaitChecks(
        group="shop", wait_ms=0, **({"limit": 1, "will_report": True} if features else {})
    )
    for _ in numbers:
        await advance(cluster.broker, 2)
        for _ in range(2):
            (check,) = (await wire.call(request)).checks
            handed.append((check.transaction, check.number))
    assert sorted(handed) == [(each, number) for each in (1, 2) for number in numbers]
