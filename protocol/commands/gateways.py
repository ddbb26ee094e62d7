"""Commands that a Kafka gateway sends: to NameServers, and about the groups that it coordinates.

An *external* group has its members at a gateway, and only its offsets at the brokers. The gateway
writes one grant beside all those offsets. A reset or another coordinator replaces that grant, and
so fences the gateway's later commits, across restarts and failovers too.
"""

from collections.abc import Mapping
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from keelmq.protocol.addresses import Address
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.features import GATEWAYS
from keelmq.protocol.limits import MAX_GROUP_MEMBERS, MAX_GROUP_QUEUES
from keelmq.protocol.names import GroupName, Name
from keelmq.protocol.wire_model import U32, U64, Failure, Request, ShortText, WireModel

MAX_GATEWAYS = 256
MAX_GATEWAY_ADDRESSES = 8
MAX_COMMIT_METADATA_BYTES = 256
# A coordinator that is silent for this long loses its group to whoever asks next.
EXTERNAL_GROUP_TIMEOUT_MS = 5000

GatewayAddresses = Annotated[list[Address], Field(min_length=1, max_length=MAX_GATEWAY_ADDRESSES)]


class AnnounceGateway(Request):
    """Keeps a gateway listed, until it falls silent or its connection closes."""

    op = "announce_gateway"
    needs: ClassVar[Mapping[str, str]] = {"op": GATEWAYS}
    cluster: Name | None = None  # As in `get_routes`.
    addresses: GatewayAddresses  # It has one for each of its listeners.

    class Reply(WireModel):
        gateways: list[GatewayAddresses]  # These are all of that cluster, the sender included.


class ExternalMember(NamedTuple):
    member_id: U64
    client_id: ShortText
    address: ShortText
    queues: Annotated[list[tuple[U64, U32]], Field(max_length=MAX_GROUP_QUEUES)]


class CoordinateGroup(Request):
    """Begin or go on to coordinate an external group, while this connection is open.

    It fails with `assignment_lost` if the grant has been replaced, and with `group_conflict` while
    the group is in other use: `details["gateway"]` then says that another coordinator has it. An
    empty list of members gives the group up.
    """

    op = "coordinate_group"
    needs: ClassVar[Mapping[str, str]] = {"op": GATEWAYS}
    group: GroupName
    grant: Annotated[int, Field(ge=1, lt=1 << 63)]
    begins: bool = False  # If so, the grant is written, and need not be there yet.
    # None means that they have not changed.
    members: Annotated[list[ExternalMember], Field(max_length=MAX_GROUP_MEMBERS)] | None = None

    class Reply(WireModel):
        send_members: bool


class ExternalOffset(NamedTuple):
    topic_id: U64
    queue: U32
    offset: U64
    metadata: ShortText = ""

    @property
    def key(self) -> QueueKey:
        return self.topic_id, self.queue


class CommitExternal(Request):
    """Store offsets under a coordinator's grant, or with the grant 0 if the group has no member."""

    op = "commit_external"
    needs: ClassVar[Mapping[str, str]] = {"op": GATEWAYS}
    group: GroupName
    grant: U64
    offsets: Annotated[list[ExternalOffset], Field(max_length=MAX_GROUP_QUEUES)]

    class Reply(WireModel):
        failures: list[tuple[Failure, list[U32]]]  # As for `commit_offsets`.
