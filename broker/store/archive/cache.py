"""Loads the archive's indexes and blocks on threads of their own, and keeps some."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from keelmq.broker.state.changes import ArchivedObject
from keelmq.broker.store.archive.backend import ArchiveFailed, Backend
from keelmq.broker.store.archive.objects import (
    INDEX_BYTES,
    Block,
    Index,
    checked_block,
    decode_index,
)
from keelmq.broker.store.disk import CacheMiss, Scheduler
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import CorruptData, KeelError
from keelmq.protocol.rpc.connection import as_keel_error
from keelmq.protocol.units import MIB

log = logging.getLogger("keelmq.archive")

CACHE_BYTES = 128 * MIB
_MAX_LOADS = 32
# Reading ahead stops when it would hold up a load that somebody waits for, or push out another.
_MAX_LOADS_AHEAD = 8
_MAX_UNUSED_BYTES = CACHE_BYTES // 2
# A failure is remembered for long enough that those who waited are told of it.
_FAILURE_MS = 1000
_LOG_EVERY_MS = 10_000
_INDEX = -1


class Source(NamedTuple):
    """An object, with what is needed to find and to check it."""

    name: str
    key: QueueKey
    archived: ArchivedObject


_Item = tuple[str, int]  # This is an object's name, and a block's number or `_INDEX`.
_Waiters = dict[Callable[[], object], None]


class ArchiveDamaged(CorruptData):
    """No other replica can mend it, since all read the same objects."""


class ArchiveMiss(CacheMiss):
    """What is wanted is being loaded. The loop never waits for it, whatever `may_wait` says."""

    def __init__(self, waiters: _Waiters) -> None:
        super().__init__("", 0, 0)
        self._waiters = waiters

    def when_loaded(self, callback: Callable[[], object]) -> None:
        """Call back when another try is worth making. Call this before the loop runs again."""
        self._waiters[callback] = None


class ArchiveCache:
    """Owns the loads under way, their recent failures, and what they have loaded.

    Objects never change, so nothing here can be stale.
    """

    def __init__(self, scheduler: Scheduler, backend: Backend | None) -> None:
        self.backend = backend
        self.errors = Counter[str]()  # These count all of the archive's failures, by operation.
        self.confirmed_probe_id = 0  # This broker has found that probe in its archive.
        self._scheduler = scheduler
        self._loaded: OrderedDict[_Item, tuple[Any, int]] = OrderedDict()  # with sizes
        self._loaded_bytes = 0
        self._unused: dict[_Item, int] = {}  # These were read ahead, and have their sizes.
        self._loading: dict[_Item, _Waiters] = {}
        self._failures: dict[_Item, tuple[KeelError, int]] = {}  # with when each is forgotten
        self._log_from_ms = 0

    def require_backend(self) -> Backend:
        if self.backend is None:
            raise ArchiveFailed("this needs the broker group's archive: give this broker --archive")
        return self.backend

    def index(self, source: Source, *, ahead: bool = False) -> Index | None:
        """Raise `ArchiveMiss`, or why it cannot be loaded. Reading `ahead` gives None instead."""
        load = partial(_load_index, self.require_backend(), source)
        index: Index | None = self._get((source.name, _INDEX), load, ahead)
        return index

    def block(
        self, source: Source, index: Index, number: int, *, ahead: bool = False
    ) -> Block | None:
        load = partial(_load_block, self.require_backend(), source, index, number)
        block: Block | None = self._get((source.name, number), load, ahead)
        return block

    def passed(self, source: Source, number: int) -> None:
        """A reader has finished this block, so it should be the first to go."""
        self._loaded.move_to_end((source.name, number), last=False)

    def _get(self, item: _Item, load: Callable[[], tuple[Any, int]], ahead: bool) -> Any:
        if item in self._loaded:
            if not ahead:
                self._loaded.move_to_end(item)
                self._unused.pop(item, None)
            value, _size_bytes = self._loaded[item]
            return value
        failure, until_ms = self._failures.get(item, (None, 0))
        if failure is not None and self._scheduler.monotonic_ms() < until_ms:
            if ahead:
                return None
            raise copy(failure)  # Each reader adds its own offsets.
        if item not in self._loading and self._may_load(ahead):
            self._loading[item] = {}
            self._scheduler.off_loop("archive_read", load, partial(self._on_loaded, item, ahead))
        if ahead:
            return None
        waiters = self._loading.get(item)
        raise ArchiveMiss(next(iter(self._loading.values())) if waiters is None else waiters)

    def _may_load(self, ahead: bool) -> bool:
        if not ahead:
            return len(self._loading) < _MAX_LOADS
        has_room = sum(self._unused.values()) < _MAX_UNUSED_BYTES
        return has_room and len(self._loading) < _MAX_LOADS_AHEAD

    def _on_loaded(self, item: _Item, ahead: bool, outcome: tuple[Any, int] | Exception) -> None:
        if isinstance(outcome, Exception):
            self._note_failure(item, as_keel_error(outcome))
        else:
            _value, size_bytes = self._loaded[item] = outcome
            self._loaded_bytes += size_bytes
            if ahead:
                self._unused[item] = size_bytes
            while self._loaded_bytes > CACHE_BYTES:
                oldest, (_value, size_bytes) = self._loaded.popitem(last=False)
                self._loaded_bytes -= size_bytes
                self._unused.pop(oldest, None)
        for callback in self._loading.pop(item):
            callback()

    def _note_failure(self, item: _Item, error: KeelError) -> None:
        name, _number = item
        if isinstance(error, CorruptData):
            error = damage_to(self.require_backend(), name, error)
        self.errors["damage" if isinstance(error, CorruptData) else "read"] += 1
        now_ms = self._scheduler.monotonic_ms()
        self._failures = {key: it for key, it in self._failures.items() if it[1] > now_ms}
        self._failures[item] = error, now_ms + _FAILURE_MS
        if now_ms >= self._log_from_ms:
            self._log_from_ms = now_ms + _LOG_EVERY_MS
            log.error("a read has failed: %s", error)


def damage_to(backend: Backend, name: str, cause: CorruptData) -> ArchiveDamaged:
    place = f"{backend.location}/{name}"
    return ArchiveDamaged(
        f"the archive's object {place} cannot be read: {cause}. Put it back from a backup",
        details={"object": place},
    )


def _load_index(backend: Backend, source: Source) -> tuple[Index, int]:
    data = backend.get(source.name, 0, min(INDEX_BYTES, source.archived.size))
    return decode_index(data, source.key, source.archived), INDEX_BYTES


def _load_block(backend: Backend, source: Source, index: Index, number: int) -> tuple[Block, int]:
    entry = index.blocks[number]
    block = Block(checked_block(backend.get(source.name, index.starts[number], entry.size), entry))
    return block, block.size_bytes
