"""`keelmq topic`"""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from keelmq.cli.connection import ClientConfig, with_client
from keelmq.cli.examples import examples
from keelmq.cli.options import (
    JsonOption,
    NamesrvOption,
    TlsCaOption,
    TlsOption,
    TokenFileOption,
    TopicArgument,
    YesOption,
)
from keelmq.cli.output import confirm, counted, print_json, print_table, require_terminal
from keelmq.client import Client, TopicDescription, TopicInfo
from keelmq.protocol.errors import InvalidArgument, Unavailable
from keelmq.protocol.limits import DEFAULT_TOPIC_QUEUES, MAX_TOPIC_QUEUES
from keelmq.protocol.names import check_name
from keelmq.protocol.retention import parse_retention

app = typer.Typer(
    name="topic", help="Create, inspect, change and delete topics.", no_args_is_help=True
)

_QueuesOption = Annotated[
    int, typer.Option(min=1, max=MAX_TOPIC_QUEUES, metavar="N", help="How many queues it has.")
]
_RetentionOption = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="How long to keep messages: 12h, 365d, forever or default."),
]
_SOURCES = {
    "topic": "the topic's own",
    "broker": "the broker's --topic-retention",
    "dead_letters": "the default for dead letters",
    "log": "the log's, whose size limit applies too",
}


@app.command(
    epilog=examples(
        "topic create orders --queues 8",
        "topic create audit --brokers broker-a,broker-b --retention 365d",
    )
)
def create(
    name: TopicArgument,
    queues: _QueuesOption = DEFAULT_TOPIC_QUEUES,
    brokers: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="The broker groups that hold it.  [default: all]"),
    ] = None,
    retention: _RetentionOption = None,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Create a topic. Creating the same one again succeeds."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    broker_groups = [part.strip() for part in ",".join(brokers).split(",")] if brokers else None
    if retention is not None:
        parse_retention(retention)
    topic = with_client(
        config, lambda mq: mq.admin.create_topic(name, queues, broker_groups, retention=retention)
    )
    _report(topic, as_json, with_retention=retention is not None)


@app.command("list", epilog=examples("topic list --json"))
def list_topics(
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """List the topics."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    topics = with_client(config, lambda mq: mq.admin.list_topics())
    if as_json:
        print_json({"topics": list(map(asdict, topics))})
    else:
        rows = (
            (topic.name, topic.queues, ",".join(topic.brokers), topic.retention) for topic in topics
        )
        print_table(("TOPIC", "QUEUES", "BROKERS", "RETENTION"), rows)


@app.command(epilog=examples("topic describe orders"))
def describe(
    name: TopicArgument,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Show a topic's retention, and each queue's broker group and offsets."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    topic = with_client(config, lambda mq: mq.admin.describe_topic(name, partial=True))
    rows: list[tuple[int, str, int | None, int | None, int | None]] = [
        (
            info.queue,
            info.broker,
            info.start_offset,
            info.end_offset,
            info.end_offset - info.start_offset,
        )
        for info in topic.queues
    ]
    rows += (
        (queue, broker_group, None, None, None) for queue, broker_group in topic.unreachable.items()
    )
    rows.sort()
    if as_json:
        fields = ("queue", "broker", "start_offset", "end_offset")
        queues = [dict(zip(fields, row, strict=False)) for row in rows]
        print_json(
            {
                "name": topic.name,
                "queues": queues,
                "retention": topic.retention,
                "retention_source": topic.retention_source,
                "archived_bytes": topic.archived_bytes,
            }
        )
    else:
        _say_retention(topic)
        print_table(("QUEUE", "BROKER", "START", "END", "MESSAGES"), rows)
    if unreachable := ", ".join(sorted(set(topic.unreachable.values()))):
        raise Unavailable(f"no offsets came from {unreachable}: see `keelmq cluster status`")


@app.command(epilog=examples("topic update orders --queues 16", "topic update logs --retention 1h"))
def update(
    name: TopicArgument,
    queues: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_TOPIC_QUEUES, metavar="N", help="Grow to so many queues."),
    ] = None,
    retention: _RetentionOption = None,
    yes: YesOption = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Add queues to a topic, or change its retention.

    More queues map keys to other queues. A shorter retention deletes the older messages at once.
    """
    config = ClientConfig(namesrv, token_file, tls, tls_ca)
    if queues is None and retention is None:
        raise InvalidArgument("say what to change: give --queues, --retention or both")
    if retention is not None:
        parse_retention(retention)
        if not yes:
            _ask_if_shorter(config, name, retention)
    topic = with_client(
        config, lambda mq: mq.admin.update_topic(name, queues=queues, retention=retention)
    )
    _report(topic, as_json, with_retention=retention is not None)


@app.command(epilog=examples("topic delete orders --yes"))
def delete(
    name: TopicArgument,
    yes: YesOption = False,
    namesrv: NamesrvOption = None,
    as_json: JsonOption = False,
    token_file: TokenFileOption = None,
    tls: TlsOption = False,
    tls_ca: TlsCaOption = None,
) -> None:
    """Delete a topic and its messages."""
    config = ClientConfig(namesrv, token_file, tls, tls_ca)

    async def count_messages(mq: Client) -> str:
        topic = await mq.admin.describe_topic(name, partial=True)
        count = sum(queue.end_offset - queue.start_offset for queue in topic.queues)
        return f"{count:,} or more" if topic.unreachable else f"{count:,}"

    check_name(name, "topic name")
    if not yes:
        require_terminal(f"deleting {name} destroys its messages")
        confirm(f"Delete {name} and its {with_client(config, count_messages)} messages?")
    with_client(config, lambda mq: mq.admin.delete_topic(name))
    if as_json:
        print_json({"name": name, "deleted": True})
    else:
        print(f"Deleted topic {name}.")


def _ask_if_shorter(config: ClientConfig, name: str, retention: str) -> None:
    preview = with_client(config, lambda mq: mq.admin.preview_retention(name, retention))
    if preview.is_shorter or preview.messages:
        change = f"{name} from {preview.old_retention} to {preview.new_retention}"
        loss = counted(preview.messages, "message")
        require_terminal(f"shortening the retention of {change} deletes {loss} now")
        confirm(f"Shorten the retention of {change}, and delete {loss} now?")


def _say_retention(topic: TopicDescription) -> None:
    """This goes to standard error, since scripts take standard output for one table."""
    if topic.retention_source is not None:
        line = f"Retention: {topic.retention} ({_SOURCES[topic.retention_source]})."
        if topic.archived_bytes:
            line += f" Archived: {topic.archived_bytes:,} bytes."
        print(line, file=sys.stderr)


def _report(topic: TopicInfo, as_json: bool, *, with_retention: bool) -> None:
    if as_json:
        retention = {"retention": topic.retention} if with_retention else {}
        print_json({"name": topic.name, "queues": topic.queues} | retention)
    else:
        noun = "queue" if topic.queues == 1 else "queues"
        kept = f", and its retention is {topic.retention}" if with_retention else ""
        print(f"Topic {topic.name} has {topic.queues} {noun}{kept}.")
