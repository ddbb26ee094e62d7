"""One member of a Kafka group."""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

from kafka.protocol.consumer.metadata import (
    ConsumerProtocolAssignment,
    ConsumerProtocolSubscription,
)

from keelmq.gateway.kafka.frames import decode_embedded

CONSUMER_PROTOCOL = "consumer"
# Each member counts as at least this, which also bounds how many a tick must look at.
MEMBER_BYTES = 4096
_PROTOCOL_BYTES = 200


class Joined(NamedTuple):
    """The answer to a join. Only a leader is given the `members`."""

    member_id: str
    generation: int
    protocol: str
    leader_id: str
    members: "list[Member]"
    keeps_assignment: bool = False  # If so, the leader must not assign anew.


@dataclass(eq=False)
class Member:
    """Its `Group` alone writes it. A join makes a new one, which takes the old one's place."""

    id: str
    instance_id: str | None  # A static member has this, and keeps it through restarts.
    client_id: str
    address: str
    protocol_type: str
    protocols: dict[str, bytes]  # Each has its metadata, and the favourite is first.
    session_timeout_ms: int
    rebalance_timeout_ms: int
    assignment: bytes = b""
    heard_ms: int = 0
    # While it waits for one of these, it cannot send heartbeats.
    joining: asyncio.Future[Joined] | None = None
    syncing: asyncio.Future[bytes] | None = None
    has_synced: bool = False

    @property
    def size_bytes(self) -> int:
        """This is about what it takes in memory, apart from its assignment."""
        texts = self.instance_id or "", self.client_id, self.protocol_type, *self.protocols
        fixed = MEMBER_BYTES + _PROTOCOL_BYTES * len(self.protocols)
        return fixed + sum(map(len, texts)) + sum(map(len, self.protocols.values()))

    def refuse_waits(self, error: Exception) -> None:
        for waiting in self.joining, self.syncing:
            if waiting is not None and not waiting.done():
                waiting.set_exception(error)
        self.joining = self.syncing = None

    def subscribed_topics(self, protocol: str) -> set[str]:
        """This and `assigned_partitions` are empty for what is not a consumer's."""
        decoded = self._decode(ConsumerProtocolSubscription, self.protocols.get(protocol, b""))
        return set(decoded.topics) if decoded else set()

    def assigned_partitions(self) -> list[tuple[str, list[int]]]:
        decoded = self._decode(ConsumerProtocolAssignment, self.assignment)
        return [(it.topic, it.partitions) for it in decoded.assigned_partitions] if decoded else []

    def _decode(self, kind: type, data: bytes) -> Any:
        return decode_embedded(kind, data) if self.protocol_type == CONSUMER_PROTOCOL else None
