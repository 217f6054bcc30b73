"""A worker's report, and the request that is being worked on, are not lost on the way."""

import base64

import pytest
from helpers import echo

from callboard import Agent, Attachment, Limits, workflow
from callboard.testing import Answer, Emulator, assign, call, faults, script

REPORT = "Invoice 1042 was charged twice."


def tick_off() -> str:
    return "Marked."


@pytest.mark.parametrize(
    ("before", "last", "by_model", "by_code"),
    [
        (REPORT, None, REPORT, REPORT),
        (REPORT, "See above.", f"{REPORT}\n\nSee above.", f"{REPORT}\n\nSee above."),
        ("One moment.", REPORT, REPORT, REPORT),
        ("Let me look that up.", "42", "Let me look that up.\n\n42", "42"),
    ],
)
async def test_a_report_beside_a_call_reaches_the_assigner(start, before, last, by_model, by_code):
    def play(request):
        if request.agent == "desk":
            return echo(request) if request.results else assign("auditor", "Check")
        return (last or faults.empty()) if request.texts("result") else [before, call("tick_off")]

    @workflow(workers=["auditor"])
    async def flow(ctx, message):
        return await ctx.assign("auditor", "Check")

    for first, expected in ((Agent("desk", workers=["auditor"]), by_model), (flow, by_code)):
        runtime = await start(first, Agent("auditor", tools=[tick_off]), play=play)
        assert (await runtime.conversation().send("Go")).text == expected


def read() -> str:
    return "Some clause. " * 140


@pytest.mark.parametrize("as_worker", [False, True])
@pytest.mark.slow
async def test_summaries_keep_the_open_request_and_take_no_cap_meant_for_answers(start, as_worker):
    asked, pages = "List each clause that names Northwind.", iter(range(45))

    def play(request):
        if not request.tools:
            return "Pages were read."
        # Its own words fill the window, so clearing results is not enough.
        return Answer("Noted. " * 70, calls=[call("read")]) if next(pages, None) is not None else "Here."

    with Emulator(play, context_window=4_000) as small:
        model = small.model(context_window=4_000, settings={"max_output_tokens": 150})
        members = [Agent("lead", workers=["reader"])] * as_worker + [
            Agent("reader", tools=[read], model=model)
        ]
        lead = script(lead=[assign("reader", asked), "Done."])
        chat = (await start(*members, play=lead, limits=Limits(model_calls=60))).conversation()
        await chat.send("Go" if as_worker else asked)
        recorded = [one for one in await chat.model_calls() if one.agent == "reader"]
    steps, summaries = ([one for one in small.requests if bool(one.tools) is kind] for kind in (True, False))
    assert len(summaries) > 1 and not any("max_output_tokens" in one.body for one in summaries)
    assert all("".join(one.texts()).count(asked) == 1 for one in steps)
    assert asked in "".join(item.text for item in recorded[-1].items)


async def test_an_image_is_sent_as_the_type_that_its_bytes_have(start, emulator, tmp_path, mode):
    jpeg = b"\xff\xd8\xff\xe0\x00\x10JFIF\x00\x01\x01\x00"
    (photo := tmp_path / "parcel.png").write_bytes(jpeg)
    misnamed = Attachment(kind="image", url=f"data:image/png;base64,{base64.b64encode(jpeg).decode()}")
    runtime = await start(Agent("a"), play=lambda _: "Dented.", mode=mode)
    await runtime.conversation().send("Look", attachments=[photo, misnamed])
    assert [url.partition(";")[0] for url in emulator.requests[-1].last.attachments] == [
        "data:image/jpeg"
    ] * 2
