"""A function's parameters as a JSON schema, and JSON arguments as that function's parameters."""

import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Annotated, Any, TypeVar, get_args, get_origin

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from callboard.messages.errors import TeamError
from callboard.messages.typed import carrying
from callboard.team.context import Context

M = TypeVar("M", bound=BaseModel)

# The parser drops the sections that it does not know, so the parameters are cut out of the text instead.
_PARAMETERS = re.compile(
    r"""^(?:Args|Arguments|Parameters|Params):\ *\n (?:(?:\ *\n)*[ \t]+\S.*\n)+   # Google
      | ^(?:Other\ )?Parameters\ *\n-+\n (?:(?!.+\n-{3,}\n).*\n)+                 # NumPy
      | ^[:@](?:param|type)\ .*\n (?:[ \t]+\S.*\n)*                               # Sphinx, Epydoc
    """,
    re.MULTILINE | re.VERBOSE,
)


class Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        described = underlying(function)
        self.description, notes = split_docstring(inspect.getdoc(described) or "")
        self.context: str | None = None
        self._fields: dict[str, tuple[Any, Any]] = {}
        try:
            parameters = dict(inspect.signature(function).parameters)
        except (TypeError, ValueError) as error:
            raise TeamError(f"Tool {name!r}: its parameters cannot be read: {error}.") from None
        for bound in getattr(function, "keywords", ()):  # What a partial has fixed is not the model's to set.
            parameters.pop(bound, None)
        if returned := " ".join(notes_in(return_type(function))):
            self.description = f"{self.description}\n\nReturns: {returned}".lstrip()
        for key, parameter in list(parameters.items())[is_unbound(function) :]:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TeamError(
                    f"Tool {name!r}: a model passes arguments by name, so {parameter} cannot be one."
                )
            hint = _hint(name, described, key)
            if hint in (Context, Context | None):
                self.context = key
                continue
            if key == "ctx" and parameter.annotation is parameter.empty:
                raise TeamError(f"Tool {name!r}: write `ctx: Context`, or the model would be asked for ctx.")
            # An alias, so that a parameter may be named `json` or `_id`, which a pydantic field may not.
            note = "\n".join(filter(None, dict.fromkeys([notes.get(key), *notes_in(hint)])))
            if note and (own := FieldInfo.from_annotation(hint).description) and own not in note:
                note = f"{own}\n{note}"
            naming = Field(alias=key, description=note) if note else Field(alias=key)
            self._fields[key] = (
                Annotated[hint, naming],
                ... if parameter.default is parameter.empty else parameter.default,
            )
        try:
            self.schema = schema_of(self._model)
        except Exception:
            for key, field in self._fields.items():
                _check_parameter(name, key, field)
            raise

    @property
    def names(self) -> list[str]:
        return list(self._fields)

    @functools.cached_property
    def _model(self) -> type[BaseModel]:
        return _model(self._fields)

    def parse(self, arguments: str, exact: str | None = None) -> dict[str, Any]:
        """Raises `ValidationError`."""
        adapter = carrying.adapter_of(self._model)
        values = carrying.read(adapter, arguments, exact) if exact else carrying.parse(adapter, arguments)
        return dict(zip(self._fields, values.__dict__.values(), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "_model"}


def _check_parameter(tool: str, key: str, field: tuple[Any, Any]) -> None:
    try:
        schema_of(_model({key: field}))
    except Exception as error:
        raise TeamError(
            f"Tool {tool!r}: no JSON schema can be built for its parameter `{key}: "
            f"{inspect.formatannotation(get_args(field[0])[0])}` ({type(error).__name__}). "
            "Use JSON types or a pydantic model, or make it one of the agent's resources."
        ) from None


def _hint(tool: str, function: Any, key: str) -> Any:
    """Each annotation is read alone, since another may name what is imported only for type checkers."""
    try:
        if inspect.isclass(function):
            return typing.get_type_hints(function, include_extras=True).get(key, Any)
        alone = SimpleNamespace(__annotations__={key: getattr(function, "__annotations__", {}).get(key, Any)})
        # A function that was copied from the main script has only the globals that its code uses.
        module = getattr(sys.modules.get(getattr(function, "__module__", "")), "__dict__", {})
        names = {**module, **getattr(inspect.unwrap(function), "__globals__", {})}
        ours = {} if "Context" in names else {"Context": Context}
        return typing.get_type_hints(alone, names, ours, include_extras=True)[key]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise TeamError(
            f"Tool {tool!r}: its annotations cannot be read: {error}. The type of {key!r} is part of the "
            "schema, so define or import it at the top of the module, outside `if TYPE_CHECKING:`."
        ) from None


def return_type(function: Any) -> Any:
    """`Any`, if it names what does not exist at run time."""
    with suppress(TeamError):
        return _hint("", underlying(function), "return")
    return Any


def is_unbound(function: Any) -> bool:
    """Whether this is a method as it stands in its class, which still lacks its `self` or `cls`."""
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    # Unwrapped, since what `functools.cache` makes is no function.
    is_function = inspect.isfunction(inspect.unwrap(function)) and not inspect.ismethod(function)
    in_class = is_function and owner and not owner.endswith("<locals>")
    return bool(in_class) and next(iter(inspect.signature(function).parameters), None) in ("self", "cls")


def underlying(function: Any) -> Any:
    """What holds a callable's name, docstring and annotations."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) or inspect.isclass(function) else function.__call__


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    if hasattr(function, "__name__"):
        return str(function.__name__)
    ours = type(function).__module__.startswith("callboard.")
    return repr(function) if ours else type(function).__name__


def _model(fields: dict[str, tuple[Any, Any]]) -> type[BaseModel]:
    numbered: dict[str, Any] = {f"field_{i}": field for i, field in enumerate(fields.values())}
    return create_model("arguments", __config__=ConfigDict(extra="forbid"), **numbered)


class _SchemaForModels(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().model_schema(schema)
        for name, field in schema["cls"].model_fields.items():
            shown = generated.get("properties", {}).get(field.alias or name, {})
            if note := "\n".join(notes_in(field.annotation, field.metadata)):
                shown.setdefault("description", note)
        return generated

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _with_notes(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _with_notes(super().typed_dict_schema(schema), schema.get("cls"))


def _with_notes(generated: dict[str, Any], kind: type | None) -> dict[str, Any]:
    with suppress(NameError, TypeError):  # Pydantic may know names that are out of reach here.
        for name, hint in typing.get_type_hints(kind, include_extras=True).items():
            if note := "\n".join(notes_in(hint)):
                generated.get("properties", {}).get(name, {}).setdefault("description", note)
    return generated


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=_SchemaForModels)
    schema.pop("title", None)
    return schema


def check_schema(what: str, model: object) -> None:
    if not (isinstance(model, type) and issubclass(model, BaseModel)) or model.__pydantic_root_model__:
        raise TeamError(f"{what} must be a pydantic model with named fields, not {model!r}.")
    try:
        schema_of(model)
    except Exception as error:
        raise TeamError(f"{what}: no JSON schema can be built for {model.__name__}: {error}") from None


def parse_answer(model: type[M], text: str) -> M:
    """A model's structured answer, with or without a code fence around it. Raises `ValidationError`."""
    fenced = re.fullmatch(r"\s*```(?:json)?(.*)```\s*", text, re.DOTALL)
    answer: M = carrying.parse(carrying.adapter_of(model), fenced[1] if fenced else text)
    return answer


def mismatches(error: ValidationError) -> str:
    """What was wrong, short enough for a model to act on."""
    found = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}".lstrip(": ") for one in error.errors()[:10])
    return "; ".join(found)


def split_docstring(text: str) -> tuple[str, dict[str, str]]:
    """All but its list of parameters, and what that list says of each."""
    notes = {
        name.strip(): one.description
        for one in docstring_parser.parse(text).params
        for name in one.arg_name.split(",")  # NumPy's style lets several share an entry.
        if one.description
    }
    rest = _PARAMETERS.sub("", f"{text}\n") if notes else text
    return re.sub(r"\n{3,}", "\n\n", rest).strip(), notes


def notes_in(hint: Any, metadata: Iterable[Any] = ()) -> Iterator[str]:
    """The strings of `Annotated`, at any depth, as in `list[Annotated[str, "An order's number"]] | None`."""
    for extra in metadata:
        if isinstance(note := getattr(extra, "documentation", extra), str):  # Also `Doc("...")`.
            yield note
    if get_origin(hint) is Annotated:
        yield from notes_in(get_args(hint)[0], get_args(hint)[1:])
    else:
        for argument in get_args(hint):
            yield from notes_in(argument)
