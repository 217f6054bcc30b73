"""`/ag-ui`, with the official client, and by hand for what that client would never send."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

from helpers import missing
from server_kit import CLIENT, OTHER_CLIENT, STAFF, events_in, types, with_tokens

from callboard import Agent
from callboard.server.context import WAITING_NOTICE
from callboard.testing import Answer, faults, script

HERE = Path(__file__).parent
PACKAGES = HERE.parents[1] / ".cache" / "ag-ui"
THREAD = "0f8fad5b-d9cb-469f-a165-70867728950e"


@asynccontextmanager
async def official_client(served, token):
    if not shutil.which("node") or not (PACKAGES / "node_modules" / "@ag-ui" / "client").is_dir():
        missing("Node.js or @ag-ui/client is not installed. Run .ci/browser.")
    arguments = (HERE / "agui_client.mjs", PACKAGES, f"{served.url}/ag-ui", token)
    pipe = asyncio.subprocess.PIPE
    node = await asyncio.create_subprocess_exec("node", *arguments, stdin=pipe, stdout=pipe, limit=2**22)

    async def run(**request):
        node.stdin.write(json.dumps(request).encode() + b"\n")
        line = await node.stdout.readline()
        assert line, "the client refused the stream"
        result = json.loads(line)
        assert result["events"][-1]["type"] == "RUN_FINISHED"  # The client itself does not insist on it.
        return result["events"], result["messages"]

    try:
        yield run
    finally:
        node.stdin.close()
        await node.wait()


def only(events, kind):
    (event,) = [event for event in events if event["type"] == kind]
    return event


def said(messages):
    return [(one.get("name", one["role"]), one["content"]) for one in messages if one.get("content")]


def answer(interrupt, **payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


async def by_hand(served, *texts, token=None, thread=THREAD, **more):
    messages = [{"id": f"m{n}", "role": "user", "content": text} for n, text in enumerate(texts)]
    return await served.post("/ag-ui", token, threadId=thread, runId="r", messages=messages, **more)


async def test_the_official_client_through_a_worker_an_interrupt_and_its_resumption(serve, desk, emulator):
    served = await serve(access=with_tokens())
    async with official_client(served, STAFF) as run:
        events, _ = await run(say="audit refund")
        assert only(events, "CUSTOM")["value"] == {"from": "triage", "to": "billing"}
        worker = only(events, "SUBAGENT_STARTED")
        (interrupt,) = events[-1]["outcome"]["interrupts"]
        assert (worker["name"], interrupt["subagentRunId"]) == ("auditor", worker["subagentRunId"])
        assert interrupt["toolCallId"] == only(events, "TOOL_CALL_START")["toolCallId"]
        assert only(events, "SUBAGENT_FINISHED")["outcome"]["interruptIds"] == [interrupt["id"]]
        assert desk.ran == []

        events, _ = await run(resume=[answer(interrupt, approved=True)])
        assert types(events)[:3] == ["RUN_STARTED", "SUBAGENT_STARTED", "TOOL_CALL_RESULT"]
        assert only(events, "SUBAGENT_STARTED")["subagentRunId"] == worker["subagentRunId"]
        assert only(events, "SUBAGENT_FINISHED")["result"] == "auditor got refunded"
        assert events[-1]["outcome"] == {"type": "success"}

        events, messages = await run(say="thanks")
    assert [kind for kind in types(events) if "TEXT" not in kind] == ["RUN_STARTED", "RUN_FINISHED"]
    assert said(messages) == [
        ("user", "audit refund"),
        ("tool", "refunded"),
        ("auditor", "auditor got refunded"),
        ("billing", "billing got auditor got refunded"),
        ("user", "thanks"),
        ("billing", "You said thanks"),
    ]
    assert desk.ran == ["refund 500"]
    assert emulator.requests[-1].texts("assistant") == ["billing got auditor got refunded"]


async def test_a_customer_is_never_interrupted_for_staffs_approval_and_hears_the_outcome(serve, desk):
    served = await serve(access=with_tokens())
    async with official_client(served, CLIENT) as run:
        events, _ = await run(say="audit refund")
        assert events[-1]["outcome"] == {"type": "success"}
        assert "cents" not in json.dumps(events)
        (approval,) = await served.runtime.approvals()
        await served.runtime.conversation(approval.conversation).decide(approval.id, approve=True)

        events, _ = await run(say="subscribe")
        (interrupt,) = events[-1]["outcome"]["interrupts"]
        assert interrupt["metadata"]["arguments"] == {"plan": "pro"}
        _, messages = await run(resume=[answer(interrupt, approved=True)])
    assert [text for name, text in said(messages) if name != "user"] == [
        WAITING_NOTICE,
        "billing got auditor got refunded",
        "billing got subscribed",
    ]


async def test_a_run_without_a_new_message_brings_what_followed_an_approval(serve, desk):
    served = await serve(access=with_tokens())
    async with official_client(served, CLIENT) as run:
        await run(say="refund")
        (approval,) = await served.runtime.approvals()
        await served.runtime.conversation(approval.conversation).decide(approval.id, approve=True)
        await run()
        _, messages = await run()
    assert [text for _, text in said(messages)] == ["refund", WAITING_NOTICE, "billing got refunded"]


async def test_withdrawn_text_leaves_the_clients_messages(serve):
    broken = faults.drop(Answer("A false start that goes on", chunk_delay=0.05), after=2)
    served = await serve(Agent("solo"), play=script(solo=[broken, "Right."]))
    async with official_client(served, STAFF) as run:
        events, messages = await run(say="hi")
    assert "MESSAGES_SNAPSHOT" in types(events)
    assert said(messages) == [("user", "hi"), ("solo", "Right.")]


async def test_a_wrong_resume_is_an_error_and_a_repeated_one_is_harmless(serve, desk):
    served = await serve()
    (interrupt,) = events_in(await by_hand(served, "refund"))[-1]["outcome"]["interrupts"]
    wrong = [
        await by_hand(served, "refund", "new input"),
        await by_hand(served, "refund", resume=[answer({"id": "unknown"}, approved=True)]),
        await by_hand(served, "refund", resume=[answer(interrupt, approved="yes")]),
    ]
    assert [types(events_in(response)) for response in wrong] == [["RUN_STARTED", "RUN_ERROR"]] * 3
    assert desk.ran == []
    resume = [answer(interrupt, approved=True, editedArgs={"cents": 1})]
    for _ in range(2):
        assert events_in(await by_hand(served, "refund", resume=resume))[-1]["outcome"] == {"type": "success"}
    denial = [answer(interrupt, approved=False)]
    assert events_in(await by_hand(served, "refund", resume=denial))[-1]["code"] == "Conflict"
    assert desk.ran == ["refund 1"]


async def test_a_client_cannot_resume_staffs_approval_or_pick_a_guessable_thread(serve, desk):
    served = await serve(access=with_tokens(show_tools=True))
    assert (await by_hand(served, "hi", token=CLIENT, thread="thread-1")).status_code == 400
    mine = await by_hand(served, "refund", token=CLIENT)
    (approval,) = await served.runtime.approvals()
    resume = [answer({"id": approval.id}, approved=True)]
    assert events_in(await by_hand(served, "refund", token=CLIENT, resume=resume))[-1]["code"] == "NotFound"
    other = await by_hand(served, "hi", token=OTHER_CLIENT)
    assert other.headers["x-callboard-conversation"] != mine.headers["x-callboard-conversation"]
    assert desk.ran == []


async def test_an_edited_message_forks_the_thread_for_good(serve, emulator):
    served = await serve(Agent("solo"), play=lambda _: "ok")
    for texts in (["a"], ["a", "b"], ["a", "edited"], ["a", "edited", "c"]):
        assert types(events_in(await by_hand(served, *texts)))[-1] == "RUN_FINISHED"
    assert emulator.requests[-1].texts("user") == ["a", "edited", "c"]
    assert len(await served.runtime.conversations()) == 2


async def test_a_message_behind_a_waiting_turn_can_be_edited_once_that_has_ended(serve):
    served = await serve(access=with_tokens())
    for texts in (["refund"], ["refund", "queued"]):
        events_in(await by_hand(served, *texts, token=CLIENT))
    refused = await by_hand(served, "refund", "edited", token=CLIENT)
    assert (refused.status_code, refused.json()["code"]) == (409, "Conflict")
    assert "still waiting" in refused.json()["message"]

    (approval,) = await served.runtime.approvals()
    await served.runtime.conversation(approval.conversation).decide(approval.id, approve=True)
    edited = await by_hand(served, "refund", "edited", token=CLIENT)
    later = await by_hand(served, "refund", "edited", "more", token=CLIENT)
    fork = served.runtime.conversation(edited.headers["x-callboard-conversation"])
    assert later.headers["x-callboard-conversation"] == fork.id
    heard = [entry.text for entry in await fork.transcript() if entry.role == "user"]
    assert heard == ["refund", "edited", "more"]


async def test_a_failed_turn_is_a_run_error(serve):
    served = await serve(Agent("solo"), play=lambda _: faults.quota())
    assert events_in(await by_hand(served, "hi"))[-1]["code"] == "TurnFailed"
