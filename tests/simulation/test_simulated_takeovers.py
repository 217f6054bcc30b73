import pytest
from seed_runs import BATCH, FIRST, SEEDS, run_seeds
from simulated_takeovers import FEATURES, TakeoverWorld

from callboard import Handoff
from callboard.actors import inbox, loop
from callboard.actors.drivers import takeover
from callboard.actors.drivers.takeover import TakeoverDriver


@pytest.mark.parametrize("first", range(FIRST, FIRST + SEEDS, BATCH))
@pytest.mark.slow
def test_promises_hold_while_staff_take_over_and_hand_back(first):
    assert run_seeds(TakeoverWorld, BATCH, first) >= FEATURES


def hand_over_unfiltered(patch):
    patch.setattr(takeover, "strictest_edge", lambda handoffs, person: Handoff(person))


def let_the_agent_have_a_last_word(patch):
    async def next_step(driver, job, original=TakeoverDriver.next_step):
        if job.agent.name != "staff":
            takeover.say(job, "One more thing.")
        return await original(driver, job)

    patch.setattr(TakeoverDriver, "next_step", next_step)


def speak_twice(patch):
    patch.setattr(takeover, "say", lambda job, text, say=takeover.say: [say(job, text) for _ in "12"])


def forget_to_hand_back(patch):
    patch.setattr(
        loop, "TakeoverDriver", lambda one: TakeoverDriver(one.model_copy(update={"handoff": None}))
    )


def drop_messages_to_staff(patch):
    def set_transcript(job, transcript, original=inbox.set_transcript):
        original(job, [one for one in transcript if job.agent.name != "staff" or " again " not in one.text])

    patch.setattr(inbox, "set_transcript", set_transcript)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (hand_over_unfiltered, "a filter was passed"),
        (let_the_agent_have_a_last_word, "an agent acted"),
        (speak_twice, "said something twice"),
        (forget_to_hand_back, "a hand-back is lost"),
        (drop_messages_to_staff, r"it saw \["),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_in_a_takeover_is_found(plant, complaint, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        run_seeds(TakeoverWorld, 100)
