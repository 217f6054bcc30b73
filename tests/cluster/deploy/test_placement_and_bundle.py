import ast
import gc
import importlib
import io
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest

from callboard import ClusterError, Placement, Runtime, TeamError
from callboard.cluster.deploy import bundle as bundling
from callboard.cluster.deploy.bundle import bundle
from callboard.cluster.on_ray import connection
from callboard.cluster.on_ray.nodes import Node, Spread, check_room
from callboard.cluster.on_ray.pickles import ship
from callboard.team.team import role_of

NODES = [
    Node("head", {}, {}),
    Node("a", {"CPU": 4}, {"zone": "east"}),
    Node("b", {"CPU": 2, "GPU": 1}, {"zone": "west"}),
]


def test_replicas_are_kept_apart_and_off_the_head():
    spread = Spread()
    placed = {
        (agent, replica): spread.place(NODES, agent, replica, Placement()).id
        for replica in range(2)
        for agent in ("one", "two")
    }
    assert Counter(placed.values()) == {"a": 2, "b": 2}
    assert placed["one", 0] != placed["one", 1]


@pytest.mark.parametrize(
    ("selector", "fitting"),
    [("west", ["b"]), ("!west", ["head", "a"]), ("in(east, west)", ["a", "b"]), ("!in(east,west)", ["head"])],
)
def test_label_selectors(selector, fitting):
    assert [node.id for node in NODES if node.room(Placement(labels={"zone": selector}))] == fitting


def test_lack_of_room_names_what_is_needed():
    check_room(NODES, "clerk", Placement(gpus=0.1), 10)
    with pytest.raises(ClusterError, match="needs 2 CPU, and the cluster has room for 3 of them, not 4"):
        check_room(NODES, "clerk", Placement(cpus=2), 4)
    with pytest.raises(ClusterError, match="needs 1 GPU and the label zone=east, and no node has that"):
        check_room(NODES, "clerk", Placement(gpus=1, labels={"zone": "east"}), 1)


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {
        "kiosk_team.py": "import kiosk_tools.config, pydantic",
        "kiosk_tools/__init__.py": "",
        "kiosk_tools/config.py": "def later():\n from kiosk_lazy import thing\n from .kiosk_other import it",
        "kiosk_tools/.env": "KEY=1",
        "kiosk_tools/dump.csv": "",
        "kiosk_lazy.py": "",
        "kiosk_other.py": "",
        "prompts/billing.md": "",
        "prompts/prod.env": "KEY=1",
        ".env": "KEY=1",
        ".callboard/shop.db": "",
        **dict.fromkeys(["journal", "journal-wal", "journal-shm", "journal.lock"], ""),
        "environment/pyvenv.cfg": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "prompts/settings").symlink_to(tmp_path / ".env")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("kiosk_team")
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("kiosk_")]:
        del sys.modules[name]


def shipped(project, *extra):
    """Without the test suite's own modules, which this process has imported too."""
    names = zipfile.ZipFile(io.BytesIO(bundle(extra))).namelist()
    assert not [name for name in names if name.startswith(("callboard/", "pydantic/"))]
    return {name for name in names if (project / name).exists()}


CODE = {"kiosk_team.py", "kiosk_tools/__init__.py", "kiosk_tools/config.py", "kiosk_lazy.py"}


@pytest.mark.slow
def test_bundle_has_the_code_that_is_used_and_nothing_else(project):
    assert shipped(project) == CODE
    assert bundle() == bundle()


@pytest.mark.slow
def test_bundle_is_made_while_other_code_parses_python(project):
    """Another thread may, whenever the collector runs a finalizer. Here the collector itself does."""

    def parse(*_):
        ast.parse("pass")

    (project / "kiosk_lazy.py").write_text("pass\n" * 2 * gc.get_threshold()[0])
    gc.callbacks.append(parse)
    try:
        assert shipped(project) == CODE
    finally:
        gc.callbacks.remove(parse)


def test_file_that_cannot_be_read_is_named(project, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "read_bytes", refuse)  # No mode would keep root out.
    with pytest.raises(ClusterError, match=r"\.py cannot be shipped: Permission denied"):
        bundle()


@pytest.mark.slow
def test_even_the_whole_folder_goes_without_keys_and_journals(project):
    assert shipped(project, ".") - CODE == {
        "prompts/billing.md",
        "kiosk_tools/dump.csv",
        "kiosk_other.py",
    }


@pytest.mark.parametrize("name", [".env", "prompts/settings", "journal", ".callboard", "absent", ".."])
@pytest.mark.slow
def test_naming_what_cannot_be_shipped_is_an_error(project, name):
    with pytest.raises(ClusterError, match=r"never shipped|cannot be shipped"):
        bundle([name])


@pytest.mark.slow
def test_bundle_has_a_size_limit(project, monkeypatch):
    monkeypatch.setattr(bundling, "LARGEST_BYTES", 10)
    with pytest.raises(ClusterError, match="the limit is 10"):
        bundle()


@pytest.mark.parametrize("address", ["ray://user:hunter2@head:10001", "user:hunter2@head:6379", "inline"])
async def test_address_of_the_wrong_kind_is_refused_without_its_password(address):
    with pytest.raises(ClusterError, match=r"host:port|cannot be 'inline'") as raised:
        await Runtime.attach("desk", address=address).__aenter__()
    assert "hunter2" not in str(raised.value)


def test_ray_address_of_the_wrong_kind_is_named(monkeypatch):
    monkeypatch.setattr(connection.ray, "is_initialized", lambda: False)
    monkeypatch.setenv("RAY_ADDRESS", "ray://user:hunter2@127.0.0.1:10001")
    with pytest.raises(ClusterError, match=r"RAY_ADDRESS cannot be used.*Ray Client") as raised:
        connection.join("auto")
    assert "hunter2" not in str(raised.value)


def test_module_that_runs_its_team_on_import_does_not_run_it_again_in_an_actor(
    tmp_path, monkeypatch, emulator
):
    emulator.play = lambda request: "Refunded."
    (tmp_path / "eager_desk.py").write_text(
        "from callboard import Agent, Model, Team\n"
        "def instructions(ctx): return 'Help.'\n"
        f"model = Model('emulated', base_url={emulator.base_url!r})\n"
        "team = Team(Agent('clerk', instructions=instructions), model=model)\n"
        "team.run('Refund me', address='inline')\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    code = ship(role_of(importlib.import_module("eager_desk").team, "clerk"))
    del sys.modules["eager_desk"]
    with pytest.raises(TeamError, match="runs a team on import"):
        code.load()
    assert len(emulator.requests) == 1
