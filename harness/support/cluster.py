"""Real servers on real sockets, inside the test's own event loop."""

from keelmq.namesrv.server import NameServer
from keelmq.namesrv.settings import NameServerSettings
from keelmq.protocol.commands.routes import GetRoutes
from keelmq.protocol.rpc.dial import NAMESRV
from support.loopback import own_host
from support.waiting import eventually
from support.wire import dial_as


class Cluster:
    """Keyword arguments are the fields of the daemon's settings."""

    def __init__(self, folder):
        self.folder = folder
        self.nameservers = []
        self.brokers = []
        self.gateways = []
        self.credentials = None  # `Credentials.start` sets this.
        self._running = {}
        self._settings = {}

    @property
    def address(self):
        """This is the address to give to `connect`."""
        return ",".join(server.address for server in self.nameservers)

    @property
    def namesrv(self):
        return self.nameservers[0]

    @property
    def broker(self):
        return self.brokers[0]

    async def add_namesrv(self, **settings):
        server = await self._start(NameServer, NameServerSettings, settings)
        self.nameservers.append(server)
        return server

    async def add_broker(self, **settings):
        """Start a broker (broker-a, then broker-b, ...) and wait until it is routed to."""
        from keelmq.broker.server import Broker
        from keelmq.broker.settings import BrokerSettings

        number = len(self.brokers)
        defaults = {
            "name": f"broker-{chr(ord('a') + number)}",
            "data": self.folder / f"broker-{number}",
            "namesrv": self.address,
            "auto_create_topics": True,
            "min_free_disk": 0,
        }
        broker = await self._start(Broker, BrokerSettings, defaults | settings)
        self.brokers.append(broker)
        await self._wait_registered(broker)
        return broker

    async def add_gateway(self, **settings):
        from keelmq.gateway.server import Gateway
        from keelmq.gateway.settings import GatewaySettings

        settings = {"namesrv": self.address} | settings
        self.gateways.append(await self._start(Gateway, GatewaySettings, settings))
        return self.gateways[-1]

    def settings_of(self, server):
        return self._settings[server]

    async def stop(self, server):
        if self._running.pop(server, False):
            await server.stop()

    async def restart(self, server, **changes):
        """Stop a server if it runs, and return a new one at its address and on its data."""
        await self.stop(server)
        old = self._settings[server]
        settings = dict(old) | {"listen": server.address} | changes
        new = await self._start(type(server), type(old), settings)
        servers = next(it for it in (self.nameservers, self.brokers, self.gateways) if server in it)
        servers[servers.index(server)] = new
        if servers is self.brokers:
            await self._wait_registered(new)
        return new

    async def routes(self, *topics, namesrv=None, cluster=None):
        """Return what a NameServer answers right now."""
        connection = await dial_as(self.credentials, (namesrv or self.namesrv).address, NAMESRV)
        try:
            request = GetRoutes(topics=list(topics), cluster=cluster)
            return await connection.call(request, timeout_s=20)
        finally:
            connection.close()

    async def close(self):
        for server in reversed(list(self._running)):
            await self.stop(server)

    async def _start(self, server_class, settings_class, values):
        settings = settings_class(**{"listen": f"{own_host()}:0"} | values)
        server = server_class(settings)
        await server.start()
        self._settings[server] = settings
        self._running[server] = True
        return server

    async def _wait_registered(self, broker):
        settings = self._settings[broker]
        wanted = settings.cluster, settings.name, settings.id

        async def is_registered():
            for namesrv in self.nameservers:
                if namesrv in self._running and namesrv.address in settings.namesrv:
                    routes = (await self.routes(namesrv=namesrv, cluster=settings.cluster)).brokers
                    assert wanted in [(at.cluster, at.name, at.broker_id) for at in routes]
            return True

        await eventually(is_registered)
