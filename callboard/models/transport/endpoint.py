"""HTTP to one server, through the OpenAI client. Whatever goes wrong comes out as `AttemptFailed`."""

import asyncio
from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import quote

import aiohttp
import openai

from callboard.models.failures import AttemptFailed, Kind, reported
from callboard.models.transport.address import Address
from callboard.models.transport.encoding import EventSplitter, Json, dump, load
from callboard.models.transport.http import Client, Route, read_complaint
from callboard.models.vendors import Vendor
from callboard.team.model import Model

# A wrong address should fail soon. Once it has answered, a slow connection is more likely a burst of calls.
_FIRST_CONNECT_SECONDS = 4.0
_CONNECT_SECONDS = 20.0
_DRAIN_SECONDS = 1.0
_STARTS_PER_LOOP_PASS = 16
_TRANSPORT_ERRORS = (openai.APIConnectionError, aiohttp.ClientError)


class Reader(Protocol):
    ended: bool
    """Whether the stream's last event has been seen."""

    def feed(self, event: bytes) -> None: ...


class EndpointClient:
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
        self._client = Client(address.site)
        self._routes: dict[tuple[str, str, str, float, bool], Route] = {}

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
        key = (path, model.name, agent, model.timeout, self.has_answered)
        if not (route := self._routes.get(key)):
            route = self._routes[key] = self._route(path, model, agent)
        response = await self._open(route, body, model)
        try:
            if response.headers.get("Content-Type", "").startswith(("application/json", "text/html")):
                raise _not_a_stream(await read_complaint(response))
            await _read_events(response.content, reader)
        except _TRANSPORT_ERRORS as error:
            raise _lost(error, model) from None
        finally:
            response.release()

    async def fetch(self, path: str, model: Model, agent: str, body: Json | None = None) -> Json:
        """GET a JSON object, or POST `body` for one."""
        response = await self._open(self._route(path, model, agent), body, model)
        try:
            content = _parsed(await response.read())
        except _TRANSPORT_ERRORS as error:
            raise _lost(error, model) from None
        finally:
            response.release()
        if not isinstance(content, dict):
            raise AttemptFailed(Kind.NO_SUCH_API, "the answer is not a JSON object")
        return content

    async def close(self) -> None:
        await self._client.close()

    def _route(self, path: str, model: Model, agent: str) -> Route:
        patience = _CONNECT_SECONDS if self.has_answered else _FIRST_CONNECT_SECONDS
        return Route(
            self.address.url_of(path, model.name),
            {**self._headers, "X-Callboard-Agent": quote(agent, safe="", errors="replace")},
            aiohttp.ClientTimeout(connect=patience, sock_read=model.timeout),
        )

    async def _open(self, route: Route, body: Json | None, model: Model) -> aiohttp.ClientResponse:
        try:
            response = await self._client.open(route, None if body is None else dump(body))
        except openai.APIStatusError as error:
            self.has_answered = True
            raise reported(
                _parsed(error.response.content), error.status_code, error.response.headers
            ) from None
        except _TRANSPORT_ERRORS as error:
            raise _lost(error, model, Kind.HUNG_UP) from None
        self.has_answered = True
        return response


async def _read_events(stream: aiohttp.StreamReader, reader: Reader) -> None:
    splitter = EventSplitter()
    while chunk := await stream.readany():
        for event in splitter.feed(chunk):
            reader.feed(event)
            if reader.ended:
                if not stream.is_eof():
                    await _drain(stream)
                return
    for event in splitter.finish():
        reader.feed(event)


async def _drain(stream: aiohttp.StreamReader) -> None:
    """Only a connection that was read to its end is used again. The answer is whole either way."""
    with suppress(TimeoutError, *_TRANSPORT_ERRORS):
        async with asyncio.timeout(_DRAIN_SECONDS):
            while await stream.readany():
                pass


def _parsed(content: bytes) -> Any:
    try:
        return load(content)
    except ValueError:
        return content.decode(errors="replace")


def _not_a_stream(content: bytes) -> AttemptFailed:
    body = _parsed(content)
    if isinstance(body, dict) and body.get("error"):
        return reported(body)
    return AttemptFailed(Kind.NO_SUCH_API, "the answer is not an event stream")


def _lost(error: BaseException, model: Model, otherwise: Kind = Kind.BROKEN) -> AttemptFailed:
    while not isinstance(error, aiohttp.ClientError) and error.__cause__:
        error = error.__cause__
    match error:
        case aiohttp.ClientConnectorError():
            return AttemptFailed(Kind.UNREACHABLE, str(error.os_error))
        case aiohttp.ConnectionTimeoutError():
            return AttemptFailed(Kind.NO_ANSWER, "connecting timed out")
        case aiohttp.SocketTimeoutError():
            return AttemptFailed(Kind.BROKEN, f"silent for {model.timeout:g} s, which is the model's timeout")
        case _:
            return AttemptFailed(otherwise, f"the connection was lost: {type(error).__name__}")
