import shutil

import pytest

from keelmq.client import CorruptData, connect
from support import eventually
from support.archives import SMALL_LOG, objects_in, read_numbers, send_numbered
from support.disk_faults import flip_bit
from support.scraping import HTTP, scrape

HOUR_MS = 3_600_000


@pytest.fixture
async def start(empty_cluster):
    await empty_cluster.add_namesrv()
    return lambda **settings: empty_cluster.add_broker(**HTTP, **settings)


async def until(broker, condition):
    async def holds():
        seen = await scrape(broker.http_address)
        return condition(seen) and seen

    return await eventually(holds)


@pytest.mark.slow
async def test_an_outage_a_pause_and_damage_show(start, empty_cluster, tmp_path):
    archive = tmp_path / "archive"
    archive.write_text("A file is in the folder's way.")
    broker = await start(archive=str(archive), **SMALL_LOG)
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=1, retention="forever")
        await send_numbered(mq, "t", range(100))
        seen = await until(broker, lambda it: it("archive_problem") and it("archive_lag_seconds"))
        assert 50_000 < seen("archive_lag_bytes") <= seen("log_bytes")
        assert seen("archive_errors_total", operation="check") > 0
        assert (seen("archive_objects"), seen("archive_deletions_paused")) == (0, 0)

        archive.unlink()
        (archive / "users").mkdir(parents=True)
        (archive / "users/backup").touch()
        await until(broker, lambda it: it("archive_deletions_paused"))
        seen = await until(broker, lambda it: it("log_bytes") < 50_000)
        (stored,) = objects_in(archive)
        assert (seen("archive_objects"), seen("archive_bytes")) == (1, stored.stat().st_size)
        assert [seen(f"archive_{it}") for it in ("problem", "lag_bytes", "lag_seconds")] == [0] * 3

        await mq.admin.reset_group("g", "earliest", topic="t")
        stored.unlink()
        seen = await scrape(broker.http_address)
        assert (seen("group_lag_messages"), seen("group_unread_expiry_ratio")) == (100, 0)
        assert seen("archive_errors_total", operation="damage") == 0
        with pytest.raises(CorruptData):
            await read_numbers(mq, "t", 1)
    assert (await scrape(broker.http_address))("archive_errors_total", operation="damage") > 0


def pass_time(broker, monkeypatch, by_ms):
    clock = broker.core.replica.writer().clock
    steady_ms = clock.steady_ms
    monkeypatch.setattr(clock, "steady_ms", lambda *arguments: steady_ms(*arguments) + by_ms)


@pytest.mark.parametrize("archived", [False, True], ids=["in the log", "archived"])
async def test_the_oldest_wanted_message_tells_how_near_expiry_is(
    start, empty_cluster, monkeypatch, archived
):
    broker = await start()
    async with connect(empty_cluster.address) as mq:
        for topic, retention in ("t", "10h"), ("g.dlq", "20h"), ("empty.dlq", "20h"):
            await mq.admin.create_topic(topic, queues=2, retention=retention)
        for topic in "t", "g.dlq":
            await send_numbered(mq, topic, range(2), queue=1)
        await mq.admin.reset_group("behind", "earliest", topic="t")
        await mq.admin.reset_group("done", "latest", topic="t")
        async with mq.shared_consumer("t", group="workers", start="earliest") as workers:
            await workers.receive(1, timeout=20)
        if archived:
            await mq.admin.trim("broker-a", to_size=1)
            assert len(objects_in(broker.settings.data / "archive")) == 2
            shutil.rmtree(broker.settings.data / "archive")
    pass_time(broker, monkeypatch, 8 * HOUR_MS)
    seen = await scrape(broker.http_address)
    assert seen.by("group", "group_unread_expiry_ratio") == pytest.approx(
        {"behind": 0.8, "workers": 0.8, "done": 0}, abs=0.01
    )
    assert seen.by("topic", "dead_letter_expiry_ratio") == pytest.approx(
        {"g.dlq": 0.4, "empty.dlq": 0}, abs=0.01
    )
    assert not any(seen.by("operation", "archive_errors_total")[it] for it in ("read", "damage"))


async def test_a_resent_dead_letter_is_not_expiring(start, empty_cluster, monkeypatch):
    broker = await start()
    async with connect(empty_cluster.address) as mq:
        await mq.producer().send("t", b"bad")
        async with mq.shared_consumer("t", group="g", start="earliest") as workers:
            (job,) = await workers.receive(1, timeout=20)
            await workers.dead_letter(job, "no")
        pass_time(broker, monkeypatch, 15 * 24 * HOUR_MS)
        seen = await scrape(broker.http_address)
        assert seen("dead_letter_expiry_ratio", topic="g.dlq") == pytest.approx(0.5, abs=0.01)
        monkeypatch.undo()
        await mq.admin.resend_dead_letters("g")
    assert (await scrape(broker.http_address))("dead_letter_expiry_ratio", topic="g.dlq") == 0


async def test_the_logs_size_counts_too_and_damage_fails_no_scrape(start, empty_cluster):
    broker = await start(retention_size="1MiB")
    async with connect(empty_cluster.address) as mq:
        await mq.admin.create_topic("t", queues=1)
        await mq.producer().send("t", b"<oldest>")
        await mq.producer(compression=None).send("t", bytes(512 * 1024))
        await mq.admin.reset_group("g", "earliest", topic="t")
    seen = await scrape(broker.http_address)
    assert seen("group_unread_expiry_ratio") == pytest.approx(0.5, abs=0.02)
    flip_bit(broker.settings.data, b"<oldest>", shift=-60)
    seen = await scrape(broker.http_address)
    assert (seen("group_lag_messages"), seen("group_unread_expiry_ratio")) == (2, 0)
