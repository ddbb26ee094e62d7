"""`keelmq group`, as processes against real daemons."""

import json
import pty

import pytest

from keelmq.cli.commands.group import _age
from keelmq.cli.offset_spec import parse_offset_spec
from keelmq.client import InvalidArgument, connect
from support import eventually


def group(processes, *arguments):
    return json.loads(processes.run("group", *arguments, "--json").stdout)


def rows(processes, *arguments):
    lines = processes.run("group", *arguments).stdout.decode().splitlines()
    return [line.split() for line in lines]


@pytest.mark.slow
def test_a_group_is_created_moved_described_and_deleted(processes):
    processes.broker()
    processes.run("produce", "t", "--queue=1", input=b"a\nb\nc\nd\n")
    planned = rows(processes, "reset", "g", "--topic=t", "--to=latest", "--dry-run")
    assert ["t", "1", "-", "4"] in planned
    assert "keelmq group list" in processes.fails("group", "describe", "g")

    assert len(group(processes, "reset", "g", "--topic=t", "--to=1h")["queues"]) == 4
    moved = group(processes, "reset", "g", "--queue=1", "--to=1")["queues"]
    assert moved == [{"topic": "t", "queue": 1, "old_offset": 0, "new_offset": 1}]
    skipped = processes.run("group", "skip", "g", "--topic=t", "--queue=1", "--count=2").stdout
    assert skipped == b"Skipped offsets 1 to 2 of t queue 1.\n"
    described = group(processes, "describe", "g")
    assert (described["lag"], described["queues"][1]["committed_offset"]) == (1, 3)

    assert "--yes" in processes.fails("group", "delete", "g", input=b"y\n")
    screen, terminal = pty.openpty()
    with open(screen, "wb", buffering=0) as keyboard, open(terminal, "rb") as typed:
        keyboard.write(b"n\n")
        assert "its 4 offsets?" in processes.fails("group", "delete", "g", stdin=typed, input=None)
        assert rows(processes, "list")[1] == ["g", "0", "t"]
        keyboard.write(b"y\n")
        processes.run("group", "delete", "g", stdin=typed, input=None)
    assert group(processes, "list") == {"groups": []}


@pytest.mark.slow
async def test_describe_tells_namesakes_apart_and_shows_their_names_as_text(processes):
    processes.broker()
    async with connect(processes.address, client_id="[red]\x1b[2J") as mq:
        await mq.admin.create_topic("t", queues=1)
        await mq.producer().send("t", b"x")
        async with mq.consumer("t", group="g") as first, mq.consumer("t", group="g"):
            await eventually(first.assignment)
            shown = rows(processes, "describe", "g")
            assert "running members" in processes.fails("group", "delete", "g", "--yes")
    *place, age, owner = shown[3]
    assert place == ["t", "0", "0", "1", "1", "0", "1"]
    assert age.endswith("s")
    assert owner.startswith("[red]\\x1b[2J#")
    assert {name == owner: queues for name, _, queues in shown[-2:]} == {True: "1", False: "0"}


@pytest.mark.parametrize("text", ["", "-1", "1.5", " 5", "²", "9" * 5000, "2026-01-31T09:00"])
def test_an_unclear_place_is_refused(text):
    with pytest.raises(InvalidArgument, match="an offset, an age"):
        parse_offset_spec(text)


def test_ages_are_short():
    assert list(map(_age, (0.04, 61, 3720, 90_000))) == ["0.0s", "1m1s", "1h2m", "1d1h"]
