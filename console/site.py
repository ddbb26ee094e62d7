"""Answers one HTTP request: a file of the page, or a call under /api/."""

import asyncio
import logging
from contextlib import suppress
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web
from pydantic import ValidationError

from keelmq.client import ClusterStatus
from keelmq.console.calls import ApiCall
from keelmq.console.content import to_json
from keelmq.console.guards import RESPONSE_HEADERS, check_host, check_same_site
from keelmq.console.overview import Report
from keelmq.console.routes import READS, WRITES
from keelmq.console.viewers import Viewers
from keelmq.protocol import errors
from keelmq.protocol.units import MIB

log = logging.getLogger("keelmq.console")

MAX_CALLS = 64
_MAX_REQUEST_BYTES = MIB
_READ_TIMEOUT_S = 10.0
_CALL_TIMEOUT_S = 120.0
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_STATUSES: list[tuple[type[errors.KeelError], int]] = [
    (errors.Unauthenticated, 401),
    (errors.PermissionDenied, 403),
    (errors.InvalidArgument, 400),
    (errors.UnknownTopic, 404),
    (errors.UnknownGroup, 404),
    (errors.TopicExists, 409),
    (errors.InternalError, 500),
    (errors.KeelError, 503),
]


class Site:
    """Owns the page's files, and runs at most `MAX_CALLS` calls at once."""

    def __init__(self, viewers: Viewers, hosts: list[str]) -> None:
        self._viewers = viewers
        self._hosts = hosts
        self._calls_running = 0
        self._files = {
            f"/{file.name}": (file.read_bytes(), kind)
            for file in (files("keelmq.console") / "static").iterdir()
            if (kind := _TYPES.get(PurePath(file.name).suffix))
        }
        self._files["/"] = self._files.pop("/index.html")

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            response = await self._route(request)
        except errors.KeelError as error:
            response = _failure(error)
        except Exception:
            log.exception("a request failed unexpectedly")
            response = _failure(errors.InternalError("the console failed: see its log"))
        response.headers.update(RESPONSE_HEADERS)
        return response

    async def _route(self, request: web.BaseRequest) -> web.Response:
        check_host(request, self._hosts)
        if request.method in ("GET", "HEAD") and request.path in self._files:
            body, kind = self._files[request.path]
            return web.Response(body=body, content_type=kind, charset="utf-8")
        check_same_site(request)
        calls = {"GET": READS, "POST": WRITES}.get(request.method, {})
        call = calls.get(request.path.removeprefix("/api/"))
        if call is None:
            return _failure(errors.InvalidArgument("there is no such page or call"), 404)
        if self._calls_running >= MAX_CALLS:
            raise errors.Busy(f"the console is at its {MAX_CALLS} requests at once: try again")
        self._calls_running += 1
        try:
            answer = await self._answer(await _parse(call, request), _token(request))
        finally:
            self._calls_running -= 1
        return web.json_response(answer, dumps=to_json)

    async def _answer(self, call: ApiCall, token: str) -> object:
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S), self._viewers.use(token) as viewer:
                answer = await call.answer(viewer)
                status = answer.cluster if isinstance(answer, Report) else answer
                # A revoked token does not fail this call: it makes every broker look unreachable.
                if isinstance(status, ClusterStatus) and all(
                    broker.role == "unreachable" for broker in status.brokers
                ):
                    with suppress(errors.Unavailable):
                        await self._viewers.check(token)
                return answer
        except errors.DeadlineExceeded:
            raise
        except TimeoutError:
            raise errors.DeadlineExceeded(
                f"gave up after {_CALL_TIMEOUT_S:g} s: narrow a search, or repeat a resend",
                outcome_unknown=type(call) in WRITES.values(),
            ) from None


def _token(request: web.BaseRequest) -> str:
    scheme, _space, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":  # Another scheme can only be a proxy's own login.
        return ""
    if not (token.isascii() and token.isprintable()):
        raise errors.Unauthenticated("that is not a token")
    return token.strip()


async def _parse(call: type[ApiCall], request: web.BaseRequest) -> ApiCall:
    try:
        if request.method == "GET":
            return call.model_validate(dict(request.query))
        return call.model_validate_json(await _read_body(request))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field = str(first["loc"][0])[:100] if first["loc"] else "the request"
        raise errors.InvalidArgument(f"{field}: {first['msg']}") from None


async def _read_body(request: web.BaseRequest) -> bytes:
    try:
        async with asyncio.timeout(_READ_TIMEOUT_S):
            return await request.clone(client_max_size=_MAX_REQUEST_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        raise errors.MessageTooLarge(
            f"the console takes at most {_MAX_REQUEST_BYTES // MIB} MiB: use `keelmq produce`"
        ) from None
    except (OSError, web.RequestPayloadError):
        raise errors.InvalidArgument("the request's body did not arrive whole") from None


def _failure(error: errors.KeelError, status: int | None = None) -> web.Response:
    status = status or next(status for kind, status in _STATUSES if isinstance(error, kind))
    body = {"code": error.code, "message": str(error), "outcome_unknown": error.outcome_unknown}
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return web.json_response({"error": body}, status=status, headers=headers)
