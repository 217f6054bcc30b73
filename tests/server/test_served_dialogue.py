"""Supervised workers and long runs on each protocol, and in the console."""

import asyncio

import pytest
from console_kit import check_accessibility
from dialogue_kit import Crew, Held, ask, check, message, times_seen
from helpers import asked
from later_kit import at_rest, events_of
from playwright.async_api import expect
from server_kit import CLIENT, STAFF, events_in, with_tokens
from test_agui import THREAD, official_client, only

from callboard import Agent, Context, InvalidInput, Limits, Worker
from callboard.server import Access
from callboard.testing import Answer, assign, call

HI = [{"id": "m", "role": "user", "content": "hi"}]
LOG = "".join(f"{at:08}é," for at in range(0, 1_300_000, 10))


async def build(ctx: Context) -> str:
    ctx.progress("half built")
    await asyncio.sleep(0.3)
    return "built"


def members(**edge):
    return Agent("lead", workers=[Worker("coder", supervise=True, **edge)]), Agent("coder", tools=[build])


def thinking(text="", *calls):
    return Answer(text, calls=calls, reasoning="PRIVATE thought", chunk_delay=0.02)


def dialogue(request):
    """A question, its answer, a send-back and a check, each with a word that no client may see."""
    replies = {
        "lead": [
            thinking("", assign("coder", "fix")),
            message("coder-1", "PRIVATE answer"),
            message("coder-1", "PRIVATE send-back"),
            check("coder-1"),
            thinking("All done."),
        ],
        "coder": [thinking("", call("build")), ask("PRIVATE question"), "fixed", "fixed again"],
    }
    return replies[request.agent][len(request.texts("call", "assistant"))]


@pytest.mark.parametrize("show_tools", [False, True])
@pytest.mark.slow
async def test_no_protocol_shows_a_client_reasoning_or_dialogue(serve, show_tools):
    served = await serve(*members(), play=dialogue, access=with_tokens(show_tools=show_tools))
    chat = await served.new_chat(CLIENT)
    answers = [
        await served.post("/ag-ui", CLIENT, threadId=THREAD, runId="r", messages=HI),
        await served.post(f"{chat}/messages", CLIENT, text="hi", stream=True),
        await served.post("/v1/responses", CLIENT, model="desk", input="hi", stream=True),
        await served.post("/v1/chat/completions", CLIENT, model="desk", messages=HI, stream=True),
        *[await served.get(f"{chat}{part}", CLIENT) for part in ("/events", "/transcript")],
    ]
    assert [answer.url.path for answer in answers if "PRIVATE" in answer.text] == []
    assert all("done." in answer.text for answer in answers)
    assert ("half built" in answers[1].text) == show_tools

    own = await served.post(f"{await served.new_chat(STAFF)}/messages", STAFF, text="hi", stream=True)
    for words in ("question", "answer", "send-back"):
        assert f"PRIVATE {words}" in own.text
    assert {"reasoning", "progress"} <= {event["type"] for event in events_in(own)}


async def test_a_client_is_not_shown_the_dialogue_with_a_background_worker(serve):
    step = Held(ask("PRIVATE question"))
    crew = Crew(lead=[assign("coder", "fix"), "Started."], coder=[step, ask("PRIVATE question"), "fixed"])
    served = await serve(*members(background=True), play=crew, access=with_tokens(show_tools=True))
    path = await served.new_chat(CLIENT)
    await served.post(f"{path}/messages", CLIENT, text="go")
    await step.asked()
    await served.post(f"{path}/assignments/coder-1/tell", STAFF, text="PRIVATE correction")
    crew.add("lead", call("list_background_work"), message("coder-1", "PRIVATE answer"), "Sent.", "Done.")
    step.release()
    await at_rest(served.runtime.conversation(path.rpartition("/")[2]))
    shown, whole = [(await served.get(f"{path}/events", token)).text for token in (CLIENT, STAFF)]
    assert "PRIVATE" not in shown and '"outcome":"asked"' in shown
    assert all(f"PRIVATE {words}" in whole for words in ("correction", "question", "answer"))


async def test_a_client_is_shown_the_teams_own_tool_that_has_the_name_of_a_built_in_one(serve):
    def check_worker(worker: str) -> str:
        return "On shift."

    crew = Crew(desk=[check("ann"), "ok"])
    served = await serve(Agent("desk", tools=[check_worker]), play=crew, access=with_tokens(show_tools=True))
    answer = await served.post(f"{await served.new_chat(CLIENT)}/messages", CLIENT, text="go", stream=True)
    shown = [one["type"] for one in events_in(answer) if one.get("tool") == "check_worker"]
    assert shown == ["tool_call", "tool_result"]


async def test_a_client_is_not_shown_a_long_question_as_its_lead_reads_it(serve):
    crew = Crew(
        lead=[assign("coder", "fix"), call("read_result", id="result-1"), "ok"],
        coder=[ask("PRIVATE " * 20_000)],
    )
    served = await serve(*members(), play=crew, access=with_tokens(show_tools=True))
    chat = await served.new_chat(CLIENT)
    await served.post(f"{chat}/messages", CLIENT, text="go")
    shown, whole = [(await served.get(f"{chat}/events", token)).text for token in (CLIENT, STAFF)]
    assert "PRIVATE" not in shown and "[result-1, " in whole


async def test_reasoning_is_no_part_of_the_answer_on_v1(serve):
    served = await serve(Agent("lead"), play=lambda _: thinking("Hello there."))
    chunks = await served.openai().chat.completions.create(model="desk", messages=HI, stream=True)
    assert "".join([one.choices[0].delta.content or "" async for one in chunks]) == "Hello there."


async def test_staff_correct_a_worker_under_their_name(serve, emulator):
    step = Held(call("build"))
    crew = Crew(lead=[assign("coder", "fix")], coder=[step, "fixed"])
    served = await serve(*members(), play=crew, access=Access(staff_tokens={"ada": STAFF}))
    chat, path = served.runtime.conversation("job"), "/api/conversations/job"
    await chat.post("go")
    await step.asked()

    async def tell(worker, text):
        return await served.post(f"{path}/assignments/{worker}/tell", STAFF, text=text)

    told = await tell("coder-1", "use tabs")
    refused = [await tell("coder-2", "hi"), await tell("coder-1", " ")]
    step.release()
    await chat.wait()
    refused.append(await tell("coder-1", "too late"))
    assert [one.status_code for one in (told, *refused)] == [202, 404, 400, 409]
    assert times_seen(asked(emulator, "coder")[-1], "use tabs") == 1
    assert [one.by for one in await events_of(chat, "correction")] == ["ada"]
    assert (await served.get(f"{path}/deliveries/{told.json()['id']}", STAFF)).json()["text"] == "use tabs"


async def test_a_large_result_is_read_in_pages(serve):
    def run_tests() -> str:
        return LOG

    served = await serve(Agent("coder", tools=[run_tests]), play=Crew(coder=[call("run_tests"), "done"]))
    chat = served.runtime.conversation("job")
    await chat.send("go")
    (event,) = await events_of(chat, "tool_result")
    path, pages, offset = f"/api/conversations/job/results/{event.call}", [], 0
    while offset is not None:
        page = (await served.get(path, params={"offset": offset, "limit": 130_000})).json()
        pages, offset = [*pages, page["text"]], page["next_offset"]
    assert len(pages) == 10 and "".join(pages) == LOG
    assert (await served.get(path, params={"offset": 10**30})).json() == {"text": "", "next_offset": None}
    for wrong in ({"offset": -1}, {"limit": 0}, {"limit": 1_000_001}):
        assert (await served.get(path, params=wrong)).status_code == 400
    assert (await served.get(f"{path}x")).status_code == 404
    with pytest.raises(InvalidInput, match="offset"):
        await chat.result(event.call, offset=-1)


async def test_on_agui_a_question_is_no_error(serve):
    step = Held(call("build"))
    crew = Crew(
        lead=[assign("coder", "fix"), message("coder-1", "tabs")], coder=[step, ask("tabs?"), "fixed"]
    )
    served = await serve(*members(), play=crew)
    async with official_client(served, STAFF) as run:
        running = asyncio.create_task(run(say="go"))
        await step.asked()
        (summary,) = await served.runtime.conversations()
        await served.runtime.conversation(summary.id).tell("coder-1", "be brief", by="ada")
        step.release()
        events, _ = await running
    assert [one["type"] for one in events if one["type"].startswith("SUBAGENT")] == [
        "SUBAGENT_STARTED",
        "SUBAGENT_FINISHED",
    ] * 2
    assert [(one["name"], one["value"]) for one in events if one["type"] == "CUSTOM"] == [
        ("correction", {"agent": "coder", "from": "ada", "text": "be brief"}),
        ("question", {"agent": "coder", "text": "tabs?"}),
    ]
    assert only(events, "RUN_FINISHED")["outcome"]["type"] == "success"


@pytest.mark.slow
async def test_the_console_shows_a_correction_a_clearing_and_a_question(serve, page):
    def read() -> str:
        return "line\n" * 600

    step = Held(thinking("", call("build")))
    crew = Crew(lead=[assign("coder", "fix"), "Well?"], coder=[step, *[call("read")] * 10, ask("tabs?")])
    lead, coder = members()[0], Agent("coder", tools=[build, read])
    served = await serve(
        lead, coder, play=crew, mode={"context_window": 8_000}, limits=Limits(model_calls=30)
    )
    chat = served.runtime.conversation("job")
    await chat.post("go")
    await page.goto(f"{served.url}/#/c/job")
    await expect(page.locator("#assignment-tree")).to_contain_text("coder-1")
    await chat.tell("coder-1", "<b>be brief</b>", by="ada")
    step.release()
    await expect(page.locator("#assignment-filters button")).to_have_text(["1 asked"])
    await expect(page.locator("#assignment-tree")).to_contain_text("tabs?")
    await expect(page.locator(".worker .note p")).to_have_text(["Note from ada: <b>be brief</b>"])
    await expect(page.locator(".worker .divider").first).to_contain_text("older results")
    await expect(page.locator("#assignment-tree footer .badge").first).to_contain_text("cleared")
    await expect(page.locator("#messages")).not_to_contain_text("PRIVATE")
    await check_accessibility(page)
    await page.locator('#timeline [data-kind="correction"]', has_text="ada → coder").click()
    await expect(page.locator("dialog pre")).to_have_text("<b>be brief</b>")
