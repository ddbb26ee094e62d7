"""Wiring the catalog's two sides and the registration with NameServers together."""

from random import Random

from keelmq.broker.catalog.directory import Directory
from keelmq.broker.catalog.follower import CatalogFollower
from keelmq.broker.catalog.leader import CatalogLeader
from keelmq.broker.catalog.membership import Membership
from keelmq.broker.catalog.registration import Registration
from keelmq.broker.catalog.topics import TopicHandlers
from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.core.scheduler import BrokerScheduler
from keelmq.broker.core.writes import Writes
from keelmq.broker.credentials import Dialer
from keelmq.broker.replication.replica import Replica
from keelmq.protocol.commands.pending import ProvideQueue
from keelmq.protocol.commands.replication import FOUNDING
from keelmq.protocol.rpc.connection import Handlers


class CatalogService:
    """Every broker has both sides, because any broker group may turn out to be the catalog."""

    def __init__(
        self,
        config: BrokerConfig,
        replica: Replica,
        scheduler: BrokerScheduler,
        writes: Writes,
        dialer: Dialer,
        random: Random,
    ) -> None:
        self._broker_group = config.broker_group
        self._node = replica.node
        directory = self._directory = Directory(self._directory_changed)
        membership = Membership(replica)
        self.registration = Registration(config, replica, scheduler, dialer, directory, membership)
        self.follower = CatalogFollower(config, replica, writes, dialer, directory, membership)
        self._leader = CatalogLeader(replica, scheduler, writes, directory, membership)
        self._topics = TopicHandlers(
            config, replica, writes, directory, self._leader, self.registration, random
        )

    def handlers(self) -> Handlers:
        return self._topics.handlers() | self._leader.handlers()

    async def start(self, namesrvs: list[str]) -> None:
        await self.registration.start(namesrvs)
        self.follower.start()

    async def stop(self) -> None:
        try:
            await self.follower.stop()
        finally:
            await self.registration.stop()

    async def provide_local_queue(self, topic: str) -> None:
        """Have the catalog create or grow a topic, so that this broker group has a queue of it."""
        request = ProvideQueue(name=topic, broker=self._broker_group)
        if not await self.follower.forward(request):
            await self._topics.provide_queue(request)

    def role_changed(self) -> None:
        self.registration.announce()
        self.follower.reconsider()

    def topics_changed(self) -> None:
        self.registration.announce()

    def _directory_changed(self) -> None:
        self.follower.reconsider()
        own = [route for route in self._directory.live if route.name == self._broker_group]
        self._node.listed_settled = max((route.settled for route in own), default=FOUNDING)
        if leader := self._directory.leader_of(self._broker_group):
            self._node.listed_epoch = max(self._node.listed_epoch, leader.epoch)
