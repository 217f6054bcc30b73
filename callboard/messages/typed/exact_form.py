"""Writing a value's exact form: JSON in which all but text, numbers and null is a list `[tag, ...]`.

It is stored, so a tag and its parts keep their meaning. A class is named, and never copied or imported.
"""

import base64
import json
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from pydantic import AnyUrl, BaseModel, PostgresDsn, RootModel
from pydantic_core import MultiHostUrl, Url, to_jsonable_python

from callboard.messages.exact_json import Number
from callboard.messages.transcript import Attachment
from callboard.messages.typed.fields import (
    SECRETS,
    fields_of,
    from_fields,
    has_fields,
    private_attributes,
    unset_fields,
)
from callboard.messages.values import well_formed

COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
READ_FROM_TEXT: dict[str, type] = {
    kind.__name__: kind for kind in (Number, Decimal, UUID, Fraction, complex, Path, PurePath)
}
FACTORIES: dict[str, type] = {
    kind.__name__: kind for kind in (list, set, dict, int, float, str, Decimal, Counter)
}
# Pydantic has no public name for the base of its URLs with several hosts.
_URLS = (AnyUrl, PostgresDsn.__mro__[1], Url, MultiHostUrl)
ADDRESSES: tuple[type, ...] = (*_URLS, IPv4Address, IPv6Address, IPv4Network, IPv6Network)
"""Each of their subclasses is made from its text."""
_CREDENTIAL = re.compile(r"key|token|secret|passw|credential", re.IGNORECASE)
CLASSES: WeakValueDictionary[str, type] = WeakValueDictionary()
"""Those that this process has named or found."""


class _ReadOnce(Exception):
    """To look into an iterator would empty it."""


class _WouldChange(ValueError):
    """The JSON of the model around it is no way out."""


def is_json_data(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and is_json_data(item) for key, item in value.items())
    if type(value) is list:
        return all(map(is_json_data, value))
    return value is None or type(value) in (str, int, float, bool)


def exact_form(
    value: object,
    attachments: Sequence[Attachment] = (),
    unfamiliar: Callable[[Any], Any] = to_jsonable_python,
) -> str | None:
    """None if the value's JSON says as much. Raises `ValueError` for what cannot arrive as it is.

    `attachments` travel apart. `unfamiliar` gives the JSON data of anything else, such as a table.
    """
    writer = Writer(attachments, unfamiliar)
    try:
        form = None if is_json_data(value) else writer.known(value)
    except _ReadOnce:
        return None
    return None if form is None else well_formed(json.dumps(form, ensure_ascii=False, separators=(",", ":")))


def form_of_data(data: Any) -> str:
    """For JSON data whose text says something else."""
    return json.dumps(["json", data], ensure_ascii=False)


def form_of_parsed(value: object) -> str | None:
    """For a value that was validated from text, which can stand in if a part of it has no form."""
    try:
        return exact_form(value)
    except ValueError:
        return None


def whole_form(value: object) -> list[Any]:
    """The form in a list, or an empty list if any part of the value would be left out or converted."""
    writer = Writer((), repr)
    try:
        form = writer.write(value)
    except (_ReadOnce, ValueError):
        return []
    return [form] if writer.is_whole else []


def name_of_class(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


class Writer:
    def __init__(self, attachments: Sequence[Attachment], unfamiliar: Callable[[Any], Any]) -> None:
        self.is_whole = True
        self._attachments = attachments
        self._unfamiliar = unfamiliar
        self._conversions = 0

    def write(self, value: Any) -> Any:
        if value is None or type(value) in (str, int, float, bool):
            return value
        if form := self.known(value):
            return form
        self.is_whole, self._conversions = False, self._conversions + 1
        return ["json", self._unfamiliar(value)]

    def known(self, value: Any) -> list[Any] | None:
        kind = type(value)
        if kind is deque and value.maxlen is not None:
            return ["deque", [self.write(item) for item in value], value.maxlen]
        if kind in COLLECTIONS.values():
            items = [self.write(item) for item in value]
            # A set's order differs between processes.
            return [kind.__name__, sorted(items, key=json.dumps) if kind in (set, frozenset) else items]
        if kind in MAPPINGS.values() or kind is defaultdict:
            pairs = [[self.write(key), self.write(item)] for key, item in value.items()]
            if kind is defaultdict and value.default_factory in FACTORIES.values():
                return ["defaultdict", pairs, value.default_factory.__name__]
            return ["dict" if kind is defaultdict else kind.__name__, pairs]
        if isinstance(value, Enum):
            return ["enum", self._name(kind), self.write(value.value)]
        if isinstance(value, ADDRESSES):
            return ["address", self._name(kind), str(value)]
        if isinstance(value, re.Pattern):
            return ["pattern", self.write(value.pattern), int(value.flags)]
        if isinstance(value, Attachment) and value in self._attachments:
            return ["attachment", self._attachments.index(value)]
        if has_fields(value):
            return self._object(value)
        if isinstance(value, tuple) and hasattr(value, "_fields") and not hasattr(value, "render_as_string"):
            fields = {name: self.write(item) for name, item in zip(value._fields, value, strict=True)}
            return ["named tuple", self._name(kind), fields]
        if isinstance(value, SECRETS):
            self.is_whole = False
            return ["secret", next(one.__name__ for one in SECRETS if isinstance(value, one))]
        if isinstance(value, Iterator):
            raise _ReadOnce
        return _scalar(value)

    def _object(self, value: Any) -> list[Any]:
        fields, converted = {}, []
        held = private_attributes(value)
        private = {name: form for name, item in held.items() for form in _private_form(value, name, item)}
        for name, item in fields_of(value).items():
            before = self._conversions
            fields[name] = self._field(value, name, item)
            converted += [name] * (self._conversions > before)
        to_validate = converted if converted or len(private) < len(held) else None
        form = ["object", self._name(type(value)), fields, unset_fields(value), to_validate]
        return [*form, private] if private else form

    def _field(self, owner: Any, name: str, item: Any) -> Any:
        if not isinstance(owner, BaseModel):
            return self.write(item)
        try:
            return self.write(item)
        except _WouldChange:
            raise
        except ValueError:  # Its type may be one that only the model knows how to write.
            written = owner.model_dump(mode="json", by_alias=False, round_trip=True)
            if not isinstance(owner, RootModel) and (name not in written or _has_own_zone(item)):
                raise
            return ["json", written if isinstance(owner, RootModel) else written[name]]

    @staticmethod
    def _name(kind: type) -> str:
        CLASSES[name := name_of_class(kind)] = kind
        return name


def _private_form(owner: Any, name: str, item: Any) -> list[Any]:
    """The form in a list, or an empty list if the class makes the same value again by itself."""
    form = []
    with suppress(RecursionError):  # It may lead back to its owner.
        form = whole_form(item)
    if form and not _CREDENTIAL.search(name):
        return form
    with suppress(Exception):  # The class's own code runs here.
        if private_attributes(from_fields(type(owner), fields_of(owner)))[name] == item:
            return []
    if form:
        return form
    raise _WouldChange(
        f"the private attribute {type(owner).__name__}.{name} would be lost, as its "
        f"{type(item).__name__} cannot be stored. Keep that outside the value"
    )


def _has_own_zone(value: object) -> bool:
    return isinstance(value, datetime | time) and value.tzinfo is not None


def _scalar(value: Any) -> list[Any] | None:
    if isinstance(value, datetime | time):
        if value != value or getattr(value, "nanosecond", False):  # pandas has more than a datetime holds.
            return None
        tag = "datetime" if isinstance(value, datetime) else "time"
        return [tag, value.isoformat(), value.fold, _zone_of(value)]
    if type(value) is date:
        return ["date", value.isoformat()]
    if type(value) is timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if type(value) in (bytes, bytearray):
        return [type(value).__name__, base64.b64encode(value).decode()]
    return next(([tag, str(value)] for tag, kind in READ_FROM_TEXT.items() if isinstance(value, kind)), None)


def _zone_of(value: datetime | time) -> str | None:
    """The zone's name, as zoneinfo, pytz or dateutil has it. None for a fixed offset."""
    if not (zone := value.tzinfo):
        return None
    file = str(getattr(zone, "_filename", "")).partition("zoneinfo/")[2]
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None) or file:
        return str(name)
    if zone.utcoffset(None) is None:
        raise ValueError(f"the time zone {zone!r:.80} has no name. Use zoneinfo.ZoneInfo")
    return None
