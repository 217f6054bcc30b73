"""The OpenAI client on aiohttp, without the work that it would otherwise repeat for every call.

No cookie is kept, and no redirect followed: that would carry a conversation to a host never named.
"""

import ssl
import urllib.request
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import httpx2
import openai
from openai._models import FinalRequestOptions
from yarl import URL

from callboard.models.address import Site

_KEEP_ALIVE_SECONDS = 15


@dataclass(slots=True)
class Route:
    """All of a request but its body. Make one for each kind of request, and use it again."""

    method: str
    url: str
    headers: Mapping[str, str | openai.Omit] = field(repr=False)
    timeout: aiohttp.ClientTimeout
    options: FinalRequestOptions = field(init=False, repr=False)
    prepared: tuple[httpx2.URL, URL, dict[str, str]] | None = field(default=None, repr=False)
    """The address and headers, as the client made them for the first request."""

    def __post_init__(self) -> None:
        self.options = FinalRequestOptions.construct(
            method=self.method, url=self.url, headers=self.headers, timeout=self.timeout.sock_read
        )
        # Never sent, as the API has no such header. Given none, the client would draw one for each request.
        self.options.idempotency_key = ""


class Client(openai.AsyncOpenAI):
    def __init__(self, site: Site) -> None:
        # Each route brings its own credentials.
        super().__init__(api_key="unused", base_url=site.url, max_retries=0, http_client=_Sender(site))

    async def open(self, route: Route, body: bytes | None) -> aiohttp.ClientResponse:
        """The response, still to be read and released. Raises `APIStatusError`, or aiohttp's errors."""
        options = route.options.model_copy(update={"content": body, "route": route})
        # With this `cast_to` the client hands over the open response, and `stream_cls` goes unused.
        response: Any = await self.request(
            httpx2.Response, options, stream=True, stream_cls=openai.AsyncStream
        )
        opened: aiohttp.ClientResponse = response.stream.response
        return opened

    def platform_headers(self) -> dict[str, str]:
        """None, as they describe this machine."""
        return {}

    def _build_request(self, options: Any, **others: Any) -> httpx2.Request:
        route: Route = options.route
        if not route.prepared:
            first = super()._build_request(options, **others)
            headers = {name.decode(): value.decode() for name, value in first.headers.raw}
            headers.pop("Content-Length", None)
            headers["Accept-Encoding"] = "identity"  # Compression holds back a stream's events.
            route.prepared = first.url, URL(str(first.url), encoded=True), headers
        extensions = {"route": route, "body": options.content}
        return httpx2.Request(route.method, route.prepared[0], stream=_NO_STREAM, extensions=extensions)


_NO_STREAM = httpx2.ByteStream(b"")


class _Sender(httpx2.AsyncClient):
    def __init__(self, site: Site) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport())
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=_trust(site)),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=_proxy(site),
        )

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        route, body = request.extensions["route"], request.extensions["body"]
        _, address, headers = route.prepared
        response = await self._session.request(
            route.method, address, headers=headers, data=body, timeout=route.timeout, allow_redirects=False
        )
        # Only of a refusal does the client read the headers. By then aiohttp has decoded the body.
        told = [] if response.status == 200 else response.raw_headers
        told = [header for header in told if header[0].lower() != b"content-encoding"]
        return httpx2.Response(response.status, headers=told, stream=_Body(response), request=request)

    async def aclose(self) -> None:
        await self._session.close()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield await self.response.read()

    async def aclose(self) -> None:
        self.response.release()


def _trust(site: Site) -> ssl.SSLContext | bool:
    # Loading the trusted certificates takes 50 ms, and plain HTTP needs none.
    return httpx2.create_ssl_context() if site.url.startswith("https:") else True


def _proxy(site: Site) -> str | None:
    """The one that the environment names. A proxy has a loopback of its own, so that goes direct."""
    parts = urlsplit(site.url)
    if site.is_loopback or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"
