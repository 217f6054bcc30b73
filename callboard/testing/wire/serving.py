"""The path of every request for a model's response: read, record, check, play, deliver."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import unquote

from aiohttp import web

from callboard.team.model import Api
from callboard.testing.answers import Answer
from callboard.testing.faults import BadEnding, Fault, HttpError, context_overflow
from callboard.testing.request import Request
from callboard.testing.wire.chat import ChatExchange
from callboard.testing.wire.delivery import ResponseWriter
from callboard.testing.wire.errors import Json, Refused, error_response, refused, require
from callboard.testing.wire.exchange import ApiExchange
from callboard.testing.wire.messages import MessagesExchange
from callboard.testing.wire.reading import tool_names
from callboard.testing.wire.responses import ResponsesExchange
from callboard.testing.wire.service import Service
from callboard.testing.wire.tokens import input_tokens
from callboard.testing.wire.vendor_rules import check_vendor_rules, has_schema

AGENT_HEADER = "X-Callboard-Agent"
_EXCHANGES: dict[Api, type[ApiExchange]] = {
    "responses": ResponsesExchange,
    "chat": ChatExchange,
    "messages": MessagesExchange,
}


async def serve(api: Api, service: Service, http: web.Request) -> web.StreamResponse:
    raw = await http.read()
    agent = unquote(http.headers[AGENT_HEADER]) if AGENT_HEADER in http.headers else None
    request = Request(agent, api, headers=http.headers, path=http.path_qs, size=len(raw))
    exchange = _EXCHANGES[api](request, service)
    delivery = ResponseWriter(http, exchange)
    try:
        _accept(http, raw, exchange)
        reply = _overflow(exchange) or await service.player.reply(request)
        return await _respond(reply, exchange, delivery)
    except Refused as refusal:
        service.record(refusal, request)
        return error_response(refusal.error, service.vendor, api)
    except (asyncio.CancelledError, ConnectionError) as interruption:
        request.aborted = not delivery.ended and not service.stopping
        if isinstance(interruption, asyncio.CancelledError):
            raise
        return web.Response()
    finally:
        exchange.release()


@contextmanager
def refusing_malformed() -> Iterator[None]:
    """Lets the rules take the shape of the JSON for granted where no real error text is known."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        message = f"The body of the request is not JSON of the expected shape ({error!r})."
        raise refused("malformed_body", message) from error


def parse(raw: bytes) -> Json:
    if not isinstance(body := json.loads(raw or b"{}"), dict):
        raise TypeError("not an object")
    return body


def _accept(http: web.Request, raw: bytes, exchange: ApiExchange) -> None:
    request, service = exchange.request, exchange.service
    with refusing_malformed():
        try:
            request.body = parse(raw)
            request.model = http.match_info.get("deployment") or require(request.body, "model", str)
            request.tools = tool_names(request.body.get("tools"))
            if service.vendor.schema_hides_tools and has_schema(request):
                request.tools = ()
            exchange.read()
        finally:
            # Only now, because the test's thread may look at it at any moment.
            service.requests.append(request)
        service.admit(http)
        service.check_model(request.model)
        if request.api != "messages":
            check_vendor_rules(request, service)
        exchange.check()


def _overflow(exchange: ApiExchange) -> Fault | None:
    request, service = exchange.request, exchange.service
    if service.context_window is None or input_tokens(request) <= service.context_window:
        return None
    if service.vendor.truncates:
        while len(request.seen) > 1 and input_tokens(request) > service.context_window:
            request.seen = request.seen[1:]
        return None
    service.record(Refused("context_overflow", _overflow_error(exchange)), request)
    return context_overflow()


def _overflow_error(exchange: ApiExchange) -> HttpError:
    if exchange.request.api == "messages" and not exchange.service.vendor.bare_responses:
        tokens, window = input_tokens(exchange.request), exchange.service.context_window or 0
        return HttpError(400, f"prompt is too long: {tokens} tokens > {window} maximum")
    fault, param = context_overflow(), "messages" if exchange.request.api == "chat" else "input"
    return exchange.service.vendor.overflow or HttpError(400, fault.message, fault.code, param)


async def _respond(
    reply: Answer | Fault, exchange: ApiExchange, delivery: ResponseWriter
) -> web.StreamResponse:
    service = exchange.service
    if isinstance(reply, BadEnding):
        reply = _as_http_error(reply, exchange) or reply
    if isinstance(reply, HttpError):
        return error_response(reply, service.vendor, exchange.request.api)
    answer, ending = (reply.answer, reply) if isinstance(reply, BadEnding) else (reply, None)
    try:
        rendering = exchange.render(_as_this_model(answer, exchange), ending)
        json.dumps(rendering.body)
    except Exception as error:  # The answer holds something that cannot go on the wire.
        return error_response(service.player.blame(error), service.vendor, exchange.request.api)
    if answer.delay:
        await asyncio.sleep(answer.delay)
    if exchange.streamed:
        return await delivery.stream(rendering, ending, answer.chunk_delay)
    return await delivery.whole(rendering, ending)


def _as_http_error(ending: BadEnding, exchange: ApiExchange) -> HttpError | None:
    """The error status for an ending that this kind of response cannot carry in its body."""
    has_status = exchange.request.api == "responses"
    if ending.how == "overflow" and (
        not has_status or not exchange.streamed or exchange.service.vendor.overflow
    ):
        return _overflow_error(exchange)
    if not exchange.streamed and (
        ending.how.endswith("_error") or (not has_status and ending.how == "failed")
    ):
        return HttpError(500, ending.message, ending.code, type="server_error")
    return None


def _as_this_model(answer: Answer, exchange: ApiExchange) -> Answer:
    service, seen = exchange.service, exchange.request.seen
    if service.reasoning is False:
        answer = replace(answer, reasoning=None)
    elif answer.reasoning is None and (service.reasoning or exchange.always_reasons):
        answer = replace(answer, reasoning="Thinking it over.")
    if service.vendor.echoes_trailing_assistant and seen and seen[-1].kind == "assistant":
        answer = replace(answer, text=seen[-1].text + answer.text)
    return answer
