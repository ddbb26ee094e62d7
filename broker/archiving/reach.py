"""Checks that every replica reaches the same archive, by a probe that only a leader writes.

Three brokers that are each given a folder of their own would otherwise delete their logs, and keep
one copy between them.
"""

import json
from functools import partial

from keelmq.broker.archiving.term import Term, call_archive
from keelmq.broker.core.scheduler import move_on_after, sleep
from keelmq.broker.state.changes import ArchiveChanged
from keelmq.broker.store.archive.backend import Backend, ObjectMissing
from keelmq.broker.store.archive.names import probe_name
from keelmq.broker.store.archive.objects import FORMAT
from keelmq.broker.store.store import Store
from keelmq.protocol.errors import Unavailable

_PROBE = json.dumps({"keelmq_archive": FORMAT}).encode()
_FOLLOWERS_MS = 5000
_POLL_MS = 50


def _has_probe(backend: Backend, name: str) -> bool:
    try:
        return bool(backend.get(name, 0, len(_PROBE)))
    except ObjectMissing:
        return False


async def _finds_probe(store: Store) -> bool:
    probe_id = store.state.archive.settings.probe_id
    look = partial(_has_probe, store.archive.require_backend(), probe_name(store.state))
    is_there = bool(probe_id) and await call_archive(store, "check", look)
    store.archive.confirmed_probe_id = probe_id if is_there else 0
    return is_there


def _another_archive(store: Store) -> Unavailable:
    store.archive.errors["check"] += 1
    return Unavailable(
        f"{store.archive.require_backend().location} lacks {probe_name(store.state)}, so it is not "
        "the archive of this broker group: give all its brokers one --archive, which all reach"
    )


async def confirm_probe(store: Store) -> None:
    """A follower does this, and its acknowledgements then tell the leader."""
    if not await _finds_probe(store):
        raise _another_archive(store)


class Reach:
    """Owns the probe that this leader has drawn, if it has."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self._store = term.store
        self._own_probe_id: int | None = None

    @property
    def is_known(self) -> bool:
        settings = self._store.state.archive.settings
        return settings.is_shared and self._store.archive.confirmed_probe_id == settings.probe_id

    async def check(self) -> None:
        """Raise unless this is the log's archive, and every replica has once reached it."""
        store = self._store
        if not await _finds_probe(store):
            await self._place_probe()
        settings = store.state.archive.settings
        if settings.is_shared:
            return
        async with move_on_after(self._term.scheduler, _FOLLOWERS_MS):
            while self._unconfirmed():
                await sleep(self._term.scheduler, _POLL_MS)
        if ids := self._unconfirmed():
            store.archive.errors["check"] += 1
            raise Unavailable(
                f"the brokers with the ids {ids} have yet to reach the archive "
                f"{store.archive.require_backend().location}: start them, with the same --archive"
            )
        self._term.append(ArchiveChanged(is_shared=True))

    async def _place_probe(self) -> None:
        """While the log lists no object, any archive may take the old one's place.

        The id is a new one, since followers may have found the old one elsewhere.
        """
        store = self._store
        if store.state.archive.has_objects:
            raise _another_archive(store)
        settings = store.state.archive.settings
        if settings.is_shared or settings.probe_id != self._own_probe_id:
            self._own_probe_id = self._term.new_id()
            await self._term.commit(ArchiveChanged(probe_id=self._own_probe_id, is_shared=False))
        put = partial(store.archive.require_backend().put, probe_name(store.state), [_PROBE])
        await call_archive(store, "check", put)
        await confirm_probe(store)

    def _unconfirmed(self) -> list[int]:
        probe_id = self._store.state.archive.settings.probe_id
        return [peer for peer, it in self._term.leader.progress.items() if it.probe_id != probe_id]
