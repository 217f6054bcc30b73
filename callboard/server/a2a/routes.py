"""The card, and the JSON-RPC endpoint, whose wire format is the SDK's business."""

import logging

from a2a.server.request_handlers.response_helpers import agent_card_to_dict, build_error_response
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils.errors import InvalidParamsError
from google.protobuf.json_format import MessageToDict
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from callboard.messages import exact_json
from callboard.server.a2a.card import card_of
from callboard.server.a2a.handler import TeamHandler, base_url
from callboard.server.context import context_of
from callboard.server.json_body import read_json

# The SDK warns of each error that a caller is sent, even that a task has ended.
if not (_log := logging.getLogger(JsonRpcDispatcher.__module__)).level:
    _log.setLevel(logging.ERROR)


async def card(request: Request) -> Response:
    chart = context_of(request).runtime.chart
    found = card_of(chart, f"{base_url(request)}/a2a", extended=False)
    # The older version's fields are not valid in a card of 1.0.
    is_older = request.headers.get("a2a-version", request.query_params.get("A2A-Version")) == "0.3"
    return JSONResponse(agent_card_to_dict(found) if is_older else MessageToDict(found))


async def call(request: Request) -> Response:
    match await read_json(request) if b'"data"' in await request.body() else None:
        case {"id": str() | int() as id, "params": {"message": {"parts": list(parts)}}} if (
            exact_json.is_rounded_by_floats([one.get("data") for one in parts if isinstance(one, dict)])
        ):
            error = InvalidParamsError("A data part has only 64-bit floats. Send that JSON as text.")
            return JSONResponse(build_error_response(id, error))
    return await JsonRpcDispatcher(TeamHandler(request), enable_v0_3_compat=True).handle_requests(request)
