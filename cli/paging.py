"""What the commands share that list messages by the page, or choose them by id."""

from collections.abc import Sequence
from typing import Annotated

import typer

from keelmq.cli.output import print_table, say
from keelmq.protocol.commands.lookup import MAX_FOUND
from keelmq.protocol.errors import InvalidArgument

TopicOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this topic.")]
LimitOption = Annotated[
    int, typer.Option(min=1, max=MAX_FOUND, metavar="N", help="At most this many.")
]
StartOption = Annotated[
    str | None, typer.Option(metavar="MARK", help="Go on where an earlier list ended.")
]
IdsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="Only the messages with these ids.")
]


def print_page(
    headings: Sequence[str], rows: Sequence[Sequence[object]], mark: str | None, if_none: str
) -> None:
    if rows:
        print_table(headings, rows)
    elif mark is None:
        print(if_none)
    if mark is not None:
        say(f"there {'are' if rows else 'may be'} more: add --start {mark}")


def check_all_found(ids: list[str] | None, count: int, listing: str) -> None:
    if ids and count < len(set(ids)):
        raise InvalidArgument(f"not every id was found: `keelmq {listing}` shows what waits")
