"""Workflows, supervised workers and retried turns, as each of the server's clients sees them."""

import asyncio
import json

import openai
import pytest
from openai_kit import SECRET, WAYS, approve, by_chat, go_on, transcripts, user
from server_kit import CLIENT, OTHER_CLIENT, STAFF, events_in, serving, with_tokens
from test_agui import by_hand, official_client, only, said
from workflow_kit import effect, reach

from callboard import Agent, Blocked, Retries, Worker, workflow
from callboard.testing import assign, call, faults, script

DOWN = faults.server_error(503)


@pytest.fixture
def once(emulator):
    """A model whose first failure is final."""
    return emulator.model(retries=Retries(attempts=1))


@workflow(workers=[Worker("searcher", retries=1)])
async def research(ctx, question: str) -> str:
    await ctx.say("Searching.")
    tasks = (ctx.assign("searcher", task) for task in question.split())
    found = await asyncio.gather(*tasks, return_exceptions=True)
    await ctx.say("Writing.")
    return f"Found {sum(isinstance(one, str) for one in found)}."


async def test_staff_list_assignments_and_cancel_one_and_clients_do_neither(serve, workers):
    served = await serve(research, Agent("searcher"), play=workers, access=with_tokens())
    path = await served.new_chat(CLIENT)
    turn = (await served.post(f"{path}/messages", CLIENT, text="?slow quick", wait=False)).json()["id"]
    await reach(served.runtime.conversation(path.rpartition("/")[2]), done=1, running=1)
    slow, quick = (await served.get(f"{path}/assignments", STAFF, params={"longest": 5})).json()
    assert (slow["status"], quick["result"], quick["attempts"]) == ("running", "did q…", 1)

    cancel = f"{path}/assignments/{slow['id']}/cancel"
    assert (await served.get(f"{path}/assignments", CLIENT)).status_code == 403
    assert (await served.post(cancel, CLIENT)).status_code == 403
    assert (await served.post(f"{path}/assignments/none/cancel", STAFF)).status_code == 404
    assert [(await served.post(cancel, STAFF)).status_code for _ in range(2)] == [204, 204]
    assert (await served.get(f"{path}/turns/{turn}", CLIENT)).json()["text"] == "Found 1."


@pytest.mark.parametrize("show_tools", [False, True])
async def test_a_client_hears_a_workers_progress_but_never_its_error(serve, once, emulator, show_tools):
    play = script(desk=[assign("research", "secret-task"), "Done."], searcher=[DOWN, "secret-talk"])
    members = Agent("desk", workers=["research"]), research, Agent("searcher")
    served = await serve(*members, play=play, model=once, access=with_tokens(show_tools=show_tools))
    path = await served.new_chat(CLIENT)
    events = events_in(await served.post(f"{path}/messages", CLIENT, text="go", stream=True))
    progress = [e["text"] for e in events if e["type"] == "message" and e.get("outcome") == "progress"]
    assert progress == ["Searching.", "Writing."]
    assert "503" not in str([(e.get("text"), e.get("error")) for e in events])
    assert ("retry" in [e["type"] for e in events]) == ("secret" in str(events)) == show_tools
    for_staff = events_in(await served.get(f"{path}/events", STAFF))
    assert [e["error"]["code"] for e in for_staff if e["type"] == "retry"] == ["unavailable"]


async def test_a_client_retries_its_own_failed_turn(serve, once):
    runs = []
    play = script(a=[call("act", what="refund"), DOWN, "Refunded."])
    served = await serve(Agent("a", tools=[effect(runs)]), play=play, model=once, access=with_tokens())
    path = await served.new_chat(CLIENT)
    failed = await served.post(f"{path}/messages", CLIENT, text="refund")
    assert (failed.status_code, failed.json()["error"]["code"]) == (502, "unavailable")
    assert (await served.post(f"{path}/retry", OTHER_CLIENT)).status_code == 404
    begun = await served.post(f"{path}/retry", CLIENT, id="again", wait=False)
    assert (begun.status_code, begun.json()) == (202, {"id": "again"})
    assert (await served.post(f"{path}/retry", CLIENT, id="again")).json()["text"] == "Refunded."
    assert (await served.post(f"{path}/retry", CLIENT)).status_code == 409
    assert runs == ["refund"]
    assert "retry" in [event["type"] for event in events_in(await served.get(f"{path}/events", CLIENT))]


@pytest.mark.parametrize("kind", ["agent", "workflow"])
async def test_a_retry_does_not_get_a_blocked_message_past_its_guardrail(serve, emulator, kind):
    heard = []

    def guard(ctx, text):
        if "forbidden" in text:
            raise Blocked("No.")

    async def echo(ctx, message):
        heard.append(message)
        return "ok"

    member = (
        Agent("a", input_guardrails=[guard]) if kind == "agent" else workflow(echo, input_guardrails=[guard])
    )
    served = await serve(member, play=lambda _: "ok")
    path = await served.new_chat()
    assert (await served.post(f"{path}/messages", text="forbidden")).status_code == 422
    await served.post(f"{path}/retry")
    assert "forbidden" not in str([heard, [request.seen for request in emulator.requests]])


async def test_a_client_is_not_told_which_call_diverged(serve, start):
    runs, target = [], ["secret-account"]
    act = effect(runs, approval=True)

    @workflow(tools=[act])
    async def pay(ctx, message):
        return await ctx.call(act, what=target[0])

    async with serving(await start(pay, name="desk"), with_tokens()) as served:
        path = await served.new_chat(CLIENT)
        await served.post(f"{path}/messages", CLIENT, text="go", id="t")
    target[0] = "another"
    served = await serve(pay, access=with_tokens())
    (approval,) = await served.runtime.approvals()
    for_staff = await served.post(f"{path}/approvals/{approval.id}", STAFF, approve=True)
    assert (for_staff.status_code, "secret-account" in for_staff.text) == (502, True)
    told = await served.get(f"{path}/turns/t", CLIENT)
    assert (told.json()["error"]["code"], "secret-account" in told.text) == ("diverged", False)


@WAYS
@pytest.mark.slow
async def test_v1_gives_a_workflows_answer_without_its_progress_and_knows_the_history(serve, workers, ask):
    served = await serve(research, Agent("searcher"), play=workers)
    history = await go_on(ask, served.openai(), [], "a b")
    history = await go_on(ask, served.openai(), history, "c")
    assert [message["content"] for message in history] == ["a b", "Found 2.", "c", "Found 1."]
    assert await transcripts(served.runtime) == [["a b", "c"]]


async def test_v1_runs_no_workflow_for_a_prompt_that_must_run_no_tool(serve, workers):
    served = await serve(research, Agent("searcher"), play=workers)
    with pytest.raises(openai.BadRequestError, match="begins with a workflow"):
        await by_chat(served.openai(), [user("a title")], "desk:no-tools")
    assert workers.tasks == []


@pytest.mark.parametrize("key", [None, SECRET])
@WAYS
async def test_v1_gives_a_repeated_request_the_answer_of_staffs_retry(serve, once, emulator, ask, key):
    runs = []
    play = script(a=["Hello.", DOWN, call("act", what="refund"), "Refunded.", "Welcome."])
    served = await serve(Agent("a", tools=[effect(runs)]), play=play, model=once)
    client, options = served.openai(), {"extra_headers": {"idempotency-key": key}} if key else {}
    history = await go_on(ask, client, [], "hi")
    with pytest.raises(openai.APIError):
        await go_on(ask, client, history, "refund", **options)
    (summary,) = await served.runtime.conversations()
    await served.runtime.conversation(summary.id).retry()

    history = await go_on(ask, client, history, "refund", **options)
    assert (history[-1]["content"], runs) == ("Refunded.", ["refund"])
    await go_on(ask, client, history, "thanks")
    assert await transcripts(served.runtime) == [["hi", "refund", "thanks"]]
    assert emulator.requests[-1].texts("result") == ["acted refund"]


async def test_v1_fetches_the_answer_of_a_turn_that_was_approved_failed_and_retried(serve, once):
    play = script(a=[call("act", what="refund"), DOWN, "Refunded.", "Welcome."])
    served = await serve(Agent("a", tools=[effect([], approval=True)]), play=play, model=once)
    responses = served.openai().responses
    waiting = await responses.create(model="desk", input="refund")
    with pytest.raises(Exception, match="503"):
        await approve(served.runtime)
    with pytest.raises(openai.InternalServerError):
        await responses.retrieve(waiting.id)
    await served.runtime.conversation(waiting.callboard["conversation"]).retry()
    assert (await responses.retrieve(waiting.id)).output_text == "Refunded."
    await responses.create(model="desk", input="thanks", previous_response_id=waiting.id)
    assert await transcripts(served.runtime) == [["refund", "thanks"]]


async def test_the_official_agui_client_follows_a_workflow_and_a_retried_worker(serve, once, workers):
    workers.replies["t0"] = [DOWN]
    served = await serve(research, Agent("searcher"), play=workers, model=once, access=with_tokens())
    async with official_client(served, STAFF) as run:
        events, _ = await run(say=" ".join(f"t{n}" for n in range(12)))
        kinds = [event["type"] for event in events]
        assert kinds.count("SUBAGENT_STARTED") == kinds.count("SUBAGENT_FINISHED") == 12
        assert only(events, "CUSTOM")["name"] == "retry"
        events, _ = await run()
        assert [event["type"] for event in events] == ["RUN_STARTED", "RUN_FINISHED"]
    async with official_client(served, CLIENT) as run:
        await run(say="a")
        _, messages = await run(say="b c")
    texts = [text for _, text in said(messages)]
    assert texts == ["a", "Searching.", "Writing.", "Found 1.", "b c", "Searching.", "Writing.", "Found 2."]
    assert ["a", "b c"] in await transcripts(served.runtime)


@pytest.mark.parametrize("next_run", [{}, {"say": "thanks"}])
async def test_the_official_agui_client_is_brought_what_a_retry_said(serve, once, next_run):
    play = script(a=[call("act", what="refund"), DOWN, "Refunded.", "Welcome."])
    agent = Agent("a", tools=[effect([], approval=True)])
    served = await serve(agent, play=play, model=once, access=with_tokens())
    async with official_client(served, CLIENT) as run:
        await run(say="refund")
        with pytest.raises(Exception, match="503"):
            await approve(served.runtime)
        (summary,) = await served.runtime.conversations()
        await served.runtime.conversation(summary.id).retry()
        await run(**next_run)
        _, messages = await run()
    wanted = ["thanks", "Refunded.", "Welcome."] if next_run else ["Refunded."]
    assert [text for _, text in said(messages)][2:] == wanted


async def test_agui_shows_both_calls_of_a_tool_that_a_retried_workflow_ran_again(serve):
    answers = [ValueError("down"), "up"]

    def ping() -> str:
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    @workflow(tools=[ping])
    async def check(ctx, message):
        return await ctx.call(ping)

    served = await serve(check)
    failed = await by_hand(served, "go")
    assert events_in(failed)[-1]["type"] == "RUN_ERROR"
    await served.runtime.conversation(failed.headers["x-callboard-conversation"]).retry()
    events = events_in(await by_hand(served, "go"))
    results = [event["content"] for event in events if event["type"] == "TOOL_CALL_RESULT"]
    assert ("down" in results[0], results[1:], events[-1]["type"]) == (True, ["up"], "RUN_FINISHED")


async def test_an_agui_edit_keeps_the_retry_of_the_turn_before_it(serve, once, emulator):
    served = await serve(Agent("a"), play=script(a=[DOWN, "Late.", "One.", "Two."]), model=once)
    failed = await by_hand(served, "a")
    await served.runtime.conversation(failed.headers["x-callboard-conversation"]).retry()
    for text in ("b", "edited"):
        assert "RUN_FINISHED" in json.dumps(events_in(await by_hand(served, "a", text)))
    assert emulator.requests[-1].texts("user", "assistant") == ["a", "Late.", "edited"]
