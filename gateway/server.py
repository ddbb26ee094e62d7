"""The gateway as a service: what it starts, in which order, and who may reach it."""

import asyncio
import logging
from contextlib import AsyncExitStack
from itertools import count
from time import monotonic

from keelmq.client._config import Bootstrap
from keelmq.daemon.listener import reachable_address
from keelmq.daemon.memory import MemoryBudget
from keelmq.daemon.metrics.scrape import Scrape
from keelmq.daemon.metrics.serving import serve_http
from keelmq.gateway import metrics
from keelmq.gateway.directory import Directory
from keelmq.gateway.groups.coordinator import TICK_MS, Coordinator
from keelmq.gateway.listeners import Listeners
from keelmq.gateway.produce.allowance import Allowance
from keelmq.gateway.session import Shared
from keelmq.gateway.settings import GatewaySettings
from keelmq.gateway.tenants import Tenants
from keelmq.protocol.errors import InvalidArgument, Unavailable
from keelmq.protocol.rpc.retry import Retrier
from keelmq.protocol.rpc.tls import client_context
from keelmq.protocol.units import MIB

log = logging.getLogger("keelmq.gateway")

_START_TIMEOUT_S = 60.0
_STOP_TIMEOUT_S = 1.0
_UNSENT_BYTES = 256 * MIB


class Gateway:
    """Owns the gateway's parts. It takes its ports at `start`, and serves until `stop`.

    Beyond loopback it starts only if the cluster demands tokens, or with `--allow-anonymous`.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.address = settings.listen[0]  # This has the real port once it has started.
        self.http_address: str | None = None
        self._running = AsyncExitStack()

    async def start(self) -> None:
        settings = self.settings
        bootstrap = Bootstrap(settings.namesrv, settings.cluster)
        uses_tls = settings.tls or settings.tls_ca is not None
        tls = client_context(settings.tls_ca, "--tls-ca") if uses_tls else None
        async with AsyncExitStack() as running:
            self.server = Listeners(settings)
            running.push_async_callback(self.server.close)
            self.address = self.server.addresses[0]
            advertised = settings.advertise or list(map(reachable_address, self.server.addresses))
            tenants = Tenants(bootstrap, tls, f"gateway-{advertised[0]}"[:256])
            running.push_async_callback(tenants.close)
            directory = Directory(bootstrap, tls, settings.token_file, advertised)
            coordinator = Coordinator(directory)
            directory.on_change = coordinator.directory_changed
            self._shared = Shared(
                tenants,
                directory,
                coordinator,
                MemoryBudget(),
                Allowance(_UNSENT_BYTES),
                metrics.Stats(),
            )
            has_tokens = await self._check_exposure(tenants)
            may_expose = settings.allow_anonymous or has_tokens
            self.http_address = await serve_http(
                settings.http_listen, [self], running, allow_anonymous=may_expose
            )
            # These run in reverse. Clients that lose this gateway must not be sent back to it.
            running.push_async_callback(coordinator.close, _STOP_TIMEOUT_S)
            running.push_async_callback(self.server.close)
            running.push_async_callback(directory.close)
            await directory.start()
            self.server.start(self._shared)
            running.callback(asyncio.create_task(self._tick()).cancel)
            self._running = running.pop_all()

    async def stop(self) -> None:
        await self._running.aclose()

    def why_unhealthy(self) -> None:
        """It has no state that could fail."""

    def why_not_ready(self) -> str | None:
        return self._shared.directory.problem

    async def report(self, scrape: Scrape) -> None:
        shared = self._shared
        stats = shared.stats
        groups = shared.coordinator.groups.values()
        scrape.add(metrics.GATEWAYS, len(shared.directory.nodes))
        scrape.add(metrics.TOKENS, len(shared.tenants))
        scrape.add(metrics.GROUPS, len(groups))
        scrape.add(metrics.MEMBERS, sum(len(each.group.members) for each in groups))
        scrape.add(metrics.UNSENT_BYTES, shared.unsent.used_bytes)
        scrape.add(metrics.MESSAGES, stats.produced, "produced")
        scrape.add(metrics.MESSAGES, stats.fetched, "fetched")
        scrape.add(metrics.REFUSALS, stats.refused_batches, "batch")
        scrape.add(metrics.REFUSALS, stats.refused_frames, "frame")
        scrape.add(metrics.REFUSALS, stats.refused_logins, "login")
        scrape.add(metrics.REFUSALS, stats.refused_connections, "limit")

    async def _check_exposure(self, tenants: Tenants) -> bool:
        """Wait for a NameServer, and return whether the cluster demands tokens."""
        retrier = Retrier(log, "waiting for a NameServer")
        deadline = monotonic() + _START_TIMEOUT_S
        while True:
            try:
                has_tokens = await tenants.cluster_demands_tokens()
                break
            except Unavailable as error:
                if monotonic() > deadline:
                    raise
                await retrier.failed(error)
        if not self.server.is_loopback:
            if not (has_tokens or self.settings.allow_anonymous):
                raise InvalidArgument(
                    f"anyone who can reach {self.address} could read and delete messages: give "
                    "the cluster an --auth-file, or accept that with --allow-anonymous"
                )
            tenants.tokens_required = not self.settings.allow_anonymous
            if has_tokens and not self.server.certificate:
                log.warning("tokens reach %s in the clear: set --tls-cert", self.address)
        return has_tokens

    async def _tick(self) -> None:
        for ticks in count():
            await asyncio.sleep(TICK_MS / 1000)
            self._shared.coordinator.tick()
            if ticks % (1000 // TICK_MS) == 0:
                self.server.tick()
                self._shared.tenants.expire()
