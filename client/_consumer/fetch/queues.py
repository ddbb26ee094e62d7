"""The state of one queue that a consumer reads."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import NamedTuple

TopicQueue = tuple[str, int]  # a topic's name and a queue's number, as callers give them


class Position(NamedTuple):
    """An offset, and the epoch in which it was read, or 0 if that is unknown.

    The epoch lets a broker notice that it has lost its tail and reused the offset.
    """

    offset: int
    epoch: int


class OffsetTracker(ABC):
    """Knows how far the caller has got with the decoded messages of a queue."""

    @abstractmethod
    def position(self, queue: "QueueState") -> int:
        """Return the next offset to hand out."""

    @abstractmethod
    def done(self, queue: "QueueState") -> Position:
        """Return the position before which the caller has finished with every message."""

    @abstractmethod
    def manual_commit_offset(self, queue: "QueueState") -> int:
        """Return what `commit()` stores when it is given no offsets."""

    @abstractmethod
    def forget(self, queue: "QueueState") -> None:
        """Stop tracking the queue's messages, because it was moved or removed."""


class Status(Enum):
    LOCATING = auto()  # The broker has yet to say where `start` is, so the offsets mean nothing.
    POSTPONED = auto()  # The broker cannot say so for now, and other queues are read meanwhile.
    READING = auto()
    # These two follow an error that another request would only repeat.
    LOCATE_FAILED = auto()
    READ_FAILED = auto()


class Suspension(Enum):
    """A reason not to fetch a queue for now. Several can apply at once."""

    PAUSED = auto()  # The caller asked for it.
    FENCED = auto()  # A callback of the group is due, or the member's session has lapsed.
    BACKPRESSURED = auto()  # The handlers have enough to do. They go on with what they have.


class QueueState:
    """Owns one queue's status, its suspensions, and the offsets that are fetched and read.

        LOCATING       -> READING         start_at, seek
        LOCATING       -> LOCATE_FAILED   fail
        LOCATING       -> POSTPONED       postpone
        POSTPONED      -> READING         start_at, seek
        POSTPONED      -> LOCATE_FAILED   fail
        POSTPONED      -> LOCATING        rewind
        READING        -> READ_FAILED     fail
        LOCATE_FAILED  -> LOCATING        rewind
        READ_FAILED    -> READING         rewind
        either failure -> READING         seek

    Only its methods write its fields. The records from `read_offset` to `fetch_offset` are in the
    buffer or in the slice that is being handed out. `seek`, `rewind` and any change in what is
    `deliverable` make those records stale, so they must go with an `Assignment` call that
    discards them.
    """

    __slots__ = (
        "_lost_tail_start",
        "_sequential",
        "_suspensions",
        "broker_group",
        "deliverable",
        "fetch_epoch",
        "fetch_offset",
        "fetchable",
        "from_earliest",
        "furthest_epoch",
        "furthest_offset",
        "generation",
        "grant",
        "key",
        "lost_end",
        "lowest_offset",
        "number",
        "read_epoch",
        "read_offset",
        "seeks",
        "status",
        "topic",
        "topic_id",
        "tracker",
    )

    def __init__(
        self,
        topic: str,
        topic_id: int,
        number: int,
        broker_group: str,
        sequential: OffsetTracker,
        *,
        grant: int = 0,
        from_earliest: bool = False,
    ) -> None:
        self.topic = topic
        self.topic_id = topic_id
        self.number = number
        self.key: TopicQueue = topic, number
        self.broker_group = broker_group
        self.grant = grant  # It is 0 without a consumer group.
        # While this is set any oldest message will do, so retention cannot cause a gap.
        self.from_earliest = from_earliest
        self.status = Status.LOCATING
        self.fetch_offset = self.fetch_epoch = 0
        self.read_offset = self.read_epoch = 0
        self.seeks = 0
        self.lowest_offset = 0  # Reading has never started before this.
        # A seek has left this position, and no tail is known to be lost since.
        self.furthest_offset = self.furthest_epoch = 0
        self.lost_end = 0  # Messages were read up to here from a tail that the broker has lost.
        self._lost_tail_start: Position | None = None
        self.generation = 0  # Each rewind raises it, which voids the pull that is under way.
        self.tracker = sequential
        self._sequential = sequential
        self._suspensions: set[Suspension] = set()
        # These two follow from the status and the suspensions. They are stored for hot paths.
        self.fetchable = True
        self.deliverable = True

    @property
    def is_located(self) -> bool:
        return self.status in (Status.READING, Status.READ_FAILED)

    @property
    def has_failed(self) -> bool:
        return self.status in (Status.LOCATE_FAILED, Status.READ_FAILED)

    @property
    def is_paused(self) -> bool:
        return not self.deliverable and Suspension.PAUSED in self._suspensions

    @property
    def is_fenced(self) -> bool:
        return not self.deliverable and Suspension.FENCED in self._suspensions

    @property
    def is_backpressured(self) -> bool:
        return not self.fetchable and Suspension.BACKPRESSURED in self._suspensions

    def position(self) -> int:
        return self.tracker.position(self)

    def done(self) -> Position:
        return self.tracker.done(self)

    def start_at(self, start: Position) -> None:
        is_first = not self.is_located
        self.lowest_offset = start.offset if is_first else min(self.lowest_offset, start.offset)
        self.read_offset = self.fetch_offset = start.offset
        self.read_epoch = self.fetch_epoch = start.epoch
        self._set_status(Status.READING)

    def seek(self, position: Position) -> None:
        """Go on from here, and forget the messages that are in progress."""
        left = self.position()
        if not position.epoch and position.offset <= left:  # So a lost tail is still noticed.
            position = Position(position.offset, self.read_epoch)
        self.seeks += 1
        self._lost_tail_start = None
        if left > self.furthest_offset:
            self.furthest_offset = left
            self.furthest_epoch = self.read_epoch
        self.reset_tracker()
        self.from_earliest = False
        self.start_at(position)

    def set_epoch(self, epoch: int) -> None:
        """Record the epoch of the offset that a seek gave, before anything is fetched from it."""
        self.read_epoch = self.fetch_epoch = epoch

    def fetched(self, offset: int, next_offset: int, epoch: int) -> None:
        """Record that a pull has covered the offsets from `offset` up to `next_offset`."""
        if next_offset > offset:
            self.from_earliest = False
        self.fetch_offset = next_offset
        self.fetch_epoch = epoch

    def advance(self, offset: int, epoch: int) -> None:
        """Record that every message before `offset` has gone to the tracker or was filtered out."""
        if epoch != self.read_epoch and offset < self.read_offset:
            self.lost_end = max(self.lost_end, self.furthest_offset, self.read_offset)
            self.furthest_offset = 0
            if self._lost_tail_start is None or offset < self._lost_tail_start.offset:
                self._lost_tail_start = Position(offset, epoch)
        self.read_offset = offset
        self.read_epoch = epoch

    def take_lost_tail_start(self) -> Position | None:
        """Return where a lost tail has taken reading back to, since the last call or seek."""
        start = self._lost_tail_start
        self._lost_tail_start = None
        return start

    def rewind(self, to: Position | None = None) -> None:
        """Fetch again from `to`, by default from `read_offset`, even after a failure."""
        if to is not None:
            self.read_offset, self.read_epoch = to
        self.fetch_offset = self.read_offset
        self.fetch_epoch = self.read_epoch
        self.generation += 1
        self._set_status(Status.READING if self.is_located else Status.LOCATING)

    def postpone(self) -> None:
        self._set_status(Status.POSTPONED)

    def fail(self) -> None:
        self._set_status(Status.READ_FAILED if self.is_located else Status.LOCATE_FAILED)

    def pause(self) -> None:
        self._suspend(Suspension.PAUSED)

    def resume(self) -> None:
        self._lift(Suspension.PAUSED)

    def fence(self) -> None:
        self._suspend(Suspension.FENCED)

    def unfence(self) -> None:
        self._lift(Suspension.FENCED)

    def apply_backpressure(self) -> None:
        self._suspend(Suspension.BACKPRESSURED)

    def lift_backpressure(self) -> None:
        self._lift(Suspension.BACKPRESSURED)

    def use_tracker(self, tracker: OffsetTracker) -> None:
        self.tracker = tracker

    def reset_tracker(self) -> None:
        """Forget the messages that are in progress, and go back to sequential tracking."""
        self.tracker.forget(self)
        self.tracker = self._sequential
        self.lift_backpressure()

    def _suspend(self, reason: Suspension) -> None:
        self._suspensions.add(reason)
        self._derive_flags()

    def _lift(self, reason: Suspension) -> None:
        self._suspensions.discard(reason)
        self._derive_flags()

    def _set_status(self, status: Status) -> None:
        self.status = status
        self._derive_flags()

    def _derive_flags(self) -> None:
        self.fetchable = not self._suspensions and self.status in (Status.LOCATING, Status.READING)
        self.deliverable = self._suspensions <= {Suspension.BACKPRESSURED}
