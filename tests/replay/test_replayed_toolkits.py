"""Replays, and the record of model calls, where files, commands, memory, skills and tool search took part."""

import pytest
from files_kit import PNG, read, results, run, stored_contents, write

from callboard import Agent, CommandResult, Sandbox, Team, TeamError, Workspace, tool
from callboard.testing import call, replay, save_conversations


class Fake(Sandbox):
    seconds, network = 5, False

    def __init__(self):
        self.is_installed = True

    def check(self):
        if not self.is_installed:
            raise TeamError("No sandbox here.")

    async def run(self, command, folder, read_only):
        (folder / "out").write_text(command)
        return CommandResult("ran", 0) if self.is_installed else CommandResult("ran again", 1)


@tool(on_demand=True)
def track_parcel(number: str) -> str:
    """Say where a parcel is."""
    return "In Leiden."


def play(request):
    """It follows its memory and its skill."""
    done = results(request)
    steps = [
        call("load_skill", name="parcels"),
        call("search_tools", query="parcel"),
        call("track_parcel", number=done[0].split()[-1] if done else ""),
        read("label.png"),
        write("answer", "Dutch" if "in Dutch" in request.seen[0].text else "English"),
        run("make"),
        call("memory_edit_file", path="MEMORY.md", old="Dutch", new="Frisian"),
    ]
    return steps[len(done)] if len(done) < len(steps) else "done"


@pytest.fixture
def sandbox():
    return Fake()


@pytest.fixture
def desk(tmp_path, sandbox):
    def declare(number=7):
        (folder := tmp_path / "parcels").mkdir(exist_ok=True)
        (folder / "SKILL.md").write_text(f"---\nname: parcels\ndescription: Parcels.\n---\nTrack {number}")
        tools = [Workspace(commands=sandbox), Workspace("memory", scope="owner"), track_parcel]
        return Agent("desk", tools=tools, skills=[folder])

    return declare


@pytest.fixture
async def chat(start, desk):
    runtime = await start(desk(), play=play)
    await runtime.conversation("only files").files.put("a", "text")
    chat = runtime.conversation("job", owner="ann")
    await chat.workspace("memory").put("MEMORY.md", "Ann writes in Dutch.")
    await chat.files.put("label.png", PNG)
    await chat.send("Where is it?")
    return chat


def shown(emulator):
    return [(one.tools, [seen.text for seen in one.seen]) for one in emulator.requests]


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.slow
async def test_the_model_is_shown_the_same_and_nothing_runs(chat, desk, sandbox, emulator, store, is_saved):
    before, contents = shown(emulator), stored_contents(store)
    emulator.requests.clear()
    sandbox.is_installed = False
    team = Team(desk(), model=emulator.model())
    if is_saved:
        report = replay(team, *save_conversations(team, store.parent / "cases", store=store))
    else:
        report = replay(team, store=store)
    assert not report.changed, str(report)
    assert (shown(emulator), stored_contents(store)) == (before, contents)


async def test_an_edited_skill_is_tried(chat, desk, emulator, store):
    (changed,) = replay(Team(desk(number=8), model=emulator.model()), store=store).changed
    assert changed.difference.after == 'desk calls track_parcel({"number": "8"})'


async def test_the_recorded_calls_are_those_that_were_made(chat, emulator):
    for recorded, made in zip(await chat.model_calls(), emulator.requests, strict=True):
        assert {one.name for one in recorded.tools} == set(made.tools)
        assert recorded.instructions == made.instructions
        assert recorded.items[0].text == made.seen[0].text and "in Dutch" in made.seen[0].text
        assert [one.text for one in recorded.items if one.role == "tool"] == list(results(made))
