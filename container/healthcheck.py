#!/usr/bin/env python
"""Exits with 0 if this container's daemon can do its part of a send.

It asks a console for its page instead, and a gateway for its Kafka API versions. The first
argument, or else the container's command, says which daemon it is. It finds the daemon's settings
as the daemon does: in flags (its own, then the container's command), in KEELMQ_* variables, and in
the config file.

It runs every few seconds in every container, so it speaks the wire protocol itself: importing the
SDK would cost far more than the check.
"""

import argparse
import json
import os
import re
import socket
import struct
import sys
from pathlib import Path

import msgpack

TIMEOUT_S = 3
DEFAULT_PORTS = {"broker": 10911, "namesrv": 9876, "console": 9880, "gateway": 9092}
SETTINGS = ("config", "listen", "tls_cert", "token_file")
CONTAINER_COMMAND = Path("/proc/1/cmdline")
KAFKA_API_VERSIONS = 18


def container_arguments():
    """Return what follows `keelmq` in the container's command, which an init may have wrapped."""
    try:
        words = os.fsdecode(CONTAINER_COMMAND.read_bytes()).split("\0")
    except OSError:
        return []
    for index, word in enumerate(words[:-1]):
        if Path(word).name == "keelmq" and words[index + 1] in DEFAULT_PORTS:
            return words[index + 1 :]
    return []


def find_settings(arguments):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in SETTINGS:
        variable = os.environ.get(f"KEELMQ_{name.upper()}", "").strip()
        parser.add_argument(f"--{name.replace('_', '-')}", default=variable)
    flags, _others = parser.parse_known_args(arguments)
    given = {name: value for name, value in vars(flags).items() if value}
    if "config" not in given:
        return given
    from keelmq.cli.daemon.config_file import read_config

    in_file = read_config(Path(given["config"]).expanduser())
    return {key.replace("-", "_").lower(): value for key, value in in_file.items()} | given


def find_token(settings):
    if token := os.environ.get("KEELMQ_TOKEN", "").strip():
        return token
    if "token_file" in settings:
        data = Path(settings["token_file"]).expanduser().read_bytes()
        return data.decode(json.detect_encoding(data)).strip()
    return None


def find_targets(settings, daemon):
    """Return the hosts and ports at which the daemon may be."""
    if "listen" not in settings:
        daemons = [daemon] if daemon else ["broker", "namesrv"]
        return [("127.0.0.1", DEFAULT_PORTS[name]) for name in daemons]
    # A gateway may have several addresses, and it opens all of them or none.
    listen = settings["listen"]
    addresses = re.findall(r"[^,;\s]+", listen) if isinstance(listen, str) else listen
    host, _colon, port = next(iter(addresses), "").rpartition(":")
    hosts = {"0.0.0.0": ["127.0.0.1"], "[::]": ["::1", "127.0.0.1"]}.get(host, [host.strip("[]")])
    return [(host, int(port)) for host in hosts]


def connect(targets, use_tls):
    failures = []
    for host, port in targets:
        try:
            connection = socket.create_connection((host, port), TIMEOUT_S)
        except OSError as error:
            failures.append(f"no answer on port {port} of {host}: {error}")
        else:
            return with_tls(connection) if use_tls else connection
    sys.exit("; ".join(failures))


def with_tls(connection):
    import ssl

    # The daemon is in this container, and its certificate names it as others see it.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context.wrap_socket(connection)


def call(stream, op, **fields):
    header = msgpack.packb({"op": op, "id": 1, **fields})
    stream.write(struct.pack(">II", len(header), 0) + header)
    stream.flush()
    while True:
        header_bytes, payload_bytes = struct.unpack(">II", stream.read(8))
        reply = msgpack.unpackb(stream.read(header_bytes))
        stream.read(payload_bytes)
        if "error" in reply:
            if reply["error"]["code"] == "unauthenticated" and not fields.get("token"):
                print("the daemon answers; set KEELMQ_TOKEN_FILE to check more than that")
                sys.exit(0)
            sys.exit(reply["error"]["message"])
        if "re" in reply:
            return reply


def check_daemon(stream, token):
    me = {"role": "client", "name": "healthcheck"}
    hello = call(stream, "hello", min_version=1, max_version=1, identity=me, token=token)
    if hello["identity"]["role"] == "namesrv":
        if not any(route["leader"] for route in call(stream, "get_routes", topics=[])["brokers"]):
            sys.exit("no leader has registered with this NameServer")
    else:
        status = call(stream, "get_status")
        if status["role"] not in ("leader", "follower") or status["leader_id"] is None:
            sys.exit(status["problem"] or f"this broker is {status['role']}, and hears no leader")


def check_console(stream):
    stream.write(b"HEAD / HTTP/1.0\r\nHost: localhost\r\n\r\n")
    stream.flush()
    status = stream.readline()
    if not status.startswith((b"HTTP/1.0 200 ", b"HTTP/1.1 200 ")):
        sys.exit(f"the console answered {status!r}")


def check_gateway(stream):
    """Kafka's protocol allows this request before a login, so it needs no token."""
    correlation_id = 1
    client_id = b"healthcheck"
    request = struct.pack(">hhih", KAFKA_API_VERSIONS, 0, correlation_id, len(client_id))
    stream.write(struct.pack(">i", len(request) + len(client_id)) + request + client_id)
    stream.flush()
    start = stream.read(10)
    if start[4:] != struct.pack(">ih", correlation_id, 0):  # The 0 means no error.
        sys.exit(f"the gateway answered {start!r}")


def main(own_arguments):
    command = container_arguments()
    daemon = next((word for word in own_arguments[:1] + command[:1] if word in DEFAULT_PORTS), None)
    try:
        settings = find_settings(command + own_arguments)
        connection = connect(find_targets(settings, daemon), "tls_cert" in settings)
        with connection, connection.makefile("rwb") as stream:
            if daemon == "console":
                check_console(stream)
            elif daemon == "gateway":
                check_gateway(stream)
            else:
                check_daemon(stream, find_token(settings))
    except (OSError, struct.error, ValueError) as error:
        sys.exit(f"the check failed: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
