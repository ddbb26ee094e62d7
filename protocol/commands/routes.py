"""Commands that a NameServer answers: brokers register, clients look up."""

from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar

from pydantic import Field

from keelmq.protocol.addresses import Address
from keelmq.protocol.commands.replication import FOUNDING, Stamp
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.features import IDENTITY, ROUTE_CHANGES
from keelmq.protocol.limits import MAX_TOPICS_PER_PAGE
from keelmq.protocol.names import Name
from keelmq.protocol.retention import RetentionMs
from keelmq.protocol.wire_model import U32, U64, Request, ShortText, WireModel

MAX_BROKER_GROUPS = 1000  # So many members fit in one frame's header.


class BrokerRoute(WireModel):
    """One live broker."""

    cluster: Name
    name: Name
    broker_id: U32
    addresses: Annotated[list[Address], Field(min_length=1, max_length=8)]
    epoch: U64
    leader: bool
    catalog: Name | None = None  # This broker group commits topic changes, once there is a topic.
    read_only: bool = False
    # The first release sends none of these.
    mode: ShortText = ""
    cluster_id: U64 = 0
    replaced_id: U64 = 0  # A NameServer sets this to the cluster that it gave up for this one.
    began_empty: bool = False  # Its log had never had a topic when its process started.
    longest_retention_ms: RetentionMs | None = None  # that a topic on it may have, if any
    settled: Stamp = FOUNDING  # the latest committed configuration of its group that it knows of


class KnownBrokerGroup(WireModel):
    """The log that holds a broker group's name in a cluster. `log_id` is 0 if it was forgotten."""

    name: Name
    log_id: U64 = 0
    mode: ShortText = ""
    where: ShortText = ""  # its brokers' addresses
    generation: U64 = 0  # It rises when the name passes to another log, or is forgotten.
    revision: U64 = 0  # It rises when `mode` or `where` changes.

    def rank(self) -> tuple[int, int, int, str, str]:
        """Of two entries for one name the higher is the later. All break a tie the same way."""
        return self.generation, self.revision, self.log_id, self.mode, self.where


Members = Annotated[list[KnownBrokerGroup], Field(max_length=MAX_BROKER_GROUPS)]


def merge_members(
    known: Mapping[str, KnownBrokerGroup], heard: Iterable[KnownBrokerGroup]
) -> list[KnownBrokerGroup]:
    """Return the entries that are later than those known, and as many new ones as fit."""
    later = []
    new = []
    for member in heard:
        if member.name not in known:
            new.append(member)
        elif member.rank() > known[member.name].rank():
            later.append(member)
    return later + new[: MAX_BROKER_GROUPS - len(known)]


class BrokerEvidence(WireModel):
    """The evidence by which a NameServer tells a broker from a stray or a copy."""

    process_id: U64
    log_id: U64 = 0  # It is 0 until the log has had a topic.
    where: ShortText = ""
    catalog_version: U64 = 0
    members: Members = Field(default=[])
    served_epoch: U64 = 0  # A lone broker's data folder last served in this epoch.
    served_end: U64 = 0  # Its log has reached this position.
    since_ms: U64 = 0  # The folder first registered at this NameServer's address then, if ever.
    is_new: bool = True  # That was only minutes ago, if at all.
    was_accepted: bool = False  # This process has been registered at that address.


class Heartbeat(Request):
    """Keeps a broker registered, until it falls silent or its connection closes."""

    op = "heartbeat"
    broker: BrokerRoute
    node_id: U64  # It is in the data folder, and tells a restart from a second broker with one id.
    topics_digest: U64
    claim: BrokerEvidence | None = None

    class Reply(WireModel):
        send_topics: bool
        topics_digest: U64 | None = None  # It has this one's topics, and takes changes to them.
        cluster_id: U64 = 0
        replaced_id: U64 = 0
        members: Members = Field(default=[])
        catalog_versions: dict[Name, U64] = Field(default={})  # by broker group


class ForgetBrokerGroup(Request):
    """Free the name of a broker group that is down, for any log to take."""

    op = "forget_broker_group"
    needs: ClassVar[Mapping[str, str]] = {"op": IDENTITY}
    cluster: Name | None = None
    name: Name

    class Reply(WireModel):
        known: bool


class RegisterTopics(Request):
    """One page of the sender's topics. They replace its old ones when the last page is in.

    With a `base_digest`, the pages have only what has changed since the topics of that digest.
    """

    op = "register_topics"
    needs: ClassVar[Mapping[str, str]] = {"base_digest": ROUTE_CHANGES}
    topics_digest: U64
    page: U32
    last: bool
    topics: Annotated[list[TopicLayout], Field(max_length=MAX_TOPICS_PER_PAGE)]
    base_digest: U64 | None = None
    removed: Annotated[list[Name], Field(max_length=MAX_TOPICS_PER_PAGE)] = Field(default=[])

    class Reply(WireModel):
        pass


class GetRoutes(Request):
    """A cluster's live brokers, and those of the named topics that this NameServer knows.

    With no cluster named, it is the only one, or else `default`.

    It also subscribes the connection to one `routes_changed`. A topic's absence proves nothing:
    the NameServer may have just started.
    """

    op = "get_routes"
    topics: Annotated[list[Name], Field(max_length=MAX_TOPICS_PER_PAGE)]
    cluster: Name | None = None

    class Reply(WireModel):
        clusters: list[Name] = Field(default=[])  # Each of these has a live broker.
        brokers: list[BrokerRoute]
        topics: list[TopicLayout]
        # So many of the names were looked up before the reply was full. Ask again for the rest.
        answered: U32
        revision: U64 | None = None  # The first release sends none.


class GetRouteChanges(Request):
    """The topics that have changed since a `revision` that came over this connection.

    It subscribes the connection as `get_routes` does.
    """

    op = "get_route_changes"
    needs: ClassVar[Mapping[str, str]] = {"op": ROUTE_CHANGES}
    after: U64
    cluster: Name

    class Reply(WireModel):
        revision: U64
        topics: list[Name] | None  # None means that anything may have changed, brokers too.


class RoutesChanged(Request):
    """A notice to a subscribed client that it should ask again."""

    op = "routes_changed"
