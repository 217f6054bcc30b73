"""A tool's return value as text for the model: all of it, or an error, and never a part.

Libraries are recognised by their attributes, so that none is imported here.
"""

import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from email.message import Message
from itertools import accumulate, chain, islice
from types import MemberDescriptorType
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from callboard.actors.credentials import HIDDEN, is_secret_field, masked
from callboard.actors.tools.orm_columns import django_columns, django_row_names, sqlalchemy_columns
from callboard.messages import bounds
from callboard.messages.values import well_formed

_MOST_ITEMS = bounds.RESULT_ITEMS
_ITEMS_AT_ONCE = 5_000
_FEW_ITEMS = 200
_MEASURE = json.JSONEncoder(skipkeys=True, ensure_ascii=False, separators=(",", ":"), default=lambda _: 0)
_ROWS = ("Row", "RowMapping", "Record", "DictRow", "RealDictRow")
"""Of sqlite3, SQLAlchemy, asyncpg and psycopg2."""
_ABRIDGED = re.compile(r"^<.*>$| at 0x[0-9a-f]+|\.\.\.|…", re.DOTALL | re.IGNORECASE)
_OF_TEXTS = ("token", "signature")
"""In a table for analysis, these are a text's or a function's."""
_DOTS_AFTER_A_WORD = re.compile(r"(?<=\w)(\.\.\.|…)")


def as_text(value: object, *, hide: bool = True) -> str:
    """`hide` is False where the reader is code, which needs a row's secret columns as they are."""
    if isinstance(value, str):
        return well_formed(value)
    if value is None:
        return "Done."
    converter = _Converter(hide)
    try:
        return _as_json(converter.plain(value), converter)
    except PydanticSerializationError as error:
        raise ValueError(str(error).removeprefix("Error serializing to JSON: ")) from None


def _as_json(value: Any, converter: "_Converter") -> str:
    """A long list in pieces, since the encoder holds up all threads, and the limit may soon be passed."""
    if type(value) is not list or len(value) <= _ITEMS_AT_ONCE:
        return to_json(value, fallback=converter.unfamiliar).decode()
    pieces, size = [], 0
    for start in range(0, len(value), _ITEMS_AT_ONCE):
        pieces.append(_as_json(value[start : start + _ITEMS_AT_ONCE], converter)[1:-1])
        if (size := size + len(pieces[-1])) > bounds.RESULT_CHARACTERS:
            raise ValueError(f"It has more than {bounds.RESULT_CHARACTERS:,} characters, which is the limit")
    return f"[{','.join(pieces)}]"


def is_larger(value: object, limit: int) -> bool:
    """Whether its text must have more characters than that. Counting ends there, however huge it is."""
    with suppress(ValueError, RecursionError):  # It holds itself, which converting it will say.
        return any(size > limit for size in accumulate(_least_sizes(value)))
    return False


def _least_sizes(value: Any) -> Iterator[int]:
    """Of its pieces. Rows are measured by the encoder in C, for which any object is one character."""
    if isinstance(value, str):
        yield len(value)
    elif type(value) in (list, tuple, dict):
        if len(value) > _MOST_ITEMS:
            raise OverflowError(f"It has more than {_MOST_ITEMS:,} items")
        yield len(value)
        items = [*value, *value.values()] if type(value) is dict else value
        if len(items) <= _FEW_ITEMS:
            yield from chain.from_iterable(_least_sizes(item) for item in items)
            return
        for start in range(0, len(items), _FEW_ITEMS):
            some = items[start : start + _FEW_ITEMS]
            yield len(_MEASURE.encode(some)) - len(some) - 1


def listed(values: Iterable[Any]) -> list[Any]:
    items = list(islice(values, _MOST_ITEMS + 1))
    if len(items) > _MOST_ITEMS:
        raise ValueError(f"It has more than {_MOST_ITEMS:,} items")
    return items


class _Converter:
    def __init__(self, hide: bool) -> None:
        self._hide = hide
        self._expanded: dict[int, object] = {}

    def plain(self, value: Any) -> Any:
        """Converts what pydantic would write with a loss, or without an end."""
        if isinstance(value, str):
            return well_formed(value)
        if value is None or isinstance(value, int | float):
            return value
        if type(value).__name__ in _ROWS and hasattr(value, "keys") and not hasattr(value, "_fields"):
            cells = value.values() if hasattr(value, "values") else value
            return self._record(zip(value.keys(), cells, strict=True))
        if isinstance(value, Mapping):
            return {well_formed(k) if isinstance(k, str) else k: self.plain(v) for k, v in pairs(value)}
        if isinstance(value, tuple) and not hasattr(value, "_fields"):
            return self._items(value)
        if hasattr(type(value), "render_as_string"):  # SQLAlchemy's URL, a named tuple with a password.
            return str(value)
        if hasattr(type(value), "_asdict") and hasattr(value, "_fields"):  # Named tuples, SQLAlchemy's rows.
            return self._record(zip(value._fields, value, strict=True))
        if isinstance(value, list | Iterator):
            return self._items(value)
        if type(value).__name__ in ("NaTType", "NAType"):
            return None
        if type(value).__name__ in ("Timestamp", "Timedelta") and hasattr(value, "asm8"):
            nanoseconds = getattr(value, "nanosecond", None) or getattr(value, "nanoseconds", None)
            return value.isoformat() if nanoseconds else value
        if hasattr(type(value), "_sa_class_manager"):
            return self._sqlalchemy_object(value)
        return value

    def unfamiliar(self, value: Any) -> Any:
        """Called by pydantic for a type that it does not know."""
        if (converted := self.plain(value)) is not value:  # It was inside a model or a dataclass.
            return converted
        if isinstance(value, type):
            return str(value)
        if hasattr(value, "iloc"):
            return self._pandas(value)
        if hasattr(value, "__array_interface__") and hasattr(value, "dtype"):
            return self._numpy(value)
        if hasattr(value, "get_deferred_fields"):
            return self._attributes(value, django_columns(value))
        if hasattr(value, "_iterable_class") and value._fields is not None:
            return self._django_rows(value)
        for method in ("to_pylist", "to_dicts"):  # The tables of Arrow and Polars.
            if hasattr(type(value), method):
                return [
                    self._record(row.items(), _OF_TEXTS) if isinstance(row, dict) else self.plain(row)
                    for row in listed(getattr(value, method)())
                ]
        for method in ("tolist", "to_list", "to_dict"):
            if hasattr(type(value), method):
                return self.plain(getattr(value, method)())
        if isinstance(value, Iterable) and hasattr(value, "all"):  # A query, whose text would be its SQL.
            return self._items(value)
        return self._other(value)

    def _other(self, value: Any) -> Any:
        text = str(value)
        is_whole = not _ABRIDGED.search(text)
        has_own_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
        if (is_whole and has_own_text) or isinstance(value, Message):  # As a mapping, a mail has no body.
            return well_formed(text)
        if isinstance(value, Iterable):
            keyed = hasattr(value, "keys") and hasattr(value, "__getitem__")
            return self.plain(dict(value)) if keyed else self._items(value)
        slots = [
            name
            for kind in type(value).__mro__
            for name, one in vars(kind).items()
            if isinstance(one, MemberDescriptorType) and hasattr(value, name)
        ]
        names = [name for name in (*slots, *getattr(value, "__dict__", ())) if not name.startswith("__")]
        if names and not any(name.startswith("_") for name in names):
            record = self._attributes(value, names)
            return {name: masked(one) if isinstance(one, str) else one for name, one in record.items()}
        # People write "Please wait..." too.
        if is_whole or (has_own_text and not _ABRIDGED.search(_DOTS_AFTER_A_WORD.sub("", text))):
            return well_formed(text)
        raise TypeError(f"{type(value).__name__} has no JSON form. Return text, a dict or a pydantic model")

    def _items(self, values: Iterable[Any]) -> list[Any]:
        return [self.plain(item) for item in listed(values)]

    def _record(self, fields: Iterable[tuple[Any, Any]], shown: Container[str] = ()) -> dict[str, Any]:
        """Nobody chose these for the model, so those that look secret are named but not shown."""
        record: dict[str, Any] = {}
        for name, value in fields:
            key = well_formed(str(name))
            is_hidden = self._hide and key not in shown and is_secret_field(key, value)
            while key in record:  # A join may give two columns one name.
                key += "_"
            record[key] = HIDDEN if is_hidden else self.plain(value)
        return record

    def _attributes(self, value: Any, names: Iterable[str]) -> dict[str, Any]:
        unshown = {field.name for field in getattr(value, "__attrs_attrs__", ()) if not field.repr}
        return self._record((name, HIDDEN if name in unshown else getattr(value, name)) for name in names)

    def _django_rows(self, queryset: Any) -> list[Any]:
        """Those of `values` and `values_list`."""
        names = django_row_names(queryset)

        def converted(row: Any) -> Any:
            if queryset._iterable_class.__name__ == "ValuesIterable":
                return self._record(row.items())
            if queryset._iterable_class.__name__ == "FlatValuesListIterable":
                return self._record([(names[0], row)])[names[0]]
            record = self._record(zip(names, row, strict=True))
            return record if hasattr(row, "_fields") else list(record.values())

        return [converted(row) for row in listed(queryset)]

    def _pandas(self, table: Any) -> list[Any]:
        _check_cells(table)
        only_counts_rows = table.index.name is None and list(table.index) == list(range(len(table)))
        if table.ndim == 1 and only_counts_rows:
            return self._items(table)
        frame = table.to_frame(table.name or "value") if table.ndim == 1 else table
        if not only_counts_rows:
            frame = frame.reset_index(allow_duplicates=True)
        rows = frame.itertuples(index=False, name=None)
        return [self._record(zip(frame.columns, row, strict=True), _OF_TEXTS) for row in rows]

    def _numpy(self, array: Any) -> Any:
        _check_cells(array)
        if array.dtype.names:
            fields = ((name, array[name]) for name in array.dtype.names)
            return self._items(array) if array.ndim else self._record(fields, _OF_TEXTS)
        # As Python's own types, times that are finer than a microsecond would be bare numbers.
        return self.plain((array.astype(str) if array.dtype.kind in "mM" else array).tolist())

    def _sqlalchemy_object(self, value: Any) -> dict[str, Any]:
        """Its columns, and the related objects that are already loaded. Those may lead back to it."""
        state = value._sa_instance_state
        fields = sqlalchemy_columns(value)
        if id(value) not in self._expanded:
            self._expanded[id(value)] = value
            fields |= {
                one.key: state.dict[one.key] for one in state.mapper.relationships if one.key in state.dict
            }
        return self._record(fields.items())


def pairs(mapping: Any) -> Iterable[tuple[Any, Any]]:
    """A form or a set of headers may have several values for one key. Those become a list."""
    kind = type(mapping)
    if kind.__name__ in _ROWS:  # Once it is a dict, nothing shows that it was a row.
        return [(key, HIDDEN if is_secret_field(str(key), one) else one) for key, one in mapping.items()]
    if not any(hasattr(kind, method) for method in ("multi_items", "getall", "getlist")):
        return list(mapping.items())
    groups: dict[Any, list[Any]] = {}
    if hasattr(kind, "lists"):  # Django's and Werkzeug's.
        groups.update(mapping.lists())
    else:
        for key, value in getattr(mapping, "multi_items", mapping.items)():
            groups.setdefault(key, []).append(value)
    return [(key, values[0] if len(values) == 1 else values) for key, values in groups.items()]


def _check_cells(table: Any) -> None:
    if table.size > _MOST_ITEMS:
        raise ValueError(f"It has {table.size:,} values, and the limit is {_MOST_ITEMS:,}")
