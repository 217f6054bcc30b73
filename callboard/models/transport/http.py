"""Requests on aiohttp. A vendor's SDK makes the first of each kind, and later ones are modelled on it.

No cookie is kept, and no redirect followed: that would carry a conversation to a host never named.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

import aiohttp
import httpx2
from yarl import URL

from callboard.models.transport.address import Site
from callboard.models.transport.encoding import JsonBody

_KEEP_ALIVE_SECONDS = 15
# An SDK adds others from the environment, such as OpenAI's organisation and project.
_FOR_ANY_SERVER = ("accept", "content-type", "user-agent", "anthropic-version")


@dataclass(slots=True, repr=False)
class Route:
    """A kind of request, and what the SDK made of the first one. Keep it, and use it again."""

    url: str
    timeout: aiohttp.ClientTimeout
    prepared: tuple[URL, dict[str, str]] | None = None


@dataclass(slots=True, repr=False)
class _Transit:
    route: Route
    headers: dict[str, str]
    body: JsonBody | None
    response: aiohttp.ClientResponse | None = None


_TRANSIT: ContextVar[_Transit] = ContextVar("transit")
"""Goes around the SDK, which would copy or convert all of it."""


class SdkClient:
    """Mixed into an SDK's client."""

    stream_class: ClassVar[type]

    def platform_headers(self) -> dict[str, str]:
        """None, as they describe this machine."""
        return {}


class Sender(httpx2.AsyncClient):
    """An SDK's `http_client`."""

    def __init__(self, site: Site) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport())
        self._site = site
        # Loading the trusted certificates takes 50 ms, and plain HTTP needs none.
        trust = httpx2.create_ssl_context() if site.url.startswith("https:") else True
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=trust),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=site.proxy(),  # Not `trust_env`, which would also send the passwords in ~/.netrc.
        )

    async def open(
        self, sdk: Any, route: Route, headers: dict[str, str], body: JsonBody | None
    ) -> aiohttp.ClientResponse:
        """POST the body, or GET. Gives the response unread, whatever its status. Release it."""
        if route.prepared:
            return await self._request(route, headers, body)
        token = _TRANSIT.set(transit := _Transit(route, headers, body))
        try:
            # With this `cast_to` and `stream`, the SDK leaves the response alone.
            unread = {"cast_to": httpx2.Response, "stream": True, "stream_cls": sdk.stream_class}
            await (sdk.post if body else sdk.get)(route.url, **unread)
            assert transit.response
            return transit.response
        finally:
            _TRANSIT.reset(token)
            transit.body = transit.response = None  # A new connection keeps this context while it lasts.

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        transit = _TRANSIT.get()
        transit.route.prepared = self._prepare(request)
        transit.response = await self._request(transit.route, transit.headers, transit.body)
        # The caller judges the true status, and reads the body.
        return httpx2.Response(200, request=request, stream=httpx2.AsyncByteStream())

    async def _request(
        self, route: Route, headers: dict[str, str], body: JsonBody | None
    ) -> aiohttp.ClientResponse:
        assert route.prepared
        url, headers = route.prepared[0], route.prepared[1] | headers
        if body and body.long_strings:
            headers["content-length"] = str(await body.length())
        return await self._session.request(
            "POST" if body else "GET",
            url,
            headers=headers,
            data=body and (body.chunks() if body.long_strings else body.pieces[0]),
            timeout=route.timeout,
            allow_redirects=False,
        )

    async def aclose(self) -> None:
        await self._session.close()

    def _prepare(self, request: httpx2.Request) -> tuple[URL, dict[str, str]]:
        headers = {
            name: value
            for name, value in request.headers.items()
            if name in _FOR_ANY_SERVER
            or (self._site.gets_account_headers and name not in ("authorization", "content-length"))
        }
        headers["accept-encoding"] = "identity"  # Compression holds back a stream's events.
        return URL(str(request.url), encoded=True), headers
