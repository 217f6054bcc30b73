"""A broken rule, and errors as they look on the wire."""

import math
from typing import Any

from aiohttp import web

from callboard.testing.faults import HttpError
from callboard.testing.vendors import VendorProfile

Json = dict[str, Any]

_TYPE_NAMES: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}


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


def error_response(error: HttpError, vendor: VendorProfile) -> web.Response:
    body: object = {"error": error_object(error)}
    if vendor.errors_in_array:
        body = [{"error": {"code": error.status, "message": error.message, "status": error.code}}]
    headers = {}
    if error.retry_after is not None:
        # `Retry-After` is in whole seconds; OpenAI gives finer waits in a header of its own.
        headers["Retry-After"] = str(math.ceil(error.retry_after))
        if error.retry_after % 1:
            headers["retry-after-ms"] = str(round(error.retry_after * 1000))
    return web.json_response(body, status=error.status, headers=headers)
