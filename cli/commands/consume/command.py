"""`keelmq consume`"""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from keelmq.cli.commands.consume.jobs import has_no_jobs, print_jobs
from keelmq.cli.commands.consume.offsets import EndOffsets, PrintedOffsets
from keelmq.cli.commands.consume.stdout_writer import StdoutWriter, reader_has_gone
from keelmq.cli.connection import ClientConfig, with_client
from keelmq.cli.examples import examples
from keelmq.cli.offset_spec import parse_start
from keelmq.cli.options import NamesrvOption, TlsCaOption, TlsOption, TokenFileOption, TopicArgument
from keelmq.cli.output import for_json, printable
from keelmq.client import Client, Consumer, Message
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.names import check_group_name, check_name

app = typer.Typer()

Render = Callable[[Message], bytes]

_STDOUT = 1
_SLOW_READER_COMMIT_S = 0.5
_POLL_MESSAGES = 10_000
_POLL_S = 0.1


@app.command(
    "consume",
    epilog=examples(
        "consume logs --exit-at-end",
        "consume orders --group billing --count 10 --json",
        "consume jobs --group resize --shared --count 1",
    ),
)
def consume(
    topic: TopicArgument,
    group: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Read as a member of this group, and commit offsets."),
    ] = None,
    shared: Annotated[
        bool,
        typer.Option("--shared", help="Lease single messages, as a worker of a shared --group."),
    ] = False,
    count: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Exit after this many messages.")
    ] = None,
    exit_at_end: Annotated[
        bool, typer.Option("--exit-at-end", help="Exit after what the topic holds now.")
    ] = False,
    start: Annotated[
        str,
        typer.Option(
            metavar="WHEN",
            help="earliest, latest, a time such as 2026-01-31T09:00Z, or an age such as 10m.",
        ),
    ] = "earliest",
    tag: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Only messages with this tag; may be repeated."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each message and its fields as a line of JSON.")
    ] = False,
    namesrv: NamesrvOption = None,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Print a topic's messages, one a line, and wait for more."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    check_name(topic, "topic name")
    if group is not None:
        check_group_name(group)
    elif shared:
        raise InvalidArgument("--shared needs a group: give --group NAME as well")
    start_at = parse_start(start)
    render = _renderer(as_json)

    async def print_messages(mq: Client) -> None:
        _cancel_on_sigterm()
        ends = None
        if exit_at_end:
            queues = (await mq.admin.describe_topic(topic)).queues
            ends = EndOffsets(topic, queues, in_group=group is not None)
        async with mq.consumer(
            topic, group=group, start=start_at, tags=tag or None, auto_commit=False
        ) as consumer:
            offsets = None if group is None else PrintedOffsets(consumer)
            try:
                with suppress(BrokenPipeError):  # The reader has all that it wants.
                    await _print_until(consumer, count, ends, render, offsets)
            finally:
                if offsets is not None:
                    await offsets.commit_and_wait()

    async def work(mq: Client) -> None:
        assert group is not None
        _cancel_on_sigterm()
        async with mq.shared_consumer(topic, group=group, start=start_at, tags=tag or None) as jobs:
            is_drained = partial(has_no_jobs, mq, group, topic) if exit_at_end else None
            with suppress(BrokenPipeError):
                await print_jobs(jobs, _STDOUT, render, count, is_drained)

    try:
        with_client(config, work if shared else print_messages)
    except asyncio.CancelledError:
        raise typer.Exit(128 + signal.SIGTERM) from None


def _cancel_on_sigterm() -> None:
    """Cancel this task as Ctrl-C does, so that what was printed is committed."""
    task = asyncio.current_task()
    if sys.platform != "win32" and task is not None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, lambda: task.cancelling() or task.cancel())


async def _print_until(
    consumer: Consumer,
    remaining: int | None,
    ends: EndOffsets | None,
    render: Render,
    offsets: PrintedOffsets | None,
) -> None:
    while remaining != 0 and not reader_has_gone(_STDOUT):
        if ends is not None and await ends.reached(consumer):
            return
        messages = await consumer.poll(min(remaining or _POLL_MESSAGES, _POLL_MESSAGES), _POLL_S)
        if offsets is not None:
            offsets.on_poll(messages)
        if messages:
            await _print(messages, render, offsets)
        elif offsets is not None:
            offsets.commit_all_but([])  # The poll may have skipped messages with other tags.
        if remaining is not None:
            remaining -= len(messages)


async def _print(messages: list[Message], render: Render, offsets: PrintedOffsets | None) -> None:
    """Print the messages, and commit what is printed so far if the reader is slow or leaves."""

    def commit() -> None:
        if offsets is not None:
            offsets.commit_all_but(messages[writer.printed :])

    writer = StdoutWriter(_STDOUT, list(map(render, messages)))
    try:
        while not await writer.wait(_SLOW_READER_COMMIT_S):
            commit()
    finally:
        try:
            await writer.stop()
        finally:
            commit()


def _renderer(as_json: bool) -> Render:
    if as_json:
        return _as_json
    return _for_terminal if os.isatty(_STDOUT) else _raw_body


def _raw_body(message: Message) -> bytes:
    return message.body


def _for_terminal(message: Message) -> bytes:
    return printable(message.body.decode(errors="backslashreplace")).encode()


def _as_json(message: Message) -> bytes:
    fields = {
        "topic": message.topic,
        "queue": message.queue,
        "offset": message.offset,
        "id": message.id,
        "timestamp": message.timestamp,
        "created_at": message.created_at,
        "key": message.key,
        "tag": message.tag,
        "headers": dict(message.headers),
        "body": message.body,
    }
    return json.dumps(fields, default=for_json).encode()
