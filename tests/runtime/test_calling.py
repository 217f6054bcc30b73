"""Slips in calling a runtime get an answer in Callboard's own words."""

import inspect

import pytest
from openai import AsyncOpenAI

from callboard import (
    Agent,
    BlockingConversation,
    BlockingRuntime,
    CallboardError,
    Conversation,
    InvalidInput,
    Runtime,
    Team,
    Waiting,
)
from callboard.requests import CountWaiting, ListTurns


def public_methods(kind):
    return {
        name: one for name, one in inspect.getmembers(kind, inspect.isroutine) if not name.startswith("_")
    }


def parameters(method):
    return [(one.name, one.kind, one.default) for one in inspect.signature(method).parameters.values()]


@pytest.mark.parametrize(("kind", "twin"), [(Runtime, BlockingRuntime), (Conversation, BlockingConversation)])
def test_every_public_method_has_a_blocking_twin_with_the_same_parameters(kind, twin):
    methods, twins = public_methods(kind), public_methods(twin)
    assert methods.keys() == twins.keys()
    for name, blocking in twins.items():
        assert parameters(blocking) == parameters(methods[name]), name
        assert getattr(blocking, "__wrapped__", methods[name]) is methods[name], name
        assert not (inspect.iscoroutinefunction(blocking) or inspect.isasyncgenfunction(blocking)), name
        gives_events = "AsyncGenerator" in str(inspect.signature(methods[name]).return_annotation)
        assert inspect.isgeneratorfunction(blocking) == gives_events, name


def test_a_blocking_program_can_follow_a_turn_ask_and_read_a_store(emulator, store):
    emulator.play = lambda request: "Hello."
    team = Team(Agent("a"), model=emulator.model())
    with BlockingRuntime(team, address="inline", store=store) as runtime:
        chat = runtime.conversation("c")
        turn = chat.post("Hi")
        assert list(chat.follow(turn))[-1].reply.text == "Hello."
        assert [(one.id, one.ending) for one in chat.ask(ListTurns())] == [(turn, "done")]
        assert runtime.ask(CountWaiting()) == runtime.waiting() == Waiting(0, 0, 0)
    with BlockingRuntime.open_store(team, store) as stored:
        assert [entry.text for entry in stored.conversation("c").transcript()] == ["Hi", "Hello."]
        with pytest.raises(CallboardError, match="needs a team that runs"):
            stored.conversation("c").send("More")
        with pytest.raises(CallboardError, match="needs a team that runs"):  # Its index may be behind.
            stored.conversations(search="Hi")


@pytest.mark.parametrize("method", ["conversation", "status"])
def test_a_blocking_runtime_that_was_not_entered_says_how_to(store, method):
    runtime = BlockingRuntime(Team(Agent("a"), model="m"), address="inline", store=store)
    with pytest.raises(CallboardError, match="`with BlockingRuntime"):
        getattr(runtime, method)()


async def test_load_takes_a_models_name(start, emulator, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", emulator.base_url)
    chat = (await start(Agent("a"), play=lambda _: "ok")).conversation()
    async with AsyncOpenAI(api_key="any") as client:
        response = await client.responses.create(model="m", input="old")
    await chat.load(previous_response_id=response.id, model="m")
    assert [entry.text for entry in await chat.transcript()] == ["old", "ok"]


@pytest.mark.parametrize("said", [{"text": "lost"}, {"message": "lost"}])
async def test_an_imported_answer_under_another_key_is_not_dropped(start, said):
    chat = (await start(Agent("a"))).conversation()
    with pytest.raises(InvalidInput, match="Message 1 of the history has no content"):
        await chat.load([{"role": "user", "content": "hi"}, {"role": "assistant", **said}])
