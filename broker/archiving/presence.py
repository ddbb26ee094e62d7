"""Tells whether another copy of this log uses the archive, as one restored for a drill would.

Two such copies share objects that only one may still list, and each takes the other's new ones for
orphans. So each leader keeps a file in `users/`, under an id that it has first committed. A file
with an id that this log never drew is another copy's, and nothing is deleted while it is there.
An operator can put any file there to the same end, as during a backup.
"""

from functools import partial

from keelmq.broker.archiving.term import Term, call_archive
from keelmq.broker.state.changes import ArchiveChanged
from keelmq.broker.store.archive.backend import Backend
from keelmq.broker.store.archive.names import USERS, drawn_at_ms, parse_user, user_name
from keelmq.protocol.errors import KeelError

# A copy that has not renewed its file for this long is taken to be gone.
ABANDONED_AFTER_MS = 7 * 86_400_000
_REMEMBERED_IDS = 64


class Presence:
    """Owns this leader's file, and knows the others that it saw last."""

    def __init__(self, term: Term) -> None:
        self.others: list[str] = []
        self.refusal: KeelError | None = None  # The last renewal could not write its file.
        self._term = term
        self._store = term.store
        self._next_id: int | None = None

    async def renew(self) -> None:
        """Its commit also proves that this broker still leads, and that its state is the log's.

        If only the file cannot be written, this sets `refusal` and goes on, since a full archive
        gets room from nothing but deletions.
        """
        state = self._store.state
        backend = self._store.archive.require_backend()
        # While any step fails, new ids would push out those that its older files have.
        if self._next_id is None:
            self._next_id = self._term.new_id()
        ids = state.archive.settings.presences
        if self._next_id in ids:
            await self._term.commit(ArchiveChanged())
        else:
            ids = [*ids[1 - _REMEMBERED_IDS :], self._next_id]
            await self._term.commit(ArchiveChanged(presences=ids))
        own = user_name(state, self._next_id)
        self.refusal = None
        try:
            await call_archive(self._store, "check", partial(backend.put, own, [b"\n"]))
        except KeelError as error:
            self.refusal = error

        outdated: list[str] = []
        others: list[str] = []
        abandoned_ms = self._store.scheduler.now_ms() - ABANDONED_AFTER_MS
        for name in await call_archive(self._store, "list", partial(_users_of, backend)):
            user = parse_user(name)
            if name == own or (user is not None and user.log_id != state.log_id):
                continue
            is_outdated = user and (user.id in ids or drawn_at_ms(user.id) < abandoned_ms)
            (outdated if is_outdated else others).append(name)
        self.others = others
        if self.refusal is None:
            if outdated:
                await call_archive(self._store, "delete", partial(backend.delete, outdated))
            self._next_id = None


def _users_of(backend: Backend) -> list[str]:
    return [name for page in backend.pages(USERS) for name in page]
