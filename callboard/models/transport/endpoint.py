"""HTTP to one model server. Whatever goes wrong comes out as `AttemptFailed`."""

import asyncio
import inspect
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote

import aiohttp

from callboard.models.failures import AttemptFailed, Kind, json_or_text, reported
from callboard.models.stream_reader import StreamReader
from callboard.models.transport.address import Address
from callboard.models.transport.encoding import EventSplitter, Json, JsonBody
from callboard.models.transport.http import Route, Sender
from callboard.models.transport.pacing import ReadPacer
from callboard.models.vendors import Vendor
from callboard.team.model import Model, Retries, is_header_value

# A wrong address should fail soon. Once it has answered, a slow connection is more likely a burst of calls.
_FIRST_CONNECT_SECONDS = 4.0
_CONNECT_SECONDS = 20.0
_DRAIN_SECONDS = 1.0
_ERROR_BYTES = 1_000_000

# Each timeout takes seconds, and an address that has never answered is more likely wrong than busy.
_ATTEMPTS_AT_A_SILENT_ADDRESS = 2


class EndpointClient:
    """What has been learnt about a server with one credential. Holds nothing of a conversation."""

    def __init__(self, address: Address, sender: Sender) -> None:
        self.address, self.credential = address, address.fingerprint()
        self.has_answered = False
        self.models_down: set[str] = set()
        self.input_rates: dict[str, float | None] = {}
        self.dialects: dict[str, Vendor] = {}
        """By model, since one proxy may front several vendors."""
        self.refused_schemas: set[str] = set()
        """The digests of tools' schemas that the server would not take."""
        self.proven_states: set[tuple[str, str]] = set()
        """Each model and state mode for which the server was seen to keep history."""
        self.proving = asyncio.Lock()
        self._sender, self._pacer = sender, sender.pacer
        self._sdk_headers: dict[str, str] = {}
        self._routes: dict[tuple[str, str, float, bool], Route] = {}

    def vendor(self, model: Model) -> Vendor:
        return self.dialects.get(model.name, self.address.site.vendor)

    async def ready(self) -> None:
        self._sdk_headers = self._sdk_headers or await self._sender.sdk_headers(self.address.site)
        await self._sender.wait_to_start()

    async def stream(
        self, path: str, body: Json, model: Model, agent: str, reader: StreamReader, key: str | None
    ) -> None:
        """Feed the response's events to `reader`. `key` is the request's `Idempotency-Key`."""
        kind = (path, model.name, model.timeout, self.has_answered)
        route = self._routes.get(kind) or self._routes.setdefault(kind, self._route(path, model))
        async with self._response(route, body, model, agent, key) as response:
            if response.headers.get("Content-Type", "").startswith(("application/json", "text/html")):
                raise _not_a_stream(await _error_body(response))
            self._pacer.streams += 1
            try:
                # In a task of its own, or each chunk would resume all the callers' frames too.
                await asyncio.create_task(_read_events(response, reader, self._pacer, model.timeout))
            except AttemptFailed as failure:
                failure.heed(response.headers)
                raise
            finally:
                self._pacer.streams -= 1

    async def fetch(self, path: str, model: Model, agent: str, body: Json | None = None) -> Json:
        """GET a JSON object, or POST `body` for one."""
        await self.ready()
        async with self._response(self._route(path, model), body, model, agent) as response:
            content = json_or_text(await response.text("utf-8", "replace"))
        if not isinstance(content, dict):
            raise AttemptFailed(Kind.NO_SUCH_API, "the answer is not a JSON object")
        return content

    def _route(self, path: str, model: Model) -> Route:
        patience = _CONNECT_SECONDS if self.has_answered else _FIRST_CONNECT_SECONDS
        timeout = aiohttp.ClientTimeout(connect=patience, sock_read=model.timeout)
        return self._sender.route(self.address.site, self.address.url_of(path, model.name), timeout)

    @asynccontextmanager
    async def _response(
        self, route: Route, body: Json | None, model: Model, agent: str, key: str | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One with a good status. However the block ends, the response is closed."""
        token = await token_of(model) if model.token_provider else None
        headers = self._sdk_headers | self.address.headers(token)
        if body is None:
            del headers["content-type"]
        headers["x-callboard-agent"] = quote(agent, safe="", errors="replace")
        if key:
            headers["idempotency-key"] = key
        response = None
        try:
            response = await self._sender.open(route, headers, None if body is None else JsonBody.of(body))
            self.has_answered = True
            if response.status >= 300:
                raise reported(await _error_body(response), response.status).heed(response.headers)
            yield response
        except AttemptFailed as failure:
            failure.detail = failure.detail.replace(token, "[hidden]") if token else failure.detail
            raise
        except Exception as error:
            raise _lost(error, model, Kind.BROKEN if response else Kind.HUNG_UP) from None
        finally:
            if response:
                response.release()


async def token_of(model: Model) -> str:
    assert model.token_provider
    try:
        async with asyncio.timeout(model.timeout):
            token = await asyncio.to_thread(model.token_provider)
            token = await token if inspect.isawaitable(token) else token
    except Exception as error:
        raise AttemptFailed(Kind.NO_TOKEN, f"it raised {type(error).__name__}: {error}") from None
    if not is_header_value(token) or not token:
        raise AttemptFailed(Kind.NO_TOKEN, f"it gave a {type(token).__name__} that is no token")
    return token


async def _read_events(
    response: aiohttp.ClientResponse, reader: StreamReader, pacer: ReadPacer, patience: float
) -> None:
    stream, splitter, now = response.content, EventSplitter(), asyncio.get_running_loop().time
    transport = None
    if (connection := response.connection) and connection.protocol is not None:
        transport = connection.transport
        connection.protocol.read_timeout = None  # aiohttp would set a new timer for each chunk.
    renew_at = now() + (slack := patience / 20)
    async with asyncio.timeout_at(renew_at + patience) as silence:
        while chunk := await stream.readany():
            reader.feed(splitter.feed(chunk))
            if reader.ended:
                silence.reschedule(None)
                await _drain(stream)
                return
            if now() > renew_at:
                silence.reschedule((renew_at := now() + slack) + patience)
            # Only after the first text, so that neither it nor a response of calls alone ever waits.
            # At the end, the connection is back in the pool.
            if transport and reader.has_text and not stream.is_eof():
                pacer.pause(transport)
    reader.feed(splitter.finish())


async def _drain(stream: aiohttp.StreamReader) -> None:
    """Only a connection that was read to its end is used again. The answer is whole either way."""
    if stream.is_eof():
        return
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            while await stream.readany():
                pass


async def _error_body(response: aiohttp.ClientResponse) -> Any:
    """The start of a body that is no answer, and that may never end."""
    body = bytearray()
    while len(body) < _ERROR_BYTES and (chunk := await response.content.readany()):
        body += chunk
    return json_or_text(body.decode(errors="replace"))


def _not_a_stream(body: Any) -> AttemptFailed:
    if isinstance(body, dict) and body.get("error"):
        return reported(body)
    return AttemptFailed(Kind.NO_SUCH_API, "the answer is not an event stream")


def _lost(error: Exception, model: Model, otherwise: Kind) -> Exception:
    """The failure for one of aiohttp's errors. Any other error is a bug."""
    match error:
        case aiohttp.ClientConnectorError():
            return AttemptFailed(Kind.UNREACHABLE, str(error.os_error))
        case aiohttp.ConnectionTimeoutError():
            return AttemptFailed(Kind.NO_ANSWER, "connecting timed out")
        case TimeoutError():
            return AttemptFailed(Kind.BROKEN, f"silent for {model.timeout:g} s, which is the model's timeout")
        case aiohttp.ClientError():
            return AttemptFailed(otherwise, f"the connection was lost: {type(error).__name__}")
        case _:
            return error


def slows_everyone(failure: AttemptFailed, model: Model) -> bool:
    """Whether it is a rate limit to sit out, which all callers of the model then do together."""
    is_worth_waiting = failure.should_retry and (failure.retry_after or 0) <= model.retries.longest_wait
    return failure.kind is Kind.RATE_LIMITED and is_worth_waiting and model.fallback is None


def wait_after(
    failure: AttemptFailed, failures: int, retries: Retries, *, has_answered: bool
) -> float | None:
    """Seconds until the next attempt, or None to give up. `failures` counts this one."""
    if not failure.should_retry or failures >= retries.attempts:
        return None
    if failure.kind is Kind.NO_ANSWER and not has_answered and failures >= _ATTEMPTS_AT_A_SILENT_ADDRESS:
        return None
    asked = failure.retry_after or 0.0
    if asked > retries.longest_wait:
        return None
    backoff = retries.first_wait * 2.0 ** min(failures - 1, 32)
    # Jitter is added to the server's wait, so that calls refused together do not return together.
    return min(asked + min(backoff, retries.longest_wait) * random.uniform(0.5, 1.0), retries.longest_wait)
