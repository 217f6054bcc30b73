"""JSON that a workflow's code reads back as the value that it was made from, the same in every process."""

import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from pydantic import AliasChoices, BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic.fields import FieldInfo


def readable(value: object, data: Any, *, refuse_secrets: bool = False) -> Any:
    """`data` is what pydantic wrote for `value`, by alias. Gives it with the keys that pydantic reads.

    A field may be written under one name and read under another, and would then fall back to its default.
    Sets are sorted, since their order differs between processes.
    """

    def convert(value: Any, data: Any) -> Any:
        if refuse_secrets and isinstance(value, Secret | SecretStr | SecretBytes):
            raise ValueError("a secret would arrive as asterisks. Let the tool fetch it, or use a resource")
        if isinstance(value, RootModel):
            return convert(value.root, data)
        if isinstance(data, dict) and (isinstance(value, BaseModel) or is_dataclass(value)):
            fields: dict[str, FieldInfo] = getattr(type(value), "__pydantic_fields__", {})
            names = {field.serialization_alias or name: name for name, field in fields.items()}
            by_name = {names.get(key, str(key)): item for key, item in data.items()}
            return {
                _key(name, fields.get(name)): convert(getattr(value, name, None), item)
                for name, item in by_name.items()
            }
        if isinstance(data, dict) and isinstance(value, Mapping) and len(value) == len(data):
            return dict(zip(data, map(convert, value.values(), data.values()), strict=True))
        if isinstance(data, list) and isinstance(value, list | tuple) and len(value) == len(data):
            return list(map(convert, value, data))
        if isinstance(data, list) and isinstance(value, set | frozenset) and len(value) == len(data):
            return sorted(map(convert, value, data), key=json.dumps)
        return data

    return convert(value, data)


def _key(name: str, field: FieldInfo | None) -> str:
    alias = field and field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return next((choice for choice in choices if isinstance(choice, str)), name)
