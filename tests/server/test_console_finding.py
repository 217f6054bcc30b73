"""Finding things, and the details that staff trip over, in Chromium."""

import base64
import re

import pytest
from console_kit import button, check_accessibility
from playwright.async_api import expect
from server_kit import STAFF, serving
from test_console_at_work import after_two_refreshes, paid, shop  # noqa: F401

from callboard import Agent, Attachment, tool
from callboard.testing import call

# ruff: noqa: F811

pytestmark = pytest.mark.slow

TALL = base64.b64encode(b'<svg xmlns="http://www.w3.org/2000/svg" width="200" height="200"/>').decode()


async def test_search_finds_beginnings_shows_the_text_and_survives_a_reload(shop, page):
    served = await shop()
    chat = served.runtime.conversation("a", owner="kimberly@shop.example")
    for text in ("My kettle leaks", "Was <b>ORD-104233</b> refunded?"):
        await chat.send(text)
    await served.runtime.conversation("b", owner="bob").send("hello")
    await page.goto(served.url)
    rows = page.locator("#conversations li")
    await page.get_by_label("Search").fill("kimb")
    await expect(rows.locator("mark")).to_have_text(["kimberly"])
    await page.get_by_label("Search").fill("refund 1042")
    for _ in range(2):
        await expect(rows.locator(".excerpt")).to_have_text(["Was <b>ORD-104233</b> refunded?"])
        await expect(rows.locator("mark")).to_have_text(["104233", "refunded"])
        await page.reload()
    await expect(page.get_by_label("Search")).to_have_value("refund 1042")
    await expect(rows).to_have_count(1)
    await check_accessibility(page)


async def test_an_older_row_keeps_up_with_its_conversation(shop, page):
    served = await shop()
    await served.runtime.conversation("old").send("refund")
    for n in range(55):
        await served.runtime.conversation(f"c{n}").load([{"role": "user", "content": "another"}])
    await page.goto(served.url)
    await button(page, "Show older").click()
    badge = page.get_by_role("link", name="refund").locator(".badge")
    await expect(badge).to_have_text("waiting")
    await served.runtime.conversation("old").close()
    await expect(badge).to_have_text("closed")


async def test_the_inbox_comes_in_pages_and_is_pushed(shop, page):
    served, asked = await shop(), []
    for n in range(27):
        await served.runtime.conversation(f"c{n}", owner=f"o{n}").send("refund")
    await page.goto(f"{served.url}/#/approvals")
    owners = page.locator("#inbox .whose .chip")
    await expect(owners).to_have_count(25)
    await button(page, "Next").click()
    await expect(owners).to_have_text(["o25", "o26"])
    await expect(button(page, "Next")).to_be_disabled()

    await after_two_refreshes(page)
    page.on("request", lambda request: asked.append(request.url))
    await after_two_refreshes(page)
    assert not [url for url in asked if re.search("inbox|waiting|context", url)]
    # With the page's own refresh held up, only a push can bring these.
    await page.route("**/api/conversations?*", lambda route: None)
    await served.runtime.conversation("c27", owner="o27").send("refund")
    await expect(owners).to_have_text(["o25", "o26", "o27"])
    await served.runtime.conversation("c25").cancel()
    await expect(page.locator("#inbox header .badge").first).to_have_text("lapsed")
    await expect(page.locator("#pending")).to_have_text("27")
    await button(page, "Previous").click()
    await expect(owners.first).to_have_text("o0")
    await page.unroute_all(behavior="ignoreErrors")


async def test_a_card_tells_the_truth_about_edits_cuts_failures_and_outages(start, planner, page):
    @tool(approval=True)
    def refund(cents: int):
        return f"refunded {cents}"

    long = "word " * 300
    planner.plans = {long: call("refund", cents=500), "ship": call("ship")}
    ship = tool(lambda: "P-1", name="ship", deferred=True)
    runtime = await start(Agent("bot", tools=[refund, ship]), play=planner)
    await runtime.conversation("a").send(long)
    await runtime.conversation("b").send("ship")
    first, second = (page.locator("#inbox article").nth(n) for n in range(2))
    async with serving(runtime) as served:
        await page.goto(f"{served.url}/#/approvals")
        await expect(first.locator("li p")).to_have_text(re.compile("word…$"))
        await expect(first.locator(".title")).to_have_text(re.compile("…$"))
        await button(second, "Report a failure").click()
        await expect(second.get_by_role("alert")).to_contain_text("what went wrong")
        assert len(await runtime.pending()) == 1
        await button(first, "Edit").click()
        await first.locator("textarea").fill('{"cents": 250}')

    await button(first, "Approve").click()
    await expect(first.get_by_role("alert")).to_contain_text("The server did not answer")
    async with serving(runtime, port=served.http.base_url.port):
        await expect(first.get_by_role("alert")).to_have_count(0)
        await button(first, "Approve").click()
        await first.get_by_role("link", name="Open the conversation").click()
        await expect(page.locator(".step summary")).to_have_text("refund(cents=250)editedok")


async def test_pictures_a_stray_percent_sign_and_a_phone(shop, stranger):
    page, served = stranger, await shop()
    chat = served.runtime.conversation("c")
    for n in range(8):
        url = f"data:image/svg+xml;id={n};base64,{TALL}"
        await chat.send("", attachments=[Attachment(kind="image", url=url, filename=f"photo-{n}.svg")])
    await page.set_viewport_size({"width": 320, "height": 640})
    await page.goto(f"{served.url}/#token={STAFF}")
    await page.goto(f"{served.url}/#/c/100%")
    await page.reload()
    await expect(page.get_by_text("There is no such conversation.")).to_be_visible()
    brand, sign_out = (
        await page.locator(".brand").bounding_box(),
        await button(page, "Sign out").bounding_box(),
    )
    assert sign_out["y"] < brand["y"] + brand["height"] and sign_out["height"] < 40

    await page.goto(f"{served.url}/#/c/c")
    await expect(page.locator("#title")).to_have_text("photo-0.svg")
    await expect(page.locator("#conversations strong")).to_have_text("photo-0.svg")
    await expect(page.locator("#messages img").last).to_have_js_property("naturalHeight", 200)
    await expect(page.locator(".ending").last).to_be_in_viewport(ratio=1)
    await page.set_viewport_size({"width": 320, "height": 480})  # As when the keyboard comes up.
    await expect(page.locator(".ending").last).to_be_in_viewport(ratio=1)
    assert await page.evaluate("document.documentElement.scrollWidth") == 320


DRAW_IN_EVERY_FRAME = """async () => {
  const { redraw } = await import("./console/dom.js");
  const again = () => (redraw(), requestAnimationFrame(again));
  again();
}"""
FRAMES = "async () => { for (const _ of '1234') await new Promise(requestAnimationFrame); }"


@pytest.mark.parametrize("change", ["pictures", "keyboard", "turning"])
async def test_a_draw_before_the_news_of_a_new_size_keeps_the_end_or_the_readers_place(shop, page, change):
    """On a busy machine, a draw comes between a change of layout and the event that tells of it."""

    async def resize():
        if change == "pictures":
            await page.locator("#messages img").evaluate_all(
                "all => all.forEach((one) => (one.height = one.height > 50 ? 50 : 200))"
            )
            await page.evaluate(FRAMES)
            await page.locator("#messages img").last.dispatch_event("load")
        else:
            size = {"width": 320, "height": 480} if change == "keyboard" else {"width": 640, "height": 400}
            await page.set_viewport_size(upright if page.viewport_size == size else size)
        await page.evaluate(FRAMES)

    served, upright = await shop(), {"width": 320, "height": 640}
    picture = Attachment(kind="image", url=f"data:image/svg+xml;base64,{TALL}")
    for words in ["A few words. " * 20] * 3 + [""]:
        await served.runtime.conversation("c").send(words, attachments=[picture])
    await page.set_viewport_size(upright)
    await page.goto(f"{served.url}/#/c/c")
    await expect(page.locator(".ending")).to_have_count(4)
    await expect(page.locator("#messages img").last).to_have_js_property("naturalHeight", 200)
    await page.evaluate(DRAW_IN_EVERY_FRAME)
    for _ in range(2):
        await resize()
        await expect(page.locator(".ending").last).to_be_in_viewport(ratio=1)

    await page.locator("#scroller").evaluate("chat => (chat.scrollTop = 0)")
    await page.evaluate(FRAMES)
    for _ in range(2):
        await resize()
        await expect(page.locator("#scroller")).to_have_js_property("scrollTop", 0)
