"""The overview for whoever is on call, in Chromium."""

import re
from collections import Counter

import pytest
from console_kit import button, check_accessibility
from playwright.async_api import expect
from release_kit import Desk
from server_kit import STAFF, bearer, serving, with_tokens
from test_staff_routes import authenticate

from callboard import Agent, Price, Quota, TurnFailed, tool
from callboard.testing import Answer, call, faults

pytestmark = pytest.mark.slow


@pytest.fixture
async def busy(serve, planner, emulator, page):
    """Acme has spent $2 of its $2.50, and has a call that hangs and one that waits for it."""
    paid = Answer("Yes.", usage={"input_tokens": 1_000_000, "output_tokens": 0})
    planner.plans = {"paid": paid, "fail": faults.quota(), "hang": faults.hang(), "refund": call("refund")}
    bot = Agent("bot", tools=[tool(lambda: "refunded", name="refund", approval=True)])
    access = with_tokens(authenticate=authenticate)
    served = await serve(bot, play=planner, model=emulator.model(price=Price(2, 0)), access=access)
    runtime = served.runtime
    await runtime.set_quota("acme", Quota(cost=2.5, concurrent=1))
    await runtime.conversation(tenant="acme").send("paid")
    await runtime.conversation(tenant="globex").send("refund")
    with pytest.raises(TurnFailed):
        await runtime.conversation(tenant="globex").send("fail")
    for _ in range(2):
        await runtime.conversation(tenant="acme").post("hang")
    yield served
    for summary in await runtime.conversations(status="running"):
        await runtime.conversation(summary.id).close()


async def test_it_shows_how_turns_went_what_waits_and_the_quotas(busy, page):
    await page.goto(f"{busy.url}/#/overview")
    charts = page.locator(".chart")
    await expect(charts.locator("strong")).to_have_text(["2", "1", re.compile(r"[\d.]+ s"), "$2.00"])
    for period in ("Last 2 days", "Last 15 minutes"):
        async with page.expect_response("**/overview?*"):
            await page.get_by_label("Period").select_option(period)
        await expect(charts.nth(1).locator(".slot")).to_have_count(60 if "days" in period else 15)
        await expect(charts.nth(1).locator(".bar-mark")).to_have_count(1)
    await expect(page.locator("#waiting-now tr", has_text="quota")).to_contain_text("tenant acme (1)")
    await expect(page.locator("#waiting-now tr", has_text="The model of bot")).to_contain_text(
        "tenant acme (1)"
    )
    await expect(page.locator("#waiting-now")).to_contain_text("An approval1")
    tenants = page.locator("#tenants tbody tr")
    await expect(tenants).to_contain_text(["acme80%$2.00 this month$2.501", "globex"])
    await check_accessibility(page)

    await button(page, "Edit the quota of acme").click()
    await page.get_by_label("Cost, in US dollars").fill("1.05")
    await page.get_by_label("For each").select_option("week")
    await check_accessibility(page)
    await button(page, "Save").click()
    await expect(tenants.first).to_contain_text("used up$2.00 this week")
    assert [one.quota for one in await busy.runtime.quotas()] == [Quota(1.05, "week", 1)]

    await page.set_viewport_size({"width": 360, "height": 640})
    assert await page.locator("#overview").evaluate("page => page.scrollWidth") == 360
    await button(page.locator("#failures"), "quota").click()
    await expect(page.locator("#conversations strong")).to_have_text(["fail"])
    await expect(page.locator("#conversations")).to_be_visible()


async def test_a_tenants_staff_see_only_their_own_and_set_no_quota(busy, page):
    await page.context.set_extra_http_headers(bearer("acme"))
    await page.goto(f"{busy.url}/#/overview")
    await expect(page.locator("#tenants tbody tr")).to_contain_text(["acme80%"])
    await expect(page.locator(".chart strong").last).to_have_text("$2.00")
    await expect(page.locator("#me")).to_have_text("sam at acme")
    assert "globex" not in await page.content()
    await expect(page.get_by_role("button", name="quota")).to_have_count(0)
    await expect(page.get_by_role("link", name="Actors")).to_have_count(0)
    await page.goto(f"{busy.url}/#/actors")
    await expect(page.locator("#conversations li")).to_have_count(3)
    await expect(page.locator("#conversations")).to_be_visible()
    assert (await busy.get("/api/overview?minutes=0", STAFF)).status_code == 400


async def test_the_releases_of_a_trial_stand_side_by_side(start, emulator, store, page):
    desk = Desk(start, emulator, store)
    await desk.open()
    await desk.deploy("v2", traffic=50)
    replies = [await desk.runtime.conversation(f"c{n}").send("hi") for n in range(12)]
    turns = Counter(reply.release for reply in replies)
    async with serving(desk.runtime) as served:
        await page.goto(f"{served.url}/#/overview")
        table = page.locator("#releases")
        await expect(table.locator("th")).to_have_text(["Release", "v1", "v2"])
        for label, cells in {
            "State": ["current", "trial"],
            "Traffic": ["50%", "50%"],
            "Turns": [str(turns["v1"]), str(turns["v2"])],
            "Failures": ["0 (0%)", "0 (0%)"],
            "Cost of a turn": [re.compile(r"\$0\.0+[1-9]")] * 2,
        }.items():
            await expect(table.locator("tr", has_text=label).locator("td")).to_have_text([label, *cells])
        await check_accessibility(page)
        spent = (await served.get("/api/usage?by=release")).json()
    assert {one["release"]: one["usage"]["model_calls"] for one in spent} == turns


async def test_a_tenants_calls_without_a_price_are_not_shown_as_free(serve, planner, page):
    served = await serve(Agent("bot"), play=planner, access=with_tokens(authenticate=authenticate))
    await served.runtime.conversation(tenant="acme").send("hello")
    await page.context.set_extra_http_headers(bearer("acme"))
    await page.goto(f"{served.url}/#/overview")
    await expect(page.locator(".chart").last).to_contain_text("1 call at an unknown price")
