"""`keelmq produce`"""

import os
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from itertools import chain
from typing import Annotated, Any

import typer

from keelmq.cli.commands.produce.input_reader import InputReader
from keelmq.cli.commands.produce.json_lines import (
    MAX_JSON_LINE_BYTES,
    KcatLine,
    KeelLine,
    LineDecoder,
)
from keelmq.cli.commands.produce.lines import LineSplitter
from keelmq.cli.connection import ClientConfig, with_client
from keelmq.cli.examples import examples
from keelmq.cli.options import (
    CompressionOption,
    NamesrvOption,
    TlsCaOption,
    TlsOption,
    TokenFileOption,
    TopicArgument,
)
from keelmq.cli.output import counted, say
from keelmq.client import Client, Producer
from keelmq.protocol.errors import InvalidArgument, KeelError, MessageTooLarge
from keelmq.protocol.limits import MAX_BODY_BYTES, MAX_DELAY_MS
from keelmq.protocol.names import check_name
from keelmq.protocol.text import safe_repr
from keelmq.protocol.units import parse_duration

app = typer.Typer()


@app.command(
    "produce",
    epilog=examples(
        "produce logs app.log",
        "produce orders --key order-17 --tag paid",
        "produce orders orders.jsonl --json --keep-queues",
    ),
)
def produce(
    topic: TopicArgument,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="What to send; - is standard input.")
    ] = "-",
    key: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The messages' key. One key keeps them in order."),
    ] = None,
    tag: Annotated[str | None, typer.Option(metavar="TEXT", help="The messages' tag.")] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A header; may be repeated.")
    ] = None,
    queue: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Send to this queue only.")
    ] = None,
    delay: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Deliver each this long after it is stored."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Each line is JSON, as from `keelmq consume --json`.")
    ] = False,
    kcat: Annotated[
        bool, typer.Option("--kcat", help="Each line is JSON, as from `kcat -C -J`.")
    ] = False,
    keep_queues: Annotated[
        bool,
        typer.Option("--keep-queues", help="Send each line of JSON to the queue that it names."),
    ] = False,
    compression: CompressionOption = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="Give up on a message after this long.")
    ] = "30s",
    namesrv: NamesrvOption = None,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Send each line of a file, or of standard input, as a message.

    It exits with 0 only if every line was acknowledged.
    """
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    check_name(topic, "topic name")
    if as_json and kcat:
        raise typer.BadParameter("give --json or --kcat, not both")
    if keep_queues and not (as_json or kcat):
        raise typer.BadParameter("--keep-queues needs --json or --kcat")
    if keep_queues and queue is not None:
        raise typer.BadParameter("give --queue or --keep-queues, not both")
    timeout_s = parse_duration(timeout)
    delay_s = None if delay is None else parse_duration(delay)
    if delay_s is not None and delay_s * 1000 > MAX_DELAY_MS:
        raise InvalidArgument(f"--delay is {safe_repr(delay)}: give at most a year")
    headers = _parse_headers(header)
    fields = {"key": key, "tag": tag, "headers": headers, "queue": queue, "delay": delay_s}
    fields = {name: value for name, value in fields.items() if value is not None}
    decoder = None
    if as_json or kcat:
        decoder = LineDecoder(KcatLine if kcat else KeelLine, fields, keep_queues=keep_queues)

    async def send(mq: Client) -> int:
        # Failures come out of `flush`, once for all, so they need not be logged one by one.
        producer = mq.producer(compression=compression, timeout=timeout_s, on_error=lambda *_: None)
        reader = InputReader(os.dup(source.fileno()))
        return await _send_lines(producer, topic, reader, fields, decoder)

    with open(0 if file == "-" else file, "rb", buffering=0, closefd=file != "-") as source:
        if source.isatty():
            say("type one message a line, and Ctrl-D to end")
        count = with_client(config, send)
    if sys.stderr.isatty():
        say(f"sent {counted(count, 'message')} to {topic}")


async def _send_lines(
    producer: Producer,
    topic: str,
    reader: InputReader,
    fields: dict[str, Any],
    decoder: LineDecoder | None,
) -> int:
    """Return the number of messages, all of which were acknowledged."""
    max_line_bytes = MAX_BODY_BYTES if decoder is None else MAX_JSON_LINE_BYTES
    splitter = LineSplitter(max_line_bytes)
    acknowledged = 0
    blank_lines = 0
    ended = False
    while not ended:
        chunks = await reader.chunks()
        ended = not chunks[-1]
        if not (decoder or acknowledged) and chunks[0].startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            say("warning: the input looks like UTF-16 and is sent as it is; convert it to UTF-8")
        try:
            lines = chain.from_iterable(map(splitter.feed, chunks))
            if decoder is None:
                for line in lines:
                    await producer.enqueue(topic, line, **fields)
            else:
                for number, line in enumerate(lines, acknowledged + 1):
                    try:
                        if arguments := decoder.decode(line, number):
                            await producer.enqueue(topic, **arguments)
                        else:
                            blank_lines += 1
                    except InvalidArgument as error:
                        # The user can then mend this line, and go on from exactly here.
                        await producer.flush()
                        acknowledged = number - 1
                        raise InvalidArgument(f"line {number}: {error}") from None
            await producer.flush()
            acknowledged = splitter.count
            if splitter.too_long:
                raise MessageTooLarge(
                    f"line {splitter.count + 1} is longer than a message can be, "
                    f"{max_line_bytes} bytes: split or remove it"
                )
        except KeelError as error:
            if not acknowledged:
                raise
            raise KeelError(f"{error} (acknowledged up to line {acknowledged})") from None
    return acknowledged - blank_lines


def _parse_headers(pairs: list[str] | None) -> dict[str, str] | None:
    headers = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise InvalidArgument(f"--header {safe_repr(pair)} is not a header: write NAME=VALUE")
        headers[name] = value
    return headers or None
