"""Strict JSON schemas, wherever strictness leaves a schema's meaning as it is.

Strict mode makes every property required. A schema with an optional one is therefore sent
non-strict: otherwise the model would have to invent a value in place of the default.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from callboard.messages.values import well_formed_json
from callboard.models.transport.encoding import Json

_CONSTRAINTS = frozenset(
    {"type", "title", "description", "enum", "const", "required", "pattern", "format", "multipleOf"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
    | {"minLength", "maxLength", "minItems", "maxItems"}
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
# Strict mode compiles a pattern into a grammar, which has no lookaround and no backreference.
_BEYOND_GRAMMARS = re.compile(r"\(\?(<?[=!]|P=)|\\[1-9k]")
_MOST_LEVELS = 10
_MOST_PROPERTIES = 5_000
_MOST_ENUM_VALUES = 1_000
_MOST_CHARACTERS = 120_000

_CACHE_SIZE = 4_096
# By identity, as schemas cannot be hashed. Holding each schema keeps its id from being used again.
_cache: dict[int, tuple[Mapping[str, Any], tuple[Json, bool]]] = {}


def for_the_wire(schema: Mapping[str, Any]) -> tuple[Json, bool]:
    """The schema to send, and whether it is strict."""
    if cached := _cache.get(id(schema)):
        return cached[1]
    plain = _with_object_root(schema)
    try:
        converted = _Tightening(plain.get("$defs", {})).root(plain), True
    except _NotStrict:
        converted = plain, False
    if len(_cache) >= _CACHE_SIZE:
        _cache.clear()
    _cache[id(schema)] = schema, converted
    return converted


def _with_object_root(schema: Mapping[str, Any]) -> Json:
    """Pydantic writes a recursive model as a bare reference, which no server takes for a root."""
    root: Json = well_formed_json(dict(schema))
    if (target := root.get("$defs", {}).get(root.get("$ref", "").removeprefix("#/$defs/"))) is not None:
        del root["$ref"]
        return {**target, **root}
    return {"type": "object", **(root or {"properties": {}})}


class _NotStrict(Exception):
    pass


@dataclass
class _Tightening:
    definitions: Mapping[str, Any]
    properties: int = 0
    enum_values: int = 0
    characters: int = 0

    def root(self, schema: Json) -> Json:
        if schema.get("type") != "object" or "anyOf" in schema:
            raise _NotStrict
        # At the root, an empty list of properties is how everyone writes that there are no parameters.
        own = {name: value for name, value in schema.items() if name != "$defs"}
        strict = self._node({**own, "additionalProperties": own.get("additionalProperties", False)})
        if self.definitions:
            strict["$defs"] = {name: self._node(node) for name, node in self.definitions.items()}
        if (
            self.properties > _MOST_PROPERTIES
            or self.enum_values > _MOST_ENUM_VALUES
            or self.characters + sum(map(len, self.definitions)) > _MOST_CHARACTERS
            or self._levels(strict, {}) > _MOST_LEVELS
        ):
            raise _NotStrict
        return strict

    def _node(self, node: Any) -> Json:
        if not isinstance(node, Mapping) or not node.keys() & {"type", "anyOf", "$ref"}:
            raise _NotStrict
        if "$ref" in node:
            notes = {name: node[name] for name in ("title", "description") if name in node}
            if len(node) > len(notes) + 1:
                raise _NotStrict
            # A reference may have no siblings.
            return {"anyOf": [{"$ref": node["$ref"]}], **notes} if notes else dict(node)
        strict = {name: self._keyword(name, value) for name, value in node.items()}
        kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
        if "array" in kinds and "items" not in node:
            raise _NotStrict
        if "object" in kinds:
            if "properties" not in node or set(node.get("required", ())) != set(node["properties"]):
                raise _NotStrict
            if not node["properties"] and "additionalProperties" not in node:  # It means any object.
                raise _NotStrict
            strict |= {"required": list(node["properties"]), "additionalProperties": False}
        return strict

    def _keyword(self, name: str, value: Any) -> Any:
        match name:
            case "properties":
                self.properties += len(value)
                self.characters += sum(map(len, value))
                return {key: self._node(child) for key, child in value.items()}
            case "items":
                return self._node(value)
            case "anyOf":
                return [self._node(child) for child in value]
            case "enum":
                self.enum_values += len(value)
                self.characters += sum(len(str(choice)) for choice in value)
            case "additionalProperties" if value is False:
                pass
            case "format" if value not in _FORMATS:
                raise _NotStrict
            case "pattern" if _BEYOND_GRAMMARS.search(value):
                raise _NotStrict
            case _ if name not in _CONSTRAINTS:
                raise _NotStrict
        return value

    def _levels(self, node: Mapping[str, Any], measured: dict[str, int]) -> int:
        if (name := node.get("$ref", "").removeprefix("#/$defs/")) in self.definitions:
            if name not in measured:
                measured[name] = 0  # Recursion is allowed, and adds no level.
                measured[name] = self._levels(self.definitions[name], measured)
            return measured[name]
        children = [*node.get("properties", {}).values(), *node.get("anyOf", ())]
        children += [node["items"]] if "items" in node else []
        deepest = max((self._levels(child, measured) for child in children), default=0)
        return deepest + ("properties" in node or "items" in node)
