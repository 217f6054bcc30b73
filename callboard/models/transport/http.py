"""The OpenAI client on aiohttp, without the work that it would otherwise repeat for every call.

No cookie is kept, and no redirect followed: that would carry a conversation to a host never named.
"""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import httpx2
import openai
from yarl import URL

from callboard.models.transport.address import Site
from callboard.models.transport.proxies import proxy_for

_KEEP_ALIVE_SECONDS = 15
_COMPLAINT_BYTES = 1_000_000


@dataclass(frozen=True, slots=True, repr=False)
class _Head:
    """The address and headers that the client made for a route's first request."""

    request: httpx2.Request
    url: URL
    headers: dict[str, str]

    @classmethod
    def of(cls, first: httpx2.Request) -> Self:
        headers = {name.decode(): value.decode() for name, value in first.headers.raw}
        headers.pop("Content-Length", None)
        headers["Accept-Encoding"] = "identity"  # Compression holds back a stream's events.
        return cls(httpx2.Request(first.method, first.url), URL(str(first.url), encoded=True), headers)


@dataclass(slots=True, repr=False)
class Route:
    """All of a request but its body. Make one for each kind of request, and use it again."""

    url: str
    headers: Mapping[str, str | openai.Omit]
    timeout: aiohttp.ClientTimeout
    head: _Head | None = None


@dataclass(slots=True, repr=False)
class _Call:
    route: Route
    body: bytes | None
    response: aiohttp.ClientResponse | None = None


_CALL: ContextVar[_Call] = ContextVar("call")
"""Goes around the client, which would copy or convert all of it."""


class Client(openai.AsyncOpenAI):
    def __init__(self, site: Site) -> None:
        # Each route brings its own credentials.
        super().__init__(api_key="unused", base_url=site.url, max_retries=0, http_client=_Sender(site))

    async def open(self, route: Route, body: bytes | None) -> aiohttp.ClientResponse:
        """POST the body, or GET. Raises the client's or aiohttp's errors. Release the response."""
        options: openai.RequestOptions = {} if route.head else {"headers": route.headers}
        token = _CALL.set(call := _Call(route, body))
        try:
            # With this `cast_to` and `stream`, the client leaves the response unread.
            if body is None:
                await self.get(route.url, cast_to=httpx2.Response, options=options, **_UNREAD)
            else:
                await self.post(route.url, cast_to=httpx2.Response, content=body, options=options, **_UNREAD)
            assert call.response
            return call.response
        finally:
            _CALL.reset(token)
            call.body = call.response = None  # A new connection keeps this context for as long as it lasts.

    def platform_headers(self) -> dict[str, str]:
        """None, as they describe this machine."""
        return {}

    def _build_request(self, *args: Any, **kwargs: Any) -> httpx2.Request:
        # Private to the client. If a later version no longer calls it, only time is lost.
        head = _CALL.get().route.head
        return head.request if head else super()._build_request(*args, **kwargs)


_UNREAD: dict[str, Any] = {"stream": True, "stream_cls": openai.AsyncStream}


class _Sender(httpx2.AsyncClient):
    def __init__(self, site: Site) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport())
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=_trust(site)),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=proxy_for(site),
        )

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        call = _CALL.get()
        head = call.route.head = call.route.head or _Head.of(request)
        response = call.response = await self._session.request(
            request.method,
            head.url,
            headers=head.headers,
            data=call.body,
            timeout=call.route.timeout,
            allow_redirects=False,
        )
        # Only of a refusal does the client read the headers. By then aiohttp has decoded the body.
        told = () if response.status == 200 else response.raw_headers
        kept = [header for header in told if header[0].lower() != b"content-encoding"]
        return httpx2.Response(response.status, headers=kept, stream=_Refusal(response), request=request)

    async def aclose(self) -> None:
        await self._session.close()


class _Refusal(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield await read_complaint(self._response)

    async def aclose(self) -> None:
        self._response.release()


async def read_complaint(response: aiohttp.ClientResponse) -> bytes:
    """The start of a body that is no answer, and that may never end."""
    body = bytearray()
    while len(body) < _COMPLAINT_BYTES and (chunk := await response.content.readany()):
        body += chunk
    return bytes(body)


def _trust(site: Site) -> ssl.SSLContext | bool:
    # Loading the trusted certificates takes 50 ms, and plain HTTP needs none.
    return httpx2.create_ssl_context() if site.url.startswith("https:") else True
