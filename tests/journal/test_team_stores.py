"""A team keeps its store through edits and moves, and gets no other team's."""

import runpy
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from sample_stores import load_sample

from callboard import StoreError
from callboard.journal.store import Store
from callboard.journal.team_stores import find_store

DESK = "team = Team(Agent('triage'), Agent('billing'), model='m')"
MAKE = "def make(*names):\n    made = Team(*map(Agent, names), model='m')\n    return made\n"


@pytest.fixture(params=["folder", "postgres"])
def store(request, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return None if request.param == "folder" else request.getfixturevalue("postgres").new_database()


@pytest.fixture
def run(store):
    """Writes a file and runs it. Gives the name of the store of its `team`, or of each of its `teams`."""

    def name_of(team):
        found = find_store(team, store, claim=True)
        found.open().close()
        assert find_store(team, store) == found
        return found.team

    def run_file(code, file="desk.py"):
        Path(file).write_text(f"from callboard import Agent, Team\n{code}\n")
        made = runpy.run_path(file)
        return [name_of(team) for team in made["teams"]] if "teams" in made else name_of(made["team"])

    return run_file


@pytest.mark.parametrize(
    "edited",
    [
        "team = Team(Agent('billing'), Agent('triage'), model='m')",
        "team = Team(Agent('front'), Agent('billing'), model='m')",
        "team = Team(Agent('front'), Agent('money'), model='m')",
        "team = Team(Agent('new'), Agent('triage'), Agent('billing'), model='m')",
        "desk = Team(Agent('billing', instructions='Be kind.'), Agent('triage'), model='m')\nteams = [desk]",
        MAKE + "team = make('front', 'billing')",
        "team = Team(Agent('front'), model='m', name='triage')",
    ],
)
def test_an_edited_team_keeps_its_store(run, edited):
    assert run(DESK) == "triage"
    assert run(edited) in ("triage", ["triage"])
    assert run(DESK) == "triage"


def test_a_team_in_a_function_keeps_its_store_through_a_rename(run):
    main = "teams = []\ndef main():\n    team = Team(Agent({!r}), model='m')\n    teams.append(team)\nmain()"
    assert run(main.format("triage")) == run(main.format("front")) == ["triage"]


def test_teams_that_begin_alike_have_a_store_each(run):
    staff = "team = Team(Agent('triage'), Agent('payroll'), model='m')"
    for _ in range(2):
        assert (run(staff, "staff.py"), run(DESK), run(DESK, "copy.py")) == (
            "triage",
            "desk-triage",
            "copy-triage",
        )


@pytest.mark.parametrize(
    "code",
    [
        "a = Team(Agent('triage'), model='m')\nb = Team(Agent('triage'), model='m')\nteams = [a, b]",
        MAKE + "a = make('triage')\nb = make('triage')\nteams = [a, b]",
        MAKE + "teams = [make('triage', other) for other in ('sales', 'support')]",
    ],
)
def test_two_teams_in_one_file_have_a_store_each(run, code):
    assert run(code) == run(code) == ["triage", "desk-triage"]


def test_a_loop_that_gains_a_team_gives_it_a_new_store(run):
    assert run(MAKE + "teams = [make(name) for name in ['sales']]") == ["sales"]
    assert run(MAKE + "teams = [make(name) for name in ['legal', 'sales']]") == ["legal", "sales"]


def test_two_scripts_that_ask_one_function_for_their_team_share_its_store(run):
    run(MAKE + "teams = []", "makers.py")
    script = "import runpy\nteam = runpy.run_path('makers.py')['make']('triage')"
    assert run(script, "web.py") == run(script, "worker.py") == "triage"


def test_a_moved_file_keeps_its_store_unless_its_members_changed_too(run):
    run(DESK)
    Path("desk.py").unlink()
    assert run(DESK, "support.py") == "triage"
    Path("support.py").unlink()
    with pytest.raises(StoreError, match=r"write Team\(..., name='triage'\)"):
        run("team = Team(Agent('front'), Agent('billing'), model='m')", "help.py")
    assert run("team = Team(Agent('front'), Agent('billing'), model='m', name='other')", "help.py") == "other"


@pytest.mark.slow
def test_a_new_name_does_not_silently_begin_an_empty_store(run, store):
    run(DESK)
    named = DESK.replace("model=", "name='shop', model=")
    with pytest.raises(StoreError, match=r"name='triage'.*To start without"):
        run(named)
    Store.locate(store or ".callboard/shop.db", "shop").open().close()
    assert run(named) == "shop"


def test_a_store_from_before_claims_is_found_by_its_name_and_by_one_team_only(run, store):
    Path(".callboard").mkdir()
    load_sample(store or ".callboard/shop.db", "format_2_shop")
    for other in ("Agent('billing'), Agent('shop')", "Agent('front'), Agent('billing')"):
        with pytest.raises(StoreError, match="name='shop'"):
            run(f"team = Team({other}, model='m')")
    assert run("team = Team(Agent('poet'), model='m')", "poems.py") == "poet"
    assert run("team = Team(Agent('shop'), Agent('billing'), model='m')") == "shop"
    assert run("team = Team(Agent('billing'), Agent('front'), model='m')") == "shop"
    with pytest.raises(StoreError, match="name='shop'"):
        run("team = Team(Agent('shop'), model='m')", "other.py")
    with closing(Store.locate(store or ".callboard/shop.db", "shop").open(read_only=True)) as journal:
        assert journal.format == 2


@pytest.mark.parametrize("store", ["folder"], indirect=True)
def test_a_project_can_be_copied_and_git_ignores_its_stores(run, tmp_path, monkeypatch):
    run(DESK)
    monkeypatch.chdir(shutil.copytree(Path.cwd(), tmp_path / "copy"))
    assert run(DESK.replace("triage", "front")) == "triage"
    subprocess.run(["git", "init", "--quiet"], check=True)
    added = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], text=True)
    assert added.split() == ["desk.py"]


def test_a_name_does_not_take_the_store_of_a_team_that_only_begins_so(run):
    run(DESK)
    named = "team = Team(Agent('nurse'), model='m', name='triage')"
    with pytest.raises(StoreError, match="belongs to the team of billing, triage"):
        run(named, "clinic.py")
    assert run(DESK.replace("model=", "name='triage', model=")) == run(named, "clinic.py") == "triage"
