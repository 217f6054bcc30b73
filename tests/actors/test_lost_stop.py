import asyncio

from callboard import Agent
from callboard.actors.agent import AgentActor
from callboard.actors.job import JobContext
from callboard.messages.steps import Forget, Stop


async def test_a_cancelled_job_that_ends_late_does_not_replace_the_newer_session(start, monkeypatch):
    began, release, finished = asyncio.Event(), asyncio.Event(), asyncio.Queue()
    receive, finish, shown = AgentActor.receive, JobContext.finish, []

    def lose_stops(actor, uplink, frame):
        if not isinstance(frame, Stop | Forget):
            receive(actor, uplink, frame)

    async def tell_of_finish(job, then):
        try:
            return await finish(job, then)
        finally:
            finished.put_nowait(job)

    async def hold_the_first(ctx, text):
        if not began.is_set():
            began.set()
            await release.wait()

    def play(request):
        shown.append(repr(request))
        return f"answer-{len(shown)}"

    monkeypatch.setattr(AgentActor, "receive", lose_stops)
    monkeypatch.setattr(JobContext, "finish", tell_of_finish)
    chat = (await start(Agent("desk", input_guardrails=[hold_the_first]), play=play)).conversation()
    await chat.post("first")
    await began.wait()
    await chat.cancel()
    assert (await chat.send("second")).text == "answer-1"
    release.set()
    for _ in range(2):
        await finished.get()
    await chat.send("third")

    assert "answer-1" in shown[-1]
    assert "answer-2" not in shown[-1]
