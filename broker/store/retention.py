"""Retention: the leader decides where the log starts, and writes that down.

Each replica deletes the segments once that record is committed. See `housekeeping`.

Ages go by the log's steady time, so that no wall clock can make a message seem older than it is.
"""

from collections.abc import Callable
from itertools import pairwise

from keelmq.broker.state.changes import LogStartMoved
from keelmq.broker.store.keeper import QueueEnds
from keelmq.broker.store.relocator import PendingRelocator
from keelmq.broker.store.writer import Writer
from keelmq.protocol.errors import Busy, CorruptData
from keelmq.protocol.packing import unpack
from keelmq.protocol.record import (
    MAX_HEADER_BYTES,
    Kind,
    RecordHeader,
    decode_header,
    verified_payload,
)
from keelmq.protocol.units import KIB

_MAX_SEGMENTS_PER_PASS = 256
# A crash loses the steady time since the last record, so a quiet log notes it this often.
_NOTES_PER_RETENTION = 16
_SHORTEST_NOTE_GAP_MS = 1000
_LONGEST_NOTE_GAP_MS = 600_000
# A log that is this many times its limit takes large writes only as fast as it can relocate.
_THROTTLE_AT = 1.1
_NEVER_THROTTLED_BYTES = 64 * KIB


class Retention:
    """Moves the log's start to the start of a later segment, for one epoch of a leader.

    The start never passes a pending message, what the store's `Keeper` holds back, nor the last
    complete snapshot. It moves again only once the previous move is committed.
    """

    def __init__(self, writer: Writer, may_write: Callable[[], bool]) -> None:
        self._writer = writer
        self._store = writer.store
        self.relocator = PendingRelocator(writer, may_write)
        self._opened_ms: dict[int, int] = {}  # when each segment was begun, by its start
        self._enforced_at = self._progress()

    @property
    def has_news(self) -> bool:
        """Whether a pass should come early. A burst can fill many segments between regular ones."""
        is_limited = self._store.options.retention_bytes is not None
        return is_limited and self._progress() != self._enforced_at

    def _progress(self) -> tuple[list[int], int, int]:
        store = self._store
        return store.log.starts[-1:], self.relocator.cleared, store.state.archive.revision

    def enforce(self) -> None:
        store = self._store
        now_ms = self._writer.clock.steady_ms()
        if store.state.log_start_set_by > store.watermark.position:
            return
        self._enforced_at = self._progress()
        self._roll_by_age(now_ms)
        max_bytes = self._max_bytes()
        kept = [start for start in store.log.starts if start >= store.state.log_start]
        starts = []
        for oldest, following in pairwise(kept[: _MAX_SEGMENTS_PER_PASS + 1]):
            too_large = max_bytes is not None and store.log.end - oldest > max_bytes
            # A segment's last record is no younger than the next one's first.
            age_ms = self.age_ms(following, now_ms)
            if too_large or (age_ms is not None and age_ms >= store.options.retention_ms):
                starts.append(following)
            elif age_ms is not None:  # A segment of unknown age is deleted along with a later one.
                break
        self._move_start(starts)
        self._clear_ahead(kept)
        if len(kept) > 1 or store.state.segment_has_data:
            self._note_time(now_ms)

    def admit_messages(self, size: int) -> None:
        """Raise `Busy` if the log has outgrown its limit while pending messages are relocated."""
        if size > _NEVER_THROTTLED_BYTES and self.relocator.is_outrun:
            max_bytes = self._max_bytes()
            log_bytes = self._store.log.end - self._store.state.log_start
            if max_bytes is not None and log_bytes > _THROTTLE_AT * max_bytes:
                raise Busy("the log is over --retention-size until pending messages are relocated")

    def _max_bytes(self) -> int | None:
        max_bytes = self._store.options.retention_bytes
        if max_bytes is None:
            return None
        # Otherwise the copies of pending messages would soon need to be relocated again.
        return max_bytes + 3 * self._store.state.pending.record_bytes

    def _clear_ahead(self, kept: list[int]) -> None:
        """Begin to relocate while the log still has room for the copies."""
        store = self._store
        pending_bytes = store.state.pending.record_bytes
        if store.options.retention_bytes is not None and pending_bytes:
            before = store.log.end - store.options.retention_bytes - 2 * pending_bytes
            self.relocator.clear_ahead([end for start, end in pairwise(kept) if start < before])

    def trim_toward(self, position: int) -> None:
        """Move the log's start as far toward this segment's start as is possible now."""
        store = self._store
        if store.state.log_start_set_by <= store.watermark.position:
            log_start = store.state.log_start
            self._move_start([start for start in store.log.starts if log_start < start <= position])

    def roll(self) -> None:
        if self._store.state.segment_has_data:
            self._writer.snapshot(roll=True, vital=True)

    def _move_start(self, starts: list[int]) -> None:
        """Move it to the last of these positions that has no pending message before it."""
        starts = starts and self._store.keeper.passable(starts)
        if starts:
            self.relocator.clear(starts)
            starts = [position for position in starts if position <= self.relocator.cleared]
        if starts and starts[-1] > self._last_snapshot_start():
            self._writer.snapshot(vital=True)  # What is left must contain a complete one.
        for position in reversed(starts):
            if position <= self._last_snapshot_start() and self.start_at(position):
                break

    def _note_time(self, now_ms: int) -> None:
        """Write a record that changes nothing, if the log is behind the clocks."""
        state = self._store.state
        gap_ms = self._store.options.retention_ms // _NOTES_PER_RETENTION
        gap_ms = min(max(gap_ms, _SHORTEST_NOTE_GAP_MS), _LONGEST_NOTE_GAP_MS)
        has_jumped = self._writer.clock.unlogged_skew_ms(state.clock) is not None
        if now_ms - state.clock.steady_ms >= (_SHORTEST_NOTE_GAP_MS if has_jumped else gap_ms):
            self._writer.append(LogStartMoved(position=state.log_start, starts=[]))

    def _last_snapshot_start(self) -> int:
        start, _end = self._store.state.last_snapshot
        return start

    def _roll_by_age(self, now_ms: int) -> None:
        """Begin a new segment in time, or a quiet broker's only one would never expire."""
        age_ms = self.age_ms(self._store.log.starts[-1], now_ms)
        if age_ms is None or age_ms >= self._store.options.roll_after_ms:
            self.roll()

    def age_ms(self, start: int, now_ms: int) -> int | None:
        """`now_ms` is a steady time. Return None if the head is damaged, or from the future."""
        if start not in self._opened_ms:
            header = self._first_header(start)
            self._opened_ms[start] = header.steady_ms if header else 0
        opened_ms = self._opened_ms[start]
        return now_ms - opened_ms if 0 < opened_ms <= now_ms else None

    def start_at(self, position: int) -> bool:
        """Write that the log starts here. Return False if that must wait, or for damage."""
        ends = self.ends_at(position)
        keeper = self._store.keeper
        if ends is None or not keeper.give_up(keeper.losses(position, ends)):
            return False
        change = LogStartMoved.model_construct(position=position, starts=list(ends.items()))
        self._writer.append(change, vital=True)
        self._opened_ms = {start: ms for start, ms in self._opened_ms.items() if start >= position}
        return True

    def ends_at(self, position: int) -> QueueEnds | None:
        """Read each queue's offset from the snapshot at a segment's head, unless it is damaged."""
        log = self._store.log
        header = self._first_header(position)
        if header is None or header.kind != Kind.SNAPSHOT:
            return None
        try:
            payload = verified_payload(header, memoryview(log.read(position, header.size)))
        except CorruptData as error:
            self._store.note_damage(position, str(error))
            return None
        # Parsing it with the models would block the loop if there are many topics.
        return {layout["topic_id"]: ends for layout, _starts, ends in unpack(payload)["topics"]}

    def _first_header(self, start: int) -> RecordHeader | None:
        try:
            return decode_header(self._store.log.read(start, MAX_HEADER_BYTES))
        except CorruptData as error:
            self._store.note_damage(start, str(error))
            return None
