"""`keelmq message` and `keelmq dlq`, as processes."""

import asyncio
import json

import pytest

from keelmq.cli.output import as_cell


@pytest.mark.slow
async def test_a_message_is_found_shown_as_text_and_resent(mq, cluster, processes, take):
    async def run(*arguments, how=processes.run):
        return await asyncio.to_thread(how, *arguments, "--namesrv", cluster.address)

    await mq.admin.create_topic("t", queues=1)
    sent = await mq.producer().send("t", b"a\x1b[2J\nb", key=b"\xff\x00", headers={"h\n": "\x07"})
    async with mq.consumer("t", group="g") as consumer:
        await consumer.dead_letter(*await take(consumer, 1), "[red]bad\x1b")
        await consumer.commit()

    _, row = (await run("message", "find", "--topic=t", "--key-hex=ff00")).stdout.splitlines()
    shown = ["t", "0", "0", sent.id, "0xff00", "g:dead-lettered", r"a\x1b[2J\nb"]
    assert row.decode().split()[1:] == shown
    whole = (await run("message", "get", sent.id, "--topic=t")).stdout.decode()
    assert ["header", r"h\n=\x07"] in map(str.split, whole.splitlines())
    assert r"g: dead-lettered at attempt 1 ([red]bad\x1b)" in whole
    _, row = (await run("dlq", "list", "g")).stdout.decode().splitlines()
    assert row.split()[1:] == [sent.id, "0xff00", "t", "0", "0", "1", "no", r"[red]bad\x1b"]

    assert "--yes" in await run("dlq", "resend", "g", how=processes.fails)
    assert json.loads((await run("dlq", "resend", "g", "--yes", "--json")).stdout)["resent"] == 1
    place = "--topic=t", "--queue=0", "--offset=0"
    found = json.loads((await run("message", "get", *place, "--json")).stdout)
    assert (found["key"], found["groups"]) == ({"base64": "/wA="}, {"g": "parked"})


@pytest.mark.slow
async def test_what_waits_is_listed_hurried_dismissed_and_cancelled(mq, cluster, processes):
    async def run(*arguments, how=processes.run):
        return await asyncio.to_thread(how, *arguments, "--namesrv", cluster.address)

    async def rows(*arguments):
        headings, *lines = map(str.split, (await run(*arguments)).stdout.decode().splitlines())
        return [dict(zip(headings, line, strict=True)) for line in lines]

    await mq.admin.create_topic("t", queues=1)
    producer = mq.producer(group="shop", check=lambda message: None)
    await producer.send("t", "x", id="job", key="\x1b")
    await producer.send("t", "x", id="later", delay=3600)
    await producer.begin("t", "x", id="open")
    async with mq.shared_consumer("t", group="g") as worker:
        await worker.nack(*await worker.receive(1, timeout=20), delay=3600)
        assert b"1 outstanding (0 ready" in (await run("group", "describe", "g")).stdout
        (retry,) = await rows("retry", "list", "g")
        assert (retry["ID"], retry["KEY"], retry["ATTEMPT"]) == ("job", r"\x1b", "2")
        assert json.loads((await run("retry", "now", "g", "--json")).stdout)["due"] == 1
        await worker.dead_letter(*await worker.receive(1, timeout=20), "bad")
    assert "--yes" in await run("dlq", "dismiss", "g", "job", how=processes.fails)
    assert json.loads((await run("dlq", "dismiss", "g", "-y", "--json")).stdout)["dismissed"] == 1

    assert [(it["ID"], it["GROUP"]) for it in await rows("transaction", "list")] == [
        ("open", "shop")
    ]
    (delayed,) = json.loads((await run("delayed", "list", "--json")).stdout)["messages"]
    await run("delayed", "cancel", delayed["handle"])
    found = {
        it["ID"]: (it["OFFSET"], it["GROUPS"]) for it in await rows("message", "find", "--topic=t")
    }
    assert found == {
        "job": ("0", "g:dismissed"),
        "later": ("cancelled", "-"),
        "open": ("held", "-"),
    }


def test_a_cut_through_a_character_does_not_make_text_binary():
    assert as_cell("aé".encode()[:-1], is_cut=True) == "a"
    assert as_cell("aé".encode()[:-1]) == "0x61c3"
    assert as_cell("x" * 99) == "x" * 57 + "..."
