"""The client's table of brokers and topic layouts. It does no I/O."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

from keelmq.client._aio import log
from keelmq.protocol.commands.routes import BrokerRoute
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.journal import Journal

BrokerKey = tuple[str, int]  # A broker is known by its broker group and its id.


class Listing(NamedTuple):
    """All of a broker's topics, and its digest of them if they are known to have one."""

    layouts: list[TopicLayout]
    digest: int | None


class RouteTable:
    """Owns what the client knows of brokers and topics, merged from NameServers and the catalog.

    A broker is *listed* while a connected NameServer names it, and stays *remembered* afterwards.
    What is listed replaces what is remembered, whatever the epochs, so that a wiped broker is found
    again. A NameServer can only replace a layout with a later version. Listeners are called
    after each change.

    Once it has seen a cluster's catalog, the table ignores the brokers of any other cluster of that
    name. It moves on only if the catalog's broker group has begun again with an empty log, or if a
    NameServer says that the one cluster has replaced the other.
    """

    def __init__(self, cluster: str | None = None) -> None:
        self.cluster = cluster
        self.listed: dict[BrokerKey, BrokerRoute] = {}
        self.remembered: dict[BrokerKey, BrokerRoute] = {}
        self.layouts: dict[str, TopicLayout] = {}
        self.watched: set[str] = set()  # The NameServers are asked about these topics.
        self.changes = Journal[str]()  # These topics were newly watched, or their layouts changed.
        self.listing = Listing([], None)  # This is the latest, kept since most admin calls need it.
        self._catalog: str | None = None
        self._cluster_id = 0
        self._warned_of_stray = False
        self._answers: dict[str, list[BrokerRoute]] = {}
        self._leaders: dict[str, BrokerRoute] = {}
        # These ids of deleted topics keep a lagging NameServer from bringing one back.
        self._deleted_ids: dict[str, int] = {}
        self._listeners: dict[Callable[[], None], None] = {}

    def subscribe(self, listener: Callable[[], None]) -> None:
        self._listeners[listener] = None

    def unsubscribe(self, listener: Callable[[], None]) -> None:
        self._listeners.pop(listener, None)

    def watch(self, topic: str) -> None:
        self.watched.add(topic)
        self.changes.note(topic)

    def unwatch(self, topic: str) -> None:
        self.watched.discard(topic)

    def forget(self, key: BrokerKey) -> None:
        """Stop asking a broker that has left its broker group, unless it is listed again."""
        self.remembered.pop(key, None)

    def broker_groups(self) -> set[str]:
        """Return the names of all broker groups that were ever listed."""
        return {route.name for route in self.remembered.values()}

    def leader(self, broker_group: str) -> BrokerRoute | None:
        return self._leaders.get(broker_group)

    def replicas(self, broker_group: str) -> list[BrokerRoute]:
        return sorted(
            (route for route in self.remembered.values() if route.name == broker_group),
            key=lambda route: route.broker_id,
        )

    def catalog_broker_group(self) -> str | None:
        """Return the broker group that keeps the catalog, or else the one that is first by name."""
        if self._catalog is not None:
            return self._catalog
        brokers = (self.listed or self.remembered).values()
        named = [broker.catalog for broker in brokers if broker.catalog]
        return min(named or [broker.name for broker in brokers], default=None)

    def catalog_is_down(self) -> bool:
        """Tell whether the NameServers list other broker groups, but not the catalog's."""
        listed = {route.name for route in self.listed.values()}
        return bool(listed) and self.catalog_broker_group() not in listed

    def update(
        self, namesrv: str, brokers: list[BrokerRoute], layouts: Iterable[TopicLayout] = ()
    ) -> None:
        """Replace what one NameServer lists. One that is out of reach lists no brokers."""
        self._answers[namesrv] = brokers
        self.cluster = brokers[0].cluster if brokers else self.cluster
        everyone = list(chain.from_iterable(self._answers.values()))
        self._choose_cluster([route for route in everyone if not self._usurps(route)])
        if strays := [route for route in brokers if self._is_stray(route)]:
            self._warn_of(strays[0])
            layouts = ()
        ours = (route for route in everyone if not self._is_stray(route))
        by_epoch = sorted(ours, key=lambda route: route.epoch)
        listed = {(broker.name, broker.broker_id): broker for broker in by_epoch}
        changed = listed != self.listed
        self.listed = listed
        self.remembered.update(listed)
        self._leaders.update({broker.name: broker for broker in by_epoch if broker.leader})
        for layout in layouts:
            known = self.layouts.get(layout.name)
            is_newer = known is None or layout.version > known.version
            if is_newer and layout.topic_id != self._deleted_ids.get(layout.name):
                self._replace(layout.name, layout)
                changed = True
        if changed:
            self._notify()

    def set_layout(self, name: str, layout: TopicLayout | None) -> None:
        """Store the catalog's layout, or None for a topic that it does not have.

        It replaces a layout with another topic id, whatever the versions.
        """
        known = self.layouts.get(name)
        if known and layout and known.topic_id == layout.topic_id:
            if layout.version <= known.version:
                return
        elif known is None and layout is None:
            return
        self._replace(name, layout)
        self._notify()

    def _choose_cluster(self, brokers: list[BrokerRoute]) -> None:
        if heirs := [route for route in brokers if self._is_heir(route)]:
            self._catalog = None
            self._cluster_id = 0
            brokers = heirs
        founded = [route for route in brokers if route.catalog]
        ours = [route for route in founded if not self._is_stray(route)]
        successors = [route for route in founded if not ours and self._began_again(route)]
        if self._catalog is None and len({route.catalog for route in ours}) > 1:
            return  # Only the first release's NameServers list two catalogs.
        if chosen := max(successors or ours, key=lambda route: route.cluster_id, default=None):
            self._catalog = chosen.catalog
            if successors or chosen.cluster_id:
                self._cluster_id = chosen.cluster_id

    def _is_heir(self, route: BrokerRoute) -> bool:
        return 0 != self._cluster_id == route.replaced_id != route.cluster_id

    def _began_again(self, route: BrokerRoute) -> bool:
        # The first release cannot say that it began empty, and may hand its catalog to another.
        is_first_release = not (route.mode or self._cluster_id)
        return route.name == self._catalog and (route.began_empty or is_first_release)

    def _is_stray(self, route: BrokerRoute) -> bool:
        return (
            len({route.catalog, self._catalog} - {None}) > 1
            or len({route.cluster_id, self._cluster_id} - {0}) > 1
            or self._usurps(route)
        )

    def _usurps(self, route: BrokerRoute) -> bool:
        """Tell whether it runs alone, with a new log, in the place of a replica."""
        known = self.remembered.get((route.name, route.broker_id))
        return (
            known is not None
            and known.mode not in ("", "none")
            and known.addresses == route.addresses
            and route.mode == "none"
            and route.began_empty
            and not route.replaced_id
        )

    def _warn_of(self, stray: BrokerRoute) -> None:
        if not self._warned_of_stray:
            self._warned_of_stray = True
            log.warning(
                "ignoring broker %r at %s, which has other data than the cluster that this client "
                "was using: start that cluster, or connect again to use this one",
                stray.name,
                stray.addresses[0],
            )

    def _replace(self, name: str, layout: TopicLayout | None) -> None:
        self.changes.note(name)
        known = self.layouts.pop(name, None)
        if known and (layout is None or layout.topic_id != known.topic_id):
            self._deleted_ids[name] = known.topic_id
        if layout is not None:
            self.layouts[name] = layout
            self.watched.add(name)

    def _notify(self) -> None:
        for listener in list(self._listeners):
            listener()
