"""A call's arguments as validated values: loading them, pinning them, and taking in an edit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import to_json

from callboard.actors.session.exchanges import CallState
from callboard.actors.tools.schema_parameters import SchemaParameters
from callboard.messages import exact_json
from callboard.messages.errors import Blocked
from callboard.messages.typed.carrying import as_data, as_json
from callboard.messages.typed.editing import agrees, edited, in_full, is_same
from callboard.messages.typed.exact_form import exact_form, is_json_data, whole_form
from callboard.messages.typed.restoring import Restorer
from callboard.messages.values import well_formed, well_formed_json
from callboard.team.tools import Parameters

Values = dict[str, Any]


class Pin(NamedTuple):
    """What a call's `pinned` holds. In format 2 no values were pinned."""

    shown: dict[str, Any] | None = None
    forms: Any = None
    approver: str | None = None
    """Who has approved these values: "staff", or "user" if the end user was free to."""

    @classmethod
    def of(cls, call: CallState) -> "Pin":
        return cls(*exact_json.loads(call.pinned)) if call.pinned else cls()

    def packed(self) -> str:
        return well_formed(exact_json.dumps(list(self if self.approver else self[:2])))


def arguments_of(text: str) -> dict[str, Any]:
    """Arguments as callers are shown them, whatever the model wrote."""
    try:
        value = well_formed_json(exact_json.loads(text or "{}", parse_constant=str))
        to_json(value)  # Refuses nesting too deep to be stored.
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def with_exact(arguments: dict[str, Any]) -> dict[str, Any]:
    """As the fields `arguments` and `exact_arguments`. The first is stored with floats."""
    is_rounded = exact_json.is_rounded_by_floats(arguments)
    return {"arguments": arguments, "exact_arguments": exact_json.dumps(arguments) if is_rounded else None}


def load(parameters: Parameters, call: CallState, text: str) -> Values:
    """The values of `text`: the call's arguments, now or before an edit. Raises if they do not fit."""
    values = parameters.parse(text or "{}", call.exact if text == call.call.arguments else None)
    shown, forms, _ = Pin.of(call)
    if shown is None:
        return values
    fresh = in_full(values, arguments_of(text))
    for name in values.keys() & shown.keys():
        kept = [Restorer().restore(form) for form in forms[name]]
        if kept and (isinstance(kept[0], type(values[name])) or kept[0] is None or values[name] is None):
            values[name] = kept[0]
        elif not forms[name] and not is_same(fresh[name], shown[name]):
            values[name] = edited(values[name], fresh[name], shown[name])
    return filled(parameters, values)


def filled(parameters: Parameters, values: Values) -> Values:
    """With the defaults of a JSON Schema. A function's own are filled in as it is parsed."""
    return parameters.filled(values) if isinstance(parameters, SchemaParameters) else values


def pin(values: Values, text: str, approver: str | None = None) -> str:
    """For the journal. Validating again may give other values: a default can be the time, or be edited."""
    forms = {name: whole_form(value) for name, value in values.items()}
    return Pin(in_full(values, arguments_of(text)), forms, approver).packed()


def approved_by(call: CallState, approver: str | None) -> str:
    return Pin.of(call)._replace(approver=approver).packed()


def for_approver(call: CallState, text: str) -> dict[str, Any]:
    return arguments_of(text) if (shown := Pin.of(call).shown) is None else shown


def is_as_approved(call: CallState, values: Values) -> bool:
    written = arguments_of(call.arguments)
    if (shown := Pin.of(call).shown) is None:  # In format 2, a person was shown what the model wrote.
        return agrees(written, values)
    return is_same(well_formed_json(in_full(values, written)), shown)


def has_unseen(full: Any, seen: Any, wanted: Any) -> bool:
    """Whether edited arguments have a default that was added after they were shown."""
    if all(isinstance(one, list) for one in (full, seen, wanted)):
        return len(seen) == len(wanted) and any(map(has_unseen, full, seen, wanted))
    if not all(isinstance(one, dict) for one in (full, seen, wanted)):
        return False
    return any(
        has_unseen(one, seen[key], wanted.get(key)) if key in seen else key not in wanted
        for key, one in full.items()
    )


def for_guardrails(values: Values) -> dict[str, Any]:
    """Validated and written as JSON again, which masks a secret and may rename a field."""
    return arguments_of(to_json(values, fallback=str).decode())


def rewrite(
    parameters: Parameters,
    original: str,
    values: Values,
    seen: Mapping[str, Any],
    wanted: Mapping[str, Any],
    *,
    must_be_faithful: bool = False,
) -> tuple[str, Values]:
    """The text and the values after an edit of `seen`. What was not changed stays as it was in both.

    `values` are those of the `original` text.
    """
    written, wanted = arguments_of(original), as_data(wanted)
    result = dict(wanted)

    def read(name: str, value: Any) -> Any:
        try:
            return parameters.parse(_as_json(written | {name: value}))[name]
        except ValueError as error:
            return error

    for name in wanted.keys() & seen.keys() & values.keys():
        if not is_same(wanted[name], seen[name]):
            if must_be_faithful and name in written and read(name, seen[name]) != values[name]:
                raise Blocked(f"A guardrail cannot change {name!r}, as that would alter other parts of it.")
            lean = _without_defaults(wanted[name], seen[name], written.get(name))
            result[name] = lean if read(name, lean) == read(name, wanted[name]) else wanted[name]
        elif name not in written:
            del result[name]
        else:
            result[name] = written[name]
    text = _as_json(result)
    new = parameters.parse(text)
    for name in wanted.keys() & seen.keys() & values.keys():
        value = edited(values[name], seen[name], wanted[name])
        if value is values[name]:
            new[name] = value
        elif not is_json_data(value) and whole_form(value):
            new[name] = parameters.parse(text, exact_form(arguments_of(text) | {name: value}))[name]
    return text, new


def _as_json(value: Any) -> str:
    return as_json(value, separators=(",", ":"))


def _without_defaults(wanted: Any, seen: Any, written: Any) -> Any:
    """A tool may act on which of a model's fields were set."""
    if not all(isinstance(value, dict) for value in (wanted, seen, written)):
        return written if wanted == seen and isinstance(written, list) else wanted
    return {
        key: _without_defaults(value, seen.get(key), written.get(key))
        for key, value in wanted.items()
        if key in written or key not in seen or value != seen[key]
    }
