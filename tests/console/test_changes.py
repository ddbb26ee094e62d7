import aiohttp

from keelmq.client import connect
from keelmq.console.routes import WRITES
from support import eventually
from support.credentials import Credentials
from support.jobs import receive


async def test_a_topic_is_created_and_shortened_only_with_consent(page, mq):
    async def retention():
        return (await mq.admin.describe_topic("t")).retention

    await page.post("create-topic", name="t", queues=1, retention="2h")
    await mq.producer().send_batch("t", ["a", "b"])
    assert (await page.post("update-topic", name="t", queues=3, retention="3h"))["queues"] == 3

    async def would_delete_both():
        return (await page.get("preview-retention", topic="t", retention="1ms"))["messages"] == 2

    await eventually(would_delete_both)
    assert "from 3h to 1h" in await page.post("update-topic", 400, name="t", retention="1h")
    await page.post("create-topic", 409, name="t", queues=3, retention="1h")
    assert await retention() == "3h"
    await page.post("update-topic", name="t", retention="1h", shorten=True)
    assert await retention() == "1h"

    assert "with its unit" in await page.post("update-topic", 400, name="t", retention="30")
    assert "what to change" in await page.post("update-topic", 400, name="t")
    assert "topic name" in await page.post("create-topic", 400, name="<b>")
    assert "queues" in await page.post("create-topic", 400, name="u", queues=0)
    for call in ("dismiss", "retry-now"):
        assert "ids" in await page.post(call, 400, group="g")
    assert "handle" in await page.post("cancel", 400, handle="x")


async def test_each_change_needs_its_right_and_the_consoles_own_page(
    empty_cluster, visit, tmp_path
):
    credentials = Credentials(tmp_path)
    root, reader = credentials.root, credentials.token("reader", consume=["*"], groups=["*"])
    await credentials.start(empty_cluster)
    page = await visit()
    async with connect(empty_cluster.address, **credentials.client()) as mq:
        await mq.admin.create_topic("t", queues=1)
        await mq.producer().send_batch("t", ["dismissed", "resent", "retried"])
        delayed = await mq.producer().send("t", "later", key=b"\xff", delay=600)
        async with mq.shared_consumer("t", group="g") as consumer:
            dismissed, resent, retried = await receive(consumer, 3)
            await consumer.dead_letter(dismissed, "no")
            await consumer.dead_letter(resent, "no")
            await consumer.nack(retried, delay=600)

    (listed,) = (await page.get("delayed", token=root))["rows"]
    assert (listed["id"], listed["key"]) == (delayed.id, {"hex": "ff"})
    changes = {
        "create-topic": ({"name": "u"}, {"name": "u"}),
        "update-topic": ({"name": "t", "queues": 2}, {"queues": 2}),
        "send": ({"topic": "u", "body": "x"}, {"offset": 0}),
        "retry-now": ({"group": "g", "ids": [retried.id]}, {"retried": 1}),
        "dismiss": ({"group": "g", "ids": [dismissed.id]}, {"dismissed": 1}),
        "resend": ({"group": "g", "ids": "all"}, {"resent": 1}),
        "cancel": ({"handle": listed["handle"]}, {"cancelled": True}),
        "reset": ({"group": "g", "position": "latest", "dry_run": False}, {}),
    }
    assert changes.keys() == WRITES.keys()
    as_root = {"Authorization": f"Bearer {root}"}
    for call, (body, expected) in changes.items():
        await page.post(call, 401, **body)
        assert "may not" in await page.post(call, 403, reader, **body)
        await page.get(call, 404, root)
        foreign = as_root | {"Origin": "http://other.example"}
        for options in (
            {"headers": foreign, "json": body},
            {"headers": as_root, "data": aiohttp.FormData({"group": "g"})},
        ):
            async with page.http.post(f"/api/{call}", **options) as reply:
                assert reply.status == 403
        assert (await page.post(call, token=root, **body)).items() >= expected.items()
