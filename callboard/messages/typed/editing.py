"""A value that is shown as JSON and edited there, by a person, a guardrail or a filter."""

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from pydantic import PydanticUserError, RootModel
from pydantic_core import to_jsonable_python

from callboard.messages.exact_json import Number, canonical
from callboard.messages.typed.carrying import adapter_of
from callboard.messages.typed.fields import (
    SECRETS,
    fields_of,
    has_fields,
    key_read,
    key_written,
    unset_fields,
)


def is_same(one: Any, other: Any) -> bool:
    """For JSON data. Unlike `==`, it tells 1 from true, and sees a number's last digits."""
    return bool(one == other) and canonical(_whole_numbers(one)) == canonical(_whole_numbers(other))


def _whole_numbers(data: Any) -> Any:
    """JavaScript writes 5.0 as 5."""
    if isinstance(data, dict):
        return {key: _whole_numbers(item) for key, item in data.items()}
    if isinstance(data, list):
        return [_whole_numbers(item) for item in data]
    return int(data) if isinstance(data, float) and data.is_integer() and Decimal(str(data)) == data else data


def in_full(value: Any, written: Any) -> Any:
    """As JSON data, with every field, also those that a model's serializers would hide or rewrite.

    `written` is the data that it was validated from.
    """
    value = value.root if isinstance(value, RootModel) else value
    if (parts := _parts(value)) is not None:
        known = written if isinstance(written, dict) else {}
        return {key: in_full(part, known.get(key)) for key, part in parts.items()}
    if isinstance(value, list | tuple):
        fits = isinstance(written, list) and len(written) == len(value)
        return list(map(in_full, value, written if fits else [None] * len(value)))
    if isinstance(value, set | frozenset):
        return sorted((in_full(item, None) for item in value), key=canonical)
    is_as_written = isinstance(value, Decimal) and type(written) in (int, float, Number)
    if (is_as_written and Decimal(str(written)) == value) or (isinstance(value, SECRETS) and written):
        return written
    if isinstance(value, Number):
        return value
    return to_jsonable_python(value, fallback=str, inf_nan_mode="strings")


def agrees(written: Any, value: Any) -> bool:
    """Whether validation made nothing else of `written` than its own type, with defaults for the rest."""
    value = value.root if isinstance(value, RootModel) else value
    if (parts := _parts(value)) is not None and isinstance(written, dict):
        return all(key in parts and agrees(item, parts[key]) for key, item in written.items())
    if isinstance(value, list | tuple) and isinstance(written, list):
        return len(written) == len(value) and all(map(agrees, written, value))
    with suppress(ValueError, PydanticUserError):
        return (
            is_same(written, in_full(value, written))
            or adapter_of(type(value)).validate_python(written) == value
        )
    return False


def edited(value: Any, seen: Any, wanted: Any) -> Any:
    """`value` with the changes from `seen` to `wanted`, for its type to validate. The rest stays as it is.

    Raises `ValidationError`.
    """
    if is_same(seen, wanted):
        return value
    if isinstance(value, RootModel):
        return type(value).model_validate(edited(value.root, seen, wanted), strict=False)
    if isinstance(seen, dict) and isinstance(wanted, dict):
        if has_fields(value):
            return _edited_object(value, seen, wanted)
        if isinstance(value, Mapping) and len(value) == len(seen):
            keys = dict(zip(seen, value, strict=True))
            return {
                keys.get(key, key): edited(value[keys[key]], seen[key], item) if key in keys else item
                for key, item in wanted.items()
            }
    if isinstance(value, list | tuple) and isinstance(seen, list) and isinstance(wanted, list):
        if len(value) == len(seen) == len(wanted):
            return list(map(edited, value, seen, wanted))
        unchanged = dict(zip(map(canonical, seen), value, strict=False))
        return [unchanged.get(canonical(item), item) for item in wanted]
    return wanted


def _edited_object(value: Any, seen: dict[str, Any], wanted: dict[str, Any]) -> Any:
    """A default that was not touched stays unset, as a tool may act on which fields were set."""
    fields, unset, used = {}, unset_fields(value), set()
    for name, item in fields_of(value).items():
        keys = (key_read(value, name), key_written(value, name), name)
        used.add(key := next((key for key in keys if key in seen), keys[0]))
        if key in wanted and not (key in seen and is_same(seen[key], wanted[key])):
            fields[name] = edited(item, seen[key], wanted[key]) if key in seen else wanted[key]
        elif name not in unset and (key in wanted or key not in seen):
            fields[name] = item
    added = {key: item for key, item in wanted.items() if key not in used and key not in seen}
    return adapter_of(type(value)).validate_python(fields | added, strict=False, by_name=True)


def _parts(value: Any) -> dict[str, Any] | None:
    if has_fields(value):
        return {key_read(value, name): item for name, item in fields_of(value).items()}
    if isinstance(value, Mapping):
        keys = to_jsonable_python(dict.fromkeys(value), fallback=str)
        return dict(zip(keys, value.values(), strict=False))
    return None
