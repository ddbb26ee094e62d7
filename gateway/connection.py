"""One Kafka client's connection."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import NamedTuple

from kafka.errors import UnsupportedVersionError
from kafka.protocol.metadata import ApiVersionsRequest
from kafka.protocol.producer import ProduceRequest
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslHandshakeRequest

from keelmq.daemon.metrics.counters import RequestStats
from keelmq.gateway.caller import Caller
from keelmq.gateway.client_socket import SMALL_FRAME_BYTES, ClientSocket
from keelmq.gateway.kafka.apis import Response, api_versions
from keelmq.gateway.kafka.frames import FRAME_SIZE, Incoming, decode_request, encode_response
from keelmq.gateway.login import Login
from keelmq.gateway.session import Session, Shared
from keelmq.protocol.errors import KeelError, PermissionDenied, ProtocolError
from keelmq.protocol.limits import MAX_FRAME_PAYLOAD_BYTES
from keelmq.protocol.rpc.pacing import Pacer

log = logging.getLogger("keelmq.gateway")

_IDLE_S = 600.0  # Kafka's clients close an idle connection a little sooner than this.
_MAX_PRODUCES_UNDER_WAY = 64
_SLICE_S = 0.005


class _Produce(NamedTuple):
    incoming: Incoming
    began_at: float
    response: Callable[[], Awaitable[Response]]


class KafkaConnection:
    """Owns one client's login and session, and answers its requests in order.

    Produce requests overlap, so that they share fsyncs. Any other waits for those before it, and
    holds up those behind it, as in Kafka. An error that no response can carry ends the connection.
    """

    def __init__(
        self,
        client: ClientSocket,
        listener: int,
        shared: Shared,
        request_stats: RequestStats,
        report: Callable[[str, KeelError], None],
    ) -> None:
        self._client = client
        self._listener = listener
        self._shared = shared
        self._request_stats = request_stats
        self._report = report
        self._login = Login(shared.tenants)
        self._session: Session | None = None
        self._produces: asyncio.Queue[_Produce] = asyncio.Queue(_MAX_PRODUCES_UNDER_WAY)
        self._heard_at = perf_counter()
        self._is_serving = False
        self._is_stopping = False

    @property
    def is_admitted(self) -> bool:
        return self._login.tenant is not None

    @property
    def is_idle_for_too_long(self) -> bool:
        return not self._is_serving and perf_counter() - self._heard_at > _IDLE_S

    async def serve(self) -> None:
        """Return when the connection has ended. If cancelled, give up the sends under way."""
        finish_sends = False
        try:
            try:
                async with asyncio.TaskGroup() as tasks:
                    answering = tasks.create_task(self._answer_produces())
                    await self._read_requests()
                    await self._produces.join()
                    answering.cancel()
            except* (OSError, EOFError):
                pass  # The client has gone, or has stalled.
            except* KeelError as errors:
                error = errors.exceptions[0]
                assert isinstance(error, KeelError)
                self._count(error)
                self._report(self._client.address, error)
            finish_sends = True
        finally:
            self._client.close()
            try:
                if self._session is not None:
                    await self._session.close(finish_sends=finish_sends)
            finally:
                self._login.close()

    async def finish_produces(self) -> None:
        """Take no more requests, and answer those that a client would otherwise send twice."""
        self._is_stopping = True
        await self._produces.join()

    def _count(self, error: KeelError) -> None:
        stats = self._shared.stats
        stats.refused_frames += isinstance(error, ProtocolError)
        stats.refused_logins += isinstance(error, PermissionDenied)

    async def _read_requests(self) -> None:
        pacer = Pacer(_SLICE_S)
        while True:
            # A client's first request may be a large one, but a stranger must cost little.
            may_be_large = self.is_admitted or not self._shared.tenants.tokens_required
            frame = await self._client.read(
                MAX_FRAME_PAYLOAD_BYTES if may_be_large else SMALL_FRAME_BYTES
            )
            if frame is None or self._is_stopping:
                return
            self._is_serving = True
            await self._serve_frame(frame)
            del frame
            self._is_serving = False
            self._heard_at = perf_counter()
            if self._login.refusal is not None:
                raise self._login.refusal
            await pacer.yield_if_due()

    async def _serve_frame(self, frame: bytes) -> None:
        began_at = perf_counter()
        if self._login.expects_bare_token:
            await self._login.log_in(frame)
            await self._client.write(FRAME_SIZE.pack(0))
            return
        incoming = decode_request(frame)
        request = incoming.request
        if isinstance(request, ProduceRequest):
            session = await self._session_for(incoming)
            response = await session.producer.produce(request)
            self._client.release_frame()
            # The records have been transcoded, and must not be kept until the response.
            await self._produces.put(_Produce(incoming._replace(request=None), began_at, response))
            return
        await self._produces.join()
        await self._respond(incoming, began_at, await self._handle(incoming))

    async def _handle(self, incoming: Incoming) -> Response:
        request = incoming.request
        if isinstance(request, ApiVersionsRequest):
            return api_versions(UnsupportedVersionError.errno if incoming.is_too_new else 0)
        if isinstance(request, SaslHandshakeRequest | SaslAuthenticateRequest):
            return await self._login.answer(request)
        session = await self._session_for(incoming)
        return await session.handlers[type(request)](request)

    async def _session_for(self, incoming: Incoming) -> Session:
        if self._session is None:
            tenant = await self._login.admitted()
            directory = self._shared.directory
            caller = Caller(
                tenant, directory, self._listener, self._client.address, incoming.client_id
            )
            self._session = Session(caller, self._shared)
        return self._session

    async def _answer_produces(self) -> None:
        while True:
            incoming, began_at, response = await self._produces.get()
            await self._respond(incoming, began_at, await response())
            self._produces.task_done()

    async def _respond(self, incoming: Incoming, began_at: float, response: Response) -> None:
        self._request_stats.durations[incoming.name].add(perf_counter() - began_at)
        if response is not None:
            await self._client.write(encode_response(response, incoming))
