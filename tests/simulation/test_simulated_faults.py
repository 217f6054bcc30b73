import logging
import random
from collections import Counter
from contextlib import closing
from zlib import crc32

import pytest
import simulated_dialogue
from seed_runs import BATCH, FIRST, SEEDS, run_seeds
from simulated_desk import FAULTS, World
from simulated_dialogue import DialogueWorld
from simulated_everything import FEATURES, CrossedWorld
from simulated_later_work import LaterWorld
from simulated_workflow import WorkflowWorld

from callboard.journal.base import Fetched
from callboard.messages import blobs
from callboard.messages.envelopes import CorrectionBody
from callboard.supervisor.routing import jobs
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State
from callboard.supervisor.storage import cache, snapshots

CRASHES = ["program", "kill agents", "kill supervisors"]

both_kinds = pytest.mark.parametrize("kind", [World, WorkflowWorld])


@pytest.fixture(autouse=True)
def nothing_unexpected_is_logged(caplog):
    yield
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    messages = [f"{record.getMessage()} {record.exc_info or ''}" for record in errors]
    assert [message for message in messages if "has taken over" not in message] == []


@pytest.fixture(autouse=True)
def frequent_snapshots_and_small_parts(monkeypatch):
    monkeypatch.setattr(cache, "SNAPSHOT_ROWS", 2)
    monkeypatch.setattr(blobs, "PART", blobs.LARGE_URL // 2)


def check_against(undisturbed, world):
    """Says whether the two runs had to give the same conversations."""
    world.check()
    if world.had_unknown_outcome() or world.cancels or undisturbed.had_failure():
        return False
    assert world.transcripts() == undisturbed.transcripts()
    assert world.replies == undisturbed.replies
    return True


@both_kinds
@pytest.mark.parametrize("first", range(FIRST, FIRST + SEEDS, BATCH))
@pytest.mark.slow
def test_promises_hold_under_a_bad_network_and_crashes(kind, first, tmp_path):
    compared = 0
    for seed in range(first, first + BATCH):
        print("seed", seed)
        undisturbed = kind(seed, tmp_path / f"{seed}-calm.db").run()
        undisturbed.check()
        dice = random.Random(seed)
        faults = {
            dice.randint(1, undisturbed.boundaries): dice.choice(FAULTS) for _ in range(dice.randint(0, 4))
        }
        noise = dice.choice([0, 0.005, 0.02])
        rough = kind(
            seed, tmp_path / f"{seed}-rough.db", noise=noise, faults=faults, cancels=seed % 5 == 4
        ).run()
        compared += check_against(undisturbed, rough) and bool(faults or noise)
    # A cancel, a limit or an unknown outcome rightly changes a run, but must not excuse them all.
    assert compared >= 2


@pytest.mark.parametrize("first", range(FIRST, FIRST + SEEDS // 2, BATCH // 2))
@pytest.mark.slow
def test_each_outcome_note_and_result_is_taken_once(first, tmp_path):
    seen = Counter()
    for seed in range(first, first + BATCH // 2):
        print("seed", seed)
        dice = random.Random(seed)
        faults = {dice.randint(1, 150): dice.choice(FAULTS) for _ in range(dice.randint(0, 6))}
        world = LaterWorld(seed, tmp_path / f"{seed}.db", noise=dice.choice([0, 0.005, 0.02]), faults=faults)
        world.run().check()
        seen.update(event.type for state in world.states.values() for event in state.events)
    assert all(seen[type] for type in ("scheduled", "note", "queued", "resolution", "return", "decision"))


@pytest.mark.parametrize("first", range(FIRST, FIRST + SEEDS, BATCH))
def test_promises_hold_where_all_features_meet(first):
    assert run_seeds(CrossedWorld, BATCH, first) >= FEATURES


@pytest.mark.parametrize("first", range(FIRST, FIRST + SEEDS, BATCH))
@pytest.mark.slow
def test_a_message_to_a_worker_is_seen_exactly_once(first):
    assert run_seeds(DialogueWorld, BATCH, first) >= simulated_dialogue.FEATURES


def end_without_reading(patch):
    patch.setattr(State, "unread", lambda state, worker: 0)


def drop_messages_at_a_retry(patch):
    def end_attempt(state, worker, record, original=jobs.end_attempt):
        inbox = state.session(worker.session).inbox
        inbox[:] = [one for one in inbox if not isinstance(one.body, CorrectionBody)]
        original(state, worker, record)

    patch.setattr(jobs, "end_attempt", end_attempt)


def deliver_again_after_a_cancel(patch):
    def end_assignment(state, worker, envelope, back, original=jobs.end_assignment):
        inbox = state.session(worker.session).inbox
        inbox += [one for one in inbox if isinstance(one.body, CorrectionBody)]
        original(state, worker, envelope, back)

    patch.setattr(jobs, "end_assignment", end_assignment)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (end_without_reading, r" saw \[|an outcome is lost"),
        (drop_messages_at_a_retry, r" saw \[|an outcome is lost"),
        (deliver_again_after_a_cancel, "seen twice"),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_in_the_dialogue_is_found(plant, complaint, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        run_seeds(DialogueWorld, 100)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [World, WorkflowWorld])
@pytest.mark.parametrize("fault", CRASHES)
def test_a_crash_at_every_step_boundary(kind, fault, tmp_path):
    seed = 25
    undisturbed = kind(seed, tmp_path / "calm.db").run()
    assert all(
        undisturbed.events(type)
        for type in ("handoff" if kind is World else "retry", "assignment", "approval")
    )
    compared = 0
    # A workflow's run is long, and its second turn is like its first, so the three faults share that turn.
    first, last, stride = (
        (1, undisturbed.boundaries, 1)
        if kind is World
        else (1 + CRASHES.index(fault), undisturbed.boundaries // 2, 3)
    )
    for boundary in (boundaries := range(first, last + 1, stride)):
        print("seed", seed, "boundary", boundary)
        world = kind(seed, tmp_path / f"{boundary}.db", faults={boundary: fault}).run()
        compared += check_against(undisturbed, world)
        if fault == "kill supervisors":
            assert not world.had_unknown_outcome()
    assert compared > len(boundaries) / 4


@both_kinds
@pytest.mark.parametrize("seed", range(FIRST, FIRST + SEEDS // 4))
def test_a_snapshot_after_any_commit_and_the_records_after_it_give_the_same_state(kind, seed, tmp_path):
    dice = random.Random(seed)
    faults = {dice.randint(1, 60): dice.choice(FAULTS) for _ in range(2)}
    world = kind(seed, tmp_path / "store.db", faults=faults, cancels=seed % 2).run()
    with closing(world.store.open(read_only=True)) as journal:
        packed, state = journal.fetch(["a"], version=-1)["a"].rows, State("a")
        for covered, row in enumerate(journal.read("a"), 1):
            for record in row:
                apply(state, record)
            data = snapshots.take(state, covered, None).data
            loaded = snapshots.unpack(journal, Fetched("a", (covered, crc32(data), data), packed[covered:]))
            assert (loaded.covered, loaded.state) == (covered, world.states["a"])
