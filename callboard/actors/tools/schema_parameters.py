"""The parameters of a tool that has a JSON Schema in place of a signature."""

from typing import Any

from callboard.actors.tools.schema_defaults import with_defaults
from callboard.messages import exact_json, surrogates
from callboard.messages.json_schema import schema_error
from callboard.messages.typed.editing import is_same


class SchemaParameters:
    def __init__(self, schema: dict[str, Any], context: str | None = None) -> None:
        # An object that lists no properties takes any, which strict mode must not undo.
        free = {"additionalProperties": True} if schema and "properties" not in schema else {}
        self.schema = {"type": "object", "properties": {}, **free, **schema}
        self.context = context
        self._has_defaults = "'default'" in repr(schema)

    @property
    def names(self) -> list[str]:
        return list(self.schema["properties"])

    def parse(self, arguments: str, exact: str | None = None) -> dict[str, Any]:
        values = exact_json.loads(arguments)
        if surrogates.has_escaped_half(arguments):
            raise ValueError(surrogates.REASON)
        if not isinstance(values, dict):
            raise ValueError("they must be a JSON object")
        if mismatch := schema_error(self.schema, values):
            raise ValueError(mismatch)
        return self.filled(values)

    def filled(self, values: dict[str, Any]) -> dict[str, Any]:
        return with_defaults(self.schema, self.schema, values) if self._has_defaults else values

    def to_send(self, values: dict[str, Any], arguments: str) -> dict[str, Any]:
        """Leaves the present defaults to the tool: a schema may mask one, or state one that it refuses."""
        if not self._has_defaults:
            return values
        implied = self.filled(written := exact_json.loads(arguments or "{}"))
        pinned = {
            key: one for key, one in values.items() if key not in implied or not is_same(one, implied[key])
        }
        return {**written, **pinned}
