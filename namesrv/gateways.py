"""The Kafka gateways that have announced themselves. It does no I/O."""

from dataclasses import dataclass

from keelmq.protocol.commands.gateways import MAX_GATEWAYS
from keelmq.protocol.errors import Busy


@dataclass
class _Gateway:
    cluster: str
    addresses: list[str]
    silent_ticks: int = 0


class GatewayTable:
    """Owns the list of gateways. Each stays until its connection closes, or it falls silent."""

    def __init__(self, timeout_ticks: int) -> None:
        self._timeout_ticks = timeout_ticks
        self._by_connection: dict[int, _Gateway] = {}

    def announce(self, connection_id: int, cluster: str, addresses: list[str]) -> list[list[str]]:
        """Return the addresses of each of the cluster's gateways."""
        gateways = self._by_connection
        if connection_id not in gateways and len(gateways) >= MAX_GATEWAYS:
            raise Busy(f"a NameServer lists at most {MAX_GATEWAYS} gateways")
        gateways[connection_id] = _Gateway(cluster, addresses)
        return [each.addresses for each in gateways.values() if each.cluster == cluster]

    def disconnect(self, connection_id: int) -> None:
        self._by_connection.pop(connection_id, None)

    def tick(self) -> None:
        for connection_id, gateway in list(self._by_connection.items()):
            gateway.silent_ticks += 1
            if gateway.silent_ticks > self._timeout_ticks:
                del self._by_connection[connection_id]
