"""Requests on aiohttp, with the headers that the vendor's client would send.

No cookie is kept, and no redirect followed: that would carry a conversation to a host never named.
"""

import asyncio
import importlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from ssl import SSLContext

import aiohttp
import httpx2
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from callboard.models.transport.address import Site
from callboard.models.transport.encoding import JsonBody
from callboard.models.transport.pacing import ReadPacer

_KEEP_ALIVE_SECONDS = 15
_STARTS_PER_LOOP_PASS = 16
# An SDK adds others from the environment, such as OpenAI's organisation and project.
_FOR_ANY_SERVER = ("accept", "content-type", "user-agent", "anthropic-version")


@dataclass(frozen=True, slots=True, repr=False)
class Route:
    url: URL
    timeout: aiohttp.ClientTimeout
    proxy: str | None
    trust: SSLContext | bool


def _sdk_headers(site: Site) -> dict[str, str]:
    """The vendor's default headers that this site may see. Blocks, since importing an SDK takes seconds."""
    # The client looks into httpx if that is loaded, and another thread may be halfway through loading it.
    with suppress(ImportError):
        importlib.import_module("httpx")
    client = getattr(importlib.import_module(site.sdk.name), site.sdk.client)(
        api_key="unused",  # Each request brings its own credentials.
        base_url=site.url,
        http_client=httpx2.AsyncClient(transport=httpx2.AsyncBaseTransport()),  # It sends nothing.
    )
    # The platform's headers describe this machine.
    withheld = {name.lower() for name in (*client.auth_headers, *client.platform_headers())}
    return {
        name: value
        for name, value in ((name.lower(), value) for name, value in client.default_headers.items())
        if isinstance(value, str)
        and (name in _FOR_ANY_SERVER or (site.gets_account_headers and name not in withheld))
    }


class _Protocol(ResponseHandler):
    """aiohttp resumes after every chunk, and so runs its parser again for each token, on no data."""

    _was_full = False
    """It stays set, since the parser may take a pause as late as in the next read."""

    def pause_reading(self) -> None:
        self._was_full = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._was_full or not resume_parser:
            super().resume_reading(resume_parser)


class _Connector(aiohttp.TCPConnector):
    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        protocol: type[ResponseHandler] = _Protocol
        self._factory = partial(protocol, loop=asyncio.get_running_loop())


class Sender:
    """One pool of connections for all servers and keys. An idle connection is closed after some seconds."""

    def __init__(self) -> None:
        self.pacer = ReadPacer()
        self._starts = asyncio.Semaphore(_STARTS_PER_LOOP_PASS)
        self._sdk_headers: dict[tuple[str, bool], dict[str, str]] = {}
        self._importing = asyncio.Lock()
        self._trust: SSLContext | None = None
        self._session = aiohttp.ClientSession(
            connector=_Connector(),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"accept-encoding": "identity"},  # Compression holds back a stream's events.
        )

    async def sdk_headers(self, site: Site) -> dict[str, str]:
        async with self._importing:
            if (kind := (site.sdk.name, site.gets_account_headers)) not in self._sdk_headers:
                # On a thread, since the replica must go on answering its heartbeat.
                self._sdk_headers[kind] = await asyncio.to_thread(_sdk_headers, site)
        return self._sdk_headers[kind]

    async def wait_to_start(self) -> None:
        """Thousands started in one pass would stall the event loop for seconds, and time out connecting."""
        await self._starts.acquire()
        asyncio.get_running_loop().call_soon(self._starts.release)

    def route(self, site: Site, url: str, timeout: aiohttp.ClientTimeout) -> Route:
        # Loading the trusted certificates takes 50 ms, and plain HTTP needs none.
        if url.startswith("https:") and not self._trust:
            self._trust = httpx2.create_ssl_context()
        # yarl's own quoting would undo some escapes, which spoils a signed query.
        # The proxy is not left to `trust_env`, which would also send the passwords in ~/.netrc.
        return Route(URL(str(httpx2.URL(url)), encoded=True), timeout, site.proxy(), self._trust or True)

    async def open(
        self, route: Route, headers: dict[str, str], body: JsonBody | None
    ) -> aiohttp.ClientResponse:
        """POST the body, or GET. Gives the response unread, whatever its status. Release it."""
        if body and body.long_strings:
            headers = headers | {"content-length": str(await body.length())}
        return await self._session.request(
            "POST" if body else "GET",
            route.url,
            headers=headers,
            data=body and (body.chunks() if body.long_strings else body.pieces[0]),
            timeout=route.timeout,
            proxy=route.proxy,
            ssl=route.trust,
            allow_redirects=False,
        )

    async def close(self) -> None:
        await self._session.close()
