"""Keeps one group at the brokers, which then refuse any other coordinator and the SDK."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable

from keelmq.gateway.outcomes import outcomes_of
from keelmq.gateway.tenants import Tenant
from keelmq.protocol.commands.gateways import CoordinateGroup, ExternalMember
from keelmq.protocol.errors import Unavailable

_ANSWER_TIMEOUT_S = 1.0


class Hold:
    """Owns a grant, and knows the broker groups at which it has been written.

    The grant is written at a broker group before any member reads or commits an offset there, and
    only once. So a later reset or another coordinator is always noticed, as `AssignmentLost`.
    """

    def __init__(self, group: str, members: Callable[[Tenant], list[ExternalMember]]) -> None:
        self.grant = secrets.randbits(62) + 1
        self._group = group
        self._members = members
        self._begun: set[str] = set()
        self._beginning = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._told_revisions: dict[str, int] = {}  # Each broker group has these members.

    async def begin_at(self, tenant: Tenant, broker_group: str) -> None:
        if broker_group not in self._begun:
            async with self._beginning[broker_group]:
                if broker_group not in self._begun:
                    await self._call(tenant, broker_group, begins=True)
                    self._begun.add(broker_group)

    async def renew(self, tenant: Tenant, revision: int | None) -> list[Exception | None]:
        """Ask every broker group once, and return each one's refusal, or None.

        Without a `revision` it tells no members, or a rebalance would send each one many times.
        """

        async def renew_at(broker_group: str) -> None:
            try:
                async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                    await self.begin_at(tenant, broker_group)
                    is_news = revision not in (None, self._told_revisions.get(broker_group))
                    members = self._members(tenant) if is_news else None
                    reply = await self._call(tenant, broker_group, members=members or None)
            except TimeoutError:
                raise Unavailable(f"broker group {broker_group!r} did not answer") from None
            if reply.send_members:
                self._told_revisions.pop(broker_group, None)
            elif revision is not None:
                self._told_revisions[broker_group] = revision

        return await outcomes_of(renew_at, tenant.cluster.routes.broker_groups())

    async def release(self, tenant: Tenant) -> None:
        """A broker that does not hear this lets the hold lapse."""

        async def release_at(broker_group: str) -> None:
            await self._call(tenant, broker_group, members=[])

        await outcomes_of(release_at, self._begun)

    async def _call(
        self,
        tenant: Tenant,
        broker_group: str,
        *,
        begins: bool = False,
        members: list[ExternalMember] | None = None,
    ) -> CoordinateGroup.Reply:
        request = CoordinateGroup(
            group=self._group, grant=self.grant, begins=begins, members=members
        )
        return await tenant.leaders.get(broker_group).call(request)
