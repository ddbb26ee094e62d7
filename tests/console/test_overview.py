from dataclasses import replace

import pytest

from keelmq.client import BrokerStatus, ClusterStatus, QueueInfo, TopicDescription, connect
from keelmq.console import history, survey
from keelmq.console.attention import find_all
from keelmq.console.history import History
from keelmq.console.survey import Survey, Work
from keelmq.protocol.units import GIB, MIB
from support import eventually
from support.credentials import Credentials

LEADER = BrokerStatus("a", 0, "mq0:1", True, "leader", in_sync=True, free_disk_bytes=100 * GIB)
FOLLOWER = replace(LEADER, id=1, leader=False, role="follower")


def seen(clock_s, brokers=(LEADER,), missing=(), **written):
    topics = [TopicDescription(name, [QueueInfo(0, "a", 0, end)]) for name, end in written.items()]
    return Survey(ClusterStatus(list(brokers), list(missing)), Work(topics, [], {}), None, clock_s)


def about_work(report):
    """This machine's own disk may well have little room."""
    return [it["title"] for it in report["attention"] if "disk" not in it["title"]]


def test_a_rate_ignores_topics_that_come_and_go_and_is_unknown_across_a_gap():
    kept = History()
    for each in (
        seen(0, t=100),
        seen(1, t=101),
        seen(10, t=150, new=9000),
        seen(20, t=0, new=9020),
        replace(seen(30), work=None),
        seen(40, t=10),
        seen(1000, t=500),
        seen(1010, t=510),
    ):
        kept.add(each)
    assert [(it.clock_s, it.written_per_s, it.lag) for it in kept.points] == [
        (0, None, 0),
        (10, 5, 0),
        (20, 2, 0),
        (30, None, None),
        (40, None, 0),
        (44, None, None),
        (1000, None, 0),
        (1010, 1, 0),
    ]


def test_the_history_holds_an_hour_however_often_it_is_asked():
    kept = History()
    for clock_s in range(8001):
        kept.add(seen(clock_s))
    assert (len(kept.points), kept.points[0].clock_s) == (901, 4400)


@pytest.mark.parametrize(
    ("follower", "title"),
    [
        ({}, None),
        ({"in_sync": False, "lag_bytes": 5}, "a replica 1 is out of sync"),
        ({"in_sync": False, "membership": "joining"}, None),
        ({"membership": "outside"}, "a replica 1 is outside its group"),
        ({"problem": "its log is damaged"}, "a replica 1 reports a problem"),
        ({"role": "unreachable", "in_sync": False}, "a replica 1 is unreachable"),
        ({"free_disk_bytes": 900 * MIB}, "The disk of a replica 1 has little room"),
        ({"free_disk_bytes": 0}, "The disk of a replica 1 is almost full"),
    ],
)
def test_what_a_replica_needs(follower, title):
    found = find_all(seen(0, [LEADER, replace(FOLLOWER, **follower)]), History())
    assert [it.title for it in found] == ([title] if title else [])


def test_what_stops_sends_comes_first():
    brokers = [
        replace(LEADER, replication="sync", min_in_sync=2),
        replace(FOLLOWER, in_sync=False),
        replace(FOLLOWER, name="b", role="candidate", free_disk_bytes=MIB),
    ]
    assert [(it.severity, it.title) for it in find_all(seen(0, brokers, ["c"]), History())] == [
        ("critical", "b has no leader"),
        ("critical", "c has no leader"),
        ("critical", "a has too few replicas in sync"),
        ("critical", "The disk of b replica 1 is almost full"),
        ("warning", "a replica 1 is out of sync"),
    ]


def test_a_disk_is_filling_only_once_there_is_a_trend():
    kept, details = History(), []
    for clock_s, free_gib in ((0, 100), (10, 90), (600, 80), (3000, 99)):
        now = seen(clock_s, [replace(LEADER, free_disk_bytes=free_gib * GIB)])
        kept.add(now)
        details.append([it.detail for it in find_all(now, kept)])
    assert details == [[], [], ["81,920 MiB are free, which at this pace last 40 minutes"], []]


@pytest.mark.slow
async def test_each_token_has_its_own_figures_and_history(
    empty_cluster, visit, take, tmp_path, monkeypatch
):
    monkeypatch.setattr(history, "STEP_S", 0)
    credentials = Credentials(tmp_path)
    root, reader = credentials.root, credentials.token("reader", consume=["t"], groups=["g"])
    await credentials.start(empty_cluster)
    page = await visit()
    async with connect(empty_cluster.address, **credentials.client()) as mq:
        for topic, group in (("t", "g"), ("secret", "secret-group")):
            await mq.admin.create_topic(topic, queues=1)
            await mq.admin.reset_group(group, "earliest", topic=topic)
        for token in (root, reader):
            assert about_work(await page.get("overview", token=token)) == []
        await mq.producer().send_batch("secret", ["x"] * 7)
        async with mq.consumer("secret", group="secret-group", auto_commit=False) as consumer:
            first, _ = await take(consumer, 2)
            await consumer.dead_letter(first, "no")
            await consumer.commit()

    report = await page.get("overview", token=root)
    before, now = report["history"]
    seconds = now["clock_s"] - before["clock_s"]
    assert (now["lag"], now["outstanding"], now["dead_letters"]) == (5, 5, 1)
    assert now["written_per_s"] == pytest.approx(7 / seconds, abs=0.01)
    assert now["read_per_s"] == pytest.approx(2 / seconds, abs=0.01)
    assert about_work(report) == [
        "secret-group has 1 dead letter",
        "secret-group has work but no consumer",
    ]
    report = await page.get("overview", token=reader)
    assert "secret" not in str(report)
    assert [(it["written_per_s"], it["lag"], it["dead_letters"]) for it in report["history"]] == [
        (None, 0, 0),
        (0, 0, 0),
    ]

    await page.get("overview", 401)
    credentials.revoke("reader")
    await eventually(lambda: page.get("overview", 401, reader))


async def test_it_reports_a_broker_group_that_is_down(cluster, page, mq, monkeypatch):
    monkeypatch.setattr(survey, "_LEADERLESS_TIMEOUT_S", 0.05)
    second = await cluster.add_broker()
    await mq.admin.create_topic("t", queues=2)
    await cluster.stop(second)
    report = await page.get("overview")
    assert about_work(report)[0] == "broker-b has no leader"
    assert "Rates and lag are unknown" in about_work(report)
    assert report["now"]["lag"] is None


async def test_it_counts_letters_of_no_consumer_group_and_owns_up_to_its_bounds(
    page, mq, monkeypatch
):
    monkeypatch.setattr(survey, "MAX_SURVEYED", 1)
    for topic in ("a", "b", "shop.dlq"):
        await mq.admin.create_topic(topic, queues=1)
    await mq.producer().send_batch("shop.dlq", ["x"] * 101)
    assert about_work(await page.get("overview")) == [
        "shop has at least 100 dead letters",
        "These figures are partial",
    ]
