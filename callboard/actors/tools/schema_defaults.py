"""Filling in the defaults that a JSON Schema states, at any depth."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from callboard.messages.json_schema import schema_error

Schema = dict[str, Any]


def with_defaults(root: Schema, schema: Any, value: Any) -> Any:
    """`schema` is the part of `root` that describes `value`."""
    if not isinstance(value, dict | list):
        return value
    given, value = value, value.copy()
    for part in _parts(root, schema, given, set()):
        if isinstance(value, list):
            first = _of(part, "prefixItems", list)
            schemas = first + [part.get("items")] * len(value)
            value = [with_defaults(root, one, item) for one, item in zip(schemas, value, strict=False)]
            continue
        known = _of(part, "properties", dict)
        for name in given:
            value[name] = with_defaults(root, known.get(name, part.get("additionalProperties")), value[name])
        for name in (name for name in known if name not in value):
            for one in _parts(root, known[name], None, set()):
                if "default" in one:
                    value.setdefault(name, deepcopy(one["default"]))
    return value


def _parts(root: Schema, schema: Any, value: Any, seen: set[int]) -> Iterator[Schema]:
    """The schemas that hold for the value. Of alternatives, that is the first that it fits."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    shared: Schema = {key: root[key] for key in ("$defs", "definitions") if key in root}
    choices = () if value is None else _of(schema, "anyOf", list) + _of(schema, "oneOf", list)
    chosen = next((one for one in choices if not schema_error({**shared, "allOf": [one]}, value)), None)
    for one in (_referred(root, _of(schema, "$ref", str)), *_of(schema, "allOf", list), chosen):
        yield from _parts(root, one, value, seen)


def _referred(root: Schema, reference: str) -> Schema | None:
    start, *names = reference.split("/")
    for name in names:
        root = _of(root, name.replace("~1", "/").replace("~0", "~"), dict)
    return root if start == "#" else None


def _of(schema: Schema, key: str, kind: type) -> Any:
    """A server's schema may be malformed."""
    return found if isinstance(found := schema.get(key), kind) else kind()
