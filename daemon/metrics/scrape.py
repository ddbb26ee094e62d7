"""One reading of the metrics, taken in slices so that the loop keeps turning."""

from collections import defaultdict
from collections.abc import Sized
from typing import Protocol

from keelmq.daemon.auth.authorizer import Authorizer
from keelmq.daemon.auth.rights import Rights
from keelmq.daemon.metrics import definitions
from keelmq.daemon.metrics.counters import Histogram, RequestStats
from keelmq.daemon.metrics.definitions import Metric
from keelmq.daemon.tls import Certificate
from keelmq.protocol.commands.link import Identity
from keelmq.protocol.rpc.pacing import Pacer
from keelmq.protocol.version import VERSION

_SLICE_S = 0.002

Series = tuple[dict[str, str], float | Histogram]


class Scrape:
    """Collects the series of one request. A source leaves out what `rights` may not see."""

    def __init__(self, rights: Rights) -> None:
        self.series: defaultdict[Metric, list[Series]] = defaultdict(list)
        self.rights = rights
        self._shared_labels: dict[str, str] = {}
        self._pacer = Pacer(_SLICE_S)

    def add(self, metric: Metric, value: float | Histogram, *labels: str) -> None:
        own = dict(zip(metric.labels, labels, strict=True))
        self.series[metric].append((self._shared_labels | own, value))

    async def yield_to_loop(self) -> None:
        """Let the loop run if this slice is used up. The daemon's state may change meanwhile."""
        await self._pacer.yield_if_due()

    async def read(self, source: "Source") -> None:
        server = source.server
        identity = server.identity
        if identity.role == "broker":
            self._shared_labels = {"broker": identity.name, "broker_id": str(identity.broker_id)}
        self.add(definitions.INFO, 1, identity.role, VERSION)
        self.add(definitions.READY, source.why_not_ready() is None)
        self.add(definitions.CONNECTIONS, len(server.connections))
        self.add(definitions.CONNECTIONS_LIMIT, server.max_connections)
        refusals = server.authorizer.refusals if server.authorizer else 0
        self.add(definitions.ACCESS_REFUSALS, refusals)
        if server.request_stats is not None:
            for command, durations in server.request_stats.durations.items():
                self.add(definitions.REQUEST_SECONDS, durations, command)
            for labels, count in server.request_stats.errors.items():
                self.add(definitions.REQUEST_ERRORS, count, *labels)
        await source.report(self)
        self._shared_labels = {}


class Port(Protocol):
    """Where a daemon serves its clients: the RPC server, or a gateway's listeners."""

    identity: Identity
    authorizer: Authorizer | None
    certificate: Certificate | None
    max_connections: int
    request_stats: RequestStats | None

    @property
    def connections(self) -> Sized: ...

    def count_requests(self) -> None: ...


class Source(Protocol):
    """A daemon, as the endpoint sees it.

    The two reasons are shown without a token, so they must name no topic or group.
    """

    @property
    def server(self) -> Port: ...

    def why_unhealthy(self) -> str | None: ...

    def why_not_ready(self) -> str | None: ...

    async def report(self, scrape: Scrape) -> None: ...
