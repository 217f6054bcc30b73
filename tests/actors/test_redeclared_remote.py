"""A member that was of another kind for a while. What it was told then is history to the remote agent."""

from contextlib import suppress

import pytest

from callboard import Agent, Blocked, Person, Remote, TurnFailed, Worker, workflow
from callboard.testing import assign, call, faults, transfer


@workflow(name="far")
async def answering(ctx, text: str) -> str:
    return "Noted"


@workflow(name="far")
async def silent(ctx, text: str) -> None:
    pass


@workflow(name="far")
async def failing(ctx, text: str) -> str:
    raise ValueError("No")


BETWEEN = {
    "workflow": answering,
    "silent workflow": silent,
    "failing workflow": failing,
    "person": Person("far"),
    "agent": Agent("far"),
    "failing agent": Agent("far"),
}


@pytest.fixture
def turn(start):
    """One run of the team on the test's store."""

    async def run(members, text, play):
        runtime = await start(*members, play=play)
        chat = runtime.conversation("c")
        with suppress(TurnFailed):
            reply = await (chat.send(text) if text else chat.retry())
            if reply.status == "waiting":
                await chat.resolve(reply.pending[0].id, "Noted")

    return run


def refuse(ctx, text):
    if text == "two":
        raise Blocked("No")


def answer_of(kind):
    return faults.HttpError(400, "No.") if kind == "failing agent" else "Noted"


@pytest.mark.slow
@pytest.mark.parametrize("kind", BETWEEN)
async def test_in_control_it_gets_only_the_newest_message(turn, peer, kind):
    def play(request):
        return transfer("far") if request.agent == "triage" else answer_of(kind)

    far = Remote("far", peer.url)
    for member, text in ((far, "one"), (BETWEEN[kind], "secret"), (far, "two"), (far, "three")):
        await turn([Agent("triage", handoffs=["far"]), member], text, play)
    assert peer.texts == ["one", "two", "three"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", BETWEEN)
async def test_as_a_worker_it_gets_only_its_task(turn, peer, kind):
    def play(request):
        if request.agent == "far":
            return answer_of(kind)
        if request.last.kind != "user":
            return "ok"
        task = request.last.text.split()[0]
        return assign("far", task) if task == "one" else call("message_worker", worker="far-1", text=task)

    far = Remote("far", peer.url)
    for member, text in ((far, "one"), (BETWEEN[kind], "fix 4242"), (far, "two 4242")):
        await turn([Agent("lead", workers=[Worker("far", supervise=True)]), member], text, play)
    has_answered = kind in ("workflow", "person", "agent")
    assert peer.texts == ["one", "two" if has_answered else "Your task: fix\n\nYour task: two"]


@pytest.mark.slow
async def test_a_retry_sends_the_message_on_which_the_other_kind_failed(turn, peer):
    far = Remote("far", peer.url)
    for member, text in ((far, "one"), (Agent("far"), "secret"), (Agent("far"), "two"), (far, None)):
        await turn([member], text, lambda _: answer_of("failing agent"))
    assert peer.texts == ["one", "two"]


@pytest.mark.slow
async def test_history_stays_back_if_the_other_kind_never_began_to_work(turn, peer):
    def play(request):
        if request.last.kind != "user":
            return "ok"
        return call("message_worker", worker="far-1", text="two") if peer.texts else assign("far", "one")

    far, guarded = Remote("far", peer.url), Agent("far", input_guardrails=[refuse])
    for member, text in ((far, "hi"), (guarded, "4242"), (far, "again")):
        await turn([Agent("lead", workers=[Worker("far", supervise=True)]), member], text, play)
    assert peer.texts == ["one", "two"]
