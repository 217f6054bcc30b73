"""Tools in a form that servers take. One schema that a server refuses would fail every request.

Schemas from an MCP server or a client may be anything. Arguments are still checked against the original.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from callboard.messages import exact_json
from callboard.messages.surrogates import halves_escaped
from callboard.messages.values import well_formed
from callboard.models.transport.encoding import Json
from callboard.models.view import FunctionCall, ToolSpec

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_NOT_AT_THE_ROOT = frozenset({*_COMBINATORS, "not", "enum", "const"})
_PLAIN_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_ANY_OBJECT = {"type": "object", "properties": {}, "additionalProperties": True}
_ABOUT_A_SCHEMA = re.compile(r"schema|\bparameters\b", re.IGNORECASE)
_WHICH_TOOL = re.compile(
    r"(?:tools|function_declarations)[.\[](\d+)(?!\]\.function_decl)|function '([\w-]+)'"
)


class OfferedTools:
    """A prompt's tools as they are sent, and the way between their parameters' two names."""

    def __init__(self, tools: Sequence[ToolSpec], refused: set[str], *, plain_names: bool) -> None:
        self._originals = tools
        self.aliases: dict[str, dict[str, str]] = {}
        self.specs: list[ToolSpec] = []
        self.in_words: set[str] = set()
        """The digests of the schemas that are sent only in a description."""
        for tool in tools:
            if refused and (digest := _digest(tool)) in refused:
                self.in_words.add(digest)
                tool = _in_words(tool, tool.parameters, _ANY_OBJECT)
            elif not _NOT_AT_THE_ROOT.isdisjoint(tool.parameters):
                tool = _flattened(tool)
            self.specs.append(self._with_plain_names(tool) if plain_names else tool)

    def blamed_in(self, wording: str) -> str | None:
        """The digest of the tool whose schema a server has refused."""
        if not (_ABOUT_A_SCHEMA.search(wording) and (found := _WHICH_TOOL.search(wording))):
            return None
        for index, tool in enumerate(self._originals):
            if str(index) == found[1] or tool.name == found[2]:
                return _digest(tool)
        return None

    def as_sent(self, call: FunctionCall) -> FunctionCall:
        return _renamed(call, self.aliases.get(call.name, {}))

    def as_declared(self, call: FunctionCall) -> FunctionCall:
        return _renamed(call, {alias: name for name, alias in self.aliases.get(call.name, {}).items()})

    def _with_plain_names(self, tool: ToolSpec) -> ToolSpec:
        properties = _properties(tool.parameters)
        if all(map(_PLAIN_NAME.fullmatch, properties)):
            return tool
        aliases = self.aliases[tool.name] = {}
        for name in properties:
            if not _PLAIN_NAME.fullmatch(name):
                alias = stem = re.sub(r"[^a-zA-Z0-9_.-]", "_", name)[:58] or "_"
                number = 1
                while alias in properties or alias in aliases.values():
                    alias = f"{stem}_{(number := number + 1)}"
                aliases[name] = alias
        schema = {
            **tool.parameters,
            "properties": {aliases.get(name, name): one for name, one in properties.items()},
        }
        if required := _required(schema):
            schema["required"] = [aliases.get(name, name) for name in required]
        meanings = ", ".join(f"{alias} stands for {name}" for name, alias in aliases.items())
        return ToolSpec(
            tool.name,
            well_formed(f"{tool.description}\n\nAmong the parameters, {meanings}.".lstrip()),
            schema,
        )


def _digest(tool: ToolSpec) -> str:
    return hashlib.sha256(repr(tool.parameters).encode(errors="replace")).hexdigest()


def _in_words(tool: ToolSpec, rules: Mapping[str, Any], schema: Json) -> ToolSpec:
    written = exact_json.dumps(dict(rules))
    about = f"{tool.description}\n\nThe arguments must be valid under this schema: {written}"
    return replace(tool, description=well_formed(about.lstrip()), parameters=schema)


def _flattened(tool: ToolSpec) -> ToolSpec:
    """One object with the properties of every branch. The rules that it loses go into the description."""
    root = tool.parameters
    choices: dict[str, list[Any]] = {}
    for branch in _branches(root, root, set()):
        for name, one in _properties(branch).items():
            if one not in choices.setdefault(name, []):
                choices[name].append(one)
    properties = {name: some[0] if len(some) == 1 else {"anyOf": some} for name, some in choices.items()}
    schema = {name: value for name, value in root.items() if name not in _NOT_AT_THE_ROOT}
    schema |= {"properties": properties | _properties(root)}
    schema.setdefault("additionalProperties", True)  # A branch may have allowed more than it lists.
    return _in_words(tool, {name: value for name, value in root.items() if name in _NOT_AT_THE_ROOT}, schema)


def _branches(node: Any, root: Mapping[str, Any], seen: set[int]) -> Iterator[Mapping[str, Any]]:
    if not isinstance(node, Mapping) or id(node) in seen:
        return
    seen.add(id(node))
    yield node
    children = [one for name in _COMBINATORS if isinstance(node.get(name), list) for one in node[name]]
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        _, place, name = node["$ref"].split("/")
        children.append(root[place][name])
    for child in children:
        yield from _branches(child, root, seen)


def _properties(schema: Mapping[str, Any]) -> Json:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def _required(schema: Mapping[str, Any]) -> list[str]:
    found = schema.get("required")
    return [name for name in found if isinstance(name, str)] if isinstance(found, list) else []


def _renamed(call: FunctionCall, names: Mapping[str, str]) -> FunctionCall:
    if names:
        with suppress(ValueError, AttributeError, RecursionError):  # The model is told of malformed ones.
            arguments = {names.get(name, name): one for name, one in exact_json.loads(call.arguments).items()}
            return call.model_copy(update={"arguments": halves_escaped(exact_json.dumps(arguments))})
    return call
