"""A value of a conversation's data as JSON text, in which what JSON lacks is tagged.

Dicts, lists and sets keep their shape, so that changes to them merge without their classes at hand.
"""

import json
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, cast

from pydantic_core import to_json

from callboard.messages import exact_json
from callboard.messages.typed.carrying import as_json
from callboard.messages.typed.editing import in_full
from callboard.messages.typed.exact_form import exact_form
from callboard.messages.typed.fields import SECRETS
from callboard.messages.typed.restoring import Restorer
from callboard.messages.values import well_formed_json

TAG = "callboard:exact "
"""Starts a string or a key that holds an exact form. By itself it is the only key of a set."""


def dumps(value: object) -> str:
    """Raises `ValueError` for what would not read back equal."""
    tagged = _tagged(value)
    if exact_json.has_number(tagged):
        return as_json(tagged, separators=(",", ":"))
    return to_json(well_formed_json(tagged)).decode()


def loads(text: str) -> Any:
    data = exact_json.loads(text)
    return _untagged(data) if TAG in text else data


def as_plain_json(text: str) -> Any:
    """For a reader outside Python."""
    return in_full(loads(text), None) if TAG in text else exact_json.loads(text)


def _tagged(value: Any) -> Any:
    if value is None or type(value) in (int, float, bool, exact_json.Number):
        return value
    if type(value) in (dict, defaultdict):
        return {_text(key): _tagged(item) for key, item in value.items()}
    if type(value) is list:
        return [_tagged(item) for item in value]
    if type(value) is set:
        return {TAG: dict.fromkeys(sorted(map(_text, value)), True)}
    return _text(value)


def _text(value: Any) -> str:
    if type(value) is str and not value.startswith(TAG):
        return value
    if isinstance(value, SECRETS):
        raise ValueError("a secret is never stored")
    if not (form := exact_form((value,))):  # In a tuple, where even what JSON has gets a form.
        raise ValueError("an iterator can be read only once")
    in_full(value, None)  # An export must be able to write it.
    text = TAG + json.dumps(json.loads(form)[1][0], ensure_ascii=False, separators=(",", ":"))
    if _untagged(text) != well_formed_json(value) and _untagged(text) != value:
        raise ValueError(f"this {type(value).__name__} would read back as another value")
    return text


def _untagged(data: Any) -> Any:
    if isinstance(data, dict):
        if TAG in data:
            return set(map(_key, data[TAG]))
        return {_key(key): _untagged(item) for key, item in data.items()}
    if isinstance(data, list):
        return [_untagged(item) for item in data]
    if isinstance(data, str) and data.startswith(TAG):
        return Restorer().restore(json.loads(data.removeprefix(TAG)))
    return data


def _key(text: str) -> Hashable:
    try:
        hash(key := _untagged(text))
    except TypeError:  # An object whose class this process lacks comes as a dict.
        return text
    return cast("Hashable", key)
