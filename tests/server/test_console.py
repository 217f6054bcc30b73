"""The console, in Chromium."""

import asyncio
import base64
import re

import pytest
from console_kit import button, say
from helpers import until
from playwright.async_api import expect
from server_kit import CLIENT, STAFF, serving, with_tokens

from callboard import Agent, Handoff, Limits, Price, Retries, Worker, filters, tool, workflow
from callboard.testing import Answer, Emulator, call, faults, script, transfer

pytestmark = pytest.mark.slow

PIXEL = base64.b64decode("R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw==")
HTML = '<img src=x onerror="document.title=1"><script>alert(1)</script><b>b</b> &amp;'


def agent_node(page, agent):
    return page.locator(f'.agent-node[data-agent="{agent}"]')


async def test_a_handoff_its_envelope_and_a_closed_case(serve, page):
    def peek() -> str:
        """Look."""
        return "private"

    triage = Agent("triage", tools=[peek], handoffs=[Handoff("billing", filter=filters.last(1))])
    play = script(
        triage=["Hello.", call("peek"), transfer("billing"), "Hello anew."], billing=["It is paid."]
    )
    served = await serve(triage, Agent("billing"), play=play)
    await page.goto(served.url)
    await page.locator("#picker").set_input_files({"name": "a.gif", "mimeType": "image/gif", "buffer": PIXEL})
    await say(page, "My password is swordfish")
    await expect(page.locator(".by-agent")).to_contain_text("triageHello.")
    await expect(page.get_by_alt_text("a.gif")).to_have_js_property("naturalWidth", 1)
    await expect(agent_node(page, "triage")).to_have_attribute("data-state", "control")

    await say(page, "Is it paid?")
    await expect(page.locator(".by-agent").last).to_contain_text("billingIt is paid.")
    await expect(agent_node(page, "billing")).to_have_attribute("data-state", "control")
    await expect(agent_node(page, "triage")).to_have_attribute("data-state", "idle")
    await page.locator('#timeline [data-kind="handoff"]').press("Enter")
    await expect(page.locator("dialog .got li")).to_have_text(["userIs it paid?"])
    await expect(page.locator("dialog .withheld li")).to_contain_text(["swordfish", "Hello."])
    await expect(page.locator("dialog .cleaned p")).to_contain_text("2 tool calls")  # The transfer is one.
    await expect(page.locator("dialog .cleaned li")).to_have_text(["peek()"])
    await page.keyboard.press("Escape")

    await button(page, "Close case").click()
    await button(page, "Close the case").click()
    await expect(page.get_by_text("Case closed")).to_be_visible()
    await expect(page.get_by_role("textbox", name="Message")).to_be_hidden()
    await page.get_by_role("link", name="Start a new case").click()
    await expect(page.locator(".message")).to_have_count(0)
    await say(page, "Another case")
    await expect(page.locator("#conversations li")).to_contain_text(["Another case", "closed"])


async def test_staff_sign_in_and_approve_a_workers_call_in_a_narrow_window(serve, desk, stranger):
    page = stranger
    served = await serve(access=with_tokens())
    await served.post(f"{await served.new_chat(CLIENT)}/messages", CLIENT, text="audit refund")
    await page.set_viewport_size({"width": 360, "height": 640})
    await page.goto(served.url)
    await page.get_by_label("Staff token").fill(CLIENT)
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("That is not the staff token.")).to_be_visible()
    await page.get_by_label("Staff token").fill(STAFF)
    await page.keyboard.press("Enter")

    await page.get_by_role("link", name="Approvals 1").click()
    await page.get_by_role("link", name="Open the conversation").click()
    await button(page, "Team").click()
    await expect(agent_node(page, "auditor")).to_have_attribute("data-state", "working")
    await page.go_back()
    await button(page, "Edit").click()
    await page.locator("#inbox textarea").fill('{"cents": 9007199254740993}')
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    await button(page, "Approve").press("Enter")
    await expect(page.locator("#inbox header .badge")).to_have_text("approved")
    await page.go_forward()
    await expect(page.locator("#messages .approval .badge")).to_have_text("approved")
    await expect(agent_node(page, "auditor")).to_have_attribute("data-state", "idle")
    assert desk.ran == ["refund 9007199254740993"]

    await page.get_by_role("link", name="Actors").click()
    await expect(page.locator("#actor-table tbody tr")).to_have_count(4)


async def test_a_reload_or_a_new_server_in_mid_stream_changes_nothing(start, desk, page):
    def play(request):
        if request.agent == "billing" and request.results:
            return faults.hang("Half of this sentence never comes", after=2)
        return desk.play(request)

    runtime = await start(*desk.agents, play=play)
    draft = page.locator('[aria-busy="true"] .prose')
    async with serving(runtime) as served:
        await page.goto(served.url)
        await say(page, "audit lookup")
        await expect(draft).to_have_text("Half of ")
        views = page.locator("#messages, #timeline, #graph, #state")
        before = await views.all_text_contents()
        await page.reload()
        await expect(views).to_have_text(before)
        await until(page.locator("#conversations li").count)

    await expect(page.locator("#offline")).to_be_visible()
    async with (
        page.expect_response("**/events?*") as resumed,
        serving(runtime, port=served.http.base_url.port),
    ):
        assert int((await resumed.value).request.headers["last-event-id"]) > 0
        await expect(page.locator("#offline")).to_be_hidden()
        await expect(views).to_have_text(before)
        await button(page, "Stop").click()
        await expect(page.get_by_text("The turn was cancelled.")).to_be_visible()
        await expect(draft).to_have_count(0)


async def test_html_stays_text_and_markdown_is_rendered(serve, page):
    @tool(approval=True)
    def echo(text: str) -> str:
        """Echo."""
        return text

    lines = [HTML, "", "[bad](javascript:void) ![picture](https://pictures.invalid/a.png)", "", "## Sum"]
    lines += [
        "- **strong** and *soft*",
        "  1. `a*b*c`",
        "",
        "| a | b |",
        "|---|---|",
        "| 1 | 2 |",
        "```",
        HTML,
    ]
    play = script(solo=[call("echo", text=HTML), Answer("\n".join(lines))])
    served = await serve(Agent("solo", tools=[echo]), play=play)
    await page.goto(served.url)
    await say(page, HTML)
    await page.locator("#messages").get_by_role("button", name="Approve").click()
    await expect(page.locator("#state .badge")).to_have_text("idle")
    await page.locator("#timeline button").first.click()

    for place in (".by-user", "#title", "#conversations", ".step", ".prose > p", ".prose pre", "dialog"):
        await expect(page.locator(place).first).to_contain_text(HTML)
    await expect(page.locator(":is(main, dialog) :is(img, script, b)")).to_have_count(0)
    assert await page.title() == "desk · Callboard"
    await expect(page.locator(".prose a")).to_have_text(["picture"])
    rendered = {
        "h4": ["Sum"],
        "li strong": ["strong"],
        "em": ["soft"],
        "ul ol code": ["a*b*c"],
        "td": ["1", "2"],
    }
    for selector, texts in rendered.items():
        await expect(page.locator(f".prose {selector}")).to_have_text(texts)


async def test_invisible_characters_in_an_approval_are_spelled_out(serve, page):
    @tool(approval=True)
    def pay(to: str) -> str:
        """Pay."""
        return "paid"

    play = script(solo=[call("pay", to="a\u00ad\u061c\u2060\U000e0041b")])
    served = await serve(Agent("solo", tools=[pay]), play=play)
    await page.goto(served.url)
    await say(page, "Pay")
    await expect(page.locator(".approval dd").first).to_have_text(r'"a\u00ad\u061c\u2060\udb40\udc41b"')


async def serve_refunds(serve, paid, **terms):
    @tool(approval=True, **terms)
    def refund(cents: int) -> str:
        """Refund."""
        paid.append(cents)
        return "refunded"

    def play(request):
        """Asks for each amount in the user's message, one after the other."""
        amounts = request.texts("user")[-1].split()[len(request.texts("result")) :]
        return call("refund", cents=int(amounts[0])) if amounts else "Done."

    return await serve(Agent("solo", tools=[refund]), play=play)


async def places(cards):
    return [await card.bounding_box() for card in await cards.all()]


async def click_again_and_again(page):
    for _ in range(8):
        await page.mouse.down()
        await page.mouse.up()
        await asyncio.sleep(0.15)


@pytest.mark.parametrize("width", [1360, 360])
async def test_cards_in_the_inbox_keep_their_places_whatever_becomes_of_them(serve, page, width):
    paid = []
    served = await serve_refunds(serve, paid)
    chats = [served.runtime.conversation(f"c{n}") for n in range(5)]
    asked = [(await chat.send(text)).approvals[0] for chat, text in zip(chats, ["1 6", *"2345"], strict=True)]
    await page.set_viewport_size({"width": width, "height": 800})
    await page.goto(f"{served.url}/#/approvals")
    cards = page.locator("#inbox article")
    await expect(cards).to_have_count(5)
    await button(cards.first, "Approve").hover()
    before = await places(cards)

    await click_again_and_again(page)
    await chats[1].decide(asked[1].id, approve=False, reason="A duplicate")
    await chats[2].cancel()
    await chats[3].delete()
    outcomes = ["approved", "denied", "lapsed", "deleted", "needs approval", "needs approval"]
    await expect(cards.locator("header .badge")).to_have_text(outcomes)
    await expect(cards.nth(1).get_by_label("Reason")).to_have_value("A duplicate")
    assert (await places(cards))[:5] == before
    assert paid == [1]

    await button(page, "Clear decided").click()
    await expect(cards.locator("dd")).to_have_text(["5", "6"])


async def test_an_expired_card_keeps_its_place_and_says_so(serve, page):
    served = await serve_refunds(serve, [], expires=3)
    await page.goto(f"{served.url}/#/approvals")
    await served.runtime.conversation().send("1")
    cards = page.locator("#inbox article")
    await expect(cards).to_have_count(1)
    before = await places(cards)
    await expect(cards.locator(".badge")).to_have_text("expired")
    assert await places(cards) == before


async def test_the_chat_does_not_scroll_the_next_approval_under_the_pointer(serve, page):
    paid = []
    served = await serve_refunds(serve, paid)
    await served.runtime.conversation("c").send("1" + "\n" * 40 + "2")
    await page.goto(f"{served.url}/#/c/c")
    cards = page.locator("#messages .approval")
    # While a new card ignores the pointer, Playwright would scroll about to reach it.
    await expect(page.locator(".approval:not(.paused)")).to_have_count(1)
    await button(cards.first, "Approve").hover()
    before = await places(cards)
    await click_again_and_again(page)
    await expect(cards.locator(".badge")).to_have_text(["approved", "needs approval"])
    assert (await places(cards))[:1] == before
    assert paid == [1]

    await page.mouse.move(0, 0)
    await expect(cards.last).to_be_in_viewport(ratio=1)


async def test_loaded_history_is_rendered_too(serve, page):
    served = await serve(Agent("solo"), play=lambda _: "ok")
    chat = served.runtime.conversation("c")
    await chat.load([{"role": "user", "content": "*mine*"}, {"role": "assistant", "content": "*old*"}])
    await chat.send("hi")
    await page.goto(f"{served.url}/#/c/c")
    await expect(page.locator("#messages em")).to_have_text(["old"])


async def test_many_assignments_are_a_tree_in_which_staff_cancel_one(serve, page, workers, emulator):
    @workflow(workers=[Worker("reader", retries=1)])
    async def pipeline(ctx, message):
        await ctx.say("Reading the files.")
        tasks = (
            ctx.assign("reader", task)
            for task in ["flaky", "?stuck", *(f"?file {n}" for n in range(59)), HTML]
        )
        read = await asyncio.gather(*tasks, return_exceptions=True)
        return f"Read {sum(isinstance(one, str) for one in read)}."

    workers.replies["flaky"] = [faults.server_error(503)]
    workers.replies[HTML] = [faults.quota()] * 2

    @workflow(workers=["pipeline"])
    async def desk(ctx, message):
        return await ctx.assign("pipeline", message)

    model, limits = emulator.model(retries=Retries(attempts=1)), Limits(model_calls=200, fan_out=4)
    served = await serve(desk, pipeline, Agent("reader"), play=workers, model=model, limits=limits)
    await page.goto(served.url)
    await expect(page.locator("#welcome")).to_contain_text("A team of 2 workflows and 1 agent.")
    await expect(agent_node(page, "pipeline")).to_have_attribute("data-kind", "workflow")
    await say(page, "Read them all")
    rows = page.locator("#assignment-tree li")
    await expect(page.locator("#assignment-filters button")).to_have_text(
        ["5 running", "57 queued", "1 done"]
    )
    await expect(page.locator(".progress")).to_have_text("pipeline Reading the files.")
    await expect(rows).to_have_count(25)
    await expect(rows.filter(has_text="flaky")).to_contain_text(
        re.compile(r"2 attempts · [\d.]+ s · [1-9]\d* tokens")
    )
    await expect(rows.filter(has_text="flaky")).to_have_attribute("aria-level", "2")
    await expect(page.locator(".worker .worker")).to_have_count(5)
    await expect(page.locator(".warning")).to_contain_text("reader failed, and will try again")

    await rows.filter(has_text="?stuck").get_by_role("button", name="Cancel").click()
    await button(page, "Cancel it").click()
    await expect(rows.filter(has_text="?stuck")).to_contain_text("cancelled")
    workers.release(*(f"?file {n}" for n in range(59)))
    await expect(page.locator("#messages > .by-agent")).to_contain_text("ddeskRead 60.")
    await button(page, "1 failed").click()
    await expect(rows).to_contain_text(["pipeline", HTML])
    await page.locator("#messages > .worker > summary").click()
    await button(page, "Show 56 more steps").click()
    await expect(page.locator(".worker .worker")).to_have_count(62)
    await expect(page.locator("#timeline li")).to_have_count(40)
    await button(page, "Show earlier").click()
    await expect(page.locator("#timeline li")).to_have_count(127)


async def test_a_failed_turn_is_retried(serve, page):
    served = await serve(Agent("a"), play=script(a=[faults.quota(), faults.quota(), "At last."]))
    await page.goto(served.url)
    await say(page, "Hello")
    await button(page, "Retry").click()
    await expect(page.locator(".failure")).to_have_count(2)
    await page.reload()
    await expect(page.locator(".failure").last).to_contain_text("Retry")
    await button(page, "Retry").click()
    await expect(page.locator(".by-agent")).to_contain_text("At last.")
    await expect(page.locator("#state")).to_contain_text("idle")
    await expect(button(page, "Retry")).to_have_count(0)


async def test_a_warning_is_shown(serve, page):
    read_log = tool(lambda: "All is well. " * 5_000, name="read_log")
    with Emulator(script(a=[call("read_log"), "Read."]), context_window=3_000) as small:
        served = await serve(Agent("a", tools=[read_log]), model=small.model())
        await served.runtime.conversation("long").send("Read the log")
    await page.goto(f"{served.url}/#/c/long")
    await expect(page.locator(".warning")).to_contain_text("A result is too large for the model")


async def test_cost_and_what_the_model_saw(serve, page, emulator):
    answer = Answer("Hello.", usage={"input_tokens": 1_000_000, "output_tokens": 0})
    desk = Agent("desk", instructions=HTML, model=emulator.model(price=Price(2, 0)))
    served = await serve(desk, play=lambda _: answer)
    await page.goto(served.url)
    await say(page, "Hi there")
    await expect(page.locator("#spent")).to_contain_text("1 model call, for $2.00")
    await button(page, "Show model calls").click()
    await page.locator(".model-calls button").click()
    for text in (HTML, "Hi there", "Hello."):
        await expect(page.locator(".model-call")).to_contain_text(text)
    await button(page, "Close").click()

    (original,) = await served.runtime.conversations()
    await button(page, "Fork").click()
    await expect(page.locator("#spent")).to_contain_text("0 model calls")
    await served.runtime.conversation(original.id).delete()
    await page.get_by_role("link", name="Actors").click()
    await expect(page.locator("#figures")).to_contain_text("Cost$2.00")
    await expect(page.locator("#spending")).to_contain_text("deskemulated11,000,000")
