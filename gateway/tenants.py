"""One set of connections to the cluster for each token in use. Brokers check every request."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TypeVar

from kafka.errors import InvalidTopicError

from keelmq.client._admin.admin import Admin
from keelmq.client._admin.topics import TopicAdmin
from keelmq.client._aio import Tasks
from keelmq.client._config import Bootstrap
from keelmq.client._net.cluster import Cluster
from keelmq.protocol.commands.link import Hello, Identity
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import (
    Busy,
    InvalidArgument,
    PermissionDenied,
    Unauthenticated,
    Unavailable,
    UnknownTopic,
)
from keelmq.protocol.names import check_name
from keelmq.protocol.rpc.connection import ReplyT
from keelmq.protocol.wire_model import RequestWithReply

MAX_TENANTS = 256
# This outlasts a failover, and is within the time for which Kafka's clients wait.
PATIENCE_S = 4.0
_IDLE_S = 60.0
_CATALOG_TIMEOUT_S = 1.0

T = TypeVar("T")


def check_topic_name(name: str | None) -> str:
    try:
        return check_name(name, "topic name")
    except InvalidArgument as error:
        raise InvalidTopicError(str(error)) from None


def check_partition(layout: TopicLayout, partition: int) -> None:
    if not 0 <= partition < layout.queues:
        raise UnknownTopic(f"topic {layout.name!r} has no partition {partition}")


class Tenant:
    """Owns one token's connections. It stays open while it has `users`, and a little longer.

    It never asks a stand-in, which may lag: a Kafka client takes an offset beyond the end for a
    reason to start afresh.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.admin = Admin(cluster)
        self.leaders = cluster.new_leader_pool(use_stand_ins=False)
        self.send_leaders = cluster.new_leader_pool(use_stand_ins=False)
        self.users = 0
        self.used_at = monotonic()

    def acquire(self) -> None:
        self.users += 1

    def release(self) -> None:
        self.users -= 1
        self.used_at = monotonic()

    async def layout(self, name: str, partitions: Iterable[int]) -> TopicLayout:
        """Find a topic, and ask the catalog only if none with all these partitions is known."""
        layout = self.cluster.routes.layouts.get(name)
        if layout is None or max(partitions, default=0) >= layout.queues:
            layout = await self.current_layout(name)
        return layout

    async def current_layout(self, name: str | None, *, auto_create: bool = False) -> TopicLayout:
        """Ask the catalog, and fall back on the NameServers while that is away."""
        name = check_topic_name(name)
        cluster = self.cluster
        try:
            async with asyncio.timeout(_CATALOG_TIMEOUT_S):
                return await cluster.refresh_topic(name, auto_create=auto_create)
        except PermissionDenied:
            if not auto_create:
                raise
            return await self.current_layout(name)  # A token may read what it may not create.
        except (Unavailable, TimeoutError):
            find = partial(cluster.find_topic, name, auto_create=auto_create)
            return await cluster.retry(find, what=f"find topic {name!r}", timeout_s=PATIENCE_S)

    async def all_layouts(self) -> list[TopicLayout]:
        return await TopicAdmin(self.cluster).layouts()

    async def broker_groups(self) -> list[str]:
        """Name all that may keep a part of a group, those that are down included."""
        layouts = await self.all_layouts()
        with_leader = {route.name for route in self.cluster.routes.listed.values() if route.leader}
        return sorted(with_leader.union(*(layout.brokers for layout in layouts)))

    async def call(
        self,
        broker_group: str,
        request: RequestWithReply[ReplyT],
        layout: TopicLayout | None = None,
    ) -> ReplyT:
        """Ask a leader, through a failover if need be."""
        attempt = partial(self.leaders.get(broker_group).call, request)
        return await self.retry(attempt, layout)

    async def retry(self, attempt: Callable[[], Awaitable[T]], layout: TopicLayout | None) -> T:
        what = "reach the broker"
        return await self.cluster.retry(attempt, what=what, layout=layout, timeout_s=PATIENCE_S)

    async def close(self) -> None:
        self.leaders.close()
        self.send_leaders.close()
        await self.cluster.close()
        await self.leaders.tasks.ended()
        await self.send_leaders.tasks.ended()


class Tenants:
    """Owns the tenants, of which it keeps at most `MAX_TENANTS`. The empty token is anonymous."""

    def __init__(self, bootstrap: Bootstrap, tls: ssl.SSLContext | None, name: str) -> None:
        self.tokens_required = False  # If so, nobody is admitted to a cluster that takes anybody.
        self._bootstrap = bootstrap
        self._tls = tls
        self._identity = Identity(role="client", name=name)
        self._by_token: dict[str, Tenant] = {}
        self._adding: dict[str, asyncio.Event] = {}  # Each is set when its attempt ends.
        self._closing = Tasks()

    def __len__(self) -> int:
        return len(self._by_token)

    async def admit(self, token: str) -> Tenant:
        """Return the token's tenant, which the caller must release."""
        if self.tokens_required and not token:
            raise Unauthenticated("this gateway needs SASL/PLAIN, with a token as the password")
        if token in self._by_token and token:
            # The token may have been revoked. Without NameServers, the brokers will say so.
            with suppress(Unavailable):
                await (await self._open(token)).close()
        if token in self._adding:  # A crowd that comes at once must not each dial the cluster.
            await self._adding[token].wait()
        if token not in self._by_token:
            ended = self._adding.setdefault(token, asyncio.Event())
            try:
                await self._add(token)
            finally:
                if self._adding.get(token) is ended:
                    del self._adding[token]
                ended.set()
        tenant = self._by_token[token]
        tenant.acquire()
        return tenant

    async def cluster_demands_tokens(self) -> bool:
        try:
            await (await self._open("")).close()
        except Unauthenticated:
            return True
        return False

    def expire(self) -> None:
        oldest = monotonic() - _IDLE_S
        self._evict([it for it in self._idle() if self._by_token[it].used_at < oldest])

    async def close(self) -> None:
        self._evict(list(self._by_token))
        await self._closing.ended()

    async def _add(self, token: str) -> None:
        if self.tokens_required and not await self.cluster_demands_tokens():
            raise Unauthenticated(
                "the cluster no longer demands tokens, and the gateway lacks --allow-anonymous"
            )
        # This comes first, so a wrong token displaces nobody.
        tenant = Tenant(await self._open(token))
        if token in self._by_token:  # Another connection was quicker.
            self._closing.spawn(tenant.close())
            return
        if len(self._by_token) >= MAX_TENANTS:
            self._evict(self._idle()[:1])
        if len(self._by_token) >= MAX_TENANTS:
            self._closing.spawn(tenant.close())
            raise Busy(f"the gateway is serving {MAX_TENANTS} other tokens")
        self._by_token[token] = tenant

    async def _open(self, token: str) -> Cluster:
        hello = Hello(identity=self._identity, token=token or None)
        return await Cluster.open(self._bootstrap, hello, self._tls)

    def _idle(self) -> list[str]:
        """Return the tokens that are not in use, the longest unused first."""
        idle = [token for token, tenant in self._by_token.items() if not tenant.users]
        return sorted(idle, key=lambda token: self._by_token[token].used_at)

    def _evict(self, tokens: list[str]) -> None:
        for token in tokens:
            self._closing.spawn(self._by_token.pop(token).close())
