"""The follower's role: it copies the log from another replica."""

from functools import partial
from itertools import pairwise

from keelmq.broker.replication.node import Node, log
from keelmq.broker.replication.repair.truncation import Truncator
from keelmq.broker.state.epochs import Epochs, show_epoch
from keelmq.broker.store.commitlog import MAX_UNFLUSHED_BYTES
from keelmq.broker.store.disk import OutOfDescriptors
from keelmq.protocol.commands.replication import FOUNDING, Ack, Append, LeaderHeartbeat, LogSummary
from keelmq.protocol.errors import CorruptData, DiskFull
from keelmq.protocol.features import FEATURE_LEVEL
from keelmq.protocol.packing import Buffer
from keelmq.protocol.record import STARTS_SEGMENT, Kind, RecordHeader, read_records


class Follower:
    """Copies the log of one `source` for one epoch.

    The source is the leader, or the replica whose log a promotion is collecting. The follower first
    matches the source's log, by truncating what the source lacks. Only then does it append records
    and move the high watermark. If a match would drop committed records, it stays unmatched, unless
    an operator has forced a promotion.
    """

    def __init__(
        self, node: Node, source: int, truncator: Truncator, *, forced: bool, keeps_copies: bool
    ) -> None:
        """With `keeps_copies`, it sets aside even uncommitted records that it truncates."""
        self.source = source
        self.epoch = node.epoch
        self.heard_at_tick: int | None = node.ticks  # None once the source is known to be gone
        self._node = node
        self._store = node.store
        self._truncator = truncator
        self._forced = forced
        self._keeps_copies = keeps_copies
        self._matched = False
        self._unrelated = False  # whether the source's records failed to continue this log
        self._source_commit = 0

    @property
    def replicating(self) -> bool:
        """Whether its log matches the source's, and it can take records."""
        return self._matched and not self._store.replaying

    def disconnected(self) -> None:
        self.heard_at_tick = None

    def on_heartbeat(self, heartbeat: LeaderHeartbeat, *, is_sign_of_life: bool) -> None:
        if is_sign_of_life:
            self.heard_at_tick = self._node.ticks
        if heartbeat.offer is not None and not self._store.replaying:
            self._matched = self._match(heartbeat.offer)
            if self._matched:
                self._node.mark_in_touch()
        self.on_commit(heartbeat.commit)
        self.send_ack()

    def on_commit(self, position: int) -> None:
        self._source_commit = max(self._source_commit, position)
        if self.replicating:
            self._store.watermark.advance(min(self._source_commit, self._store.log.end))
            # Until it has caught up, the record that says where the log starts may be yet to come.
            if 0 < self._source_commit <= self._store.log.end:
                self._store.check_start()

    def on_append(self, append: Append, records: memoryview) -> None:
        store = self._store
        starts_log = append.seed and not store.log.starts
        unflushed_bytes = store.log.end - max(store.flusher.position, store.log.start)
        if not self.replicating or (append.position > store.log.end and not starts_log):
            self.send_ack(gap=True)
        elif starts_log or unflushed_bytes < MAX_UNFLUSHED_BYTES:
            position = append.position if starts_log else store.log.end
            if new := records[position - append.position :]:
                self._append(position, new)
        self.on_commit(append.commit)

    def send_ack(self, *, gap: bool = False) -> None:
        node = self._node
        store = self._store
        ack = Ack(
            tick=node.ticks,
            matched=self.replicating,
            end=store.log.end,
            durable=store.durable,
            gap=gap,
            intact=node.hard_state.intact,
            eligible=node.eligible,
            full=store.space.is_full,
            feature_level=FEATURE_LEVEL,
            sync_flush=store.options.sync_flush,
            probe_id=store.archive.confirmed_probe_id,
        )
        node.send(self.source, ack)

    def _match(self, theirs: LogSummary) -> bool:
        """Truncate what the source does not have. Return False if that is not allowed."""
        node = self._node
        store = self._store
        end = store.log.end
        if not store.log.starts:
            return True
        if self._unrelated or node.log_id not in (0, theirs.log_id):
            node.report_problem("log", describe_unrelated_log(node, self.source))
            return False
        shared = store.state.epochs.shared_with(Epochs(theirs.epochs), end)
        # With no epoch in common, either retention has passed this log or it was never theirs.
        outdated = shared < theirs.start
        forced = self._forced or theirs.forced_epoch > store.state.epochs.last
        if not outdated and shared == end:
            return True
        if not outdated and shared < store.watermark.position and node.log_id and not forced:
            node.report_problem(
                "log",
                f"staying out of the group: broker {self.source} leads epoch "
                f"{show_epoch(self.epoch)} without the committed records from {shared} to "
                f"{store.watermark.position}, which this replica has. To give them up, move this "
                "data folder away and start again",
            )
            return False
        keep_copy = shared < end and (forced or (self._keeps_copies and not outdated))
        # A replay needs the snapshot that came before the last deletion.
        lacks_snapshot = forced and store.log.start > 0 and shared < store.state.log_start_set_by
        starts_over = outdated or lacks_snapshot or shared <= store.log.start
        if starts_over and node.hard_state.settled != FOUNDING and not node.persisted:
            return False  # With an empty log, only the hard state can refuse outdated candidates.
        if not self._truncator.truncate(None if starts_over else shared, keep_copy=keep_copy):
            return False
        if starts_over:
            log.info("copying the whole log from broker %d, from %d on", self.source, theirs.start)
        else:
            log.info("dropped %d bytes that broker %d does not have", end - shared, self.source)
        return True

    def _append(self, position: int, records: memoryview) -> None:
        try:
            parsed = list(read_records(records))
        except CorruptData as error:
            problem = f"broker {self.source} sent damaged records: {error}"
            self._node.report_problem("stream", problem)
            return
        headers = [header for header, _payload in parsed]
        payloads: list[Buffer] = [payload for _header, payload in parsed]
        if headers[0].position != position or not self._continues_log(headers[0]):
            return
        # One write cannot span two segments.
        firsts = [
            at for at, header in enumerate(headers) if not at or header.flags & STARTS_SEGMENT
        ]
        try:
            for first, stop in pairwise([*firsts, len(headers)]):
                last = headers[stop - 1]
                begin = headers[first].position - position
                end = last.position + last.size - position
                self._write(headers[first:stop], payloads[first:stop], records[begin:end])
        except (DiskFull, OutOfDescriptors) as error:
            self._node.report_problem("disk", f"falling behind: {error}")
        self._store.appended()

    def _write(self, headers: list[RecordHeader], payloads: list[Buffer], records: Buffer) -> None:
        # Messages may use the reserve too, since the record that frees space may come after them.
        vital = all(header.kind != Kind.MESSAGES for header in headers)
        write = partial(self._store.write, headers, payloads, [records])
        self._store.space.write_small(write, vital=vital)

    def _continues_log(self, header: RecordHeader) -> bool:
        """Equal epochs should mean equal records, but a data folder may have been copied."""
        if self._store.state.last_crc not in (0, header.previous_crc):
            self._matched = False
            self._unrelated = True
        return self._matched


def describe_unrelated_log(node: Node, peer: int) -> str:
    return (
        f"the log in {node.store.disk.show('')} is unrelated to broker {peer}'s, so one of the two "
        "has another group's data folder: give that one its own folder, or an empty one"
    )
