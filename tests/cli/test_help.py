import re
import shlex
import shutil

import pytest
import typer

from keelmq.cli.main import build_app
from support.runbook import shell

_SILENT_OR_STREAMING = {"dev", "namesrv", "broker", "console", "gateway", "produce"}
_SILENT_OR_STREAMING |= {"token create", "token revoke"}


def leaves(command, parent=None, name="keelmq"):
    context = typer.Context(command, parent, info_name=name)
    if not hasattr(command, "commands"):
        yield context
    for child_name, child in getattr(command, "commands", {}).items():
        yield from leaves(child, context, child_name)


def test_every_command_has_examples_that_parse_and_every_report_takes_json():
    contexts = list(leaves(typer.main.get_command(build_app())))
    assert len(contexts) > 25
    for context in contexts:
        command, path = context.command, context.command_path
        examples = re.findall(rf"^ +{path}\b([^>\n]*)", command.get_help(context), re.MULTILINE)
        assert examples, f"{path} --help has no example"
        for arguments in examples:
            command.make_context(path, shlex.split(arguments))
        if path.removeprefix("keelmq ") not in _SILENT_OR_STREAMING:
            assert any("--json" in it.opts for it in command.params), path


# Each loads the script for the shell that it is in, and completes `keelmq cluster tr`.
_COMPLETIONS = {
    "bash": """eval "$(keelmq --show-completion)"; COMP_WORDS=(keelmq cluster tr); COMP_CWORD=2
        $(complete -p keelmq | cut -d' ' -f5) keelmq; echo "${COMPREPLY[@]}" """,
    "zsh": """compdef() { completer=$1 }; _arguments() { print -r -- $@ }
        eval "$(keelmq --show-completion)"; words=(keelmq cluster tr); CURRENT=3; $completer""",
    "fish": "keelmq --show-completion | source; complete --do-complete 'keelmq cluster tr'",
}


@pytest.mark.parametrize("name", _COMPLETIONS)
def test_completion(processes, tmp_path, name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    offered = shell(processes, f"{name} -c {shlex.quote(_COMPLETIONS[name])}", {"HOME": tmp_path})
    assert "transfer" in offered and "trim" in offered and "status" not in offered
