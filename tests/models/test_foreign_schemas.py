"""No tool's schema may fail a request, whoever wrote it."""

import pytest
from model_kit import LOOKUP, every_api, in_order, user
from pydantic import create_model

from callboard.models.view import ModelError, OutputSpec, ToolSpec
from callboard.testing import faults
from callboard.testing.answers import Call

TEXT = {"type": "string"}


def sent_tool(request):
    tool = request.body["tools"][-1]
    tool = tool.get("function", tool)
    return tool["description"], tool.get("parameters") or tool["input_schema"]


@every_api
@pytest.mark.parametrize("keyword", ["anyOf", "oneOf", "allOf"])
async def test_branches_at_the_root_become_one_object(emulate, talk, api, keyword):
    branches = [{"properties": {"id": TEXT}, "required": ["id"]}, {"$ref": "#/$defs/link"}]
    schema = {"type": "object", keyword: branches, "$defs": {"link": {"properties": {"url": TEXT}}}}
    server = emulate()
    await talk(server, api=api).say(tools=[ToolSpec("fetch", "Fetch it.", schema)])
    about, sent = sent_tool(server.requests[0])
    assert sent["properties"] == {"id": TEXT, "url": TEXT} and "required" not in sent
    assert keyword in about and not server.refusals


async def test_odd_parameter_names_are_replaced_only_on_the_wire(emulate, talk):
    names = ["page[size]", "page_size_", "StartTime<", "StartTime>"]
    schema = {"type": "object", "properties": dict.fromkeys(names, TEXT), "required": names[:1]}
    given = '{"page_size__2": "a", "page_size_": "b", "StartTime__2": 1.10}'
    server = emulate(in_order(Call("list", given), "Done."))
    session = talk(server, api="messages")
    await session.say(tools=[ToolSpec("list", "", schema)])
    assert session.view[1].calls[0].arguments == '{"page[size]": "a", "page_size_": "b", "StartTime>": 1.10}'
    about, sent = sent_tool(server.requests[1])
    assert sent["required"] == ["page_size__2"] and "StartTime__2 stands for StartTime>" in about
    assert "page_size__2" in server.requests[1].texts("call")[0] and not server.refusals


@every_api
@pytest.mark.parametrize(
    "complaint",
    [
        "tools.1.custom.input_schema: JSON schema is invalid.",
        "Invalid schema for function 'tag': array schema missing items.",
        "GenerateContentRequest.tools[0].function_declarations[1].parameters.properties[tags].items: missing",
    ],
)
async def test_a_schema_that_is_refused_goes_into_the_description(emulate, talk, api, complaint):
    def play(request):
        return faults.HttpError(400, complaint) if sent_tool(request)[1]["properties"] else "Fine."

    tools = [LOOKUP, ToolSpec("tag", "", {"type": "object", "properties": {"tags": {"type": "array"}}})]
    session = talk(server := emulate(play), api=api)
    for _ in range(2):
        await session.say(tools=tools)
    assert len(server.requests) == 3 and '"tags"' in sent_tool(server.requests[-1])[0]


def form(fields):
    model = create_model("Form", **{f"field_{n}": (str | None, ...) for n in range(fields)})
    return OutputSpec("Form", model.model_json_schema())


@pytest.mark.parametrize("fields", [16, 17])
async def test_an_answer_with_too_many_unions_for_anthropic_is_asked_for_in_words(emulate, talk, fields):
    server = emulate()
    await talk(server, api="messages", vendor="anthropic").say(output=form(fields))
    assert ("field_0" in server.requests[0].instructions) == (fields == 17) and not server.refusals


@pytest.mark.parametrize("helps", [True, False])
async def test_an_answers_schema_is_dropped_for_good_only_if_that_helps(emulate, talk, helps):
    def play(request):
        is_fine = helps and "field_0" in request.instructions
        return "{}" if is_fine else faults.HttpError(400, "Schema zu verschachtelt.")

    session = talk(server := emulate(play), vendor="openai")
    if helps:
        await session.say(output=form(1))
    else:
        with pytest.raises(ModelError, match="verschachtelt"):
            await session.say(output=form(1))
    server.play = lambda _: "{}"
    await session.step(user("Again"), output=form(1))
    assert ["field_0" in request.instructions for request in server.requests] == [False, True, helps]
