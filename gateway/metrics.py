"""What a gateway counts. No metric names a topic or a group, so a scrape needs no token."""

from dataclasses import dataclass

from keelmq.daemon.metrics.definitions import counter, gauge

GATEWAYS = gauge("gateway_peers", "On a gateway: the gateways that it knows, itself included.")
TOKENS = gauge("gateway_tokens", "On a gateway: the tokens for which it has connections.")
GROUPS = gauge("gateway_groups", "On a gateway: the groups that it coordinates.")
MEMBERS = gauge("gateway_members", "On a gateway: those groups' members.")
UNSENT_BYTES = gauge("gateway_unsent_bytes", "On a gateway: batches that await a broker's answer.")
MESSAGES = counter(
    "gateway_messages_total", "On a gateway: messages `produced` and `fetched`.", "direction"
)
REFUSALS = counter(
    "gateway_refusals_total",
    "On a gateway: refused `batch`es, and connections closed for a `frame`, a `login` or the "
    "`limit`.",
    "cause",
)


@dataclass
class Stats:
    produced: int = 0
    fetched: int = 0
    refused_batches: int = 0
    refused_frames: int = 0
    refused_logins: int = 0
    refused_connections: int = 0
