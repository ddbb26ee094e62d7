"""`keelmq message`"""

import os
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from keelmq.cli.connection import ClientConfig, with_client
from keelmq.cli.examples import examples
from keelmq.cli.offset_spec import parse_time
from keelmq.cli.options import JsonOption, NamesrvOption, TlsCaOption, TlsOption, TokenFileOption
from keelmq.cli.output import (
    PREVIEW_BYTES,
    as_cell,
    as_text,
    as_time,
    print_json,
    print_table,
    printable,
    say,
)
from keelmq.cli.paging import LimitOption, TopicOption
from keelmq.client import Delivery, StoredMessage
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.text import safe_repr

app = typer.Typer(
    name="message", help="Find messages, and see what became of them.", no_args_is_help=True
)

_WHEN = "a time such as 2026-01-31T09:00Z, or an age such as 10m."


@app.command(
    epilog=examples(
        "message get order-17-paid", "message get --topic orders --queue 3 --offset 1500 --body"
    )
)
def get(
    message_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="The message's id.")
    ] = None,
    topic: TopicOption = None,
    queue: Annotated[int | None, typer.Option(min=0, metavar="N", help="Its queue.")] = None,
    offset: Annotated[int | None, typer.Option(min=0, metavar="N", help="Its offset.")] = None,
    body: Annotated[bool, typer.Option("--body", help="Print the body alone.")] = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Show one message, by its id or by its topic, queue and offset."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    if body and as_json:
        raise typer.BadParameter("give --body or --json, not both")
    if message_id is not None and queue is None and offset is None:
        found = with_client(
            config, lambda mq: mq.admin.find_messages(topic, id=message_id, limit=1)
        )
        if not found:
            raise InvalidArgument(f"no message that is kept has the id {safe_repr(message_id)}")
        message: StoredMessage | None = found[0]
    elif message_id is None and topic is not None and queue is not None and offset is not None:
        message = with_client(config, lambda mq: mq.admin.get_message(topic, queue, offset))
    else:
        raise typer.BadParameter("give an id, or else all of --topic, --queue and --offset")
    if message is None:
        raise InvalidArgument(
            f"{topic} queue {queue} has no message at offset {offset}: "
            f"`keelmq topic describe {topic}` shows which it has"
        )
    if as_json:
        print_json(asdict(message))
    elif not body:
        _print_fields(message)
    elif sys.stdout.isatty():
        print(printable(as_text(message.body)))
    else:
        sys.stdout.buffer.write(message.body)


@app.command(
    epilog=examples(
        "message find --topic orders --key order-17", "message find --since 2h --until 90m"
    )
)
def find(
    topic: TopicOption = None,
    key: Annotated[str | None, typer.Option(metavar="TEXT", help="Only this key.")] = None,
    key_hex: Annotated[
        str | None, typer.Option(metavar="HEX", help="Only this binary key.")
    ] = None,
    message_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Only this id.")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help=f"From {_WHEN}")] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help=f"Up to {_WHEN}")] = None,
    limit: LimitOption = 20,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """List the newest messages that match, the newest first."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    key_bytes = _parse_key(key, key_hex)
    first = None if since is None else parse_time(since, "--since")
    last = None if until is None else parse_time(until, "--until")
    found = with_client(
        config,
        lambda mq: mq.admin.find_messages(
            topic,
            key=key_bytes,
            id=message_id,
            since=first,
            until=last,
            limit=limit,
            max_body_bytes=None if as_json else PREVIEW_BYTES,
        ),
    )
    if as_json:
        print_json({"messages": list(map(asdict, found))})
    elif not found:
        print("No message matches.")
    else:
        headings = "TIME", "TOPIC", "QUEUE", "OFFSET", "ID", "KEY", "GROUPS", "BODY"
        print_table(headings, map(_row, found))
        if len(found) == limit:
            say("there may be older ones: raise --limit, or give --until")


def _parse_key(text: str | None, in_hex: str | None) -> bytes | None:
    if in_hex is None:
        return None if text is None else os.fsencode(text)
    if text is not None:
        raise typer.BadParameter("give --key or --key-hex, not both")
    try:
        return bytes.fromhex(in_hex.removeprefix("0x"))
    except ValueError:
        raise typer.BadParameter(
            f"--key-hex {safe_repr(in_hex)} is not hexadecimal bytes"
        ) from None


def _row(message: StoredMessage) -> tuple[object, ...]:
    return (
        as_time(message.timestamp),
        message.topic,
        message.queue,
        message.state if message.offset is None else message.offset,
        message.id,
        as_cell(message.key),
        _groups(message),
        as_cell(message.body, is_cut=message.size > len(message.body)),
    )


def _groups(message: StoredMessage) -> str | None:
    return ",".join(f"{name}:{_in_a_word(it)}" for name, it in message.story.items()) or None


def _in_a_word(delivery: Delivery) -> str:
    if delivery.state == "waiting" and delivery.attempt:
        return f"waiting#{delivery.attempt}"
    if delivery.state == "dead_lettered":
        return "dismissed" if delivery.dead_letter == "dismissed" else "dead-lettered"
    return delivery.state


def _in_full(delivery: Delivery) -> str:
    return f"{delivery} ({delivery.error})" if delivery.error else str(delivery)


def _print_fields(message: StoredMessage) -> None:
    has_own_time = message.created_at != message.timestamp
    fields: list[tuple[str, object]] = [
        ("id", message.id),
        ("topic", message.topic),
        ("queue", message.queue),
        ("offset", message.offset),
        ("state", message.state),
        ("deliver at", message.deliver_at and as_time(message.deliver_at)),
        ("time", as_time(message.timestamp)),
        ("created at", as_time(message.created_at) if has_own_time else None),
        ("key", None if message.key is None else as_text(message.key)),
        ("tag", message.tag),
        *(("header", f"{name}={as_text(value)}") for name, value in message.headers.items()),
        *(("group", f"{name}: {_in_full(it)}") for name, it in message.story.items()),
        ("size", message.size),
        ("body", as_text(message.body)),
    ]
    for name, value in fields:
        if value is not None:
            print(f"{name:<12}{printable(str(value))}")
