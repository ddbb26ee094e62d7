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


def test_a_cut_through_a_character_does_not_make_text_binary():
    assert as_cell("aé".encode()[:-1], is_cut=True) == "a"
    assert as_cell("aé".encode()[:-1]) == "0x61c3"
    assert as_cell("x" * 99) == "x" * 57 + "..."
