import asyncio
from functools import partial

import pytest
from seed_runs import BATCH, FIRST, SEEDS, run_seeds
from simulated_remote import FEATURES, RemoteWorld

from callboard.actors.a2a import outbox
from callboard.actors.a2a.client import A2AClient, Lost, Refused
from callboard.actors.drivers import remote
from callboard.actors.drivers.remote import RemoteDriver
from callboard.supervisor.routing import compensation


@pytest.mark.parametrize("first", range(FIRST, FIRST + SEEDS, BATCH))
@pytest.mark.slow
def test_a_remote_task_is_started_once_and_followed_to_its_end(first):
    assert run_seeds(RemoteWorld, BATCH, first) >= FEATURES


def send_again_after_a_crash(patch, *, only_answers=False):
    async def exchange(driver, job, original=RemoteDriver._exchange):
        step = remote._step(job)
        if step.stage == "sending" and bool(step.task) == only_answers and not await driver._take_task(job):
            remote._note(job, stage="doubted")
            await driver._send(job)
        return await original(driver, job)

    patch.setattr(RemoteDriver, "_exchange", exchange)


def follow_a_late_answer_unsaved(patch):
    async def find_answer(driver, job, original=RemoteDriver._find_answer, **options):
        with patch.context() as meanwhile:
            meanwhile.setattr(job, "save", partial(asyncio.sleep, 0))
            return await original(driver, job, **options)

    patch.setattr(RemoteDriver, "_find_answer", find_answer)


def forget_the_task_of_a_refused_retry(patch):
    async def send(driver, job, original=RemoteDriver._send):
        try:
            return await original(driver, job)
        except Refused:
            remote._note(job, stage=remote._unless_in_doubt(job, "ended"), task=None, question=None)
            raise

    patch.setattr(RemoteDriver, "_send", send)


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


def never_put_a_cancel_off(patch):
    ending = compensation.ending
    patch.setattr(compensation, "ending", lambda job, failure, **_: ending(job, failure))


def keep_corrections_back(patch):
    def unsent(job, history, original=outbox.unsent):
        entries = outbox._entries(job)
        return tuple(key for key in original(job, history=history) if entries[key].id != "correction")

    patch.setattr(outbox, "unsent", unsent)


@pytest.mark.parametrize(
    ("plant", "complaint", "seeds"),
    [
        (send_again_after_a_crash, "sent twice|answered twice|nobody was told", 100),
        (partial(send_again_after_a_crash, only_answers=True), "answered twice|sent twice", 100),
        (follow_a_late_answer_unsaved, "not passed on", 600),  # About one seed in a hundred shows it.
        (forget_the_task_of_a_refused_retry, "began another task", 600),
        (give_up_after_a_crash, "not followed|not passed on", 100),
        (keep_a_cancel_back, "not passed on", 100),
        (never_put_a_cancel_off, "outlived its session", 600),
        (keep_corrections_back, r"it got \[", 100),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_in_a_remote_member_is_found(plant, complaint, seeds, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        run_seeds(RemoteWorld, seeds)
