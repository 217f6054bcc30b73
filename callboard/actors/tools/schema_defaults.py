"""Filling in the defaults that a JSON Schema states, at any depth."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from callboard.messages.json_schema import schema_error

Schema = dict[str, Any]


def with_defaults(root: Schema, schema: Any, value: Any, outer: frozenset[int] = frozenset()) -> Any:
    """`schema` is the part of `root` that describes `value`. Filling in the result again adds nothing."""
    if not isinstance(value, dict | list):
        return value
    parts, value = list(_parts(root, schema, value, set())), value.copy()
    outer |= set(map(id, parts))
    for part in parts:
        if isinstance(value, list):
            schemas = _of(part, "prefixItems", list) + [part.get("items")] * len(value)
            value = [with_defaults(root, one, item, outer) for one, item in zip(schemas, value, strict=False)]
            continue
        known = _of(part, "properties", dict)
        value |= {
            name: one for name in known if name not in value for one in _default(root, known[name], outer)
        }
        for name, one in value.items():
            value[name] = with_defaults(root, known.get(name, part.get("additionalProperties")), one, outer)
    return value


def _default(root: Schema, schema: Any, outer: frozenset[int]) -> list[Any]:
    """At most one. None that the schema itself refuses, or that would hold itself without end."""
    parts = list(_parts(root, schema, None, set()))
    for default in (one["default"] for one in parts if "default" in one):
        may_nest = isinstance(default, dict) or (isinstance(default, list) and default)
        is_endless = may_nest and not outer.isdisjoint(map(id, parts))
        return [] if is_endless or not _fits(root, schema, default) else [deepcopy(default)]
    return []


def _fits(root: Schema, schema: Any, value: Any) -> bool:
    shared: Schema = {key: root[key] for key in ("$defs", "definitions") if key in root}
    return not schema_error({**shared, "allOf": [schema]}, value)


def _parts(root: Schema, schema: Any, value: Any, seen: set[int]) -> Iterator[Schema]:
    """The schemas that hold for the value. Of alternatives, that is the first that it fits."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    choices = () if value is None else _of(schema, "anyOf", list) + _of(schema, "oneOf", list)
    chosen = next((one for one in choices if _fits(root, one, value)), None)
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
