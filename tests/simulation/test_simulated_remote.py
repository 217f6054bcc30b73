import pytest
from seed_runs import BATCH, FIRST, SEEDS, run_seeds
from simulated_remote import FEATURES, RemoteWorld

from callboard.actors.a2a import outbox
from callboard.actors.a2a.client import A2AClient, Lost
from callboard.actors.drivers import remote
from callboard.actors.drivers.remote import RemoteDriver


@pytest.mark.parametrize("first", range(FIRST, FIRST + SEEDS, BATCH))
@pytest.mark.slow
def test_a_remote_task_is_started_once_and_followed_to_its_end(first):
    assert run_seeds(RemoteWorld, BATCH, first) >= FEATURES


def send_again_after_a_crash(patch):
    async def exchange(driver, job, original=RemoteDriver._exchange):
        if remote._step(job).stage == "sending" and not await driver._take_task(job):
            remote._note(job, stage="doubted")
        return await original(driver, job)

    patch.setattr(RemoteDriver, "_exchange", exchange)


def overlook_an_answer_after_a_crash(patch):
    async def exchange(driver, job, original=RemoteDriver._exchange):
        if (step := remote._step(job)).stage == "sending" and step.task:
            remote._note(job, stage="doubted")
        return await original(driver, job)

    async def find_nothing(*_, **__):
        return None

    patch.setattr(RemoteDriver, "_exchange", exchange)
    patch.setattr(RemoteDriver, "_find_answer", find_nothing)


def give_up_after_a_crash(patch):
    async def exchange(driver, job, original=RemoteDriver._exchange):
        if remote._step(job).stage == "working":
            raise Lost("The outcome is unknown.")
        return await original(driver, job)

    patch.setattr(RemoteDriver, "_exchange", exchange)


def keep_a_cancel_back(patch):
    async def cancel(client, task):
        pass

    patch.setattr(A2AClient, "cancel", cancel)


def keep_corrections_back(patch):
    def unsent(job, history, original=outbox.unsent):
        entries = outbox._entries(job)
        return tuple(key for key in original(job, history=history) if entries[key].id != "correction")

    patch.setattr(outbox, "unsent", unsent)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (send_again_after_a_crash, "sent twice|answered twice|nobody was told"),
        (overlook_an_answer_after_a_crash, "answered twice|sent twice"),
        (give_up_after_a_crash, "not followed|not passed on"),
        (keep_a_cancel_back, "not passed on"),
        (keep_corrections_back, r"it got \["),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_in_a_remote_member_is_found(plant, complaint, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        run_seeds(RemoteWorld, 100)
