"""Deletes the objects that the log does not list."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from keelmq.broker.archiving.presence import Presence
from keelmq.broker.archiving.reach import Reach
from keelmq.broker.archiving.term import Term, call_archive
from keelmq.broker.core.scheduler import YIELD_EVERY_S
from keelmq.broker.store.archive.backend import NAMES_PER_PAGE
from keelmq.broker.store.archive.names import drawn_at_ms, parse_object, root_of, topic_folder
from keelmq.protocol.rpc.pacing import Pacer
from keelmq.protocol.text import safe_repr

log = logging.getLogger("keelmq.archive")

MAX_DISCARDS = 20_000
# A younger object may be another copy's, whose file in `users/` has yet to say that it is at work.
ORPHAN_AFTER_MS = 600_000
SWEEP_EVERY_MS = 6 * 3_600_000
# A copy's first sweep comes late enough to see that the original has renewed its file.
_RENEW_EVERY_MS = ORPHAN_AFTER_MS // 2
_ROUND_GAP_MS = 2000
_PAUSED_GAP_MS = 10_000


class Collector:
    """Owns the names that wait to be deleted, and those of the uploads under way.

    It remembers what this leader has dropped. A sweep finds the rest: what an earlier leader left,
    and an upload that arrived after it had been given up. Each round first renews the presence,
    and so acts only on what is committed, and only while no other copy of the log is at work.
    """

    def __init__(self, term: Term, reach: Reach) -> None:
        self.presence = Presence(term)
        self._term = term
        self._store = term.store
        self._reach = reach
        self._discarded: set[str] = set()
        self._uploading: set[str] = set()
        self._topic_ids = set(term.store.state.archive.by_topic)  # These may have objects.
        now_ms = term.scheduler.monotonic_ms()
        self._renew_at_ms = 0 if term.store.state.archive.has_objects else math.inf
        self._sweep_at_ms = self._first_sweep_ms = now_ms + ORPHAN_AFTER_MS
        self._has_overflowed = False
        self._topics_seen: object = None  # No topic with objects was deleted as of this revision.
        self._round_from_ms = 0

    @property
    def is_due(self) -> bool:
        now_ms = self._term.scheduler.monotonic_ms()
        if not self._store.state.archive.settings.is_shared or now_ms < self._round_from_ms:
            return False
        is_time = now_ms >= self._renew_at_ms or self._is_sweep_due(now_ms)
        return is_time or bool(self._discarded) or self._has_deleted_topics()

    def _is_sweep_due(self, now_ms: int) -> bool:
        return now_ms >= (self._first_sweep_ms if self._has_overflowed else self._sweep_at_ms)

    def _has_deleted_topics(self) -> bool:
        revision = self._store.state.topics.changes.revision
        if revision != self._topics_seen and not self._deleted_topics():
            self._topics_seen = revision
        return revision != self._topics_seen

    @contextmanager
    def uploading(self, name: str) -> Iterator[None]:
        """Afterwards the object is deleted, unless the log lists it by then."""
        parsed = parse_object(name)
        assert parsed is not None
        topic_id, _queue = parsed.key
        self._uploading.add(name)
        try:
            yield
        finally:
            self._uploading.remove(name)
            self._topic_ids.add(topic_id)
            self._topics_seen = None
            self._renew_at_ms = 0
            self.discard([name] if self._is_unlisted(name) else [])

    def supersede(self, name: str, *, is_own: bool) -> None:
        """Another object has taken over its messages, for which a copy of the log still needs it.

        A new leader cannot tell yet whether it is such a copy, and leaves that to its first sweep.
        """
        if is_own or self._term.scheduler.monotonic_ms() >= self._first_sweep_ms:
            self.discard([name])

    def discard(self, names: list[str]) -> None:
        if len(self._discarded) + len(names) <= MAX_DISCARDS:
            self._discarded.update(names)
        else:
            self.sweep_soon()

    def sweep_soon(self) -> None:
        """More objects have been dropped than it pays to name."""
        self._has_overflowed = True

    async def run(self) -> None:
        scheduler = self._term.scheduler
        await self._reach.check()
        began_ms = scheduler.monotonic_ms()
        if self._is_sweep_due(began_ms) and not self.presence.others:
            await self._sweep()
        # Only what is unlisted now will be so in the committed state, once the renewal is done.
        discarded = sorted(self._discarded)
        names = await self._unlisted(discarded)
        self._discarded -= set(discarded).difference(names)
        topic_ids = self._deleted_topics()
        self._renew_at_ms = math.inf
        try:
            await self._renew_presence()
            if not self.presence.others and (names or topic_ids):
                await self._term.outlast_failover()
                await self._delete(names, topic_ids)
            if self.presence.refusal is not None:
                raise self.presence.refusal
        except BaseException:
            self._renew_at_ms = 0
            raise
        if self.presence.others:
            self._renew_at_ms = 0
        elif self._store.state.archive.has_objects:
            self._renew_at_ms = min(self._renew_at_ms, began_ms + _RENEW_EVERY_MS)
        gap_ms = _PAUSED_GAP_MS if self.presence.others else _ROUND_GAP_MS
        self._round_from_ms = scheduler.monotonic_ms() + gap_ms

    async def _renew_presence(self) -> None:
        had_others = bool(self.presence.others)
        await self.presence.renew()
        if self.presence.others and not had_others:
            log.warning(
                "nothing is deleted from the archive while it has %s, which is from a backup, or "
                "from another copy of this log: remove that file if neither is at work",
                safe_repr(self.presence.others[0]),
            )

    async def _delete(self, names: list[str], topic_ids: set[int]) -> None:
        store = self._store
        backend = store.archive.require_backend()
        for first in range(0, len(names), NAMES_PER_PAGE):
            page = names[first : first + NAMES_PER_PAGE]
            await call_archive(store, "delete", partial(backend.delete, page))
            self._discarded.difference_update(page)
        for topic_id in sorted(topic_ids):
            if topic_id in store.state.topics.by_id:
                continue  # A catalog that lost the deletion has brought it back.
            folder = topic_folder(store.state, topic_id)
            self._topic_ids.discard(topic_id)
            try:
                await call_archive(store, "delete", partial(backend.delete_folder, folder))
            except BaseException:
                self._topic_ids.add(topic_id)
                raise

    async def _sweep(self) -> None:
        """Discard the orphans, and note the deleted topics that have any."""
        store = self._store
        began_ms = self._term.scheduler.monotonic_ms()
        self._has_overflowed = False
        self._sweep_at_ms = 0  # A sweep that fails is still due.
        is_whole = True
        pages = store.archive.require_backend().pages(root_of(store.state))
        while (page := await call_archive(store, "list", partial(next, pages, None))) is not None:
            for name in await self._unlisted(page):
                parsed = parse_object(name)
                assert parsed is not None
                topic_id, _queue = parsed.key
                # A clock that was far ahead must not spare an orphan until that day comes.
                is_old = abs(store.scheduler.now_ms() - drawn_at_ms(parsed.id)) > ORPHAN_AFTER_MS
                if topic_id in store.state.deletions and topic_id not in store.state.topics.by_id:
                    self._topic_ids.add(topic_id)
                    self._topics_seen = None
                elif is_old and len(self._discarded) < MAX_DISCARDS:
                    self._discarded.add(name)
                else:
                    is_whole = False
        self._sweep_at_ms = began_ms + (SWEEP_EVERY_MS if is_whole else ORPHAN_AFTER_MS)

    async def _unlisted(self, names: Iterable[str]) -> list[str]:
        """An object that is neither listed nor being uploaded is never listed later."""
        pacer = Pacer(YIELD_EVERY_S)
        unlisted = []
        for name in names:
            await pacer.yield_if_due()
            if self._is_unlisted(name):
                unlisted.append(name)
        return unlisted

    def _deleted_topics(self) -> set[int]:
        return self._topic_ids.difference(self._store.state.topics.by_id)

    def _is_unlisted(self, name: str) -> bool:
        """A name that is not an object's is somebody else's, and is left alone."""
        parsed = parse_object(name)
        if parsed is None or name in self._uploading:
            return False
        objects = self._store.state.archive.get(parsed.key)
        if objects is None or (at := objects.index_at(parsed.first)) == len(objects):
            return True
        return objects[at].id != parsed.id
