"""What a handler knows of the client whose request it serves."""

from dataclasses import dataclass
from typing import Any

from keelmq.gateway.directory import Directory, Node
from keelmq.gateway.tenants import Tenant


@dataclass(frozen=True)
class Caller:
    tenant: Tenant
    directory: Directory
    listener: int  # The client came by this one of the gateway's addresses.
    address: str
    client_id: str

    def place_of(self, node: Node) -> dict[str, Any]:
        """Return the fields by which a response tells this client where a gateway is."""
        host, port = node.host_and_port(self.listener)
        return {"host": host, "port": port}
