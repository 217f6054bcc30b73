"""A guardrail's rewrite of a call's arguments.

It sees them validated and written as JSON again, which masks a secret and may rename a field.
"""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from callboard.actors.tools.execution import arguments_of
from callboard.messages.errors import Blocked
from callboard.team.tools import Parameters


def shown(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return arguments_of(to_json(arguments, fallback=str).decode())


def rewrite(parameters: Parameters, original: str, values: dict[str, Any], wanted: Mapping[str, Any]) -> str:
    """`values` are the `original` arguments, parsed. What was not changed stays as the model wrote it."""
    written, seen = arguments_of(original), shown(values)

    def read(name: str, value: Any) -> Any:
        try:
            return parameters.parse(to_json(written | {name: value}).decode())[name]
        except ValueError as error:
            return error

    result = dict(wanted)
    for name in wanted.keys() & seen.keys():
        faithful = read(name, seen[name]) == values[name]
        if wanted[name] != seen[name]:
            if name in written and not faithful:
                raise Blocked(f"A guardrail cannot change {name!r}, as that would alter other parts of it.")
            lean = _without_defaults(wanted[name], seen[name], written.get(name))
            result[name] = lean if read(name, lean) == read(name, wanted[name]) else wanted[name]
        elif name not in written:
            del result[name]
        elif not faithful or isinstance(seen[name], dict | list):
            result[name] = written[name]
    return to_json(result).decode()


def _without_defaults(wanted: Any, seen: Any, written: Any) -> Any:
    """A tool may act on which of a model's fields were set."""
    if not all(isinstance(value, dict) for value in (wanted, seen, written)):
        return written if wanted == seen and isinstance(written, list) else wanted
    return {
        key: _without_defaults(value, seen.get(key), written.get(key))
        for key, value in wanted.items()
        if key in written or key not in seen or value != seen[key]
    }
