from keelmq.console import tail


def bodies(answer):
    return sorted(it["body"]["text"] for it in answer["messages"])


async def test_it_gives_each_message_once_and_follows_new_queues(page, mq):
    await mq.admin.create_topic("t", queues=2)
    await mq.producer().send("t", "old", queue=1)
    answer = await page.get("tail", topic="t")
    assert bodies(answer) == ["old"]
    answer = await page.get("tail", topic="t", cursor=answer["cursor"])
    assert bodies(answer) == []

    await mq.admin.update_topic("t", queues=3)
    for queue in range(3):
        await mq.producer().send("t", f"new {queue}", queue=queue)
    answer = await page.get("tail", topic="t", cursor=answer["cursor"])
    assert (bodies(answer), answer["skipped"]) == (["new 0", "new 1", "new 2"], 0)
    assert bodies(await page.get("tail", topic="t", queue=1)) == ["new 1", "old"]
    assert await mq.admin.list_groups() == []


async def test_a_flood_is_skipped_and_counted_and_hides_no_quiet_queue(page, mq, monkeypatch):
    monkeypatch.setattr(tail, "PAGE_SIZE", 4)
    await mq.admin.create_topic("t", queues=2)
    cursor = (await page.get("tail", topic="t"))["cursor"]
    await mq.producer().send("t", "quiet", queue=1)
    await mq.producer().send_batch("t", [str(number) for number in range(100)], queue=0)
    answer = await page.get("tail", topic="t", cursor=cursor)
    assert (bodies(answer), answer["skipped"]) == (["97", "98", "99", "quiet"], 97)
    assert (await page.get("tail", topic="t"))["skipped"] == 0


async def test_bad_input_is_explained(page, mq, monkeypatch):
    monkeypatch.setattr(tail, "MAX_QUEUES", 1)
    await mq.admin.create_topic("t", queues=2)
    assert "choose one" in await page.get("tail", 400, topic="t")
    assert "0 to 1" in await page.get("tail", 400, topic="t", queue=2)
    for cursor in ("-1", "1..2", "1\n", "9" * 20):
        assert "cursor" in await page.get("tail", 400, topic="t", queue=0, cursor=cursor)
    assert "'nope'" in await page.get("tail", 404, topic="nope")
