"""`keelmq retry`"""

from dataclasses import asdict

import typer

from keelmq.cli.connection import ClientConfig, with_client
from keelmq.cli.examples import examples
from keelmq.cli.options import (
    GroupArgument,
    JsonOption,
    NamesrvOption,
    TlsCaOption,
    TlsOption,
    TokenFileOption,
)
from keelmq.cli.output import as_cell, as_time, counted, print_json
from keelmq.cli.paging import (
    IdsArgument,
    LimitOption,
    StartOption,
    TopicOption,
    check_all_found,
    print_page,
)
from keelmq.client import WaitingRetry

app = typer.Typer(
    name="retry", help="List a group's waiting retries, and run them now.", no_args_is_help=True
)


@app.command("list", epilog=examples("retry list billing"))
def list_retries(
    group: GroupArgument,
    topic: TopicOption = None,
    limit: LimitOption = 100,
    start: StartOption = None,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """List the messages that wait for a retry, or behind one."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    page = with_client(
        config, lambda mq: mq.admin.list_retries(group, topic=topic, limit=limit, start=start)
    )
    if as_json:
        print_json({"group": group} | asdict(page))
    else:
        headings = "TOPIC", "QUEUE", "OFFSET", "ID", "KEY", "ATTEMPT", "DUE", "BEHIND"
        rows = list(map(_row, page.retries))
        print_page(headings, rows, page.next, f"Group {group} has no waiting retries.")


@app.command(epilog=examples("retry now billing", "retry now billing order-17-paid"))
def now(
    group: GroupArgument,
    ids: IdsArgument = None,
    topic: TopicOption = None,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """End the wait of retries. Each key's messages keep their order."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    count = with_client(config, lambda mq: mq.admin.retry_now(group, topic=topic, ids=ids or None))
    if as_json:
        print_json({"group": group, "due": count})
    else:
        print(f"Made {counted(count, 'message')} of group {group} due.")
    check_all_found(ids, count, f"retry list {group}")


def _row(retry: WaitingRetry) -> tuple[object, ...]:
    return (
        retry.topic,
        retry.queue,
        retry.offset,
        retry.id,
        as_cell(retry.key),
        retry.attempt,
        as_time(retry.due_at),
        retry.behind,
    )
