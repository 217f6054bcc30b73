"""Every Python sample in the manual runs, against the emulator. A page's samples share their names."""

import ast
import asyncio
import inspect
import re
import socket
from pathlib import Path

import pytest
import uvicorn
from helpers import until
from samples import PAGES, ROOT, run, samples

from callboard import Agent, Team
from callboard.testing import call, transfer


def play(request):
    if request.results:
        return "Done."
    if "final_result" in request.tools:  # The judge of pydantic-evals.
        return call("final_result", reason="It says the same.", score=1, **{"pass": True})
    if "refund" in request.tools and "refund order" in request.last.text:
        return call("refund", order="7", cents=9_900)
    return transfer("billing") if request.agent == "triage" else "Hello."


# These run in tests/cluster, in test_application.py, and below.
ELSEWHERE = ("docs/cluster.md", "docs/application.md", "docs/serving.md")


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page) and page not in ELSEWHERE])
@pytest.mark.slow
def test_the_samples_of_a_page_run(page, emulator, monkeypatch, tmp_path, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", emulator.base_url)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    emulator.play, names = play, {"__name__": "__main__"}
    for sample in samples(page):
        asyncio.run(run(sample, names))
        for name in [
            node.name for node in ast.parse(sample).body if getattr(node, "name", "").startswith("test_")
        ]:
            outcome = names[name](*map(request.getfixturevalue, inspect.signature(names[name]).parameters))
            if inspect.iscoroutine(outcome):
                asyncio.run(outcome)
    assert emulator.refusals == []
    if page == "docs/replay.md":
        assert [case.assertions["LLMJudge"].value for case in names["verdicts"].cases] == [True]
    if page in ("docs/tools.md", "docs/tutorial.md"):
        assert "Refunded 9900 cents" in emulator.requests[-1].last.text


@pytest.mark.slow
async def test_the_samples_on_serving_run_against_each_other(emulator, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    emulator.play = lambda request: str(request.texts("user"))
    as_client, as_host = samples("docs/serving.md")
    names = {"team": Team(Agent("desk"), model=emulator.model()), "token": "a-token-for-the-staff"}
    await run(as_host, names)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(names["app"], log_level="warning"))
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started, 120)
        as_client = as_client.replace(":8000", f":{listener.getsockname()[1]}/desk")
        try:
            await asyncio.to_thread(exec, as_client.replace("the token", names["token"]), names)
        finally:
            server.should_exit = True
            await serving
    assert names["second"].output_text == "['I was charged twice', 'Refund one']"


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", (ROOT / page).read_text()):
        file: Path = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
