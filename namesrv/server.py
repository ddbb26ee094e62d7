"""The NameServer: puts the route table on the network, and tells clients when it changes."""

import asyncio
import itertools
import logging
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any, NoReturn

from keelmq.daemon.metrics.serving import serve_http
from keelmq.daemon.server import Server, rights_of
from keelmq.namesrv.gateways import GatewayTable
from keelmq.namesrv.metrics import NameServerMetrics
from keelmq.namesrv.settings import NameServerSettings
from keelmq.namesrv.table import Contested, RouteTable
from keelmq.protocol.commands.gateways import AnnounceGateway
from keelmq.protocol.commands.link import Ping
from keelmq.protocol.commands.routes import (
    ForgetBrokerGroup,
    GetRouteChanges,
    GetRoutes,
    Heartbeat,
    RegisterTopics,
    RoutesChanged,
)
from keelmq.protocol.errors import KeelError
from keelmq.protocol.rpc.connection import Call, Connection
from keelmq.protocol.rpc.dial import NAMESRV

log = logging.getLogger("keelmq.namesrv")

_TICKS_PER_TIMEOUT = 40
# A broker that starts waits only 0.5 s for a NameServer once another has accepted it.
_HOLDER_TIMEOUT_S = 0.4


class NameServer:
    """Owns the route table, the list of gateways, and the connections of brokers and clients.

    A lookup subscribes its connection to one notice, which is sent at the next change. So a client
    that stops reading piles up nothing.
    """

    def __init__(self, settings: NameServerSettings) -> None:
        self.settings = settings
        self.address = settings.listen  # This has the real port once the server has started.
        self.http_address: str | None = None
        self._http = AsyncExitStack()
        self._table = RouteTable(_TICKS_PER_TIMEOUT)
        self._gateways = GatewayTable(_TICKS_PER_TIMEOUT)
        self._announced_revision = self._table.revision
        self._next_ids = itertools.count()
        self._connection_ids: dict[Connection, int] = {}
        self._subscribers: set[Connection] = set()
        self._server: Server | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def start(self) -> None:
        settings = self.settings
        self._server = Server(settings.listen, NAMESRV, settings.max_connections, settings)
        self.address = self._server.address
        self.metrics = NameServerMetrics(self._server, self._table)
        try:
            self.http_address = await serve_http(
                settings.http_listen,
                [self.metrics],
                self._http,
                allow_anonymous=settings.allow_anonymous,
            )
        except BaseException:
            await self.stop()
            raise
        await self._server.start(
            {
                Heartbeat: self._heartbeat,
                RegisterTopics: self._register_topics,
                GetRoutes: self._get_routes,
                GetRouteChanges: self._get_route_changes,
                ForgetBrokerGroup: self._forget,
                AnnounceGateway: self._announce_gateway,
            }
        )
        self._tick()

    async def stop(self) -> None:
        await self._http.aclose()
        if self._timer is not None:
            self._timer.cancel()
        if self._server is not None:
            self._server.close()
            self._server = None
            await asyncio.sleep(0)  # The loop closes the sockets on its next turn.

    def _heartbeat(
        self, call: Call, heartbeat: Heartbeat
    ) -> Heartbeat.Reply | Coroutine[Any, Any, NoReturn]:
        connection_id = self._connection_id(call.connection)
        is_new = self._table.broker_on(connection_id) is None
        try:
            send_topics = self._table.heartbeat(connection_id, heartbeat)
        except Contested as contest:
            return self._ask_holder(contest)
        if is_new:
            addresses = ", ".join(heartbeat.broker.addresses)
            log.info("registered %s at %s", self._table.broker_on(connection_id), addresses)
        self._announce()
        record = self._table.record_of(heartbeat.broker.cluster)
        return Heartbeat.Reply(
            send_topics=send_topics,
            topics_digest=self._table.topics_digest_on(connection_id),
            cluster_id=record.cluster_id,
            replaced_id=record.replaced_id,
            members=list(record.members.values()),
            catalog_versions=record.catalog_versions,
        )

    async def _ask_holder(self, contest: Contested) -> NoReturn:
        """Refuse a copy at once. If it waited, it would take over when the original next stops."""
        for connection, connection_id in self._connection_ids.items():
            if connection_id == contest.holder_connection_id:
                try:
                    await connection.call(Ping(), timeout_s=_HOLDER_TIMEOUT_S)
                except KeelError:
                    break
                raise contest.refusal
        raise contest

    def _forget(self, call: Call, request: ForgetBrokerGroup) -> ForgetBrokerGroup.Reply:
        known = self._table.forget(request.cluster, request.name)
        if known:
            log.warning("forgot broker group %r, as an operator asked", request.name)
        self._announce()
        return ForgetBrokerGroup.Reply(known=known)

    def _announce_gateway(self, call: Call, request: AnnounceGateway) -> AnnounceGateway.Reply:
        cluster = request.cluster or self._table.default_cluster
        listed = self._gateways.announce(
            self._connection_id(call.connection), cluster, request.addresses
        )
        return AnnounceGateway.Reply(gateways=listed)

    def _register_topics(self, call: Call, page: RegisterTopics) -> RegisterTopics.Reply:
        self._table.register_topics(self._connection_id(call.connection), page)
        self._announce()
        return RegisterTopics.Reply()

    def _get_routes(self, call: Call, request: GetRoutes) -> GetRoutes.Reply:
        self._subscribe(call.connection)
        reply = self._table.lookup(request.topics, request.cluster)
        reply.revision = self._table.revision
        rights = rights_of(call)
        reply.topics = [layout for layout in reply.topics if rights.sees_topic(layout.name)]
        return reply

    def _get_route_changes(self, call: Call, request: GetRouteChanges) -> GetRouteChanges.Reply:
        self._subscribe(call.connection)
        names = self._table.topics_changed_since(request.after, request.cluster)
        visible = names and list(filter(rights_of(call).sees_topic, names))
        return GetRouteChanges.Reply(revision=self._table.revision, topics=visible)

    def _subscribe(self, connection: Connection) -> None:
        self._connection_id(connection)  # This arranges to unsubscribe it when it closes.
        self._subscribers.add(connection)

    def _connection_id(self, connection: Connection) -> int:
        if connection not in self._connection_ids:
            self._connection_ids[connection] = next(self._next_ids)
            connection.on_close(lambda: self._closed(connection))
        return self._connection_ids[connection]

    def _closed(self, connection: Connection) -> None:
        self._subscribers.discard(connection)
        connection_id = self._connection_ids.pop(connection)
        self._gateways.disconnect(connection_id)
        broker = self._table.disconnect(connection_id)
        if broker is not None and self._server is not None:
            log.info("removed %s: its connection closed", broker)
            self._announce()

    def _tick(self) -> None:
        timeout_s = self.settings.broker_timeout
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(timeout_s / _TICKS_PER_TIMEOUT, self._tick)
        self._gateways.tick()
        for broker in self._table.tick():
            log.warning("removed %s: it was silent for %g s", broker, timeout_s)
        self._announce()

    def _announce(self) -> None:
        if self._announced_revision != self._table.revision:
            self._announced_revision = self._table.revision
            subscribers = self._subscribers
            self._subscribers = set()
            for connection in subscribers:
                connection.notify(RoutesChanged())
