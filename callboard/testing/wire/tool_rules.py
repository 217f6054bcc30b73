"""Rules on tools and strict schemas, which both APIs share."""

import re
from collections.abc import Iterator
from typing import Any

from callboard.testing.vendors import VendorProfile
from callboard.testing.wire.errors import Json, check_length, refused, require

_NAME = re.compile(r"[a-zA-Z0-9_-]+")
_FORBIDDEN = ("allOf", "oneOf", "not", "if", "then", "else", "dependentRequired", "dependentSchemas")


def check_name(rule: str, name: str, param: str) -> None:
    if not _NAME.fullmatch(name):
        message = (
            f"Invalid '{param}': string does not match pattern. "
            f"Expected a string that matches the pattern '^{_NAME.pattern}$'."
        )
        raise refused(rule, message, param=param, code="invalid_value")


def check_function(function: Json, path: str, longest_name: int, vendor: VendorProfile) -> None:
    name = require(function, "name", str, path)
    check_name("tool_name", name, f"{path}.name")
    check_length("tool_name", name, longest_name, f"{path}.name")
    if flaw := _strict_flaw(function, "parameters", vendor):
        message = f"Invalid schema for function '{name}': {flaw}"
        raise refused(
            "strict_schema", message, param=f"{path}.parameters", code="invalid_function_parameters"
        )


def check_output_format(format: Json, path: str, vendor: VendorProfile) -> None:
    name = require(format, "name", str, path)
    check_name("format_name", name, f"{path}.name")
    check_length("format_name", name, 64, f"{path}.name")
    if flaw := _strict_flaw(format, "schema", vendor):
        message = f"Invalid schema for response_format '{name}': {flaw}"
        raise refused("strict_schema", message, param=f"{path}.schema", code="invalid_json_schema")


def _strict_flaw(holder: Json, key: str, vendor: VendorProfile) -> str | None:
    root = holder.get(key)
    if not holder.get("strict") or root is None or "strict_schema" in vendor.waives:
        return None
    if root.get("type") != "object" or "anyOf" in root:
        return f"schema must be a JSON Schema of 'type: \"object\"', got 'type: \"{root.get('type')}\"'."
    nodes = list(_walk(root, (), 0))
    for node, context, depth in nodes:
        if flaw := _node_flaw(node, depth):
            return f"In context={context}, {flaw}"
    return _size_flaw([node for node, _, _ in nodes])


def _walk(node: Any, context: tuple[str, ...], depth: int) -> Iterator[tuple[Json, tuple[str, ...], int]]:
    if not isinstance(node, dict):
        return
    depth += _is_object(node)
    yield node, context, depth
    for key in ("properties", "$defs", "definitions"):
        for name, child in node.get(key, {}).items():
            yield from _walk(child, (*context, key, name), depth if key == "properties" else 0)
    for key in ("anyOf", "prefixItems"):
        for index, child in enumerate(node.get(key, ())):
            yield from _walk(child, (*context, key, str(index)), depth)
    yield from _walk(node.get("items"), (*context, "items"), depth)


def _is_object(node: Json) -> bool:
    kind = node.get("type")
    return "properties" in node or "object" in (kind if isinstance(kind, list) else [kind])


def _node_flaw(node: Json, depth: int) -> str | None:
    if keyword := next((keyword for keyword in _FORBIDDEN if keyword in node), None):
        return f"'{keyword}' is not permitted."
    if re.search(r"\(\?<?[=!]", node.get("pattern", "")):
        return "regex lookaround is not supported."
    if not _is_object(node):
        return None
    if node.get("additionalProperties") is not False:
        return "'additionalProperties' is required to be supplied and to be false."
    if missing := [name for name in node.get("properties", ()) if name not in node.get("required", ())]:
        return (
            "'required' is required to be supplied and to be an array including every key in properties. "
            f"Missing '{missing[0]}'."
        )
    return f"{depth} levels of nesting exceeds limit of 10." if depth > 10 else None


def _size_flaw(nodes: list[Json]) -> str | None:
    properties = [name for node in nodes for name in node.get("properties", ())]
    values = [value for node in nodes for value in node.get("enum", ())]
    definitions = [name for node in nodes for name in node.get("$defs", ())]
    constants = [node["const"] for node in nodes if "const" in node]
    characters = sum(len(str(text)) for text in (*properties, *values, *definitions, *constants))
    limits = (
        ("properties", len(properties), 5_000),
        ("enum values", len(values), 1_000),
        ("characters of names and values", characters, 120_000),
    )
    return next(
        (f"{count} {what} exceeds limit of {most}." for what, count, most in limits if count > most), None
    )
