"""`keelmq store`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter, ValidationError

from keelmq.broker.settings import BrokerSettings
from keelmq.broker.tools.dump import dump_indexes, dump_log
from keelmq.broker.tools.folder import data_folder, replica_advice
from keelmq.broker.tools.repair import repair as repair_folder
from keelmq.broker.tools.verify import Verdict
from keelmq.broker.tools.verify import verify as verify_folder
from keelmq.cli.examples import examples
from keelmq.cli.options import JsonOption, YesOption
from keelmq.cli.output import confirm, for_json, is_interactive, print_json, printable, progress_bar
from keelmq.protocol.errors import InvalidArgument

app = typer.Typer(
    name="store", help="Inspect and mend a broker's data folder.", no_args_is_help=True
)

_FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A broker's --data folder.")]


@app.command(epilog=examples("store dump /var/lib/keelmq --topic orders --no-index"))
def dump(
    folder: _FolderArgument,
    payloads: Annotated[bool, typer.Option(help="Show messages and changes of state.")] = True,
    index: Annotated[bool, typer.Option(help="Show the ConsumeQueues' entries.")] = True,
    topic: Annotated[str | None, typer.Option(help="Only this topic.")] = None,
    start: Annotated[int, typer.Option("--from", min=0, help="Only from this position on.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Print record headers, payloads and index entries, one a line."""
    show = _as_json if as_json else _as_text
    for row in dump_log(folder, start=start, topic=topic, payloads=payloads):
        print(show(row))
    if index:
        for row in dump_indexes(folder, start=start, topic=topic):
            print(show(row))


@app.command(
    epilog=examples(
        "store verify /var/lib/keelmq", "store verify /var/lib/keelmq --archive /mnt/archive"
    )
)
def verify(
    folder: _FolderArgument,
    archive: Annotated[
        str | None,
        typer.Option(metavar="PLACE", help="The broker's --archive, unless that is in DIR."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check every record, index entry and object, and exit with 1 if any is wrong."""
    if archive is not None:
        archive = _checked_archive(archive)
    with progress_bar("Verifying") as progress:
        verdict = verify_folder(folder, progress, archive)
    if as_json:
        print_json({"ok": not verdict.problems, **asdict(verdict)})
    else:
        for problem in verdict.problems:
            print(printable(f"Problem: {problem}."))
        for note in verdict.notes:
            print(printable(f"Note: {note}; the next start sees to it."))
        objects = f", and {verdict.objects:,} objects of the archive" if verdict.objects else ""
        print(
            f"Read {verdict.messages:,} messages in {verdict.records:,} records, "
            f"{verdict.log_bytes:,} bytes in {verdict.segments:,} segments{objects}: "
            + printable(f"{_advice(folder, verdict)}.")
        )
    if verdict.problems:
        raise typer.Exit(1)


@app.command(epilog=examples("store repair /var/lib/keelmq"))
def repair(
    folder: _FolderArgument,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Give up damaged records, keeping a copy and all others, and rebuild the indexes."""
    if not yes and is_interactive():
        confirm(f"Give up whatever is damaged in {folder}?")
    with progress_bar("Repairing") as progress:
        repairs = repair_folder(folder, progress)
    if as_json:
        print_json(asdict(repairs))
        return
    for loss in repairs.losses:
        print(printable(f"Lost: {loss}."))
    kept = (
        f"The damaged bytes are in {repairs.set_aside}." if repairs.losses else "Nothing is lost."
    )
    print(printable(f"The log is sound and the indexes are rebuilt. {kept}"))


def _checked_archive(location: str) -> str:
    """A broker's rule holds here too, so that no error repeats a key that was put in a URL."""
    setting = BrokerSettings.model_fields["archive"].rebuild_annotation()
    try:
        return str(TypeAdapter(setting).validate_python(location))
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InvalidArgument(f"--archive: {reason}") from None


def _advice(folder: Path, verdict: Verdict) -> str:
    fixes = []
    if len(verdict.problems) > len(verdict.archive_problems):
        fix = replica_advice(data_folder(folder, read_only=True))
        fixes.append(fix or f"run `keelmq store repair {folder}`")
    if verdict.archive_problems:
        fixes.append("check --archive, and copy back from a backup what the archive has lost")
    return "; then ".join(fixes) or "ok"


def _as_text(row: dict[str, Any]) -> str:
    kind = row.pop("type")
    fields = " ".join(
        f"{name}={value if kind != 'message' and isinstance(value, str) else repr(value)}"
        for name, value in row.items()
        if value is not None
    )
    return printable(f"{'  ' if kind == 'message' else ''}{kind} {fields}")


def _as_json(row: dict[str, Any]) -> str:
    return json.dumps(row, default=for_json)
