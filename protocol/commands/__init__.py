"""The commands, by subject. Importing any of them fills the whole table, `COMMANDS`."""

from keelmq.protocol.commands import (
    cluster,
    gateways,
    groups,
    link,
    lookup,
    messages,
    pending,
    replication,
    routes,
    share,
    topics,
    waiting,
)

__all__ = [
    "cluster",
    "gateways",
    "groups",
    "link",
    "lookup",
    "messages",
    "pending",
    "replication",
    "routes",
    "share",
    "topics",
    "waiting",
]
