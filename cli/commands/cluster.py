"""`keelmq cluster`"""

import sys
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from itertools import groupby
from typing import Annotated, TypeVar

import typer

from keelmq.broker.state.epochs import show_epoch
from keelmq.cli.connection import ClientConfig, with_client
from keelmq.cli.examples import examples
from keelmq.cli.options import (
    JsonOption,
    NamesrvOption,
    TlsCaOption,
    TlsOption,
    TokenFileOption,
    YesOption,
)
from keelmq.cli.output import (
    OnProgress,
    confirm,
    counted,
    is_interactive,
    print_json,
    print_table,
    printable,
    progress_bar,
    require_terminal,
    say,
)
from keelmq.client import (
    BrokerStatus,
    Client,
    InvalidArgument,
    KeelError,
    Trim,
    UnreadMessages,
    WouldLoseData,
    WouldLoseQuorum,
)
from keelmq.protocol.units import GIB, MIB, parse_duration

app = typer.Typer(
    name="cluster",
    help="Inspect broker groups, change their leaders and members, drain, trim and forget them.",
    no_args_is_help=True,
)

T = TypeVar("T")

_EXIT_FAILED = 1
_EXIT_USAGE = 2
_EXIT_MIGHT_LOSE_DATA = 3
_EXIT_TRY_AGAIN = 4
_STATUS_HEADINGS = "ID ADDRESS ROLE EPOCH START COMMITTED END LAG IN-SYNC FREE VERSION"

_BrokerGroupArgument = Annotated[
    str, typer.Argument(metavar="NAME", help="The broker group's name.")
]
_MemberArgument = Annotated[int, typer.Argument(metavar="ID", help="The broker's id.")]
_NewLeaderArgument = Annotated[
    int, typer.Argument(metavar="ID", help="The id of the broker that is to lead.")
]


@app.command(epilog=examples("cluster status --json"))
def status(
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Show each broker's role, positions and lag."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    found = _with_exit_status(config, lambda mq: mq.admin.cluster_status())
    if as_json:
        print_json(asdict(found))
        return
    broker_groups = groupby(found.brokers, key=lambda broker: broker.name)
    for number, (name, members) in enumerate(broker_groups):
        if number:
            print()
        _print_broker_group(name, list(members))
    for name in found.missing_groups:
        print(f"\n{name}: down; it holds queues, and no NameServer knows any of its brokers")
    if not found.brokers:
        print("No broker has registered.")


@app.command(epilog=examples("cluster transfer broker-a 2"))
def transfer(
    name: _BrokerGroupArgument,
    broker_id: _NewLeaderArgument,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Hand a Raft group's leadership to one of its brokers."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    _with_exit_status(config, lambda mq: mq.admin.transfer_leader(name, broker_id))
    if as_json:
        print_json({"name": name, "id": broker_id})
    else:
        print(f"Broker {broker_id} leads {name}.")


@app.command(epilog=examples("cluster add broker-a 3 mq3:10911"))
def add(
    name: _BrokerGroupArgument,
    broker_id: _MemberArgument,
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="Where its peers reach it.")],
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Add a broker that runs with --join to a Raft group, or change a member's address.

    Returns once the broker has copied the log, and votes. If this is interrupted, the group goes on
    by itself: repeat it to wait again, or use `remove` to undo it. Exits with 3 if refused since a
    member cannot move while the others lack a majority without it.
    """
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    _with_exit_status(config, lambda mq: mq.admin.add_replica(name, broker_id, address))
    if as_json:
        print_json({"name": name, "id": broker_id, "address": address})
    else:
        print(f"Broker {broker_id} votes in {name}.")


@app.command(epilog=examples("cluster remove broker-a 0"))
def remove(
    name: _BrokerGroupArgument,
    broker_id: _MemberArgument,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Take a broker out of a Raft group. A leader hands over first, and `add` undoes it.

    Exits with 3 if refused since the others could not go on without it.
    """

    async def remove_member(mq: Client) -> None:
        if not await mq.admin.remove_replica(name, broker_id):
            raise InvalidArgument(f"broker group {name!r} has no broker {broker_id}")

    _with_exit_status(ClientConfig(namesrv, token_file, tls, tls_ca), remove_member)
    if as_json:
        print_json({"name": name, "id": broker_id})
    else:
        print(f"Broker {broker_id} was removed from {name}, and can be stopped.")


@app.command(epilog=examples("cluster promote broker-a 1 --min-in-sync 1"))
def promote(
    name: _BrokerGroupArgument,
    broker_id: _NewLeaderArgument,
    min_in_sync: Annotated[
        int | None, typer.Option(metavar="N", help="Take sends with this many replicas in sync.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if acknowledged messages might be lost.")
    ] = False,
    yes: YesOption = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Make a slave the master.

    Exits with 0 if it is the master, 2 for a wrong request, 3 if refused since messages might be
    lost, and 4 if it is worth trying again.
    """
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    if force and not yes and is_interactive():
        confirm(f"Promote broker {broker_id} of {name}, even if acknowledged messages are lost?")
    promotion = _with_exit_status(
        config, lambda mq: mq.admin.promote(name, broker_id, min_in_sync=min_in_sync, force=force)
    )
    if as_json:
        print_json(asdict(promotion))
    else:
        how = "lossless" if promotion.lossless else "forced: acknowledged messages may be lost"
        print(f"Broker {broker_id} is the master of {name}. The promotion was {how}.")
    if len(promotion.reached) < promotion.min_in_sync:
        say(
            f"warning: sends fail until {promotion.min_in_sync} replicas are in sync: start the "
            f"others, or promote again with --min-in-sync {len(promotion.reached)}"
        )


@app.command(epilog=examples("cluster drain broker-c", "cluster drain broker-c --undo"))
def drain(
    name: _BrokerGroupArgument,
    undo: Annotated[bool, typer.Option("--undo", help="Let it take messages again.")] = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Make a broker group read-only, so that consumers can empty it."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    _with_exit_status(config, lambda mq: mq.admin.drain(name, undo=undo))
    if as_json:
        print_json({"name": name, "read_only": not undo})
    else:
        print(f"Broker group {name} {'takes messages' if undo else 'is read-only'}.")


@app.command(epilog=examples("cluster forget broker-b"))
def forget(
    name: _BrokerGroupArgument,
    yes: YesOption = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Let another data folder take the name of a broker group that is gone for good."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    if not yes:
        require_terminal(f"forgetting {name} gives up its messages")
        confirm(f"Forget {name}, and give up the messages in its queues?")
    _with_exit_status(config, lambda mq: mq.admin.forget_broker_group(name))
    if as_json:
        print_json({"name": name, "forgotten": True})
    else:
        print(f"Broker group {name} is forgotten. The next broker with that name takes its place.")


@app.command(
    epilog=examples(
        "cluster trim broker-a --older-than 2d --dry-run", "cluster trim broker-a --consumed --yes"
    )
)
def trim(
    name: _BrokerGroupArgument,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only what is older than this, such as 2d.")
    ] = None,
    to_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Only until the log is at most this large.")
    ] = None,
    consumed: Annotated[
        bool, typer.Option("--consumed", help="Only what every group has consumed.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would go, and who has not read it.")
    ] = False,
    yes: YesOption = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Free disk by deleting the oldest segments of a broker group's log.

    A segment goes if it meets all the conditions given; with none, --consumed applies. Delayed,
    held and parked messages are kept, and topics that outlive the log are first archived.
    """
    config = ClientConfig(namesrv, token_file, tls, tls_ca)

    def run_trim(*, dry_run: bool, on_progress: OnProgress | None = None) -> Trim:
        return _with_exit_status(
            config,
            lambda mq: mq.admin.trim(
                name,
                older_than=None if older_than is None else parse_duration(older_than),
                to_size=to_size,
                consumed=consumed,
                dry_run=dry_run,
                on_progress=on_progress,
            ),
        )

    confirmed = yes and not dry_run
    if not confirmed:
        if not dry_run:
            require_terminal(f"trimming {name} destroys messages")
        result = run_trim(dry_run=True)
        if not dry_run and result.freed_bytes:
            with redirect_stdout(sys.stderr):
                _print_trim(result, done=False)
            confirm(f"Trim {name}?")
            confirmed = True
    if confirmed:
        with progress_bar("Trimming") as on_progress:
            result = run_trim(dry_run=False, on_progress=on_progress)
    if as_json:
        print_json({"dry_run": dry_run} | asdict(result))
    else:
        _print_trim(result, done=not dry_run)


def _print_trim(result: Trim, *, done: bool) -> None:
    def print_unread(title: str, rows: list[UnreadMessages]) -> None:
        if rows:
            print(f"\n{title}")
            cells = ((row.group or "(no group)", row.topic, row.messages) for row in rows)
            print_table(("GROUP", "TOPIC", "UNREAD"), cells)

    if result.freed_bytes:
        print(
            f"{'Deleted' if done else 'Would delete'} {counted(result.messages, 'message')} of "
            f"{result.name}, freeing {result.freed_bytes / MIB:,.1f} MiB on each replica."
            + ("" if result.unread else " None was unread.")
        )
    else:
        print(f"No segment of {result.name} meets the conditions.")
    print_unread("Lost unread:" if done else "Would be lost unread:", result.unread)
    print_unread("The next segment is kept for:", result.kept_for)


def _with_exit_status(config: ClientConfig, work: Callable[[Client], Awaitable[T]]) -> T:
    """Call `with_client`, and give each kind of failure an exit status of its own."""
    try:
        return with_client(config, work)
    except KeelError as error:
        say(f"error: {error}")
        raise typer.Exit(_exit_status(error)) from None


def _exit_status(error: KeelError) -> int:
    if isinstance(error, WouldLoseData | WouldLoseQuorum):
        return _EXIT_MIGHT_LOSE_DATA
    if isinstance(error, InvalidArgument):
        return _EXIT_USAGE
    return _EXIT_TRY_AGAIN if error.retriable else _EXIT_FAILED


def _print_broker_group(name: str, members: list[BrokerStatus]) -> None:
    print(printable(f"{name}: {', '.join(_summary(members))}"))
    print_table(_STATUS_HEADINGS.split(), map(_row, members))
    for member in members:
        if member.problem:
            print(printable(f"Broker {member.id}: {member.problem}"))


def _summary(members: list[BrokerStatus]) -> list[str]:
    """Describe a broker group as its leader does, or else as any broker that answered."""
    source = max(members, key=lambda broker: (broker.leader, broker.role != "unreachable"))
    if source.role == "unreachable":
        return ["down"]
    facts = [f"replication {source.replication}", f"flush {source.flush}"]
    members = [broker for broker in members if broker.membership == "voter"]
    if not source.leader:
        facts.append("no leader")
    elif len(members) > 1:
        in_sync = sum(bool(broker.in_sync) for broker in members)
        facts.append(f"{in_sync} of {len(members)} in sync (sends need {source.min_in_sync})")
    return [*facts, "read-only"] if source.read_only else facts


def _shown_role(broker: BrokerStatus) -> str:
    if broker.membership not in (None, "voter"):
        return str(broker.membership)
    return "deposed" if broker.role == "leader" and not broker.leader else broker.role


def _row(broker: BrokerStatus) -> tuple[object, ...]:
    return (
        broker.id,
        broker.address,
        _shown_role(broker),
        None if broker.epoch is None else show_epoch(broker.epoch),
        broker.log_start,
        broker.committed,
        broker.log_end,
        broker.lag_bytes,
        {True: "yes", False: "no", None: None}[broker.in_sync],
        None if broker.free_disk_bytes is None else f"{broker.free_disk_bytes / GIB:.1f}GiB",
        broker.version,
    )
