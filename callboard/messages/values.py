"""The base of every message: frozen, closed to unknown fields, and made of plain data."""

import os
from typing import Any

from pydantic import BaseModel, ConfigDict

Data = dict[str, str]
"""A conversation's data: each key's value as JSON."""


class Value(BaseModel):
    # Deferred, so that a process pays only for the schemas that it uses.
    # An alias is the spelling that a renamed field keeps in stored data.
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, serialize_by_alias=True, validate_by_name=True
    )


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(10).hex()}"


def well_formed(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot carry, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def well_formed_json(value: Any) -> Any:
    """`well_formed`, for every string in a JSON value."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, dict):
        return {well_formed(k) if isinstance(k, str) else k: well_formed_json(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [well_formed_json(item) for item in value]
    return value


def shortened(text: str, longest: int) -> str:
    """With a mark where it is cut."""
    return text if len(text) <= longest else f"{text[: longest - 1]}…"
