"""The RPC server. It accepts connections up to a cap, answers their hello and ticks them."""

import asyncio
import logging
import os
import socket
from functools import partial

from keelmq.daemon.acceptor import Acceptor, open_transport, wait_readable
from keelmq.daemon.auth.authorizer import Authorizer
from keelmq.daemon.auth.rights import ALL_RIGHTS, Rights
from keelmq.daemon.connection import AcceptedConnection
from keelmq.daemon.fair_queue import FairQueue
from keelmq.daemon.listener import bind, bound_address, is_loopback
from keelmq.daemon.memory import MemoryBudget
from keelmq.daemon.metrics.counters import CountedCall, RequestStats
from keelmq.daemon.settings import ListenerSettings
from keelmq.daemon.shares import ConnectionShares
from keelmq.daemon.tls import certificate_from
from keelmq.protocol.commands.link import Hello, Identity
from keelmq.protocol.errors import Busy, KeelError, ProtocolError, UnsupportedVersion
from keelmq.protocol.features import FEATURES
from keelmq.protocol.rpc.connection import (
    HELLO_TICKS,
    TICK_S,
    Call,
    CallFactory,
    Connection,
    Handlers,
)
from keelmq.protocol.version import OLDEST_WIRE_VERSION, WIRE_VERSION

log = logging.getLogger("keelmq.access")

DEFAULT_MAX_CONNECTIONS = 10_000
# These come on top of the cap. They are for other brokers, which clients must not crowd out, and
# for connections that have yet to say hello.
_SPARE_CONNECTIONS = 64
_DESCRIPTORS_FOR_FILES = 320 + _SPARE_CONNECTIONS
_FEWEST_CONNECTIONS = 16

_MAX_HANDSHAKES = 128
# Honest clients finish within this even in a crowd. Slower handshakes make way for newcomers.
_HANDSHAKE_GRACE_S = 0.5
_TLS_FIRST_BYTE = b"\x16"


def rights_of(call: Call) -> Rights:
    """Return what the caller's token allows, or `ALL_RIGHTS` on a server without tokens."""
    assert isinstance(call.connection, AcceptedConnection)
    return call.connection.rights


class Server:
    """Owns a daemon's RPC port and the connections to it.

    It takes the port when it is made, and accepts from `start` until `close`. A connection is
    served only after a hello with a common wire version and, if there is an auth file, a known
    token. Neither clients nor peers that never say hello can keep a broker out. Brokers also have
    a fair queue of their own, and so a slice of every turn.
    """

    def __init__(
        self,
        address: str,
        identity: Identity,
        max_connections: int = DEFAULT_MAX_CONNECTIONS,
        access: ListenerSettings | None = None,
    ) -> None:
        access = access or ListenerSettings()
        self.certificate = certificate_from(access.tls_cert, access.tls_key)
        self.authorizer = Authorizer(access.auth_file) if access.auth_file else None
        self._listener = bind(
            address, beyond_loopback=bool(self.authorizer or access.allow_anonymous)
        )
        if self.authorizer and not self.certificate and not is_loopback(self._listener):
            log.warning("tokens reach %s in the clear: set --tls-cert and --tls-key", address)
        self.address = bound_address(address, self._listener)
        self.identity = identity
        self.max_connections = min(
            max_connections, connections_allowed(_MAX_HANDSHAKES if self.certificate else 0)
        )
        self.connections: set[Connection] = set()
        self.request_stats: RequestStats | None = None
        self._awaiting_hello: dict[Connection, None] = {}  # The oldest is first.
        self._clients_queue = FairQueue()
        self._brokers_queue = FairQueue()
        self._budget = MemoryBudget()
        self._shares = ConnectionShares(self.max_connections)
        self._call_factory: CallFactory = Call
        self._handlers: Handlers = {}
        self._acceptor: Acceptor | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def start(self, handlers: Handlers) -> None:
        self._handlers = handlers
        self._acceptor = Acceptor(
            self._listener, self._open, limit=_MAX_HANDSHAKES, grace_s=_HANDSHAKE_GRACE_S
        )
        self._tick()

    def count_requests(self) -> None:
        """Start to keep `request_stats`. A daemon that serves no metrics does not pay for them."""
        self.request_stats = RequestStats()
        self._call_factory = partial(CountedCall, self.request_stats)
        for connection in self.connections:
            connection.call_factory = self._call_factory

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._acceptor is not None:
            self._acceptor.close()
        self._listener.close()
        for connection in list(self.connections):
            connection.close()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)
        if self.authorizer:
            self.authorizer.tick()
        if self.certificate:
            self.certificate.tick()
        for connection in list(self.connections):
            connection.tick()

    async def _open(self, accepted: socket.socket) -> None:
        """Make a connection of the socket. The acceptor bounds only this, and `_add` the rest."""
        if self.certificate is None:
            await open_transport(accepted, self._new_connection(), None)
            return
        async with asyncio.timeout(HELLO_TICKS * TICK_S):
            if await _peek_first_byte(accepted) == _TLS_FIRST_BYTE:
                await open_transport(accepted, self._new_connection(), self.certificate)
            else:
                await open_transport(accepted, _TlsRequired(), None)

    def _new_connection(self) -> Connection:
        return AcceptedConnection(
            {Hello: self._hello}, self._clients_queue, self._budget, self._add
        )

    def _add(self, connection: Connection) -> None:
        """When full, drop the connection that has waited longest to say hello, or else this one."""
        if len(self.connections) >= self.max_connections + _SPARE_CONNECTIONS:
            dropped = next(iter(self._awaiting_hello), connection)
            dropped.refuse(self._busy())
            self._remove(dropped)
        if connection.error is None:
            connection.call_factory = self._call_factory
            self.connections.add(connection)
            self._awaiting_hello[connection] = None
            connection.on_close(partial(self._remove, connection))

    def _remove(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self._awaiting_hello.pop(connection, None)

    def _busy(self) -> Busy:
        return Busy(
            f"the server is at its {self.max_connections} connections: raise its "
            "--max-connections, and its limit on open files"
        )

    def _hello(self, call: Call, hello: Hello) -> Hello.Reply:
        connection = call.connection
        assert isinstance(connection, AcceptedConnection)
        version = _common_version(hello)
        try:
            rights = self._admit(connection, hello)
        except KeelError as error:
            call.fail(error)
            connection.close(error)  # Each guess at a token thus costs a connection.
            raise
        self._awaiting_hello.pop(connection, None)
        connection.complete_hello(hello.identity, version, hello.features)
        connection.rights = rights
        connection.handlers = self._handlers
        return Hello.Reply(version=version, identity=self.identity, features=sorted(FEATURES))

    def _admit(self, connection: AcceptedConnection, hello: Hello) -> Rights:
        """Check the token, and then the cap, which does not apply to brokers."""
        if self.authorizer:
            rights = self.authorizer.admit(connection, hello.token)
            is_broker = rights.cluster
        else:
            rights = ALL_RIGHTS
            is_broker = hello.identity.role == "broker"
        if is_broker:
            connection.serve_as_broker(self._brokers_queue)
            return rights
        if len(self.connections) - len(self._awaiting_hello) >= self.max_connections:
            self._make_room_for(connection, hello.identity.name)
        self._shares.add(connection, hello.identity.name)
        return rights

    def _make_room_for(self, newcomer: AcceptedConnection, client_id: str) -> None:
        surplus = self._shares.choose_surplus(newcomer, client_id)
        if surplus is None:
            raise self._busy()
        surplus.refuse(
            Busy(
                f"the server is at its {self.max_connections} connections, and this client has "
                "more of them than any other: close the producers and consumers that it has "
                "finished with"
            )
        )
        self._remove(surplus)


class _TlsRequired(Connection):
    """Tells a peer that has begun without TLS why it gets no further."""

    def __init__(self) -> None:
        super().__init__({}, address="a peer without TLS")

    def buffer_updated(self, nbytes: int) -> None:
        self.refuse(ProtocolError("this server speaks only TLS: connect with tls=, or KEELMQ_TLS"))


async def _peek_first_byte(accepted: socket.socket) -> bytes:
    """If this fails or is cancelled, it closes the socket, which no transport owns yet."""
    try:
        await wait_readable(accepted)
        if first := accepted.recv(1, socket.MSG_PEEK):
            return first
        raise ConnectionResetError
    except BaseException:
        accepted.close()
        raise


def _common_version(hello: Hello) -> int:
    version = min(hello.max_version, WIRE_VERSION)
    if version < max(hello.min_version, OLDEST_WIRE_VERSION):
        raise UnsupportedVersion(
            f"the peer speaks wire versions {hello.min_version} to {hello.max_version} and "
            f"this server {OLDEST_WIRE_VERSION} to {WIRE_VERSION}: upgrade the older one"
        )
    return version


def connections_allowed(handshakes: int) -> int:
    """Clients must not take the descriptors that a broker needs for its files."""
    try:
        return max(
            _FEWEST_CONNECTIONS, os.sysconf("SC_OPEN_MAX") - _DESCRIPTORS_FOR_FILES - handshakes
        )
    except (AttributeError, ValueError):  # Windows has no such limit to read.
        return DEFAULT_MAX_CONNECTIONS
