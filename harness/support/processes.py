"""The `keelmq` command as real processes. Every call here blocks, which suits async tests too."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

from support.loopback import own_host
from support.waiting import eventually_blocking

_READY = re.compile(r"^keelmq \w+ ready on (\S+).*\n", re.MULTILINE)


def _command(arguments, prelude=""):
    script = f"{prelude}\nfrom keelmq.cli.main import main\nmain()"
    return [sys.executable, "-c", script, *map(str, arguments)]


def _flags(settings):
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            yield f"--{flag}={','.join(value) if isinstance(value, list) else value}"


class Daemon:
    """One daemon across its restarts. `log` is the output of its latest run."""

    def __init__(self, processes, command, settings, prelude, env):
        self.command = command
        self.settings = settings
        self.prelude = prelude
        self.address = None
        self.process = None
        self._processes = processes
        self._env = env
        self._log_path = None

    @property
    def pid(self):
        return self.process.pid

    @property
    def data(self):
        return Path(self.settings["data"])

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def start(self, *, wait=True, prelude=None, **changes):
        """Start at its earlier address, if any. A prelude applies until another replaces it."""
        if self.address is not None and "listen" in self.settings:
            self.settings["listen"] = self.address
        self.settings |= changes
        self.prelude = self.prelude if prelude is None else prelude
        self._log_path = self._processes.new_log(self.command)
        with self._log_path.open("wb") as log:
            self.process = self._processes.spawn(
                self.command,
                *_flags(self.settings),
                prelude=self.prelude,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        if wait:
            self.wait_ready()
        return self

    def wait_ready(self):
        eventually_blocking(lambda: self.process.poll() is not None or _READY.search(self.log), 60)
        ready = _READY.search(self.log)
        assert ready, f"keelmq {self.command} exited with {self.process.returncode}:\n{self.log}"
        self.address = ready[1]

    def wait_log(self, text):
        eventually_blocking(lambda: text in self.log)

    def wait_exit(self, timeout_s=30):
        return self.process.wait(timeout_s)

    def stop(self, signal_number=signal.SIGTERM):
        """Returns the exit code."""
        self.process.send_signal(signal_number)
        self.resume()
        return self.wait_exit()

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self, **arguments):
        """Stop cleanly if it still runs, and `start` again."""
        self.stop()
        return self.start(**arguments)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def rss_bytes(self, field="VmRSS"):
        """`RssAnon` leaves out mapped files, and `VmHWM` is the peak."""
        return memory_bytes(self.pid, field)

    def open_files(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))


def memory_bytes(pid, field="VmRSS"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"^{field}:\s*(\d+) kB", status, re.MULTILINE)[1]) * 1024


class Processes:
    """Keyword arguments become flags. A `prelude` is Python that the process runs first."""

    def __init__(self, folder):
        self.folder = folder
        self.nameservers = []
        self.brokers = []
        self._children = []
        self._logs = []
        # Bound but not listening: connections are refused, and nobody else can take the port.
        self._refusing = socket.socket()
        self._refusing.bind(("127.0.0.1", 0))
        self.dead_address = f"127.0.0.1:{self._refusing.getsockname()[1]}"

    @property
    def address(self):
        """This is the address to give to `connect`. Commands get it as `KEELMQ_NAMESRV`."""
        return ",".join(daemon.address for daemon in self.nameservers)

    def daemon(self, command, *, prelude="", env=None, wait=True, **settings):
        """Start a daemon with exactly these settings."""
        return Daemon(self, command, settings, prelude, env).start(wait=wait)

    def namesrv(self, **arguments):
        self.nameservers.append(self.daemon("namesrv", **{"listen": f"{own_host()}:0"} | arguments))
        return self.nameservers[-1]

    def broker(self, **arguments):
        """Start a broker (broker-a, then broker-b, ...), and a NameServer if there is none."""
        if not self.nameservers and "namesrv" not in arguments:
            self.namesrv()
        number = len(self.brokers)
        defaults = {
            "listen": f"{own_host()}:0",
            "name": f"broker-{chr(ord('a') + number)}",
            "data": self.folder / f"broker-process-{number}",
            "namesrv": self.address,
            "auto_create_topics": True,
            "min_free_disk": 0,
        }
        self.brokers.append(self.daemon("broker", **defaults | arguments))
        return self.brokers[-1]

    def gateway(self, **arguments):
        defaults = {"listen": f"{own_host()}:0", "namesrv": self.address}
        return self.daemon("gateway", **defaults | arguments)

    def spawn(self, *arguments, prelude="", env=None, **options):
        """Start `keelmq ARGUMENTS` with pipes, and return its `Popen`."""
        return self.popen(_command(arguments, prelude), env=env, **options)

    def popen(self, command, *, env=None, **options):
        """Start any program. It and its children are killed when the test ends."""
        variables = {name: value for name, value in os.environ.items() if "KEELMQ_" not in name}
        variables.pop("PYTHONUNBUFFERED", None)  # It would hide a missing flush.
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Each process would compile everything.
        # Without a NameServer of its own, a test must not reach a developer's on the default port.
        known = [daemon.address for daemon in self.nameservers if daemon.address]
        variables["KEELMQ_NAMESRV"] = ",".join(known) or self.dead_address
        variables |= env or {}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            command,
            env={name: str(value) for name, value in variables.items() if value is not None},
            start_new_session=True,
            **{"cwd": self.folder} | pipes | options,
        )
        self._children.append(process)
        return process

    def run(self, *arguments, input=b"", check=True, timeout_s=60, **options):
        """Run `keelmq ARGUMENTS` to its end. `stdout` is bytes and `stderr` is text."""
        process = self.spawn(*arguments, **options)
        stdout, stderr = process.communicate(input, timeout_s)
        errors = stderr.decode(errors="replace")
        assert "Traceback" not in errors, errors
        assert not check or process.returncode == 0, f"exit {process.returncode}: {errors}"
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, errors)

    def fails(self, *arguments, **options):
        """Run a command that must fail without a traceback, and return what it said."""
        result = self.run(*arguments, check=False, **options)
        assert result.returncode > 0, f"exit {result.returncode}: {result.stderr}"
        return result.stderr

    def new_log(self, name):
        self._logs.append(self.folder / f"{len(self._logs)}-{name}.log")
        return self._logs[-1]

    def close(self):
        self._refusing.close()
        for process in self._children:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                with contextlib.suppress(OSError):
                    pipe.close()
        for path in self._logs:  # pytest shows these when the test has failed.
            print(f"--- {path.name}\n{path.read_text(errors='replace')[-10_000:]}")
