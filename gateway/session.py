"""The handlers of one connection whose token is known."""

from dataclasses import dataclass

from keelmq.daemon.memory import MemoryBudget
from keelmq.gateway.admin.acls import ACL_HANDLERS
from keelmq.gateway.admin.configs import ConfigHandlers
from keelmq.gateway.admin.metadata import MetadataHandlers
from keelmq.gateway.admin.topics import TopicHandlers
from keelmq.gateway.caller import Caller
from keelmq.gateway.consume.fetch import FetchHandler
from keelmq.gateway.consume.offsets import OffsetHandlers
from keelmq.gateway.directory import Directory
from keelmq.gateway.groups.commits import CommitHandlers
from keelmq.gateway.groups.coordinator import Coordinator
from keelmq.gateway.groups.expulsion import Expulsion
from keelmq.gateway.groups.listing import ListingHandlers
from keelmq.gateway.groups.membership import MembershipHandlers
from keelmq.gateway.metrics import Stats
from keelmq.gateway.produce.allowance import Allowance
from keelmq.gateway.produce.handler import ProduceHandlers
from keelmq.gateway.tenants import Tenants


@dataclass(frozen=True)
class Shared:
    """What all of a gateway's connections share."""

    tenants: Tenants
    directory: Directory
    coordinator: Coordinator
    budget: MemoryBudget
    unsent: Allowance
    stats: Stats


class Session:
    """Owns the handlers that keep something from one request to the next."""

    def __init__(self, caller: Caller, shared: Shared) -> None:
        tenant = caller.tenant
        self.producer = ProduceHandlers(tenant, shared.unsent, shared.stats)
        self._fetcher = FetchHandler(tenant, shared.budget, shared.stats)
        self.handlers = dict(ACL_HANDLERS)
        expulsion = Expulsion()
        for feature in (
            self.producer,
            self._fetcher,
            OffsetHandlers(tenant),
            MembershipHandlers(caller, shared.coordinator, expulsion),
            CommitHandlers(tenant, shared.coordinator, expulsion),
            ListingHandlers(tenant, shared.coordinator),
            MetadataHandlers(caller),
            TopicHandlers(tenant),
            ConfigHandlers(caller),
        ):
            self.handlers |= feature.handlers()

    async def close(self, *, finish_sends: bool) -> None:
        self._fetcher.close()
        await self.producer.close(finish_sends=finish_sends)
