"""Tools that return images and files."""

import json
from collections import ChainMap, deque
from dataclasses import dataclass

import pytest
from helpers import asked, collect, everything
from pydantic import BaseModel

from callboard import Agent, Attachment, Worker, tool
from callboard.messages import bounds
from callboard.testing import Emulator, assign, call, faults, script, transfer

CHART = Attachment(kind="image", url="data:image/png;base64," + "Q0hB" * 20_000, filename="chart.png")
BILL = Attachment(kind="file", url="data:application/pdf;base64,QklMTA==", filename="bill.pdf")
CHART_LABEL, BILL_LABEL = "[Attached image: chart.png]", "[Attached file: bill.pdf]"


def chart():
    return CHART


def bill():
    return ["Here it is.", BILL]


def attached(request):
    return [url for seen in request.seen for url in seen.attachments]


async def test_the_model_sees_them_also_after_a_restart(start, mode, emulator):
    agent = Agent("a", tools=[chart, bill])
    play = script(a=[[call("chart"), call("bill")], "Seen.", "Still."])
    events = await collect((await start(agent, play=play, mode=mode)).conversation("c").stream("Show me"))
    await (await start(agent, mode=mode)).conversation("c").send("Again")
    texts = [CHART_LABEL, f"Here it is.\n{BILL_LABEL}"]
    assert sorted(event.text for event in events if event.type == "tool_result") == sorted(texts)
    for request in emulator.requests[1:]:
        assert (request.texts("result"), attached(request)) == (texts, [CHART.url, BILL.url])
        carriers = {seen.kind for seen in request.seen if seen.attachments}
        assert carriers == ({"user"} if mode.get("api") == "chat" else {"result"})
    assert not emulator.refusals


@pytest.mark.parametrize("vendor", ["mistral", "vllm"])
async def test_servers_that_insist_on_an_order_of_roles_take_them_too(start, vendor):
    with Emulator(script(a=[[call("chart"), call("bill")], "Seen."]), vendor=vendor) as server:
        model = server.model(api="chat", vendor=vendor)
        await (await start(Agent("a", tools=[chart, bill]), model=model)).conversation().send("Show me")
    assert attached(server.requests[-1]) == [CHART.url, BILL.url] and not server.refusals


class Report(BaseModel):
    total: int
    pages: list[Attachment]


@dataclass
class Folder:
    report: Report


async def test_they_are_found_inside_structured_results(start, emulator):
    def report():
        return {"folder": Folder(Report(total=7, pages=[CHART])), "bill": BILL}

    await (
        (await start(Agent("a", tools=[report]), play=script(a=[call("report"), "Seen."])))
        .conversation()
        .send("Go")
    )
    result = emulator.requests[-1].last
    assert json.loads(result.text) == {
        "folder": {"report": {"total": 7, "pages": [CHART_LABEL]}},
        "bill": BILL_LABEL,
    }
    assert result.attachments == (CHART.url, BILL.url)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: (part for part in ("Here.", BILL)), f"Here.\n{BILL_LABEL}"),
        (lambda: {"bill": BILL}.values(), BILL_LABEL),
        (lambda: ChainMap({"files": {BILL}}), f'{{"files":["{BILL_LABEL}"]}}'),
        (lambda: {"n": iter([1]), "files": deque([BILL])}, f'{{"n":[1],"files":["{BILL_LABEL}"]}}'),
        (lambda: [Folder(iter([1])), iter([BILL])], f'[{{"report":[1]}},["{BILL_LABEL}"]]'),
    ],
)
async def test_they_are_found_in_generators_and_other_collections(start, emulator, make, text):
    agent = Agent("a", tools=[tool(make, name="files")])
    await (await start(agent, play=script(a=[call("files"), "Seen."]))).conversation().send("Go")
    assert (emulator.requests[-1].last.text, emulator.requests[-1].last.attachments) == (text, (BILL.url,))


@pytest.mark.parametrize("share", [False, True])
async def test_transfers_leave_them_behind_and_a_shared_result_is_text(start, emulator, share):
    play = script(a=[call("chart"), assign("w", "Check"), transfer("b")], w=["Checked."], b=["Hello."])
    worker = Worker("w", share=["chart"] if share else [])
    first = Agent("a", tools=[tool(chart, share=share)], workers=[worker], handoffs=["b"])
    chat = (await start(first, Agent("w"), Agent("b"), play=play)).conversation()
    await chat.send("Go")
    for request in (*asked(emulator, "w"), *asked(emulator, "b")):
        assert "Q0hB" not in str(request.body) and (CHART_LABEL in everything(request)) == share
    assert not any(entry.attachments for entry in await chat.transcript())


@pytest.mark.parametrize(
    "fault",
    [faults.HttpError(400, "Could not process image"), faults.context_overflow()],
    ids=["unread", "large"],
)
async def test_one_that_the_server_cannot_take_is_left_out_and_the_turn_goes_on(start, mode, emulator, fault):
    replies = script(a=[call("chart"), "I cannot see it.", "Bye."])
    runtime = await start(
        Agent("a", tools=[chart]), play=lambda one: fault if attached(one) else replies(one), mode=mode
    )
    chat = runtime.conversation()
    events = await collect(chat.stream("Show me"))
    assert [event.outcome for event in events if event.type == "warning"] == ["hidden"]
    before = len(emulator.requests)
    await chat.send("Thanks")
    (request,) = emulator.requests[before:]
    assert request.texts("result")[0].startswith(CHART_LABEL)


async def test_too_much_is_an_error_that_the_model_is_told(start, emulator, monkeypatch):
    monkeypatch.setattr(bounds, "ATTACHMENT_CHARACTERS", 1_000)
    play = script(a=[call("chart"), lambda request: request.last.text])
    reply = await (await start(Agent("a", tools=[chart]), play=play)).conversation().send("Go")
    assert "the tool ran" in reply.text and "limit is 1,000" in reply.text
    assert not attached(emulator.requests[-1])
