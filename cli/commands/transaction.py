"""`keelmq transaction`"""

from dataclasses import asdict

import typer

from keelmq.cli.connection import ClientConfig, with_client
from keelmq.cli.examples import examples
from keelmq.cli.options import JsonOption, NamesrvOption, TlsCaOption, TlsOption, TokenFileOption
from keelmq.cli.output import as_cell, as_time, print_json
from keelmq.cli.paging import LimitOption, StartOption, TopicOption, print_page
from keelmq.client import OpenTransaction

app = typer.Typer(name="transaction", help="List open transactions.", no_args_is_help=True)


@app.command("list", epilog=examples("transaction list --topic orders"))
def list_transactions(
    topic: TopicOption = None,
    limit: LimitOption = 100,
    start: StartOption = None,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """List the transactions that nobody has ended, the oldest first."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    page = with_client(
        config, lambda mq: mq.admin.list_transactions(topic, limit=limit, start=start)
    )
    if as_json:
        print_json(asdict(page))
    else:
        headings = "TIME", "TOPIC", "QUEUE", "ID", "KEY", "GROUP", "CHECKS", "NEXT-CHECK"
        rows = list(map(_row, page.transactions))
        print_page(headings, rows, page.next, "No transaction is open.")


def _row(transaction: OpenTransaction) -> tuple[object, ...]:
    return (
        as_time(transaction.timestamp),
        transaction.topic,
        transaction.queue,
        transaction.id,
        as_cell(transaction.key),
        transaction.group,
        transaction.checks,
        as_time(transaction.next_check_at),
    )
