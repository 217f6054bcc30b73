"""A value travels as JSON text. Where JSON would lose something, its exact form travels beside the text.

Models, people, filters and guardrails see the text. Code gets the value from the exact form.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic import RootModel, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from callboard.messages import exact_json, surrogates
from callboard.messages.transcript import Attachment
from callboard.messages.typed.fields import SECRETS, fields_of, has_fields, key_read, key_written
from callboard.messages.typed.restoring import Restorer
from callboard.messages.values import well_formed_json

_FRACTION = re.compile(r"\d[.eE][-+\d]")


adapter_of: Callable[[Any], TypeAdapter[Any]] = lru_cache(1_024)(TypeAdapter)


def as_data(value: object, *, refuse_secrets: bool = False) -> Any:
    """JSON data that pydantic reads back, the same in every process. Raises `ValueError`."""
    written = to_jsonable_python(well_formed_json(value))
    return well_formed_json(readable(value, written, refuse_secrets=refuse_secrets))


def as_json(value: object, *, refuse_secrets: bool = False, **options: Any) -> str:
    return exact_json.dumps(as_data(value, refuse_secrets=refuse_secrets), **options)


def readable(value: object, data: Any, *, refuse_secrets: bool = False, by_name: bool = False) -> Any:
    """`data` is what pydantic wrote for `value`, by alias. Gives it with the keys that pydantic reads.

    A field may be written under one name and read under another, and would then fall back to its default.
    Sets are sorted, since their order differs between processes.
    """

    def convert(value: Any, data: Any) -> Any:
        if refuse_secrets and isinstance(value, SECRETS):
            raise ValueError("a secret would arrive as asterisks. Let the tool fetch it, or use a resource")
        if isinstance(value, RootModel):
            return convert(value.root, data)
        if isinstance(data, dict) and has_fields(value):
            fields = fields_of(value)
            names = {key_written(value, name): name for name in fields}
            items = {names.get(key, str(key)): item for key, item in data.items()}
            return {
                name if by_name else key_read(value, name): convert(fields.get(name), item)
                for name, item in items.items()
            }
        if isinstance(data, dict) and isinstance(value, Mapping) and len(value) == len(data):
            return dict(zip(data, map(convert, value.values(), data.values()), strict=True))
        if isinstance(data, list) and isinstance(value, list | tuple) and len(value) == len(data):
            return list(map(convert, value, data))
        if isinstance(data, list) and isinstance(value, set | frozenset) and len(value) == len(data):
            return sorted(map(convert, value, data), key=json.dumps)
        return value if isinstance(value, exact_json.Number) and data == value else data

    return convert(value, data)


def parse(adapter: TypeAdapter[Any], text: str, *, by_name: bool | None = None) -> Any:
    """JSON from outside as the type, with all the digits of its numbers. Raises `ValidationError`."""
    try:
        value = adapter.validate_json(text, by_name=by_name)
    except ValidationError as error:
        if surrogates.has_escaped_half(text):  # Pydantic says "unexpected end of hex escape".
            raise ValidationError.from_exception_data(
                error.title, [{"type": "json_invalid", "input": text, "ctx": {"error": surrogates.REASON}}]
            ) from None
        raise
    if not _FRACTION.search(text):
        return value
    # Pydantic's own reader makes a float of every such number, even for a `Decimal`.
    data = exact_json.loads(text)
    if exact_json.is_rounded_by_floats(data):
        return adapter.validate_python(data, strict=False, by_name=by_name)
    if exact_json.has_number(data):  # Only such as 1.10, whose last zero a `Decimal` keeps.
        with suppress(ValueError):
            if (exact := adapter.validate_python(data, strict=False, by_name=by_name)) == value:
                return exact
    return value


def read(
    adapter: TypeAdapter[Any], text: str, exact: str | None, attachments: Sequence[Attachment] = ()
) -> Any:
    """A value that has travelled, as the type that its receiver declares. Raises `ValidationError`."""
    # The receiver may declare another class than the sender used. Then the fields are given to that one.
    for with_classes in (True, False) if exact else ():
        restorer = Restorer(attachments, with_classes=with_classes)
        try:
            value = adapter.validate_python(restorer.restore(json.loads(exact or "")), by_name=True)
        except ValidationError:
            continue
        return restorer.finish(value)
    return parse(adapter, text, by_name=True)
