"""A conversation outlives its team: a member may be gone, or of another kind, by its next turn."""

import pytest
from dialogue_kit import Crew, ask, message

from callboard import Agent, Remote, Worker, workflow
from callboard.testing import assign, transfer

LEAD = Agent("lead", workers=[Worker("coder", supervise=True)])


@pytest.fixture
def answering(start):
    """Gives what the lead is told, once it has answered its worker's question in another team."""

    async def answer(*members):
        crew = Crew(lead=[assign("coder", "fix"), "?", message("coder-1", "tabs")], coder=[ask("tabs?")])
        await (await start(LEAD, Agent("coder"), play=crew)).conversation("c").send("my secret")
        return (await (await start(*members)).conversation("c").send("tabs")).text

    return answer


async def test_a_message_to_a_worker_that_is_gone_is_said_not_to_be_sent(answering):
    told = await answering(Agent("lead", workers=[Worker("other", supervise=True)]), Agent("other"))
    assert told == "Not sent: coder is no longer one of your workers."


async def test_a_worker_that_has_become_a_workflow_gets_the_answer(answering):
    @workflow
    async def coder(ctx, text: str) -> str:
        return text

    assert await answering(LEAD, coder) == "coder-1 answered: tabs"


@pytest.mark.slow
async def test_a_worker_that_has_become_remote_gets_the_task_and_the_answer_and_no_history(answering, peer):
    await answering(LEAD, Remote("coder", peer.url))
    assert peer.texts == ["Your task: fix\n\nYour task: tabs"]


@pytest.mark.slow
async def test_a_worker_that_has_become_remote_is_not_given_a_finished_task_again(start, peer):
    crew = Crew(lead=[assign("coder", "refund"), "ok", message("coder-1", "report")], coder=["refunded"])
    await (await start(LEAD, Agent("coder"), play=crew)).conversation("c").send("go")
    await (await start(LEAD, Remote("coder", peer.url))).conversation("c").send("more")
    assert peer.texts == ["report"]


@pytest.mark.slow
async def test_a_member_that_has_become_remote_is_sent_no_history_also_after_a_rollback(start, peer):
    desk, crew = Agent("desk", handoffs=["billing"]), Crew(desk=[transfer("billing")])
    for text in ("one", "two"):
        await (await start(desk, Agent("billing"), play=crew)).conversation("c").send("my secret")
        chat = (await start(desk, Remote("billing", peer.url))).conversation("c")
        await chat.send(text)
    await (await chat.fork()).send("three")
    assert peer.texts[:2] == ["one", "two"] and "secret" not in peer.texts[2]
