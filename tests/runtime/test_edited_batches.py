"""A batch never passes off an earlier team's answers as the present one's."""

import os
import subprocess
import sys

import pytest

from callboard import Agent, Conflict, Item
from callboard.team.digest import digest_of
from callboard.testing import faults

TEAM = """
from callboard import *
from pydantic import BaseModel

LABELS = ["billing", "shipping"]

class Label(BaseModel):
    name: str

def normal(text):
    return text.lower() in {"a", "b", "c"}

def look_up(order: str, limit: int = 3):
    return normal(order), LABELS

team = Team(
    Agent("a", instructions="Label.", tools=[look_up], handoffs=[Handoff("b", filter=filters.redact("x"))]),
    Agent("b", output=Label),
    model=Model("m", settings={"temperature": 0}, timeout=5),
    limits=Limits(model_calls=9),
)
"""


def digest(code):
    exec(compile(code, "desk.py", "exec"), names := {"__name__": "desk"})
    return digest_of(names["team"])


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("Label.", "Label it.", True),
        ('"shipping"', '"other"', True),
        ("name: str", "name: int", True),
        ("lower", "upper", True),
        ("= 3", "= 4", True),
        ('redact("x")', 'redact("y")', True),
        ('Model("m"', 'Model("n"', True),
        (": 0}", ": 1}", True),
        ("timeout=5", "timeout=9, base_url='http://localhost:1/v1'", False),
        ("calls=9", "calls=99", False),
        ("def normal", "# A comment.\n\ndef normal", False),
    ],
)
def test_an_edit_counts_if_it_can_change_an_answer(old, new, matters):
    assert old in TEAM and (digest(TEAM) != digest(TEAM.replace(old, new))) == matters


@pytest.mark.slow
def test_the_digest_is_the_same_in_another_process():
    program = TEAM + "from callboard.team.digest import digest_of\nprint(digest_of(team))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == digest(TEAM)


async def test_old_answers_are_refused_kept_or_made_again(start, emulator):
    async def answers(instructions, keys, **options):
        runtime = await start(Agent("a", instructions=instructions), play=lambda asked: asked.instructions)
        outcomes = runtime.map([Item("Row", key=key) for key in keys], name="march", **options)
        return {one.key: one.reply.text async for one in outcomes}

    assert await answers("one", "a") == {"a": "one"}
    with pytest.raises(Conflict, match=r'before the team was edited.*"rerun".*tools then run again.*"keep"'):
        await answers("two", "a")
    assert await answers("two", "ab", if_edited="keep") == {"a": "one", "b": "two"}
    assert (
        await answers("two", "ab", if_edited="rerun")
        == await answers("two", "ab")
        == dict.fromkeys("ab", "two")
    )
    assert await answers("three", "ab", if_edited="keep") == dict.fromkeys("ab", "two")
    assert len(emulator.requests) == 3


async def test_a_failed_item_goes_on_under_the_mended_team(start):
    runtime = await start(Agent("a"), play=lambda _: faults.server_error())
    assert [bool(one.error) async for one in runtime.map(["Row"], name="march")] == [True]
    runtime = await start(Agent("a", instructions="Mended."), play=lambda _: "Fine.")
    for is_stored in (False, True):
        (outcome,) = [one async for one in runtime.map(["Row"], name="march")]
        assert (outcome.reply.text, outcome.is_from_earlier_run) == ("Fine.", is_stored)
