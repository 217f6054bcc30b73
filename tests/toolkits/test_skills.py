import os
import shutil
import subprocess
import sys
import tempfile

import pytest
from dialogue_kit import Crew, times_seen
from files_kit import PNG, need_sandbox, results, run
from helpers import asked

from callboard import Agent, TeamError, Worker, Workspace, tool
from callboard.testing import Emulator, assign, call

REFUNDS = "---\nname: refunds\ndescription: When money goes back.\n---\nAlways ask for the receipt.\n"
TEA = "---\nname: tea\ndescription: Tea.\n---\nOffer tea.\n"


@pytest.fixture
def skills(tmp_path):
    def make(files, folder="skills"):
        for path, content in files.items():
            (place := tmp_path / folder / path).parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / folder

    return make


def found(folder):
    return Agent("bot", skills=[folder]).toolkits[0].found


def load(name="refunds"):
    return call("load_skill", name=name)


def file(path):
    return call("read_skill_file", name="refunds", path=path)


async def test_a_skill_is_described_then_loaded_once(start, emulator, skills, mode):
    folder = skills(
        {"refunds/SKILL.md": REFUNDS, "refunds/ref/a.md": "Form A", "refunds/form.png": PNG, "other": "no"}
    )
    bot = Agent("bot", instructions="Help.", skills=[folder])
    shutil.rmtree(folder)
    crew = Crew(
        bot=[load(), [load(), load("refund"), file("ref/a.md"), file("../other")], file("form.png"), "done"]
    )
    await (await start(bot, play=crew, mode=mode)).conversation().send("go")
    first, *_, last = emulator.requests
    assert first.instructions.startswith("Help.") and "refunds: When money goes back." in first.instructions
    assert "receipt" not in str(first.body) and times_seen(last, "Always ask for the receipt.") == 1
    loaded, _, unknown, form, outside, _ = results(last)
    assert "form.png, ref/a.md" in loaded and "Did you mean 'refunds'?" in unknown
    assert form == "Form A" and "has no file" in outside and any(seen.attachments for seen in last.seen)


async def test_a_loaded_skill_outlives_summaries_and_a_restart(start, emulator, skills):
    def play(request):
        if not request.tools:
            return "A summary."
        return load() if len(emulator.requests) == 1 else "word " * 400

    bot = Agent("bot", skills=[skills({"SKILL.md": REFUNDS}, "refunds")])
    for _ in range(2):
        chat = (await start(bot, play=play, mode={"context_window": 3_000})).conversation("long")
        for _ in range(8):
            await chat.send("more " * 200)
    last = emulator.requests[-1]
    assert times_seen(last, "A summary.") == times_seen(last, "Always ask for the receipt.") == 1


def loads_on_request(request):
    if not request.tools and len(request.seen) == 1 and not request.last.text.startswith("hello"):
        return "A summary."
    words = request.last.text.split()
    return load(words[1]) if words[0] == "load" and not request.results else "ok"


@pytest.mark.parametrize("address", ["inline", None])
async def test_an_edited_skill_takes_the_place_of_the_loaded_one(start, emulator, skills, address):
    for rule in ("Always", "Never"):
        folder = skills({"refunds/SKILL.md": REFUNDS.replace("Always", rule), "tea/SKILL.md": TEA})
        runtime = await start(Agent("bot", skills=[folder]), play=loads_on_request, address=address)
        chat = runtime.conversation("long")
        await chat.send("hello")
        assert times_seen(emulator.requests[-1], "ask for the receipt") == 0
        for name in ("refunds", "refunds", "tea"):
            await chat.send(f"load {name}")
        last = emulator.requests[-1]
        assert times_seen(last, "ask for the receipt") == times_seen(last, f"{rule} ask for") == 1
        assert times_seen(last, "Offer tea.") == 1
    assert times_seen(last, "You have loaded refunds") == 1 and times_seen(last, "no longer holds") == 2


async def test_a_removed_skill_is_withdrawn_behind_a_summary_too(start, emulator, skills, mode):
    mode = mode | {"context_window": 3_000}
    bot = Agent("bot", skills=[skills({"refunds/SKILL.md": REFUNDS})])
    chat = (await start(bot, play=loads_on_request, mode=mode)).conversation("long")
    for text in ["load refunds", *["hello " * 300] * 8]:
        await chat.send(text)
    assert [times_seen(emulator.requests[-1], one) for one in ("A summary.", "receipt")] == [1, 1]
    await (await start(Agent("bot"), play=loads_on_request, mode=mode)).conversation("long").send("hello")
    assert [times_seen(emulator.requests[-1], one) for one in ("receipt", "no longer holds")] == [0, 1]
    assert times_seen(emulator.requests[-1], "What this summary says of them") == 1


async def test_an_edited_skills_files_and_pages_are_withdrawn_too(start, emulator, skills):
    long = "Old limit.\n" + "A line.\n" * 2_000
    steps = [file("SKILL.md"), file("limits.md"), call("read_result", id="result-1"), "done", "done"]
    crew, mode = Crew(bot=steps), {"context_window": 20_000}
    for limits, times in [(long, 2), ("New limit.", 0)]:
        bot = Agent("bot", skills=[skills({"refunds/SKILL.md": REFUNDS, "refunds/limits.md": limits})])
        await (await start(bot, play=crew, mode=mode)).conversation("long").send("go")
        last = emulator.requests[-1]
        assert (times_seen(last, "Old limit."), times_seen(last, "receipt")) == (times, times // 2)
    assert all("no longer holds" in one for one in results(last))


@pytest.mark.parametrize("declared", [{"context_window": 8_000}, {}])
async def test_a_skill_that_was_clipped_can_be_read_and_loaded_again(start, skills, declared):
    text = "---\nname: s{0}\ndescription: Rules.\n---\n" + "word " * 800 + "Middle of s{0}. " + "word " * 800
    bot = Agent("bot", skills=[skills({f"s{n}/SKILL.md": text.format(n) for n in range(6)})])
    find = call("read_result", id="result-2", find="Middle")
    with Emulator(
        Crew(bot=[[load(f"s{n}") for n in range(6)], find, load("s0"), "done"]), context_window=8_000
    ) as small:
        await (await start(bot, model=small.model(**declared))).conversation().send("go")
        page, again = results(small.requests[-1])[-2:]
    assert "Middle of s1." in page and "Middle of s0." in again


@pytest.mark.parametrize("declared", [{"context_window": 16_000}, {}])
async def test_skills_that_fill_the_window_give_way_oldest_first(start, skills, declared):
    text = "---\nname: s{0}\ndescription: Rules.\n---\n" + "A rule.\n" * 2_400 + "End of s{0}."
    folder = skills({f"s{n}/SKILL.md": text.format(n) for n in range(9)})
    with Emulator(loads_on_request, context_window=16_000) as small:
        chat = (await start(Agent("bot", skills=[folder]), model=small.model(**declared))).conversation()
        for n in [*range(9), 0]:
            assert (await chat.send(f"load s{n}")).text == "ok"
            assert times_seen(small.requests[-1], f"End of s{n}.") == 1
        assert times_seen(small.requests[-1], "End of s1.") == 0
        before = len(small.requests)
        await chat.send("hello")
        assert len(small.requests) == before + 1


async def test_a_kept_result_that_gave_way_can_be_read_without_a_second_call(start, emulator):
    opened = []

    @tool(keep=True)
    def open_ticket():
        opened.append(1)
        return "A line.\n" * 500 + f"Ticket {len(opened)}."

    steps = [*[call("open_ticket")] * 6, call("read_result", id="result-1", find="Ticket"), "done"]
    bot = Agent("bot", tools=[open_ticket])
    await (await start(bot, play=Crew(bot=steps), mode={"context_window": 4_000})).conversation().send("go")
    assert "Ticket 1." in results(emulator.requests[-1])[-1] and len(opened) == 6


async def test_a_command_runs_the_scripts_of_its_own_agents_skills_only(start, emulator, skills):
    need_sandbox()
    folder = skills({"refunds/SKILL.md": REFUNDS, "refunds/sum.sh": "#!/bin/sh\necho 42"})
    (folder / "refunds/sum.sh").chmod(0o755)
    repo, script = Workspace(commands=True), run("/skills/refunds/sum.sh; touch /skills/refunds/x")
    lead = Agent("lead", tools=[repo], skills=[folder], workers=[Worker("other")])
    crew = Crew(lead=[load(), script, assign("other", "try"), "done"], other=[script])
    await (await start(lead, Agent("other", tools=[repo]), play=crew)).conversation().send("go")
    loaded, ran, _ = results(asked(emulator, "lead")[-1])
    assert "/skills/refunds" in loaded and "\n42\n" in ran and "Read-only" in ran
    assert "42" not in results(asked(emulator, "other")[-1])[0]


async def test_the_skills_of_a_killed_process_are_removed_by_the_next(start, skills, tmp_path, monkeypatch):
    folder = skills({"SKILL.md": REFUNDS}, "refunds")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    program = (
        "import os, sys; from callboard.toolkits.skills import Skills\n"
        "(lay_out,) = Skills([sys.argv[1]], can_run=True).resources().values()\n"
        "next(held := lay_out()); os._exit(0)"
    )
    subprocess.run(
        [sys.executable, "-c", program, folder], env=os.environ | {"TMPDIR": str(temporary)}, check=True
    )
    assert list(temporary.rglob("SKILL.md"))
    await (await start(Agent("bot", skills=[folder]), play=Crew())).conversation().send("hello")
    assert not list(temporary.rglob("SKILL.md"))


async def test_a_skill_waives_no_approval(start, skills):
    folder = skills({"refunds/SKILL.md": REFUNDS.replace("name:", "allowed-tools: pay\nname:")})
    bot = Agent("bot", tools=[tool(lambda: "paid", name="pay", approval=True)], skills=[folder])
    reply = await (await start(bot, play=Crew(bot=[load(), call("pay")]))).conversation().send("go")
    assert [approval.tool for approval in reply.approvals] == ["pay"]


@pytest.mark.parametrize(
    ("text", "description", "problem"),
    [
        (("\ufeff" + REFUNDS).replace("\n", "\r\n"), "When money goes back.", None),
        (REFUNDS.encode("utf-16"), "When money goes back.", None),
        (REFUNDS.replace("name:", "metadata:\n  a:\n    b: [1]\nname:"), "When money goes back.", None),
        (REFUNDS.replace("When money", ">\n  When\n  money"), "When money goes back.", None),
        (REFUNDS.replace("When", "Use when: the"), "Use when: the money goes back.", "not valid YAML"),
        (REFUNDS.replace("When money goes back.", "x" * 2000), "x" * 2000, "at most 1,024"),
        (REFUNDS.replace("name: refunds\n", ""), "When money goes back.", "no name"),
        ("Always ask for the receipt.", "Always ask for the receipt.", "no front matter"),
    ],
)
def test_skills_as_people_save_them(skills, text, description, problem):
    skill = found(skills({"deep/refunds/SKILL.md": text}))["refunds"]
    assert (skill.description, skill.instructions) == (description, "Always ask for the receipt.")
    assert problem in skill.problems[0] if problem else not skill.problems


def test_keys_and_links_to_the_outside_stay_behind(skills, tmp_path):
    folder = skills(
        {"refunds/SKILL.md": REFUNDS, "refunds/.env": "KEY=1", "refunds/.git/a": "", "common.md": "c"}
    )
    (tmp_path / "secret").write_text("key")
    (folder / "refunds/out").symlink_to(tmp_path / "secret")
    (folder / "refunds/in").symlink_to(folder / "common.md")
    skill = found(folder)["refunds"]
    assert (list(skill.files), len(skill.problems)) == (["SKILL.md", "in"], 2)


def test_wrong_folders_are_named(skills, tmp_path):
    with pytest.raises(TeamError, match="does not exist"):
        found(tmp_path / "nowhere")
    with pytest.raises(TeamError, match=r"no SKILL\.md"):
        found(tmp_path)
    with pytest.raises(TeamError, match="two skills are named 'refunds'"):
        found(skills({"a/SKILL.md": REFUNDS, "b/SKILL.md": REFUNDS + "More."}))
