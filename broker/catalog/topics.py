"""Creating, changing, deleting and listing topics."""

import logging
from collections.abc import Iterator
from random import Random

from keelmq.broker.catalog.directory import Directory
from keelmq.broker.catalog.layouts import assign_queues
from keelmq.broker.catalog.leader import CatalogLeader
from keelmq.broker.catalog.registration import Registration
from keelmq.broker.catalog.retention import check_retention
from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.core.writes import Writes
from keelmq.broker.replication.replica import Replica
from keelmq.daemon.server import rights_of
from keelmq.protocol.commands.pending import ProvideQueue
from keelmq.protocol.commands.topics import (
    CreateTopic,
    DeleteTopic,
    GetTopic,
    ListTopics,
    TopicLayout,
    UpdateTopic,
    first_page,
)
from keelmq.protocol.errors import InvalidArgument, ReadOnly, TopicExists, UnknownTopic
from keelmq.protocol.limits import DEFAULT_TOPIC_QUEUES
from keelmq.protocol.packing import digest
from keelmq.protocol.retention import DEFAULT_RETENTION, show_retention
from keelmq.protocol.rpc.connection import Call, Handlers

log = logging.getLogger("keelmq.broker")


class TopicHandlers:
    """A reply waits until what the handler saw is committed.

    After a change it also waits, briefly, for the other broker groups and the NameServers.
    """

    def __init__(
        self,
        config: BrokerConfig,
        replica: Replica,
        writes: Writes,
        directory: Directory,
        catalog: CatalogLeader,
        registration: Registration,
        random: Random,
    ) -> None:
        self._config = config
        self._replica = replica
        self._store = replica.store
        self._writes = writes
        self._directory = directory
        self._catalog = catalog
        self._registration = registration
        self._random = random

    def handlers(self) -> Handlers:
        return {
            GetTopic: self.get,
            CreateTopic: self.create,
            UpdateTopic: self.update,
            DeleteTopic: self.delete,
            ListTopics: self.list_page,
            ProvideQueue: lambda call, request: self.provide_queue(request),
        }

    async def get(self, call: Call, request: GetTopic) -> GetTopic.Reply:
        store = self._store
        topic = store.state.topics.named(request.name)
        is_committed = store.state.topics_changed_by <= store.watermark.position
        if topic is not None and is_committed and self._replica.standing_in:
            return GetTopic.Reply(layout=topic.layout)
        if topic is None:
            await self._survey_cluster()
        self._catalog.check_is_catalog()
        may_create = request.auto_create and self._config.auto_create_topics
        if may_create and store.state.topics.named(request.name) is None:
            layout = self._create(request.name, DEFAULT_TOPIC_QUEUES, None)
        else:
            layout = await self._existing(request.name)
        await (self._published() if topic is None else self._writes.committed())
        return GetTopic.Reply(layout=layout)

    async def create(self, call: Call, request: CreateTopic) -> CreateTopic.Reply:
        await self._survey_cluster()
        confined_to = None if request.brokers is None else sorted(set(request.brokers))
        if existing := self._store.state.topics.named(request.name):
            layout = existing.layout
        else:
            layout = self._create(request.name, request.queues, confined_to, request.retention_ms)
        await self._published()
        if layout.queues != request.queues:
            raise TopicExists(
                f"topic {layout.name!r} exists, with {layout.queues} queues: to add some, run "
                f"`keelmq topic update {layout.name} --queues N`"
            )
        if confined_to is not None and not set(layout.brokers) <= set(confined_to):
            raise TopicExists(f"topic {layout.name!r} exists, on {', '.join(layout.brokers)}")
        if request.retention_ms not in (None, layout.retention_ms):
            raise TopicExists(
                f"topic {layout.name!r} exists, with the retention "
                f"{show_retention(layout.retention_ms)}: to change that, run "
                f"`keelmq topic update {layout.name} --retention TIME`"
            )
        return CreateTopic.Reply(layout=layout)

    async def update(self, call: Call, request: UpdateTopic) -> UpdateTopic.Reply:
        await self._survey_cluster()
        layout = await self._existing(request.name)
        queues = request.queues or layout.queues
        if queues < layout.queues:
            raise InvalidArgument(
                f"topic {layout.name!r} has {layout.queues} queues and cannot shrink, since their "
                "messages would be lost: create a new topic instead"
            )
        if queues > layout.queues or request.retention_ms not in (None, layout.retention_ms):
            confined_to = layout.confined_to
            eligible = (
                self._eligible_broker_groups(confined_to) if queues > layout.queues else set()
            )
            layout = self._store_layout(
                layout.name, layout, queues, eligible, confined_to, request.retention_ms
            )
        await self._published()
        return UpdateTopic.Reply(layout=layout)

    async def provide_queue(self, request: ProvideQueue) -> ProvideQueue.Reply:
        await self._survey_cluster()
        topic = self._store.state.topics.named(request.name)
        if topic is None:
            self._check_namesake(request.name)
            self._store_layout(request.name, None, 1, {request.broker}, None)
        elif request.broker not in topic.layout.brokers:
            self._store_layout(
                request.name, topic.layout, topic.layout.queues + 1, {request.broker}, None
            )
        await self._published()
        return ProvideQueue.Reply()

    async def delete(self, call: Call, request: DeleteTopic) -> DeleteTopic.Reply:
        self._catalog.check_is_catalog()
        topic = self._store.state.topics.named(request.name)
        if topic is not None and topic.layout.topic_id == request.topic_id:
            self._catalog.change(request.topic_id, None)
            log.info("deleted topic %s", request.name)
        await self._published()
        return DeleteTopic.Reply()

    async def list_page(self, call: Call, request: ListTopics) -> ListTopics.Reply:
        if self._replica.leading and self._store.state.topics.catalog is None:
            await self._survey_cluster()
        rights = rights_of(call)

        def visible_after(name: str) -> Iterator[TopicLayout]:
            layouts = self._store.state.topics.layouts_by_name(name)
            return (layout for layout in layouts if rights.sees_topic(layout.name))

        # A token whose rights have changed sees another list.
        patterns = [rights.produce, rights.consume, rights.admin, rights.cluster]
        list_digest = digest([self._store.state.topics.digest, patterns])
        is_known = request.known_digest == list_digest
        page = [] if is_known else first_page(visible_after(request.after))
        more = bool(page) and any(visible_after(page[-1].name))
        if not self._replica.standing_in:
            await self._writes.committed()
        return ListTopics.Reply(topics=page, more=more, digest=list_digest)

    async def _existing(self, name: str) -> TopicLayout:
        """This does not suspend if the topic exists, so the caller may act on what it returns."""
        topics = self._store.state.topics
        if topic := topics.named(name):
            return topic.layout
        namesake = topics.named_ignoring_case(name)
        fix = f"create it with `keelmq topic create {name}`"
        if namesake is not None:
            fix = f"did you mean {namesake.layout.name!r}?"
        await self._writes.committed()
        raise UnknownTopic(
            f"topic {name!r} does not exist: {fix}",
            details={"auto_create": self._config.auto_create_topics and not namesake},
        )

    def _create(
        self, name: str, queues: int, confined_to: list[str] | None, retention_ms: int | None = None
    ) -> TopicLayout:
        self._check_namesake(name)
        if confined_to is not None:
            self._check_known(confined_to)
        return self._store_layout(
            name, None, queues, self._eligible_broker_groups(confined_to), confined_to, retention_ms
        )

    def _check_namesake(self, name: str) -> None:
        if namesake := self._store.state.topics.named_ignoring_case(name):
            raise TopicExists(
                f"topic {namesake.layout.name!r} exists, and {name!r} differs from it only by "
                "case, which some file systems cannot tell apart: choose another name"
            )

    def _check_known(self, broker_groups: list[str]) -> None:
        known = self._directory.ever_listed | {self._config.broker_group}
        if not known.issuperset(broker_groups):
            for layout in self._store.state.layouts():
                known.update(layout.brokers)
        if unknown := set(broker_groups) - known:
            raise InvalidArgument(
                f"cluster {self._config.cluster!r} has no broker group {min(unknown)!r}: "
                f"choose from {', '.join(sorted(known))}"
            )

    def _store_layout(
        self,
        name: str,
        old: TopicLayout | None,
        queues: int,
        broker_groups: set[str],
        confined_to: list[str] | None,
        retention_ms: int | None = None,
    ) -> TopicLayout:
        """Any new queues go on these broker groups. A new topic has no `old`."""
        if retention_ms is None:
            retention_ms = old.retention_ms if old else DEFAULT_RETENTION
        brokers, placement = assign_queues(name, old, queues, broker_groups)
        layout = TopicLayout(
            name=name,
            topic_id=old.topic_id if old else self._random.getrandbits(63) + 1,
            version=self._catalog.version + 1,
            brokers=brokers,
            placement=placement,
            confined_to=confined_to,
            retention_ms=retention_ms,
        )
        check_retention(layout, old, self._store, self._directory)
        self._catalog.change(layout.topic_id, layout)
        log.info("topic %s has %d queues, on %s", name, queues, ", ".join(brokers))
        if retention_ms != (old.retention_ms if old else DEFAULT_RETENTION):
            log.info("topic %s has the retention %s", name, show_retention(retention_ms))
        return layout

    def _eligible_broker_groups(self, confined_to: list[str] | None) -> set[str]:
        """A broker group that is down gets queues only if it was named."""
        here = self._config.broker_group
        live = self._directory.live
        # A replica that lags, or was removed, may not know that its group is writable again.
        spoken_for = (self._directory.leader_of(it.name) or it for it in live if it.read_only)
        drained = {route.name for route in spoken_for if route.read_only} - {here}
        if self._store.state.read_only:
            drained.add(here)
        eligible = set(confined_to or [here, *(route.name for route in live)]) - drained
        if not eligible:
            raise ReadOnly("every broker group that could take the queues is read-only")
        return eligible

    async def _survey_cluster(self) -> None:
        """A change must take account of a broker group that has only just registered."""
        self._replica.check_leading()
        await self._registration.refresh_directory()
        self._registration.check_may_found_cluster()
        self._catalog.check_is_catalog()
        await self._catalog.wait_for_offers()

    async def _published(self) -> None:
        await self._writes.committed()
        await self._catalog.wait_for_copies()
        await self._registration.caught_up()
