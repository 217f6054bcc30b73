"""Slips in calling a runtime get an answer in Callboard's own words."""

import pytest
from openai import AsyncOpenAI

from callboard import Agent, BlockingRuntime, CallboardError, InvalidInput, Team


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
