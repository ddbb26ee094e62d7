"""The state of a broker group, and how each record changes it.

A replay may begin at any snapshot record. It can number messages from there on, and is `complete`
once it has passed the end of a snapshot.
"""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

from keelmq.broker.state.archive import Archive
from keelmq.broker.state.changes import (
    SNAPSHOT_FORMAT,
    AccessChanged,
    ArchiveChanged,
    ClusterChanged,
    ConfigurationChanged,
    EpochOpened,
    FeatureLevelRaised,
    GroupChange,
    LogStartMoved,
    ProducersForgotten,
    Snapshot,
    SnapshotEnd,
    SnapshotPart,
    StepsTaken,
    TopicChanged,
)
from keelmq.broker.state.clock_runs import ClockRuns
from keelmq.broker.state.cluster import Cluster
from keelmq.broker.state.configuration import Configuration, LoggedConfiguration
from keelmq.broker.state.deletions import Deletions
from keelmq.broker.state.epochs import Epochs
from keelmq.broker.state.feature_level import FeatureLevel
from keelmq.broker.state.offsets import Offsets
from keelmq.broker.state.pending import Pending, Step
from keelmq.broker.state.producers import Producers
from keelmq.broker.state.queries import StateQueries
from keelmq.broker.state.rows import newer_release
from keelmq.broker.state.shares import Shares
from keelmq.broker.state.topics import Topic, Topics
from keelmq.protocol.packing import Buffer, peek
from keelmq.protocol.record import STARTS_SEGMENT, Kind, RecordHeader, steps_of

# A leader's clock may jump. One record moves `elapsed_ms` on by no more than this.
_MAX_CLOCK_JUMP_MS = 60_000
# A segment that has only these kinds is not worth rolling.
_BOOKKEEPING = {
    Kind.SNAPSHOT,
    Kind.SNAPSHOT_PART,
    Kind.SNAPSHOT_END,
    Kind.LOG_START,
    Kind.EPOCH,
    Kind.FEATURE_LEVEL,
    Kind.CLUSTER,
    Kind.CONFIGURATION,
    Kind.ARCHIVE,
}


class Table(Protocol):
    """State that is too large for one record, and is snapshotted in parts."""

    def parts(self, elapsed_ms: int) -> Iterator[list[Any]]:
        """Yield the rows in parts, each as it stands when it is asked for."""

    def restore(self, rows: list[Any]) -> None: ...


def _pending_tables(pending: Pending) -> dict[str, Table]:
    return {
        "timers": pending.timers,
        "transactions": pending.transactions,
        "parked": pending.parking,
    }


class State(StateQueries):
    """Owns the tables, and what the log says of itself.

    The same records give the same state on every replica, and nothing but `apply` changes it. A
    record is applied when it is appended, so the state can be ahead of the commit position.

    It is not `complete` at first, nor after `invalidate`, until it has read a whole snapshot.
    """

    def __init__(self, broker_group: str) -> None:
        self.feature_level = FeatureLevel()
        self.configuration = LoggedConfiguration()
        self.cluster = Cluster()
        self.topics = Topics()
        self.archive = Archive(self.topics)
        self.producers = Producers()
        self.offsets = Offsets()
        self.shares = Shares(self.offsets)
        self.deletions = Deletions()
        self.pending = Pending()
        self.epochs = Epochs()
        self.clock = ClockRuns()
        self.tables: dict[str, Table] = {
            "feature_level": self.feature_level,
            "configuration": self.configuration,
            "cluster": self.cluster,
            "producers": self.producers,
            "floors": self.producers.floors,
            "offsets": self.offsets,
            "shares": self.shares,
            "rosters": self.shares.rosters,
            "deletions": self.deletions,
            **_pending_tables(self.pending),
            "cancellations": self.pending.cancellations,
            "decisions": self.pending.decisions,
            "resent": self.pending.resent,
            "dismissed": self.pending.dismissed,
            "archive": self.archive,
            "archive_settings": self.archive.settings,
        }

        self.log_id = 0  # The log's first leader draws it, to tell unrelated logs apart.
        self.broker_group = broker_group
        self.forced_epoch = 0  # This is the latest epoch that a forced promotion opened.
        self.topics_changed_by = 0  # This is the end position of the last topic record.
        self.read_only = False
        self.last_crc = 0
        self.time_ms = 0
        self.elapsed_ms = 0  # The log's own clock never goes back, and never jumps far.
        self.log_start = 0
        self.log_start_set_by = 0  # This is the end position of the record that moved it.
        self.complete = False
        self.last_snapshot = (0, 0)  # The last complete one runs between these positions.
        self.records_since_snapshot = 0
        self.segment_has_data = False
        self.data_steady_ms = 0  # No message in the log is from a later steady time.
        self._batch_stamp: tuple[int, ...] | None = None  # of the last record, if it had messages
        self._snapshot_began_at: int | None = None
        # A missing record may have released a pending message. This then gathers the pending rows
        # of the next snapshot, so that all others can be dropped.
        self._snapshot_pending: Pending | None = None

    def apply(self, header: RecordHeader, payload: Buffer) -> None:
        """Apply the next record. The payload of a batch is not needed."""
        stamp = header.kind, header.epoch, header.time_ms, header.steady_ms
        if stamp == self._batch_stamp and not header.extensions:
            # Batches that were written together differ in nothing else that the state keeps.
            self.last_crc = header.crc
            self.records_since_snapshot += 1
            self._on_messages(header, payload)
        else:
            self._apply_any(header, payload)
            self._batch_stamp = stamp if header.kind == Kind.MESSAGES else None

    def _apply_any(self, header: RecordHeader, payload: Buffer) -> None:
        # A replay that begins at a snapshot does not know the time of the record before it, so
        # no replica counts that interval.
        if header.kind != Kind.SNAPSHOT and 0 < self.time_ms < header.time_ms:
            self.elapsed_ms += min(header.time_ms - self.time_ms, _MAX_CLOCK_JUMP_MS)
        self.time_ms = header.time_ms
        self.last_crc = header.crc
        self.records_since_snapshot += 1
        if header.kind not in _BOOKKEEPING:
            self.segment_has_data = True
            self.data_steady_ms = header.steady_ms
        if header.kind not in self._APPLY:
            raise newer_release(
                f"the record at position {header.position} is of kind {header.kind}"
            )
        self._APPLY[header.kind](self, header, payload)
        if header.extensions:
            for step in steps_of(header):
                self._take_step(step, header)
        last_epoch = self.epochs.last
        if header.kind != Kind.FILLER:  # A filler's times are only borrowed.
            self.clock.apply(header, last_epoch)
        if header.epoch > last_epoch:
            self.epochs.pairs.append((header.epoch, header.position))

    def invalidate(self) -> None:
        """A record is missing here. It may have been anything, so believe the next snapshot."""
        self.complete = False
        self._snapshot_began_at = None
        self._snapshot_pending = Pending()

    def snapshot(self) -> Snapshot:
        return Snapshot.model_construct(
            log_id=self.log_id,
            group=self.broker_group,
            log_start=self.log_start,
            elapsed_ms=self.elapsed_ms,
            epochs=self.epochs.pairs,
            forced_epoch=self.forced_epoch,
            read_only=self.read_only,
            ahead_ms=self.pending.ahead_ms,
            time_ms=self.clock.time_ms,
            clock_runs=self.clock.runs,
            catalog=self.topics.catalog,
            catalog_version=self.topics.catalog_version,
            topics=[(it.layout, it.log_starts, it.ends) for it in self.topics.by_id.values()],
        )

    def snapshot_parts(self) -> Iterator[SnapshotPart]:
        for name, table in self.tables.items():
            for rows in table.parts(self.elapsed_ms):
                if rows:
                    yield SnapshotPart.model_construct(table=name, rows=rows)

    def _topic_of(self, header: RecordHeader) -> Topic:
        topic = self.topics.by_id.get(header.topic_id)
        if topic is None or header.queue >= len(topic.ends):
            return self.topics.adopt(header.topic_id, header.queue, self.broker_group)
        return topic

    def _on_messages(self, header: RecordHeader, payload: Buffer) -> None:
        self._topic_of(header).ends[header.queue] = header.first_offset + header.messages
        if header.producer_id:
            self.producers.apply(header, self.elapsed_ms)

    def _on_pending_batch(self, header: RecordHeader, payload: Buffer) -> None:
        self._topic_of(header)
        if header.producer_id:
            self.producers.apply(header, self.elapsed_ms)

    def _on_steps(self, header: RecordHeader, payload: Buffer) -> None:
        for step in StepsTaken.from_payload(payload).steps:
            self._take_step(step, header)

    def _take_step(self, step: Step, header: RecordHeader) -> None:
        if not self.shares.apply(step, header.position):
            self.pending.apply(step, header, self.elapsed_ms)

    def _on_filler(self, header: RecordHeader, payload: Buffer) -> None:
        self.last_crc = 0  # The next record names the checksum of what stood here.
        if header.messages:
            self._on_messages(header, payload)
        elif header.topic_id:
            self._on_pending_batch(header, payload)
        else:
            self.invalidate()

    def _on_epoch(self, header: RecordHeader, payload: Buffer) -> None:
        if EpochOpened.from_payload(payload).forced:
            self.forced_epoch = header.epoch

    def _on_topic(self, header: RecordHeader, payload: Buffer) -> None:
        change = TopicChanged.from_payload(payload)
        self.topics.apply(change)
        if change.layout is None:
            self.deletions.add(change.topic_id, change.catalog_version)
        self.topics_changed_by = header.position + header.size
        for topic in self.topics.removed:
            self.archive.forget_topic(topic.layout.topic_id)
            self.shares.forget_topic(topic.layout.topic_id)
            self.offsets.forget_topic(topic.layout.topic_id)
            self.pending.forget_topic(topic.layout.topic_id)
            self._forget_resent_letters()

    def _on_access(self, header: RecordHeader, payload: Buffer) -> None:
        self.read_only = AccessChanged.from_payload(payload).read_only

    def _on_feature_level(self, header: RecordHeader, payload: Buffer) -> None:
        self.feature_level.raise_to(FeatureLevelRaised.from_payload(payload).level)

    def _on_cluster(self, header: RecordHeader, payload: Buffer) -> None:
        self.cluster.apply(ClusterChanged.from_payload(payload))

    def _on_configuration(self, header: RecordHeader, payload: Buffer) -> None:
        members = ConfigurationChanged.from_payload(payload).members
        self.configuration.latest = Configuration(members, (header.epoch, header.position))

    def _on_forget_producers(self, header: RecordHeader, payload: Buffer) -> None:
        self.producers.forget(ProducersForgotten.from_payload(payload), self.elapsed_ms)

    def _on_group(self, header: RecordHeader, payload: Buffer) -> None:
        change = GroupChange.from_payload(payload)
        self.offsets.apply(change)
        if change.places is None:
            self.shares.forget_group(change.group)
            self.pending.parking.forget_group(change.group)

    def _on_log_start(self, header: RecordHeader, payload: Buffer) -> None:
        change = LogStartMoved.from_payload(payload)
        # Until this record is committed, followers from before the new start must still match.
        self.epochs.forget_before(self.log_start)
        self.clock.forget_before(change.position)
        if change.position != self.log_start:  # Otherwise the record only notes the time.
            self.log_start = change.position
            self.log_start_set_by = header.position + header.size
        for topic_id, starts in change.starts:
            if topic := self.topics.by_id.get(topic_id):
                topic.starts[: len(starts)] = topic.log_starts[: len(starts)] = starts
        if change.starts:
            self.archive.log_starts_moved()
            self._forget_resent_letters()

    def _on_archive(self, header: RecordHeader, payload: Buffer) -> None:
        change = ArchiveChanged.from_payload(payload)
        self.archive.apply(change)
        if change.starts:
            self._forget_resent_letters()

    def _forget_resent_letters(self) -> None:
        """Until the archive's table is restored, a queue may seem to start later than it does."""
        if self.complete:
            self.pending.resent.forget_before(self.topics.start_of)
            self.pending.dismissed.forget_before(self.topics.start_of)

    def _on_snapshot(self, header: RecordHeader, payload: Buffer) -> None:
        self.records_since_snapshot = 0
        self._snapshot_began_at = header.position
        if header.flags & STARTS_SEGMENT:
            self.segment_has_data = False
        if (version := peek(payload, "format")) > SNAPSHOT_FORMAT:
            raise newer_release(f"a snapshot has format {version}")
        if self.complete:
            return
        snapshot = Snapshot.from_payload(payload)
        if self._snapshot_pending:
            self._snapshot_pending = Pending()
        if not self.log_id and not header.flags & STARTS_SEGMENT:
            self.segment_has_data = True  # The replay began in the middle of a segment.
        self.log_id = snapshot.log_id
        self.broker_group = snapshot.group
        self.log_start = snapshot.log_start
        self.log_start_set_by = header.position + header.size
        self.elapsed_ms = snapshot.elapsed_ms
        self.read_only = snapshot.read_only
        self.epochs = Epochs(snapshot.epochs)
        self.clock = ClockRuns(snapshot.time_ms, snapshot.clock_runs)
        self.data_steady_ms = header.steady_ms
        self.forced_epoch = snapshot.forced_epoch
        self.pending.ahead_ms = snapshot.ahead_ms
        self.topics.restore(snapshot)
        self.archive.log_starts_moved()

    def _on_snapshot_part(self, header: RecordHeader, payload: Buffer) -> None:
        if (table := peek(payload, "table")) not in self.tables:
            raise newer_release(f"a snapshot has the table {table!r}")
        if not self.complete:
            rows = SnapshotPart.from_payload(payload).rows
            self.tables[table].restore(rows)
            if self._snapshot_pending and table in (
                listed := _pending_tables(self._snapshot_pending)
            ):
                listed[table].restore(rows)

    def _on_snapshot_end(self, header: RecordHeader, payload: Buffer) -> None:
        began_at = SnapshotEnd.from_payload(payload).began_at
        if began_at == self._snapshot_began_at:
            if self._snapshot_pending:
                self.pending.drop_unlisted(self._snapshot_pending, began_at)
            if not self.complete:
                self.complete = True
                self._forget_resent_letters()
            self._snapshot_pending = None
            self.last_snapshot = began_at, header.position + header.size

    _APPLY: ClassVar[dict[int, Callable[["State", RecordHeader, Buffer], None]]] = {
        Kind.MESSAGES: _on_messages,
        Kind.SNAPSHOT: _on_snapshot,
        Kind.SNAPSHOT_PART: _on_snapshot_part,
        Kind.SNAPSHOT_END: _on_snapshot_end,
        Kind.EPOCH: _on_epoch,
        Kind.TOPIC: _on_topic,
        Kind.LOG_START: _on_log_start,
        Kind.FILLER: _on_filler,
        Kind.GROUP: _on_group,
        Kind.ACCESS: _on_access,
        Kind.HELD: _on_pending_batch,
        Kind.STEPS: _on_steps,
        Kind.FEATURE_LEVEL: _on_feature_level,
        Kind.CLUSTER: _on_cluster,
        Kind.CONFIGURATION: _on_configuration,
        Kind.FORGET_PRODUCERS: _on_forget_producers,
        Kind.ARCHIVE: _on_archive,
    }
