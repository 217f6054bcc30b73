"""The fields of a pydantic model or a dataclass, and the names that they have in JSON."""

import dataclasses
from typing import Any

from pydantic import AliasChoices, BaseModel, Secret, SecretBytes, SecretStr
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
