"""What operators are told of work that waits, and how they hurry or dismiss it."""

import asyncio
from datetime import UTC, datetime, timedelta
from itertools import chain
from random import Random
from types import SimpleNamespace

import pytest

from keelmq.broker.pending.listings import parked_from
from keelmq.broker.state.letter_offsets import LetterOffsets
from keelmq.broker.state.machine import State
from keelmq.broker.state.parking import Parked
from keelmq.broker.state.retry_queries import parked_in_lag
from keelmq.client import Delivery, InvalidArgument, PermissionDenied, Retry, UnknownGroup, connect
from keelmq.protocol.commands.pending import Deferral
from keelmq.protocol.commands.topics import GetTopic
from keelmq.protocol.ranges import Ranges, runs_of
from support.cluster import Cluster
from support.credentials import Credentials
from support.groups import LocalGroup
from support.handling import advance, running
from support.waiting import eventually
from support.wire import Wire, batch_of

HOURLY = Retry(delays=[3600])


async def story(mq, offset, group="g"):
    return (await mq.admin.get_message("t", 0, offset)).story[group]


async def outstanding(mq):
    group = await mq.admin.describe_group("g")
    return group.lag, group.outstanding


async def pages(listing, field, limit):
    found, start = [], None
    while True:
        page = await listing(limit=limit, start=start)
        assert len(getattr(page, field)) <= limit
        found += getattr(page, field)
        if (start := page.next) is None:
            return found


async def bury(mq, take, ids):
    for message_id in ids:
        await mq.producer().send("t", "x", id=message_id)
    async with mq.consumer("t", group="g") as consumer:
        for message in await take(consumer, len(ids)):
            await consumer.dead_letter(message, f"bad {message.id}")
        await consumer.commit()


async def letters(mq, **options):
    page = await mq.admin.list_dead_letters("g", **options)
    return [(it.id, it.resent, it.dismissed) for it in page.letters]


async def test_retry_now_reaches_a_running_consumer_in_key_order(mq):
    handled = []

    async def handler(message):
        if message.id in ("a1", "b1") and message.attempt == 1:
            raise ValueError
        handled.append((message.id, message.attempt))

    async def has(expected):
        return await outstanding(mq) == expected

    for name in "a1", "a2", "b1", "a3", "c1":
        await mq.producer().send("t", "x", id=name, key=name[0])
    await mq.admin.reset_group("g", "earliest", topic="t")
    assert await story(mq, 0) == Delivery("undelivered")
    async with running(mq, handler, retry=HOURLY):
        await eventually(lambda: has((0, 4)))
        listed = await pages(lambda **page: mq.admin.list_retries("g", **page), "retries", 3)
        assert [(it.id, it.key, it.offset, it.attempt, it.behind) for it in listed] == [
            ("a1", "a", 0, 2, None),
            ("a2", "a", 1, 1, 0),
            ("b1", "b", 2, 2, None),
            ("a3", "a", 3, 1, 0),
        ]
        due_at = listed[0].due_at
        assert due_at > datetime.now(UTC) + timedelta(minutes=30)
        assert await story(mq, 0) == Delivery("waiting", 2, due_at)
        assert await story(mq, 1) == Delivery("waiting", 1, due_at, behind=0)
        assert await story(mq, 4) == Delivery("delivered")

        assert await mq.admin.retry_now("g", ids=["a3", "unknown"]) == 1
        await eventually(lambda: has((0, 1)))
        assert handled == [("c1", 1), ("a1", 2), ("a2", 1), ("a3", 1)]
        assert await mq.admin.retry_now("g", topic="t") == 1
        await eventually(lambda: has((0, 0)))
    assert await story(mq, 2) == Delivery("delivered")


async def test_a_parked_message_is_outstanding_once_before_and_after_the_commit(mq, take):
    await mq.producer().send_batch("t", list("abc"))
    async with mq.consumer("t", group="g", auto_commit=False) as consumer:
        first, *_others = await take(consumer, 3)
        await consumer.dead_letter(first, "no good")
        assert (await story(mq, 0)).state == "dead_lettered"
        await mq.admin.resend_dead_letters("g")
        assert await outstanding(mq) == (3, 3)
        await consumer.commit()
        assert await outstanding(mq) == (0, 1)


async def test_a_shared_groups_job_from_failure_to_dead_letter_and_back(mq):
    await mq.producer().send("t", "x", id="job")
    async with mq.shared_consumer("t", group="g", retry=HOURLY) as worker:
        await worker.nack(*await worker.receive(1, timeout=20))
        assert await outstanding(mq) == (0, 1)
        (retry,) = (await mq.admin.list_retries("g")).retries
        assert await story(mq, 0) == Delivery("waiting", 2, retry.due_at)
        assert await mq.admin.retry_now("g", ids="job") == 1
        await worker.dead_letter(*await worker.receive(1, timeout=20), "no good")
        assert await story(mq, 0) == Delivery(
            "dead_lettered", 2, error="no good", dead_letter="kept"
        )
        await mq.admin.resend_dead_letters("g")
        assert str(await story(mq, 0)).startswith("dead-lettered, resent, waiting for attempt 1 at")
        await worker.ack(await worker.receive(1, timeout=20))
    assert await story(mq, 0) == Delivery("delivered", error="no good", dead_letter="resent")


async def test_dismissed_letters_wait_no_more_but_can_be_resent_by_id(
    mq, cluster, take, monkeypatch
):
    monkeypatch.setattr("keelmq.broker.pending.resend._SPANS_PER_PAGE", 1)
    monkeypatch.setattr("keelmq.broker.pending.dismissal._STEPS_PER_REQUEST", 1)
    await bury(mq, take, "abcde")
    await mq.admin.resend_dead_letters("g", "b")
    assert await mq.admin.dismiss_dead_letters("g", []) == 0
    assert await mq.admin.dismiss_dead_letters("g", ["a", "b", "c", "unknown"]) == 2
    await cluster.restart(cluster.broker)
    assert await letters(mq) == [("d", False, False), ("e", False, False)]
    assert (await mq.admin.describe_group("g")).dead == 2
    assert await story(mq, 2) == Delivery(
        "dead_lettered", 1, error="bad c", dead_letter="dismissed"
    )

    assert (await mq.admin.resend_dead_letters("g", ["c", "d"])).resent == 2
    assert await mq.admin.dismiss_dead_letters("g") == 1
    assert (await mq.admin.resend_dead_letters("g")).resent == 0
    assert await letters(mq, include_resent=True) == [
        (name, name in "bcd", name in "ae") for name in "abcde"
    ]


@pytest.mark.slow
async def test_a_dismissal_survives_a_failover(tmp_path, take):
    cluster = Cluster(tmp_path)
    try:
        await cluster.add_namesrv()
        group = await LocalGroup.start(cluster, 3, "raft")
        async with connect(cluster.address) as mq:
            await mq.admin.create_topic("t", queues=1)
            await bury(mq, take, "ab")
            assert await mq.admin.dismiss_dead_letters("g", "a") == 1
            await cluster.stop(await group.leader())
            expected = [("a", False, True), ("b", False, False)]
            assert await letters(mq, include_resent=True) == expected
    finally:
        await cluster.close()


async def test_too_many_letters_are_searched_by_id_or_admitted_to(mq, take, monkeypatch):
    monkeypatch.setattr("keelmq.client._admin.story._MAX_LETTERS_READ", 2)
    await bury(mq, take, "abcdef")
    assert (await story(mq, 5)).error == "bad f"
    states = [it.story["g"].state for it in await mq.admin.browse_messages("t", 0)]
    assert states == ["dead_lettered"] * 2 + ["passed"] * 4


async def test_delayed_messages_are_paged_across_broker_groups_and_cancelled(
    mq, cluster, monkeypatch
):
    monkeypatch.setattr("keelmq.broker.pending.listings._TIMERS_PER_PAGE", 2)
    monkeypatch.setattr("keelmq.client._admin.waiting._REQUESTS_PER_PAGE", 1)
    other = await cluster.add_broker(name="broker-b", test_clock=True)
    await mq.admin.create_topic("u", queues=1, brokers=["broker-b"])
    await mq.admin.create_topic("v", queues=1, brokers=["broker-b"])
    producer = mq.producer()
    sent = list(await producer.send_batch("t", list("abc"), delay=600))
    sent += await asyncio.gather(
        *(producer.send(topic, "x", delay=700 + 100 * n) for n, topic in enumerate("uuutvt"))
    )
    for limit in 1, 2, 100:
        listed = await pages(mq.admin.list_delayed, "messages", limit)
        assert [(it.id, it.handle) for it in listed] == [(it.id, it.handle) for it in sent]
    in_v = await pages(lambda **page: mq.admin.list_delayed("v", **page), "messages", 5)
    assert in_v == [listed[7]]

    cancelled = {listed[n].id for n in (1, 4, 7)}
    for n in 1, 4, 7:
        assert await mq.admin.cancel_delayed(listed[n].handle) is True
    left = await pages(mq.admin.list_delayed, "messages", 100)
    assert left == [it for it in listed if it.id not in cancelled]

    async def states():
        return sorted((it.id, it.state) for it in await mq.admin.find_messages())

    def expected(state):
        return sorted((it.id, "cancelled" if it.id in cancelled else state) for it in sent)

    assert await states() == expected("delayed")
    for broker in cluster.broker, other:
        await advance(broker, 2000)
    assert await states() == expected("queued")
    assert await mq.admin.cancel_delayed(listed[0].handle) is False


async def test_open_transactions_are_listed_until_they_end(mq, monkeypatch):
    monkeypatch.setattr("keelmq.broker.pending.listings._TRANSACTIONS_PER_SLICE", 1)
    producer = mq.producer(group="shop", check=lambda message: None)
    opened = [await producer.begin("t", "x", id=name, key="k") for name in "abc"]
    await opened[1].commit()
    listed = await pages(mq.admin.list_transactions, "transactions", 1)
    assert sorted((it.id, it.topic, it.key, it.group, it.checks) for it in listed) == [
        (name, "t", "k", "shop", 0) for name in "ac"
    ]
    assert listed[0].timestamp <= listed[1].timestamp < listed[1].next_check_at


def test_a_snapshot_leaves_out_a_letter_that_is_resent_while_it_is_written(monkeypatch):
    monkeypatch.setattr("keelmq.broker.state.rows.ROWS_PER_PART", 1)
    dismissed = LetterOffsets()
    dismissed.restore([(1, 0, 0, 2), (1, 0, 5, 9), (1, 0, 20, 21)])
    parts = dismissed.parts(0)
    assert next(parts) == [(1, 0, 0, 2)]
    dismissed.of((1, 0)).remove(6, 7)
    assert list(parts) == [[(1, 0, 5, 6), (1, 0, 7, 9)], [(1, 0, 20, 21)]]


async def test_mistakes_are_named(mq):
    for call in mq.admin.list_retries, mq.admin.retry_now:
        with pytest.raises(UnknownGroup):
            await call("misspelt")
    for start in "1:2", 7, f"{1 << 64}:0:0:a":
        with pytest.raises(InvalidArgument, match="`next`"):
            await mq.admin.list_delayed(start=start)


async def test_a_token_sees_and_changes_only_its_own(tmp_path, take):
    credentials = Credentials(tmp_path)
    credentials.token("narrow", consume=["t"], admin=["t"], groups=["g"])
    cluster = await credentials.start(Cluster(tmp_path / "secured"))
    try:
        async with (
            connect(cluster.address, **credentials.client()) as root,
            connect(cluster.address, **credentials.client("narrow")) as mq,
        ):
            producer = root.producer(group="shop", check=lambda message: None)
            for topic in "t", "secret":
                await root.admin.create_topic(topic, queues=1)
            await bury(root, take, "a")
            for topic in "t", "secret":
                await producer.send(topic, "x")
                await producer.send(topic, "x", delay=600)
                await producer.begin(topic, "x")
            async with root.consumer(["t", "secret"], group="g") as consumer:
                for message in await take(consumer, 2):
                    await consumer.dead_letter(message, "no good")
                await consumer.commit()
            await root.admin.resend_dead_letters("g", [it[0] for it in (await letters(root))[1:]])
            assert [it.topic for it in (await mq.admin.list_delayed()).messages] == ["t"]
            assert [it.topic for it in (await mq.admin.list_retries("g")).retries] == ["t"]
            (transaction,) = (await mq.admin.list_transactions()).transactions
            assert (transaction.topic, transaction.group) == ("t", None)
            assert await mq.admin.retry_now("g") == 1
            assert await story(mq, 0) == Delivery("passed")
            with pytest.raises(PermissionDenied):
                await mq.admin.dismiss_dead_letters("g")
    finally:
        await cluster.close()


async def test_a_key_beyond_the_sdks_limit_is_cut_and_hides_no_other_row(mq, cluster):
    await mq.producer().send("t", "x", id="usual", key="k", delay=900)
    wire = await Wire.to(cluster.broker)
    topic_id = (await wire.call(GetTopic(name="t"))).layout.topic_id
    batch = batch_of(*[b"x"] * 50, keys="€" * 10_000, tags="t" * 30_000, ids="i" * 30_000)
    await wire.send_bytes(topic_id, batch, hold=Deferral(delay_ms=600_000))
    listed = [(it.id, it.key, it.tag) for it in (await mq.admin.list_delayed()).messages]
    assert listed == [*[("i" * 128, "€" * 341, "t" * 128)] * 50, ("usual", "k", None)]


@pytest.mark.parametrize("shared", [False, True])
def test_parked_messages_are_counted_and_listed_as_a_plain_set_would_have_them(shared):
    random = Random(0)
    for _ in range(100):
        state, parked, done = State("a"), set(), set()
        parking = state.pending.parking
        if shared:
            done = set(random.sample(range(30), 15))
            progress = SimpleNamespace(done=Ranges(chain.from_iterable(runs_of(done))))
            state.shares.get = lambda group, key, progress=progress: progress
        for offset in random.choices(range(30), k=20):
            parking.put(Parked("g", 1, 0, offset, offset % 3, 0, 0, 0))
            parked.add(offset)
        for offset in random.choices(range(30), k=5):
            parking.remove(("g", 1, 0), offset)
            parked.discard(offset)
        parking.remove_from(("g", 1, 0), cut := random.randrange(40))
        parked -= set(range(cut, 30))
        unread = range(random.randrange(20), random.randrange(10, 32))
        assert parked_in_lag(state, "g", (1, 0), unread) == len(parked & set(unread) - done)
        listed = parked_from(state, "g", bool, (1, 0, unread.start))
        assert [it.offset for it in listed] == sorted(parked - set(range(unread.start)))
