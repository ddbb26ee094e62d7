"""A real S3 server on loopback, and a proxy that makes it misbehave.

Every client gets an endpoint, a region and keys, and none of the user's own variables. Without
keys, it would ask the machine's metadata service for some.
"""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import SystemRandom

from obstore.exceptions import BaseError
from obstore.store import S3Store

from support.waiting import eventually_blocking

BUCKET = "keelmq-tests"
KEY_ID = "MADEUPKEYID0123"
SECRET = "made-up-secret-4567"
WEED = shutil.which("weed", path=Path(__file__).parents[2] / "build/s3/bin") or shutil.which("weed")
NO_WEED = "SeaweedFS is not installed: run .ci/install-s3"

_FOREIGN = re.compile(r"(AWS|GOOGLE|AZURE|MSI|IDENTITY|WEED|S3)_|SERVICE_ACCOUNT|.*_PROXY$", re.I)
_HOST = "127.0.0.1"  # SeaweedFS binds this too, whatever other host it is given.
_ADMIN = {"key_id": "MADEUPADMIN", "secret": "made-up-admin-secret"}
_SERVICES = "master", "volume", "filer", "s3"


def _without_foreign_variables():
    return dict.fromkeys(filter(_FOREIGN.match, os.environ))


def client_variables(address, key_id=KEY_ID, secret=SECRET):
    """This is an `env` for `Processes`, in which None unsets a variable."""
    return _without_foreign_variables() | {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": key_id,
        "AWS_SECRET_ACCESS_KEY": secret,
    }


@contextlib.contextmanager
def as_client_of(address, **keys):
    """Give this process those variables, while it makes a client."""
    before = dict(os.environ)
    try:
        for name, value in client_variables(address, **keys).items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _free_ports(count):
    """They are below those that the system hands out, so they stay free for a restart."""
    ports = []
    candidates = iter(SystemRandom().sample(range(12_000, 32_000), 1000))
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.create_server((_HOST, next(candidates))) as free:
            ports.append(free.getsockname()[1])
    return ports


def _user(key_id, secret, *actions):
    keys = [{"accessKey": key_id, "secretKey": secret}]
    return {"name": key_id.lower(), "credentials": keys, "actions": actions}


class S3Server:
    """One SeaweedFS process, across its restarts. It checks signatures, and has `BUCKET`."""

    def __init__(self, processes):
        assert WEED, NO_WEED
        self.process = None
        self._processes = processes
        self.folder = processes.folder / "s3"
        self.folder.mkdir()
        names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.address = f"{_HOST}:{self._ports['s3.port']}"
        users = [_user(KEY_ID, SECRET, "Read", "List", "Write"), _user(*_ADMIN.values(), "Admin")]
        (self.folder / "users.json").write_text(json.dumps({"identities": users}))
        self.start()

    def start(self):
        # With its old state, the master would wait 20 s for an election. It learns all anew.
        shutil.rmtree(self.folder / f"m{self._ports['master.port']}", ignore_errors=True)
        flags = self._ports | {
            "dir": ".",
            "ip": _HOST,
            "ip.bind": _HOST,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.preStopSeconds": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "users.json",
            "s3.iam": "false",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        with (self.folder / "log").open("ab") as log:
            self.process = self._processes.popen(
                [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())],
                # Otherwise it makes seven volumes at once, and a young master pauses between them.
                env=_without_foreign_variables() | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": 1},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        eventually_blocking(lambda: self.process.poll() is not None or self._takes_objects(), 60)
        assert self.process.poll() is None, (self.folder / "log").read_text()[-4000:]

    def kill(self):
        self.process.kill()
        self.process.wait()
        for service in _SERVICES:  # No flag moves these.
            port = self._ports[f"{service}.port.grpc"]
            Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        self.kill()

    def store(self, prefix=None, timeout="20s"):
        """Return an admin's client."""
        with as_client_of(self.address, **_ADMIN):
            return S3Store(
                BUCKET,
                prefix=prefix,
                client_options={"allow_http": True, "timeout": timeout},
                retry_config={"max_retries": 0},
            )

    def names(self, prefix):
        return sorted(each["path"] for each in self.store(prefix).list().collect())

    def objects(self, prefix):
        """List the names that hold messages."""
        return [name for name in self.names(prefix) if name.count("/") == 3]

    def _takes_objects(self):
        try:
            socket.create_connection((_HOST, self._ports["s3.port"])).close()
            store = self.store(timeout="2s")
            # An admin's first PUT makes the bucket. A new master then takes no other for 15 s.
            for _ in range(2):
                store.put("ready", bytes(4096))
            return len(store.get("ready").bytes()) == 4096
        except (BaseError, OSError):
            return False


class S3Proxy(ThreadingHTTPServer):
    """Passes requests on with their signatures, unless `faults` names one for their method.

    busy    answers 503
    cut     sends half of the body, and hangs up
    hang    says nothing until `heal`, and hangs up
    forget  answers 200, and passes nothing on
    """

    def __init__(self, target, port=None):
        super().__init__((_HOST, port or _free_ports(1)[0]), _Relay)
        self.address = f"{_HOST}:{self.server_port}"
        self.target = target
        self.faults = {}
        self.injected = Counter()
        self.healed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def inject(self, fault, *methods):
        self.healed.clear()
        self.faults = dict.fromkeys(methods, fault)

    def heal(self):
        self.faults = {}
        self.healed.set()

    def close(self):
        self.heal()
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    def _relay(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = proxy.faults.get(self.command)
        proxy.injected[fault] += 1
        if fault == "hang":
            proxy.healed.wait(120)
        elif fault == "forget":
            self._answer(200, {"ETag": '"0"'}, b"")
        elif fault == "busy":
            # S3's own errors may quote the key's id, too.
            text = f"<Error><Code>SlowDown</Code><AWSAccessKeyId>{KEY_ID}</AWSAccessKeyId></Error>"
            self._answer(503, {}, text.encode())
        else:
            with contextlib.closing(http.client.HTTPConnection(proxy.target, timeout=20)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                reply = server.getresponse()
                self._answer(reply.status, reply.headers, reply.read(), is_cut=fault == "cut")

    do_GET = do_PUT = do_POST = do_DELETE = _relay

    def _answer(self, status, headers, body, *, is_cut=False):
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if is_cut else body)
