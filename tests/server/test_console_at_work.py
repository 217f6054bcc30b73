"""The console at a working day's tasks, in Chromium."""

import asyncio
import re
from decimal import Decimal

import pytest
from console_kit import button, check_accessibility, say
from playwright.async_api import expect
from server_kit import with_tokens

from callboard import Agent, Person, Worker, filters, tool
from callboard.testing import Call, assign, call, faults, transfer

pytestmark = pytest.mark.slow

ANN = "the-token-of-ann-from-staff"


@pytest.fixture
def paid():
    return []


@pytest.fixture
def shop(serve, planner, paid):
    @tool(approval=True)
    def refund(amount: Decimal, account: int = 1):
        paid.append((str(amount), account))
        return "refunded"

    async def open_server(**options):
        planner.plans = {"refund": call("refund", amount=5), "hang": faults.hang("Half of this", after=2)}
        return await serve(Agent("bot", tools=[refund]), play=planner, **options)

    return open_server


def message_box(page):
    return page.get_by_role("textbox", name="Message")


async def after_two_refreshes(page):
    for _ in range(2):
        async with page.expect_response("**/api/conversations?*"):
            pass


async def test_a_card_says_whose_and_why_and_then_who_decided_and_what_came_of_it(shop, stranger):
    page = stranger
    served = await shop(access=with_tokens(staff_tokens={"ann": ANN}))
    chat = served.runtime.conversation("case", owner="kim")
    for text in ("My kettle leaks", "refund"):
        await chat.send(text)
    await page.goto(f"{served.url}/#/approvals")
    await check_accessibility(page)
    await page.get_by_label("Staff token").fill(ANN)
    await page.keyboard.press("Enter")
    card = page.locator("#inbox article")
    await expect(card.locator(".whose")).to_have_text("kimMy kettle leaksnow")
    await chat.send("never mind")
    await expect(card.locator("li")).to_contain_text(
        ["My kettle leaks", "re My kettle", "refund", "queuednever mind"]
    )
    await check_accessibility(page)
    await button(page, "Approve").click()
    await expect(card.locator(".outcome")).to_have_text(
        re.compile(r"Approved by ann at [\d:]+\. It gave: refunded")
    )
    await check_accessibility(page)

    await button(page, "Sign out").click()
    await expect(page.get_by_label("Staff token")).to_be_visible()
    assert await page.evaluate("sessionStorage.length") == 0


async def test_typing_and_position_survive_refreshes_and_a_change_of_view(shop, page):
    served = await shop()
    chats = [served.runtime.conversation(f"c{n}") for n in range(3)]
    for chat in chats:
        await chat.send("refund")
    await page.goto(f"{served.url}/#/approvals")
    card = page.locator("#inbox article").nth(1)
    await button(card, "Edit").click()
    editor = page.get_by_label("Arguments, as JSON").locator("visible=true")
    await editor.fill('{"amount": 4}')
    await page.keyboard.press("ArrowLeft")
    await chats[0].send("a queued message")
    await chats[2].cancel()
    await served.runtime.conversation("c3").send("refund")
    await expect(page.locator("#inbox header .badge")).to_contain_text(["needs", "needs", "lapsed", "needs"])
    await page.keyboard.type("2")
    await expect(editor).to_have_value('{"amount": 42}')
    await card.get_by_role("link", name="Open the conversation").click()
    await expect(page).to_have_url(re.compile("c1$"))
    await page.reload()
    await expect(editor).to_have_value('{"amount": 42}')


async def test_an_invalid_edit_is_refused_in_place_and_numbers_stay_exact(shop, page, planner, paid):
    served = await shop()
    planner.plans["refund"] = Call(
        "refund", '{"amount": 0.12345678901234567890123, "account": 123456789012345678901}'
    )
    await served.runtime.conversation().send("refund")
    await page.goto(f"{served.url}/#/approvals")
    card, editor = page.locator("#inbox article"), page.get_by_label("Arguments, as JSON")
    await expect(card.locator("dd")).to_have_text(["0.12345678901234567890123", "123456789012345678901"])
    await button(page, "Edit").click()
    exact = (await editor.input_value()).replace("0.1", "7.1")
    for edit, reason in (
        ("null", "a JSON object"),
        ("{", "not valid JSON"),
        ('{"amount": "lots"}', "amount: Input"),
    ):
        await editor.fill(edit)
        await button(page, "Approve").click()
        await expect(card.get_by_role("alert")).to_contain_text(reason)
        await expect(card.locator("header .badge")).to_have_text("needs approval")
        await expect(editor).to_have_value(edit)
    await editor.fill(exact)
    await button(page, "Approve").click()
    await expect(card.locator(".outcome")).to_contain_text("Edited and approved")
    await expect(card.locator("header .badge")).to_have_text("approved")
    await expect(card.locator("dd").first).to_have_text("7.12345678901234567890123")
    assert paid == [("7.12345678901234567890123", 123456789012345678901)]


async def test_the_list_searches_filters_and_pages_and_is_one_stop_for_tab(serve, page):
    served = await serve(Person("staff"))
    for start in range(0, 1_050, 150):
        chats = (served.runtime.conversation(f"c{n}", owner=f"o{n % 7}") for n in range(start, start + 150))
        await asyncio.gather(
            *(chat.load([{"role": "user", "content": f"about {chat.id}"}]) for chat in chats)
        )
    await served.runtime.conversation("c3").close()
    await page.goto(f"{served.url}/#/c/c0")
    rows = page.locator("#conversations li")
    for count in range(50, 1_100, 50):
        await expect(rows).to_have_count(count)
        await page.locator("#older").dispatch_event("click")
    await expect(page.locator("#older")).to_be_hidden()
    await after_two_refreshes(page)
    await expect(rows).to_have_count(1_050)

    await page.locator("#skip").focus()
    for presses in range(30):  # noqa: B007
        await page.keyboard.press("Tab")
        if await message_box(page).evaluate("box => box === document.activeElement"):
            break
    assert presses < 20
    await rows.first.locator("a").focus()
    await page.keyboard.press("ArrowDown")
    await expect(rows.nth(1).locator("a")).to_be_focused()

    await page.get_by_label("Search").fill("abo C999")
    await expect(rows).to_contain_text(["about c999"])
    await expect(rows).to_have_count(1)
    await page.get_by_label("Owner").fill("o3")
    await expect(page.get_by_text("Nothing matches.")).to_be_visible()
    await page.get_by_label("Search").fill("")
    await page.get_by_label("Owner").fill("o3")
    await page.get_by_label("Show", exact=True).select_option("closed")
    await expect(rows).to_have_count(1)
    await expect(rows).to_contain_text(["about c3"])


async def test_eight_tabs_all_stay_live(shop, page):
    served = await shop()
    tabs = [page, *[await page.context.new_page() for _ in range(7)]]
    for n, tab in enumerate(tabs):
        await served.runtime.conversation(f"c{n}").send("hello")
        await tab.goto(f"{served.url}/#/c/c{n}")
        await expect(tab.locator(".by-agent")).to_have_count(1)
    for n, tab in enumerate(tabs):
        await served.runtime.conversation(f"c{n}").note("ping")
        await expect(tab.locator(".by-agent").last).to_contain_text("heard ping")
    await say(page, "hang")
    await expect(page.locator('[aria-busy="true"] .prose')).to_have_text("Half of ")


async def test_each_conversation_has_its_draft_and_a_message_goes_once(shop, page):
    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    served = await shop()
    for id in "ab":
        await served.runtime.conversation(id).send(f"first of {id}")
    await page.goto(f"{served.url}/#/c/a")
    await message_box(page).fill("for a")
    await page.get_by_role("link", name="first of b").click()
    await expect(message_box(page)).to_have_value("")
    await message_box(page).fill("for b")
    await button(page, "Send").dblclick()
    await expect(page.locator(".by-agent")).to_have_count(2)
    await page.get_by_role("link", name="first of a").click()
    await expect(message_box(page)).to_have_value("for a")

    for view in ("c/a", ""):
        await page.goto(f"{served.url}/#/{view}")
        await page.route("**/messages", lose_the_answer, times=1)
        async with page.expect_event("requestfailed", lambda request: request.method == "POST"):
            await say(page, "once")
        await expect(message_box(page)).to_have_value("once")
        async with page.expect_response("**/messages"):
            await button(page, "Send").click()
        await expect(page.locator(".by-agent").last).to_contain_text("re once")
    assert [summary.turns for summary in await served.runtime.conversations()] == [1, 2, 2]


async def test_queued_withdrawn_and_stopped_are_shown_with_times_and_tokens(shop, page, planner):
    served = await shop()
    planner.plans["fail"] = faults.quota()
    await page.goto(served.url)
    await say(page, "hang")
    await expect(page.locator('[aria-busy="true"] .prose')).to_have_text("Half of ")
    await button(page, "Stop").click()
    for text, ending in (
        ("fail", "The turn failed. 1 model call"),
        ("refund", "The turn waits. 1 model call"),
    ):
        await say(page, text)
        await expect(page.locator(".ending").last).to_contain_text(ending)
    await expect(page.locator(".ending").last).to_contain_text(
        re.compile(r"[1-9]\d* tokens · \d\d:\d\d:\d\d")
    )
    await expect(page.locator("#usage tbody")).to_contain_text("bot3")
    await say(page, "never mind")
    await expect(page.locator(".by-user").last.locator(".badge")).to_have_text("queued")
    await check_accessibility(page)
    await button(page, "Close case").click()
    await button(page, "Close the case").click()
    await expect(page.get_by_text("Case closed")).to_be_visible()
    await page.reload()
    await expect(page.locator(".by-user").last).to_have_text(re.compile(r"never mindwithdrawn\d\d:\d\d"))
    await expect(page.locator(".by-agent")).to_have_text(re.compile("bbotHalf ofstopped"))
    await check_accessibility(page)


async def test_a_deleted_and_an_unknown_conversation_say_so(shop, page):
    served = await shop()
    await page.goto(f"{served.url}/#/c/case")
    await expect(page.get_by_text("There is no such conversation.")).to_be_visible()
    await expect(message_box(page)).to_be_hidden()
    await served.runtime.conversation("case").send("hello")
    await expect(page.locator(".by-agent")).to_have_count(1)
    await served.runtime.conversation("case").delete()
    await expect(page.get_by_text("This conversation was deleted.")).to_be_visible()
    await expect(page.get_by_text("hello")).to_have_count(0)
    await check_accessibility(page)


async def test_an_envelope_shows_what_its_recipient_really_got(serve, page, planner):
    planner.plans["I am Ann"] = assign("w", "Ann has 4111")
    worker = Agent("w", input_guardrails=[lambda ctx, text: text.replace("Ann", "A.")])
    served = await serve(
        Agent("a", workers=[Worker("w", filter=filters.redact("4111"))]), worker, play=planner
    )
    await served.runtime.conversation("c").send("I am Ann")
    await page.goto(f"{served.url}/#/c/c")
    await page.locator('#timeline [data-kind="assignment"]').click()
    await expect(page.locator("dialog pre").first).to_have_text("A. has [redacted]")
    await expect(page.locator("dialog .got li p")).to_have_text(["I am A."])
    await expect(page.locator("dialog .withheld p")).to_have_text(["It redacted part of the task."])
    await expect(page.locator("dialog .screened")).to_contain_text("Ann has [redacted]")
    await check_accessibility(page)


CROSSINGS = """() => {
  const boxes = [...document.querySelectorAll(".agent-node rect")].map((box) => box.getBoundingClientRect());
  const isBehind = ({ x, y }) =>
    boxes.some((box) => x > box.left + 2 && x < box.right - 2 && y > box.top && y < box.bottom);
  const at = (edge, share) =>
    edge.getPointAtLength(edge.getTotalLength() * share).matrixTransform(edge.getScreenCTM());
  const edges = [...document.querySelectorAll(".edge")];
  const shares = Array.from({ length: 200 }, (_, n) => n / 199);
  const behind = edges.filter((edge) => shares.some((share) => isBehind(at(edge, share))));
  return [edges.length, behind.length, Math.min(...boxes.map((box) => box.width))];
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_a_team_of_twelve_reads_in_either_theme(serve, page, planner, scheme):
    names = [f"specialist {n}" for n in range(11)]
    planner.plans["hub", "help"] = transfer(names[5])
    spokes = (Agent(name, handoffs=["hub"], workers=[names[(n + 4) % 11]]) for n, name in enumerate(names))
    served = await serve(Agent("hub", handoffs=names), *spokes, play=planner)
    await served.runtime.conversation("c").send("help")
    await page.emulate_media(color_scheme=scheme)
    await page.goto(f"{served.url}/#/c/c")
    await expect(page.locator(".by-agent")).to_have_count(1)
    edges, behind, narrowest = await page.evaluate(CROSSINGS)
    assert (edges, behind) == (33, 0) and narrowest > 100
    await check_accessibility(page)
    await page.get_by_role("link", name="Actors").click()
    await expect(page.locator("#actor-table tbody tr")).to_have_count(13)
    await check_accessibility(page)


async def test_a_server_that_hangs_is_not_taken_for_a_healthy_one(shop, page):
    served, held = await shop(), []
    await page.goto(served.url)
    await after_two_refreshes(page)
    await page.route("**/api/conversations?*", lambda route: held.append(route), times=1)
    await expect(page.locator("#offline")).to_contain_text("What you see is stale")
    await expect(page.locator("#offline")).to_be_visible()
    await held[0].continue_()
    await expect(page.locator("#offline")).to_be_hidden()
