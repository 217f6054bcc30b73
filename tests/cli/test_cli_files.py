import json

import pytest
from dialogue_kit import Crew
from files_kit import edit

from callboard import BlockingRuntime
from callboard.cli.teams import load_team

TEAM = """
from callboard import Agent, Team, Workspace, tool

tools = [Workspace(max_bytes=100), tool(lambda: None, name="rare", on_demand=True)]
team = Team(Agent("coder", tools=tools, skills=["skills"]), name="coders", model="emulated")
"""
FILES = ("files", "coders.py", "-c", "job")


@pytest.fixture(autouse=True)
def _project(folder):
    (folder / "coders.py").write_text(TEAM)
    for path, text in {"skills/odd/SKILL.md": "Just text.", "repo/src/a.txt": "one", "b.txt": "b"}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def test_files_go_in_before_the_first_message_and_come_out_changed(callboard, folder, emulator, each_store):
    emulator.play, store = Crew(coder=[edit("src/a.txt", "one", "two")]), ("--store", each_store)
    assert callboard(*FILES, "--put", "repo", *store).status == 0
    assert callboard(*FILES, "--put", "b.txt", "--to", "docs/", *store).status == 0
    assert callboard("run", "coders.py", "go", "-c", "job", *store).out == "Edited src/a.txt.\n"
    assert callboard(*FILES, "--get", "src/a.txt", *store).out == "two"
    listed = json.loads(callboard(*FILES, "--json", *store).out)
    assert [one["path"] for one in listed] == ["docs/b.txt", "src/a.txt"]
    assert "docs/b.txt" in callboard(*FILES, *store).out
    callboard(*FILES, "--save", "out", *store)
    assert (folder / "out/src/a.txt").read_text() == "two"


def test_a_team_that_runs_is_not_disturbed(callboard, emulator, each_store):
    emulator.play = Crew()
    with BlockingRuntime(load_team("coders.py"), address="inline", store=each_store) as runtime:
        assert "running elsewhere" in callboard(*FILES, "--put", "repo", "--store", each_store).err
        assert runtime.conversation().send("still here").text == "still here"


def test_mistakes_are_named(callboard, folder):
    (folder / "large").write_bytes(bytes(101))
    assert "its limit is 100" in callboard(*FILES, "--put", "large").err
    assert "no file or folder" in callboard(*FILES, "--put", "nowhere").err
    assert "no conversation" in callboard("files", "coders.py", "-c", "typo").err


def test_put_can_be_repeated_but_no_file_hides_another(callboard, folder):
    (folder / "repo/b.txt").write_text("another")
    assert "b.txt" in callboard(*FILES, "--put", "b.txt", "--put", "repo").err
    assert callboard(*FILES, "--put", "b.txt", "--put", "repo/src/a.txt", "--to", "one").status == 2
    assert callboard(*FILES, "--put", "b.txt", "--put", "nowhere").status == 1
    assert callboard(*FILES, "--put", "b.txt", "--put", "repo/src/a.txt", "--to", "docs/").status == 0
    listed = json.loads(callboard(*FILES, "--json").out)
    assert [one["path"] for one in listed] == ["docs/a.txt", "docs/b.txt"]


@pytest.mark.parametrize(
    "words",
    [
        (*FILES, "--get", "a", "--get=b"),
        (*FILES, "--conversation", "other"),
        ("approvals", "--approve", "a", "--approve", "b"),
        ("purge", "--owner", "ann", "--owner", "bob"),
        ("run", "coders.py", "hi", "--data", "{}", "--data", '{"a": 1}'),
        ("usage", "--by", "day", "--by", "agent"),
    ],
)
def test_no_command_drops_a_value_of_a_repeated_option(callboard, words):
    refused = callboard(*words)
    assert refused.status == 2 and "only once" in refused.err


def test_putting_into_an_owners_memory_begins_their_conversation(callboard, folder, emulator):
    (folder / "own.py").write_text(TEAM.replace("max_bytes=100", '"memory", scope="owner"'))
    emulator.play, memory = Crew(), ("files", "own.py", "-c", "own", "--workspace", "memory")
    assert callboard(*memory, "--owner", "ann", "--put", "b.txt").status == 0
    assert callboard(*memory, "--get", "b.txt").out == "b"
    assert callboard("run", "own.py", "hi", "-c", "own").status == 0
    assert callboard(*memory, "--owner", "ann", "--get", "b.txt").out == "b"


def test_without_the_team_nothing_false_is_said_of_its_workspaces(callboard, folder):
    (folder / "drafts.py").write_text(TEAM.replace("max_bytes=100", '"drafts"'))
    assert callboard("files", "drafts.py", "-c", "job", "--put", "b.txt").status == 0
    for named in ((), ("--workspace", "nope"), ("--workspace", "drafts")):
        refused = callboard("files", "-c", "job", *named)
        assert refused.status == 2 and "TEAM" in refused.err


def test_check_lists_each_skill_with_its_flaws(callboard):
    printed = callboard("check", "coders.py").out
    assert "skill odd (1 file)\n    Warning: It has no front matter." in printed and "1 on demand" in printed
