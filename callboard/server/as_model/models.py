"""`/v1/models`: the team under its own name, and under a second name for prompts that must run no tool."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from callboard.server.context import context_of
from callboard.server.errors import HttpRefusal

NO_TOOLS_SUFFIX = ":no-tools"


async def list_all(request: Request) -> Response:
    """Without the second name, since chat programs offer their users all that is listed."""
    return JSONResponse({"object": "list", "data": [_model(context_of(request).runtime.chart.name)]})


async def retrieve(request: Request) -> Response:
    allows_tools(request, request.path_params["id"])
    return JSONResponse(_model(request.path_params["id"]))


def allows_tools(request: Request, model: str) -> bool:
    """Refuses a name that is neither of the two."""
    team = context_of(request).runtime.chart.name
    if model not in (team, team + NO_TOOLS_SUFFIX):
        raise HttpRefusal(404, "ModelNotFound", f"There is no model {model!r:.80}, only {team!r}.", "model")
    return model == team


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "callboard"}
