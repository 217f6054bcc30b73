"""HTTP to an agent that is not trusted: one origin, no redirects or cookies, and a bound on each response."""

from collections.abc import AsyncIterator, Generator
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx2

from callboard.team.remote import Remote, token_of

RESPONSE_BYTES = 32_000_000
QUIET_SECONDS = 30
"""After so long a silence, a stream is given up and the task is asked about."""


class TooLarge(Exception):
    pass


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > RESPONSE_BYTES:
                raise TooLarge(f"its response has more than {RESPONSE_BYTES:,} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _bound(response: httpx2.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":
        raise TooLarge("its response is compressed unasked, so its size is not known")
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _Bounded(response.stream)


class _Token(httpx2.Auth):
    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        if token := token_of(self._remote):
            request.headers["authorization"] = f"Bearer {token}"
        yield request


def at_origin(remote: Remote, url: str) -> str:
    """Only the path of a card's address counts. Behind a proxy, the rest is often wrong anyway."""
    return str(httpx2.URL(remote.url).copy_with(raw_path=httpx2.URL(url).raw_path))


def open_http(remote: Remote) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        auth=_Token(remote),
        headers={"accept-encoding": "identity"},
        follow_redirects=False,
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),  # All conversations share this client.
        # A server that ignores `returnImmediately` answers at the task's end. The job has its own clock.
        timeout=httpx2.Timeout(None, connect=10),
        limits=httpx2.Limits(max_connections=None),
        event_hooks={"response": [_bound]},
        # A proxy has a loopback of its own.
        trust_env=httpx2.URL(remote.url).host not in ("localhost", "127.0.0.1", "::1"),
    )
