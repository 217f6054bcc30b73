"""A broken rule, and errors as they look on the wire."""

import json
import math
from typing import Any

from aiohttp import web

from callboard.testing.faults import HttpError
from callboard.testing.vendors import VendorProfile

Json = dict[str, Any]

_TYPE_NAMES: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}
_MESSAGES_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_OUT_OF_CREDIT = HttpError(400, "Your credit balance is too low to access the Anthropic API.")


class Refused(Exception):
    def __init__(self, rule: str, error: HttpError) -> None:
        super().__init__(error.message)
        self.rule = rule
        self.error = error


def refused(
    rule: str, message: str, *, param: str | None = None, code: str | None = None, status: int = 400
) -> Refused:
    return Refused(rule, HttpError(status, message, code, param))


def require(holder: Json, key: str, kind: type, path: str = "") -> Any:
    """The value of a mandatory field."""
    param = f"{path}.{key}" if path else key
    if holder.get(key) is None:
        message = f"Missing required parameter: '{param}'."
        raise refused("missing_parameter", message, param=param, code="missing_required_parameter")
    if not isinstance(holder[key], kind):
        message = f"Invalid type for '{param}': expected {_TYPE_NAMES[kind]}."
        raise refused("wrong_type", message, param=param, code="invalid_type")
    return holder[key]


def check_choice(rule: str, value: object, allowed: tuple[str, ...], param: str) -> None:
    if value not in allowed:
        listed = ", ".join(map(repr, allowed[:-1])) + f"{',' if len(allowed) > 2 else ''} and {allowed[-1]!r}"
        message = f"Invalid value: {value!r}. Supported values are: {listed}."
        raise refused(rule, message, param=param, code="invalid_value")


def check_length(rule: str, value: str | list[Any], most: int, param: str) -> None:
    if len(value) > most:
        noun, article = ("string", "a") if isinstance(value, str) else ("array", "an")
        message = (
            f"Invalid '{param}': {noun} too long. Expected {article} {noun} with maximum length {most}, "
            f"but got {article} {noun} with length {len(value)} instead."
        )
        raise refused(rule, message, param=param, code=f"{noun}_above_max_length")


def check_not_empty(rule: str, value: object, param: str) -> None:
    if value == []:
        message = (
            f"Invalid '{param}': empty array. "
            "Expected an array with minimum length 1, but got an empty array instead."
        )
        raise refused(rule, message, param=param, code="empty_array")


def error_object(error: HttpError) -> Json:
    return {"message": error.message, "type": error.type, "param": error.param, "code": error.code}


def messages_error(status: int, message: str) -> Json:
    """The Messages API has no codes, and a type for each status."""
    kind = _MESSAGES_ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_response(error: HttpError, vendor: VendorProfile, api: str = "") -> web.Response:
    body: object = {"error": error_object(error)}
    if api == "messages":
        error = _OUT_OF_CREDIT if error.code == "insufficient_quota" else error
        body = messages_error(error.status, error.message)
    elif vendor.errors_in_array:
        body = [{"error": {"code": error.status, "message": error.message, "status": error.code}}]
    elif vendor.relays_errors:
        relayed = {"code": error.status, "message": "Provider returned error"}
        body = {"error": {**relayed, "metadata": {"raw": json.dumps(body)}}}
    headers = {} if error.should_retry is None else {"x-should-retry": json.dumps(error.should_retry)}
    if error.retry_after is not None:
        # `Retry-After` is in whole seconds; OpenAI gives finer waits in a header of its own.
        headers["Retry-After"] = str(math.ceil(error.retry_after))
        if error.retry_after % 1:
            headers["retry-after-ms"] = str(round(error.retry_after * 1000))
    return web.json_response(body, status=error.status, headers=headers)
