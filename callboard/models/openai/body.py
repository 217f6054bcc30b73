"""The parts of a request that OpenAI's two APIs have in common."""

from callboard.models.request import ModelRequest
from callboard.models.schemas import for_the_wire
from callboard.models.transport.encoding import Json
from callboard.models.view import ToolSpec
from callboard.team.names import tool_name


def function_of(tool: ToolSpec) -> Json:
    parameters, strict = for_the_wire(tool.parameters)
    return {"name": tool.name, "description": tool.description, "parameters": parameters, "strict": strict}


def instructions_and_format(request: ModelRequest) -> tuple[str, Json | None]:
    """An output's schema goes to a server that enforces it, and otherwise to the model."""
    output = request.prompt.output
    if output is None or not request.enforces_schema:
        return request.instructions(with_schema=True), None
    schema, strict = for_the_wire(output.schema)
    return request.prompt.instructions, {
        "name": tool_name("", output.name),
        "schema": schema,
        "strict": strict,
    }
