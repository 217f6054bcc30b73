"""Making a value of its exact form. An object gets the fields that it had, whatever its validators say."""

import base64
import dataclasses
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from enum import Enum
from functools import partial
from typing import Any, NoReturn
from zoneinfo import ZoneInfo

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic_core import PydanticCustomError

from callboard.messages.transcript import Attachment
from callboard.messages.typed.exact_form import (
    ADDRESSES,
    CLASSES,
    COLLECTIONS,
    FACTORIES,
    MAPPINGS,
    READ_FROM_TEXT,
    name_of_class,
)
from callboard.messages.typed.fields import SECRETS, field_names, fields_of, from_fields, has_fields


class Restorer:
    """For one value. An object whose class is not to be had comes as a dict of its fields."""

    def __init__(self, attachments: Sequence[Attachment] = (), *, with_classes: bool = True) -> None:
        self._attachments = attachments
        self._with_classes = with_classes
        self._refills: list[Callable[[], None]] = []
        self._classes: dict[str, type | None] = {}
        self._homeless: list[tuple[str, str]] = []
        """The fields that were set, of objects whose class this process lacks, each with that class."""

    def restore(self, form: Any) -> Any:
        match form:
            case [tag, items] if tag in COLLECTIONS:
                return self._collection(tag, [self.restore(item) for item in items])
            case [tag, pairs] if tag in MAPPINGS:
                return MAPPINGS[tag]({self.restore(key): self.restore(item) for key, item in pairs})
            case [tag, text] if tag in READ_FROM_TEXT:
                return READ_FROM_TEXT[tag](text)
            case ["object", name, fields, unset, to_validate, *private]:
                return self._object(
                    name, self._fields(fields), unset, to_validate, self._fields(dict(*private))
                )
            case ["deque", items, longest]:
                return deque(map(self.restore, items), longest)
            case ["defaultdict", pairs, factory]:
                return defaultdict(FACTORIES[factory], self.restore(["dict", pairs]))
            case ["address", name, text]:
                address: Any = self._class(name)
                return address(text) if address and issubclass(address, ADDRESSES) else text
            case ["pattern", pattern, flags]:
                return re.compile(self.restore(pattern), flags)
            case ["bytearray", text]:
                return bytearray(base64.b64decode(text))
            case ["named tuple", name, fields]:
                kind, fields = self._class(name), self._fields(fields)
                return kind(**fields) if kind and getattr(kind, "_fields", None) == (*fields,) else fields
            case ["enum", name, value]:
                return self._member(self._class(name), self.restore(value))
            case ["datetime", text, fold, zone]:
                return _in_zone(datetime.fromisoformat(text).replace(fold=fold), zone)
            case ["time", text, fold, zone]:
                moment = time.fromisoformat(text).replace(fold=fold)
                return moment.replace(tzinfo=ZoneInfo(zone)) if zone else moment
            case ["date", text]:
                return date.fromisoformat(text)
            case ["timedelta", *parts]:
                return timedelta(*parts)
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["attachment", number]:
                return self._attachments[number]
            case ["secret", name]:
                return _WITHHELD[name]
            case ["json", data]:
                return data
        return form

    def finish(self, validated: Any) -> Any:
        """After the receiver's type has checked the value, which runs some of its validators again."""
        for refill in self._refills:
            refill()
        kept = Counter(_names_in(validated)) if self._homeless else Counter()
        for field, name in self._homeless:
            kept[field] -= 1
            if kept[field] < 0:
                why = f"it would lose its field {field!r}, as this process has not imported the class {name}"
                details: Any = {
                    "type": PydanticCustomError("unknown_class", "{why}", {"why": why}),
                    "input": name,
                }
                raise ValidationError.from_exception_data(name, [details])
        return validated

    @staticmethod
    def _collection(tag: str, items: list[Any]) -> Any:
        try:
            return COLLECTIONS[tag](items)
        except TypeError:  # A set of objects that have come as dicts.
            return items

    def _fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: self.restore(item) for name, item in fields.items()}

    @staticmethod
    def _member(kind: type | None, value: Any) -> Any:
        try:
            return kind(value) if kind and issubclass(kind, Enum) else value
        except ValueError:
            return value

    def _class(self, name: str) -> type | None:
        if name not in self._classes:
            self._classes[name] = CLASSES.get(name) or _find(name)
        return self._classes[name] if self._with_classes else None

    def _object(
        self,
        name: str,
        fields: dict[str, Any],
        unset: list[str],
        to_validate: list[str] | None,
        private: dict[str, Any],
    ) -> Any:
        given = {field: item for field, item in fields.items() if field not in unset}
        kind = self._class(name)
        if not self._classes[name]:
            self._homeless += [(field, name) for field in given if field != "root"]
        if kind and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind)):
            try:
                instance = self._instance(kind, fields, given, to_validate)
            except (ValidationError, PydanticUserError):
                pass  # The receiver's type says what is wrong.
            else:
                self._refills.append(partial(_fill_private, instance, private))
                self._refills[-1]()
                return instance
        return given["root"] if fields.keys() == given.keys() == {"root"} else given

    def _instance(
        self, kind: type, fields: dict[str, Any], given: dict[str, Any], to_validate: list[str] | None
    ) -> Any:
        declared = {*field_names(kind)}
        takes_extras = issubclass(kind, BaseModel) and kind.model_config.get("extra") == "allow"
        if not (declared <= fields.keys() if takes_extras else declared == fields.keys()):
            return from_fields(kind, given)  # The class has been edited since.
        if to_validate is not None:
            instance = from_fields(kind, fields)
        else:
            instance = kind.model_construct(**fields) if issubclass(kind, BaseModel) else object.__new__(kind)
        exact = {name: fields[name] for name in field_names(kind) if name not in (to_validate or ())}
        self._refills.append(partial(_fill, instance, exact, {*given}))
        self._refills[-1]()
        return instance


def _fill(instance: Any, fields: dict[str, Any], given: set[str]) -> None:
    for name, item in fields.items():
        object.__setattr__(instance, name, item)
    if isinstance(instance, BaseModel):
        object.__setattr__(instance, "__pydantic_fields_set__", {*given})


def _fill_private(instance: Any, private: dict[str, Any]) -> None:
    held = getattr(instance, "__pydantic_private__" if isinstance(instance, BaseModel) else "__dict__", None)
    if held is not None:  # An edit may have taken the class's private attributes away.
        held.update(private)


def _in_zone(moment: datetime, zone: str | None) -> datetime:
    if not zone:
        return moment
    on_the_clock = moment.replace(tzinfo=ZoneInfo(zone))
    return (
        on_the_clock if on_the_clock.utcoffset() == moment.utcoffset() else moment.astimezone(ZoneInfo(zone))
    )


def _find(name: str) -> type | None:
    """Among all the classes that exist here, since one of the main script or of a function has no address."""
    seen: set[int] = set()
    ahead: list[type] = [object]
    while ahead:
        kind = ahead.pop()
        if name.endswith(kind.__qualname__) and name_of_class(kind) == name:
            return CLASSES.setdefault(name, kind)
        below: list[type] = type.__subclasses__(kind)
        ahead += (one for one in below if id(one) not in seen)
        seen.update(map(id, below))
    return None


def _names_in(value: Any) -> Iterator[Any]:
    parts: Any = fields_of(value) if has_fields(value) else value
    if isinstance(parts, Mapping):
        yield from parts
        parts = [*parts.values()]
    for part in parts if type(parts) in COLLECTIONS.values() else ():
        yield from _names_in(part)


class _Unstored:
    """In place of a secret's value. Pydantic takes that out to mask it, so only its use can fail."""

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueError(
            "A secret is not stored, so it cannot be read here. Use it in the tool that fetches it."
        )

    __repr__ = __str__ = __format__ = __add__ = __radd__ = __iter__ = encode = decode = _refuse


def _masked(_: object) -> str:
    return "**********"


_WITHHELD = {
    kind.__name__: type(kind.__name__, (kind,), {"_display": _masked})(_Unstored()) for kind in SECRETS
}
