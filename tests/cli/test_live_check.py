import re

import pytest

from callboard.testing import Emulator, call, faults

TEAM = """
from pydantic import BaseModel
from callboard import Agent, Model, Team

class Verdict(BaseModel):
    cents: int

def refund(cents: int):
    raise SystemExit("A check must run no tool.")

tools = [refund, {{"type": "web_search"}}][:{tools}]
team = Team(Agent("billing", tools=tools, output=Verdict), model={model})
"""


def capable(request):
    if "look_up_order" in request.tools and not request.results:
        return call("look_up_order", order="1041")
    return call("refund", cents=1) if "refund" in request.tools else {"cents": 4217}


@pytest.fixture
def check(callboard, folder):
    def run(model, tools=1):
        (folder / "desk.py").write_text(TEAM.format(model=model, tools=tools))
        return callboard("check", "desk.py", "--live")

    return run


def test_each_model_and_fallback_is_tried_with_what_the_team_needs(check, emulator):
    emulator.play = capable
    spare = f"Model('spare', api='messages', vendor='anthropic', base_url={emulator.base_url!r})"
    done = check(f"Model('main', state='chain', vendor='openai', fallback={spare})", tools=2)
    main, fallback = (
        [" ".join(line.split()) for line in part.splitlines()] for part in done.out.split("\n\nModel ")[1:]
    )
    assert main[:-1] == [
        "main (api='responses'), for billing",
        "ok answers",
        "ok keeps history",
        "ok calls a tool and uses its result",
        "ok gives a typed answer after a tool",
        "ok accepts the tools of billing",
        "ok accepts an image",
    ]
    assert main[-1].startswith("Used 8 calls") and fallback[1:-1] == [main[1], *main[3:-1]]
    assert done.status == 0 and not emulator.refusals
    assert not any("web_search" in request.tools for request in emulator.requests)


def test_without_live_no_model_is_called(callboard, emulator):
    assert callboard("check", "shop.py").status == 0 and not emulator.requests


def test_what_was_learnt_of_a_server_becomes_advice(check):
    def play(request):
        return (
            faults.HttpError(400, "Could not process image") if request.last.attachments else capable(request)
        )

    with Emulator(play, vendor="deepseek") as server:
        done = check(f"Model('main', api='chat', base_url={server.base_url!r})")
    assert "Set vendor='deepseek'" in done.out and "Set context_window" in done.out
    assert "no     accepts an image" in done.out and done.status == 0


@pytest.mark.parametrize(
    ("server", "options", "told"),
    [
        ({"api_key": "other"}, "", "FAILED answers: .*Set OPENAI_API_KEY"),
        ({"vendor": "mistral"}, "", r"FAILED answers: .*api='chat'"),
        ({"vendor": "ollama"}, "state='chain'", "FAILED keeps history: .*state='local'"),
        (
            {"vendor": "vllm"},
            "vendor='openai'",
            "FAILED gives a typed answer after a tool: The model made no call",
        ),
        ({}, "api_key_env='UNSET_KEY'", "FAILED answers: .*UNSET_KEY is not set"),
    ],
)
def test_a_failure_says_what_to_set(check, monkeypatch, server, options, told):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with Emulator(capable, **server) as running:
        done = check(f"Model('main', base_url={running.base_url!r}, {options})")
    assert done.status == 1 and re.search(told, done.out)
