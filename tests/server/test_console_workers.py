"""Workers, their results and model calls, files and timers, in Chromium."""

import asyncio
import re
from pathlib import Path

import pytest
from a2a_kit import running_peer
from console_kit import button, check_accessibility, say
from dialogue_kit import Crew, Held, ask, message
from later_kit import at_rest
from playwright.async_api import expect
from pydantic import BaseModel
from test_console import PIXEL

from callboard import Agent, Context, Handoff, Limits, Remote, Worker, Workspace, filters, tool
from callboard.testing import assign, call, transfer

pytestmark = pytest.mark.slow

LOG = "".join(f"line {n:06}\n" for n in range(30_000))
SCRIPT = "<script>document.title = 'ran'</script>"


async def test_a_workers_progress_a_correction_and_its_whole_thread(serve, page, emulator):
    built = asyncio.Event()

    async def build(ctx: Context) -> str:
        while not built.is_set():
            ctx.progress("half built")
            await asyncio.sleep(0.1)
        return LOG

    crew = Crew(
        lead=[assign("coder", "fix it"), message("coder-1", "tabs"), message("coder-1", "now test"), "Done."],
        coder=[call("build"), ask("tabs or spaces?"), "fixed", "tested"],
    )
    lead = Agent("lead", workers=[Worker("coder", supervise=True)])
    served = await serve(lead, Agent("coder", tools=[build]), play=crew)
    await served.runtime.conversation("c").post("go")
    await page.goto(f"{served.url}/#/c/c")
    row = page.locator("#assignment-tree li").first
    await expect(row).to_contain_text(
        re.compile(r"coder-1fix itrunningbuild: half built1 step · .*\d\d:\d\d")
    )
    await button(row, "Thread").click()
    await page.get_by_label("Correction").fill("<b>be brief</b>")
    await check_accessibility(page)
    await button(page, "Send the correction").click()
    thread = page.locator("dialog .thread li")
    await expect(thread).to_have_count(2)
    built.set()
    kinds = ["Task", "Correction", "Question", "Answer", "Result", "Follow-up", "Result"]
    await expect(thread.locator("strong")).to_have_text(kinds)
    words = ["fix it", "<b>be brief</b>", "tabs or spaces?", "tabs", "fixed", "now test", "tested"]
    await expect(thread.locator("p, pre")).to_have_text(words)
    await expect(page.get_by_label("Correction")).to_have_count(0)
    assert any("<b>be brief</b>" in text for one in emulator.requests for text in one.texts("user"))

    await button(page.locator("dialog"), "Model calls").click()
    await expect(page.locator(".model-calls .task")).to_have_text(["now test", "tabs", "fix it", "fix it"])
    await page.keyboard.press("Escape")
    await expect(page.locator('#timeline [data-kind="return"]').first).to_contain_text("coder-1 → leadfix it")

    await page.locator(".worker > summary").first.click()
    await page.locator(".worker .step summary", has_text="build").click()
    await button(page, "Read the whole result").click()
    await button(page, "Next").click()
    await expect(page.locator("dialog")).to_contain_text("Characters 20,001 to 40,000")
    assert await page.locator("dialog pre").text_content() == LOG[20_000:40_000]
    await check_accessibility(page)


class Verdict(BaseModel):
    is_paid: bool


async def test_an_answer_and_a_tool_call_lead_to_their_own_model_calls(serve, page):
    look = tool(lambda n: f"saw {n}", name="look")
    crew = Crew(clerk=[*(call("look", n=n) for n in range(60)), '{"is_paid": true}'])
    served = await serve(
        Agent("clerk", tools=[look], output=Verdict), play=crew, limits=Limits(model_calls=70)
    )
    await served.runtime.conversation("c").send("Is it paid?")
    await page.goto(f"{served.url}/#/c/c")
    await button(page.locator(".by-agent"), "Model call").click()
    shown = page.locator(".model-call")
    await expect(shown.locator(".line")).to_have_text(re.compile(r"61\.clerkIs it paid\?\d\d:\d\d:\d\d"))
    await expect(shown.locator("section", has_text="Output schema")).to_contain_text('"is_paid"')
    await check_accessibility(page)
    await page.keyboard.press("Escape")

    step = page.locator(".step", has_text="look(n=57)")
    await step.locator("summary").click()
    await button(step, "Model call").click()
    await expect(shown.locator("section").first).to_contain_text(re.compile(r'Response.*"n": ?57'))
    await button(page, "Earlier").click()
    await expect(shown.locator(".line")).to_contain_text("57.")
    await button(page, "All 61 calls").click()
    await expect(page.locator(".model-calls li").first).to_contain_text("61.")


async def test_background_work_in_the_list_the_notes_the_envelopes_and_the_tokens(serve, page):
    report = Held("## Findings\n\n- **none**\nat all")
    export = tool(lambda: "exported", name="export", background=True)
    crew = Crew(
        triage=[call("export"), "Begun.", "Noted.", assign("auditor", "audit"), "Asked.", "Read."],
        auditor=[report],
    )
    triage = Agent("triage", tools=[export], workers=[Worker("auditor", background=True)])
    served = await serve(triage, Agent("auditor"), play=crew)
    chat = served.runtime.conversation("c")
    await chat.send("export")
    await at_rest(chat)
    await chat.send("audit")
    await page.goto(f"{served.url}/#/c/c")
    await expect(page.locator("#conversations li")).to_contain_text("1 in the background")
    await expect(page.locator("#timeline")).to_contain_text(
        re.compile("call triage → export.*export → triage")
    )
    await expect(page.locator("#timeline")).not_to_contain_text("triage → triage")
    report.release()
    note = page.locator(".note").last
    await expect(note.locator("h4, li strong")).to_have_text(["Findings", "none"])
    await expect(note.locator("li br")).to_have_count(1)
    await expect(note).not_to_contain_text("assignment_")
    await expect(page.locator("#usage tbody tr")).to_contain_text(["triage6", "auditor1"])
    await expect(page.locator("#spent")).to_contain_text("7 model calls")
    await expect(page.locator("#conversations li")).not_to_contain_text("background")

    await button(page, "Fork").click()
    await expect(page.locator("#spent")).to_contain_text("0 model calls")
    await expect(page.locator("#usage tr")).to_have_count(0)
    await say(page, "again")
    await expect(page.locator("#usage tbody tr")).to_contain_text(["triage1"])


async def test_files_are_previewed_and_downloaded_and_never_run(serve, planner, page):
    planner.plans["bot", "on"] = transfer("clerk")
    bot = Agent("bot", tools=[Workspace()], handoffs=[Handoff("clerk", filter=filters.last(1))])
    served = await serve(bot, Agent("clerk", tools=[Workspace()]), play=planner)
    chat = served.runtime.conversation("c")
    svg = f'<svg xmlns="http://www.w3.org/2000/svg">{SCRIPT}</svg>'
    files = {
        "a/page #1.html": SCRIPT,
        "logo.svg": svg,
        "fake.png": svg,
        "dot.gif": PIXEL,
        "data.bin": b"\0\1",
    }
    for path, content in ({f"old/{n}.txt": "x" for n in range(3)} | files).items():
        await chat.files.put(path, content)
    await chat.send("hello")
    await page.goto(f"{served.url}/#/c/c")
    for path in ("a/page #1.html", "logo.svg", "fake.png"):
        await page.get_by_role("button", name=path).click()
        await expect(page.locator("dialog pre")).to_have_text(files[path])
        await expect(page.locator("dialog :is(script, svg, img, iframe)")).to_have_count(0)
        await page.keyboard.press("Escape")
    await page.get_by_role("button", name="dot.gif").click()
    await expect(page.locator("dialog img")).to_have_js_property("naturalWidth", 1)
    await check_accessibility(page)
    await page.keyboard.press("Escape")

    # Behind the filter, the member in control has files of its own.
    await chat.send("on")
    await chat.files.put("own.txt", "mine")
    await expect(page.locator("#workspaces h2")).to_have_text(["Files", "Files from the start"])
    await button(page, "Show all 8 files").click()
    await page.get_by_label("Find a file").fill("DATA")
    await expect(page.locator("dialog li")).to_have_count(1)
    await page.locator("dialog li button").click()
    await expect(page.locator("dialog")).to_contain_text("not text")
    async with page.expect_download() as download:
        await button(page, "Download").click()
    saved = await download.value
    assert (saved.suggested_filename, Path(await saved.path()).read_bytes()) == ("data.bin", b"\0\1")
    assert await page.title() == "desk · Callboard"


async def test_timers_and_schedules_are_listed_and_cancelled_and_close_says_that_it_ends_them(
    serve, planner, page
):
    served = await serve(Agent("bot"), play=planner)
    chat = served.runtime.conversation("c")
    await chat.send("hello")
    await page.goto(f"{served.url}/#/c/c")
    await chat.note("<b>call back</b>\nsoon", delay=600)
    await chat.note("tidy up", every=7_200)
    await chat.note("yearly", cron="0 9 29 2 *", tz="Europe/Berlin", id="a/b")
    rows = page.locator("#timers li")
    await expect(rows).to_contain_text(["in 10 min", "Every 2 hours", "0 9 29 2 * in Europe/Berlin"])
    await expect(page.locator("#conversations li")).to_contain_text("3 timers")
    assert "<b>call back</b>\nsoon" in await page.locator(".note p").first.inner_text()
    await check_accessibility(page)
    await button(rows.last, "Cancel").click()
    await button(page, "Cancel it").click()
    await expect(rows).to_have_count(2)
    await expect(page.locator(".note .badge")).to_have_text(["scheduled", "scheduled", "withdrawn"])
    assert [one.text for one in await chat.timers()][1:] == ["tidy up"]

    await button(page, "Close case").click()
    await expect(page.locator("dialog")).to_contain_text(
        "ends its timers, schedules and background work. It has 2 timers"
    )
    await button(page, "Close the case").click()
    await expect(rows).to_have_count(0)


async def test_a_remote_worker_shows_its_status_and_takes_a_correction(serve, page):
    async with running_peer() as peer:
        members = Agent("lead", workers=["far"]), Remote("far", peer.url)
        served = await serve(*members, play=Crew(lead=[assign("far", "dig slowly")]))
        chat = served.runtime.conversation("c", owner="a-customer-with-a-long-name@example.com")
        turn = await chat.post("go")
        await page.goto(f"{served.url}/#/c/c")
        await expect(page.locator("#assignment-tree .activity")).to_have_text("Still digging")
        await expect(page.locator("#assignment-tree .figures")).to_have_text(
            re.compile("s · runs elsewhere$")
        )
        assert await page.locator("#conversations a").evaluate("row => row.scrollWidth === row.clientWidth")
        await button(page.locator("#assignment-tree"), "Thread").click()
        await page.get_by_role("textbox", name="Correction").fill("Dig deeper.")
        await button(page, "Send the correction").click()
        await expect(page.locator("dialog [data-kind=Correction]")).to_contain_text("Dig deeper.")
        peer.gate.set()
        await chat.wait(turn)
        assert "Dig deeper." in peer.texts[1]
