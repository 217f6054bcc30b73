"""Takeovers, pending calls, notes and queued messages in the console, in Chromium."""

import pytest
from console_kit import button, say
from playwright.async_api import expect
from test_served_later_work import office  # noqa: F401

from callboard import Agent, Handoff, Person, filters
from callboard.testing import transfer


@pytest.mark.slow
async def test_staff_read_what_was_handed_over_answer_and_hand_back(serve, planner, page):
    planner.plans["card 4111"] = transfer("staff")
    bot = Agent("bot", handoffs=[Handoff("staff", filter=filters.redact("4111"))])
    served = await serve(bot, Person("staff", handoffs=["bot"]), play=planner)
    chat = served.runtime.conversation()
    await chat.send("card 4111")
    await chat.send("<b>anyone?</b>")
    await page.goto(f"{served.url}/#/approvals")
    await button(page, "Read what was handed over").click()
    await expect(page.locator("dialog li p")).to_have_text(["card [redacted]", "<b>anyone?</b>"])
    await page.keyboard.press("Escape")
    await page.get_by_role("textbox", name="Answer").fill("Ann here.")
    await button(page, "Answer").click()
    await expect(page.locator("#inbox .approval[data-open]")).to_have_count(0)
    assert (await chat.wait()).text == "Ann here."

    await page.get_by_role("link", name="Open the conversation").click()
    await button(page, "Write as the customer").click()
    await say(page, "thanks")
    await button(page, "Hand back to bot").click()
    await expect(page.locator(".by-agent").last).to_contain_text("botre thanks")


@pytest.mark.slow
async def test_what_waits_survives_a_reload_and_what_follows_comes_at_once(office, page):  # noqa: F811
    served = await office()
    chat = served.runtime.conversation("case")
    await chat.send("ship")
    await chat.post("never mind")
    await page.goto(f"{served.url}/#/c/case")
    await expect(page.locator(".by-user").last).to_contain_text("never mindqueued")
    await expect(page.locator("#messages .approval")).to_contain_text("Reference P/7")
    await page.get_by_role("textbox", name="Result").fill("delivered")
    await button(page, "Resolve").click()
    await expect(page.locator(".by-user p")).to_have_text(["ship", "never mind"])
    await chat.note("ping", delay=0.3)
    await expect(page.locator(".by-agent")).to_contain_text(["delivered", "re never mind", "heard ping"])
    await expect(page.locator("#messages .note p")).to_have_text(["Note from application: ping"])
