"""The entry point: loads only the command that was asked for, and turns errors into one line."""

import importlib
import io
import os
import sys
from collections.abc import Iterable
from typing import Annotated, NoReturn

import typer

from keelmq.cli.examples import first_examples
from keelmq.cli.output import say
from keelmq.protocol.errors import KeelError
from keelmq.protocol.version import VERSION

# These are the modules that have each command's typer `app`, in the order of `keelmq --help`.
COMMANDS = {
    "dev": "keelmq.cli.commands.dev",
    "init": "keelmq.cli.commands.init.command",
    "namesrv": "keelmq.cli.commands.namesrv",
    "broker": "keelmq.cli.commands.broker",
    "console": "keelmq.cli.commands.console",
    "gateway": "keelmq.cli.commands.gateway",
    "produce": "keelmq.cli.commands.produce.command",
    "consume": "keelmq.cli.commands.consume.command",
    "bench": "keelmq.cli.commands.bench.command",
    "topic": "keelmq.cli.commands.topic",
    "group": "keelmq.cli.commands.group",
    "message": "keelmq.cli.commands.message",
    "retry": "keelmq.cli.commands.retry",
    "dlq": "keelmq.cli.commands.dlq",
    "delayed": "keelmq.cli.commands.delayed",
    "transaction": "keelmq.cli.commands.transaction",
    "cluster": "keelmq.cli.commands.cluster",
    "store": "keelmq.cli.commands.store",
    "token": "keelmq.cli.commands.token.command",
}
# Windows lacks these, so a command that imports one is replaced with an explanation.
_POSIX_MODULES = {"fcntl", "grp", "pwd", "resource", "termios"}
# The SDK and the servers word their advice for programs.
_FLAG_ADVICE = {
    "give one as token=,": "give one with --token-file,",
    "connect with tls=,": "connect with --tls or --tls-ca,",
    "with tls=PATH or": "with --tls-ca or",
    "as an argument or in KEELMQ_NAMESRV": "with --namesrv or in KEELMQ_NAMESRV",
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"keelmq {VERSION}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """KeelMQ, a durable message broker. Start with `keelmq dev`."""


def build_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in commands:
        try:
            command_app = importlib.import_module(COMMANDS[name]).app
        except ModuleNotFoundError as error:
            if error.name not in _POSIX_MODULES:
                raise
            _add_unsupported(app, name, error.name)
        else:
            app.add_typer(command_app, epilog=first_examples(command_app))
    return app


def _add_unsupported(app: typer.Typer, name: str, missing_module: str) -> None:
    @app.command(
        name,
        help="Not on this system: it needs Linux or macOS.",
        context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    )
    def refuse() -> None:
        _fail(
            f"`keelmq {name}` needs Linux or macOS, because this Python has no {missing_module} "
            "module: run it in a container or in WSL. The client commands work here"
        )


def main() -> NoReturn:
    arguments = sys.argv[1:] or ["--help"]
    _prepare_streams()
    try:
        app = build_app(_commands_to_load(arguments[0]))
        status = app(arguments, prog_name="keelmq", standalone_mode=False)
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        # Python flushes standard output at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except typer.Abort:
        _fail("cancelled")
    except typer.TyperException as error:
        _fail_usage(error)
    except KeelError as error:
        _fail(_in_terms_of_flags(str(error)))
    except OSError as error:
        prefix = "" if error.filename is None else f"{error.filename}: "
        _fail(f"{prefix}{error.strerror or error}")
    sys.exit(status if isinstance(status, int) else 0)


def _commands_to_load(first_argument: str) -> list[str]:
    if first_argument == "--version":
        return []
    return [first_argument] if first_argument in COMMANDS else list(COMMANDS)


def _prepare_streams() -> None:
    # A socket or a data file would get a closed stream's descriptor, and with it our output.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be ASCII.


def _in_terms_of_flags(message: str) -> str:
    for for_programs, for_commands in _FLAG_ADVICE.items():
        message = message.replace(for_programs, for_commands)
    return message


def _fail_usage(error: typer.TyperException) -> NoReturn:
    context = getattr(error, "ctx", None)
    if type(error).__name__ == "NoArgsIsHelpError":  # typer does not export the class.
        print(error.format_message(), file=sys.stderr)
        sys.exit(error.exit_code)
    hint = "" if context is None else f" (see `{context.command_path} --help`)"
    _fail(" ".join(error.format_message().split()) + hint, error.exit_code)


def _fail(message: str, status: int = 1) -> NoReturn:
    say(f"error: {message}")
    sys.exit(status)
