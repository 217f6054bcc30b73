"""A view that does not fit the model's window."""

import pytest
from helpers import asked, collect

from callboard import Agent, TurnFailed, tool
from callboard.testing import Answer, Emulator, assign, call, script, transfer

LOG = "".join(f"line {number}: all is well\n" for number in range(10_000))


def read_log() -> str:
    return LOG


def lookup() -> str:
    return "Paid. " * 200


def warnings(events):
    return [event.outcome for event in events if event.type == "warning"]


@pytest.mark.parametrize("declared", [None, 8_000], ids=["window unknown", "window declared"])
async def test_a_result_larger_than_the_window_is_clipped_for_the_model_alone(start, mode, declared):
    play = script(a=[[call("read_log"), call("lookup")], "All is well.", "Bye."])
    with Emulator(play, context_window=8_000) as server:
        team = {"model": server.model(context_window=declared, **mode)}
        agent = Agent("a", tools=[tool(read_log, max_result=len(LOG)), lookup])
        events = await collect((await start(agent, **team)).conversation("c").stream("Read the log"))
        refusals = len(server.refusals)
        await (await start(agent, **team)).conversation("c").send("Thanks")
    assert (events[-1].reply.text, warnings(events)) == ("All is well.", ["clipped"])
    assert LOG in [event.text for event in events if event.type == "tool_result"]
    clipped, short = server.requests[-1].texts("result")
    assert clipped.startswith(LOG[:5_000]) and clipped.endswith(LOG[-5_000:]) and short == lookup()
    assert f"of {len(LOG):,} characters are left out" in clipped
    assert len(server.refusals) == refusals == (0 if declared else 3)


async def test_a_worker_with_a_larger_window_is_still_given_the_whole_result(start, emulator):
    play = script(a=[call("read_log"), assign("w", "Read it"), "Done."], w=["Read."])
    with Emulator(play, context_window=8_000) as small:
        lead = Agent("a", tools=[tool(read_log, share=True)], workers=["w"], model=small.model())
        worker = Agent("w", model=emulator.model(context_window=1_000_000))
        await (await start(lead, worker, play=play)).conversation().send("Go")
    assert LOG in asked(emulator, "w")[0].texts()[1]


async def test_a_shared_result_is_clipped_for_the_agent_that_it_does_not_fit(start):
    play = script(a=[[call("read_log"), transfer("b")]])
    with Emulator(lambda request: "Read.", context_window=8_000) as small:
        first = Agent("a", tools=[tool(read_log, share=True)], handoffs=["b"])
        chat = (await start(first, Agent("b", model=small.model()), play=play)).conversation()
        assert (await chat.send("Go")).text == "Read."
    assert any("characters are left out" in text for request in small.requests for text in request.texts())


@pytest.mark.parametrize(
    "text", ["some ordinary words " * 500, "请帮我查一下订单" * 1000], ids=["English", "Chinese"]
)
@pytest.mark.parametrize("vendor", [None, "ollama"])
async def test_a_prompt_that_the_server_cuts_is_summarised_and_asked_again(start, text, vendor):
    def play(request):
        return "The order is A-17." if "A-17" in "".join(request.texts()) else "There is no order."

    with Emulator(play, vendor="ollama", context_window=3_000) as server:
        chat = (await start(Agent("a"), model=server.model(vendor=vendor))).conversation()
        await chat.load([{"role": "user", "content": one} for one in ("A-17", *[text[:4_000]] * 12)])
        events = await collect(chat.stream("Which order?"))
    assert events[-1].reply.text == "The order is A-17."
    assert [event.text for event in events if event.type == "message"] == ["The order is A-17."]


async def test_ollamas_first_small_cut_is_noticed_by_the_count_of_the_prompt_before(start):
    def play(request):
        return "A-17" if "A-17" in "".join(request.texts()) else "Lost."

    with Emulator(play, vendor="ollama", context_window=1_000) as server:
        chat = (await start(Agent("a"), model=server.model(vendor="ollama", api="chat"))).conversation()
        answers = [(await chat.send(text)).text for text in ("A-17", *["some ordinary words " * 30] * 12)]
    assert set(answers) == {"A-17"}


async def test_a_message_that_the_server_would_cut_by_itself_fails_with_the_remedy(start):
    counted = Answer("I saw a part.", usage={"input_tokens": 2_048})
    chat = (await start(Agent("a"), play=lambda request: counted)).conversation()
    with pytest.raises(TurnFailed, match="OLLAMA_CONTEXT_LENGTH") as failure:
        await chat.send("some ordinary words " * 3_000)
    assert failure.value.code == "overflow"


async def test_long_runs_of_spaces_are_no_sign_of_cutting(start):
    from_a_real_tokenizer = Answer("ok", usage={"input_tokens": 900})
    chat = (await start(Agent("a"), play=lambda request: from_a_real_tokenizer)).conversation()
    assert warnings(await collect(chat.stream(f"cell{' ' * 60}" * 400))) == []
