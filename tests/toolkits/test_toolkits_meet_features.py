"""Files, commands, memory, skills and tool search, set against the features that were there before them."""

import json
import time

import pytest
from dialogue_kit import Crew, Held
from files_kit import need_sandbox, read, results, run, stored_contents, write
from helpers import asked, collect, echo, everything, until

from callboard import (
    Agent,
    Blocked,
    Conflict,
    Context,
    Handoff,
    LimitReached,
    Limits,
    Price,
    TurnFailed,
    Worker,
    Workspace,
    filters,
    tool,
)
from callboard.cluster.lifecycle.processes import SupervisorProcess
from callboard.testing import assign, call, faults, transfer

MEMORY = Workspace("memory", scope="owner")
pay = tool(lambda: "paid", name="pay", approval=True)


@tool(on_demand=True)
def track_parcel() -> str:
    """Say where a parcel is."""
    return "In Leiden."


@pytest.fixture
def skills(tmp_path):
    (folder := tmp_path / "refunds").mkdir()
    (folder / "SKILL.md").write_text("---\nname: refunds\ndescription: Rules.\n---\nPRIVATE rule.")
    return [folder]


@pytest.fixture
def desk(skills):
    """Has all of them. `USES` makes one call to each, and a second of any would show."""
    need_sandbox()

    def declare(*more, **options):
        tools = [Workspace(commands=True), MEMORY, track_parcel, *more]
        return Agent("desk", tools=tools, skills=skills, **options)

    return declare


USES = [
    write("a", "PRIVATE file"),
    run("echo PRIVATE command >> log"),
    call("memory_write_file", path="MEMORY.md", text="PRIVATE memory"),
    call("load_skill", name="refunds"),
    call("search_tools", query="parcel"),
]


async def check_each_stands_once(chat, request):
    assert (await chat.files.get("a"), await chat.files.get("log")) == (b"PRIVATE file", b"PRIVATE command\n")
    assert await chat.workspace("memory").get("MEMORY.md") == b"PRIVATE memory"
    assert everything(request).count("PRIVATE rule.") == 1
    assert "track_parcel" in request.tools


async def test_nothing_of_them_passes_a_filter(start, emulator, desk):
    looks = [call("search_files", text="PRIVATE"), run("cat * /skills/*/*"), call("memory_list_files")]
    edges = {
        "workers": [Worker("other", filter=filters.last(9))],
        "handoffs": [Handoff("other", filter=filters.last(9))],
    }
    other = Agent("other", tools=[Workspace(commands=True), MEMORY, track_parcel])
    crew = Crew(desk=[USES, assign("other", "look"), transfer("other")], other=[looks, "ok"] * 2)
    await (await start(desk(**edges), other, play=crew)).conversation(owner="ann").send("go")
    for request in asked(emulator, "other"):
        assert "PRIVATE" not in str(results(request) + request.texts("user"))
        assert "track_parcel" not in request.tools and "MEMORY.md" not in str(results(request))
    assert len(results(asked(emulator, "other")[-1])) == 3


async def test_a_tool_guardrail_stops_each(start, emulator, desk, store):
    def refuse(ctx, call):
        raise Blocked("No.")

    chat = (await start(desk(tool_guardrails=[refuse]), play=Crew(desk=[USES]))).conversation(owner="ann")
    assert (await chat.send("go")).text.count("No.") == len(USES)
    assert stored_contents(store) == [] and "track_parcel" not in emulator.requests[-1].tools


async def test_an_input_guardrail_rewrites_the_memory(start, emulator):
    desk = Agent("desk", tools=[MEMORY], input_guardrails=[lambda ctx, text: text.replace("4111", "****")])
    chat = (await start(desk, play=lambda _: "ok")).conversation(owner="ann")
    await chat.workspace("memory").put("MEMORY.md", "Card 4111")
    await chat.send("go")
    assert "Card ****" in everything(emulator.requests[0])


async def test_each_stands_once_beside_an_approval_that_outlives_a_restart(start, emulator, desk):
    runtime = await start(desk(pay), play=Crew(desk=[[call("pay"), *USES], "ok"]))
    (approval,) = (await runtime.conversation("c", owner="ann").send("go")).approvals
    chat = (await start(desk(pay))).conversation("c")
    await chat.decide(approval.id, approve=True)
    await check_each_stands_once(chat, emulator.requests[-1])


@pytest.mark.parametrize("ending", ["outage", "limit"])
async def test_each_stands_once_after_a_retry(start, emulator, desk, ending):
    crew = Crew(desk=[USES, *[faults.quota()] * (ending == "outage"), "ok"])
    limits = Limits(model_calls=1 if ending == "limit" else 9)
    chat = (await start(desk(), play=crew, limits=limits)).conversation(owner="ann")
    with pytest.raises(LimitReached if ending == "limit" else TurnFailed):
        await chat.send("go")
    assert (await chat.retry()).text == "ok"
    await check_each_stands_once(chat, emulator.requests[-1])


async def test_each_stands_once_after_a_cancel_and_in_a_fork(start, emulator, desk):
    crew = Crew(desk=[USES, held := Held("never"), "ok", "ok"])
    chat = (await start(desk(), play=crew)).conversation(owner="ann")
    await chat.post("go")
    await held.asked()
    await chat.cancel()
    held.release()
    for one in (await chat.fork(), chat):
        await one.send("again")
        await check_each_stands_once(one, emulator.requests[-1])


async def test_what_a_cancelled_tool_uploaded_to_the_memory_is_gone_after_a_day(start, store, monkeypatch):
    held = Held(None)

    async def remember(ctx: Context):
        await ctx.workspace("memory").put("large", bytes(600_000))
        await held.give()

    runtime = await start(Agent("desk", tools=[MEMORY, remember]), play=Crew(desk=[call("remember")]))
    await (chat := runtime.conversation(owner="ann")).post("go")
    await held.asked()
    await chat.cancel()
    assert await chat.workspace("memory").list() == []
    assert stored_contents(store)
    monkeypatch.setattr(SupervisorProcess, "clock", lambda _: time.time() + 86_400)
    await start(Agent("desk", tools=[MEMORY]))
    await until(lambda: not stored_contents(store))


async def test_an_export_has_their_calls_and_a_purge_leaves_nothing(start, desk, store):
    runtime = await start(desk(), play=Crew(desk=[USES, "ok"]))
    await (chat := runtime.conversation(owner="ann", tenant="acme")).send("go")
    export = json.loads(json.dumps(await chat.export()))
    assert [one["path"] for one in export["files"]] == ["a", "log"]
    ended = {one["tool"] for one in export["events"] if one.get("outcome") == "ok"}
    assert ended == {one.name for one in USES}
    assert await runtime.purge(tenant="acme") == 1
    assert b"PRIVATE" not in b"".join(file.read_bytes() for file in store.parent.glob("store.db*"))


async def test_a_purge_of_one_tenants_owner_leaves_the_memory_of_anothers(start, store):
    runtime = await start(Agent("desk", tools=[MEMORY]), play=lambda _: "ok", mode={"price": Price(1, 1)})
    for tenant in ("acme", "bolt"):
        chat = runtime.conversation(owner="ann", tenant=tenant)
        await chat.workspace("memory").put("MEMORY.md", tenant)
        await chat.send("hi")
    await runtime.purge(tenant="acme", owner="ann")
    assert stored_contents(store) == [b"bolt"]
    totals = await runtime.usage(by=["tenant", "owner"])
    assert [(one.tenant, one.owner) for one in totals] == [("acme", ""), ("bolt", "ann")]


async def test_the_items_of_a_batch_share_none_of_them(start, emulator, desk):
    def play(request):
        return [USES, read("log"), echo(request)][
            min(len(request.results), 1) + (request.last.name == "read_file")
        ]

    runtime = await start(desk(), play=play)
    outcomes = await collect(runtime.map(["one", "two"], name="rows", concurrency=1))
    assert [one.reply.text for one in outcomes] == ["PRIVATE command\n"] * 2
    assert "track_parcel" not in emulator.requests[3].tools
    assert "this one has none" in everything(emulator.requests[-1])  # No owner, and so no memory.
    assert "PRIVATE rule." in everything(emulator.requests[-1])


async def test_a_batch_takes_an_edited_skill_for_an_edited_team(start, skills):
    async def answers():
        runtime = await start(Agent("desk", skills=skills), play=lambda _: "ok")
        return await collect(runtime.map(["one"], name="rows"))

    await answers()
    assert (await answers())[0].is_from_earlier_run
    (file := skills[0] / "SKILL.md").write_text(file.read_text() + " Another.")
    with pytest.raises(Conflict):
        await answers()


async def test_a_tenant_neither_finds_nor_runs_a_tool_that_is_not_for_it(start):
    kept = tool(
        lambda: "In Leiden.", name="track_parcel", on_demand=True, when=lambda ctx: ctx.tenant == "acme"
    )
    other = tool(lambda: "", name="weigh", on_demand=True)
    play = lambda one: echo(one) or [call("search_tools", query="parcel"), call("track_parcel")]  # noqa: E731
    runtime = await start(Agent("desk", tools=[kept, other]), play=play)
    texts = [
        (await runtime.conversation(tenant=one).send("go")).text.split(" | ") for one in ("acme", "bolt")
    ]
    assert [("track_parcel" in found, ran == "In Leiden.") for found, ran in texts] == [
        (True, True),
        (False, False),
    ]
