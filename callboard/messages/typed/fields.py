"""The fields of a pydantic model or a dataclass, and the names that they have in JSON."""

import dataclasses
from functools import cached_property
from typing import Any

from pydantic import AliasChoices, BaseModel, RootModel, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic.fields import FieldInfo

SECRETS = (Secret, SecretStr, SecretBytes)


def has_fields(value: object) -> bool:
    return isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def field_names(kind: Any) -> list[str]:
    if issubclass(kind, BaseModel):
        return list(kind.model_fields)
    return [field.name for field in dataclasses.fields(kind)]


def fields_of(value: Any) -> dict[str, Any]:
    """By name, with a model's extra fields."""
    declared = {name: getattr(value, name) for name in field_names(type(value)) if hasattr(value, name)}
    return declared | (getattr(value, "__pydantic_extra__", None) or {})


def private_attributes(value: Any) -> dict[str, Any]:
    """What it holds besides its fields."""
    if isinstance(value, BaseModel):
        return dict(value.__pydantic_private__ or {})
    declared = field_names(kind := type(value))
    return {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in declared
        and not name.startswith("__")
        and not isinstance(getattr(kind, name, None), cached_property)
    }


def from_fields(kind: type, fields: dict[str, Any]) -> Any:
    given = fields.get("root") if issubclass(kind, RootModel) else fields
    return TypeAdapter(kind).validate_python(given, strict=False, by_name=True, by_alias=False)


def unset_fields(value: Any) -> list[str]:
    names = field_names(type(value)) if isinstance(value, BaseModel) else ()
    return [name for name in names if name not in value.model_fields_set]


def key_read(value: object, name: str) -> str:
    field = _info(value, name)
    alias = field and field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return next((choice for choice in choices if isinstance(choice, str)), name)


def key_written(value: object, name: str) -> str:
    field = _info(value, name)
    return (field and field.serialization_alias) or name


def _info(value: object, name: str) -> FieldInfo | None:
    fields: dict[str, FieldInfo] = getattr(type(value), "__pydantic_fields__", {})
    return fields.get(name)
