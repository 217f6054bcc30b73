import json
import shutil

from callboard.testing import call, transfer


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
