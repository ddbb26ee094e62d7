from keelmq.client._admin import topics as _admin
from keelmq.console import calls
from keelmq.console.content import SHOWN_BODY_BYTES


async def test_what_is_sent_can_be_counted_browsed_and_found(page, mq):
    assert (await page.get("topics"))["topics"] == []
    (broker,) = (await page.get("cluster"))["brokers"]
    assert (broker["name"], broker["leader"]) == ("broker-a", True)

    await mq.admin.create_topic("t", queues=1)
    sent = await page.post("send", topic="t", body="é<b>", key="k", tag="x", headers={"h": "v"})
    await page.post("send", topic="t", body="ff 00", encoding="hex")
    await mq.producer().send("t", b"\0\1", key=b"\xfe", headers={"raw": b"\xff"})
    await mq.producer().send("t", "€" * SHOWN_BODY_BYTES)

    text, binary, zeros, long = (await page.get("browse", topic="t", queue=0))["messages"]
    assert (text["id"], text["body"], text["tag"]) == (sent["id"], {"text": "é<b>"}, "x")
    assert text["headers"] == [["h", {"text": "v"}]]
    assert (binary["body"], zeros["body"]) == ({"hex": "ff00"}, {"hex": "0001"})
    assert (zeros["key"], zeros["headers"]) == ({"hex": "fe"}, [["raw", {"hex": "ff"}]])
    assert long["body"] == {"text": "€" * (SHOWN_BODY_BYTES // 3)}  # cut inside a character
    assert long["size"] == 3 * long["shown_bytes"]

    later = await page.get("browse", topic="t", queue=0, position="offset", offset=2)
    assert [it["offset"] for it in later["messages"]] == [2, 3]
    assert [it["id"] for it in (await page.get("search", key="k"))["messages"]] == [sent["id"]]
    assert (await page.get("search", since="2999-01-01T00:00:00Z"))["messages"] == []
    (topic,) = (await page.get("topics"))["topics"]
    assert (topic["queues"], topic["kept"], topic["written"]) == (1, 4, 4)
    assert (topic["retention"], topic["retention_source"], topic["archived_bytes"]) == (
        "7d",
        "log",
        0,
    )


async def test_groups_resets_and_dead_letters(page, mq, take):
    await mq.admin.create_topic("t", queues=1)
    await mq.producer().send_batch("t", ["a", "b", "c"])
    async with mq.consumer("t", group="g", auto_commit=False) as consumer:
        first, second = await take(consumer, 2)
        await consumer.dead_letter(first, "no good" * 1000)
        await consumer.dead_letter(second, "nor this")
        await consumer.commit()
        group = await page.get("group", name="g")
        assert (group["lag"], group["queues"][0]["owner"]) == (1, group["members"][0])

    for dry_run, lag in ((True, 1), (False, 0)):
        reset = await page.post("reset", group="g", position="latest", dry_run=dry_run)
        assert reset["changes"] == [{"topic": "t", "queue": 0, "old_offset": 2, "new_offset": 3}]
        assert [it["lag"] for it in (await page.get("groups"))["groups"]] == [lag]

    assert (await page.get("names"))["groups_with_dead_letters"] == ["g"]
    letters = (await page.get("dead-letters", group="g"))["letters"]
    assert [it["error_is_cut"] for it in letters] == [True, False]
    assert (await page.post("resend", group="g", ids=[]))["resent"] == 0
    assert (await page.post("resend", group="g", ids=[first.id]))["resent"] == 1
    (left,) = (await page.get("dead-letters", group="g"))["letters"]
    assert (left["body"], left["error"]) == ({"text": "b"}, "nor this")
    assert (await page.post("resend", group="g", ids="all"))["resent"] == 1


async def test_listings_are_filtered_and_paged(page, mq, monkeypatch):
    monkeypatch.setattr(calls, "PAGE_SIZE", 2)
    for name in ("a1", "a2", "a3", "b"):
        await mq.admin.create_topic(name, queues=1)
    last = await page.get("topics", filter="A", page=7)
    assert ([it["name"] for it in last["topics"]], last["page"], last["total"]) == (["a3"], 1, 3)


async def test_bad_input_is_explained(page, mq):
    await mq.admin.create_topic("t", queues=1)
    assert "'nope'" in await page.get("topic", 404, name="nope")
    assert "'nope'" in await page.get("group", 404, name="nope")
    assert "topic name" in await page.get("topic", 400, name="../x")
    assert "queue" in await page.get("browse", 400, topic="t", queue=9)
    assert "give the offset" in await page.get("browse", 400, topic="t", queue=0, position="offset")
    assert "since" in await page.get("search", 400, since="yesterday")
    assert "not hex" in await page.post("send", 400, topic="t", body="zz", encoding="hex")
    assert "JSON" in await page.post("send", 400, topic="t", body="\ud800")
    assert "1 MiB" in await page.post("send", 400, topic="t", body="x" * (1 << 20))
    assert "dry_run" in await page.post("reset", 400, group="g", position="latest")
    assert "ids" in await page.post("resend", 400, group="g")
    assert (await page.get("topic", name="t"))["kept"] == 0


async def test_it_goes_on_while_a_broker_is_down(cluster, page, mq, monkeypatch):
    await cluster.add_broker()
    await mq.admin.create_topic("t", queues=2)
    await page.get("topics")
    await cluster.stop(cluster.broker)  # which keeps the catalog

    with monkeypatch.context() as impatient:
        impatient.setattr(calls, "_CATALOG_TIMEOUT_S", 0.05)
        impatient.setattr(_admin, "_PARTIAL_TIMEOUT_S", 0.5)
        listing = await page.get("topics")
    assert listing["stale"]
    assert [(it["name"], it["written"]) for it in listing["topics"]] == [("t", None)]
    brokers = (await page.get("cluster"))["brokers"]
    assert [it["name"] for it in brokers if it["leader"]] == ["broker-b"]

    await cluster.restart(cluster.broker)
    assert (await page.get("topic", name="t"))["unreachable"] == {}


async def test_it_starts_before_the_cluster(cluster, visit):
    await cluster.stop(cluster.namesrv)
    page = await visit()
    assert cluster.address in await page.get("cluster", 503)
    await cluster.restart(cluster.namesrv)
    assert (await page.get("cluster"))["missing_groups"] == []
