"""A cluster's folder: which files it starts with, and which a new host or a renewal adds.

No file in it is ever changed. `cluster.json` and each `host.json` are written last, so a folder
that has one is whole, even if the command was killed.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from keelmq.cli.commands.init import kubernetes
from keelmq.cli.commands.init.access import access_files
from keelmq.cli.commands.init.certificates import Authority
from keelmq.cli.commands.init.daemons import daemon_files
from keelmq.cli.commands.init.new_files import Files, within, write_new
from keelmq.cli.commands.init.plan import Host, Plan, check_together, parse_hosts
from keelmq.daemon.auth.auth_file import read_auth_file
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.rpc.token_file import read_token

_Model = TypeVar("_Model", bound=BaseModel)
_WHEEL = re.compile(r"keelmq-[\w.+-]+\.whl", re.ASCII)


class Written(NamedTuple):
    plan: Plan
    hosts: list[Host]  # These got a new certificate.
    files: list[str]
    expiry: datetime


class _Issuer(NamedTuple):
    """Has what the files of all hosts are made from. `shared` goes to each of them."""

    plan: Plan
    authority: Authority
    expiry: datetime
    shared: dict[str, bytes]

    def certificate(self, host: Host, number: int) -> Files:
        pem = self.authority.issue([host.name, *host.aliases, *self.plan.aliases], self.expiry)
        return {f"hosts/{host.folder_name}/certificates/{number:04}.pem": pem}

    def host(self, host: Host, wheel: Path | None) -> Files:
        files: Files = {**self.shared, **daemon_files(self.plan, host)}
        files["install"] = resources.files(__package__).joinpath("install.sh").read_bytes()
        if wheel is not None:
            extras = ["kafka"] if self.plan.gateway else []
            extras += ["archive"] if self.plan.archive and not self.plan.archive_is_folder else []
            files[wheel.name] = wheel.read_bytes()
            suffix = f"[{','.join(extras)}]" if extras else ""
            files["requirements.txt"] = f"./{wheel.name}{suffix}\n"
        files["host.json"] = host.model_dump_json(indent=2) + "\n"
        return self.certificate(host, 1) | within(f"hosts/{host.folder_name}", files)

    def secret(self, namespace: str, number: int) -> Files:
        names = kubernetes.certificate_names(namespace) + self.plan.aliases
        files = self.shared | {"host.pem": self.authority.issue(names, self.expiry)}
        return {f"secrets/{number:04}.yaml": kubernetes.secret(namespace, files)}


def create(root: Path, plan: Plan, app: list[str], days: int, wheel: Path | None) -> Written:
    if (root / "cluster.json").exists():
        raise InvalidArgument(f"{root} has a cluster: use --add or --renew, or another folder")
    if os.path.lexists(root) and (not root.is_dir() or any(root.iterdir())):
        raise InvalidArgument(f"{root} exists and is not an empty folder: name a new one")
    _check_wheel(wheel)
    authority = Authority.create()
    files = within("authority", {"ca.key": authority.key_pem, "ca.pem": authority.certificate_pem})
    files |= access_files(root, plan.namesrv, authority.certificate_pem, app)
    shared = {name: str(files[name]).encode() for name in ("auth.toml", "cluster.token")}
    shared["ca.pem"] = authority.certificate_pem
    issuer = _Issuer(plan, authority, authority.expiry_after(days), shared)
    if plan.namespace is not None:
        files |= issuer.secret(plan.namespace, 1)
    for host in plan.founders:
        files |= issuer.host(host, wheel)
    files[".gitignore"] = "*\n"
    files["cluster.json"] = plan.model_dump_json(indent=2) + "\n"
    write_new(root, files)
    return Written(plan, plan.founders, list(files), issuer.expiry)


def add(root: Path, names: str, aliases: list[str], days: int, wheel: Path | None) -> Written:
    _check_wheel(wheel)
    with _opened(root, days) as issuer:
        plan = issuer.plan
        if plan.namespace is not None:
            raise InvalidArgument("the Secret serves new pods too: raise the brokers' replicas")
        if len(plan.founders) == 1:
            raise InvalidArgument(f"{root} is for a lone broker, and --add needs a Raft group")
        known = _hosts(root)
        last_id = max(host.id for host in plan.founders + known)
        hosts = parse_hosts(names, last_id + 1, aliases)
        check_together([*plan.founders, *(it for it in known if it not in plan.founders), *hosts])
        files: Files = {}
        for host in hosts:
            files |= issuer.host(host, wheel)
        write_new(root, files)
        return Written(plan, hosts, list(files), issuer.expiry)


def renew(root: Path, days: int) -> Written:
    with _opened(root, days) as issuer:
        files: Files = {}
        hosts = _hosts(root)
        if issuer.plan.namespace is not None:
            files |= issuer.secret(issuer.plan.namespace, _next_number(root / "secrets"))
        elif not hosts:
            raise InvalidArgument(f"{root / 'hosts'} has no host's folder")
        for host in hosts:
            number = _next_number(root / "hosts" / host.folder_name / "certificates")
            files |= issuer.certificate(host, number)
        write_new(root, files)
        return Written(issuer.plan, hosts, list(files), issuer.expiry)


@contextlib.contextmanager
def _opened(root: Path, days: int) -> Iterator[_Issuer]:
    """Keep other runs out, since two at once could give two hosts one id."""
    if not (root / "cluster.json").exists():
        raise InvalidArgument(f"{root} has no cluster.json: name the folder that init wrote")
    with (root / "cluster.json").open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidArgument(f"another `keelmq init` is at work in {root}") from None
        plan = _read(root / "cluster.json", Plan)
        authority = Authority.load(
            (root / "authority/ca.key").read_bytes(), (root / "authority/ca.pem").read_bytes()
        )
        # Either file may have been edited, and a broken one must not be handed on.
        read_auth_file(root / "auth.toml")
        read_token(root / "cluster.token")
        shared = {name: (root / name).read_bytes() for name in ("auth.toml", "cluster.token")}
        shared["ca.pem"] = authority.certificate_pem
        yield _Issuer(plan, authority, authority.expiry_after(days), shared)


def _hosts(root: Path) -> list[Host]:
    hosts = (_read(path, Host) for path in root.glob("hosts/*/host.json"))
    return sorted(hosts, key=lambda host: host.id)


def _read(path: Path, model: type[_Model]) -> _Model:
    try:
        return model.model_validate_json(path.read_bytes())
    except ValidationError:
        raise InvalidArgument(f"{path} is damaged, or from a newer release") from None


def _next_number(folder: Path) -> int:
    numbers = (int(path.name[:4]) for path in folder.glob("[0-9][0-9][0-9][0-9].*"))
    return 1 + max(numbers, default=0)


def _check_wheel(wheel: Path | None) -> None:
    if wheel is not None and not _WHEEL.fullmatch(wheel.name):
        raise InvalidArgument("--wheel takes a file named keelmq-*.whl, as `pip wheel` makes it")
