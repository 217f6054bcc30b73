"""One request to a model, before an API gives it its shape."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from callboard.models.rendering import Message, Rendering
from callboard.models.schemas import for_the_wire
from callboard.models.tool_schemas import OfferedTools
from callboard.models.transport.encoding import Json, Written, dump
from callboard.models.vendors import Vendor
from callboard.models.view import Cursor, Prompt, ToolSpec, View
from callboard.team.model import Model

_NEED_TOOLS = ("tool_choice", "parallel_tool_calls", "max_tool_calls")


def with_demand(instructions: str, demand: str) -> str:
    return f"{instructions}\n\n{demand}".lstrip() if demand else instructions


@dataclass(slots=True)
class ModelRequest:
    model: Model
    vendor: Vendor
    prompt: Prompt
    view: View
    """What the server lacks of the prompt's."""
    history: Rendering
    state: Json
    """The fields that say who keeps the history."""
    cursor: Cursor | None
    """The server-held history that the messages continue."""
    tools: OfferedTools
    schema_demand: str = ""
    """Set once the body is made, if that put the output's schema into the instructions."""

    @property
    def enforces_schema(self) -> bool:
        """Whether the server can be given an output's schema, and still let the model call its tools."""
        has_tools = self.prompt.tools or self.prompt.hosted_tools
        return self.model.api in self.vendor.schema_apis and (
            self.vendor.schema_beside_tools or not has_tools
        )

    @property
    def loads_tools(self) -> bool:
        """Whether the tools that a search finds go into the history, and not ahead of it."""
        is_searched = self.prompt.found is not None and bool(self.prompt.tools)
        return is_searched and self.model.api in self.vendor.loads_tools_in

    @property
    def loaded(self) -> dict[str, ToolSpec]:
        found = self.prompt.found if self.loads_tools else None
        return {tool.name: tool for tool in self.tools.specs if tool.name in found} if found else {}

    def instructions(self, *, with_schema: bool) -> str:
        if not (with_schema and self.prompt.output):
            return self.prompt.instructions
        schema = dump(for_the_wire(self.prompt.output.schema)[0]).decode()
        self.schema_demand = f"Give your final answer as JSON alone, valid under this schema: {schema}"
        return with_demand(self.prompt.instructions, self.schema_demand)

    def as_sent(self, messages: list[Message]) -> list[Message]:
        if not self.tools.aliases:
            return messages
        return [replace(one, calls=tuple(map(self.tools.as_sent, one.calls))) for one in messages]

    @property
    def encoding(self) -> object:
        """All that an API may look at when it encodes a message."""
        return self.model.name, self.tools.aliases, self.loaded

    def items(self, encode: Callable[[list[Message]], list[Json]]) -> list[Json | Written]:
        """The messages in an API's form. Those that have settled are encoded only once."""
        rest: list[Json | Written] = [*encode(self.as_sent(self.history.rest))]
        if not self.history.settled:
            return rest
        return [
            self.history.fold(
                self.encoding, Written, lambda done, more: done.add(encode(self.as_sent(more)))
            ),
            *rest,
        ]

    def finished(self, body: Json, tools: list[Json]) -> Json:
        """The body with its tools, and without the fields that the server would refuse."""
        if tools := tools + [dict(tool) for tool in self.prompt.hosted_tools]:
            body["tools"] = tools
        for name in (*self.vendor.unsupported_fields, *(() if tools else _NEED_TOOLS)):
            body.pop(name, None)
        return body
