"""`produce` and `consume`, as processes against real daemons."""

import argparse
import json
import os
import pty
import signal
from codecs import BOM_UTF8
from pathlib import Path

import pytest

from keelmq.client import connect
from keelmq.protocol.limits import MAX_BODY_BYTES
from keelmq.protocol.units import MIB


@pytest.fixture
def broker(processes):
    """With a one-queue topic, `lines`."""
    broker = processes.broker()
    processes.run("topic", "create", "lines", "--queues", "1")
    return broker


def stored(processes, *options, topic="lines"):
    return processes.run("consume", topic, "--exit-at-end", *options).stdout


@pytest.mark.slow
def test_a_text_file_comes_back_the_same_also_after_kill_9(processes, broker):
    file = Path(argparse.__file__)
    processes.run("produce", "lines", file)
    assert stored(processes) == file.read_bytes()
    broker.kill()
    broker.start()
    assert stored(processes) == file.read_bytes()


@pytest.mark.slow
def test_only_line_endings_and_a_leading_bom_are_changed(processes, broker):
    assert stored(processes) == b""
    odd = b"\xff\0\x1b[0m a\rb \x0c" + BOM_UTF8 + "\u2028".encode()
    text = BOM_UTF8 + b"first\r\n\r\n\n" + odd + b"\nlast"
    processes.run("produce", "lines", "--compression=zstd", input=text)
    assert stored(processes) == b"first\n\n\n" + odd + b"\nlast\n"
    assert stored(processes, "--count=2") == b"first\n\n"


@pytest.mark.slow
def test_a_line_over_the_limit_is_named_and_those_before_it_are_kept(processes, broker):
    longest = b"x" * MAX_BODY_BYTES
    error = processes.fails("produce", "lines", input=b"a\n%b\r\n%by\nb\n" % (longest, longest))
    assert "line 3 is longer" in error
    assert "acknowledged up to line 2" in error
    assert stored(processes) == b"a\n" + longest + b"\n"
    assert "line 1 is longer" in processes.fails("produce", "lines", "/dev/zero")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_input(processes, broker, tmp_path):
    peak = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    with (tmp_path / "large").open("wb") as file:
        for line in range(1, 193):
            os.pwrite(file.fileno(), b"\n", line * MIB)
    status = processes.run("produce", "lines", "large", "--compression=lz4", prelude=peak).stdout
    assert int(status.split(b"VmHWM:")[1].split()[0]) * 1024 < 160 * MIB


def test_lines_flow_one_by_one_and_both_ends_leave_quietly(processes, broker):
    producer = processes.spawn("produce", "lines")
    interrupted, abandoned = (processes.spawn("consume", "lines") for _ in range(2))
    for line in (b"one\n", b"two\n"):
        producer.stdin.write(line)
        producer.stdin.flush()
        assert interrupted.stdout.readline() == abandoned.stdout.readline() == line
    abandoned.stdout.close()
    interrupted.send_signal(signal.SIGINT)
    producer.send_signal(signal.SIGINT)
    for process, status in ((abandoned, 0), (interrupted, 130), (producer, 130)):
        assert (process.wait(30), process.stderr.read()) == (status, b"")


@pytest.mark.slow
def test_consume_survives_a_full_pipe_and_reports_a_full_disk(processes, broker):
    processes.run("produce", "lines", input=(b"x" * 99 + b"\n") * 20_000)
    interrupted, abandoned = (processes.spawn("consume", "lines") for _ in range(2))
    assert interrupted.stdout.readline() == abandoned.stdout.readline()
    abandoned.stdout.close()
    interrupted.send_signal(signal.SIGINT)
    for process, status in ((abandoned, 0), (interrupted, 130)):
        assert (process.wait(30), process.stderr.read()) == (status, b"")
    with open("/dev/full", "wb") as full:
        assert "No space left" in processes.fails("consume", "lines", stdout=full)


def test_a_terminal_gets_no_escape_sequences(processes, broker):
    processes.run("produce", "lines", input="\x1b]0;x\x07[red]é\x9b\t".encode() + b"\xff\n")
    screen, terminal = pty.openpty()
    with open(screen, "rb") as shown, open(terminal, "wb") as output:
        processes.run("consume", "lines", "--count=1", stdout=output)
        assert shown.readline().decode() == "\\x1b]0;x\\x07[red]é\\x9b\t\\xff\r\n"


@pytest.mark.slow
async def test_json_is_lossless_and_tags_and_start_filter(processes, broker):
    async with connect(processes.address) as mq:
        await mq.producer().send("wide", b"\xff\n", key=b"\xfe", tag="a", headers={"h": b"\xfd"})
    options = ("--tag=b", "--key=é", "--header=h=x=y", "--queue=2")
    processes.run("produce", "wide", *options, input="naïve\n".encode())

    messages = [json.loads(line) for line in stored(processes, "--json", topic="wide").splitlines()]
    binary, text = sorted(messages, key=lambda message: message["tag"])
    assert (binary["body"], binary["key"]) == ({"base64": "/wo="}, {"base64": "/g=="})
    assert binary["headers"] == {"h": {"base64": "/Q=="}}
    assert (text["body"], text["key"], text["headers"]) == ("naïve", "é", {"h": "x=y"})
    assert (text["topic"], text["queue"]) == ("wide", 2)

    assert stored(processes, "--tag=a", "--start=1h", topic="wide") == b"\xff\n\n"
    assert stored(processes, "--start=latest", topic="wide") == b""
    assert "naïve".encode() in stored(processes, "--start", text["timestamp"], topic="wide")


def test_produce_fails_when_nothing_is_acknowledged(processes, broker):
    assert "queue" in processes.fails("produce", "lines", "--queue=7", input=b"x\n")
    broker.kill()
    error = processes.fails("produce", "lines", "--timeout=500ms", input=b"x\n" * 1000)
    assert "error" in error
    assert len(error.splitlines()) <= 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["produce", "../etc"], "'../etc' is not a valid topic name"),
        (["produce", "t", "missing.txt"], "missing.txt: No such file"),
        (["produce", "t", "--header", "x"], "NAME=VALUE"),
        (["produce", "t", "--keep-queues"], "needs --json"),
        (["consume", "t", "--start", "2026-01-31T09:00"], "with its zone"),
        (["consume", "t", "--namesrv", "nowhere"], "host:port"),
    ],
)
def test_a_bad_argument_is_one_line_with_the_fix(processes, arguments, message):
    (line,) = processes.fails(*arguments).splitlines()
    assert message in line
