"""The top-level docker-compose.yml on a real engine, with a project name and ports of its own."""

import json
import os
import random
import re
import secrets
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from support.waiting import eventually_blocking

ROOT = Path(__file__).parents[2]
COMPOSE_FILE = ROOT / "docker-compose.yml"
PORT_DEFAULTS = dict(re.findall(r"\$\{(KEELMQ_PORT_\w+):-(\d+)\}", COMPOSE_FILE.read_text()))
OWNER_LABEL = "keelmq.test"
_PORTS = range(20_000, 32_000)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


def find_tools():
    """Find `docker compose`, and then every `docker-compose` on the PATH."""
    found = filter(
        None, (shutil.which("docker-compose", path=folder) for folder in os.get_exec_path())
    )
    tools = [(path,) for path in dict.fromkeys(map(os.path.realpath, found))]
    plugin = "docker", "compose"
    if (
        shutil.which("docker")
        and not subprocess.run([*plugin, "version"], capture_output=True).returncode
    ):
        tools.insert(0, plugin)
    return tools


def own_name():
    return f"keelmq-test-{secrets.token_hex(4)}"


def remove_labelled(label):
    for kind, listing, removal in (
        ("container", ["--all"], ["--force"]),
        ("volume", [], []),
        ("network", [], []),
        ("image", [], ["--force"]),
    ):
        found = run("docker", kind, "ls", "--quiet", *listing, f"--filter=label={label}").split()
        if found:
            run("docker", kind, "rm", *removal, *dict.fromkeys(found))


class Project:
    def __init__(self, tool, base_image):
        self.name = own_name()
        self.network = f"{self.name}_default"
        self.label = f"com.docker.compose.project={self.name}"
        self.ports = dict(zip(PORT_DEFAULTS, _free_ports(len(PORT_DEFAULTS)), strict=True))
        self.namesrv = f"127.0.0.1:{self.ports['KEELMQ_PORT_NS0']}"
        self.file = COMPOSE_FILE
        self._tool = tool
        self._can_wait = "--wait" in run(*tool, "up", "--help")
        self._environment = {
            **{
                name: value for name, value in os.environ.items() if not name.startswith("COMPOSE_")
            },
            **self.ports,
            "KEELMQ_BASE_IMAGE": base_image,
        }

    def compose(self, *arguments):
        command = *self._tool, "--project-name", self.name, "--file", self.file, *arguments
        return run(*command, env=self._environment, stdin=subprocess.DEVNULL)

    def build(self):
        """One image fills the cache for all, which the classic builder would each make anew."""
        self.compose("build", "namesrv-0")
        self.compose("build")

    def up(self, *options):
        """Returns when every container is healthy."""
        if self._can_wait:
            self.compose(*options, "up", "--wait")
        else:
            self.compose(*options, "up", "--detach")
            self.wait_healthy()

    def wait_healthy(self):
        """Unlike `--wait`, it bears with a container that is unhealthy for a while."""
        eventually_blocking(self._is_healthy, 180)

    def _is_healthy(self):
        checks = {name: it["State"].get("Health") for name, it in self.containers().items()}
        unwell = {name: it for name, it in checks.items() if not it or it["Status"] != "healthy"}
        assert not unwell, json.dumps(unwell)
        return bool(checks)

    def down(self):
        self.compose("--profile", "second-group", "--profile", "kafka", "down")

    def containers(self):
        """Return what `docker inspect` says, by service."""
        ids = run("docker", "ps", "--all", "--quiet", f"--filter=label={self.label}").split()
        found = json.loads(run("docker", "inspect", *ids)) if ids else []
        labelled = (
            (container["Config"]["Labels"].get("com.docker.compose.service"), container)
            for container in found
        )
        return dict(labelled)

    def health(self):
        return {
            name: container["State"]["Health"]["Status"]
            for name, container in self.containers().items()
        }

    def run_python(self, program):
        """Run it in one more container on the cluster's network, as a user's service would."""
        return run(
            *("docker", "run", "--rm", "--interactive", f"--label={self.label}"),
            *(f"--network={self.network}", "--dns=127.0.0.1", "--entrypoint=python"),
            "--env=KEELMQ_NAMESRV=namesrv-0:9876,namesrv-1:9876",
            *(self.containers()["namesrv-0"]["Image"], "-"),
            input=program,
        )

    def close(self):
        try:
            # pytest shows this after a failure.
            print(self.compose("logs", "--no-color", "--tail=40"))
        finally:
            remove_labelled(self.label)


def _free_ports(count):
    """They lie below the ports that the kernel hands out, which any connection might take."""
    ports = []
    for port in random.sample(_PORTS, 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(str(port))
        if len(ports) == count:
            return ports
    raise AssertionError("too few ports are free")
