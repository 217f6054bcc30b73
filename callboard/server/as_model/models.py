"""`/v1/models`: the one model, which has the team's name."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from callboard.server.context import context_of
from callboard.server.errors import HttpRefusal


async def list_all(request: Request) -> Response:
    return JSONResponse({"object": "list", "data": [_model(request)]})


async def retrieve(request: Request) -> Response:
    check_model(request, request.path_params["id"])
    return JSONResponse(_model(request))


def check_model(request: Request, model: str) -> None:
    if model != (team := context_of(request).runtime.chart.name):
        raise HttpRefusal(404, "ModelNotFound", f"There is no model {model!r:.80}, only {team!r}.", "model")


def _model(request: Request) -> dict[str, Any]:
    name = context_of(request).runtime.chart.name
    return {"id": name, "object": "model", "created": 0, "owned_by": "callboard"}
