"""The team as an A2A agent, called with the SDK's own client."""

import asyncio
import importlib.util
import re
import uuid
from decimal import Decimal

import httpx2
import pytest
from a2a import types as a2a
from a2a.client import ClientConfig, create_client
from a2a.helpers import new_data_part
from a2a.types import TaskState
from a2a.utils import errors
from a2a_kit import running_peer
from dialogue_kit import Crew, message
from helpers import collect, until
from pydantic import BaseModel
from server_kit import CLIENT, OTHER_CLIENT, STAFF, bearer, serving, with_tokens

from callboard import Agent, Context, Person, Remote, Runtime, Team, Worker, Workspace
from callboard.server import Principal
from callboard.server.a2a import tasks
from callboard.testing import assign, call, transfer

DONE, WORKING = TaskState.TASK_STATE_COMPLETED, TaskState.TASK_STATE_WORKING
ASKS, CANCELED = TaskState.TASK_STATE_INPUT_REQUIRED, TaskState.TASK_STATE_CANCELED
ACCESS = with_tokens(
    client_rate=60_000,
    authenticate=lambda request: Principal(request.headers["authorization"].removeprefix("Bearer ")),
)


@pytest.fixture
async def served(serve):
    return await serve(access=ACCESS)


@pytest.fixture
async def connect():
    opened = []

    async def as_caller(served, token=CLIENT, *, streaming=False):
        opened.append(httpx2.AsyncClient(headers=bearer(token), trust_env=False, verify=False, timeout=60))
        return await create_client(served.url, ClientConfig(streaming=streaming, httpx_client=opened[-1]))

    yield as_caller
    for http in opened:
        await http.aclose()


def request(*parts, id=None, at_once=False, **fields):
    parts = [a2a.Part(text=one) if isinstance(one, str) else one for one in parts]
    said = a2a.Message(message_id=id or str(uuid.uuid4()), role=a2a.Role.ROLE_USER, parts=parts, **fields)
    return a2a.SendMessageRequest(message=said, configuration={"return_immediately": at_once})


async def send(client, *parts, **options):
    (answer,) = await collect(client.send_message(request(*parts, **options)))
    return answer.task


async def get(client, task, **options):
    return await client.get_task(a2a.GetTaskRequest(id=task.id, **options))


def answer(task):
    return task.status.state, "".join(part.text for one in task.artifacts for part in one.parts)


def remark(task):
    return task.status.message.parts[0].text


def assembled(events):
    """The answer as a client that follows the protocol has it after each update."""
    text, forms = "", []
    for update in (one.artifact_update for one in events if one.HasField("artifact_update")):
        text = text * update.append + update.artifact.parts[0].text
        forms.append(text)
    return forms


async def test_the_public_card_names_no_other_member_and_says_what_is_left_out(serve, connect):
    members = (
        Agent("triage", description="Answers customers.", handoffs=["billing"], workers=["auditor"]),
        Agent("billing", description="Refunds."),
        Agent("auditor"),
    )
    served = await serve(*members, access=ACCESS)
    card = (await served.get("/.well-known/agent-card.json")).json()
    assert (card["name"], card["description"]) == ("desk", "Answers customers.")
    assert {(one["url"], one["protocolBinding"]) for one in card["supportedInterfaces"]} == {
        (f"{served.url}/a2a", "JSONRPC")
    }
    assert card["capabilities"]["pushNotifications"] is False and "billing" not in str(card)
    client = await connect(served)
    extended = await client.get_extended_agent_card(a2a.GetExtendedAgentCardRequest())
    assert [one.name for one in extended.skills] == ["triage", "billing"]


async def test_a_context_is_a_conversation_and_a_repeat_starts_nothing(served, connect, emulator):
    client, id = await connect(served), str(uuid.uuid4())
    first = await send(client, "hello", id=id)
    second = await send(client, "lookup", context_id=first.context_id, id="2")
    assert (answer(first), second.context_id) == ((DONE, "You said hello"), first.context_id)
    assert [(one.message_id, one.parts[0].text) for one in first.history[:1]] == [(id, "hello")]
    calls = len(emulator.requests)
    assert await send(client, "hello", id=id) == first
    assert await send(client, "lookup", context_id=first.context_id, id="2") == second
    with pytest.raises(errors.InvalidParamsError, match="another message"):
        await send(client, "something else", id=id)
    assert (len(emulator.requests), len(await served.runtime.conversations())) == (calls, 1)
    assert len((await get(client, first, history_length=1)).history) == 1


async def test_a_stream_builds_the_answer_and_shows_no_tool(serve, desk, connect):
    def play(asked):
        if asked.agent == "billing":
            return "All is well" if asked.results else ["Let me look", call("look_up", order="7")]
        return transfer("billing")

    client = await connect(await serve(access=ACCESS, play=play), streaming=True)
    events = await collect(client.send_message(request("hello")))
    forms = assembled(events)
    assert events[0].HasField("task") and events[-1].status_update.status.state == DONE
    assert forms[-1] == "All is well" and events[-2].artifact_update.last_chunk
    assert not any("look" in one and "All" in one for one in forms)
    assert "look_up" not in str(events) and "ledger" not in str(events)


async def test_a_task_can_be_followed_by_several_and_cancelled(served, connect, desk):
    client, streaming = await connect(served), await connect(served, streaming=True)
    task = await send(client, "dawdle", at_once=True)
    await until(lambda: desk.ran)
    queued = await send(client, "next", context_id=task.context_id, at_once=True)
    assert queued.status.state == TaskState.TASK_STATE_SUBMITTED
    streams = [streaming.subscribe(a2a.SubscribeToTaskRequest(id=one.id)) for one in (task, task, queued)]
    for stream in streams:
        await anext(stream)
    with pytest.raises(errors.UnsupportedOperationError, match="no question"):
        await send(client, "hurry", task_id=task.id)
    assert (await client.cancel_task(a2a.CancelTaskRequest(id=task.id))).status.state == CANCELED
    endings = [(await collect(stream))[-1].status_update.status.state for stream in streams]
    assert endings == [CANCELED, CANCELED, DONE]
    with pytest.raises(errors.TaskNotCancelableError):
        await client.cancel_task(a2a.CancelTaskRequest(id=queued.id))
    with pytest.raises(errors.UnsupportedOperationError):
        await anext(streaming.subscribe(a2a.SubscribeToTaskRequest(id=task.id)))


@pytest.mark.parametrize("token", [CLIENT, STAFF])
async def test_a_wait_for_staff_is_no_question_and_outlives_a_restart(start, desk, connect, token):
    async with serving(await start(*desk.agents, play=desk.play), ACCESS) as served:
        task = await send(await connect(served, token), "refund")
        stream = (await connect(served, token, streaming=True)).subscribe(
            a2a.SubscribeToTaskRequest(id=task.id)
        )
        await anext(stream)
    assert await collect(stream) == []  # A server that stops does not wait for staff.
    assert task.status.state == WORKING and "approval" in remark(task)
    assert not re.search(r"\b500\b", str(task))  # The amount, as against digits of an id or a time.
    async with serving(await start(*desk.agents, play=desk.play), ACCESS) as served:
        client = await connect(served, token, streaming=True)
        with pytest.raises(errors.UnsupportedOperationError):
            await send(client, "yes", task_id=task.id)
        stream = client.subscribe(a2a.SubscribeToTaskRequest(id=task.id))
        assert (await anext(stream)).task == task
        (approval,) = await served.runtime.approvals()
        await served.runtime.conversation(task.context_id).decide(approval.id, approve=True)
        assert assembled(await collect(stream))[-1] == "billing got refunded"
        assert answer(await get(client, task)) == (DONE, "billing got refunded")


async def test_the_users_approval_is_a_question_and_a_repeated_yes_counts_once(serve, desk, connect):
    plans = [call("subscribe", plan=plan) for plan in ("basic", "pro")]
    served = await serve(access=ACCESS, play=Crew(triage=[transfer("billing")], billing=plans))
    client = await connect(served)
    task = await send(client, "sign me up")
    assert task.status.state == ASKS and "basic" in remark(task)
    for _ in range(2):
        assert "pro" in remark(await send(client, "Yes.", task_id=task.id, id="first answer"))
    with pytest.raises(errors.InvalidParamsError, match="another context"):
        await send(client, "yes", task_id=task.id, context_id="other")
    state, text = answer(await send(client, "yes, but cheaper", task_id=task.id))
    assert (state, desk.ran) == (DONE, ["subscribe basic"]) and "but cheaper" in text


async def test_a_message_to_a_person_who_has_taken_over_gets_their_answer(serve, connect):
    served = await serve(Person("staff"), access=ACCESS)
    client = await connect(served)
    first = await send(client, "hello")
    second = await send(client, "anyone?", context_id=first.context_id)
    assert [one.status.state for one in (first, second)] == [WORKING] * 2
    await served.runtime.resolve((await served.runtime.pending())[0].id, "Here")
    assert [answer(await get(client, one)) for one in (first, second)] == [(DONE, "Here")] * 2


async def test_files_go_in_and_come_out(serve, connect, emulator, monkeypatch):
    monkeypatch.setattr(tasks, "INLINE_BYTES", 10)
    writes = [
        call("write_file", path="a.txt", text="short"),
        call("write_file", path="b c.txt", text="x" * 20),
    ]
    served = await serve(
        Agent("clerk", tools=[Workspace()]), access=ACCESS, play=Crew(clerk=[writes, "Done"])
    )
    client = await connect(served)
    pdf = a2a.Part(raw=b"%PDF", filename="bill.pdf", media_type="application/pdf")
    task = await send(client, "read", new_data_part({"order": 7}), pdf)
    _, small, large = (one.parts[0] for one in task.artifacts)
    assert "JVBERg==" in str(emulator.requests[0].body) and '{"order": 7}' in task.history[0].parts[0].text
    assert (small.filename, small.raw) == ("a.txt", b"short")
    assert (await served.get(large.url, CLIENT)).text == "x" * 20
    assert len((await send(client, "thanks", context_id=task.context_id)).artifacts) == 1


async def test_a_task_keeps_its_files_as_it_wrote_them(serve, connect, planner, monkeypatch):
    monkeypatch.setattr(tasks, "INLINE_BYTES", 10)
    for text in ("1", "2"):
        planner.plans[text] = [
            call("write_file", path="small", text=text),
            call("write_file", path="large", text=text * 20),
        ]
    served = await serve(Agent("clerk", tools=[Workspace()]), access=ACCESS, play=planner)
    client = await connect(served)
    first = await send(client, "1")
    await send(client, "2", context_id=first.context_id)
    planner.plans["3"] = [call("delete_file", path="small")]
    await send(client, "3", context_id=first.context_id)
    assert (await get(client, first)).artifacts == first.artifacts
    _, large, small = (one.parts[0] for one in first.artifacts)
    assert (small.raw, (await served.get(large.url, CLIENT)).text) == (b"1", "1" * 20)
    assert (await served.get(large.url, OTHER_CLIENT)).status_code == 404
    assert (await served.get(large.url.replace("/large", "/other"), CLIENT)).status_code == 404
    await served.runtime.conversation(first.context_id).files.delete("large")
    assert [one.name for one in (await get(client, first)).artifacts] == ["answer", "small"]


async def test_a_background_workers_files_are_in_the_task_of_its_outcome_alone(serve, connect, planner):
    began, written = asyncio.Event(), asyncio.Event()

    async def report(ctx: Context):
        await began.wait()
        await ctx.files.put("report", "r")
        await ctx.files.put("empty", "")

    async def linger():
        began.set()
        await written.wait()

    async def play(asked):
        return call("report") if asked.agent == "writer" and not asked.results else await planner(asked)

    planner.plans = {"go": assign("writer", "report"), "linger": call("linger")}
    lead = Agent(
        "lead", tools=[Workspace(), linger], workers=[Worker("writer", files="write", background=True)]
    )
    served = await serve(lead, Agent("writer", tools=[Workspace(), report]), access=ACCESS, play=play)
    client = await connect(served)
    chat = served.runtime.conversation((await send(client, "go")).context_id)
    await send(client, "linger", context_id=chat.id, at_once=True)
    await until(chat.files.list)
    await chat.files.put("uploaded", "by the application")
    written.set()
    await chat.wait(work := (await chat.assignments())[0].id)
    listed = await client.list_tasks(a2a.ListTasksRequest(context_id=chat.id, include_artifacts=True))
    files = {one.id: [file.name for file in one.artifacts[1:]] for one in listed.tasks}
    assert (files.pop(f"{chat.id}:{work}"), *files.values()) == (["empty", "report"], [], [])


async def test_no_file_of_a_second_workspace_is_an_artifact(serve, connect):
    members = (
        Agent("desk", tools=[Workspace("mail")], handoffs=["clerk"]),
        Agent("clerk", tools=[Workspace("own")]),
    )
    play = Crew(desk=[transfer("clerk")], clerk=[call("own_write_file", path="verdict", text="x"), "Done"])
    client = await connect(await serve(*members, access=ACCESS, play=play))
    assert [one.name for one in (await send(client, "go")).artifacts] == ["answer"]


class Bill(BaseModel):
    cents: int
    rate: Decimal = Decimal(1)


async def test_typed_output_is_data_unless_that_would_round_it(serve, connect):
    play = Crew(clerk=['{"cents": 42, "rate": "1"}', '{"cents": 9007199254740993, "rate": "1"}'])
    client = await connect(await serve(Agent("clerk", output=Bill), access=ACCESS, play=play))
    assert (await send(client, "one")).artifacts[0].parts[0].data.struct_value["cents"] == 42
    (part,) = (await send(client, "two")).artifacts[0].parts
    assert "9007199254740993" in part.text and part.media_type == "application/json"


async def test_a_failure_tells_a_client_nothing_internal_and_a_block_is_a_rejection(serve, connect):
    def instructions(ctx: Context):
        raise RuntimeError("the database at 10.0.0.7")

    agent = Agent("clerk", instructions=instructions, input_guardrails=[lambda ctx, text: text != "rude"])
    client = await connect(await serve(agent, access=ACCESS))
    failed = await send(client, "hello")
    assert failed.status.state == TaskState.TASK_STATE_FAILED and "10.0.0.7" not in str(failed)
    assert (await send(client, "rude")).status.state == TaskState.TASK_STATE_REJECTED


async def test_each_lists_and_reaches_only_their_own_tasks(served, connect):
    ann, bob, shared, other = [await connect(served, one) for one in ("ann", "bob", CLIENT, OTHER_CLIENT)]

    async def listed(client, **options):
        return await client.list_tasks(a2a.ListTasksRequest(**options))

    own = [await send(ann, text, id=text) for text in ("one", "two", "three")]
    own.append(await send(ann, "subscribe", context_id=own[0].context_id))
    token, pages = "", []
    for _ in range(4):
        pages.append(page := await listed(ann, page_size=1, page_token=token))
        token = page.next_page_token
    assert [one.tasks[0].id for one in pages] == [one.id for one in reversed(own)]
    assert ({one.total_size for one in pages}, token) == ({4}, "")
    assert [one.id for one in (await listed(ann, status=ASKS)).tasks] == [own[3].id]
    assert (await listed(ann, status_timestamp_after=own[2].status.timestamp)).total_size == 2
    both = await listed(ann, context_id=own[0].context_id, include_artifacts=True)
    assert [len(one.artifacts) for one in both.tasks] == [0, 1]
    for stranger, task in (bob, own[3]), (other, await send(shared, "subscribe")):
        assert (
            not (await listed(stranger)).tasks
            and not (await listed(stranger, context_id=task.context_id)).tasks
        )
        for attempt in (
            get(stranger, task),
            send(stranger, "yes", task_id=task.id),
            stranger.cancel_task(a2a.CancelTaskRequest(id=task.id)),
        ):
            with pytest.raises(errors.TaskNotFoundError):
                await attempt
        with pytest.raises(errors.InvalidParamsError, match="no such context"):
            await send(stranger, "hello", context_id=task.context_id)
    assert not (await listed(shared)).tasks  # Others may hold the same token.


async def test_staff_of_one_tenant_reach_no_task_of_another(serve, connect):
    def staff_of(request):
        return Principal("sam", staff=True, tenant=request.headers["authorization"].removeprefix("Bearer "))

    served = await serve(access=with_tokens(authenticate=staff_of))
    acme, globex = await connect(served, "acme"), await connect(served, "globex")
    task, other = await send(acme, "hello", id="1"), await send(globex, "hello", id="1")
    assert [one.id for one in (await globex.list_tasks(a2a.ListTasksRequest())).tasks] == [other.id]
    with pytest.raises(errors.TaskNotFoundError):
        await get(globex, task)
    with pytest.raises(errors.InvalidParamsError):
        await send(globex, "hello", context_id=task.context_id)


async def test_bad_input_is_refused_with_the_reason(served, connect):
    client = await connect(served)
    for parts, options, reason in (
        (["hello"], {"id": "1"}, "Use a UUID"),
        (["hello"], {"id": "x" * 201}, "message id"),
        ([" "], {}, "empty"),
        ([a2a.Part(url=f"{served.url}/healthz")], {}, "needs a staff token"),
        ([new_data_part({"n": 1e20})], {}, "as text"),
    ):
        with pytest.raises(errors.InvalidParamsError, match=reason):
            await send(client, *parts, **options)
    with pytest.raises(errors.InvalidParamsError, match="pageToken"):
        await client.list_tasks(a2a.ListTasksRequest(page_token="nonsense"))
    for id in ("nonsense", "a:b", "%00:%00"):
        with pytest.raises(errors.TaskNotFoundError):
            await client.get_task(a2a.GetTaskRequest(id=id))
    headers = bearer(CLIENT) | {"content-type": "application/json", "a2a-version": "1.0"}
    rounded = '{"message": {"parts": [{"data": 0.12345678901234567890123}]}}'
    for body, code in (
        ("{", -32700),
        ("[]", -32600),
        ('{"jsonrpc": "2.0", "id": 1, "method": "Dance"}', -32601),
        ('{"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {}}', -32602),
        (f'{{"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {rounded}}}', -32602),
        ('{"jsonrpc": "2.0", "id": 1, "method": "GetTaskPushNotificationConfig", "params": {}}', -32003),
    ):
        assert (await served.http.post("/a2a", content=body, headers=headers)).json()["error"]["code"] == code
    as_text = await served.http.post("/a2a", content="{}", headers=bearer(CLIENT))
    assert (as_text.status_code, as_text.json()["error"]["code"]) == (415, -32005)
    assert await served.runtime.conversations() == []


async def test_a_client_of_the_older_version_is_answered(served):
    path = "/.well-known/agent-card.json"
    cards = [(await served.get(path, params=query)).json() for query in ({"A2A-Version": "0.3"}, {})]
    assert [card.get("url") for card in cards] == [f"{served.url}/a2a", None]
    said = {"messageId": str(uuid.uuid4()), "role": "user", "parts": [{"kind": "text", "text": "hi"}]}
    body = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": said}}
    task = (await served.post("/a2a", CLIENT, **body)).json()["result"]
    assert (task["status"]["state"], task["artifacts"][0]["parts"][0]["text"]) == ("completed", "You said hi")


async def test_without_the_extra_the_route_says_what_to_install(served, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    response = await served.post("/a2a", CLIENT, id=1)
    assert response.status_code == 501 and ".[a2a]" in response.text


async def test_one_team_is_anothers_remote_worker(served, desk, emulator, monkeypatch, tmp_path):
    monkeypatch.setenv("DESK_TOKEN", CLIENT)
    crew = Crew(lead=[assign("desk", "subscribe"), message("desk-1", "yes"), message("desk-1", "refund")])
    emulator.play = lambda asked: crew(asked) if asked.agent == "lead" else desk.play(asked)
    lead = Agent("lead", workers=[Worker("desk", supervise=True)])
    team = Team(lead, Remote("desk", served.url, token_env="DESK_TOKEN"), model=emulator.model())
    async with Runtime(team, address="inline", store=tmp_path / "other.db") as runtime:
        reply = asyncio.create_task(runtime.conversation().send("go"))
        (approval,) = await until(lambda: _staff_approvals(served.runtime))
        await served.runtime.conversation(approval.conversation).decide(approval.id, approve=True)
        assert "billing got refunded" in (await reply).text
    assert desk.ran == ["subscribe pro", "refund 500"]


async def _staff_approvals(runtime):
    return [one for one in await runtime.approvals() if one.approver == "staff"]


@pytest.mark.slow
async def test_a_remote_member_is_served_with_its_question_and_its_cancel(serve, connect):
    async with running_peer() as peer:
        served = await serve(Remote("far", peer.url), access=ACCESS)
        client = await connect(served)
        question = await send(client, "please ask")
        assert answer(question) == (DONE, "Which year?")
        assert answer(await send(client, "1999", context_id=question.context_id)) == (DONE, "Did: 1999")
        slow = await send(client, "slowly", at_once=True)
        await until(lambda: "slowly" in peer.texts)
        await client.cancel_task(a2a.CancelTaskRequest(id=slow.id))
        await until(lambda: peer.cancelled)


@pytest.mark.slow
async def test_each_firing_of_a_schedule_is_a_task_that_does_not_show_its_note(serve, connect):
    def remind(ctx: Context) -> str:
        return ctx.schedule("PRIVATE", every=1)

    crew = Crew(desk=[call("remind"), "Set.", *["Reminder!"] * 100])
    client = await connect(await serve(Agent("desk", tools=[remind]), play=crew, access=ACCESS))
    first = await send(client, "remind me")
    wanted = a2a.ListTasksRequest(context_id=first.context_id, include_artifacts=True, history_length=9)

    async def reminded():
        listed = (await client.list_tasks(wanted)).tasks
        return (DONE, "Reminder!") in map(answer, listed) and listed

    assert "PRIVATE" not in str(await until(reminded))
