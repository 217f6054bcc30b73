"""A guardrail's rewrite of a call's arguments.

It sees them validated and written as JSON again, which masks a secret and may rename a field.
"""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from callboard.actors.running import arguments_of
from callboard.messages.errors import Blocked
from callboard.team.tools import Parameters


def shown(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return arguments_of(to_json(arguments, fallback=str).decode())


def rewrite(parameters: Parameters, original: str, wanted: Mapping[str, Any]) -> str:
    """An argument that does not read back from what was shown must stay as the model wrote it."""
    written, values = arguments_of(original), parameters.parse(original or "{}")
    seen = shown(values)

    def reads_back(name: str) -> bool:
        try:
            again = parameters.parse(to_json(written | {name: seen[name]}).decode())
        except ValueError:
            return False
        return bool(again[name] == values[name])

    result = dict(wanted)
    for name in [name for name in wanted if name in seen and not reads_back(name)]:
        if name in written and wanted[name] != seen[name]:
            raise Blocked(f"A guardrail cannot change {name!r}, as that would alter other parts of it.")
        if name in written:
            result[name] = written[name]
        elif wanted[name] == seen[name]:  # A default.
            del result[name]
    return to_json(result).decode()
