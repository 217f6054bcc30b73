"""Anthropic's own API, as the emulator plays it."""

import base64
import os
import sys
from dataclasses import replace

import pytest
from model_kit import answered_call, assistant, in_order, user
from pydantic import BaseModel, Field

from callboard import Agent, Attachment, Model, TeamError, TurnFailed
from callboard.models.transport.address import address_of
from callboard.models.view import ModelError, OutputSpec
from callboard.testing import Answer, Emulator, Seen, call, faults, script, transfer

THINKING = {"thinking": {"type": "enabled", "budget_tokens": 20_000}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.fixture
def claude(emulate, talk):
    def start(*replies, **options):
        server = emulate(in_order(*replies), vendor="anthropic")
        return server, talk(server, api="messages", vendor="anthropic", **options)

    return start


async def test_thinking_is_replayed_with_its_signature_and_only_to_its_maker(claude):
    looking = Answer("Looking.", reasoning="I need the order.", calls=[call("lookup", order="7")])
    server, session = claude(looking, "Shipped.", "Yes.", "Yes.", settings=THINKING)
    await session.say()
    assert server.requests[-1].seen[1:3] == (
        Seen("reasoning", "I need the order."),
        Seen("assistant", "Looking."),
    )
    for model in (replace(session.model, name="another"), server.model(api="chat")):
        session.model = model
        await session.say("Sure?")
        assert "I need the order." not in str(server.requests[-1].body)
    assert not server.refusals


async def test_a_turn_that_another_model_began_goes_on_without_thinking(claude):
    server, session = claude("Shipped.", "Yes.", settings=THINKING)
    await session.step(user("Where is it?"), *answered_call("functions.lookup:0"))
    await session.say("Sure?")
    assert ["thinking" in request.body for request in server.requests] == [False, True]
    assert not server.refusals


async def test_thinking_that_is_refused_is_left_out_from_then_on(claude):
    stale = faults.HttpError(
        400, "Invalid `signature` in `thinking` block. It is bound to another conversation."
    )
    server, session = claude(call("lookup", order="7"), stale, "Shipped.", "Yes.", settings=THINKING)
    await session.say()
    await session.say("Sure?")
    assert [len(request.texts("reasoning")) for request in server.requests] == [0, 1, 0, 0]
    assert not server.refusals


async def test_thinking_opens_its_message_also_after_another_agents_words(claude):
    server, session = claude(Answer("One.", reasoning="Hmm."), "Two.")
    await session.step(assistant("Welcome."), user(" "), assistant("Passing you on."))
    await session.say()
    assert server.requests[-1].texts("reasoning") == ["Hmm."] and not server.refusals


async def test_images_and_documents(claude):
    server, session = claude("Seen.")
    note = base64.b64encode("Grüße".encode()).decode()
    shown = [
        Attachment(kind="image", url="data:image/png;base64,AAAA"),
        Attachment(kind="image", url="https://example.com/a.png"),
        Attachment(kind="file", url="data:application/pdf;base64,BBBB", filename="bill.pdf"),
        Attachment(kind="file", file_id="file_011"),
        Attachment(kind="file", url=f"data:text/csv;base64,{note}"),
    ]
    unshown = [
        Attachment(kind="image", url="data:image/tiff;base64,CCCC", filename="scan.tiff"),
        Attachment(kind="file", file_id="file-of-openai"),
    ]
    await session.step(user("See these.", attachments=(*shown, *unshown)))
    blocks = server.requests[0].body["messages"][0]["content"]
    assert [block["type"] for block in blocks] == ["image"] * 2 + ["document"] * 3 + ["text"] * 3
    assert blocks[2] == {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": "BBBB"},
        "title": "bill.pdf",
    }
    assert blocks[4]["source"] == {"type": "text", "media_type": "text/plain", "data": "Grüße"}
    assert "scan.tiff" in blocks[5]["text"] and "file-of-openai" in blocks[6]["text"]


@pytest.mark.parametrize(("name", "encoding"), [("a.csv", "utf-16"), ("a.xml", "utf-8"), ("a.log", "utf-8")])
async def test_a_text_file_is_sent_as_its_text(claude, tmp_path, name, encoding):
    server, session = claude("Seen.")
    (tmp_path / name).write_text("Grüße", encoding)
    await session.step(user("See this.", attachments=(Attachment.from_path(tmp_path / name),)))
    assert server.requests[0].body["messages"][0]["content"][0]["source"]["data"] == "Grüße"


@pytest.mark.parametrize("cache", ["default", None, {"type": "ephemeral", "ttl": "1h"}])
async def test_the_prompt_is_cached_unless_the_settings_say_otherwise(claude, cache):
    server, session = claude("One.", "Two.", settings={} if cache == "default" else {"cache_control": cache})
    await session.say()
    usage = (await session.say()).usage
    body = server.requests[-1].body
    marks = [
        block.get("cache_control")
        for block in (*body["system"], *(m["content"][-1] for m in body["messages"]))
    ]
    mark = {"type": "ephemeral"} if cache == "default" else cache
    assert marks == [mark, None, None, mark]
    assert (usage.input_tokens, usage.cached_tokens) == (40, 34 if cache else 0)


class Verdict(BaseModel):
    cents: int = Field(ge=0)


class Tally(BaseModel):
    counts: dict[str, int]


async def test_an_output_schema_is_enforced_unless_that_would_change_its_meaning(claude):
    server, session = claude("{}", "{}", settings={"output_config": {"effort": "low"}})
    for model in (Verdict, Tally):
        await session.say(output=OutputSpec(model.__name__, model.model_json_schema()))
    closed, free = server.requests
    assert closed.body["output_config"]["effort"] == "low" and closed.tools == ("lookup",)
    assert (
        "minimum: 0" in closed.body["output_config"]["format"]["schema"]["properties"]["cents"]["description"]
    )
    assert "format" not in free.body["output_config"] and '"counts"' in free.instructions


async def test_a_paused_response_is_sent_back_and_becomes_one_answer(claude):
    page = {"type": "url_citation", "url": "https://example.com", "title": "Example"}
    counts = {"input_tokens": 10, "cached_tokens": 0, "output_tokens": 5}
    server, session = claude(
        Answer(commentary="Searching.", hosted=["web_search_call"], paused=True, usage=counts),
        Answer(hosted=["web_search_call"], paused=True, usage=counts),
        Answer("Found it.", citations=[page], usage=counts),
        "Yes.",
    )
    completion = await session.say(hosted_tools=[SEARCH])
    assert (completion.output.text, completion.final) == ("Searching.\n\nFound it.", "Found it.")
    assert [(one.url, one.start, one.end) for one in completion.output.citations] == [(page["url"], 12, 21)]
    assert (completion.usage.model_calls, completion.usage.total_tokens, session.screen.resets) == (1, 45, 0)
    await session.say("Sure?", hosted_tools=[SEARCH])
    kinds = [[seen.kind for seen in request.seen[1:]] for request in server.requests[1:]]
    assert kinds == [
        ["assistant", "hosted"],
        ["assistant", "hosted", "hosted"],
        ["assistant", "hosted", "hosted", "assistant", "user"],
    ]
    assert server.requests[-1].body["messages"][1]["content"][1]["input"] == {"query": "emulated"}


async def test_pausing_is_bounded(claude):
    _server, session = claude(*[Answer(hosted=["web_search_call"], paused=True)] * 11)
    with pytest.raises(ModelError, match="paused it 11 times"):
        await session.say(hosted_tools=[SEARCH])


async def test_overload_is_retried_as_a_status_and_inside_a_stream(claude):
    _server, session = claude(faults.server_error(529), faults.error_event(), "Fine.")
    assert (await session.say()).output.text == "Fine."


@pytest.mark.parametrize(
    "options", [{"state": "chain"}, {"settings": {"system": "Be brief."}}, {"settings": {"thinking": True}}]
)
def test_what_the_api_cannot_do_is_refused_at_once(options):
    with pytest.raises(TeamError):
        Model("claude", api="messages", **options)


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    with pytest.raises(ModelError, match="Install the anthropic extra"):
        address_of(Model("claude", api="messages", base_url="http://localhost/without-the-extra"))


async def test_a_conversation_passes_between_openai_and_anthropic_in_both_directions(start):
    def lookup() -> str:
        return "Shipped."

    picture = Attachment(kind="image", url="data:image/png;base64,AAAA")
    to_billing = Answer("One moment.", calls=[transfer("billing")])
    play = script(
        triage=[call("lookup"), to_billing, "Anything else?"],
        billing=[call("lookup"), "Refunded.", transfer("triage")],
    )
    with Emulator(play, reasoning=True) as openai, Emulator(play, vendor="anthropic") as anthropic:
        models = openai.model(state="chain"), anthropic.model(api="messages", settings=THINKING)
        runtime = await start(
            Agent("triage", model=models[0], tools=[lookup], handoffs=["billing"]),
            Agent("billing", model=models[1], tools=[lookup], handoffs=["triage"]),
        )
        chat = runtime.conversation()
        assert (await chat.send("Charged twice", attachments=[picture])).text == "Refunded."
        assert (await chat.send("Thanks")).agent == "triage"
    assert not openai.refusals + anthropic.refusals
    assert anthropic.requests[0].seen[:2] == (
        Seen("user", "Charged twice", attachments=(picture.url,)),
        Seen("assistant", "One moment."),
    )
    assert [len(request.texts("reasoning")) for request in anthropic.requests] == [0, 1, 2]
    assert openai.requests[-1].texts("assistant") == ["One moment.", "Refunded."]
    assert "toolu_" not in str([request.body for request in openai.requests])


@pytest.mark.slow
async def test_on_ray_the_sdk_is_imported_by_the_actor_and_a_token_provider_runs_there(start, emulator):
    model = emulator.model(api="messages", token_provider=lambda: f"token-of-{os.getpid()}")
    play = script(a=[faults.quota(), "Hello."])
    chat = (await start(Agent("a"), model=model, play=play, address=None)).conversation()
    with pytest.raises(TurnFailed) as caught:
        await chat.send("Hi")
    assert (caught.value.code, (await chat.send("Hi")).text) == ("quota", "Hello.")
    assert int(emulator.requests[-1].headers["Authorization"].rpartition("-")[2]) != os.getpid()


@pytest.mark.parametrize("change", ["instructions", "tools", "history"])
async def test_thinking_is_left_out_once_what_came_before_it_has_changed(claude, change):
    thought = Answer("Found.", reasoning="Hmm.", hosted=["web_search_call"])
    server, session = claude(*[thought] * 4, name="claude-sonnet-5-5")
    await session.say()
    await session.say()
    changed = {"instructions": {"instructions": "Be kind."}, "tools": {"tools": []}, "history": {}}[change]
    if change == "history":
        session.view[2] = user("Clipped")
    await session.say(**changed)
    await session.say(**changed)
    kept = int(change == "history")
    assert [len(request.texts("reasoning")) for request in server.requests] == [0, 1, kept, kept + 1]
    assert len(server.requests[-1].texts("hosted")) == 3 and not server.refusals


async def test_an_older_model_keeps_its_thinking_under_new_instructions(claude):
    server, session = claude(
        call("lookup", order="7"), "Shipped.", name="claude-haiku-4-5", settings=THINKING
    )
    await session.step(user("Where?"))
    await session.step(instructions="Be kind.")
    assert server.requests[-1].texts("reasoning") and "thinking" in server.requests[-1].body


async def test_the_container_goes_back_for_as_long_as_the_turn_lasts(claude):
    running = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": "{}"}
    server, session = claude(Answer(hosted=[running], calls=[call("lookup", order="7")]), "Done.", "Yes.")
    await session.say()
    await session.say("Sure?")
    assert ["container" in request.body for request in server.requests] == [False, True, False]
    assert server.requests[1].texts("hosted") and not server.refusals


async def test_a_failed_result_is_marked(claude):
    server, session = claude("Sorry.")
    output, result = answered_call("toolu_1")
    await session.step(user("Where?"), output, result.model_copy(update={"is_error": True}))
    assert server.requests[0].body["messages"][-1]["content"][0]["is_error"] is True


@pytest.mark.parametrize("kind", ["image", "file"])
async def test_an_image_is_sent_as_the_type_that_it_has(claude, kind):
    data = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(20)).decode()
    server, session = claude("A square.")
    await session.step(
        user("What?", attachments=[Attachment(kind=kind, url=f"data:image/jpeg;base64,{data}")])
    )
    assert server.requests[0].last.attachments == (f"data:image/png;base64,{data}",)


async def test_pauses_do_not_count_as_a_full_window(start, emulator):
    used = {"input_tokens": 60_000}
    paused = Answer(hosted=["web_search_call"], paused=True, usage=used)
    play = script(a=["Hello.", paused, paused, Answer("Found.", usage=used), "Fine."])
    model = emulator.model(api="messages", context_window=200_000)
    chat = (await start(Agent("a", tools=[SEARCH]), model=model, play=play)).conversation()
    for text in ("Hello, " * 50, "Search.", "Thanks."):
        await chat.send(text)
    assert len(emulator.requests) == 5 and emulator.requests[-1].texts()[0] == "Hello, " * 50
