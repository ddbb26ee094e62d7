"""The gateway's ports, and the connections to them."""

import asyncio
import logging
import socket
from contextlib import ExitStack
from functools import partial

from keelmq.client._aio import Tasks
from keelmq.daemon.acceptor import Acceptor
from keelmq.daemon.auth.authorizer import Authorizer
from keelmq.daemon.listener import bind, bound_address, is_loopback
from keelmq.daemon.metrics.counters import RequestStats
from keelmq.daemon.server import connections_allowed
from keelmq.daemon.tls import certificate_from
from keelmq.gateway.client_socket import ClientSocket
from keelmq.gateway.connection import KafkaConnection
from keelmq.gateway.session import Shared
from keelmq.gateway.settings import GatewaySettings
from keelmq.protocol.commands.link import Identity
from keelmq.protocol.errors import Busy, KeelError

log = logging.getLogger("keelmq.gateway")

_MAX_HANDSHAKES = 128
_HANDSHAKE_GRACE_S = 0.5
_HANDSHAKE_S = 10.0
_FINISH_S = 2.0
_MAX_REPORTS_PER_TICK = 5


class Listeners:
    """Owns the listening sockets and the connections. It takes the ports when it is made.

    When it is full, a newcomer takes the place of the oldest connection that has not been admitted.
    """

    identity = Identity(role="gateway")
    authorizer: Authorizer | None = None  # The cluster checks tokens.

    def __init__(self, settings: GatewaySettings) -> None:
        self.certificate = certificate_from(settings.tls_cert, settings.tls_key)
        with ExitStack() as bound:
            self._sockets = [
                bound.enter_context(bind(address, beyond_loopback=True))
                for address in settings.listen
            ]
            bound.pop_all()
        self.addresses = list(map(bound_address, settings.listen, self._sockets))
        self.is_loopback = all(map(is_loopback, self._sockets))
        # A consumer's connection needs one of its own to the brokers.
        descriptors = connections_allowed(_MAX_HANDSHAKES)
        self.max_connections = min(settings.max_connections, descriptors // 2)
        self.connections: dict[KafkaConnection, asyncio.Task[None]] = {}  # The oldest is first.
        self.request_stats: RequestStats | None = None
        self._stats = RequestStats()
        self._acceptors: list[Acceptor] = []
        self._tasks = Tasks()
        self._reports = 0

    def count_requests(self) -> None:
        self.request_stats = self._stats

    def start(self, shared: Shared) -> None:
        self._acceptors = [
            Acceptor(
                listener,
                partial(self._open, shared, index),
                limit=_MAX_HANDSHAKES,
                grace_s=_HANDSHAKE_GRACE_S,
            )
            for index, listener in enumerate(self._sockets)
        ]

    def tick(self) -> None:
        self._reports = 0
        if self.certificate:
            self.certificate.tick()
        for connection, task in self.connections.items():
            if connection.is_idle_for_too_long:
                task.cancel()

    async def close(self) -> None:
        for acceptor in self._acceptors:
            await acceptor.aclose()
        for listener in self._sockets:
            listener.close()
        finishing = [self._tasks.spawn(each.finish_produces()) for each in self.connections]
        if finishing:
            await asyncio.wait(finishing, timeout=_FINISH_S)
        self._tasks.cancel()
        await self._tasks.ended()

    async def _open(self, shared: Shared, listener: int, accepted: socket.socket) -> None:
        async with asyncio.timeout(_HANDSHAKE_S):
            client = await ClientSocket.open(accepted, self.certificate, shared.budget)
        if len(self.connections) >= self.max_connections:
            shared.stats.refused_connections += 1
            stranger = next((each for each in self.connections if not each.is_admitted), None)
            if stranger is None:
                cause = f"the gateway is at its {self.max_connections} connections"
                self._report(client.address, Busy(f"{cause}: raise --max-connections"))
                client.close()
                return
            self.connections.pop(stranger).cancel()
        connection = KafkaConnection(client, listener, shared, self._stats, self._report)
        task = self.connections[connection] = self._tasks.spawn(connection.serve())
        task.add_done_callback(partial(self._closed, connection, client))

    def _closed(self, connection: KafkaConnection, client: ClientSocket, _task: object) -> None:
        self.connections.pop(connection, None)
        client.close()  # A task that is cancelled before it begins does not.

    def _report(self, address: str, error: KeelError) -> None:
        """Kafka's protocol cannot tell a client why it is closed, so the log must."""
        self._reports += 1
        if self._reports <= _MAX_REPORTS_PER_TICK:
            log.warning("closed the connection with %s: %s", address, error)
