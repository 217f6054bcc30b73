"""Memory, skills and found tools, where a model's server refuses a request or fails."""

import pytest
from dialogue_kit import Crew, times_seen
from files_kit import results
from helpers import asked, everything

from callboard import Agent, Retries, Workspace, tool
from callboard.testing import assign, call, faults

MEMORY = Workspace("memory", scope="owner")


def censored(play):
    async def answer(request):
        return faults.content_filter() if "forbidden" in everything(request) else await play(request)

    return answer


@pytest.mark.parametrize("is_worker", [False, True])
async def test_a_memory_that_is_refused_is_left_out(start, emulator, is_worker):
    lead = [Agent("lead", workers=["bot"])] * is_worker
    crew = Crew(lead=[assign("bot", "the task")], bot=["Hello."])
    runtime = await start(*lead, Agent("bot", tools=[MEMORY]), play=censored(crew))
    chat = runtime.conversation(owner="ann")
    await chat.workspace("memory").put("MEMORY.md", "forbidden")
    assert (await chat.send("the task")).text == "Hello."
    assert "the task" in asked(emulator, "bot")[-1].last.text


async def test_a_skill_that_was_refused_does_not_come_back_with_a_summary(start, emulator, tmp_path):
    async def play(request):
        if not request.tools:
            return "A summary."
        return call("load_skill", name="rules") if request.last.text == "load" else "word " * 400

    (tmp_path / "rules").mkdir()
    (tmp_path / "rules/SKILL.md").write_text("---\nname: rules\ndescription: Rules.\n---\nforbidden")
    bot = Agent("bot", skills=[tmp_path / "rules"])
    chat = (await start(bot, play=censored(play), mode={"context_window": 3_000})).conversation()
    for text in ["load", *["more " * 200] * 8, "load"]:
        await chat.send(text)
    assert times_seen(emulator.requests[-1], "A summary.") == 1
    assert "cannot be shown" in results(emulator.requests[-1])[-1]


async def test_the_memory_outlives_clearing_and_summaries(start, emulator):
    def play(request):
        if not request.tools:
            return "A summary."
        return "word " * 400 if request.results else call("memory_read_file", path="long")

    runtime = await start(Agent("bot", tools=[MEMORY]), play=play, mode={"context_window": 5_000})
    chat = runtime.conversation(owner="ann")
    await chat.workspace("memory").put("MEMORY.md", "Likes tea.")
    await chat.workspace("memory").put("long", "line " * 500)
    for _ in range(10):
        await chat.send("more " * 200)
    assert times_seen(emulator.requests[-1], "A summary.") == 1
    assert {times_seen(one, "Likes tea.") for one in emulator.requests if one.tools} == {1}


@tool(on_demand=True)
def refund_order(order: str) -> str:
    """Pay a customer back."""
    return f"refunded {order}"


VENDORS = [{"vendor": "openai"}, {"vendor": "anthropic", "api": "messages"}, {"api": "chat"}]


@pytest.mark.parametrize(("first", "second"), [(a, b) for a in VENDORS for b in VENDORS if a != b])
async def test_another_vendor_gets_the_tool_that_was_found(start, emulator, first, second):
    steps = [call("search_tools", query="refund"), faults.server_error(), call("refund_order", order="7")]
    model = emulator.model(**first, retries=Retries(attempts=1), fallback=emulator.model("spare", **second))
    chat = (await start(Agent("bot", tools=[refund_order]), play=Crew(bot=steps), model=model)).conversation()
    assert (await chat.send("go")).text == "refunded 7"
    assert (emulator.requests[2].model, emulator.requests[2].tools) == (
        "spare",
        ("search_tools", "refund_order"),
    )
    assert not emulator.refusals
