"""A request's body as JSON that every route's parser takes, read without holding up other requests.

A call into C keeps the interpreter to itself, even on a thread. So a long text is worked on in slices,
and is only parsed once it is known to hold few enough values.
"""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response

from callboard.messages import exact_json
from callboard.messages.values import well_formed
from callboard.server.errors import HttpRefusal

MOST_VALUES = 250_000
_DIGITS_FOR_A_VALUE = 10
_SLICE = 100_000


async def read_json(request: Request) -> Any:
    """A body that has been checked. None if it is empty."""
    return exact_json.loads(await request.body() or "null")


class _ExactRequest(Request):
    async def json(self) -> Any:
        return await read_json(self)


class ExactRoute(APIRoute):
    """Reads its body without rounding a number."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_exactly(request: Request) -> Response:
            return await handle(_ExactRequest(request.scope, request.receive))

        return handle_exactly


async def checked_json(body: bytes) -> bytes:
    """Gives the body in UTF-8, with its numbers as written and U+FFFD for each half of a surrogate pair."""
    return _rewritten(body) if len(body) < _SLICE else await asyncio.to_thread(_rewritten, body)


def _rewritten(body: bytes) -> bytes:
    try:
        text = body.decode(json.detect_encoding(body))
        if len(text) > MOST_VALUES:
            _check_values(text)
        text = exact_json.dumps(exact_json.loads(text, parse_constant=_refuse))
    except (ValueError, RecursionError) as error:
        raise HttpRefusal(400, "InvalidInput", f"The body is not valid JSON in UTF-8: {error}.") from None
    return b"".join(well_formed(part).encode() for part in _slices(text))


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")


def _slices(text: str) -> Iterator[str]:
    return (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))


def _check_values(text: str) -> None:
    values = quotes = 0
    escape = ""
    for part in _slices(text):
        unescaped = (escape + part).replace("\\\\", "").replace('\\"', "")
        escape = "\\" if unescaped.endswith("\\") else ""
        pieces = unescaped.split('"')
        count = "".join(pieces[quotes % 2 :: 2]).count  # Outside strings.
        quotes += len(pieces) - 1
        values += sum(map(count, ",[{")) + sum(map(count, "0123456789")) // _DIGITS_FOR_A_VALUE
        if values > MOST_VALUES:
            raise HttpRefusal(413, "TooLarge", f"A body may hold up to {MOST_VALUES:,} JSON values.")
