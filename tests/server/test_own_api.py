"""`/api`, `/healthz` and `/metrics`, as staff."""

import json
from contextlib import aclosing
from urllib.parse import quote

import pytest
from helpers import until
from prometheus_client.parser import text_string_to_metric_families
from server_kit import events_in, types

from callboard import Agent, Conflict
from callboard.testing import call, faults, script


async def test_a_conversation_from_its_start_to_its_deletion(serve):
    served = await serve()
    chat = await served.new_chat()
    reply = (await served.post(f"{chat}/messages", text="one", id="first")).json()
    assert (reply["text"], reply["agent"], reply["status"]) == ("You said one", "billing", "done")
    assert (await served.post(f"{chat}/messages", text="one", id="first")).json() == reply
    await served.post(f"{chat}/messages", text="two")
    assert [one["turns"] for one in (await served.get("/api/conversations")).json()] == [2]

    fork = (await served.post(f"{chat}/fork", after="first")).json()["id"]
    transcript = (await served.get(f"/api/conversations/{fork}/transcript")).json()
    assert [entry["text"] for entry in transcript] == ["one", "You said one"]

    assert (await served.post(f"{chat}/close")).status_code == 204
    for stream in (False, True):
        refused = await served.post(f"{chat}/messages", text="three", stream=stream)
        assert (refused.status_code, refused.json()["error"]["kind"]) == (409, "ConversationClosed")
    assert (await served.http.delete(chat)).status_code == 204
    assert (await served.get(chat)).status_code == 404


async def test_an_id_may_hold_any_printable_character(serve):
    served, id = await serve(), "acme/ticket 7/events?%é"
    await served.runtime.conversation(id).send("hi")
    assert (await served.get(f"/api/conversations/{quote(id, safe='')}")).json()["id"] == id


async def test_an_approval_is_listed_edited_and_counted_once(serve, desk):
    served = await serve()
    chat = await served.new_chat()
    assert (await served.post(f"{chat}/messages", text="refund")).json()["status"] == "waiting"
    (approval,) = (await served.get("/api/approvals")).json()
    path = f"{chat}/approvals/{approval['id']}"
    for _ in range(2):
        reply = await served.post(path, approve=True, arguments={"cents": 100})
        assert "refunded" in reply.json()["text"]
    assert (await served.post(path, approve=False)).status_code == 409
    assert desk.ran == ["refund 100"]


async def test_extreme_numbers_in_an_edit_or_in_data_break_nothing(serve, desk):
    served = await serve()
    chat = await served.new_chat()
    extreme = b'{"cents": %d, "rate": 1e999}' % 10**40

    async def post(path, body):
        headers = {"content-type": "application/json"}
        return (await served.http.post(path, content=body % extreme, headers=headers)).json()

    (first,) = (await post(f"{chat}/messages", b'{"text": "refund", "data": %s}'))["approvals"]
    reply = await post(f"{chat}/approvals/{first['id']}", b'{"approve": true, "arguments": %s}')
    assert reply["status"] in ("done", "waiting")
    assert (await served.get(f"{chat}/export")).json()["data"]["cents"] == 10**40


async def test_a_busy_conversation_rejects_and_is_cancelled(serve, desk):
    served = await serve()
    chat = await served.new_chat()
    posted = await served.post(f"{chat}/messages", text="dawdle", wait=False)
    assert posted.status_code == 202
    await until(lambda: desk.ran)
    assert (await served.post(f"{chat}/messages", text="x", when_busy="reject")).status_code == 429
    await served.post(f"{chat}/cancel")
    assert (await served.get(f"{chat}/turns/{posted.json()['id']}")).json()["status"] == "cancelled"


async def test_a_client_that_leaves_ends_no_turn_and_resumes_where_it_left(serve, desk):
    served = await serve()
    chat = await served.new_chat()
    ids = []
    message = {"text": "dawdle", "stream": True}
    async with (
        served.http.stream("POST", f"{chat}/messages", json=message) as response,
        aclosing(response.aiter_lines()) as lines,
    ):
        async for line in lines:
            ids += [int(line[4:])] if line.startswith("id: ") else []
            if line.startswith("data: ") and json.loads(line[6:])["type"] == "tool_call":
                break
    await until(lambda: desk.ran)
    async with served.http.stream("GET", f"{chat}/events", headers={"last-event-id": str(ids[-1])}) as rest:
        desk.gate.set()
        await rest.aread()
    events = events_in(rest)
    stored = [event for event in events if "seq" in event]
    assert types(stored) == ["tool_result", "message", "done"]
    assert ids + [event["seq"] for event in stored] == list(range(1, 7))
    assert events[-1]["reply"]["text"] == "billing got woke"


async def test_a_long_past_comes_whole(serve):
    served = await serve(Agent("solo"), play=script(solo=[[call("unknown")] * 300, "ok"]))
    await served.runtime.conversation("long").send("hi")
    events = events_in(await served.get("/api/conversations/long/events"))
    assert [event["seq"] for event in events] == list(range(1, 604))


async def test_a_failed_turn_is_a_502_or_a_last_event(serve):
    served = await serve(Agent("solo"), play=lambda _: faults.quota())
    chat = await served.new_chat()
    failed = await served.post(f"{chat}/messages", text="hi")
    assert (failed.status_code, failed.json()["error"]["kind"]) == (502, "TurnFailed")
    assert types(events_in(await served.post(f"{chat}/messages", text="hi", stream=True))) == [
        "input",
        "failed",
    ]


async def test_a_message_can_insist_on_the_turn_that_it_follows(start, desk):
    chat = (await start(*desk.agents, play=desk.play)).conversation()
    await chat.send("one", id="a")
    await chat.send("two", id="b", after="a")
    assert (await chat.send("two", id="b", after="a")).text == "You said two"
    with pytest.raises(Conflict, match="not the newest"):
        await chat.send("three", after="a")


async def test_health_status_and_metrics(serve):
    served = await serve()
    await served.post(f"{await served.new_chat()}/messages", text="refund")
    await served.post("/v1/responses", model="nobody", input="hi")
    await served.runtime.ready()
    assert (await served.get("/healthz")).json() == {"status": "ok"}
    assert len((await served.get("/api/status")).json()["actors"]) == 4
    families = text_string_to_metric_families((await served.get("/metrics")).text)
    samples = {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
    assert samples["callboard_approvals_pending",] == 1
    assert samples["callboard_actors", "billing", "agent", "serving"] == 1
    assert samples["callboard_http_requests_total", "/api/conversations/{conversation}/messages", "200"] == 1
    assert samples["callboard_http_requests_total", "/v1/responses", "404"] == 1
