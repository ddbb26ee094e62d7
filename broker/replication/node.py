"""The state that all roles share: the store, the persisted epoch and vote, and message sending."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple, Protocol, Self

from keelmq.broker.replication.config import DISK_STALL_TICKS, ReplicationConfig, ticks
from keelmq.broker.state.configuration import Configuration
from keelmq.broker.state.epochs import leader_of
from keelmq.broker.store.disk import is_disk_full
from keelmq.broker.store.hard_state import HardState, write_hard_state
from keelmq.broker.store.store import Store
from keelmq.protocol.commands.replication import (
    FOUNDING,
    PeerMessage,
    Stamp,
    VoteKind,
    VoteReply,
    VoteRequest,
)
from keelmq.protocol.errors import DiskFull
from keelmq.protocol.packing import Buffer

log = logging.getLogger("keelmq.replication")

_LOG_PROBLEM_EVERY_TICKS = ticks(30_000)
_PROBLEM_LASTS_TICKS = ticks(3000)


class Network(Protocol):
    def send(self, peer: int, message: PeerMessage, payload: Sequence[Buffer]) -> None:
        """Send a message, or drop it. One with a payload never delays one without."""

    def has_room(self, peer: int) -> bool:
        """Whether a payload would go out now."""


class LastLog(NamedTuple):
    """Raft's last term and index. The higher of two logs has all that the other has committed."""

    epoch: int
    end: int

    @classmethod
    def of(cls, sender: VoteRequest | VoteReply) -> Self:
        return cls(sender.last_epoch, sender.end)


class _Problem(NamedTuple):
    """The status shows the greatest."""

    is_major: bool
    at_tick: int
    text: str


class Node:
    """Owns the hard state, the tick count, and the problems that the status reports.

    A change of the hard state takes effect in memory at once, and is written on a thread. No
    message leaves until it is on disk, so none can tell of an epoch or a vote that a crash undoes.
    Meanwhile messages with a payload are dropped, and the latest other one of each kind waits.
    """

    def __init__(
        self,
        store: Store,
        hard_state: HardState,
        config: ReplicationConfig,
        network: Network,
        random: Random,
    ) -> None:
        self.store = store
        self.hard_state = hard_state
        self.config = config
        self.network = network
        self.random = random
        self.ticks = 0
        self.in_touch = False  # whether it has led or followed since its process started
        self.shutting_down = False
        self.listed_epoch = 0  # the highest in which a NameServer has listed a leader
        self.listed_settled = FOUNDING  # the latest that a NameServer lists for a live replica
        self.on_persisted: Callable[[], None] = lambda: None
        self._on_disk = hard_state
        self._writing = False
        self._outbox: dict[tuple[int, str], PeerMessage] = {}  # by peer and op
        self._log_id = 0
        self._founding = self._configuration = config.founding
        self._flushed = 0
        self._flushed_at_tick = 0
        self._problems: dict[str, _Problem] = {}  # by subject
        self._log_again_at_tick: dict[str, int] = {}  # by subject

    @property
    def epoch(self) -> int:
        """Raft's current term and vote in one: the replica follows no lower epoch."""
        return self.hard_state.epoch

    @property
    def persisted(self) -> bool:
        return self._on_disk is self.hard_state

    @property
    def last_log(self) -> LastLog:
        return LastLog(self.store.state.epochs.last, self.store.log.end)

    @property
    def log_id(self) -> int:
        """The id that tells unrelated logs apart, or 0 while it may still be replaced.

        Rival leaders of a new broker group each draw an id. A log with a topic has won.
        """
        state = self.store.state
        if not self.store.replaying:
            self._log_id = state.log_id if state.topics.catalog_version else 0
        return self._log_id

    @property
    def configuration(self) -> Configuration:
        """The members now: the log's latest, committed or not, or else the founders."""
        if self.config.is_raft and not self.store.replaying:
            logged = self.store.state.configuration.latest
            is_in_force = logged is not None and logged.stamp != self.hard_state.overruled
            self._configuration = logged if logged and is_in_force else self._founding
        return self._configuration

    @property
    def peers(self) -> list[int]:
        """The ids of the other members, learners too."""
        return [member for member in self.configuration.members if member != self.config.me]

    @property
    def is_regrouping(self) -> bool:
        logged = self.store.state.configuration.latest
        return logged is not None and logged.stamp == self.hard_state.overruled

    @property
    def is_outdated(self) -> bool:
        """Whether its log lacks a committed configuration, and so has the wrong members."""
        return self.configuration.stamp < max(self.hard_state.settled, self.listed_settled)

    @property
    def is_voter(self) -> bool:
        return self.config.me in self.configuration.voters and not self.is_outdated

    @property
    def disk_stalled(self) -> bool:
        return self.ticks - self._flushed_at_tick > DISK_STALL_TICKS

    @property
    def eligible(self) -> bool:
        """Whether it may become the leader."""
        is_able = not (self.shutting_down or self.store.replaying or self.disk_stalled)
        return is_able and self.is_voter

    @property
    def problem(self) -> str | None:
        since_tick = self.ticks - _PROBLEM_LASTS_TICKS
        recent = [each for each in self._problems.values() if each.at_tick > since_tick]
        return max(recent).text if recent else None

    def tick(self) -> None:
        self.ticks += 1
        flusher = self.store.flusher
        if flusher.started_ms is None or flusher.position != self._flushed:
            self._flushed = flusher.position
            self._flushed_at_tick = self.ticks
        self._start_write()

    def note_settled(self, stamp: Stamp) -> None:
        """From now on it votes for no log that lacks this configuration, even if its own does."""
        if stamp > self.hard_state.settled:
            self.persist(settled=stamp)
        if stamp == self.hard_state.overruled:
            self.persist(overruled=None)  # The group lives on, and only this folder was reset.

    def mark_in_touch(self) -> None:
        self.in_touch = True

    def mark_shutting_down(self) -> None:
        self.shutting_down = True

    def report_problem(self, subject: str, text: str, *, minor: bool = False) -> None:
        """Show a lasting problem in the status while it recurs, and log it now and then."""
        self._problems[subject] = _Problem(not minor, self.ticks, text)
        if self.ticks >= self._log_again_at_tick.get(subject, 0):
            self._log_again_at_tick[subject] = self.ticks + _LOG_PROBLEM_EVERY_TICKS
            log.warning("%s", text)

    def clear_problem(self, subject: str) -> None:
        self._problems.pop(subject, None)

    def persist(self, **changes: object) -> None:
        """Change these fields of the hard state, and start to write it."""
        if any(getattr(self.hard_state, name) != value for name, value in changes.items()):
            self.hard_state = self.hard_state.model_copy(update=changes)
            self._start_write()

    def is_from_leader(self, peer: int, message: PeerMessage) -> bool:
        """Whether the sender is the leader, or the candidate, of the current epoch."""
        return message.epoch == self.epoch and peer == leader_of(message.epoch)

    def send(self, peer: int, message: PeerMessage, payload: Sequence[Buffer] = ()) -> None:
        message.stamp(self.hard_state.epoch, self.log_id)
        if self.persisted:
            self.network.send(peer, message, payload)
        elif not payload:
            self._outbox[peer, message.op] = message

    def request_vote(self, peer: int, kind: VoteKind, round_id: int) -> None:
        last_epoch, end = self.last_log
        request = VoteRequest(
            kind=kind,
            round=round_id,
            last_epoch=last_epoch,
            end=end,
            quorum=self.hard_state.quorum,
            configuration=self.configuration.stamp,
        )
        self.send(peer, request)

    def vote_reply(
        self, round_id: int, *, granted: bool = True, leading: bool = False
    ) -> VoteReply:
        last_epoch, end = self.last_log
        return VoteReply(
            epoch=self.epoch,
            round=round_id,
            granted=granted,
            intact=self.hard_state.intact,
            leading=leading,
            in_touch=self.in_touch,
            last_epoch=last_epoch,
            end=end,
            quorum=self.hard_state.quorum,
            configuration=self.configuration.stamp,
        )

    def new_round_id(self) -> int:
        return self.random.getrandbits(63)

    def _start_write(self) -> None:
        if not self.persisted and not self._writing:
            self._writing = True
            write = partial(write_hard_state, self.store.disk, self.hard_state)
            done = partial(self._on_written, self.hard_state)
            self.store.scheduler.off_loop("persist", write, done)

    def _on_written(self, hard_state: HardState, error: Exception | None) -> None:
        self._writing = False
        if error is not None:
            if not is_disk_full(error):
                raise error
            try:
                write = partial(write_hard_state, self.store.disk, hard_state)
                self.store.space.write_small(write, vital=True)
            except DiskFull as full:
                self.report_problem("disk", f"cannot store a vote or an epoch: {full}")
                return
        self._on_disk = hard_state
        self._start_write()
        if self.persisted:
            outbox = self._outbox
            self._outbox = {}
            for (peer, _op), message in outbox.items():
                self.network.send(peer, message, ())
            self.on_persisted()
