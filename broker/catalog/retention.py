"""Refusing a retention that a topic's broker groups could not keep."""

from keelmq.broker.catalog.directory import Directory
from keelmq.broker.state.archive import FROM_LEVEL
from keelmq.broker.store.store import Store
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import InvalidArgument, Unavailable, UnsupportedVersion
from keelmq.protocol.retention import DEFAULT_RETENTION, FOREVER, show_retention


def longest_retention_ms(store: Store) -> int | None:
    """Return None while a replica may be of a release that knows no retention of topics."""
    if store.state.feature_level.level < FROM_LEVEL:
        return None
    return store.options.retention_ms if store.archive.backend is None else FOREVER


def check_retention(
    layout: TopicLayout, old: TopicLayout | None, store: Store, directory: Directory
) -> None:
    """What a broker group has promised already needs no new word from it, and it may be down."""
    wanted_ms = layout.retention_ms
    if wanted_ms == DEFAULT_RETENTION:
        return
    here = store.options.broker_group
    if longest_retention_ms(store) is None:
        raise _not_upgraded(here)
    promised = old.brokers if old and _covers(old.retention_ms, wanted_ms) else ()
    for name in sorted(set(layout.brokers).difference(promised)):
        route = directory.leader_of(name)
        if name == here:
            longest_ms = longest_retention_ms(store)
        elif route is None:
            raise Unavailable(f"broker group {name!r} has no leader to take on that retention")
        else:
            longest_ms = route.longest_retention_ms
        if longest_ms is None:
            raise _not_upgraded(name)
        if not _covers(longest_ms, wanted_ms):
            raise InvalidArgument(
                f"broker group {name!r} has no archive, so it keeps a message for "
                f"{show_retention(longest_ms)} at most, and not {show_retention(wanted_ms)}: give "
                "its brokers --archive, or a longer --retention-time"
            )


def _covers(longest_ms: int, wanted_ms: int) -> bool:
    return longest_ms == FOREVER or 0 < wanted_ms <= longest_ms


def _not_upgraded(broker_group: str) -> UnsupportedVersion:
    return UnsupportedVersion(
        f"a topic's retention needs KeelMQ 0.2 on the NameServers, and on every broker of "
        f"{broker_group!r}: upgrade and start them all"
    )
