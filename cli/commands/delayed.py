"""`keelmq delayed`"""

from dataclasses import asdict
from typing import Annotated

import typer

from keelmq.cli.connection import ClientConfig, with_client
from keelmq.cli.examples import examples
from keelmq.cli.options import JsonOption, NamesrvOption, TlsCaOption, TlsOption, TokenFileOption
from keelmq.cli.output import as_cell, as_time, print_json
from keelmq.cli.paging import LimitOption, StartOption, TopicOption, print_page
from keelmq.protocol.errors import InvalidArgument

app = typer.Typer(name="delayed", help="List and cancel delayed messages.", no_args_is_help=True)


@app.command("list", epilog=examples("delayed list --topic reminders"))
def list_delayed(
    topic: TopicOption = None,
    limit: LimitOption = 100,
    start: StartOption = None,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """List the messages that wait for their time, the soonest first."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    page = with_client(config, lambda mq: mq.admin.list_delayed(topic, limit=limit, start=start))
    if as_json:
        print_json(asdict(page))
    else:
        headings = "DUE", "TOPIC", "QUEUE", "ID", "KEY", "HANDLE"
        rows = [
            (as_time(it.deliver_at), it.topic, it.queue, it.id, as_cell(it.key), it.handle)
            for it in page.messages
        ]
        print_page(headings, rows, page.next, "No delayed message waits.")


@app.command(epilog=examples("delayed cancel HANDLE"))
def cancel(
    handle: Annotated[
        str, typer.Argument(metavar="HANDLE", help="From `delayed list`, or from a receipt.")
    ],
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Keep a delayed message from ever being delivered."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    is_cancelled = with_client(config, lambda mq: mq.admin.cancel_delayed(handle))
    if as_json:
        print_json({"cancelled": is_cancelled})
    elif is_cancelled:
        print("Cancelled the message.")
    if not is_cancelled:
        raise InvalidArgument("it is too late: the message has entered its queue")
