import json
import shutil

import pytest

from callboard.cli.teams import load_team
from callboard.replay import replays
from callboard.testing import call, replay, transfer


def test_a_saved_conversation_needs_no_store_and_a_change_sets_the_status(callboard, emulator, folder):
    def play(request):
        if request.agent == "triage":
            return transfer("billing")
        return request.last.text if request.results else call("look_up", order="7")

    emulator.play = play
    callboard("run", "shop.py", "Is it paid?", "-c", "case/1")
    assert callboard("replay", "shop.py").status == 0
    assert callboard("replay", "shop.py", "-c", "case/1", "--save", "cases").out == "cases/case%2F1.json\n"
    shutil.rmtree(folder / ".callboard")

    same = callboard("replay", "shop.py", "cases", "--json")
    (pair,) = json.loads(same.out)["conversations"][0]["turns"]
    assert (same.status, pair["after"], "looking" in same.err) == (0, "order 7 is paid", False)
    emulator.play = lambda _: "No idea.\x1b[2J"
    changed = callboard("replay", "shop.py", "cases/case%2F1.json")
    assert (
        changed.status == 4
        and "before: triage hands off to billing" in changed.out
        and "\x1b" not in changed.out
    )
    assert "no store" in callboard("replay", "shop.py").err


def test_a_large_attachment_beside_a_written_file_is_replayed_and_shown(callboard, emulator, folder):
    (folder / "filer.py").write_text(
        "from callboard import *\nteam = Team(Agent('a', tools=[Workspace()]), model='emulated', name='t')"
    )
    (folder / "receipt.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(100_000))
    emulator.play = lambda one: "Saved." if one.results else call("write_file", path="a.md", text="$12")
    callboard("run", "filer.py", "File this", "--attach", "receipt.png", "-c", "c")
    assert callboard("replay", "filer.py").out.startswith("0 of 1 conversation changed.\n")
    assert "write_file" in callboard("show", "filer.py", "-c", "c", "--calls").out


@pytest.mark.parametrize("step", ["whole_records", "stored_records"], ids=["reading", "playing"])
def test_one_conversation_that_fails_leaves_the_others(callboard, emulator, folder, monkeypatch, step):
    works = getattr(replays, step)

    async def fail_for_one(chat):
        if chat.id == "bad":
            raise ValueError("damaged")
        return await works(chat)

    emulator.play = lambda _: "Hello."
    for id in ("first", "bad", "last"):
        callboard("run", "shop.py", "Hi", "-c", id)
    monkeypatch.setattr(replays, step, fail_for_one)
    played = callboard("replay", "shop.py", "--concurrency", "1")
    assert played.status == 1 and "bad could not be replayed: ValueError('damaged')" in played.out
    assert "0 of 3 conversations changed. 1 could not be replayed.\nModel calls: 2 -> 2." in played.out
    assert [one.conversation for one in replay(load_team("shop.py")).changed] == ["bad"]
    if step == "whole_records":
        saved = callboard("replay", "shop.py", "--save", "cases")
        assert saved.status == 1 and "bad: ValueError('damaged')" in saved.err
        assert sorted(path.stem for path in (folder / "cases").iterdir()) == ["first", "last"]
