"""`keelmq dlq`"""

from dataclasses import asdict
from time import monotonic
from typing import Annotated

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
    YesOption,
)
from keelmq.cli.output import (
    as_cell,
    as_time,
    confirm,
    counted,
    print_json,
    require_terminal,
    say,
)
from keelmq.cli.paging import IdsArgument, LimitOption, StartOption, check_all_found, print_page
from keelmq.client import DeadLetter, ResendReport
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.names import check_group_name

app = typer.Typer(
    name="dlq", help="List, resend and dismiss a group's dead letters.", no_args_is_help=True
)

_PROGRESS_EVERY_S = 2.0


@app.command("list", epilog=examples("dlq list billing"))
def list_letters(
    group: GroupArgument,
    include_resent: Annotated[
        bool, typer.Option("--all", help="Also those that were resent or dismissed.")
    ] = False,
    limit: LimitOption = 100,
    start: StartOption = None,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """List the dead letters that were neither resent nor dismissed."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    page = with_client(
        config,
        lambda mq: mq.admin.list_dead_letters(
            group,
            include_resent=include_resent,
            limit=limit,
            start=start,
            max_body_bytes=None if as_json else 0,
        ),
    )
    if as_json:
        print_json({"group": group} | asdict(page))
    else:
        headings = "TIME", "ID", "KEY", "TOPIC", "QUEUE", "OFFSET", "ATTEMPTS", "RESENT", "ERROR"
        if_none = f"Group {group} has no dead letters{'' if include_resent else ' to resend'}."
        print_page(headings, list(map(_row, page.letters)), page.next, if_none)


@app.command(epilog=examples("dlq resend billing order-17-paid", "dlq resend billing --yes"))
def resend(
    group: GroupArgument,
    ids: IdsArgument = None,
    yes: YesOption = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Give dead letters back to their group, and to no other."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    check_group_name(group)
    if not ids and not yes:
        require_terminal(f"this resends all dead letters of {group}", "add --yes, or name ids")
        confirm(f"Resend all dead letters of {group}?")
    reported_at = monotonic()

    def on_progress(so_far: ResendReport) -> None:
        nonlocal reported_at
        if monotonic() - reported_at >= _PROGRESS_EVERY_S:
            reported_at = monotonic()
            say(f"resent {so_far.resent:,} so far")

    report = with_client(
        config,
        lambda mq: mq.admin.resend_dead_letters(group, ids or None, on_progress=on_progress),
    )
    if as_json:
        print_json({"group": group} | asdict(report))
    else:
        before = (
            f"; {report.resent_before:,} had been resent before" if report.resent_before else ""
        )
        print(f"Resent {counted(report.resent, 'dead letter')} to group {group}{before}.")
        for problem in report.problems:
            say(problem)
    if report.failed:
        raise InvalidArgument(f"{counted(report.failed, 'dead letter')} could not be resent")


@app.command(epilog=examples("dlq dismiss billing order-17-paid", "dlq dismiss billing --yes"))
def dismiss(
    group: GroupArgument,
    ids: IdsArgument = None,
    yes: YesOption = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Give dead letters up, so that they leave the lists, the counts and the alerts."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    check_group_name(group)
    if not yes:
        which = counted(len(set(ids)), "dead letter") if ids else "all dead letters"
        require_terminal(f"this dismisses {which} of {group}")
        confirm(f"Dismiss {which} of {group}?")
    count = with_client(config, lambda mq: mq.admin.dismiss_dead_letters(group, ids or None))
    if as_json:
        print_json({"group": group, "dismissed": count})
    else:
        print(f"Dismissed {counted(count, 'dead letter')} of group {group}.")
    check_all_found(ids, count, f"dlq list {group}")


def _row(letter: DeadLetter) -> tuple[object, ...]:
    return (
        as_time(letter.died_at),
        letter.id,
        as_cell(letter.key),
        letter.topic,
        letter.queue,
        letter.offset,
        letter.attempts,
        "yes" if letter.resent else "dismissed" if letter.dismissed else "no",
        as_cell(letter.error),
    )
