"""What `keelmq init` was asked for. It is stored, so that later hosts get the same."""

import ipaddress
import re
from collections import Counter
from pathlib import PurePosixPath
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from keelmq.broker.settings import BrokerSettings
from keelmq.daemon.auth.rights import check_pattern
from keelmq.protocol.addresses import join_address
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.rpc.token_file import hide_tokens
from keelmq.protocol.text import safe_repr

BROKER_GROUP = "broker-a"
PORTS = {"namesrv": 9876, "broker": 10911, "gateway": 9092, "console": 9880}
HTTP_PORTS = {"broker": 9881, "namesrv": 9882, "gateway": 9883}

_MAX_FOUNDERS = 9
_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
# The units hide these folders from the daemons, or give each daemon its own.
_HIDDEN_FOLDERS = "/home", "/root", "/run/user", "/tmp", "/var/tmp"


class Host(BaseModel):
    """`name` is how the cluster reaches it. Its certificate has the `aliases` too."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    id: int
    name: str
    aliases: list[str]

    @property
    def folder_name(self) -> str:
        return self.name.replace(":", "_")  # scp takes what precedes a colon for a host.

    def address(self, daemon: str) -> str:
        return join_address(self.name, PORTS[daemon])


class Plan(BaseModel):
    """It has either `founders` or a Kubernetes `namespace`. Every certificate has the `aliases`."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    format: Literal[1] = 1
    founders: list[Host] = []
    namespace: str | None = None
    aliases: list[str] = []
    gateway: bool = False
    console: bool = False
    archive: str | None = None

    @property
    def namesrv(self) -> list[str]:
        if self.namespace is None:
            return [host.address("namesrv") for host in self.founders]
        pods = (f"namesrv-{number}.namesrv.{self.namespace}.svc" for number in range(2))
        return [join_address(pod, PORTS["namesrv"]) for pod in pods]

    @property
    def archive_is_folder(self) -> bool:
        return self.archive is not None and "://" not in self.archive


def as_ip(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    ip = as_ip(name)
    return name == "localhost" if ip is None else ip.is_loopback


def parse_hosts(text: str, first_id: int, aliases: list[str]) -> list[Host]:
    """Read a list of hosts, and give each the aliases that are written `HOST=NAME`."""
    names = [_check_host(name) for name in text.split(",")]
    own_aliases: dict[str, list[str]] = {name: [] for name in names}
    for entry in aliases:
        host, has_host, alias = entry.partition("=")
        if has_host:
            if _check_host(host) not in own_aliases:
                raise InvalidArgument(f"--alias names {_quoted(host)}, which is not in the list")
            own_aliases[_check_host(host)].append(_check_host(alias))
    return [
        Host(id=number, name=name, aliases=own_aliases[name])
        for number, name in enumerate(names, first_id)
    ]


def shared_aliases(aliases: list[str]) -> list[str]:
    return [_check_host(alias) for alias in aliases if "=" not in alias]


def check_founders(hosts: list[Host]) -> None:
    check_together(hosts)
    if len(hosts) == 2 or len(hosts) > _MAX_FOUNDERS:
        raise InvalidArgument(
            f"--hosts lists {len(hosts)}: give 3 to {_MAX_FOUNDERS} for a Raft group, where 3 "
            "outlast the loss of 1 and 5 the loss of 2, or give 1 for a lone broker"
        )


def check_together(hosts: list[Host]) -> None:
    for name, count in Counter(host.name for host in hosts).items():
        if count > 1:
            raise InvalidArgument(f"the cluster would have {name} twice: a host runs one broker")
    local = [host.name for host in hosts if is_loopback(host.name)]
    if 0 < len(local) < len(hosts):
        raise InvalidArgument(f"{local[0]} is a loopback address, which other hosts cannot reach")
    if hosts[-1].id > 255:
        raise InvalidArgument("the ids of a broker group end at 255")


def check_namespace(namespace: str) -> str:
    if not _LABEL.fullmatch(namespace):
        raise InvalidArgument(
            f"{_quoted(namespace)} is not a namespace: use up to 63 of a-z, 0-9 and -"
        )
    return namespace


def parse_patterns(text: str) -> list[str]:
    return list(dict.fromkeys(check_pattern(pattern.strip()) for pattern in text.split(",")))


def check_archive(archive: str) -> str:
    if "://" in archive:
        try:
            return str(BrokerSettings.model_validate({"data": ".", "archive": archive}).archive)
        except ValidationError as error:
            reason = error.errors(include_input=False)[0]["msg"].removeprefix("Value error, ")
            raise InvalidArgument(f"--archive: {reason}") from None
    folder = PurePosixPath(archive)
    # A unit names the folder, and systemd gives a meaning to most other characters.
    if not re.fullmatch(r"(/[\w.-]+)+/?", archive, re.ASCII) or ".." in folder.parts:
        raise InvalidArgument(
            "--archive: write a bucket's URL, or a folder's whole path in letters, digits and _.-"
        )
    for hidden in filter(folder.is_relative_to, _HIDDEN_FOLDERS):
        raise InvalidArgument(f"--archive: the units hide {hidden} from the broker")
    return str(folder)


def _check_host(given: str) -> str:
    name = given.strip().lower()
    if not name:
        raise InvalidArgument("a host's name is empty: write a list like mq0,mq1,mq2")
    if ip := as_ip(name[1:-1] if name[0] + name[-1] == "[]" else name):
        if ip.is_unspecified or ip.is_multicast or "%" in name:
            raise InvalidArgument(f"{_quoted(given)} is not an address at which to reach a host")
        return str(ip)
    if ":" in name:
        raise InvalidArgument(f"{_quoted(given)} is not a host: give no scheme or port")
    labels = name.split(".")
    if len(name) > 253 or not all(map(_LABEL.fullmatch, labels)) or labels[-1].isdigit():
        raise InvalidArgument(
            f"{_quoted(given)} is not a host: write an IP address, or a name of letters, digits, "
            "hyphens and dots, with commas between hosts"
        )
    return name


def _quoted(text: str) -> str:
    return safe_repr(hide_tokens(text))
