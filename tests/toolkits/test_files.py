import asyncio
import base64
import os
import random
import threading
import unicodedata
from contextlib import suppress

import pytest
from dialogue_kit import Crew, Held
from files_kit import PNG, edit, read, results, stored_contents, write
from helpers import asked, until

from callboard import (
    Agent,
    BlockingRuntime,
    Context,
    ConversationClosed,
    Handoff,
    InvalidInput,
    NotFound,
    Team,
    TeamError,
    ToolFailed,
    Worker,
    Workspace,
    filters,
    tool,
    workflow,
)
from callboard.messages.files import draft
from callboard.messages.files.client import FileClient
from callboard.messages.files.values import File, FileWrite, Location, WorkspaceTerms
from callboard.messages.requests import PutContents, WriteFiles
from callboard.testing import assign, call, transfer


@pytest.fixture
def coding(start):
    async def open_chat(*replies, tools=(), mode=None, **workspace):
        coder = Agent("coder", tools=[Workspace(**workspace), *tools])
        return (await start(coder, play=Crew(coder=list(replies)), mode=mode)).conversation("job")

    return open_chat


class TestOnBothStores:
    @pytest.fixture
    def store(self, each_store):
        return each_store

    async def test_a_folder_comes_back_as_it_went_in(self, coding, tmp_path):
        files = {
            "a/b/ü 名.txt": b"one\r\ntwo\r\n",
            "large": random.Random(1).randbytes(1_300_000),
            "none": b"",
        }
        for path, content in (files | {"run.sh": b"true", "a/__pycache__/x.pyc": b"x"}).items():
            (place := tmp_path / "in" / path).parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(content)
        (tmp_path / "in/run.sh").chmod(0o755)
        (tmp_path / "in/empty").mkdir()
        (tmp_path / "secret").write_text("key")
        (tmp_path / "in/link").symlink_to(tmp_path / "secret")
        await (await coding()).files.put_folder(tmp_path / "in")
        chat = await coding()
        await chat.files.save(out := tmp_path / "out")
        assert await chat.files.list() == sorted([*files, "run.sh"])
        assert {path: (out / path).read_bytes() for path in files} == files
        assert os.access(out / "run.sh", os.X_OK) and (out / "empty").is_dir() and not (out / "link").exists()
        assert await chat.files.get(unicodedata.normalize("NFD", "a/b/ü 名.txt")) == b"one\r\ntwo\r\n"

    @pytest.mark.slow
    async def test_six_workers_edit_one_file_and_no_edit_is_lost(self, start, emulator):
        def play(request):
            if request.agent == "lead":
                return "done" if request.results else [assign("coder", str(number)) for number in range(6)]
            line = f"{request.texts('user')[-1][-1]}.{len(results(request))}"
            return edit("all", f"<{line}>", f"[{line}]") if len(results(request)) < 5 else "done"

        repo = Workspace()
        lead = Agent("lead", tools=[repo], workers=[Worker("coder", files="write")])
        chat = (await start(lead, Agent("coder", tools=[repo], replicas=2), play=play)).conversation()
        lines = [f"{worker}.{step}" for worker in range(6) for step in range(5)]
        await chat.files.put("all", "\n".join(f"<{line}>" for line in lines))
        await chat.send("go")
        assert (await chat.files.get("all")).decode().split() == [f"[{line}]" for line in lines]
        assert {one for request in asked(emulator, "coder") for one in results(request)} == {"Edited all."}

    @pytest.mark.slow
    async def test_a_fork_has_the_files_of_its_turn_and_goes_its_own_way(self, coding):
        chat = await coding(write("a", "first"), "ok", write("a", "second"), write("b", "b"), "ok")
        first = await chat.send("one")
        await chat.send("two")
        early, late = await chat.fork(after=first.id), await chat.fork()
        await late.files.put("a", "third")
        assert await chat.files.get("a") == b"second"
        await chat.delete()
        assert (await early.files.list(), await early.files.get("a")) == (["a"], b"first")
        assert (await late.files.get("a"), await late.files.get("b")) == (b"third", b"b")

    async def test_content_that_nothing_refers_to_is_removed(self, coding, store):
        async def fail(ctx: Context):
            await ctx.files.put("lost", bytes(600_000))
            raise ValueError("no")

        steps = [write("a", "draft"), write("a", "final"), write("copy", "final"), write("b", "gone")]
        chat = await coding(*steps, call("delete_file", path="b"), call("fail"), "ok", tools=[fail])
        await chat.send("go")
        assert (await chat.files.list(), stored_contents(store)) == (["a", "copy"], [b"final"])
        await chat.delete()
        assert stored_contents(store) == []

    async def test_memory_is_one_owners_and_a_purge_erases_it(self, start, emulator, store):
        crew = Crew(bot=[call("memory_write_file", path="MEMORY.md", text="Likes tea."), "Noted."])
        runtime = await start(Agent("bot", tools=[Workspace("memory", scope="owner")]), play=crew)
        await runtime.conversation(owner="ann").send("I like tea")
        await runtime.conversation(owner="ann").send("hello")
        assert "Likes tea." in emulator.requests[-1].seen[0].text
        crew.add("bot", call("memory_list_files"))
        bob = runtime.conversation(owner="bob")
        assert (await bob.send("hello")).text == "There are no such files."
        assert "Likes tea" not in str(emulator.requests[-1].seen)
        await bob.workspace("memory").put("MEMORY.md", "Bob's")
        assert len(await runtime.conversations()) == 3
        assert await runtime.purge(owner="ann") == 2
        assert stored_contents(store) == [b"Bob's"]
        assert await runtime.conversation(owner="ann").workspace("memory").list() == []


async def test_a_content_that_is_stored_and_replaced_in_one_commit_is_removed(coding, store):
    chat = await coding()
    await chat.files.put("a", "kept")
    file, location = File.of(b"brief"), Location(conversation="job", space="", workspace=WorkspaceTerms())
    await asyncio.gather(
        chat.ask(PutContents(write="one", parts=((file.digest, 0, b"brief"),))),
        chat.ask(WriteFiles(write=FileWrite(id="one", location=location, changes=()))),
    )
    assert stored_contents(store) == [b"kept"]


async def test_memory_is_refused_without_an_owner(coding):
    chat = await coding(call("notes_write_file", path="a", text="a"), name="notes", scope="owner")
    assert "has none" in (await chat.send("go")).text
    with pytest.raises(InvalidInput, match="owner="):
        await chat.workspace("notes").list()


async def test_two_conversations_of_an_owner_lose_no_edit_of_their_memory(start):
    def play(request):
        return (
            "ok"
            if request.results
            else call("m_edit_file", path="all", old="end", new=f"{request.last.text} end")
        )

    runtime = await start(Agent("bot", tools=[Workspace("m", scope="owner")]), play=play)
    memory = runtime.conversation(owner="ann").workspace("m")
    await memory.put("all", "end")
    await asyncio.gather(*(runtime.conversation(owner="ann").send(str(number)) for number in range(8)))
    assert sorted((await memory.get("all")).decode().split()) == [*"01234567", "end"]


async def test_the_tools_in_every_mode(coding, emulator, mode):
    steps = [
        write("src/a.py", "x = 1\ny = 2\n"),
        edit("./src/a.py", "y = 2", "y = 3"),
        read("/workspace/src/a.py"),
    ]
    more = [
        call("search_files", text="Y ="),
        call("list_files", path="*.py"),
        read("src/a.py", start_line=2, lines=1),
    ]
    chat = await coding(steps, more, read("logo.png"), "done", mode=mode)
    await chat.files.put("logo.png", PNG)
    await chat.send("go")
    assert results(emulator.requests[-1])[:6] == [
        "Created src/a.py: 12 bytes.",
        "Edited ./src/a.py.",
        "x = 1\ny = 3\n",
        "src/a.py:2: y = 3",
        "src/a.py (12)",
        "[Lines 2 to 2 of 3.]\ny = 3",
    ]
    shown = [url for seen in emulator.requests[-1].seen for url in seen.attachments]
    assert shown == [f"data:image/png;base64,{base64.b64encode(PNG).decode()}"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_an_edit_keeps_line_ends_and_encoding(coding, encoding):
    chat = await coding(edit("a", "één\ntwee", "een\nnieuw\ntwee"), "done")
    await chat.files.put("a", "één\r\ntwee\r\n".encode(encoding))
    await chat.send("go")
    assert await chat.files.get("a") == "een\r\nnieuw\r\ntwee\r\n".encode(encoding)


async def test_text_in_an_older_encoding_is_found_and_read_but_not_altered(coding, emulator):
    searches = [call("search_files", text=text) for text in ("a-17", "José", "A-18")]
    chat = await coding(
        *searches, read("a.csv"), read("a.csv", start_line=2), edit("a.csv", "17", "18"), "ok"
    )
    await chat.files.put("a.csv", content := "order,name\r\nA-17,José".encode("cp1252"))
    await chat.send("go")
    found, unsure, absent, whole, part, edited = results(emulator.requests[-1])
    assert (found, absent) == ("a.csv:2: A-17,Jos\ufffd", "No line has that text.")
    assert "It may be missed in a.csv." in unsure
    assert all("could not be read" in one and one.endswith("A-17,Jos\ufffd") for one in (whole, part))
    assert "cannot be edited" in edited and await chat.files.get("a.csv") == content


async def test_a_memory_in_an_older_encoding_is_shown(start, emulator):
    bot = Agent("bot", tools=[Workspace("memory", scope="owner")])
    chat = (await start(bot, play=lambda request: "ok")).conversation(owner="ann")
    await chat.workspace("memory").put("MEMORY.md", "Zoë was refunded already.".encode("cp1252"))
    await chat.send("go")
    assert "was refunded already." in emulator.requests[-1].seen[0].text


@pytest.mark.parametrize("path", ["../a", "/etc/a", "a/../../b", "", ".", "a\0b", "x" * 256, "/workspace2/a"])
async def test_a_path_cannot_leave_the_workspace(coding, path):
    chat = await coding(write(path, "x"))
    assert (await chat.send("go")).text.startswith("Error: The path")
    with pytest.raises(InvalidInput, match="The path"):
        await chat.files.put(path, b"x")
    assert await chat.files.list() == []


async def test_saving_follows_no_link_in_the_folder(coding, tmp_path):
    chat = await coding()
    await chat.files.put("sub/a", b"new")
    (tmp_path / "out").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out/sub").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InvalidInput, match="leads outside"):
        await chat.files.save(tmp_path / "out")
    assert not any((tmp_path / "elsewhere").iterdir())


async def test_limits_are_named_and_nothing_is_kept(coding, store, monkeypatch):
    monkeypatch.setattr(draft, "FILES", 2)
    chat = await coding(write("b", "y" * 60), max_bytes=100)
    await chat.files.put("a", "x" * 60)
    assert "would hold 120 bytes, and its limit is 100" in (await chat.send("go")).text
    with pytest.raises(InvalidInput, match="both a file and a folder"):
        await chat.files.put("a/b", "z")
    await chat.files.put("b", "")
    with pytest.raises(InvalidInput, match="3 files, and the limit is 2"):
        await chat.files.put("c", "z")
    assert stored_contents(store) == [b"x" * 60]


async def test_a_write_does_not_undo_a_change_that_the_model_has_not_seen(coding, emulator):
    held = Held(write("a", "mine"))
    chat = await coding(read("a"), held, read("a"), write("a", "both"), "done")
    await chat.files.put("a", "old")
    sending = asyncio.create_task(chat.send("go"))
    await held.asked()
    await chat.files.put("a", "theirs")
    held.release()
    await sending
    _, refusal, again, written = results(emulator.requests[-1])
    assert "have not seen" in refusal and (again, written) == ("theirs", "Replaced a: 4 bytes.")


async def test_a_tool_with_other_effects_is_not_run_again_after_a_conflict(coding):
    began, go_on = [], asyncio.Event()

    async def refund(ctx: Context):
        began.append(await ctx.files.get("log"))
        await go_on.wait()
        await ctx.files.put("log", began[-1] + b" refund")
        return "paid"

    chat = await coding(call("refund"), tools=[refund])
    await chat.files.put("log", "start")
    sending = asyncio.create_task(chat.send("go"))
    await until(lambda: began)
    await chat.files.put("log", "other")
    go_on.set()
    told = (await sending).text
    assert "the tool ran" in told and "paid" in told and len(began) == 1
    assert await chat.files.get("log") == b"other"


async def test_a_tool_that_cannot_be_stopped_leaves_nothing_after_a_purge(start, store):
    began, go_on, ended = threading.Event(), threading.Event(), threading.Event()

    def remember(ctx: Context):
        ctx.files.put("early", bytes(600_000))
        began.set()
        go_on.wait(10)
        try:
            ctx.workspace("memory").put("late", bytes(600_000))
        finally:
            ended.set()

    bot = Agent("bot", tools=[Workspace(), Workspace("memory", scope="owner"), remember])
    runtime = await start(bot, play=Crew(bot=[call("remember")]))
    await (chat := runtime.conversation(owner="ann")).post("go")
    await until(began.is_set)
    await chat.cancel()
    assert stored_contents(store) == []
    await runtime.purge(owner="ann")
    go_on.set()
    await until(ended.is_set)
    assert stored_contents(store) == []


@pytest.mark.parametrize(
    ("on_crash", "is_stored", "runs", "log"),
    [
        ("report", False, 1, b""),
        ("report", True, 1, b"paid"),
        ("retry", False, 2, b"paid"),
        ("retry", True, 1, b"paid"),
    ],
)
@pytest.mark.slow
async def test_a_workflow_that_is_cut_off_in_a_commit_repeats_no_effect(
    start, monkeypatch, on_crash, is_stored, runs, log
):
    ran, commit = [], FileClient.write

    async def hang_once(client, change):
        is_first = len(ran) == 1
        if is_stored or not is_first:
            await commit(client, change)
        if is_first:
            await asyncio.Future()

    @tool(on_crash=on_crash)
    async def refund(ctx: Context):
        ran.append(ctx.key)
        await ctx.files.put("log", await ctx.files.get("log") + b"paid")
        ctx.data["refunded"] = True

    @workflow(tools=[refund])
    async def clerk(ctx, task):
        with suppress(ToolFailed):
            await ctx.call(refund)
        return "done"

    lead = Agent("lead", workers=[Worker("clerk", files="write", timeout=2, retries=1)])
    chat = (await start(lead, clerk, play=Crew(lead=[assign("clerk", "pay")]))).conversation()
    await chat.files.put("log", "")
    monkeypatch.setattr(FileClient, "write", hang_once)
    assert (await chat.send("go")).text == "done"
    assert (len(ran), await chat.files.get("log")) == (runs, log)


async def test_a_plain_tool_writes_files_and_data_together(coding):
    def count(ctx: Context):
        ctx.files.put("count", ctx.files.get("count") + b"!")
        ctx.data["size"] = len(ctx.files.get("count"))

    chat = await coding(call("count"), call("count"), "done", tools=[count])
    await chat.files.put("count", "")
    await chat.send("go")
    assert (await chat.files.get("count"), await chat.data()) == (b"!!", {"size": 2})


@pytest.mark.parametrize(
    ("edge", "sees", "writes"),
    [
        (Worker("other"), True, False),
        (Worker("other", files="write"), True, True),
        (Worker("other", files="none"), False, False),
        (Worker("other", filter=filters.last(1)), False, False),
        (Worker("other", filter=filters.last(1), files="read"), True, False),
        (Handoff("other"), True, True),
        (Handoff("other", files="read"), True, False),
        (Handoff("other", filter=filters.last(1)), False, False),
    ],
)
async def test_an_edge_says_what_becomes_of_the_files(start, emulator, edge, sees, writes):
    is_worker, repo = isinstance(edge, Worker), Workspace()
    lead = Agent("lead", tools=[repo], **{"workers" if is_worker else "handoffs": [edge]})
    other = Agent("other", tools=[repo], handoffs=[Handoff("lead", files="write")])
    crew = Crew(
        lead=[assign("other", "work") if is_worker else transfer("other"), "done"],
        other=[[read("secret"), write("new", "x")], "ok" if is_worker else transfer("lead")],
    )
    chat = (await start(lead, other, play=crew)).conversation()
    await chat.files.put("secret", "s3cret")
    await chat.send("go")
    request = asked(emulator, "other")[-1]
    assert (results(request)[0] == "s3cret", "write_file" in request.tools) == (sees, writes or not sees)
    assert await chat.files.list() == (["new", "secret"] if writes else ["secret"])


async def test_a_reader_cannot_write_through_a_tool_or_a_worker_of_its_own(start, emulator):
    async def scribble(ctx: Context):
        await ctx.files.put("a", "changed")

    lead = Agent("lead", tools=[Workspace()], workers=["middle"])
    middle = Agent("middle", workers=[Worker("last", files="write")])
    crew = Crew(lead=[assign("middle", "go")], middle=[assign("last", "go")], last=[call("scribble")])
    chat = (await start(lead, middle, Agent("last", tools=[scribble]), play=crew)).conversation()
    assert "not change them" in (await chat.send("go")).text
    assert await chat.files.list() == []


async def test_a_workflow_and_a_background_tool_use_the_files(start):
    @tool(background=True)
    async def report(ctx: Context):
        await ctx.files.put("report", await ctx.files.get("a"))

    @workflow(tools=[Workspace()], workers=[Worker("bot", files="write")])
    async def flow(ctx, message):
        await ctx.call("write_file", path="a", text=message)
        await ctx.assign("bot", "report")
        return await ctx.call("read_file", path="a")

    chat = (await start(flow, Agent("bot", tools=[report]), play=Crew(bot=[call("report")]))).conversation()
    assert (await chat.send("words")).text == "words"
    await until(lambda: chat.files.info("report"))
    assert await chat.files.get("report") == b"words"


async def test_files_keep_to_the_owner_and_are_exported(start):
    runtime = await start(Agent("coder", tools=[Workspace()]), play=Crew())
    chat = runtime.conversation("job", owner="ann")
    await chat.files.put("a", "text")
    await chat.files.put("b", PNG)
    for attempt in (
        lambda files: files.get("a"),
        lambda files: files.list(),
        lambda files: files.put("c", ""),
    ):
        with pytest.raises(NotFound):
            await attempt(runtime.conversation("job", owner="bob").files)
    await chat.send("hello")
    a, b = (await chat.export())["files"]
    assert (a["path"], a["text"], base64.b64decode(b["base64"])) == ("a", "text", PNG)
    await chat.close()
    with pytest.raises(ConversationClosed):
        await chat.files.put("a", "late")
    assert await chat.files.get("a") == b"text"


def test_files_from_blocking_code(emulator, store):
    team = Team(Agent("coder", tools=[Workspace()]), model=emulator.model())
    with BlockingRuntime(team, address="inline", store=store) as runtime:
        files = runtime.conversation().files
        files.put("a", "text")
        assert (files.list(), files.get("a")) == (["a"], b"text")


def test_wrong_declarations_are_named():
    with pytest.raises(TeamError, match="scope"):
        Workspace(scope="team")
    with pytest.raises(TeamError, match="files"):
        Worker("coder", files=True)
    with pytest.raises(TeamError, match="Two workspaces are named 'files'"):
        Team(Agent("a", tools=[Workspace()]), Agent("b", tools=[Workspace(max_bytes=1)]), model="m")


async def test_text_that_utf_8_cannot_hold_is_refused_and_not_altered(start):
    chat = (await start(Agent("coder", tools=[Workspace()]))).conversation()
    with pytest.raises(InvalidInput, match="Give bytes"):
        await chat.files.put("menu", b"caf\xe9".decode(errors="surrogateescape"))
    assert await chat.files.list() == []


async def test_a_file_of_very_many_lines_is_searched_and_read_in_pieces(coding, emulator):
    numbered = "\n".join(f"line {number}." for number in range(1, 20_001))
    chat = await coding(
        call("search_files", text="LINE 19999."),
        read("log", start_line=2, lines=9_000),
        read("log", start_line=19_999),
        read("log", start_line=30_000),
        "ok",
    )
    await chat.files.put("log", numbered)
    await chat.send("go")
    assert results(emulator.requests[-1]) == [
        "log:19999: line 19999.",
        "[Lines 2 to 9001 of 20000.]\n" + "\n".join(numbered.split("\n")[1:9_001]),
        "[Lines 19999 to 20000 of 20000.]\nline 19999.\nline 20000.",
        "[Lines 30000 to 29999 of 20000.]\n",
    ]
