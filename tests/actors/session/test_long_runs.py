import json
import re
import threading
from dataclasses import replace
from itertools import pairwise

import pytest
from dialogue_kit import Crew, Held, ask, check, message, times_seen
from helpers import asked, collect, everything, outline
from later_kit import at_rest, events_of
from workflow_kit import reach

from callboard import Agent, Attachment, Context, Handoff, Limits, NotFound, Worker, filters, tool, workflow
from callboard.messages import blobs, bounds, large_texts
from callboard.testing import Answer, Emulator, assign, call, transfer

PIXEL = Attachment(kind="image", url="data:image/png;base64,iVBORw0KGgoAAAANSUhEUg==")


def log_of(size):
    """One line, in which every ten characters name their own offset."""
    return "".join(f"{at:09}," for at in range(0, size, 10))


def logs(**terms):
    def run_tests(size: int) -> str:
        return log_of(size)

    return tool(run_tests, **terms)


def read(id="result-1", **arguments):
    return call("read_result", id=id, **arguments)


def extending(requests):
    """The share of the requests that only add to the one before."""
    pairs = list(pairwise(requests))
    kept = (b.tools == a.tools and b.seen[: len(a.seen)] == a.seen for a, b in pairs)
    return sum(kept) / len(pairs)


@pytest.fixture
def testing(start):
    async def open_chat(*replies, mode=None, window=None, tools=None, **options):
        crew = Crew(coder=list(replies))
        mode = {**(mode or {}), "context_window": window}
        runtime = await start(Agent("coder", tools=tools or [logs()]), play=crew, mode=mode, **options)
        return runtime.conversation("job")

    return open_chat


@pytest.mark.parametrize("size", [150_000, 1_300_000])
async def test_a_large_result_is_shown_in_part_and_read_in_pages(testing, emulator, mode, size):
    chat = await testing(
        call("run_tests", size=size), read(offset=100_000), read(find="000123450"), "done", mode=mode
    )
    await chat.send("go")
    first, shown, page, found = emulator.requests
    whole = log_of(size)
    assert (first.tools, shown.tools) == (("run_tests",), ("run_tests", "read_result"))
    assert len(shown.last.text) < 10_000 and shown.last.text.startswith(whole[:1_000])
    assert shown.last.text.endswith(whole[-1_000:]) and f"of {size:,} characters" in shown.last.text
    remark, _, text = page.last.text.partition("]\n")
    assert text == whole[100_000 : int(re.search(r"offset=(\d+)", remark)[1])] and len(text) > 10_000
    assert "\noffset=123450: " in found.last.text
    assert extending(emulator.requests[1:]) == 1
    result = (await events_of(chat, "tool_result"))[0]
    assert await chat.result(result.call) == whole
    assert whole in [event.get("text") for event in (await chat.export())["events"]]


@pytest.mark.parametrize(
    ("terms", "window", "size", "is_whole"),
    [
        ({}, None, 100_000, True),
        ({}, 8_000, 4_000, True),
        ({}, 8_000, 4_010, False),
        ({"max_result": 500}, None, 510, False),
        ({"max_result": 200_000}, None, 150_000, True),
    ],
)
async def test_what_counts_as_large(testing, emulator, terms, window, size, is_whole):
    await (await testing(call("run_tests", size=size), "done", window=window, tools=[logs(**terms)])).send(
        "go"
    )
    assert (emulator.requests[1].last.text == log_of(size)) == is_whole
    assert ("read_result" in emulator.requests[1].tools) != is_whole


async def test_pages_and_searches_cross_the_parts_of_the_store(testing, emulator):
    size, seam = 1_200_000, large_texts.END + blobs.PART
    whole, edges = log_of(size), (large_texts.END, seam, size - large_texts.END)
    pages = [read(offset=edge - 5) for edge in edges]
    searches = [read(find=whole[edge - 15 : edge + 15]) for edge in edges]
    await (await testing(call("run_tests", size=size), pages, searches, read(find=","), "done")).send("go")
    for edge, page, found in zip(
        edges, emulator.requests[2].results, emulator.requests[3].results, strict=True
    ):
        assert page.text.partition("]\n")[2][:1_000] == whole[edge - 5 : edge + 995]
        assert re.findall(r"offset=(\d+): (.*)", found.text) == [
            (str(edge - 15), whole[edge - 115 : edge + 115])
        ]
    many = emulator.requests[4].last.text
    assert "For more, search from offset=" in many and len(many) < 31_000


async def test_a_wrong_id_or_offset_is_an_error_that_the_model_can_mend(testing, emulator):
    replies = [read("result-2"), read(offset=-1), read(offset=10**9), read(find="nowhere")]
    await (await testing(call("run_tests", size=200_000), replies, "done")).send("go")
    texts = [one.text for one in emulator.requests[-1].results]
    assert [text.startswith("Error") for text in texts] == [True, True, True, False]


@pytest.mark.slow
async def test_the_largest_result_is_kept_through_a_restart_and_a_fork(testing, emulator, store):
    def dump() -> str:
        return "x" * (bounds.RESULT_CHARACTERS - 100_000) + "needle".ljust(100_000)

    await (await testing(call("dump"), "done", tools=[dump])).send("go")
    original = await testing(read(find="needle"), "found", tools=[dump])
    fork = await original.fork()
    await original.delete()
    await fork.send("find it")
    assert f"offset={bounds.RESULT_CHARACTERS - 100_000}: " in emulator.requests[-1].last.text


async def test_a_larger_result_is_refused_before_it_is_converted(testing, emulator):
    class Row:
        def __str__(self):
            raise AssertionError("converted")

    def dump():
        return [Row(), *["x" * 1_000] * 60_000]

    await (await testing(call("dump"), "done", tools=[dump])).send("go")
    assert f"more than {bounds.RESULT_CHARACTERS:,} characters" in emulator.requests[-1].last.text


async def test_a_large_result_of_a_tool_that_writes_data_is_kept(testing, emulator):
    def run_tests(ctx: Context) -> str:
        ctx.data["ran"] = True
        return log_of(1_100_000)

    await (await testing(call("run_tests"), read(find="000555550"), "done", tools=[run_tests])).send("go")
    assert "offset=555550: " in emulator.requests[-1].last.text


async def test_a_background_calls_large_result_is_read_as_the_guardrails_left_it(start, emulator):
    crew = Crew(
        coder=[call("run_tests", size=1_100_000), "started", [read(find="HIDDEN"), read(find="000555550")]]
    )
    coder = Agent(
        "coder",
        tools=[logs(background=True)],
        input_guardrails=[lambda ctx, text: text.replace("000555550", "HIDDEN")],
    )
    chat = (await start(coder, play=crew)).conversation()
    await chat.send("go")
    await at_rest(chat)
    hidden, original = emulator.requests[-1].results
    assert "000555540,HIDDEN,000555560" in hidden.text and "does not occur" in original.text
    assert max(request.size for request in emulator.requests) < 20_000
    assert await chat.result((await chat.assignments())[0].id) == log_of(1_100_000)


async def test_a_shared_large_result_passes_the_filter_whole(start, emulator):
    crew = Crew(
        coder=[call("run_tests", size=1_100_000), transfer("critic")],
        critic=[[read(find="[redacted]"), read(find="000555550")]],
    )
    edge = Handoff("critic", filter=filters.redact("000555550"))
    runtime = await start(
        Agent("coder", tools=[logs(share=True)], handoffs=[edge]), Agent("critic"), play=crew
    )
    await runtime.conversation().send("go")
    hidden, original = emulator.requests[-1].results
    assert "000555540,[redacted],000555560" in hidden.text and "does not occur" in original.text


async def test_an_id_reaches_only_the_agents_own_results(start, emulator):
    crew = Crew(lead=[call("run_tests", size=200_000), assign("coder", "read")], coder=[read()])
    runtime = await start(Agent("lead", tools=[logs()], workers=["coder"]), Agent("coder"), play=crew)
    assert "no tool named 'read_result'" in (await runtime.conversation().send("go")).text


async def test_a_workflow_gets_a_large_result_whole(start):
    def rows() -> list[int]:
        return list(range(300_000))

    @workflow(tools=[rows, logs(approval=True)])
    async def flow(ctx, text):
        numbers = await ctx.call(rows)
        return str(sum(numbers) + len(await ctx.call("run_tests", size=1_100_000)))

    (approval,) = (await (await start(flow)).conversation("job").send("go")).approvals
    reply = await (await start(flow)).conversation("job").decide(approval.id, approve=True)
    assert int(reply.text) == sum(range(300_000)) + 1_100_000


async def test_the_returns_of_parallel_workers_do_not_overflow_their_lead(start, emulator, mode):
    crew = Crew(lead=[[assign("coder", str(n)) for n in range(10)], read("result-10"), "done"])
    crew.add("coder", *[log_of(3_900)] * 10)
    lead = Agent("lead", workers=["coder"], model=emulator.model(context_window=8_000, **mode))
    await (await start(lead, Agent("coder"), play=crew, mode=mode)).conversation().send("go")
    _, returned, page = asked(emulator, "lead")
    assert len(everything(returned)) < 4 * 8_000 * 0.6
    assert log_of(3_000) in page.last.text


async def test_an_agents_own_tool_keeps_the_name_of_the_reader(testing, emulator):
    tools = [logs(), tool(lambda: "mine", name="read_result")]
    await (
        await testing(call("run_tests", size=200_000), call("read_result_", id="result-1"), tools=tools)
    ).send("go")
    assert (
        "with read_result_.]" in emulator.requests[1].last.text
        and log_of(1_000) in emulator.requests[2].last.text
    )


@pytest.mark.slow
async def test_old_results_are_cleared_before_any_summary_and_can_be_read_again(testing, emulator, mode):
    def picture() -> list:
        return ["a picture", PIXEL]

    steps = [Answer(calls=[call("run_tests", size=4_000)], reasoning="hm") for _ in range(30)]
    chat = await testing(
        call("picture"),
        *steps,
        [read(), read("result-2")],
        "done",
        mode=mode,
        window=20_000,
        tools=[logs(), picture],
    )
    await chat.send("go")
    assert {one.outcome for one in await events_of(chat, "compaction", "warning")} == {"cleared"}
    last = emulator.requests[-1]
    assert PIXEL.url in [url for one in last.seen[-3:] for url in one.attachments]
    assert any(log_of(4_000) in one.text for one in last.seen[-3:])
    stub = last.texts("result")[1]
    assert stub.startswith(log_of(100)) and "result-2" in stub and not re.search("(?i)error|fail|lost", stub)
    assert len(last.texts("call")) == len(last.texts("result")) == 33
    assert not emulator.refusals
    calls = await chat.model_calls()
    assert [item.text for item in calls[-1].items if item.role == "tool"][1] == stub


def coding(steps, size):
    """Plays a worker that counts its steps by what it sees, so that a kill changes nothing."""

    def play(request):
        if request.instructions.startswith("You condense"):
            return "It has been running tests."
        if request.agent == "lead":
            return request.last.text if request.results else assign("coder", "make test 4711 pass")
        made = [json.loads(text).get("step", 0) for text in request.texts("call")]
        step = max(made, default=0) + 1
        return call("work", step=step) if step <= steps else "green"

    def work(step: int) -> str:
        return f"{step}:{log_of(size)}"

    return play, tool(work, on_crash="retry")


async def run_long(start, store, steps, mode=None, address="inline"):
    play, work = coding(steps, 12_000)
    agents = Agent("lead", workers=[Worker("coder", supervise=True)]), Agent("coder", tools=[work])
    mode = {**(mode or {}), "context_window": 60_000}
    runtime = await start(*agents, play=play, mode=mode, limits=Limits(model_calls=600), address=address)
    return runtime, runtime.conversation("job")


@pytest.mark.parametrize("options", [{}, {"api": "messages"}])
@pytest.mark.slow
async def test_a_worker_of_five_hundred_steps(start, emulator, store, options):
    _, chat = await run_long(start, store, 500, options)
    assert (await chat.send("go")).text == "coder-1 answered: green"
    requests = asked(emulator, "coder")
    working = [one for one in requests if not one.instructions.startswith("You condense")]
    assert len(working) == 501 < len(requests)
    assert all(times_seen(one, "Your task: make test 4711 pass") == 1 for one in working)
    assert max(len(everything(one)) for one in requests) < 4 * 60_000
    assert extending(requests) >= 0.85
    assert {one.outcome for one in await events_of(chat, "compaction")} == {"cleared", "summarised"}
    await start(Agent("lead"))
    assert sum(file.stat().st_size for file in store.parent.iterdir()) < 1.5 * 500 * 12_000


async def test_a_dialogue_stays_word_for_word_through_summaries(start, emulator):
    long = [[f"thought {n} " + "la " * 500, call("act", what="x")] for n in range(12)]
    first = Held(ask("tabs or spaces?"))
    crew = Crew(
        lead=[
            assign("coder", "fix 4711"),
            "asked",
            message("coder-1", "three spaces"),
            *long,
            check("coder-1"),
        ],
        coder=[first, *long, "fixed", "fixed again"],
    )

    async def play(request):
        return "Nothing much." if request.instructions.startswith("You condense") else await crew(request)

    act = tool(lambda what: "ok", name="act")
    lead = Agent("lead", tools=[act], workers=[Worker("coder", supervise=True)])
    runtime = await start(lead, Agent("coder", tools=[act]), play=play, mode={"context_window": 3_000})
    chat = runtime.conversation()
    crew.replies["coder"].insert(0, step := Held(call("act", what="x")))
    await chat.post("go")
    await step.asked()
    await chat.tell("coder-1", "keep the API")
    step.release(), first.release()
    await chat.wait()
    crew.add("lead", "checked")
    await chat.send("answer it")
    assert asked(emulator, "lead")[-1].last.text.startswith("coder-1: coder")
    summary = outline(asked(emulator, "lead")[-1])[0][1]
    assert "Nothing much." in summary and 'coder-1, given {"task": "fix 4711"}' in summary
    crew.add("lead", message("coder-1", "one more thing"))
    await chat.send("send it back")
    last = asked(emulator, "coder")[-1]
    assert times_seen(last, "Nothing much.") == 1 and not times_seen(last, "thought 0")
    for words in (
        "fix 4711",
        "keep the API",
        "tabs or spaces?",
        "three spaces",
        "one more thing",
    ):
        assert times_seen(last, words) == 1, words


async def test_a_follow_up_keeps_the_summary_of_a_worker_that_ran_beside_its_lead(start, emulator):
    steps = [[f"thought {n} " + "la " * 500, call("act", what="x")] for n in range(8)]
    gate = Held(call("act", what="x"))
    crew = Crew(lead=[assign("coder", "fix")], coder=[gate, *steps, "fixed", "fixed again"])

    async def play(request):
        return "Nothing much." if request.instructions.startswith("You condense") else await crew(request)

    lead = Agent("lead", workers=[Worker("coder", supervise=True, background=True)])
    coder = Agent(
        "coder", tools=[tool(lambda what: "ok", name="act")], model=emulator.model(context_window=3_000)
    )
    chat = (await start(lead, coder, play=play)).conversation()
    await chat.send("go")
    await chat.send("meanwhile")
    crew.add("lead", message("coder-1", "one more thing"))
    gate.release()
    await at_rest(chat)
    assert len(await events_of(chat, "compaction")) == 1
    last = asked(emulator, "coder")[-1]
    assert [times_seen(last, words) for words in ("Nothing much.", "thought 0", "one more thing")] == [
        1,
        0,
        1,
    ]
    assert "meanwhile" in last.texts("user")


@pytest.mark.parametrize("address", ["inline", None])
async def test_progress_is_live_and_no_model_sees_it(start, emulator, tmp_path, address):
    def build(ctx: Context) -> str:
        ctx.progress("compiling")
        while not (tmp_path / "seen").exists():
            threading.Event().wait(0.01)
        for number in range(100_000):
            ctx.progress(f"file {number}")
        return "built"

    crew = Crew(coder=[call("build"), "done"])
    chat = (await start(Agent("coder", tools=[build]), play=crew, address=address)).conversation()
    events = []
    async for event in chat.stream("go"):
        events.append(event)
        if event.type == "progress":
            (tmp_path / "seen").touch()
    progress = [one for one in events if one.type == "progress"]
    assert (progress[0].text, progress[0].tool, progress[-1].text) == ("compiling", "build", "file 99999")
    assert len(progress) < 50_000
    assert events.index(progress[-1]) < [one.type for one in events].index("tool_result")
    assert "compiling" not in everything(emulator.requests[-1]) + str(await chat.export())


@pytest.mark.parametrize(
    ("vendor", "api"), [("openai", "responses"), ("deepseek", "chat"), ("anthropic", "messages")]
)
async def test_reasoning_is_live_and_for_staff_only(start, vendor, api):
    answer = Answer("Hello.", reasoning="They greet me, so I greet back.")
    with Emulator(lambda request: answer, vendor=vendor) as server:
        chat = (await start(Agent("coder"), model=server.model(api=api))).conversation()
        events = await collect(chat.stream("hi"))
        assert "greet" not in str(await collect(chat.stream("hi", view="user")))
    assert "".join(one.delta for one in events if one.type == "reasoning") == answer.reasoning
    assert "".join(one.delta or "!" for one in events if one.type.startswith("text")) == "Hello."
    assert not await events_of(chat, "reasoning")


async def test_only_a_call_that_has_ended_has_a_result(testing):
    chat = await testing("done")
    await chat.send("go")
    with pytest.raises(NotFound):
        await chat.result("call_1")


@pytest.mark.parametrize("is_workflow", [False, True])
async def test_a_large_outcome_is_set_aside_for_a_worker_too(start, emulator, is_workflow):
    step = Held(call("run_tests", size=10))
    steps = [call("run_tests", size=3_900)] * 10
    crew = Crew(
        lead=[assign("senior", "ship")],
        senior=[assign("coder", "fix"), step, *steps, read(find="000123450"), "shipped"],
        coder=[Answer(log_of(200_000))],
    )
    senior = Agent(
        "senior",
        tools=[logs()],
        workers=[Worker("coder", supervise=True, background=True)],
        model=emulator.model(context_window=8_000),
    )
    coder = verbose if is_workflow else Agent("coder")
    chat = (await start(Agent("lead", workers=["senior"]), senior, coder, play=crew)).conversation()
    await chat.post("go")
    await reach(chat, done=1)
    step.release()
    assert await at_rest(chat) == ["shipped"]
    requests = asked(emulator, "senior")
    assert max(len(everything(one)) for one in requests) < 4 * 8_000
    assert any(times_seen(one, "kept as result-1") for one in requests[:3])
    assert times_seen(requests[-1], "all as result-1") == 1
    assert "000123440,000123450" in requests[-1].last.text


@pytest.mark.parametrize("background", [False, True])
async def test_a_large_return_is_read_in_pages(start, emulator, background):
    replies = [assign("coder", "fix"), *["started"] * background, read(find="000123450"), "done"]
    lead = Agent("lead", workers=[Worker("coder", supervise=True, background=background)])
    crew = Crew(lead=replies, coder=[Answer(log_of(200_000), delay=0.3)])
    chat = (await start(lead, Agent("coder"), play=crew)).conversation()
    await chat.send("go")
    await at_rest(chat)
    assert max(one.size for one in emulator.requests) < 20_000
    assert "000123440,000123450" in emulator.requests[-1].last.text
    assert await chat.result((await chat.assignments())[0].id) == log_of(200_000)


@workflow(name="coder")
async def verbose(ctx, text):
    return log_of(1_300_000)


@pytest.mark.parametrize("edge", [{}, {"share_result": True}, {"background": True}, {"supervise": True}])
async def test_a_workflows_large_return_is_kept(start, emulator, edge):
    def play(request):
        if "read_result" not in request.tools:
            return "started" if request.results else assign("coder", "fix")
        return "done" if request.last.name == "read_result" else read(find="000555550")

    lead = Agent("lead", workers=[Worker("coder", **edge)])
    chat = (await start(lead, verbose, play=play)).conversation()
    await chat.send("go")
    await at_rest(chat)
    assert "000555540,000555550,000555560" in emulator.requests[-1].last.text
    assert max(one.size for one in emulator.requests) < 20_000
    assert await chat.result((await chat.assignments())[0].id) == log_of(1_300_000)
    assert log_of(1_300_000) in [event.get("text") for event in (await chat.export())["events"]]


async def test_a_workflow_gets_a_large_return_whole(start):
    @workflow(workers=["coder"])
    async def flow(ctx, text):
        return str(await ctx.assign("coder", text) == log_of(1_300_000))

    assert (await (await start(flow, verbose)).conversation().send("go")).text == "True"


async def test_a_large_result_is_erased_with_its_conversation(testing, start, store):
    chat = await testing(call("run_tests", size=1_300_000), "done")
    await chat.send("go")
    await chat.delete()
    await start(Agent("coder"))
    assert not any(b"000555550," in file.read_bytes() for file in store.parent.iterdir())


async def test_thinking_that_is_bound_to_its_prompt_outlives_each_way_of_making_room(start, emulator):
    def step(size):
        return Answer("la " * 300, calls=[call("run_tests", size=size)], reasoning="hm")

    crew = Crew(coder=[step(10), step(200_000), *[step(3_000)] * 30, "done"])

    async def play(request):
        return "Nothing much." if request.instructions.startswith("You condense") else await crew(request)

    model = replace(emulator.model(api="messages", context_window=8_000), name="claude-opus-5-5")
    chat = (await start(Agent("coder", tools=[logs()]), play=play, model=model)).conversation()
    assert (await chat.send("go")).text == "done"
    assert {one.outcome for one in await events_of(chat, "compaction")} == {"cleared", "summarised"}
    assert not emulator.refusals and any(one.texts("reasoning") for one in emulator.requests[-5:])
