"""The gateways of a cluster, which Kafka's clients know as its brokers."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from keelmq.client._aio import Notifier, Tasks
from keelmq.client._config import Bootstrap
from keelmq.protocol.addresses import split_address
from keelmq.protocol.commands.gateways import AnnounceGateway
from keelmq.protocol.commands.link import Hello, Identity
from keelmq.protocol.errors import KeelError, PermissionDenied, Unauthenticated, UnsupportedVersion
from keelmq.protocol.packing import digest
from keelmq.protocol.rpc.dial import NAMESRV, dial
from keelmq.protocol.rpc.retry import Retrier
from keelmq.protocol.rpc.token_file import read_token

log = logging.getLogger("keelmq.gateway")

# Clients of a gateway that has died wait this long before another knows it.
_ANNOUNCE_EVERY_S = 0.2
_ANSWER_TIMEOUT_S = 3.0
# Without NameServers it trusts their last word this long, and then serves everything itself.
_REMEMBER_S = 10.0
_REDIAL_S = 1.0
# A NameServer that has restarted lists each gateway only once that has dialled it again.
_RETURN_S = 2 * _REDIAL_S


class Node(NamedTuple):
    """A gateway. Its id follows from its addresses, and so outlasts a restart."""

    id: int
    addresses: tuple[str, ...]

    @classmethod
    def at(cls, addresses: list[str]) -> "Node":
        return cls(digest(addresses) >> 32, tuple(addresses))

    def host_and_port(self, listener: int) -> tuple[str, int]:
        """Tell how a client that came by this listener of some gateway reaches this one."""
        return split_address(self.addresses[min(listener, len(self.addresses) - 1)])


class Directory:
    """Owns the list of gateways, which always has this one, and keeps it at every NameServer.

    Gateways with the same list agree on who serves what, by rendezvous hashing. They may disagree
    for a moment. That does no harm: any gateway serves any partition, and brokers fence groups.
    """

    def __init__(
        self,
        bootstrap: Bootstrap,
        tls: ssl.SSLContext | None,
        token_file: Path | None,
        addresses: list[str],
    ) -> None:
        self.me = Node.at(addresses)
        self.nodes = [self.me]
        self.on_change: Callable[[], object] = lambda: None
        self._bootstrap = bootstrap
        self._tls = tls
        self._token_file = token_file
        self._answers: dict[str, set[Node]] = {}  # by NameServer
        self._answered_at = 0.0
        self._failures: dict[str, KeelError] = {}
        self._attempt_ended = Notifier()
        self._tasks = Tasks()
        self._hello()  # A bad token file must stop the start.

    async def start(self) -> None:
        """Return once each NameServer has been tried, or one has listed this gateway."""
        for address in self._bootstrap.addresses:
            self._tasks.spawn(self._follow(address))
        while not self._answers and len(self._failures) < len(self._bootstrap.addresses):
            await self._attempt_ended.wait()
        for error in () if self._answers else self._failures.values():
            is_refused = isinstance(error, PermissionDenied) and self._token_file
            if is_refused or isinstance(error, UnsupportedVersion):
                raise error

    @property
    def problem(self) -> str | None:
        """A NameServer that refuses the gateway's own token still serves its clients."""
        is_in_reach = self._answers or any(
            isinstance(error, PermissionDenied) for error in self._failures.values()
        )
        return None if is_in_reach else "no NameServer answers"

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.ended()

    def ranked(self, name: str) -> list[Node]:
        """Order the gateways for a group or a topic. Others' coming and going keeps the order."""
        if len(self.nodes) == 1:
            return self.nodes
        return sorted(self.nodes, key=lambda node: digest((node.id, name)))

    def coordinator_of(self, group: str) -> Node:
        return self.ranked(group)[0]

    def _hello(self) -> Hello:
        """The file is read each time, so that the token can change without a restart."""
        token = read_token(self._token_file) if self._token_file else None
        return Hello(identity=Identity(role="client", name="gateway"), token=token)

    async def _follow(self, address: str) -> None:
        retrier = Retrier(
            log, f"not listed at {address}", f"listed at {address}", longest_s=_REDIAL_S
        )
        while True:
            try:
                await self._stay_listed(address, retrier)
            except KeelError as error:
                self._failures[address] = error
                self._answers.pop(address, None)
                self._update()
                if isinstance(error, Unauthenticated) and not self._token_file:
                    log.warning("without --token-file, this gateway works apart from any others")
                    return
                await retrier.failed(error)

    async def _stay_listed(self, address: str, retrier: Retrier) -> None:
        request = AnnounceGateway(cluster=self._bootstrap.cluster, addresses=[*self.me.addresses])
        connection = await dial(address, self._hello(), NAMESRV, tls=self._tls)
        awaited = set(self.nodes)
        awaited_until = monotonic() + _RETURN_S
        try:
            while True:
                reply = await connection.call(request, timeout_s=_ANSWER_TIMEOUT_S)
                listed = set(map(Node.at, reply.gateways))
                awaited = awaited - listed if monotonic() < awaited_until else set()
                self._answers[address] = listed | awaited
                self._answered_at = monotonic()
                self._update()
                retrier.ok()
                await asyncio.sleep(_ANNOUNCE_EVERY_S)
        finally:
            connection.close()

    def _update(self) -> None:
        self._attempt_ended.notify()
        if not self._answers and monotonic() < self._answered_at + _REMEMBER_S:
            return
        nodes = sorted({self.me}.union(*self._answers.values()))
        if nodes != self.nodes:
            self.nodes = nodes
            log.info("the gateways are %s", ", ".join(node.addresses[0] for node in nodes))
            self.on_change()
