"""`keelmq init`"""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from keelmq.cli.commands.init import steps
from keelmq.cli.commands.init.plan import (
    Plan,
    check_archive,
    check_founders,
    check_namespace,
    parse_hosts,
    parse_patterns,
    shared_aliases,
)
from keelmq.cli.examples import examples
from keelmq.cli.options import JsonOption
from keelmq.cli.output import counted, print_json, printable
from keelmq.protocol.errors import InvalidArgument

app = typer.Typer()

# Each of these options chooses what the command does, and takes the others that are listed.
_TASKS = {
    "--hosts": {"--alias", "--app", "--gateway", "--console", "--archive", "--wheel"},
    "--kubernetes": {"--alias", "--app"},
    "--add": {"--alias", "--wheel"},
    "--renew": set(),
}


@app.command(
    "init",
    epilog=examples(
        "init cluster --hosts mq0,mq1,mq2",
        "init cluster --hosts mq0,mq1,mq2 --gateway --console --alias mq0=10.0.0.1",
        "init cluster --add mq3",
        "init cluster --renew",
        "init cluster --kubernetes keelmq",
    ),
)
def init(
    root: Annotated[Path, typer.Argument(metavar="DIR", help="The cluster's folder.")],
    hosts: Annotated[
        str | None,
        typer.Option(metavar="HOST,...", help="Make a cluster on these names or IP addresses."),
    ] = None,
    kubernetes: Annotated[
        str | None,
        typer.Option(metavar="NAMESPACE", help="Make a Secret for the Kubernetes manifests."),
    ] = None,
    add: Annotated[
        str | None, typer.Option(metavar="HOST,...", help="Add hosts to the cluster in DIR.")
    ] = None,
    renew: Annotated[
        bool, typer.Option("--renew", help="Make new certificates, beside the old ones.")
    ] = False,
    alias: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[HOST=]NAME", help="Another name or IP address for one certificate, or all."
        ),
    ] = None,
    app_patterns: Annotated[
        str | None,
        typer.Option(
            "--app",
            metavar="PATTERN,...",
            help="The topics and groups of the application's token, if not 'app.*'.",
        ),
    ] = None,
    gateway: Annotated[
        bool, typer.Option("--gateway", help="Run a Kafka gateway on each host.")
    ] = False,
    console: Annotated[
        bool, typer.Option("--console", help="Run the console on each host.")
    ] = False,
    archive: Annotated[
        str | None, typer.Option(metavar="PLACE", help="A folder that all reach, or a bucket.")
    ] = None,
    wheel: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="KeelMQ's wheel, to install on hosts that lack it."),
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long certificates last.")] = 730,
    as_json: JsonOption = False,
) -> None:
    """Write a secure cluster's config, certificates, tokens and systemd units.

    It reaches no host, overwrites nothing, and prints the steps that remain.
    """
    options = {
        "--hosts": hosts,
        "--kubernetes": kubernetes,
        "--add": add,
        "--renew": renew,
        "--alias": alias or None,
        "--app": app_patterns,
        "--gateway": gateway,
        "--console": console,
        "--archive": archive,
        "--wheel": wheel,
    }
    _check_options([name for name, value in options.items() if value not in (None, False)])
    aliases = alias or []
    if importlib.util.find_spec("cryptography") is None:
        raise InvalidArgument('certificates need cryptography: pip install "keelmq[init]"')
    from keelmq.cli.commands.init import folder

    if renew:
        written = folder.renew(root, days)
        left = steps.after_renew(root, written.hosts, written.files)
    elif add is not None:
        if shared_aliases(aliases):
            raise InvalidArgument("with --add, write --alias HOST=NAME")
        written = folder.add(root, add, aliases, days, wheel)
        left = steps.after_add(root, written.plan, written.hosts, wheel is not None)
    else:
        plan = Plan(
            founders=[] if hosts is None else parse_hosts(hosts, 0, aliases),
            namespace=None if kubernetes is None else check_namespace(kubernetes),
            aliases=shared_aliases(aliases),
            gateway=gateway,
            console=console,
            archive=None if archive is None else check_archive(archive),
        )
        if hosts is not None:
            check_founders(plan.founders)
        elif len(plan.aliases) < len(aliases):
            raise InvalidArgument("the pods share one certificate: write --alias NAME")
        patterns = parse_patterns("app.*" if app_patterns is None else app_patterns)
        written = folder.create(root, plan, patterns, days, wheel)
        left = steps.after_create(root, plan, patterns, wheel is not None)

    expiry = f"{written.expiry:%Y-%m-%d}"
    if as_json:
        listed = [step._asdict() for step in left]
        print_json({"files": written.files, "certificates_expire": expiry, "steps": listed})
        return
    print(printable(f"Wrote {counted(len(written.files), 'file')} in {root}."))
    print("Keep that folder private, and back it up: it has every key and token.")
    print(f"The new certificates expire on {expiry}. Use --renew before then.")
    for number, step in enumerate(left, 1):
        print(f"\n{number}. {printable(step.purpose)}{':' if step.commands else '.'}")
        for command in step.commands:
            print(f"     {printable(command)}")


def _check_options(given: list[str]) -> None:
    tasks = [option for option in given if option in _TASKS]
    if len(tasks) != 1:
        raise InvalidArgument("give one of --hosts, --kubernetes, --add and --renew")
    for option in given:
        if option not in _TASKS and option not in _TASKS[tasks[0]]:
            raise InvalidArgument(f"{option} does not go with {tasks[0]}")
