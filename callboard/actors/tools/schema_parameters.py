"""The parameters of a tool that has a JSON Schema in place of a signature."""

from typing import Any

from callboard.messages import exact_json, surrogates
from callboard.messages.json_schema import schema_error


class SchemaParameters:
    def __init__(self, schema: dict[str, Any], context: str | None = None) -> None:
        # An object that lists no properties takes any, which strict mode must not undo.
        free = {"additionalProperties": True} if schema and "properties" not in schema else {}
        self.schema = {"type": "object", "properties": {}, **free, **schema}
        self.context = context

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
        return values
