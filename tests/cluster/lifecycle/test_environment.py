import os

from callboard.cluster.lifecycle.environment import Environment


def test_an_actor_starts_on_a_node_whose_folder_is_gone(tmp_path, monkeypatch):
    (gone := tmp_path / "build").mkdir()
    monkeypatch.chdir(gone)
    monkeypatch.setenv("MOTTO", "old")
    gone.rmdir()
    Environment(log_levels={}, environment={b"MOTTO": b"passed"}).enter()
    assert os.environ["MOTTO"] == "passed"
