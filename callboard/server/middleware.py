"""Every request passes here first: its Host, Origin, token, rate, size and syntax.

This is plain ASGI, and adds nothing to the cost of a streamed chunk but one call.
"""

import asyncio
import math
import time
from collections.abc import Hashable
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from callboard.server.access import Access
from callboard.server.admission import admits_host, identify
from callboard.server.errors import HttpRefusal, route_path
from callboard.server.json_body import checked_json
from callboard.server.metrics import Metrics

_BURST_SECONDS = 10
_CALLERS = 50_000

ESCAPED_SLASH = "\0"
"""Stands for %2F during routing, so that an id may hold a slash. No id can hold this character."""

_BODY_SECONDS = 60
_PUBLIC = ("/", "/healthz", "/api/openapi.json", "/.well-known/agent-card.json")
_SAFETY = [
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
    (b"vary", b"origin"),
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
        b"frame-ancestors 'none'; object-src 'none'",
    ),
]

Headers = dict[bytes, bytes]


class RequestThrottle:
    def __init__(self, per_minute: int) -> None:
        self._per_second = per_minute / 60
        self._burst = max(self._per_second * _BURST_SECONDS, 1)
        self._buckets: dict[Hashable, tuple[float, float]] = {}

    def wait(self, caller: Hashable, now: float) -> int:
        """0 if the request may go ahead, and otherwise the seconds until one may."""
        left, then = self._buckets.pop(caller, (self._burst, now))
        left = min(left + (now - then) * self._per_second, self._burst)
        self._buckets[caller] = (left - 1 if left >= 1 else left, now)
        if len(self._buckets) > _CALLERS:
            del self._buckets[next(iter(self._buckets))]  # The one that has been quiet for longest.
        return 0 if left >= 1 else math.ceil((1 - left) / self._per_second)


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app = app
        self._access = access
        self._metrics = metrics
        self._staff_throttle = RequestThrottle(access.staff_rate)
        self._client_throttle = RequestThrottle(access.client_rate)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers: Headers = dict(scope["headers"])
        path, began = route_path(scope), time.monotonic()
        origin = headers.get(b"origin")
        allowed_origin = origin if origin and origin.decode("latin-1") in self._access.origins else None
        added = _SAFETY + _cors(allowed_origin) if allowed_origin else _SAFETY
        scope = {**scope, "path": _keeping_slashes(scope), "route": None}

        async def respond(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *added]
                route = getattr(scope["route"], "path", "other")
                self._metrics.count(route, message["status"], time.monotonic() - began)
            await send(message)

        try:
            if path != "/healthz":  # A probe comes by address, and learns nothing.
                self._check_source(headers, None if allowed_origin else origin)
            if allowed_origin and scope["method"] == "OPTIONS":
                return await _preflight(headers)(scope, receive, respond)
            await self._admit(scope, path, began)
            if scope["method"] == "POST":
                receive = _replaying(await self._read_json(headers, receive), receive)
            elif scope["method"] == "PUT":
                receive = _replaying(await self._read_body(headers, receive), receive)
        except HttpRefusal as refusal:
            return await refusal.response(path)(scope, receive, respond)
        return await self._app(scope, receive, respond)

    def _check_source(self, headers: Headers, origin: bytes | None) -> None:
        host = headers.get(b"host", b"")
        if not admits_host(self._access, host.decode("latin-1")):
            raise HttpRefusal(403, "Forbidden", "This server does not answer to that Host. See --allow-host.")
        if origin is not None and origin not in (b"http://" + host, b"https://" + host):
            raise HttpRefusal(403, "Forbidden", "Pages from that Origin may not call. See --allow-origin.")

    async def _admit(self, scope: Scope, path: str, now: float) -> None:
        is_file = path.startswith("/console/")
        is_public = is_file or path in _PUBLIC
        requester = scope["requester"] = (
            None if is_file or path == "/healthz" else await identify(self._access, Request(scope))
        )
        # The console is dozens of files, which a browser fetches without the token.
        is_ample = requester.is_staff if requester else is_file
        throttle = self._staff_throttle if is_ample else self._client_throttle
        if path != "/healthz" and (seconds := throttle.wait((requester, address_of(scope)), now)):
            message = f"Too many requests. Try again in {seconds} s."
            raise HttpRefusal(429, "RateLimitExceeded", message, headers={"retry-after": str(seconds)})
        if not requester and not is_public:
            message = "Send a valid token as `Authorization: Bearer <token>`."
            raise HttpRefusal(401, "Unauthorized", message, headers={"www-authenticate": "Bearer"})

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        declared = headers.get(b"content-length", b"")
        if declared.isdigit():
            self._check_size(int(declared[:19]))
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise HttpRefusal(400, "InvalidInput", "The body was cut short.")
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
                    self._check_size(len(body))
        except TimeoutError:
            raise HttpRefusal(408, "Timeout", f"The body did not arrive within {_BODY_SECONDS} s.") from None
        return bytes(body)

    async def _read_json(self, headers: Headers, receive: Receive) -> bytes:
        if not (body := await self._read_body(headers, receive)):
            return b""
        if headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
            raise HttpRefusal(415, "InvalidInput", "Send the body as `Content-Type: application/json`.")
        return await checked_json(body)

    def _check_size(self, size: int) -> None:
        if size > self._access.max_body:
            raise HttpRefusal(413, "TooLarge", f"A request may have up to {self._access.max_body:,} bytes.")


def address_of(scope: Scope) -> str:
    return str((scope.get("client") or ("",))[0])


def _keeping_slashes(scope: Scope) -> str:
    raw = (scope.get("raw_path") or b"").decode("latin-1")
    if "%2F" not in raw.upper() or "/api/conversations/" not in raw:
        return str(scope["path"])
    return unquote(raw.replace("%2F", ESCAPED_SLASH).replace("%2f", ESCAPED_SLASH))


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def _cors(origin: bytes) -> list[tuple[bytes, bytes]]:
    return [(b"access-control-allow-origin", origin), (b"access-control-expose-headers", b"*")]


def _preflight(headers: Headers) -> Response:
    allowed = {
        "access-control-allow-methods": "GET, POST, PUT, DELETE",
        "access-control-allow-headers": headers.get(b"access-control-request-headers", b"").decode("latin-1"),
        "access-control-max-age": "600",
    }
    return Response(status_code=204, headers=allowed)
