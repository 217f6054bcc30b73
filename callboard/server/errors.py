"""Errors as HTTP answers, each in the shape of the protocol that was asked."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from callboard.messages.errors import CallboardError, FailureCode, Forbidden, Problem
from callboard.server.requester import Requester

log = logging.getLogger("callboard")

_STATUS = {
    "InvalidInput": 400,
    "NotFound": 404,
    "Conflict": 409,
    "ConversationClosed": 409,
    "Blocked": 422,
    "LimitReached": 422,
    "Busy": 429,
    "TurnFailed": 502,
    "Diverged": 502,
}
_UNREADABLE = {("/a2a", 400): -32700, ("/a2a", 415): -32005, ("/mcp", 400): -32700}
"""The JSON-RPC codes for a body that cannot be read."""
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass
class HttpRefusal(Exception):
    status: int
    kind: str
    message: str
    param: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    code: FailureCode | None = None

    def for_openai(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        code = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in self.kind)
        kind = _OPENAI_TYPES.get(self.status, usual)
        code = "invalid_api_key" if self.status == 401 else code.lstrip("_")
        return {"message": self.message, "type": kind, "param": self.param, "code": code}

    def for_agui(self) -> dict[str, Any]:
        return {"type": "RUN_ERROR", "message": self.message, "code": self.kind}

    def for_api(self) -> dict[str, Any]:
        return {
            "error": {"kind": self.kind, "message": self.message} | ({"code": self.code} if self.code else {})
        }

    def response(self, path: str) -> Response:
        if path.startswith("/v1/"):
            # The official client repeats a 409 or a 5xx, which would run the turn's tools again.
            once = {} if self.status in (408, 429) else {"x-should-retry": "false"}
            return JSONResponse({"error": self.for_openai()}, self.status, {**self.headers, **once})
        if code := _UNREADABLE.get((path.rstrip("/"), self.status)):
            error = {"code": code, "message": self.message}
            return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, self.status)
        body = self.for_agui() if path.startswith("/ag-ui") else self.for_api()
        return JSONResponse(body, self.status, self.headers)


def refusal_of(error: Exception, requester: Requester | None) -> HttpRefusal:
    match error:
        case HttpRefusal():
            return error
        case Forbidden():
            return HttpRefusal(403, "Forbidden", str(error))
        case CallboardError():
            problem = Problem.of(error)
            if problem.kind not in _STATUS:
                log.error("%r", error)
            problem = requester.view_problem(problem) if requester else problem
            return HttpRefusal(
                _STATUS.get(problem.kind, 503), problem.kind, problem.message, code=problem.code
            )
        case ValidationError() if error.error_count() > 1000:  # Listing them would hold up the server.
            return HttpRefusal(400, "InvalidInput", f"The body has {error.error_count():,} wrong values.")
        case ValidationError() | RequestValidationError():
            return _malformed(error.errors())
        case HTTPException():
            kind = HTTPStatus(error.status_code).phrase.replace(" ", "")
            return HttpRefusal(error.status_code, kind, error.detail, headers=error.headers or {})
    raise error


HANDLED = (HttpRefusal, CallboardError, ValidationError, RequestValidationError, HTTPException)


async def answer_error(request: Request, error: Exception) -> Response:
    refusal = refusal_of(error, request.scope.get("requester"))
    # The Vercel AI SDK repeats a 409 or a 5xx whatever the headers say, and does not mark the repeat.
    if "ai-sdk" in request.headers.get("user-agent", "") and (refusal.status == 409 or refusal.status >= 500):
        refusal = replace(refusal, status=HTTPStatus.FAILED_DEPENDENCY)
    return refusal.response(route_path(request.scope))


def route_path(scope: Scope) -> str:
    """The path below the point where the app is mounted."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def _malformed(errors: Iterable[Any]) -> HttpRefusal:
    first = next(iter(errors))
    place = ".".join(str(step) for step in first["loc"] if step != "body")[:200]
    return HttpRefusal(400, "InvalidInput", f"{place or 'The body'}: {first['msg'][:300]}", place or None)
