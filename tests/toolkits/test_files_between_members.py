"""Whose files a member has, as work moves through a team."""

import tempfile

import pytest
from dialogue_kit import Crew, message
from files_kit import edit, need_sandbox, read, results, run, stored_contents, write
from helpers import asked, collect, until

from callboard import (
    Agent,
    Conflict,
    Context,
    Handoff,
    InvalidInput,
    NotFound,
    Person,
    Team,
    Worker,
    Workspace,
    filters,
    tool,
)
from callboard.supervisor.storage.blob_store import BlobStore
from callboard.testing import assign, call, transfer

REPO = Workspace()
BRIEF = filters.last(1)


async def test_a_member_gets_its_files_back_from_one_that_never_had_them(start, emulator):
    triage = Agent("triage", handoffs=["coder"])
    coder = Agent("coder", tools=[REPO], handoffs=[Handoff("critic", filter=BRIEF)])
    critic = Agent("critic", tools=[REPO], handoffs=[Handoff("coder", filter=BRIEF)])
    crew = Crew(
        triage=[transfer("coder")],
        coder=[transfer("critic"), call("list_files"), transfer("critic"), "done"],
        critic=[write("notes", "x"), transfer("coder"), call("list_files"), transfer("coder")],
    )
    chat = (await start(triage, coder, critic, play=crew)).conversation()
    await chat.files.put("app.py", "code")
    await chat.send("go")
    assert "app.py (4)" in results(asked(emulator, "coder")[-1])
    assert "notes (1)" in results(asked(emulator, "critic")[-1])
    assert await chat.files.list() == ["app.py"]


async def test_a_filter_on_the_way_back_hides_what_was_written_meanwhile(start):
    triage = Agent("triage", handoffs=["coder"])
    coder = Agent("coder", tools=[REPO], handoffs=["billing"])
    billing = Agent("billing", tools=[REPO], handoffs=[Handoff("coder", filter=BRIEF)])
    crew = Crew(
        triage=[transfer("coder")],
        coder=[transfer("billing"), call("list_files")],
        billing=[write("card", "1234"), transfer("coder")],
    )
    chat = (await start(triage, coder, billing, play=crew)).conversation()
    assert (await chat.send("go")).text == "There are no such files."


@pytest.mark.parametrize(
    ("terms", "sees", "leaves"),
    [
        ({"files": "write"}, "first (1)\nsecret (1)", ["first", "second", "secret"]),
        ({"files": "none"}, "first (1)", ["secret"]),
        ({"filter": BRIEF}, "first (1)", ["secret"]),
    ],
)
async def test_a_follow_up_has_the_files_of_the_first_task(start, emulator, terms, sees, leaves):
    lead = Agent("lead", tools=[REPO], workers=[Worker("coder", supervise=True, **terms)])
    crew = Crew(
        lead=[assign("coder", "go"), "ok", message("coder-1", "more"), "ok"],
        coder=[write("first", "x"), "done", call("list_files"), write("second", "x"), "done"],
    )
    chat = (await start(lead, Agent("coder", tools=[REPO]), play=crew)).conversation()
    await chat.files.put("secret", "x")
    await chat.send("one")
    await chat.send("two")
    assert results(asked(emulator, "coder")[-1])[1] == sees
    assert await chat.files.list() == leaves


async def test_files_while_a_person_has_control(start):
    desk = Agent("desk", tools=[Workspace(max_bytes=10)], handoffs=["staff"])
    crew = Crew(desk=[write("a", "one"), transfer("staff"), read("b")])
    chat = (await start(desk, Person("staff", handoffs=["desk"]), play=crew)).conversation()
    (waiting,) = (await chat.send("go")).pending
    assert await chat.files.get("a") == b"one"
    await chat.files.put("b", "two")
    assert (await chat.resolve(waiting.id, "Over to you", handoff="desk")).text == "two"


async def test_files_that_come_first_leave_the_conversation_new(start):
    runtime = await start(Agent("desk", tools=[REPO]), play=Crew())
    for id in ("sent", "loaded"):
        await runtime.conversation(id, owner="ann").files.put("a", "text")
    assert {(one.owner, one.turns, one.status) for one in await runtime.conversations()} == {
        ("ann", 0, "idle")
    }
    with pytest.raises(Conflict):
        await runtime.conversation("sent", owner="ann").send("Too early", after="none such")
    await runtime.conversation("sent", owner="ann").send("First words")
    await runtime.conversation("loaded", owner="ann").load([{"role": "user", "content": "Old words"}])
    assert {one.title for one in await runtime.conversations(owner="ann")} == {"First words", "Old words"}
    assert await runtime.conversation("loaded").files.get("a") == b"text"


@pytest.mark.slow
async def test_no_folder_outlives_its_worker_or_a_deleted_conversation(start, tmp_path, monkeypatch):
    need_sandbox()
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    repo = Workspace(commands=True)
    crew = Crew(lead=[run("echo a > a"), assign("coder", "go")], coder=[run("cat a")])
    lead = Agent("lead", tools=[repo], workers=["coder"])
    chat = (await start(lead, Agent("coder", tools=[repo]), play=crew)).conversation()
    await chat.send("go")
    await until(lambda: len(list(temporary.glob("callboard-files-*"))) == 1)
    await chat.delete()
    await until(lambda: not list(temporary.glob("callboard-files-*")))


async def test_a_workers_worker_writes_to_its_own_files_which_end_with_it(start, store):
    lead = Agent("lead", tools=[REPO], workers=[Worker("middle", files="none")])
    middle = Agent("middle", tools=[REPO], workers=[Worker("last", files="write")])
    crew = Crew(
        lead=[assign("middle", "go")], middle=[assign("last", "go"), read("a")], last=[write("a", "inner")]
    )
    chat = (await start(lead, middle, Agent("last", tools=[REPO]), play=crew)).conversation()
    await chat.files.put("a", "outer")
    assert (await chat.send("go")).text == "inner"
    assert stored_contents(store) == [b"outer"]


async def test_an_approved_call_works_on_the_files_as_they_are_by_then(start):
    @tool(approval=True)
    async def sign(ctx: Context):
        await ctx.files.put("a", await ctx.files.get("a") + b", signed")

    desk, crew = Agent("desk", tools=[REPO, sign]), Crew(desk=[[write("a", "draft"), call("sign")], "ok"])
    chat = (await start(desk, play=crew)).conversation("job")
    (approval,) = (await chat.send("go")).approvals
    chat = (await start(desk)).conversation("job")
    await chat.files.put("a", "final")
    await chat.decide(approval.id, approve=True)
    assert await chat.files.get("a") == b"final, signed"


async def test_a_renamed_member_has_the_conversations_files(start):
    crew = Crew(old=[write("a", "text"), "ok"], new=[read("a")])
    await (await start(Agent("old", tools=[REPO]), play=crew)).conversation("job").send("go")
    chat = (await start(Agent("new", tools=[REPO]))).conversation("job")
    assert await chat.files.list() == ["a"]
    assert (await chat.send("go")).text == "text"


async def test_a_renamed_members_own_files_and_memory_stay_under_its_old_name(start, store):
    tools = [REPO, Workspace("memory", scope="owner")]

    def team(name):
        return Agent("triage", tools=tools, handoffs=[Handoff(name, filter=BRIEF)]), Agent(name, tools=tools)

    crew = Crew(
        triage=[transfer("old"), read("card"), transfer("new")],
        old=[[write("card", "4111"), call("memory_write_file", path="a", text="kept")], "ok"],
        new=[call("memory_read_file", path="a")],
    )
    chat = (await start(*team("old"), play=crew)).conversation("job", owner="ann")
    await chat.files.put("upload", "x")
    await chat.send("go")
    chat = (await start(*team("new"))).conversation("job")
    await chat.workspace("memory", holder="new").put(
        "a", await chat.workspace("memory", holder="old").get("a")
    )
    assert (await chat.send("go")).text == "kept"
    export = await chat.export()
    assert [(one["holder"], one["path"]) for one in export["files"]] == [(None, "upload"), ("old", "card")]
    assert not any(
        "4111" in (one.text or "") for one in await collect(chat.events()) if one.agent == "triage"
    )
    for one in (chat, await chat.fork()):
        assert await one.files.list() == []
        assert await one.workspace(holder="").list() == ["upload"]
        assert await one.workspace(holder="old").get("card") == b"4111"
        await one.delete()
    assert set(stored_contents(store)) == {b"kept"}


async def test_a_holder_that_is_no_name_is_refused(start):
    chat = (await start(Agent("coder", tools=[REPO]))).conversation()
    for holder in (5, "\ud800", "a\0b", "x" * 1000):
        with pytest.raises(InvalidInput, match="A holder must be text"):
            chat.workspace(holder=holder)


@pytest.mark.parametrize(
    ("deleted", "error", "left"), [("job", NotFound, []), ("copy", Conflict, [b"1", b"2"])]
)
async def test_a_delete_amid_a_fork_fails_it_and_leaves_no_copy(
    start, store, monkeypatch, deleted, error, left
):
    async def one_by_one(self, source, target, sizes):
        first, second = sizes.items()
        await copy_contents(self, source, target, dict([first]))
        await runtime.conversation(deleted).delete()
        await copy_contents(self, source, target, dict([second]))

    copy_contents = BlobStore.copy_contents
    monkeypatch.setattr(BlobStore, "copy_contents", one_by_one)
    runtime = await start(Agent("coder", tools=[REPO]), play=lambda _: "ok")
    chat = runtime.conversation("job")
    for name in "12":
        await chat.files.put(name, name)
    await chat.send("go")
    with pytest.raises(error, match="deleted meanwhile"):
        await chat.fork("copy")
    assert stored_contents(store) == left


async def test_a_fork_that_loses_its_id_leaves_the_winner_only_its_own_files(start, store, monkeypatch):
    async def overtaken(self, source, target, sizes):
        await copy_contents(self, source, target, sizes)
        await runtime.conversation(target.id).files.put("also", "common")

    copy_contents = BlobStore.copy_contents
    monkeypatch.setattr(BlobStore, "copy_contents", overtaken)
    runtime = await start(Agent("coder", tools=[REPO]), play=lambda _: "ok")
    chat = runtime.conversation("job")
    for name in ("secret", "common"):
        await chat.files.put(name, name)
    await chat.send("go")
    with pytest.raises(Conflict, match="already exists"):
        await chat.fork("copy")
    await chat.delete()
    assert stored_contents(store) == [b"common"]
    assert await runtime.conversation("copy").files.get("also") == b"common"


@pytest.mark.parametrize("back", [None, BRIEF])
async def test_a_member_that_takes_over_gets_no_files_that_a_filter_had_kept_from_it(start, back):
    coder = Agent("coder", tools=[REPO], handoffs=[Handoff("critic", filter=BRIEF)])
    crew = Crew(
        coder=[write("secret", "x"), transfer("critic"), "ok"],
        critic=[write("notes", "x"), transfer("coder"), call("list_files")],
    )
    critic = Agent("critic", tools=[REPO], handoffs=[Handoff("coder", filter=back)])
    await (await start(coder, critic, play=crew)).conversation("job").send("go")
    chat = (await start(Agent("critic", tools=[REPO]))).conversation("job")
    assert (await chat.send("go")).text == "notes (1)"
    assert await chat.workspace(holder="").list() == ["secret"]


@pytest.mark.slow
async def test_a_purge_amid_writes_to_memory_leaves_nothing(start, store):
    def play(request):
        return [call(f"{name}write_file", path="a", text=str(len(request.seen))) for name in ("", "m_")]

    runtime = await start(Agent("bot", tools=[REPO, Workspace("m", scope="owner")]), play=play)
    for _ in range(10):
        for _ in range(4):
            await (chat := runtime.conversation(owner="ann")).post("go")
        await until(lambda: chat.workspace("m").info("a"))
        assert await runtime.purge(owner="ann") == 4
        assert await runtime.conversation(owner="ann").workspace("m").list() == []
        assert stored_contents(store) == []


def test_a_rehearsal_has_files(rehearse):
    chat = rehearse(
        Team(Agent("desk", tools=[REPO]), model="m"), desk=[edit("a", "x", "y"), "done"], strict=True
    )
    chat.files.put("a", "x")
    chat.send("go")
    assert chat.files.get("a") == b"y"


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.slow
async def test_no_round_of_handoffs_brings_files_back_past_a_filter(start, emulator, is_first):
    tools = [REPO, Workspace("memory", scope="owner")]
    coder = Agent("coder", tools=tools, handoffs=["billing"])
    billing = Agent("billing", tools=tools, handoffs=[Handoff("coder", filter=filters.redact("4111"))])
    secrets = [write("card", "4111"), call("memory_write_file", path="card", text="4111")]
    looks = [read("card"), call("memory_read_file", path="card"), write("mine", "x")]
    crew = Crew(
        triage=[transfer("coder")],
        coder=[transfer("billing"), looks, "ok"] * 3,
        billing=[secrets, transfer("coder")] * 3,
    )
    members = (coder, billing) if is_first else (Agent("triage", handoffs=["coder"]), coder, billing)
    chat = (await start(*members, play=crew)).conversation(owner="ann")
    for _ in range(3):
        await chat.send("go")
        assert await chat.files.list() == ["mine"]
    assert not any("4111" in text for text in results(asked(emulator, "coder")[-1]))
