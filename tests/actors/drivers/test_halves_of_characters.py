"""Half of a surrogate pair in a model's value is refused, and a pair that two deltas share arrives whole."""

import json

import pytest
from pydantic import BaseModel

from callboard import Agent
from callboard.actors.drivers.encoded_arguments import decoded
from callboard.actors.tools.schema_parameters import SchemaParameters
from callboard.models.view import FunctionCall, ToolSpec
from callboard.testing import Answer, Call

every_api = pytest.mark.parametrize("mode", ["local", "chat", "messages"], indirect=True)
# As an escape in the value's own JSON, or only in that of the stream's event.
halves = pytest.mark.parametrize("half", ["\\ud83d", "\ud83d", "\ude00"], ids=ascii)
# The emulator cuts a delta after twelve characters.
SPLIT = '{"text":"ab\ud83d\ude00"}'


class Note(BaseModel):
    text: str


def arguments(text):
    return f'{{"text":"{text}"}}'


async def what_the_tool_got(start, mode, written):
    got = []

    def keep(text: str) -> str:
        got.append(text)
        return "kept"

    def play(request):
        return request.last.text if request.results else Answer(calls=[Call("keep", written)])

    runtime = await start(Agent("a", tools=[keep]), play=play, mode=mode)
    return got, (await runtime.conversation().send("go")).text


@every_api
@halves
async def test_arguments_with_a_half_are_refused(start, mode, half):
    got, told = await what_the_tool_got(start, mode, arguments(f"a{half}b"))
    assert not got and "half of a surrogate pair" in told


@every_api
async def test_arguments_with_a_split_pair_arrive_whole(start, mode):
    assert await what_the_tool_got(start, mode, SPLIT) == (["ab😀"], "kept")


async def test_a_backslash_before_a_half_does_not_make_text_of_it(start):
    got, told = await what_the_tool_got(start, {}, arguments("\\\ud83d"))
    assert not got and "invalid arguments" in told


@every_api
@halves
async def test_a_typed_answer_with_a_half_is_sent_back(start, emulator, mode, half):
    answers = iter([arguments(f"a{half}b"), SPLIT])
    runtime = await start(Agent("a", output=Note), play=lambda _: next(answers), mode=mode)
    assert (await runtime.conversation().send("go")).output == Note(text="ab😀")
    assert "half of a surrogate pair" in emulator.requests[-1].last.text


@every_api
async def test_prose_beside_a_typed_agents_call_is_still_prose(start, mode):
    def look() -> str:
        return ""

    answers = iter([Answer("a\ud83d", calls=[Call("look", "{}")]), SPLIT])
    runtime = await start(Agent("a", output=Note, tools=[look]), play=lambda _: next(answers), mode=mode)
    await (chat := runtime.conversation()).send("go")
    assert (await chat.transcript())[1].text == "a\ufffd"


@pytest.mark.parametrize("written", [r'{"a": ["\ud83d"]}', r'{"\uDE00": 1}'])
def test_a_tool_with_a_schema_refuses_a_half(written):
    with pytest.raises(ValueError, match="half of a surrogate pair"):
        SchemaParameters({"type": "object"}).parse(written)


def test_a_tool_with_a_schema_takes_a_pair_and_an_escaped_backslash():
    assert SchemaParameters({"type": "object"}).parse(r'{"a": "\ud83d\ude00\\ud83d"}') == {"a": "😀\\ud83d"}


def test_decoding_arguments_that_were_encoded_twice_keeps_a_half():
    spec = ToolSpec("keep", "", {"properties": {"texts": {"type": "array"}}})
    call = FunctionCall(id="1", name="keep", arguments=json.dumps({"texts": json.dumps(["\ud83d"])}))
    assert decoded(call, [spec]).arguments == r'{"texts": ["\ud83d"]}'
