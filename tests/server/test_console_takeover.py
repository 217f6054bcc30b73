"""Staff finish what they start, in Chromium: a takeover, erasing a customer, and retrying failures."""

import re

import pytest
from console_kit import button, check_accessibility, say
from playwright.async_api import expect
from server_kit import bearer, with_tokens
from test_console_safety import KEPT, said

from callboard import Agent, Blocked, Person, TurnFailed, Workspace, tool
from callboard.testing import call, faults

pytestmark = pytest.mark.slow

ANN = "the-token-of-ann-from-staff"


async def test_staff_take_over_write_twice_and_hand_back(serve, planner, page):
    planner.plans["refund"] = call("refund")
    bot = Agent("bot", tools=[tool(lambda: "refunded", name="refund", approval=True)])
    access = with_tokens(staff_tokens={"ann": ANN})
    served = await serve(bot, Person("staff", handoffs=["bot"]), play=planner, access=access)
    chat = served.runtime.conversation("c")
    await chat.send("refund")
    await page.context.set_extra_http_headers(bearer(ANN))
    await page.goto(f"{served.url}/#/c/c")
    await expect(page.locator(".approval")).to_be_visible()
    await button(page, "Take over").click()
    await expect(page.locator("dialog")).to_contain_text("The open turn is cancelled")
    await button(page, "Take over as staff").click()
    await expect(page.locator(".divider.handoff")).to_have_text("ann took over as staff from bot")
    await expect(page.locator(".approval header .badge")).to_have_text(["lapsed", "needs an answer"])
    await page.get_by_role("textbox", name="Answer").fill("Ann here.")
    await button(page, "Answer").click()

    reply = page.get_by_role("textbox", name="Reply")
    await reply.fill("One moment.")
    await page.keyboard.press("Enter")
    await expect(page.locator(".by-agent").last).to_contain_text("staffOne moment. ann")
    await expect(reply).to_be_focused()
    await check_accessibility(page)

    # The customer gets in first, so what was being typed goes on below their message.
    await reply.fill("It is ref")
    await chat.send("Well?")
    await expect(reply).to_be_hidden()
    await page.keyboard.type("unded.")
    await expect(page.get_by_role("textbox", name="Answer").last).to_have_value("It is refunded.")
    await button(page, "Answer").click()
    await reply.fill("Goodbye.")
    await button(page, "Hand back to bot").dblclick()
    await expect(page.locator("#state")).to_have_text("idlebot is in control")
    words = ["Ann here.", "One moment.", "It is refunded.", "Goodbye."]
    assert [text for author, text in await said(chat) if author == "staff"] == words
    assert [author for author, _ in await said(chat)][-2:] == ["staff", "bot"]


async def test_a_customer_is_erased_in_one_step_that_says_what_will_go(serve, planner, page):
    served = await serve(Agent("bot", tools=[Workspace("memory", scope="owner")]), play=planner)
    for id, tenant in (("a", "acme"), ("b", "acme"), ("namesake", "globex")):
        await served.runtime.conversation(id, owner="kim-secret", tenant=tenant).send(f"case {id}")
    await served.runtime.conversation("a").workspace("memory").put("MEMORY.md", "Likes tea.")
    await served.runtime.conversation("b").note("ping", delay=3_600)
    await page.goto(f"{served.url}/#/c/a")
    await expect(page.locator("#workspaces")).to_contain_text("Owner's memoryMEMORY.md")
    await button(page, "Erase customer").click()
    for told in (
        "kim-secret at acme",
        "2 conversations",
        "case bcase a",
        "memory, with 1 file",
        "ends 1 timer",
    ):
        await expect(page.locator("dialog")).to_contain_text(told)
    await check_accessibility(page)
    assert len(await served.runtime.conversations()) == 3
    await button(page, "Erase the customer").click()
    await expect(page.locator("#conversations li")).to_contain_text(["case namesake"])
    await expect(page.locator("#conversations li")).to_have_count(1)
    assert not re.search("case [ab]|MEMORY", await page.evaluate(KEPT))
    again = served.runtime.conversation(owner="kim-secret", tenant="acme")
    await again.send("hello")
    assert await again.workspace("memory").list() == []


async def test_failed_conversations_have_a_badge_and_a_filter_and_are_retried_together(serve, planner, page):
    def guard(ctx, text):
        if "rude" in text:
            raise Blocked("That is rude.")

    planner.plans = {"one": faults.quota(), "two": faults.quota(), "three": faults.quota()}
    served = await serve(Agent("bot", input_guardrails=[guard]), play=planner)
    await served.runtime.conversation("fine").send("fine")
    for text in ("one", "two", "three", "rude"):
        with pytest.raises(TurnFailed):
            await served.runtime.conversation(text).send(text)
    await page.goto(f"{served.url}/#/c/rude")
    await expect(page.locator(".failure")).to_contain_text("That is rude.")
    await expect(page.locator("#state .badge")).to_have_text("failed")
    await expect(button(page, "Retry")).to_have_count(0)

    # This retry fails at once, and a second press would land on the next Retry.
    await page.get_by_role("link", name="three").click()
    await button(page, "Retry").click()
    await expect(page.locator(".failure")).to_have_count(2)
    await button(page, "Retry").hover()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    badges = page.locator("#conversations .badge")
    await expect(badges).to_have_text([*["failed"] * 4, "idle"])
    await page.get_by_label("Show", exact=True).select_option("failed")
    await expect(badges).to_have_count(4)
    await page.get_by_label("Error").select_option("blocked")
    await expect(page.locator("#conversations strong")).to_have_text(["rude"])
    await page.get_by_label("Error").select_option("quota")
    await page.get_by_label("Failed since").select_option("Last hour")
    await expect(badges).to_have_count(3)
    await expect(page.locator("#toast")).to_be_hidden()
    assert (await served.runtime.conversation("three").summary()).turns == 2

    planner.plans = {}
    await button(page, "Retry all…").click()
    await expect(page.locator("dialog")).to_contain_text("3 × quota")
    await check_accessibility(page)
    assert len(await served.runtime.conversations(failed=True)) == 4
    await button(page, "Retry 3 conversations").click()
    await expect(page.get_by_text("Nothing matches.")).to_be_visible()
    await expect(page.locator(".by-agent")).to_contain_text("re three")
    assert [one.id for one in await served.runtime.conversations(failed=True)] == ["rude"]
    await say(page, "thanks")
    await expect(page.locator("#state .badge")).to_have_text("idle")
