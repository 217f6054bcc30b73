"""Values, compensation, shared data, filters and limits hold between real processes, and through kills."""

import asyncio
import os
import signal

import pytest
import pytest_asyncio
from careful_team import CARD, team, traces
from helpers import everything, until
from later_kit import Planner, at_rest
from supervised_team import model_of, release

from callboard import InvalidInput, Runtime
from callboard.testing import Answer, Emulator, assign, call, transfer

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest.fixture(scope="module")
def server():
    with Emulator() as emulator:
        yield emulator


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def runtime(server, tmp_path_factory):
    async with Runtime(team(model_of(server)), store=tmp_path_factory.mktemp("shop") / "shop.db") as runtime:
        yield runtime


@pytest_asyncio.fixture(loop_scope="module")
async def chat(runtime, server, tmp_path):
    server.play = Planner()
    server.play.plans = {
        "Book": transfer("booking"),
        "Check": call("check"),
        ("shop", "Pay"): transfer("billing"),
    }
    await (chat := runtime.conversation()).set_data({"folder": str(tmp_path)})
    return chat


async def kill(runtime, *names):
    await runtime.ready()
    for actor in (await runtime.status()).actors:
        if actor.name in names:
            os.kill(actor.pid, signal.SIGKILL)


async def test_values_and_a_quick_webhook_arrive_through_kills(runtime, chat, tmp_path):
    (approval,) = (await chat.send("Book")).approvals
    await kill(runtime, "booking", "supervisor")
    await chat.decide(approval.id, approve=True, wait=False)
    await until(lambda: "deliver" in traces(tmp_path))
    early = asyncio.create_task(runtime.resolve("B-1", {"day": "2027-02-30"}))
    await asyncio.sleep(0.2)
    release(tmp_path)
    with pytest.raises(InvalidInput, match="does not fit"):
        await early
    await kill(runtime, "booking")
    assert (await runtime.resolve("B-1", {"day": "2027-03-01"})).text == "True 2027-03-01"


async def test_a_cancelled_workflow_cleans_up_once_although_its_actors_die(runtime, chat, tmp_path):
    await chat.send("Book")
    await kill(runtime, "booking")
    await chat.cancel()
    await kill(runtime, "supervisor")
    await chat.send("Book")
    assert traces(tmp_path) == ["hold", "release", "hold"]


async def test_writes_of_two_processes_merge_through_a_supervisors_death(runtime, chat, server, tmp_path):
    def play(request):
        if request.results:
            return "Done."
        return (
            call("add", item="tea")
            if request.agent == "packer"
            else [call("add", item="jam"), assign("packer", "Go")]
        )

    server.play = play
    await chat.post("Fill it")
    await until(lambda: len(traces(tmp_path)) == 2)
    await kill(runtime, "supervisor")
    release(tmp_path)
    await chat.wait()
    assert sorted((await chat.data())["basket"]) == ["jam", "tea"]


async def test_a_note_passes_the_filter_in_its_senders_process(chat, server, tmp_path):
    await chat.send("Check")
    await chat.send("Pay")
    release(tmp_path)
    assert (await at_rest(chat))[-1].endswith("Card [redacted] is fine.")
    assert not any(CARD in everything(request) for request in server.requests if request.agent == "billing")


async def test_background_workers_stop_at_the_messages_limit(chat, server):
    def play(request):
        if request.agent == "reader":
            return Answer(calls=[call("mark", what="page")], usage={"input_tokens": 10_000})
        return "Started." if request.results else [assign("reader", name) for name in "ab"]

    server.play = play
    await chat.post("Read")
    await at_rest(chat)
    assert 100_000 <= (await chat.summary()).usage.total_tokens < 130_000
