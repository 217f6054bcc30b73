"""Arguments that a model encoded twice: JSON inside a string, where the schema has no room for a string."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from callboard.messages import exact_json
from callboard.messages.surrogates import halves_escaped
from callboard.models.view import FunctionCall, ToolSpec

Schema = Mapping[str, Any]

_JSON_IN_A_STRING = re.compile(r'"(\s|\\[nrt])*[\[{]')


def decoded(call: FunctionCall, tools: Sequence[ToolSpec]) -> FunctionCall:
    """A model that does this does it again when it is told of the error, so it is not told."""
    schema = next((tool.parameters for tool in tools if tool.name == call.name), None)
    if schema is None or not _JSON_IN_A_STRING.search(call.arguments):
        return call
    with suppress(ValueError, RecursionError):
        written = exact_json.loads(call.arguments)
        if (meant := _decoded(written, [{"type": "object", **schema}], schema)) != written:
            return call.model_copy(update={"arguments": halves_escaped(exact_json.dumps(meant))})
    return call


def _decoded(value: Any, schemas: list[Any], root: Schema) -> Any:
    """`schemas` are those of which the value has to fit one."""
    options = [option for schema in schemas for option in _options(schema, root)]
    if isinstance(value, str) and options and not any(_allows(option, "string") for option in options):
        with suppress(ValueError):
            inner = exact_json.loads(value)
            value = inner if isinstance(inner, dict | list) else value
    if isinstance(value, list):
        items = [option.get("items", {}) for option in options if _allows(option, "array")]
        return [_decoded(item, items, root) for item in value]
    if isinstance(value, dict):
        objects = [option for option in options if _allows(option, "object")]
        return {
            name: _decoded(item, [_property(one, name) for one in objects], root)
            for name, item in value.items()
        }
    return value


def _options(schema: Any, root: Schema) -> Iterator[Schema]:
    if not isinstance(schema, Mapping):
        yield from [{}] if schema else []
    elif "$ref" in schema:
        yield from _options(root.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"), {}), root)
    elif choices := schema.get("anyOf") or schema.get("oneOf"):
        yield from (option for choice in choices for option in _options(choice, root))
    else:
        yield schema


def _property(schema: Schema, name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", {}))


def _allows(schema: Schema, kind: str) -> bool:
    return kind in schema.get("type", kind)  # A name, or a list of names.
