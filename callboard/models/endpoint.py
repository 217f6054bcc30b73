"""HTTP to one server, through the OpenAI client. Whatever goes wrong there comes out as a `Failure`."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, Protocol
from urllib.parse import quote

import aiohttp
import httpx2
import openai

from callboard.models.address import Address, Site
from callboard.models.failures import Failure, Kind, reported
from callboard.models.http import LeanClient, LeanOpenAI
from callboard.models.vendors import Vendor
from callboard.models.wire import EventSplitter, Json, dump, load
from callboard.team.model import Model

# A wrong address should fail soon. Once it has answered, a slow connection is more likely a burst of calls.
_FIRST_CONNECT_SECONDS = 4.0
_CONNECT_SECONDS = 20.0
_DRAIN_SECONDS = 1.0
_STARTS_PER_LOOP_PASS = 16
_TRANSPORT_ERRORS = (openai.APIConnectionError, httpx2.RequestError, aiohttp.ClientError)


class Reader(Protocol):
    ended: bool
    """Whether the stream's last event has been seen."""

    def feed(self, event: bytes) -> None: ...


class Endpoint:
    """A pool of connections, and what has been learnt about the server. Holds nothing of a conversation."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.has_answered = False
        self.models_down: set[str] = set()
        self.dialects: dict[str, Vendor] = {}
        """By model, since one proxy may front several vendors."""
        self.proven_states: set[tuple[str, str]] = set()
        """Each model and state mode for which the server was seen to keep history."""
        self.proving = asyncio.Lock()
        self._starts = asyncio.Semaphore(_STARTS_PER_LOOP_PASS)
        self._headers: dict[str, str | openai.Omit] = {"Authorization": openai.omit, **address.credentials()}
        self._client = LeanOpenAI(
            api_key="unused",  # Each request brings its own headers.
            base_url=address.site.url,
            max_retries=0,
            http_client=LeanClient(
                # To aiohttp, 0 means no cap and None means 100.
                limits=httpx2.Limits(max_connections=0, keepalive_expiry=15),
                trust_env=not address.site.is_loopback,
                verify=_verification(address.site),
            ),
        )

    def vendor(self, model: Model) -> Vendor:
        return self.dialects.get(model.name, self.address.site.vendor)

    async def pace(self) -> None:
        """Spread a burst of requests over several passes of the event loop.

        Thousands started in one pass would stall the loop for seconds, and their connections time out.
        """
        await self._starts.acquire()
        asyncio.get_running_loop().call_soon(self._starts.release)

    async def stream(self, path: str, body: Json, model: Model, agent: str, reader: Reader) -> None:
        """Feed the response's events to `reader`. However this ends, the response is closed."""
        response = await self._open(path, body, model, agent)
        try:
            if response.headers.get("content-type", "").startswith(("application/json", "text/html")):
                raise _not_a_stream(await response.aread())
            async with aclosing(response.aiter_bytes()) as chunks:
                await _read_events(chunks, reader)
        except _TRANSPORT_ERRORS as error:
            raise _lost(error, model) from None
        finally:
            await response.aclose()

    async def fetch(self, path: str, model: Model, agent: str, body: Json | None = None) -> Json:
        """GET a JSON object, or POST `body` for one."""
        response = await self._open(path, body, model, agent)
        try:
            content = _parsed(await response.aread())
        except _TRANSPORT_ERRORS as error:
            raise _lost(error, model) from None
        finally:
            await response.aclose()
        if not isinstance(content, dict):
            raise Failure(Kind.NO_SUCH_API, "the answer is not a JSON object")
        return content

    async def close(self) -> None:
        await self._client.close()

    async def _open(self, path: str, body: Json | None, model: Model, agent: str) -> httpx2.Response:
        url = self.address.url_of(path, model.name)
        patience = _CONNECT_SECONDS if self.has_answered else _FIRST_CONNECT_SECONDS
        options: openai.RequestOptions = {
            "headers": {**self._headers, "X-Callboard-Agent": quote(agent, safe="", errors="replace")},
            "timeout": httpx2.Timeout(model.timeout, connect=patience, pool=patience),
        }
        response: object
        try:
            if body is None:
                response = await self._client.get(url, cast_to=httpx2.Response, options=options)
            else:
                # With this `cast_to` the client hands over the open response, and `stream_cls` goes unused.
                response = await self._client.post(
                    url,
                    cast_to=httpx2.Response,
                    content=dump(body),
                    options=options,
                    stream=True,
                    stream_cls=openai.AsyncStream,
                )
        except openai.APIStatusError as error:
            self.has_answered = True
            raise reported(
                _parsed(error.response.content), error.status_code, error.response.headers
            ) from None
        except _TRANSPORT_ERRORS as error:
            raise _lost(error, model, Kind.HUNG_UP) from None
        self.has_answered = True
        assert isinstance(response, httpx2.Response)
        return response


def _verification(site: Site) -> ssl.SSLContext | bool:
    """Loading the trusted certificates takes 50 ms. Plain loopback needs none, so it trusts nobody."""
    is_plain_loopback = site.is_loopback and site.url.startswith("http:")
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain_loopback else True


async def _read_events(chunks: AsyncIterator[bytes], reader: Reader) -> None:
    splitter = EventSplitter()
    async for chunk in chunks:
        for event in splitter.feed(chunk):
            reader.feed(event)
            if reader.ended:
                await _drain(chunks)
                return
    for event in splitter.finish():
        reader.feed(event)


async def _drain(chunks: AsyncIterator[bytes]) -> None:
    """Only a connection that was read to its end is used again. The answer is whole either way."""
    with suppress(TimeoutError, *_TRANSPORT_ERRORS):
        async with asyncio.timeout(_DRAIN_SECONDS):
            async for _ in chunks:
                pass


def _parsed(content: bytes) -> Any:
    try:
        return load(content)
    except ValueError:
        return content.decode(errors="replace")


def _not_a_stream(content: bytes) -> Failure:
    body = _parsed(content)
    if isinstance(body, dict) and body.get("error"):
        return reported(body)
    return Failure(Kind.NO_SUCH_API, "the answer is not an event stream")


def _lost(error: BaseException, model: Model, otherwise: Kind = Kind.BROKEN) -> Failure:
    # The transport reports most of aiohttp's errors as connect timeouts, so ask the original.
    while not isinstance(error, aiohttp.ClientError) and error.__cause__:
        error = error.__cause__
    match error:
        case aiohttp.ClientConnectorError():
            return Failure(Kind.UNREACHABLE, str(error.os_error))
        case aiohttp.ConnectionTimeoutError():
            return Failure(Kind.NO_ANSWER, "connecting timed out")
        case aiohttp.SocketTimeoutError():
            return Failure(Kind.BROKEN, f"silent for {model.timeout:g} s, which is the model's timeout")
        case _:
            return Failure(otherwise, f"the connection was lost: {type(error).__name__}")
