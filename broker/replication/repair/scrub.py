"""Finding damage in the log, and overwriting it with another replica's sound copy."""

from collections.abc import Callable
from functools import partial

from keelmq.broker.replication.config import ticks
from keelmq.broker.replication.node import Node, log
from keelmq.broker.replication.progress import APPEND_BYTES
from keelmq.broker.store.disk import is_disk_full
from keelmq.broker.store.scan import read_sound_records
from keelmq.protocol.commands.replication import RepairReply, RepairRequest
from keelmq.protocol.errors import CorruptData
from keelmq.protocol.packing import Buffer
from keelmq.protocol.record import STARTS_SEGMENT, read_records

_REQUEST_EVERY_TICKS = ticks(200)
_EXPECT_REPAIR_TICKS = ticks(10_000)
# Each read takes `APPEND_BYTES`, so a scrub takes 10 MiB a second from the disk.
_READ_EVERY_TICKS = ticks(100)
_SCRUB_EVERY_TICKS = ticks(86_400_000)


class Scrubber:
    """Reads the whole log at each start and once a day, and repairs all known damage.

    It asks the peers in turn for a copy, and answers their requests. An epoch and a position name
    the same record on every replica, so any peer that has it will do, and nothing is truncated.
    """

    def __init__(self, node: Node, on_repaired: Callable[[], None]) -> None:
        self._node = node
        self._store = node.store
        self._on_repaired = on_repaired
        self._requests_sent = 0
        self._ticks_without_repair = 0
        self._reading_for_peer = False
        self._reading_for_scrub = False
        # The current scrub has checked the log up to the first of these, and ends at the second.
        self._scrubbed = 0
        self._scrub_end = node.store.log.end

    @property
    def expects_repair(self) -> bool:
        """Whether a reader that meets damage should wait."""
        return bool(self._node.peers) and self._ticks_without_repair < _EXPECT_REPAIR_TICKS

    def tick(self) -> None:
        node = self._node
        store = self._store
        if not node.peers or store.replaying:
            return
        store.forget_damage(0, store.state.log_start)
        self._ticks_without_repair = self._ticks_without_repair + 1 if store.damaged else 0
        if store.damaged and node.ticks % _REQUEST_EVERY_TICKS == 0:
            # Each damaged position is requested from every peer in turn.
            self._requests_sent += 1
            turn, peer_index = divmod(self._requests_sent, len(node.peers))
            position = sorted(store.damaged)[turn % len(store.damaged)]
            self._request_copy(node.peers[peer_index], position)
        if node.ticks % _SCRUB_EVERY_TICKS == 0 and self._scrubbed >= self._scrub_end:
            self._scrubbed = 0
            self._scrub_end = store.log.end
        if node.ticks % _READ_EVERY_TICKS == 0:
            self._scrub_next()

    def on_truncated(self) -> None:
        self._scrub_end = min(self._scrub_end, self._store.log.end)
        if not self._store.log.starts:
            self._scrubbed = 0

    def on_repair_request(self, peer: int, request: RepairRequest) -> None:
        position = request.position

        def send(records: Buffer | Exception) -> None:
            self._reading_for_peer = False
            if not isinstance(records, Exception):
                self._node.send(peer, RepairReply(position=position), [records])

        has_record = (
            self._store.log.start <= position < self._store.log.end
            and self._epoch_at(position) == request.record_epoch
        )
        if has_record and not self._reading_for_peer:
            self._reading_for_peer = True
            self._read(position, send)

    def on_repair_reply(self, peer: int, position: int, records: memoryview) -> None:
        store = self._store
        if position not in store.damaged:
            return
        try:
            headers = [header for header, _payload in read_records(records)]
        except CorruptData:
            return
        end = position
        for header in headers:
            belongs_here = header.position == end and header.epoch == self._epoch_at(end)
            if not belongs_here or end + header.size > store.log.end:
                break
            end += header.size
        if end == position:
            return
        starts_segment = bool(headers[0].flags & STARTS_SEGMENT)
        try:
            store.log.overwrite(position, records[: end - position], new_segment=starts_segment)
        except OSError as error:
            if not is_disk_full(error):
                raise
            return
        where = store.log.describe_position(position)
        log.info("repaired %s with a copy from broker %d", where, peer)
        store.forget_damage(position, end)
        self._ticks_without_repair = 0
        if end < store.log.end and not self._check_record(end):
            self._request_copy(peer, end)
        elif not store.damaged:
            self._on_repaired()

    def _request_copy(self, peer: int, position: int) -> None:
        request = RepairRequest(position=position, record_epoch=self._epoch_at(position))
        self._node.send(peer, request)

    def _scrub_next(self) -> None:
        store = self._store
        position = self._scrubbed = max(self._scrubbed, store.log.start, store.state.log_start)
        if position < min(self._scrub_end, store.stable_position) and not self._reading_for_scrub:
            self._reading_for_scrub = True
            self._read(position, partial(self._on_scrubbed, position))

    def _on_scrubbed(self, position: int, records: Buffer | Exception) -> None:
        store = self._store
        self._reading_for_scrub = False
        if position != self._scrubbed or not store.log.start <= position < self._scrub_end:
            return
        if not isinstance(records, Exception):
            self._scrubbed = min(position + len(records), self._scrub_end)
        elif not self._check_record(position) and not self.expects_repair:
            self._scrubbed = store.log.segment_at(position).end

    def _check_record(self, position: int) -> bool:
        """Return whether the record here is sound, and note the damage if it is not."""
        try:
            read_sound_records(self._store.disk, self._store.log.segment_at(position), position, 0)
        except CorruptData as error:
            self._store.note_damage(position, str(error))
            return False
        return True

    def _read(self, position: int, done: Callable[[Buffer | Exception], None]) -> None:
        segment = self._store.log.segment_at(position)
        read = partial(read_sound_records, self._store.disk, segment, position, APPEND_BYTES)
        self._store.scheduler.off_loop("read", read, done)

    def _epoch_at(self, position: int) -> int:
        return self._store.state.epochs.before(position + 1)
