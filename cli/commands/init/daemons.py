"""The config files and systemd units of one host."""

import json

from keelmq.cli.commands.init.new_files import Files
from keelmq.cli.commands.init.plan import (
    BROKER_GROUP,
    HTTP_PORTS,
    PORTS,
    Host,
    Plan,
    as_ip,
    is_loopback,
)
from keelmq.protocol.addresses import join_address

_Settings = dict[str, str | int | list[str]]

_UNIT = """\
[Unit]
Description=KeelMQ {daemon}
Wants=network-online.target
# Units stop in the reverse order, so a leader hands over while this host's NameServer is up.
After=network-online.target {after}
StartLimitIntervalSec=0

[Service]
Type=exec
User=keelmq
Group=keelmq
WorkingDirectory=/etc/keelmq
{own_lines}
Restart=on-failure
RestartSec=2
LimitNOFILE=65536

# At SIGTERM a daemon finishes what is under way, and a broker flushes its log.
KillSignal=SIGTERM
KillMode=mixed
TimeoutStopSec=60

UMask=0077
NoNewPrivileges=true
CapabilityBoundingSet=
ProtectSystem=strict
ProtectHome=true
PrivateTmp=true
PrivateDevices=true
ProtectClock=true
ProtectControlGroups=true
ProtectHostname=true
ProtectKernelLogs=true
ProtectKernelModules=true
ProtectKernelTunables=true
ProtectProc=invisible
LockPersonality=true
RemoveIPC=true
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK
RestrictNamespaces=true
RestrictRealtime=true
RestrictSUIDSGID=true
SystemCallArchitectures=native
SystemCallFilter=@system-service mincore
SystemCallErrorNumber=EPERM

[Install]
WantedBy=multi-user.target
"""
_AFTER = {
    "namesrv": "nss-lookup.target",
    "broker": "remote-fs.target keelmq@namesrv.service",
    "gateway": "keelmq@namesrv.service keelmq@broker.service",
    "console": "keelmq@namesrv.service keelmq@broker.service",
}


def daemon_files(plan: Plan, host: Host) -> Files:
    files: Files = {}
    for daemon, settings in _settings(plan, host).items():
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
        heading = f"# See `keelmq {daemon} --help`. Paths start at the unit's /etc/keelmq.\n"
        files[f"{daemon}.toml"] = heading + "".join(lines)
        files[f"keelmq@{daemon}.service"] = _unit(plan, daemon)
    return files


def _settings(plan: Plan, host: Host) -> dict[str, _Settings]:
    # On the host itself its name often stands for loopback, as on Debian, where no other reaches.
    interface = host.name if as_ip(host.name) or is_loopback(host.name) else "0.0.0.0"

    def serving(daemon: str) -> _Settings:
        settings: _Settings = {"listen": join_address(interface, PORTS[daemon])}
        if daemon in HTTP_PORTS:
            settings["http_listen"] = join_address(interface, HTTP_PORTS[daemon])
        return settings | {"tls_cert": "host.pem"}

    dialing: _Settings = {"namesrv": plan.namesrv, "tls_ca": "ca.pem"}
    daemons: dict[str, _Settings] = {}
    # The other hosts' files name only the founders' NameServers.
    if host in plan.founders:
        daemons["namesrv"] = serving("namesrv") | {"auth_file": "auth.toml"}
    daemons["broker"] = {
        "name": BROKER_GROUP,
        "id": host.id,
        **_replication(plan, host),
        "advertise": [host.address("broker")],
        **serving("broker"),
        **dialing,
        "auth_file": "auth.toml",
        "token_file": "cluster.token",
    }
    if plan.archive:
        daemons["broker"]["archive"] = plan.archive
    if plan.gateway:
        daemons["gateway"] = {
            "advertise": [host.address("gateway")],
            **serving("gateway"),
            **dialing,
            "token_file": "cluster.token",
        }
    if plan.console:
        names = [host.name, *host.aliases, *plan.aliases]
        daemons["console"] = {**serving("console"), **dialing, "allowed_hosts": names}
    return daemons


def _replication(plan: Plan, host: Host) -> _Settings:
    if host not in plan.founders:
        return {"replication": "raft", "join": True}
    if len(plan.founders) == 1:
        return {}
    peers = [f"{peer.id}={peer.address('broker')}" for peer in plan.founders]
    return {"replication": "raft", "peers": peers}


def _unit(plan: Plan, daemon: str) -> str:
    start = f"ExecStart=/opt/keelmq/bin/keelmq {daemon} --config /etc/keelmq/{daemon}.toml"
    if daemon == "broker":
        lines = [
            f"{start} --data /var/lib/keelmq",
            "StateDirectory=keelmq",
            "StateDirectoryMode=0700",
            "# A bucket's credentials go in this file.",
            "EnvironmentFile=-/etc/keelmq/broker.env",
        ]
        if plan.archive_is_folder:
            lines.append(f"ReadWritePaths=-{plan.archive}")
    else:
        lines = [start, "InaccessiblePaths=-/var/lib/keelmq"]
    return _UNIT.format(daemon=daemon, after=_AFTER[daemon], own_lines="\n".join(lines))
