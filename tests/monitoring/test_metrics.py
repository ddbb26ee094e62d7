import asyncio
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from keelmq.broker import metric_definitions as broker_definitions
from keelmq.broker import metrics as broker_metrics
from keelmq.broker.state.offsets import MAX_GROUPS
from keelmq.client import KeelError, Reject, Retry, connect
from keelmq.daemon.metrics import definitions
from keelmq.gateway import metrics as gateway_metrics
from keelmq.namesrv import metrics as namesrv_metrics
from keelmq.protocol.rpc import pacing
from support.groups import LocalGroup
from support.scraping import HTTP, get, scrape
from support.waiting import eventually

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy" / "alerts.yml"

pytestmark = pytest.mark.usefixtures("no_unexpected_failures")
needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool is not on PATH: Debian's prometheus has it"
)


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_the_figures_are_those_of_the_traffic(empty_cluster):
    namesrv = await empty_cluster.add_namesrv(**HTTP)
    address = (await empty_cluster.add_broker(**HTTP)).http_address
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=1)
        producer = mq.producer(group="shop", check=lambda message: None)
        await producer.send_batch("t", [b"x" * 100] * 10)
        await producer.send("t", b"later", delay=3600)
        async with mq.consumer("t", group="g", auto_commit=False) as consumer:
            await consumer.poll(timeout=20)
            await consumer.commit({("t", 0): 3})
            async with producer.transaction("t", b"held") as transaction:
                seen = await scrape(address)
                transaction.rollback()
        assert seen("messages_in_total", topic="t", broker="broker-a", broker_id="0") == 12
        assert seen("messages_out_total") == 10
        assert 1000 < seen("bytes_in_total") < 1500 and 1000 < seen("bytes_out_total") < 1500
        assert (seen("group_lag_messages", group="g", topic="t"), seen("group_members")) == (7, 1)
        assert (seen("timers"), seen("timers_overdue_seconds")) == (1, 0)
        assert seen("open_transactions") == 1
        assert seen("request_seconds_count", command="send") == 3
        assert seen("request_seconds_bucket", command="send", le="+Inf") == 3
        assert seen("fsync_seconds_count") >= 3 and seen("fsync_seconds_sum") > 0
        assert seen("disk_free_bytes") > 0 and seen("log_bytes") > 1000

        def handle(message):
            if message.offset in (3, 4):
                raise Reject("bad") if message.offset == 3 else ValueError()

        async def is_handled():
            seen = await scrape(address)
            assert (seen("dead_letters_total"), seen("parked_messages")) == (1, 1)
            assert seen("group_parked_messages", group="g") == 1
            assert (
                seen("group_outstanding_messages", group="g")
                == seen("group_lag_messages", group="g") + 1
            )
            assert seen("kept_dead_letters") == 1
            return seen("group_lag_messages") == 0

        consumer = mq.consumer("t", group="g")
        running = asyncio.create_task(consumer.run(handle, retry=Retry(delays=[3600])))
        await eventually(is_handled)
        consumer.stop()
        await running
        with pytest.raises(KeelError):
            await mq.admin.create_topic("t", queues=2)
        await mq.admin.delete_topic("t")

    seen = await scrape(address)
    assert seen("request_errors_total", command="create_topic", code="topic_exists") == 1
    assert not seen.named("request_errors_total", command="pull")  # though some were cancelled
    assert not seen.named("messages_in_total", topic="t")
    seen = await scrape(namesrv.http_address)
    assert seen("registered_brokers", broker="broker-a") == 1
    assert seen("request_seconds_count", command="heartbeat") > 0


async def test_a_full_disk_shows_and_what_it_refuses_is_not_traffic(empty_cluster):
    await empty_cluster.add_namesrv()
    broker = await empty_cluster.add_broker(**HTTP, min_free_disk=1 << 60)
    async with connect(empty_cluster.address) as mq:
        with pytest.raises(KeelError):
            await mq.producer().send("t", b"x", timeout=1)
    seen = await scrape(broker.http_address)
    assert (seen("disk_full"), seen("messages_in_total")) == (1, 0)
    assert seen("batches_refused_total", code="disk_full") >= 1


async def test_a_raft_group_reports_its_replicas_and_all_that_the_rules_name(empty_cluster):
    group = await LocalGroup.start(empty_cluster, 3, "raft", **HTTP)
    leader = await group.leader()
    stopped, follower = group.others(leader)
    for broker in group.brokers:
        assert await get(broker.http_address, "/readyz") == (200, "ok\n")
    await empty_cluster.stop(stopped)
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("g.dlq", queues=1)
        await mq.producer().send("t", bytes(5000))
        async with mq.consumer("t", group="g") as consumer:
            await consumer.poll(timeout=20)

    async def shows_the_gap():
        seen, replica = await scrape(leader.http_address), str(stopped.settings.id)
        assert seen("replica_in_sync", replica=replica) == 0
        assert seen("replica_lag_bytes", replica=replica) > 5000
        assert seen("replica_lag_bytes", replica=str(follower.settings.id)) == 0
        return seen

    seen, followed = await eventually(shows_the_gap), await scrape(follower.http_address)
    assert (seen("leader"), followed("leader")) == (1, 0)
    assert seen("elections_total") >= 1 and seen("term") == followed("term") >= 1
    assert not followed.named("group_lag_messages")
    named = set(re.findall(r"keelmq_\w+", RULES.read_text()))
    assert len(named) > 15 and named <= {it.name for it in seen.samples}

    async def is_leaderless():
        return await get(follower.http_address, "/readyz") == (
            503,
            "its broker group has no leader\n",
        )

    leader._serving = False  # so that it stops without trying to hand over
    await empty_cluster.stop(leader)
    await eventually(is_leaderless)
    assert await get(follower.http_address, "/healthz") == (200, "ok\n")


@pytest.mark.slow
async def test_the_most_groups_are_read_in_slices_and_the_furthest_behind_shown(
    empty_cluster, monkeypatch
):
    await empty_cluster.add_namesrv()
    broker = await empty_cluster.add_broker(**HTTP)
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=1)
        await mq.producer().send_batch("t", [b""] * MAX_GROUPS)
    state = broker.core.store.state
    topic_id = state.topics.named("t").layout.topic_id
    state.offsets.restore([(f"g{at}", topic_id, 0, at) for at in range(MAX_GROUPS)])

    # A clock that moves at each look makes a slice a number of steps.
    looks, most_in_a_turn = 0, 0

    def clock():
        nonlocal looks
        looks += 1
        return looks / 100_000

    monkeypatch.setattr(pacing, "monotonic", clock)
    reading = asyncio.create_task(scrape(broker.http_address))
    while not reading.done():
        before = looks
        await asyncio.sleep(0)
        most_in_a_turn = max(most_in_a_turn, looks - before)
    seen, shown = reading.result(), broker_metrics.MAX_SERIES
    assert looks > MAX_GROUPS and most_in_a_turn < 250
    assert seen.by("group", "group_lag_messages") == {
        f"g{at}": MAX_GROUPS - at for at in range(shown)
    }
    assert seen("series_omitted", kind="group") == MAX_GROUPS - shown
    assert seen.text.count("# TYPE keelmq_group_lag_messages ") == 1


def test_the_page_lists_every_metric():
    page = (ROOT / "docs" / "monitoring.md").read_text()
    assert re.findall(r"^\| `keelmq_.*", page, re.MULTILINE) == [
        f"| `{it.name}` | {it.kind} | {', '.join(it.labels)} | {it.help} |"
        for module in (definitions, namesrv_metrics, broker_definitions, gateway_metrics)
        for it in vars(module).values()
        if isinstance(it, definitions.Metric)
    ]


@needs_promtool
async def test_promtool_accepts_the_rules_their_cases_and_real_scrapes(empty_cluster):
    servers = [await empty_cluster.add_namesrv(**HTTP), await empty_cluster.add_broker(**HTTP)]
    async with connect(empty_cluster.address) as mq:
        await mq.producer().send("t", b"x")
        async with mq.consumer("t", group="g") as consumer:
            await consumer.poll(timeout=20)
    for seen in [await scrape(server.http_address) for server in servers]:
        promtool("check", "metrics", text=seen.text)
    promtool("check", "rules", RULES)
    promtool("test", "rules", Path(__file__).with_name("alert_cases.yml"))
