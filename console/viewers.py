"""One SDK client for each token in use. The console has no credential of its own."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from keelmq.client import Busy, Client, KeelError, PermissionDenied, Unauthenticated, connect
from keelmq.console.history import History
from keelmq.console.settings import ConsoleSettings
from keelmq.protocol.rpc.tls import client_context

MAX_VIEWERS = 32
_IDLE_S = 300.0


@dataclass
class Viewer:
    """The client that serves the requests of one token, and all that is remembered for it."""

    mq: Client
    # These are the names as last listed. They are shown while the catalog cannot be reached.
    topics: list[str] | None = None
    history: History = field(default_factory=History)
    surveying: asyncio.Lock = field(default_factory=asyncio.Lock)  # It keeps the history in order.
    calls_running: int = 0
    used_at: float = field(default_factory=time.monotonic)


class Viewers:
    """Owns the viewers, of which it keeps at most `MAX_VIEWERS`.

    A viewer with no call running is closed after `_IDLE_S`, or sooner to make room for another.
    """

    def __init__(self, settings: ConsoleSettings) -> None:
        self._tokens_required = False
        suffix = f"/{settings.cluster}" if settings.cluster else ""
        self._namesrv = ",".join(settings.namesrv) + suffix
        uses_tls = settings.tls or settings.tls_ca is not None
        self._tls = uses_tls and client_context(settings.tls_ca, "--tls-ca")
        self._by_token: dict[str, Viewer] = {}

    def require_tokens(self) -> None:
        """Admit no new viewer while the cluster does not demand tokens."""
        self._tokens_required = True

    @asynccontextmanager
    async def use(self, token: str) -> AsyncIterator[Viewer]:
        """Lend the token's viewer for one call. An anonymous viewer has the empty token."""
        viewer = self._by_token.get(token) or await self._admit(token)
        viewer.calls_running += 1
        try:
            excess = max(0, len(self._by_token) - MAX_VIEWERS)
            await self._evict(self._idle()[:excess])
            yield viewer
        except Unauthenticated:
            viewer.topics = None
            viewer.history = History()
            raise
        finally:
            viewer.calls_running -= 1
            viewer.used_at = time.monotonic()

    async def check(self, token: str) -> None:
        """Raise unless a NameServer accepts the token now."""
        await (await self._connect(token)).close()

    async def cluster_demands_tokens(self) -> bool:
        try:
            await self.check("")
        except Unauthenticated:
            return True
        return False

    async def expire(self) -> None:
        oldest = time.monotonic() - _IDLE_S
        expired = [token for token in self._idle() if self._by_token[token].used_at < oldest]
        await self._evict(expired)

    async def close(self) -> None:
        await self._evict(list(self._by_token))

    async def _admit(self, token: str) -> Viewer:
        # A cluster that has dropped its auth file since the start would accept any token.
        if self._tokens_required and not await self.cluster_demands_tokens():
            raise PermissionDenied(
                "the cluster no longer demands tokens, and the console lacks --allow-anonymous"
            )
        mq = await self._connect(token)  # This comes first, so a wrong token displaces nobody.
        if token not in self._by_token and (len(self._by_token) < MAX_VIEWERS or self._idle()):
            viewer = self._by_token[token] = Viewer(mq)
            return viewer
        await mq.close()
        if token in self._by_token:  # Another request of this viewer was quicker.
            return self._by_token[token]
        raise Busy(f"the console is serving {MAX_VIEWERS} other tokens: try again")

    async def _connect(self, token: str) -> Client:
        # Neither argument is ever None, which would take the process's own from its environment.
        return await connect(self._namesrv, token=token, tls=self._tls, client_id="console")

    def _idle(self) -> list[str]:
        """Return the tokens that have no call running, the longest unused first."""
        idle = [token for token, viewer in self._by_token.items() if not viewer.calls_running]
        return sorted(idle, key=lambda token: self._by_token[token].used_at)

    async def _evict(self, tokens: list[str]) -> None:
        await asyncio.gather(*[_close(self._by_token.pop(token).mq) for token in tokens])


async def _close(mq: Client) -> None:
    with suppress(KeelError):  # It could only be about a send whose sender has left.
        await mq.close(timeout=1)
