"""Keeps the log's start from passing messages that have yet to be archived."""

from bisect import bisect_left

from keelmq.broker.archiving.expiry import Expiry
from keelmq.broker.archiving.term import Term
from keelmq.broker.archiving.uploader import Uploader, unarchived_from
from keelmq.broker.store.keeper import QueueEnds
from keelmq.protocol.commands.topics import QueueKey

_REST_PER_LOOK = 10
_FEW_TOPICS = 1000


class Gate:
    """A leader's `Keeper`. It owns the measure of how far the log is held up.

    It decides afresh each time, so a retention that has just been lengthened is obeyed.
    """

    def __init__(self, term: Term, uploader: Uploader, expiry: Expiry) -> None:
        self._term = term
        self._store = term.store
        self._retention = term.leader.retention
        self._uploader = uploader
        self._expiry = expiry
        self._held_to = 0  # The log should start here, and cannot yet.
        self._held_since_ms: dict[int, int] = {}  # by cut
        self._look_from_ms = 0
        self._awaited_cut = 0

    @property
    def lag_bytes(self) -> int:
        return max(0, self._held_to - self._store.state.log_start) if self._uploader.wanted else 0

    @property
    def lag_ms(self) -> int:
        """How long the oldest segment that is due has waited."""
        now_ms = self._store.scheduler.monotonic_ms()
        return now_ms - min(self._held_since_ms.values(), default=now_ms) if self.lag_bytes else 0

    def passable(self, cuts: list[int]) -> list[int]:
        """With very many topics, a look is slow, and the next one waits while the log is held."""
        began_ms = self._store.scheduler.monotonic_ms()
        if began_ms < self._look_from_ms:
            return []
        wanted: dict[QueueKey, int] = {}

        def is_blocked(cut: int) -> bool:
            ends = self._retention.ends_at(cut)
            unarchived = self._unarchived(cut, ends or {})
            wanted.update((key, max(end, wanted.get(key, 0))) for key, end in unarchived.items())
            return ends is None or bool(unarchived)

        if not self._term.policy.retained():
            count = len(cuts)
        elif len(self._store.state.topics.by_id) <= _FEW_TOPICS:
            count = len(cuts)
            if is_blocked(cuts[-1]):
                count = bisect_left(cuts, True, hi=count - 1, key=is_blocked)
        else:
            # A search would hold up the loop, so this stays with one cut until that is archived.
            cut = self._awaited_cut if self._awaited_cut in cuts else cuts[-1]
            count = 0 if is_blocked(cut) else cuts.index(cut) + 1
            self._awaited_cut = cut if wanted else 0
        self._uploader.want(wanted)
        now_ms = self._store.scheduler.monotonic_ms()
        self._held_since_ms = {cut: self._held_since_ms.get(cut, now_ms) for cut in cuts[count:]}
        self._held_to = cuts[-1]
        self._look_from_ms = now_ms + _REST_PER_LOOK * (now_ms - began_ms) if wanted else 0
        return cuts[:count]

    def losses(self, cut: int, ends: QueueEnds) -> QueueEnds:
        outliving = set(self._outliving(cut))
        return {topic_id: each for topic_id, each in ends.items() if topic_id not in outliving}

    def give_up(self, losses: QueueEnds) -> bool:
        return self._expiry.before_log_start(losses)

    def _outliving(self, cut: int) -> list[int]:
        is_segment = cut in self._store.log.starts
        age_ms = self._retention.age_ms(cut, self._term.steady_ms()) if is_segment else None
        return self._term.policy.outliving(age_ms)

    def _unarchived(self, cut: int, ends: QueueEnds) -> dict[QueueKey, int]:
        state = self._store.state
        return {
            (topic_id, queue): end
            for topic_id in self._outliving(cut)
            for queue, end in enumerate(ends.get(topic_id, ()))
            if end and unarchived_from(state, (topic_id, queue)) < end
        }
