"""The payloads of the records that are not batches. Each is a model, stored as a msgpack map."""

from typing import Any, ClassVar, NamedTuple, Self

from pydantic import Field, ValidationError

from keelmq.broker.state.rows import newer_release
from keelmq.protocol.commands.replication import MemberState
from keelmq.protocol.commands.routes import KnownBrokerGroup
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.packing import Buffer, unpack
from keelmq.protocol.record import Kind
from keelmq.protocol.wire_model import WireModel, invalid_field

SNAPSHOT_FORMAT = 1


class Change(WireModel):
    kind: ClassVar[Kind]

    @classmethod
    def from_payload(cls, payload: Buffer) -> Self:
        """Unlike `parse`, this refuses the extra items of a tuple, which must not be lost."""
        try:
            return cls.model_validate(unpack(payload))
        except ValidationError as error:
            if any(each["type"] == "too_long" for each in error.errors(include_input=False)):
                raise newer_release(f"a {cls.kind.name.lower()} record has a longer row") from None
            raise invalid_field(cls, error) from None


class EpochOpened(Change):
    kind = Kind.EPOCH
    leader_id: int
    forced: bool = False  # If so, replicas may drop committed records of earlier epochs.


class TopicChanged(Change):
    kind = Kind.TOPIC
    topic_id: int
    layout: TopicLayout | None  # None deletes the topic.
    catalog: str
    catalog_version: int


class GroupChange(Change):
    """New offsets of a consumer group. A row is a topic id, a queue and a `StoredOffset`."""

    kind = Kind.GROUP
    group: str
    places: list[tuple[int | str, ...]] | None  # None deletes the group.


class AccessChanged(Change):
    kind = Kind.ACCESS
    read_only: bool


class FeatureLevelRaised(Change):
    kind = Kind.FEATURE_LEVEL
    level: int


class ClusterChanged(Change):
    kind = Kind.CLUSTER
    cluster_id: int
    members: list[KnownBrokerGroup]


class Member(NamedTuple):
    id: int
    address: str
    state: MemberState


class ConfigurationChanged(Change):
    kind = Kind.CONFIGURATION
    members: list[Member]


class Trim(NamedTuple):
    """Drops a producer's streams that were last written by this time, and at most at `floor`."""

    producer_id: int
    up_to_ms: int
    floor: int


class ProducersForgotten(Change):
    kind = Kind.FORGET_PRODUCERS
    closed: list[int] = Field(default=[])
    trims: list[Trim] = Field(default=[])


class StepsTaken(Change):
    kind = Kind.STEPS
    steps: list[Any]


class LogStartMoved(Change):
    """Once committed, segments before `position` may be deleted."""

    kind = Kind.LOG_START
    position: int
    starts: list[tuple[int, list[int]]]  # Each topic id has its queues' first offsets.


class ArchivedObject(NamedTuple):
    """An object of the archive. The last three fields are the highest among its records."""

    id: int
    first: int
    end: int
    size: int
    span_s: int  # Its first record is so much older than its last.
    latest_ms: int
    steady_ms: int
    epoch: int


class AddedObject(NamedTuple):
    """It takes the place of any object that has some of its offsets."""

    topic_id: int
    queue: int
    start: int  # The queue starts here.
    archived: ArchivedObject


class QueueStart(NamedTuple):
    """The objects that end by this offset leave the queue."""

    topic_id: int
    queue: int
    start: int


class ArchiveChanged(Change):
    """A field that is None stays as it was."""

    kind = Kind.ARCHIVE
    added: list[AddedObject] = Field(default=[])
    starts: list[QueueStart] = Field(default=[])
    probe_id: int | None = None  # The archive that has this probe is the log's.
    is_shared: bool | None = None  # whether every replica has found that probe
    presences: list[int] | None = None  # The log's leaders drew these ids for their files.
    topic_retention_ms: int | None = None  # This is the latest `--topic-retention`.


class Snapshot(Change):
    """This is what a replay needs to number messages. The larger tables follow in parts."""

    kind = Kind.SNAPSHOT
    format: int = SNAPSHOT_FORMAT
    log_id: int
    group: str  # This is the broker group.
    log_start: int
    elapsed_ms: int
    epochs: list[tuple[int, int]]
    forced_epoch: int = 0
    read_only: bool = False
    ahead_ms: int = 0
    time_ms: int = 0  # This is the time of the record before.
    clock_runs: list[tuple[int, int, bool]] = Field(default=[])
    catalog: str | None
    catalog_version: int
    topics: list[tuple[TopicLayout, list[int], list[int]]]  # with queues' log starts and ends


class SnapshotPart(Change):
    """Rows of one table, as they stand at this record's own position.

    Other records may come between the parts. Each row replaces whatever a replay has made of the
    records before it, so the table is right once the snapshot ends.
    """

    kind = Kind.SNAPSHOT_PART
    table: str
    rows: list[Any]


class SnapshotEnd(Change):
    kind = Kind.SNAPSHOT_END
    began_at: int
