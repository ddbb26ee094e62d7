"""Deletes the objects that the log does not list."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from keelmq.broker.archiving.presence import Presence
from keelmq.broker.archiving.reach import Reach
from keelmq.broker.archiving.term import Term, call_archive
from keelmq.broker.store.archive.backend import NAMES_PER_PAGE
from keelmq.broker.store.archive.names import drawn_at_ms, parse_object, root_of, topic_folder
from keelmq.protocol.text import safe_repr

log = logging.getLogger("keelmq.archive")

MAX_DISCARDS = 20_000
# A younger object may be another copy's, whose file in `users/` has yet to say that it is at work.
ORPHAN_AFTER_MS = 600_000
SWEEP_EVERY_MS = 6 * 3_600_000
_RENEW_EVERY_MS = 3_600_000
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
        self._renew_at_ms = 0 if self._topic_ids else now_ms + _RENEW_EVERY_MS
        self._sweep_at_ms = now_ms + ORPHAN_AFTER_MS
        self._round_from_ms = 0

    @property
    def is_due(self) -> bool:
        now_ms = self._term.scheduler.monotonic_ms()
        if not self._store.state.archive.settings.is_shared or now_ms < self._round_from_ms:
            return False
        is_time = now_ms >= min(self._renew_at_ms, self._sweep_at_ms)
        return is_time or bool(self._discarded or self._deleted_topics())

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
            self._renew_at_ms = 0
            self.discard([name] if self._is_unlisted(name) else [])

    def discard(self, names: list[str]) -> None:
        if len(self._discarded) + len(names) <= MAX_DISCARDS:
            self._discarded.update(names)
        else:
            self._sweep_at_ms = 0

    async def run(self) -> None:
        scheduler = self._term.scheduler
        await self._reach.check()
        began_ms = scheduler.monotonic_ms()
        sweeps = began_ms >= self._sweep_at_ms and not self.presence.others
        orphans, topic_ids, is_whole = await self._sweep() if sweeps else ([], set(), True)
        # Only what is unlisted now will be so in the committed state, once the renewal is done.
        names = sorted(filter(self._is_unlisted, self._discarded.union(orphans)))
        self._discarded.intersection_update(names)
        topic_ids |= self._deleted_topics()
        self._renew_at_ms = began_ms + _RENEW_EVERY_MS
        try:
            await self._renew_presence()
        except BaseException:
            self._renew_at_ms = 0
            raise
        if self.presence.others:
            self._renew_at_ms = 0
            self._round_from_ms = scheduler.monotonic_ms() + _PAUSED_GAP_MS
            return
        await self._delete(names, topic_ids)
        if sweeps:
            self._sweep_at_ms = began_ms + (SWEEP_EVERY_MS if is_whole else ORPHAN_AFTER_MS)
        self._round_from_ms = scheduler.monotonic_ms() + _ROUND_GAP_MS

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
            folder = topic_folder(store.state, topic_id)
            self._topic_ids.discard(topic_id)
            try:
                await call_archive(store, "delete", partial(backend.delete_folder, folder))
            except BaseException:
                self._topic_ids.add(topic_id)
                raise

    async def _sweep(self) -> tuple[list[str], set[int], bool]:
        """Return orphans, the deleted topics that have any, and whether none is left for later."""
        store = self._store
        pages = store.archive.require_backend().pages(root_of(store.state))
        old_before_ms = store.scheduler.now_ms() - ORPHAN_AFTER_MS
        orphans: list[str] = []
        topic_ids = set()
        is_whole = True
        while (page := await call_archive(store, "list", partial(next, pages, None))) is not None:
            for name in filter(self._is_unlisted, page):
                parsed = parse_object(name)
                assert parsed is not None
                if (topic_id := parsed.key[0]) in store.state.deletions:
                    topic_ids.add(topic_id)
                elif drawn_at_ms(parsed.id) < old_before_ms and len(orphans) < MAX_DISCARDS:
                    orphans.append(name)
                else:
                    is_whole = False
        return orphans, topic_ids, is_whole

    def _deleted_topics(self) -> set[int]:
        return self._topic_ids - self._store.state.topics.by_id.keys()

    def _is_unlisted(self, name: str) -> bool:
        """A name that is not an object's is somebody else's, and is left alone."""
        parsed = parse_object(name)
        if parsed is None or name in self._uploading:
            return False
        objects = self._store.state.archive.get(parsed.key)
        if objects is None or (at := objects.index_at(parsed.first)) == len(objects):
            return True
        return objects[at].id != parsed.id
