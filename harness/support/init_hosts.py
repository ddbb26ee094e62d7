"""Hosts that are installed from the output of `keelmq init`, each under a root of its own."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from keelmq.cli.main import build_app

KEELMQ = Path(sys.executable).with_name("keelmq")


def init(*arguments):
    """Run the command in this process, and return what it printed."""
    words = ["init", *map(str, arguments)]
    result = CliRunner().invoke(build_app(["init"]), words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def sourced(env_file):
    """Return the variables that a shell has after it has read the file."""
    command = ["/bin/sh", "-c", '. "$0" && exec env -0', env_file]
    output = subprocess.run(command, env={}, capture_output=True, check=True, text=True).stdout
    pairs = (entry.partition("=") for entry in output.split("\0"))
    return {name: value for name, _, value in pairs if name.startswith("KEELMQ_")}


class Machine:
    """Its root has this environment's `keelmq` in /opt/keelmq, unless it is `bare`."""

    def __init__(self, root, *, bare=False):
        self.root = root
        self.etc = root / "etc/keelmq"
        self.copy = root / "home/copy"
        self.running = {}
        if not bare:
            (root / "opt/keelmq/bin").mkdir(parents=True)
            (root / "opt/keelmq/bin/keelmq").symlink_to(KEELMQ)

    def install(self, folder, *arguments, check=True, **variables):
        shutil.rmtree(self.copy, ignore_errors=True)
        shutil.copytree(folder, self.copy)
        done = subprocess.run(
            ["sh", self.copy / "install", *arguments],
            env={**os.environ, "DESTDIR": str(self.root), **variables},
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert (done.returncode == 0) == check, done.stderr
        return done.stdout + done.stderr

    def units(self):
        paths = (self.root / "etc/systemd/system").glob("keelmq@*.service")
        return {path.stem.removeprefix("keelmq@"): path for path in paths}

    def command(self, daemon):
        """Return a unit's ExecStart and WorkingDirectory, with each path under the root."""
        lines = (line.partition("=") for line in self.units()[daemon].read_text().splitlines())
        unit = {key: value for key, _, value in lines}
        words = shlex.split(unit["ExecStart"])
        rooted = [f"{self.root}{word}" if word.startswith("/") else word for word in words]
        return rooted, f"{self.root}{unit['WorkingDirectory']}"

    def start(self, processes, daemon):
        command, folder = self.command(daemon)
        path = processes.new_log(f"{self.root.name}-{daemon}")
        with path.open("wb") as log:
            self.running[daemon] = processes.popen(
                command, cwd=folder, env={"KEELMQ_NAMESRV": None}, stdout=log, stderr=log
            )
        return lambda: f"keelmq {daemon} ready" in path.read_text()
