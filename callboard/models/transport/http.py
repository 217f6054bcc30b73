"""Requests on aiohttp, with the headers that the vendor's client would send.

No cookie is kept, and no redirect followed: that would carry a conversation to a host never named.
"""

import importlib
from dataclasses import dataclass

import aiohttp
import httpx2
from yarl import URL

from callboard.models.transport.address import Site
from callboard.models.transport.encoding import JsonBody

_KEEP_ALIVE_SECONDS = 15
# An SDK adds others from the environment, such as OpenAI's organisation and project.
_FOR_ANY_SERVER = ("accept", "content-type", "user-agent", "anthropic-version")


@dataclass(frozen=True, slots=True, repr=False)
class Route:
    url: URL
    timeout: aiohttp.ClientTimeout

    @classmethod
    def to(cls, url: str, timeout: aiohttp.ClientTimeout) -> "Route":
        # yarl's own quoting would undo some escapes, which spoils a signed query.
        return cls(URL(str(httpx2.URL(url)), encoded=True), timeout)


def sdk_headers(site: Site) -> dict[str, str]:
    """The vendor's default headers that this site may see. Blocks, since importing an SDK takes seconds."""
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


class Sender:
    def __init__(self, site: Site) -> None:
        # Loading the trusted certificates takes 50 ms, and plain HTTP needs none.
        trust = httpx2.create_ssl_context() if site.url.startswith("https:") else True
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=trust),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"accept-encoding": "identity"},  # Compression holds back a stream's events.
            proxy=site.proxy(),  # Not `trust_env`, which would also send the passwords in ~/.netrc.
        )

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
            allow_redirects=False,
        )

    async def close(self) -> None:
        await self._session.close()
