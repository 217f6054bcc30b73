import pytest
from supervised_team import actor, attempts, model_of, obey, team

from callboard import ClusterError, Runtime, Supervision
from callboard.cluster.lifecycle.managed_actor import Restarts


def test_pauses_grow_while_incarnations_are_short_and_end_with_a_steady_incarnation():
    restarts = Restarts(Supervision())
    pauses = [restarts.after_death(now, lived=1)[0] for now in range(8)]
    assert pauses == pytest.approx([0.1, 0.3, 0.7, 1.5, 3.1, 5, 5, 5])
    assert restarts.after_death(100, lived=60) == (0, False)


def test_past_the_bound_the_pause_lasts_until_the_window_has_moved():
    restarts = Restarts(Supervision(restarts=2, within=100))
    assert [restarts.after_death(now, lived=10) for now in (0, 10, 20)] == [
        (0, False),
        (0, False),
        (80, True),
    ]
    assert restarts.after_death(115, lived=10) == (0, False)


@pytest.mark.slow
async def test_agent_past_its_bound_stays_down_and_its_callers_are_told(emulator, store, tmp_path):
    emulator.play = obey
    supervision = Supervision(restarts=1, within=3_600)
    async with Runtime(team(model_of(emulator)), store=store, supervision=supervision) as runtime:
        for message in (f"crash {tmp_path}", "hello"):
            with pytest.raises(ClusterError, match="'clerk' failed more than 1 times in 3600 seconds"):
                await runtime.conversation().send(message)
        clerk = await actor(runtime, "agent")
        assert (clerk.state, clerk.restarts, len(attempts(tmp_path))) == ("down", 2, 2)
