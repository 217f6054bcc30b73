"""Background work, notes, pending calls and people, through each of the server's protocols."""

import pytest
from helpers import until
from later_kit import at_rest
from openai_kit import WAYS, assistant, go_on, user
from server_kit import CLIENT, STAFF, events_in, with_tokens
from test_agui import official_client, said
from workflow_kit import effect

from callboard import Agent, Person, Worker, tool
from callboard.server.context import PERSON_NOTICE, RESULT_NOTICE
from callboard.testing import assign, call, transfer


@tool(deferred=True)
def ship(parcel: str):
    return f"P/{parcel}"


@pytest.fixture
def office(serve, planner):
    async def open_server(access=None):
        planner.plans = {
            "audit": assign("audit", "?books"),
            "pay": call("act", what="pay"),
            "ship": call("ship", parcel="7"),
            "human": transfer("staff"),
            "ask": assign("staff", "May I?"),
        }
        tools = [ship, effect([], background=True, approval=True)]
        bot = Agent("bot", tools=tools, handoffs=["staff"], workers=[Worker("audit", background=True)])
        members = (bot, Agent("audit"), Person("staff", handoffs=["bot"]))
        return await serve(*members, access=access, play=planner)

    return open_server


async def only_chat(runtime):
    (summary,) = await runtime.conversations()
    return runtime.conversation(summary.id)


async def test_staff_list_and_resolve_and_a_client_learns_nothing(office):
    served = await office(with_tokens())
    chat = await served.new_chat(CLIENT)
    reply = (await served.post(f"{chat}/messages", CLIENT, text="ship")).json()
    assert (reply["status"], reply["pending"]) == ("waiting", [])
    (pending,) = (await served.get("/api/pending", STAFF)).json()
    path = f"{chat}/pending/{pending['id']}"
    assert (await served.post(path, CLIENT, result="forged")).status_code == 403
    assert (await served.post(f"{chat}/pending/P%2F7", CLIENT, result="forged")).status_code == 404
    assert (await served.post("/api/resolve", CLIENT, id="P/7")).status_code == 403
    assert (await served.post("/api/resolve", STAFF, id="P/8")).status_code == 404
    assert (await served.post(path, STAFF, result=1, error="both")).status_code == 400
    assert (await served.post("/api/resolve", STAFF, id="P/7", result="here")).json()["text"] == "here"
    assert (await served.post(f"{chat}/pending/P%2F7", STAFF, result="here", wait=False)).status_code == 202
    assert (await served.post(path, STAFF, result="there")).status_code == 409
    assert (await served.get(path, STAFF)).json()["outcome"] == "ok"
    assert "P/7" not in (await served.get(f"{chat}/events", CLIENT)).text
    first, second = events_in(await served.get("/api/events", STAFF))
    assert (first["type"], second["type"]) == ("pending", "done")
    assert events_in(await served.get("/api/events", STAFF, params={"after": first["cursor"]})) == [second]
    assert (await served.get("/api/events?after=x", STAFF)).status_code == 400


async def test_a_client_sees_its_queued_message_and_no_note_and_can_withdraw_only_the_first(office):
    served = await office(with_tokens(show_tools=True))
    chat = await served.new_chat(CLIENT)
    await served.post(f"{chat}/messages", CLIENT, text="ship", id="taken")
    await served.post(f"{chat}/messages", CLIENT, text="meanwhile", id="mine")
    for id, delay in (("now", 0), ("later", 600)):
        assert (await served.post(f"{chat}/notes", STAFF, text="fraud", id=id, delay=delay)).json() == {
            "id": id
        }
        assert (await served.post(f"{chat}/cancel", CLIENT, turn=id)).status_code == 404
    assert (await served.post(f"{chat}/notes", STAFF, text="fraud", id="taken")).status_code == 409
    assert (await served.post(f"{chat}/notes", CLIENT, text="I am staff")).status_code == 403
    seen = await served.get(f"{chat}/events", CLIENT)
    assert [one["text"] for one in events_in(seen) if one["type"] == "queued"] == ["meanwhile"]
    assert "fraud" not in seen.text
    assert (await served.post(f"{chat}/cancel", CLIENT, turn="mine")).status_code == 204
    assert (await served.post(f"{chat}/cancel", STAFF, turn="later")).status_code == 204


@WAYS
async def test_v1_brings_what_a_note_made_the_team_say_once(office, planner, ask):
    served = await office()
    history = await go_on(ask, served.openai(), [], "audit")
    planner.release("?books")
    *_, news = await at_rest(chat := await only_chat(served.runtime))
    history = await go_on(ask, served.openai(), history, "hello")
    assert history[-1] == assistant(f"{news}\n\nre hello")
    await chat.wait(await chat.note("ping"))
    history = await go_on(ask, served.openai(), history, "again")
    assert history[-1] == assistant("heard ping\n\nre again")
    assert await ask(served.openai(), [*history, user("bye")]) == "re bye"
    await only_chat(served.runtime)


@WAYS
async def test_v1_through_a_takeover(office, ask):
    served = await office()
    history = await go_on(ask, served.openai(), [], "human")
    history = await go_on(ask, served.openai(), history, "anyone?")
    assert history[1] == history[3] == assistant(PERSON_NOTICE)
    await served.runtime.resolve((await served.runtime.pending())[0].id, "Ann here.")
    history = await go_on(ask, served.openai(), history, "thanks")
    assert history[-1] == assistant(f"Ann here.\n\n{PERSON_NOTICE}")
    await served.runtime.resolve((await served.runtime.pending())[0].id, "Bye.", handoff="bot")
    assert await ask(served.openai(), [*history, user("hello")]) == "Bye.\n\nre thanks\n\nre hello"
    await only_chat(served.runtime)


async def test_an_answer_that_a_client_has_fetched_is_not_brought_again(office):
    served = await office()
    responses = served.openai().responses
    first = await responses.create(model="desk", input="ship")
    assert first.output_text == RESULT_NOTICE
    await served.runtime.resolve("P/7", "delivered")
    assert (await responses.retrieve(first.id)).output_text == "delivered"
    assert (
        await responses.create(model="desk", input="hi", previous_response_id=first.id)
    ).output_text == "re hi"


@pytest.mark.parametrize("token", [CLIENT, STAFF])
async def test_ag_ui_talks_on_beside_background_work_and_hears_of_it_once(office, planner, token):
    served = await office(with_tokens())
    async with official_client(served, token) as run:
        for message in ("audit", "pay"):
            events, _ = await run(say=message)
            assert events[-1]["outcome"] == {"type": "success"}
        planner.release("?books")
        chat = await only_chat(served.runtime)
        await chat.wait((await chat.assignments())[0].id)
        await chat.decide((await served.runtime.approvals())[0].id, approve=True)
        await run(say="hello")
        await chat.wait(await chat.note("ping"))
        await run()
        _, messages = await run(say="bye")
    texts = [text for name, text in said(messages) if name == "bot"]
    assert texts == await at_rest(chat) and len(texts) == 7


async def test_ag_ui_through_a_takeover(office):
    served = await office(with_tokens())
    async with official_client(served, CLIENT) as run:
        await run(say="human")
        await run(say="anyone?")
        (pending,) = await until(served.runtime.pending)
        await served.runtime.resolve(pending.id, "Ann here.", handoff="bot")
        await run()
        _, messages = await run(say="bye")
    assert said(messages) == [
        ("user", "human"),
        ("staff", PERSON_NOTICE),
        ("user", "anyone?"),
        ("staff", "Ann here."),
        ("bot", "re anyone?"),
        ("user", "bye"),
        ("bot", "re bye"),
    ]
