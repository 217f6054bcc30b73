"""What a provider refuses fails one turn at most, and takes nothing else with it."""

import re

import pytest
from helpers import asked, collect, everything, outline

from callboard import Agent, Attachment, Handoff, Limits, Retries, TurnFailed, filters
from callboard.cli.event_formatter import EventFormatter
from callboard.runtime.reading.views import viewer_for
from callboard.testing import Emulator, assign, call, faults, script, transfer

IMAGE = Attachment(kind="image", url="https://example.com/a.png")
REMARK = "[This message cannot be shown.]"


def censored(play=lambda request: "ok"):
    return lambda request: faults.content_filter() if "forbidden" in everything(request) else play(request)


async def test_a_message_that_the_provider_refuses_is_left_out_afterwards(start, mode, emulator):
    def play(request):
        return faults.content_filter() if "forbidden" in everything(request) else "ok"

    chat = (await start(Agent("a"), play=play, mode=mode)).conversation()
    await chat.send("one")
    with pytest.raises(TurnFailed):
        await chat.send("forbidden")
    await chat.send("three")
    assert emulator.requests[-1].texts() == ["one", "ok", "three"]
    (warning,) = [event for event in await collect(chat.events()) if event.type == "warning"]
    assert "newest message" in warning.text


async def test_an_attachment_that_has_expired_is_replaced_by_a_remark(start, emulator):
    chat = (await start(Agent("a"), play=lambda request: "ok")).conversation()
    await chat.send("look", attachments=[IMAGE])
    refusal = faults.HttpError(400, "Error while downloading the image.", "invalid_image_url")
    emulator.play = lambda request: (
        refusal if any(seen.attachments for seen in request.seen) else request.seen[0].text
    )
    assert (await chat.send("again")).text == "look\n[The attachments of this message can no longer be read.]"


async def test_a_request_refused_for_another_reason_loses_no_message(start, emulator):
    chat = (
        await start(
            Agent("a"), play=script(a=[faults.HttpError(400, "Unknown parameter: 'top_k'.", None), "ok"])
        )
    ).conversation()
    with pytest.raises(TurnFailed):
        await chat.send("one")
    await chat.send("two")
    assert emulator.requests[-1].texts() == ["one", "two"]


@pytest.mark.parametrize("cause", ["message", "schema"])
async def test_attachments_stay_if_they_were_not_the_cause(start, mode, emulator, cause):
    chat = (await start(Agent("a"), play=censored(), mode=mode)).conversation()
    await chat.send("look", attachments=[IMAGE])
    if cause == "schema":
        bad = faults.HttpError(400, "'uri' is no format, in 'resize_image'.", None, "tools[0].parameters")
        emulator.play = lambda request: bad
    with pytest.raises(TurnFailed):
        await chat.send("forbidden" if cause == "message" else "order 77")
    emulator.play = censored()
    await chat.send("well?")
    assert emulator.requests[-1].seen[0].attachments == (IMAGE.url,)
    assert emulator.requests[-1].texts() == ["look", "ok", *["order 77"] * (cause == "schema"), "well?"]


async def test_a_refused_result_is_withheld_and_its_tool_not_run_again(start, mode, emulator, caplog):
    runs = []

    def fetch():
        runs.append(1)
        return "forbidden"

    agent = Agent("a", tools=[fetch])
    play = censored(lambda request: call("fetch") if request.last.text == "one" else "ok")
    await (await start(agent, play=play, mode=mode)).conversation("c").send("one")
    before = len(emulator.requests)
    await (await start(agent, mode=mode)).conversation("c").send("two")
    (request,) = emulator.requests[before:]
    assert outline(request) == [
        ("user", "one"),
        ("call", "fetch"),
        ("result", "[This call ended with the outcome 'ok', but its result cannot be shown.]"),
        ("assistant", "ok"),
        ("user", "two"),
    ]
    assert runs == [1] and "no longer sees some tool results" in caplog.text


async def test_refused_history_does_not_cost_the_user_a_new_message(start, mode, emulator):
    chat = (await start(Agent("a"), play=censored(), mode=mode)).conversation()
    await chat.load([{"role": "user", "content": "forbidden"}, {"role": "assistant", "content": "no"}])
    await chat.send("one")
    await chat.send("two")
    assert emulator.requests[-1].texts() == [REMARK, REMARK, "one", "ok", "two"]
    assert (await chat.transcript())[0].text == "forbidden"


async def test_the_agents_own_refused_words_cost_no_other_message(start, emulator):
    play = censored(script(a=["fine", "forbidden", "ok"]))
    chat = (await start(Agent("a"), play=play)).conversation()
    for text in ("one", "two", "three"):
        await chat.send(text)
    assert emulator.requests[-1].texts() == ["one", "fine", "two", REMARK, "three"]


async def test_two_causes_at_once_are_found(start, emulator):
    chat = (await start(Agent("a"), play=lambda request: "forbidden")).conversation()
    await chat.send("look", attachments=[IMAGE])
    expired = faults.HttpError(400, "Error while downloading the image.", "invalid_image_url")
    emulator.play = censored(lambda request: expired if request.seen[0].attachments else "ok")
    assert (await chat.send("two")).text == "ok"


@pytest.mark.parametrize("filter", [None, filters.last(50)])
async def test_a_refused_message_does_not_come_back_with_a_handoff(start, emulator, filter):
    to_b = censored(lambda request: transfer("a") if request.last.text == "back" else "ok")
    agents = Agent("a", handoffs=[Handoff("b", filter=filter)]), Agent("b", handoffs=["a"])
    runtime = await start(*agents, play=lambda r: transfer("b") if r.agent == "a" else to_b(r))
    chat = runtime.conversation()
    with pytest.raises(TurnFailed):
        await chat.send("forbidden")
    await chat.send("back")
    assert ["forbidden" in everything(request) for request in asked(emulator, "b")] == [True, False, False]


async def test_a_refused_task_fails_its_worker_and_is_left_out_of_the_assigners_call(start, mode, emulator):
    play = censored(script(a=[assign("w", "forbidden"), lambda request: request.last.text, "ok"]))
    chat = (await start(Agent("a", workers=["w"]), Agent("w"), play=play, mode=mode)).conversation()
    assert "content management policy" in (await chat.send("go")).text
    assert (await chat.send("more")).text == "ok"
    assert [seen.text for seen in emulator.requests[-1].seen if seen.kind == "call"] == ["{}"]


async def test_a_refusal_does_not_undo_a_summary(start, emulator):
    play = censored(lambda request: "Gist." if "condense" in (request.instructions or "") else "y" * 300)
    chat = (await start(Agent("a"), model=emulator.model(context_window=400), play=play)).conversation()
    while not emulator.requests or "Gist." not in everything(emulator.requests[-1]):
        await chat.send("more")
    with pytest.raises(TurnFailed):
        await chat.send("forbidden")
    before = len(emulator.requests)
    await chat.send("more")
    (request,) = emulator.requests[before:]
    assert "Gist." in request.seen[0].text


async def test_a_file_that_the_server_cannot_take_fails_one_turn(start):
    refusal = faults.HttpError(400, "Invalid value: 'file'. Supported values are: 'text'.", None)
    runtime = await start(Agent("a"), play=lambda r: refusal if any(s.attachments for s in r.seen) else "ok")
    chat = runtime.conversation()
    with pytest.raises(TurnFailed):
        await chat.send("read", attachments=[Attachment(kind="file", file_id="file-1")])
    assert (await chat.send("hello")).text == "ok"


async def test_the_summary_leaves_out_only_the_message_that_is_refused(start, emulator):
    play = censored(lambda request: " ".join(re.findall(r"m\d", everything(request))) or "ok")
    chat = (await start(Agent("a"), model=emulator.model(context_window=400), play=play)).conversation()
    texts = [f"m{n} {'forbidden' if n == 2 else ''} {'x' * 150}" for n in range(9)]
    await chat.load([{"role": "user", "content": text} for text in texts])
    assert (await chat.send("hi")).text == "m0 m1 m3 m4 m5 m6 m7 m8"


async def test_a_view_that_is_both_refused_and_too_long_is_summarised(start):
    expired = faults.HttpError(400, "Error while downloading the image.", "invalid_image_url")
    too_long = faults.HttpError(400, "The prompt is too long.", "context_length_exceeded")

    def play(request):
        if any(seen.attachments for seen in request.seen):
            return expired
        return too_long if len(request.seen) > 4 else "ok"

    with Emulator(lambda request: "y" * 300) as server:
        chat = (await start(Agent("a"), model=server.model())).conversation()
        await chat.send("look", attachments=[IMAGE])
        await chat.send("more")
        server.play = play
        assert (await chat.send("again")).text == "ok"


async def test_a_small_budget_does_not_keep_the_cause_from_being_found(start):
    chat = (await start(Agent("a"), play=censored(), limits=Limits(model_calls=2))).conversation()
    await chat.send("look", attachments=[IMAGE])
    with pytest.raises(TurnFailed, match="content management policy"):
        await chat.send("forbidden")
    assert (await chat.send("hello")).text == "ok"


async def test_what_one_agent_leaves_out_still_reaches_the_others(start, emulator):
    strict = censored(script(b=[transfer("a")]))
    lenient = script(a=["noted", transfer("b"), "ok"])
    agents = Agent("a", handoffs=["b"]), Agent("b", handoffs=[Handoff("a", filter=filters.redact("CARD"))])
    chat = (await start(*agents, play=lambda r: (lenient if r.agent == "a" else strict)(r))).conversation()
    await chat.send("forbidden order 77")
    await chat.send("pass me on")
    assert asked(emulator, "b")[-1].texts()[0] == REMARK
    assert emulator.requests[-1].texts()[:2] == ["forbidden order 77", "noted"]


async def test_the_caller_is_told_what_was_left_out_and_its_text_is_not_withdrawn(start, emulator):
    play = censored(script(a=["forbidden", "Still here."]))
    chat = (await start(Agent("a"), play=play)).conversation()
    await chat.send("one")
    events = await collect(chat.stream("two"))
    assert [event.type for event in events if event.type != "text"] == ["input", "message", "warning", "done"]
    (stored,) = [event for event in await collect(chat.events()) if event.type == "warning"]
    assert (stored.agent, stored.outcome) == ("a", "hidden")
    assert "earlier messages" in stored.text and emulator.base_url not in stored.text
    assert "warns: " in EventFormatter().of(stored).plain
    assert viewer_for("user").view(stored) is None


@pytest.mark.parametrize(
    "message",
    [
        "Unknown parameter: 'image_size'.",
        "The tool 'resize_image' is not allowed.",
        "Your file quota is low.",
    ],
)
async def test_a_refusal_that_only_mentions_an_image_costs_nothing(start, emulator, message):
    play = script(a=["ok", faults.HttpError(400, message), "ok"])
    chat = (await start(Agent("a"), play=play)).conversation()
    await chat.send("look", attachments=[IMAGE])
    with pytest.raises(TurnFailed) as failure:
        await chat.send("two")
    await chat.send("three")
    assert (failure.value.code, len(emulator.requests)) == ("rejected", 3)
    assert emulator.requests[-1].seen[0].attachments == (IMAGE.url,)
    assert emulator.requests[-1].texts() == ["look", "ok", "two", "three"]


async def test_a_complaint_about_attachments_does_not_cost_a_message_that_has_none(start, emulator):
    play = script(a=[faults.HttpError(400, "Bad image.", "invalid_image"), "ok"])
    chat = (await start(Agent("a"), play=play)).conversation()
    with pytest.raises(TurnFailed):
        await chat.send("one")
    await chat.send("two")
    assert emulator.requests[-1].texts() == ["one", "two"]


async def test_a_refusal_by_anthropics_classifier_removes_the_refused_turn(start, emulator):
    def play(request):
        return faults.refusal("No.") if "forbidden" in everything(request) else "ok"

    chat = (await start(Agent("a"), play=play, mode={"api": "messages"})).conversation()
    with pytest.raises(TurnFailed) as failure:
        await chat.send("forbidden")
    assert (failure.value.code, (await chat.send("hello")).text) == ("refused", "ok")


def is_summariser(request):
    return "condense" in request.instructions


def refusing_over(characters, fault):
    def play(request):
        if len(everything(request)) > characters:
            return fault
        return "Gist." if is_summariser(request) else "ok"

    return play


def warnings_in(events):
    return [event.outcome for event in events if event.type == "warning"]


@pytest.mark.parametrize(
    "fault",
    [
        *(faults.HttpError(status, "Trop long.") for status in (400, 403, 422, 500)),
        faults.error_event("", after=0, code="api_error", message="Trop long."),
        faults.incomplete("The window is full, so th"),
    ],
    ids=["400", "403", "422", "500", "in the stream", "cut off"],
)
async def test_an_overflow_in_unknown_words_fails_no_turn(start, mode, emulator, fault):
    chat = (await start(Agent("a"), play=refusing_over(2_500, fault), mode=mode)).conversation()
    warnings = [warnings_in(await collect(chat.stream(str(n) * 600))) for n in range(6)]
    assert warnings == [[], [], [], [], ["summarised"], []]
    assert emulator.requests[-1].texts()[1:] == ["4" * 600, "ok", "5" * 600]
    assert len(await chat.model_calls()) > 6


async def test_a_result_that_overflows_in_unknown_words_is_clipped(start, emulator):
    def read():
        return "Start. " + "x" * 20_000

    rest = refusing_over(5_000, faults.HttpError(400, "Trop long."))
    runtime = await start(
        Agent("a", tools=[read]), play=lambda r: call("read") if r.last.text == "go" else rest(r)
    )
    assert warnings_in(await collect(runtime.conversation().stream("go"))) == ["clipped"]
    assert emulator.requests[-1].last.text.startswith("Start.")


@pytest.mark.parametrize(("status", "length"), [(400, 3_000), (400, 5), (403, 5)])
async def test_a_result_that_a_filter_refuses_in_unknown_words_is_withheld(start, emulator, status, length):
    def fetch():
        return "forbidden"

    def play(request):
        if "forbidden" in everything(request):
            return faults.HttpError(status, "Interdit.")
        return call("fetch") if request.last.text == "go" else "ok"

    chat = (await start(Agent("a", tools=[fetch]), play=play)).conversation()
    await chat.send("x" * length)
    assert warnings_in(await collect(chat.stream("go"))) == ["hidden"]
    assert emulator.requests[-1].texts()[0] == "x" * length


@pytest.mark.parametrize("bad", [0, 1], ids=["earlier", "newest"])
async def test_an_attachment_that_is_refused_in_unknown_words_is_found(start, mode, emulator, bad):
    images = [IMAGE, Attachment(kind="image", url="https://example.com/b.png")]

    def shown(request):
        return [url for seen in request.seen for url in seen.attachments]

    chat = (await start(Agent("a"), play=lambda request: "ok", mode=mode)).conversation()
    await chat.send("look", attachments=images[:1])
    emulator.play = lambda r: faults.HttpError(400, "Bild kaputt.") if images[bad].url in shown(r) else "ok"
    assert warnings_in(await collect(chat.stream("and this", attachments=images[1:]))) == ["hidden"]
    before = len(emulator.requests)
    await chat.send("well?")
    assert [shown(request) for request in emulator.requests[before:]] == [[images[1 - bad].url]]


@pytest.mark.parametrize(
    ("fault", "requests"),
    [
        (faults.HttpError(401, "Non."), 1),
        (faults.HttpError(403, "Non.", "invalid_api_key"), 1),
        (faults.HttpError(403, "Non."), 2),
        (faults.HttpError(400, "Non: temperature."), 1),
        (faults.HttpError(400, "Non.", None, "seed"), 1),
        (faults.HttpError(400, "Non."), 2),
    ],
)
async def test_a_bad_key_or_setting_fails_quickly_in_a_long_conversation(start, emulator, fault, requests):
    model = emulator.model(settings={"temperature": 9})
    chat = (await start(Agent("a"), model=model, play=lambda request: fault)).conversation()
    await chat.load([{"role": "user", "content": "x" * 5_000}, {"role": "assistant", "content": "ok"}])
    with pytest.raises(TurnFailed, match="Non"):
        await chat.send("more")
    assert len(emulator.requests) == requests


async def test_a_refusal_that_passes_by_itself_costs_nothing(start, emulator):
    chat = (
        await start(Agent("a"), play=script(a=["ok", faults.HttpError(400, "Non."), "Hi.", "ok"]))
    ).conversation()
    await chat.send("x" * 5_000, attachments=[IMAGE])
    assert warnings_in(await collect(chat.stream("more"))) == []
    assert emulator.requests[-1].seen[0].attachments == (IMAGE.url,)


@pytest.mark.parametrize(
    "fault",
    [faults.HttpError(403, "Trop long."), faults.incomplete("The window is full, so th")],
    ids=["firewall", "cut off"],
)
async def test_a_short_view_that_is_refused_in_unknown_words_fails_one_turn(start, mode, emulator, fault):
    agent, play = Agent("a"), refusing_over(1_500, fault)
    chat = (await start(agent, play=play, mode=mode)).conversation("c")
    for _ in range(4):
        await chat.send("x" * 350)
    with pytest.raises(TurnFailed):
        await chat.send("x" * 350)
    chat = (await start(agent, mode=mode)).conversation("c")  # Also after a restart.
    events = await collect(chat.stream("And now?"))
    assert [event.outcome for event in events if event.type == "warning"] == ["summarised"]
    assert "Gist." in emulator.requests[-1].seen[0].text and emulator.requests[-1].last.text == "And now?"
    assert len(await chat.transcript()) == 11


@pytest.mark.parametrize("fails", ["every request", "requests with tools"])
async def test_a_fault_in_the_settings_costs_no_history(start, emulator, fails):
    def lookup():
        pass

    def play(request):
        return "Gist." if fails != "every request" and not request.tools else faults.HttpError(400, "No.")

    chat = (await start(Agent("a", tools=[lookup]), play=lambda request: "ok")).conversation()
    await chat.send("one")
    emulator.play = play
    for text in ("two", "three"):
        with pytest.raises(TurnFailed, match="No"):
            await chat.send(text)
    emulator.play = lambda request: "ok"
    await chat.send("four")
    assert emulator.requests[-1].texts() == ["one", "ok", "two", "three", "four"]


async def test_an_outage_that_ends_during_the_search_costs_no_history(start, emulator):
    play = script(a=["ok", *[faults.server_error()] * 8, "Gist.", "Back."])
    chat = (await start(Agent("a"), play=play)).conversation()
    await chat.send("one")
    with pytest.raises(TurnFailed):
        await chat.send("two")
    assert (await chat.send("three")).text == "Back."
    assert emulator.requests[-1].texts() == ["one", "ok", "two", "three"]


@pytest.mark.parametrize(
    "fault",
    [faults.incomplete("word " * 40), faults.error_event("", after=0, code="overloaded_error")],
    ids=["cut off at the limit in the settings", "overloaded"],
)
async def test_a_failure_with_another_known_cause_leads_to_no_summary(start, emulator, fault):
    model = emulator.model(settings={"max_output_tokens": 20}, retries=Retries(attempts=1))
    chat = (await start(Agent("a"), model=model, play=lambda request: fault)).conversation()
    for text in ("one", "two"):
        with pytest.raises(TurnFailed):
            await chat.send(text)
    assert len(emulator.requests) == 2
