"""Histories that differ from the stored one, and conversations that were cut short."""

import json
import sqlite3
from contextlib import closing

import pytest
from server_kit import CLIENT, events_in, types, with_tokens

from callboard import Agent
from callboard.runtime.caller import Caller

THREAD = "0f8fad5b-d9cb-469f-a165-70867728950e"


async def run(served, *said, **more):
    """Each string is the user's, unless it starts with `>`."""
    messages = [
        one
        if isinstance(one, dict)
        else {"id": one, "role": "assistant" if one[0] == ">" else "user", "content": one.lstrip(">")}
        for one in said
    ]
    return events_in(await served.post("/ag-ui", threadId=THREAD, runId="r", messages=messages, **more))


@pytest.mark.parametrize(
    ("runs", "heard"),
    [
        (["a", "a >ok x >mine b"], ["a", "user: x\n\nassistant: mine\n\nb"]),
        (["a", "a b", "a b c", "a c d", "a c d e"], ["a", "c\n\nd", "e"]),
        (["a", "a b", "a b c", "a edited c d"], ["a", "edited\n\nc\n\nd"]),
        (["a >old b", "a >old edited", "a >old edited >ok c"], ["a", "edited", "c"]),
        (["a", "a b", "b c", "d", "e f"], ["a", "b", "c", "d", "e\n\nf"]),
    ],
    ids=["added elsewhere", "middle dropped", "middle edited", "edited after an import", "only the newest"],
)
async def test_the_model_hears_what_the_thread_now_holds(serve, emulator, runs, heard):
    served = await serve(Agent("solo"), play=lambda _: "ok")
    for said in runs:
        assert types(await run(served, *said.split()))[-1] == "RUN_FINISHED"
    assert emulator.requests[-1].texts("user") == heard


async def test_an_answer_that_was_cut_off_is_made_whole_by_the_next_run(serve):
    served = await serve(Agent("solo"), play=lambda _: "The whole answer")
    id = (await run(served, "a"))[1]["messageId"]
    events = await run(served, "a", {"id": id, "role": "assistant", "content": "The wh"})
    assert types(events) == ["RUN_STARTED", "MESSAGES_SNAPSHOT", "RUN_FINISHED"]
    assert [one["content"] for one in events[1]["messages"]] == ["a", "The whole answer"]


async def test_a_thread_goes_on_after_its_waiting_turn_is_cancelled(serve):
    served = await serve()
    await run(served, "refund")
    (approval,) = await served.runtime.approvals()
    await served.runtime.conversation(approval.conversation).cancel()
    assert (await run(served, "refund", "hello"))[-1].get("outcome") == {"type": "success"}


async def test_a_response_can_be_read_after_its_conversation_closes(serve):
    served = await serve()
    first = await served.openai().responses.create(model="desk", input="hello")
    await served.runtime.conversation(first.callboard["conversation"]).close()
    assert (await served.openai().responses.retrieve(first.id)).output_text == "You said hello"


@pytest.mark.parametrize("text", [" ", "x" * 1_000_001], ids=["blank", "long"])
async def test_a_refused_message_does_not_leave_its_history_in_the_store(serve, text):
    served = await serve()
    said = [("user", "private"), ("assistant", "ok"), ("user", text)]
    messages = [{"role": role, "content": content} for role, content in said]
    assert (await served.post("/v1/chat/completions", model="desk", messages=messages)).status_code == 400
    assert await served.runtime.conversations() == []


async def test_a_client_is_not_told_which_workers_ran(serve):
    served = await serve(access=with_tokens())
    chat = await served.new_chat(CLIENT)
    reply = (await served.post(f"{chat}/messages", CLIENT, text="audit lookup")).json()
    ending = events_in(await served.get(f"{chat}/events", CLIENT))[-1]
    for told in (reply, ending["reply"]):
        assert "auditor" not in json.dumps(told | {"text": ""})


async def test_an_odd_file_name_is_no_server_error(serve):
    served = await serve()
    part = {"type": "input_file", "file_data": "aGk=", "filename": "//[draft"}
    response = await served.post("/v1/responses", model="desk", input=[{"role": "user", "content": [part]}])
    assert response.status_code < 500


def ids_in(store):
    with closing(sqlite3.connect(store)) as db:
        rows = db.execute("SELECT conversation FROM records UNION SELECT digest FROM bookmarks")
        return {id for (id,) in rows}


async def talk(served, *said):
    """Sends the whole history each time, and gives the conversation that had the last turn."""
    messages = []
    for text in said:
        messages.append({"role": "user", "content": text})
        answer = (await served.post("/v1/chat/completions", model="desk", messages=messages)).json()
        messages.append(answer["choices"][0]["message"])
    return answer["callboard"]["conversation"]


async def test_deleting_a_conversation_takes_its_bookmarks_along(serve, store):
    served = await serve(Agent("solo"), play=lambda _: "ok")
    kept = await talk(served, "other")
    before = ids_in(store)
    doomed = await talk(served, *"abcde")
    assert len(ids_in(store) - before) == 1 + 5 + 2  # Itself, its answers, and its first attempt.
    assert (await served.http.delete(f"/api/conversations/{doomed}")).status_code == 204
    assert ids_in(store) == before and kept in before


async def test_the_bookmarks_of_a_fetched_answer_hold_no_text_and_are_deleted_too(serve, store):
    served = await serve()
    waiting = await served.openai().responses.create(model="desk", input="refund")
    chat = served.runtime.conversation(waiting.callboard["conversation"])
    await chat.decide(waiting.callboard["approvals"][0]["id"], approve=True)
    await served.openai().responses.retrieve(waiting.id)
    with closing(sqlite3.connect(store)) as db:
        bookmarks = db.execute("SELECT * FROM bookmarks").fetchall()
    assert bookmarks and "refund" not in repr(bookmarks)
    await chat.delete()
    assert ids_in(store) == set()


async def test_a_bookmark_that_has_moved_on_outlives_its_first_conversation(serve):
    served = await serve(Agent("solo"), play=lambda _: "ok")
    first, second = await talk(served, "a"), await talk(served, "a")
    await served.runtime.conversation(first).delete()
    said = [("user", "a"), ("assistant", "ok"), ("user", "b")]
    messages = [{"role": role, "content": content} for role, content in said]
    answer = await served.post("/v1/chat/completions", model="desk", messages=messages)
    assert answer.json()["callboard"]["conversation"] == second


async def test_a_forked_thread_leaves_nothing_when_its_conversations_are_deleted(serve, store):
    served = await serve(Agent("solo"), play=lambda _: "ok")
    for said in ("a", "a b", "a edited"):
        await run(served, *said.split())
    for summary in await served.runtime.conversations():
        await served.runtime.conversation(summary.id).delete()
    assert ids_in(store) == set()


async def test_a_message_can_insist_on_the_turn_that_it_follows(serve):
    served = await serve(Agent("solo"), play=lambda _: "ok")
    path = "/api/conversations/c/messages"
    await served.post(path, text="a", id="first")
    assert (await served.post(path, text="b", after="first")).status_code == 200
    assert (await served.post(path, text="c", after="first")).json()["error"]["kind"] == "Conflict"


async def test_a_run_reads_nothing_that_was_said_in_earlier_turns(serve, monkeypatch):
    served = await serve(Agent("solo"), play=lambda _: "a long answer")
    await run(served, "first")
    read, ask = [], Caller.ask

    async def recording(*arguments, **options):
        read.append(await ask(*arguments, **options))
        return read[-1]

    monkeypatch.setattr(Caller, "ask", recording)
    assert types(await run(served, "first", "second"))[-1] == "RUN_FINISHED"
    assert read and "a long answer" not in repr(read)
