"""Binds the listening sockets of a daemon."""

import errno
import ipaddress
import socket
from contextlib import suppress

from keelmq.protocol.addresses import join_address, split_address
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.rpc.dial import describe_failure

_BACKLOG = 4096


def bind(
    address: str,
    *,
    beyond_loopback: bool,
    flag: str = "--listen",
    risk: str = "read and delete messages",
) -> socket.socket:
    """Take the port, so that a clash shows before any slower part of a start.

    An address that other machines can reach is refused unless `beyond_loopback` allows it.
    """
    host, port = split_address(address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        targets = [(family, target) for family, *_kind, target in found]
        ipv4 = [(family, target) for family, target in targets if family == socket.AF_INET]
        family, target = (ipv4 or targets)[0]
        ip, *_port_and_scope = target
        if not beyond_loopback and not ipaddress.ip_address(ip).is_loopback:
            raise InvalidArgument(
                f"anyone who can reach {address} could {risk}: set --auth-file, "
                "or accept that with --allow-anonymous"
            )
        # "[::]" means every address, but Python would keep IPv4 out.
        dualstack = ip == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(
            target, family=family, backlog=_BACKLOG, dualstack_ipv6=dualstack
        )
    except (OSError, UnicodeError) as error:
        in_use = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        fix = "stop what is using it, or choose another port" if in_use else f"check {flag}"
        raise InvalidArgument(
            f"cannot listen on {address}: {describe_failure(error)}; {fix}"
        ) from None
    # Accepted sockets inherit this, so a peer whose machine vanished is dropped in the end.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener


def bound_address(address: str, listener: socket.socket) -> str:
    """Return `address` with the listener's real port, which differs if port 0 was asked for."""
    host, _asked_port = split_address(address)
    _ip, port, *_scope = listener.getsockname()
    return join_address(host, port)


def reachable_address(address: str) -> str:
    """Nobody can connect to "every interface", so such a daemon goes by its host's name."""
    host, port = split_address(address)
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_unspecified:
            return join_address(socket.gethostname(), port)
    return address


def is_loopback(listener: socket.socket) -> bool:
    ip, *_port_and_scope = listener.getsockname()
    return ipaddress.ip_address(ip).is_loopback
