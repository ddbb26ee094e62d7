import asyncio
import contextlib
import os
import pty

import pytest


def on_terminal(processes, answer, *arguments, **options):
    """Returns the exit status, and all that the terminal showed."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = processes.spawn(*arguments, **streams | options)
    os.close(theirs)
    os.write(ours, answer)
    shown = b""
    with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    return process.wait(30), shown.decode()


@pytest.mark.slow
async def test_a_person_is_asked_before_data_is_destroyed(cluster, mq, processes, tmp_path):
    env = {"KEELMQ_NAMESRV": cluster.address, "TERM": "xterm"}

    def run(answer, command):
        return asyncio.to_thread(on_terminal, processes, answer, *command.split(), env=env)

    await mq.producer().send_batch("t", [b"a", b"b"], queue=0)
    await mq.admin.reset_group("g", "earliest", topic="t")
    for command, question in {
        "group reset g --to latest": "Move these offsets of g?",
        "group skip g --topic t --queue 0": "Skip offset 0 of t queue 0?",
        "cluster promote broker-a 0 --force": "even if acknowledged messages are lost?",
        "topic update t --retention 1ms": "from 7d to 1ms, and delete 2 messages now?",
        "cluster trim broker-a --to-size 0": "Would delete 2 messages",
        f"store repair {tmp_path}": "Give up whatever is damaged",
    }.items():
        status, shown = await run(b"n\n", command)
        assert status == 1 and question in shown and "cancelled" in shown, shown
    assert "add --yes" in processes.fails("cluster", "trim", "broker-a")
    assert (await mq.admin.describe_group("g")).lag == 2

    status, shown = await run(b"y\n", "cluster trim broker-a --to-size 0")
    assert status == 0 and "Trimming" in shown and "Deleted 2 messages" in shown, shown
