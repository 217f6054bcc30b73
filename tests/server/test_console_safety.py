"""The console acts on what staff were shown, tells them what became of it, and keeps nothing too long."""

import asyncio
import re

import pytest
from console_kit import button, check_accessibility, say
from helpers import until
from playwright.async_api import expect
from server_kit import STAFF
from test_console_at_work import after_two_refreshes, message_box, paid, shop  # noqa: F401
from test_exact_numbers import Payment

from callboard import Agent, Handoff, Person, tool
from callboard.testing import Call, call, transfer

# ruff: noqa: F811

pytestmark = pytest.mark.slow

KEPT = (
    "() => document.documentElement.outerHTML + JSON.stringify([{ ...sessionStorage }, { ...localStorage }])"
)


async def statuses(runtime):
    return {one.id: one.status for one in await runtime.conversations()}


async def hold(page, pattern):
    """Keeps such requests from the server, so that the page falls behind. Gives what lets them go on."""
    released = asyncio.Event()

    async def wait(route):
        await released.wait()
        await route.continue_()

    await page.route(pattern, wait)
    return released.set


# Targets


@pytest.mark.parametrize(
    ("action", "confirm", "after"),
    [("Delete", "Delete it", {"a": "idle"}), ("Close case", "Close the case", {"a": "idle", "b": "closed"})],
)
async def test_a_dialog_names_its_conversation_and_goes_with_it(shop, page, action, confirm, after):
    served = await shop()
    for id in "ab":
        await served.runtime.conversation(id, owner=f"owner-{id}").send(f"first of {id}")
    await page.goto(f"{served.url}/#/c/a")
    await page.get_by_role("link", name="first of b").click()
    await expect(page.locator("#state")).to_contain_text("owner-b")
    await button(page, action).click()
    await expect(page.locator("dialog")).to_contain_text(
        re.compile("Conversation b.*“first of b” of owner-b")
    )
    await check_accessibility(page)
    await page.go_back()
    await expect(page.locator("#title")).to_have_text("first of a")
    await expect(button(page, confirm)).to_have_count(0)

    await page.go_forward()
    await expect(page.locator("#title")).to_have_text("first of b")
    release = await hold(page, re.compile("/conversations/b(/close)?$"))
    await button(page, action).click()
    await button(page, confirm).click()
    await page.go_back()
    async with page.expect_response(lambda response: response.status == 204):
        release()
    await after_two_refreshes(page)
    assert (await statuses(served.runtime), page.url) == (after, f"{served.url}/#/c/a")


@pytest.mark.parametrize("second", ["click", "key", "late"])
async def test_stop_cancels_only_the_turn_that_was_shown(shop, page, second):
    served = await shop()
    chat = served.runtime.conversation("c")
    await chat.post("hang")
    await chat.post("refund")
    await page.goto(f"{served.url}/#/c/c")
    await expect(page.locator('[aria-busy="true"]')).to_be_visible()
    if second == "late":
        release = await hold(page, "**/cancel")
        await button(page, "Stop").click()
        await chat.cancel()
        release()
    elif second == "key":
        await button(page, "Stop").press("Enter")
        await page.keyboard.press("Enter")
    else:
        await button(page, "Stop").click()
        await expect(page.locator(".approval")).to_be_visible()
        await page.mouse.down(click_count=2)
        await page.mouse.up(click_count=2)
    await after_two_refreshes(page)
    assert await statuses(served.runtime) == {"c": "waiting"}
    await button(page, "Stop").click()
    await expect(page.locator(".approval .badge")).to_have_text("lapsed")


# What is kept


async def test_the_token_leaves_the_address_and_is_in_no_request_line(shop, stranger):
    served, asked = await shop(), []
    stranger.on("request", lambda request: asked.append(request.url))
    await stranger.goto(f"{served.url}/#token=an-earlier-servers-token")
    await expect(stranger.get_by_label("Staff token")).to_be_visible()
    await stranger.goto(f"{served.url}/#token={STAFF}")
    await expect(button(stranger, "Sign out")).to_be_visible()
    entries = await stranger.evaluate("navigation.entries().map((entry) => entry.url)")
    assert set(entries) == {f"{served.url}/#/"}
    assert not any(STAFF in url.partition("#")[0] for url in asked)


async def test_signing_out_leaves_nothing_in_the_cache_or_in_another_tab(shop, stranger):
    served = await shop()
    await served.runtime.conversation("c").send("my secret")
    tabs = [stranger, *[await stranger.context.new_page() for _ in "ab"]]
    for tab in tabs:
        await tab.goto(f"{served.url}/#token={STAFF}")
        await tab.get_by_role("link", name="my secret").click()
        await message_box(tab).fill("a secret draft")
    await tabs[2].goto(f"{served.url}/healthz")  # It is not there to hear of it.
    await button(stranger, "Sign out").click()
    await expect(stranger.get_by_label("Staff token")).to_be_visible()
    await tabs[2].go_back(wait_until="commit")
    for tab in tabs:
        await expect(tab.get_by_label("Staff token")).to_be_visible()
        assert not re.search(f"secret|{STAFF}", await tab.evaluate(KEPT))
    cached = (
        "fetch('api/conversations/c', {cache: 'only-if-cached', mode: 'same-origin'}).catch(() => 'none')"
    )
    assert await stranger.evaluate(cached) == "none"


async def test_an_erased_customer_goes_from_cards_older_rows_drafts_and_hidden_views(shop, page):
    served = await shop()
    for id in ("open", "decided", "drafted", "shown"):
        chat = served.runtime.conversation(id, owner="secret-owner")
        await chat.send(f"secret {id}")
        await chat.send("refund" if id in ("open", "decided") else "hello")
    for n in range(50):
        await served.runtime.conversation(f"c{n}").load([{"role": "user", "content": "another"}])
    await page.goto(f"{served.url}/#/c/drafted")
    await message_box(page).fill("a secret draft")
    await button(page, "Show older").click()
    await page.get_by_role("link", name="secret shown").click()
    await expect(page.locator("#title")).to_have_text("secret shown")
    await page.get_by_role("link", name="Approvals").click()
    cards = page.locator("#inbox article")
    await cards.first.get_by_label("Reason").fill("a secret reason")
    await button(cards.last, "Approve").click()
    await expect(cards.last).to_contain_text("It gave: refunded")

    assert await served.runtime.purge(owner="secret-owner") == 4
    await expect(cards.locator(".badge")).to_have_text(["deleted", "deleted"])

    async def is_gone():
        return "secret" not in await page.evaluate(KEPT)

    await until(is_gone)
    await check_accessibility(page)


async def test_a_dialog_and_a_draft_do_not_pass_to_a_new_conversation_with_the_same_id(shop, page):
    served = await shop()
    chat = served.runtime.conversation("c")
    await chat.send("secret")
    await page.goto(f"{served.url}/#/c/c")
    await message_box(page).fill("a secret draft")
    await after_two_refreshes(page)
    await button(page, "Delete").click()
    release = await hold(page, "**/conversations/c")
    await chat.delete()
    await chat.send("a fresh start")
    release()
    await expect(page.locator("#title")).to_have_text("a fresh start")
    await expect(page.locator("dialog")).to_be_hidden()
    await expect(message_box(page)).to_have_value("")


# Takeovers


@pytest.fixture
async def office(serve, planner):
    planner.plans["a person, please"] = transfer("staff")
    return await serve(Agent("bot", handoffs=["staff"]), Person("staff", handoffs=["bot"]), play=planner)


async def said(chat):
    return [(entry.author, entry.text) for entry in await chat.transcript()]


async def test_during_a_takeover_nothing_is_stored_as_the_customers_unasked(office, page):
    chat = office.runtime.conversation("c")
    await chat.send("hello")
    await page.goto(f"{office.url}/#/c/c")
    await expect(page.locator(".by-agent")).to_have_count(1)
    release = await hold(page, "**/conversations/c")
    await say(page, "Ann here.")
    (pending,) = (await chat.send("a person, please")).pending
    release()
    await expect(page.locator("#toast")).to_contain_text("Nothing was sent")
    await expect(message_box(page)).to_be_hidden()
    await check_accessibility(page)
    await chat.resolve(pending.id, "Bob here.")
    await after_two_refreshes(page)
    await expect(message_box(page)).to_be_hidden()
    assert (await said(chat))[2:] == [("user", "a person, please"), ("staff", "Bob here.")]
    await button(page, "Write as the customer").click()
    await expect(message_box(page)).to_have_value("Ann here.")


@pytest.mark.parametrize("view", ["approvals", "c/c"])
@pytest.mark.parametrize("choice", ["Answer", "Hand back to bot"])
async def test_a_message_that_comes_just_before_the_answer_is_shown_first(office, page, view, choice):
    chat = office.runtime.conversation("c")
    await chat.send("a person, please")
    await page.goto(f"{office.url}/#/{view}")
    box = page.get_by_role("textbox", name="Answer")
    await box.fill("It is shipped.")
    release = await hold(page, "**/pending/*")
    await button(page, choice).click()
    await chat.send("Wait, " + "please " * 100 + "cancel it!")
    for more in "12345":
        await chat.send(more)
    release()
    await expect(page.locator("main:visible .approval").get_by_role("alert")).to_contain_text("was not sent")
    await expect(page.locator("main:visible")).to_contain_text("cancel it!")
    await expect(box).to_have_value("It is shipped.")
    assert await statuses(office.runtime) == {"c": "waiting"}
    await box.fill("It is cancelled.")
    await button(page, choice).click()
    await expect(page.locator("main:visible .approval header .badge")).to_have_text("answered")
    assert ("staff", "It is cancelled.") in await said(chat)


# What became of an answer


@pytest.mark.parametrize("view", ["approvals", "c/c"])
@pytest.mark.parametrize("pressed", [False, True], ids=["typing", "pressed"])
async def test_staff_who_lose_a_race_are_told(shop, page, paid, view, pressed):
    served = await shop()
    chat = served.runtime.conversation("c")
    (approval,) = (await chat.send("refund")).approvals
    await page.goto(f"{served.url}/#/{view}")
    await button(page, "Edit").click()
    await page.get_by_role("textbox", name="Arguments, as JSON").fill('{"amount": 1}')
    release = await hold(page, "**/approvals/*")
    if pressed:
        await button(page, "Approve").click()
    await chat.decide(approval.id, approve=True, by="bob")
    release()
    card = page.locator("main:visible .approval")
    await expect(card.get_by_role("alert")).to_contain_text(
        "first, so your edit was not used. Approved by bob"
    )
    await expect(card.locator("header .badge")).to_have_text("check this")
    await expect(card.locator("dd").first).to_contain_text("5")
    await check_accessibility(page)
    assert paid == [("5", 1)]


async def test_the_chat_answers_a_person_whose_filter_dropped_the_newest_message(serve, planner, page):
    planner.plans["secret"] = ["One moment.", transfer("staff")]
    bot = Agent("bot", handoffs=[Handoff("staff", filter=lambda entries: entries[:1])])
    served = await serve(bot, Person("staff"), play=planner)
    chat = served.runtime.conversation("c")
    for text in ("hello", "secret"):
        await chat.send(text)
    await page.goto(f"{served.url}/#/c/c")
    await page.get_by_role("textbox", name="Answer").fill("Ann here.")
    await button(page, "Answer").click()
    await expect(page.locator(".by-agent").last).to_contain_text("Ann here.")


async def test_an_answer_that_another_got_ahead_of_is_not_shown_as_sent(office, page):
    chat = office.runtime.conversation("c")
    (pending,) = (await chat.send("a person, please")).pending
    await page.goto(f"{office.url}/#/approvals")
    await page.get_by_role("textbox", name="Answer").fill("Ann here.")
    await chat.resolve(pending.id, "Bob here.", by="bob")
    await expect(page.locator("#inbox").get_by_role("alert")).to_contain_text("not used. Answered by bob")


@pytest.mark.parametrize("view", ["approvals", "c/c"])
@pytest.mark.parametrize("background", [False, True], ids=["in the turn", "in the background"])
@pytest.mark.parametrize("outcome", ["failed", "unknown"])
async def test_an_approved_call_is_green_only_if_it_succeeded(
    serve, planner, page, view, background, outcome
):
    may_fail = asyncio.Event()

    @tool(approval=True, background=background)
    async def refund() -> str:
        while not may_fail.is_set():
            await asyncio.sleep(0.01)
        raise RuntimeError("The bank said no.")

    planner.plans["refund"] = call("refund")
    served = await serve(Agent("bot", tools=[refund]), play=planner)
    chat = served.runtime.conversation("c")
    await chat.send("refund")
    await page.goto(f"{served.url}/#/{view}")
    await button(page, "Approve").click()
    badge = page.locator("main:visible .approval header .badge")
    await expect(badge).to_have_attribute("data-state", "running")
    if outcome == "failed":
        may_fail.set()
    else:
        await chat.close()
    await expect(badge).to_have_text(outcome)
    await expect(badge).to_have_attribute("data-state", outcome)


async def test_a_result_is_sent_and_shown_with_all_its_digits(serve, planner, page, emulator):
    @tool(deferred=True, result=Payment)
    def quote(account: int) -> str:
        return "Q-1"

    planner.plans["quote"] = Call("quote", '{"account": 123456789012345678901}')
    served = await serve(Agent("bot", tools=[quote]), play=planner)
    await served.runtime.conversation("c").send("quote")
    await page.goto(f"{served.url}/#/c/c")
    await expect(page.locator("#messages dd")).to_have_text("123456789012345678901")
    await page.get_by_role("textbox", name="Result").fill('{"amount": 1.234567890123456789}')
    await button(page, "Resolve").click()
    await expect(page.locator(".by-agent")).to_have_count(1)
    assert "1.234567890123456789" in emulator.requests[-1].last.text
