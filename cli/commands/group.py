"""`keelmq group`"""

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from keelmq.cli.connection import ClientConfig, with_client
from keelmq.cli.examples import examples
from keelmq.cli.offset_spec import parse_offset_spec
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
    confirm,
    counted,
    is_interactive,
    print_json,
    print_table,
    require_terminal,
)
from keelmq.client import GroupDescription, GroupQueueInfo, MemberInfo, OffsetChange, Skipped
from keelmq.protocol.names import check_group_name

app = typer.Typer(
    name="group", help="Inspect, move and delete consumer groups.", no_args_is_help=True
)

_DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Show the change, and do not make it.")
]


@app.command("list", epilog=examples("group list --json"))
def list_groups(
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """List the groups."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    groups = with_client(config, lambda mq: mq.admin.list_groups())
    if as_json:
        print_json({"groups": [asdict(group) for group in groups]})
    else:
        rows = ((group.name, group.members, ",".join(group.topics)) for group in groups)
        print_table(("GROUP", "MEMBERS", "TOPICS"), rows)


@app.command(epilog=examples("group describe billing"))
def describe(
    name: GroupArgument,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Show each queue's offset, outstanding work and owner, or a shared group's jobs."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    group = with_client(config, lambda mq: mq.admin.describe_group(name))
    if as_json:
        jobs = {"ready": group.ready, "running": group.running, "waiting": group.waiting}
        print_json(
            {"name": name, "lag": group.lag, "outstanding": group.outstanding}
            | asdict(group)
            | (jobs if group.shared else {})
        )
    elif group.shared:
        _print_jobs(group)
    else:
        _print_offsets(group)


def _print_jobs(group: GroupDescription) -> None:
    def row(info: GroupQueueInfo) -> tuple[object, ...]:
        age = None if info.oldest_unread_age is None else _age(info.oldest_unread_age)
        return info.topic, info.queue, info.outstanding, info.ready, info.running, info.waiting, age

    print(
        f"Shared group {group.name} has {counted(len(group.members), 'member')}: "
        f"{group.outstanding:,} outstanding ({group.ready:,} ready, {group.running:,} running, "
        f"{group.waiting:,} waiting for a retry), {group.dead:,} dead.\n"
    )
    print_table(
        ("TOPIC", "QUEUE", "OUTSTANDING", "READY", "RUNNING", "WAITING", "AGE"),
        map(row, group.queues),
    )
    if group.members:
        print()
        labels = _member_labels(group)
        print_table(("MEMBER", "ADDRESS"), ((labels[it], it.address) for it in group.members))


def _print_offsets(group: GroupDescription) -> None:
    name = group.name
    labels = _member_labels(group)

    def row(info: GroupQueueInfo) -> tuple[object, ...]:
        owner = info.owner and labels[info.owner]
        age = None if info.oldest_unread_age is None else _age(info.oldest_unread_age)
        return (
            info.topic,
            info.queue,
            info.committed_offset,
            info.end_offset,
            info.lag,
            info.parked,
            info.outstanding,
            age,
            owner,
        )

    parked = sum(queue.parked for queue in group.queues)
    print(
        f"Group {name} has {counted(len(labels), 'member')}: {group.outstanding:,} outstanding "
        f"(a lag of {group.lag:,}, {parked:,} parked), {group.dead:,} dead.\n"
    )
    headings = "TOPIC", "QUEUE", "COMMITTED", "END", "LAG", "PARKED", "OUTSTANDING", "AGE", "OWNER"
    print_table(headings, map(row, group.queues))
    if group.members:
        print()
        owned = Counter(queue.owner for queue in group.queues)
        rows = ((labels[member], member.address, owned[member]) for member in group.members)
        print_table(("MEMBER", "ADDRESS", "QUEUES"), rows)


@app.command(
    epilog=examples(
        "group reset billing --to 2h --dry-run",
        "group reset billing --topic orders --queue 3 --to 1500",
    )
)
def reset(
    name: GroupArgument,
    to: Annotated[
        str,
        typer.Option(
            metavar="PLACE",
            help="earliest, latest, an offset, a time such as 2026-01-31T09:00Z, or an age such "
            "as 10m.",
        ),
    ],
    topic: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this topic. With it, the group may be new."),
    ] = None,
    queue: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only this queue.")] = None,
    dry_run: _DryRunOption = False,
    yes: YesOption = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Move a group's offsets, also while its members run."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    offset_spec = parse_offset_spec(to)

    def move(dry_run: bool) -> list[OffsetChange]:
        return with_client(
            config,
            lambda mq: mq.admin.reset_group(
                name, offset_spec, topic=topic, queue=queue, dry_run=dry_run
            ),
        )

    if not (dry_run or yes) and is_interactive():
        _print_changes(move(dry_run=True))
        confirm(f"Move these offsets of {name}?")
    changes = move(dry_run)
    if as_json:
        print_json({"name": name, "dry_run": dry_run, "queues": list(map(asdict, changes))})
        return
    _print_changes(changes)
    done = f"Reset {counted(len(changes), 'offset')} of group {name}."
    print("\nThis was a dry run: nothing was changed." if dry_run else f"\n{done}")


@app.command(epilog=examples("group skip billing --topic orders --queue 3"))
def skip(
    name: GroupArgument,
    topic: Annotated[str, typer.Option(metavar="NAME", help="The topic.")],
    queue: Annotated[int, typer.Option(min=0, metavar="N", help="The queue.")],
    count: Annotated[int, typer.Option(min=1, metavar="N", help="How many messages.")] = 1,
    dry_run: _DryRunOption = False,
    yes: YesOption = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Pass over a queue's next message, or its next batch if that cannot be read."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)

    def move(dry_run: bool) -> Skipped:
        return with_client(
            config,
            lambda mq: mq.admin.skip_messages(name, topic, queue, count=count, dry_run=dry_run),
        )

    def described(skipped: Skipped) -> str:
        first = skipped.offset
        last = skipped.next_offset - 1
        offsets = f"offset {first}" if first == last else f"offsets {first} to {last}"
        why = ", to the end of a batch that cannot be read" if skipped.unreadable else ""
        return f"{offsets} of {topic} queue {queue}{why}"

    if not (dry_run or yes) and is_interactive():
        confirm(f"Skip {described(move(dry_run=True))}?")
    skipped = move(dry_run)
    if as_json:
        print_json({"name": name, "dry_run": dry_run} | asdict(skipped))
    else:
        print(f"{'Would skip' if dry_run else 'Skipped'} {described(skipped)}.")


@app.command(epilog=examples("group delete billing --yes"))
def delete(
    name: GroupArgument,
    yes: YesOption = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Delete a group's offsets. It must have no members."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    check_group_name(name)
    if not yes:
        require_terminal(f"deleting {name} destroys its offsets")
        group = with_client(config, lambda mq: mq.admin.describe_group(name))
        count = sum(queue.committed_offset is not None for queue in group.queues)
        confirm(f"Delete {name} and its {counted(count, 'offset')}?")
    with_client(config, lambda mq: mq.admin.delete_group(name))
    if as_json:
        print_json({"name": name, "deleted": True})
    else:
        print(f"Deleted group {name}.")


def _print_changes(changes: list[OffsetChange]) -> None:
    rows = (
        (change.topic, change.queue, change.old_offset, change.new_offset) for change in changes
    )
    print_table(("TOPIC", "QUEUE", "OLD", "NEW"), rows)


def _member_labels(group: GroupDescription) -> dict[MemberInfo, str]:
    """Label each member with its client id, and add the end of its member id if that is shared."""
    uses = Counter(member.client_id for member in group.members)
    return {
        member: member.client_id + (f"#{member.id[-6:]}" if uses[member.client_id] > 1 else "")
        for member in group.members
    }


def _age(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest_s = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours}h"
    return f"{hours}h{minutes}m" if hours else f"{minutes}m{rest_s}s"
