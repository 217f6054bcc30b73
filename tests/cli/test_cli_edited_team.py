"""The commands, after the team's file has been edited."""

import json
import sys

from callboard import Usage
from callboard.journal.base import Claimant
from callboard.journal.store import Store
from callboard.journal.writes import SpendingRow


def write_team(folder, members):
    (folder / "desk.py").write_text(f"from callboard import *\nteam = Team({members}, model='emulated')\n")
    sys.modules.pop("desk", None)


def test_a_batch_offers_both_ways_on_and_has_each_row_once(callboard, emulator, folder):
    emulator.play = lambda request: request.instructions
    (folder / "rows.csv").write_text("text\nRow\n")
    batch = ("batch", "desk.py", "rows.csv", "--out", "out.jsonl")
    write_team(folder, "Agent('a', instructions='old')")
    assert callboard(*batch).status == 0
    write_team(folder, "Agent('renamed', instructions='newer')")
    refused = callboard(*batch)
    assert refused.status == 1 and "--if-edited rerun" in refused.err and "--if-edited keep" in refused.err
    assert callboard(*batch, "--if-edited", "rerun").status == 0
    assert json.loads((folder / "out.jsonl").read_text())["text"] == "newer"
    (folder / "out.jsonl").unlink()
    assert "add --name rows-out" in callboard(*batch).err
    assert "1 had finished in an earlier run" in callboard(*batch, "--name", "rows-out").err
    assert "renamed" in callboard("usage", "desk.py").out and len(emulator.requests) == 2


def test_usage_marks_estimates(callboard):
    journal = Store.locate("desk.db", "").open()
    journal.claim(Claimant(shard=0, run="run", attempt=0), take_over=True)
    for agent, estimated in (("counted", 0), ("guessed", 1)):
        usage = Usage(model_calls=1, input_tokens=40, cost=2, estimated_calls=estimated)
        journal.write([SpendingRow(0, agent, "m", usage)])
    journal.close()
    _, counted, guessed, total, remark = callboard("usage", "--store", "desk.db").out.splitlines()
    assert "~" not in counted and "~40" in guessed and "~$4.00" in total and "1 call" in remark
