"""Which columns of an ORM's object its query asked for. Reading any other would load it."""

from collections.abc import Sequence
from typing import Any


def django_columns(instance: Any) -> list[str]:
    left_out = instance.get_deferred_fields()
    return [field.attname for field in instance._meta.concrete_fields if field.attname not in left_out]


def django_row_names(queryset: Any) -> Sequence[str]:
    """The names of the cells in the rows of `values_list`."""
    query = queryset.query
    selected = [*query.extra_select, *query.values_select, *query.annotation_select]
    given = queryset._fields
    return [*given, *(name for name in selected if name not in given)] if given else selected


def sqlalchemy_columns(instance: Any) -> dict[str, Any]:
    state = instance._sa_instance_state
    columns = state.mapper.column_attrs
    if not state.identity:  # No query made it.
        return {column.key: getattr(instance, column.key) for column in columns}
    # A commit makes SQLAlchemy forget what was deferred, but the query's options stay with the object.
    deferred = _deferred_by_options(state)
    keys = (state.mapper.get_property_by_column(column).key for column in state.mapper.primary_key)
    identity = dict(zip(keys, state.identity, strict=True))
    wanted = [
        column
        for column in columns
        if column.key in identity or not deferred.get(column.key, deferred.get("*", False))
    ]
    expired = [
        column.key
        for column in wanted
        if column.key in state.expired_attributes
        and column.key not in state.dict
        and deferred.get(column.key, deferred.get("*", column.deferred)) is False
        and (state.expired or _is_loaded_late(state, column))
    ]
    if expired and not state.persistent:
        raise ValueError(f"The {type(instance).__name__} has expired, and is not bound to a Session any more")
    if expired:
        state.session.refresh(instance, expired)
    known = identity | state.dict
    return {column.key: known[column.key] for column in wanted if column.key in known}


def _deferred_by_options(state: Any) -> dict[str, bool]:
    """By the column's name, with `*` for all that are not named."""
    deferred = {}
    for option in state.load_options:
        # A bare `defer("*")` has no parts, and names no class.
        for part in getattr(option, "context", [option]):
            strategy = dict(getattr(part, "strategy", None) or ())
            if "deferred" not in strategy:
                continue
            *path, last = getattr(part.path, "path", part.path)
            if not path or state.mapper.common_parent(path[-1].mapper):
                deferred[getattr(last, "key", "*")] = bool(strategy["deferred"])
    return deferred


def _is_loaded_late(state: Any, column: Any) -> bool:
    """The database made its value, or it is in a subclass's table. One that plain SQL left out is not."""
    first = column.columns[0]
    if column.parent is not state.mapper.base_mapper or not hasattr(first, "server_default"):
        return True
    in_sql = any(getattr(default, "is_clause_element", False) for default in (first.default, first.onupdate))
    return in_sql or first.server_default is not None or first.server_onupdate is not None
