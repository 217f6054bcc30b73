"""The parts of a request that the two APIs have in common."""

import re

from callboard.models.schemas import for_the_wire
from callboard.models.transport.encoding import Json, dump
from callboard.models.vendors import Vendor
from callboard.models.view import Prompt, ToolSpec
from callboard.team.model import Model

_NEED_TOOLS = ("tool_choice", "parallel_tool_calls", "max_tool_calls")


def function_of(tool: ToolSpec) -> Json:
    parameters, strict = for_the_wire(tool.parameters)
    return {"name": tool.name, "description": tool.description, "parameters": parameters, "strict": strict}


def instructions_and_format(model: Model, prompt: Prompt, vendor: Vendor) -> tuple[str, Json | None]:
    """An output's schema goes to a server that enforces it, and otherwise to the model."""
    if prompt.output is None:
        return prompt.instructions, None
    schema, strict = for_the_wire(prompt.output.schema)
    if vendor.enforces_schema == "always" or (
        vendor.enforces_schema == "in_chat_without_tools" and model.api == "chat" and not prompt.tools
    ):
        name = re.sub(r"[^a-zA-Z0-9_-]", "_", prompt.output.name)[:64] or "output"
        return prompt.instructions, {"name": name, "schema": schema, "strict": strict}
    demand = f"Give your final answer as JSON alone, valid under this schema: {dump(schema).decode()}"
    return f"{prompt.instructions}\n\n{demand}".lstrip(), None


def finished(body: Json, tools: list[Json], vendor: Vendor) -> Json:
    """The body with its tools, and without the fields that the server would refuse."""
    if tools:
        body["tools"] = tools
    for name in (*vendor.unsupported_fields, *(() if tools else _NEED_TOOLS)):
        body.pop(name, None)
    return body
