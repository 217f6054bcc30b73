"""What OpenAI's two APIs have in common: parts of a request, and citations."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from callboard.messages.transcript import Citation
from callboard.messages.values import well_formed_json
from callboard.models.request import ModelRequest
from callboard.models.schemas import for_the_wire
from callboard.models.transport.encoding import Json
from callboard.models.view import ToolSpec
from callboard.team.names import tool_name

_KINDS = ("file_citation", "container_file_citation", "file_path", "url_citation")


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


def citations_from(annotations: Iterable[Mapping[str, Any]] | None, offset: int = 0) -> Iterator[Citation]:
    """`offset` is where the annotated part begins in the whole text. Unknown kinds are passed over."""
    for annotation in annotations or ():
        if (kind := annotation.get("type")) not in _KINDS:
            continue
        # Chat Completions nests the fields under the kind's name.
        fields = well_formed_json(dict(annotation.get(kind) or annotation))
        start, end = (
            fields.get("index") if fields.get(name) is None else fields[name]
            for name in ("start_index", "end_index")
        )
        yield Citation(
            kind=kind,
            start=None if start is None else start + offset,
            end=None if end is None else end + offset,
            **{name: fields.get(name) for name in ("file_id", "container_id", "filename", "url", "title")},
        )
