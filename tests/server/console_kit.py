"""Chromium for the console's tests, and axe-core to check what it shows."""

import shutil
from contextlib import asynccontextmanager
from pathlib import Path

from helpers import missing
from playwright.async_api import async_playwright, expect

AXE = Path(__file__).parents[2] / ".cache/ag-ui/node_modules/axe-core/axe.min.js"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=30_000)


@asynccontextmanager
async def open_page():
    if not (chromium := shutil.which("chromium")):
        missing("Chromium is not on PATH. Run .ci/browser.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = await (await browser.new_context(viewport={"width": 1360, "height": 800})).new_page()
        problems = []
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
        yield page
        await browser.close()
    assert not problems


async def say(page, text):
    await page.get_by_role("textbox", name="Message").fill(text)
    await page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def check_accessibility(page):
    if not AXE.is_file():
        missing("axe-core is not installed. Run .ci/browser.")
    await expect(page.locator(".paused")).to_have_count(0)
    await page.evaluate(AXE.read_text())
    found = await page.evaluate("axe.run()")
    assert found["passes"]
    serious = [one for one in found["violations"] if one["impact"] in ("serious", "critical")]
    assert [
        (one["id"], node["html"], node["failureSummary"]) for one in serious for node in one["nodes"]
    ] == []
