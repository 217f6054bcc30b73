"""A view that grows is rendered and encoded only at its end, and gives the request that a fresh one does."""

import random

import pytest
from model_kit import LOOKUP, QUICK, Screen, answered_call, assistant, every_api, user

from callboard import Attachment
from callboard.messages.transcript import Entry
from callboard.models.rendering import FRESH_START
from callboard.models.view import Output, Prompt, Reminder, Result, ToolSpec, View, text_length
from callboard.testing import Answer, call

SMALL = Attachment(kind="image", url="data:image/png;base64,iVBORw0KGgoAAAAA")
LARGE = Attachment(kind="image", url=SMALL.url + "A" * 70_000)
OTHER = ToolSpec("other", "Do something else.", {"type": "object", "properties": {}})
ANSWERS = (
    Answer("Fine."),
    Answer("Fine.", reasoning="Let me see."),
    Answer(calls=[call("lookup", order="7")]),
    Answer("Looking.", calls=[call("lookup", order="7"), call("lookup", order="8")], reasoning="Both."),
)
NEWS = (
    [user("Hello")],
    [user("One"), user("Two")],
    [user("", attachments=(SMALL,))],
    [user("Look", attachments=(LARGE,))],
    [assistant("Said by another."), assistant(""), Reminder(text="Continue helping the user.")],
    [Entry(role="note", author="timer", text="It is time.")],
    [user("Again"), *answered_call("twice"), *answered_call("twice", "{broken"), *answered_call("a b")],
)
SERVERS = [
    ("openai", "responses", "emulated"),
    ("openai", "chat", "emulated"),
    ("mistral", "chat", "emulated"),
    ("vllm", "chat", "emulated"),  # Its roles must alternate.
    ("anthropic", "messages", "claude-sonnet-4-5"),
    ("anthropic", "messages", "claude-opus-5-5"),  # Its thinking is bound to all that came before.
]


async def complete(client, model, view, instructions="Be brief.", tools=(LOOKUP,)):
    prompt = Prompt(agent="billing", instructions=instructions, view=view, tools=tools)
    return await client.complete(model, prompt, Screen())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("vendor", "api", "name"), SERVERS)
@pytest.mark.slow
async def test_each_request_of_a_growing_view_is_that_of_a_fresh_rendering(
    client, emulate, monkeypatch, vendor, api, name, seed
):
    chance, view, prompt = random.Random(seed), View([user("Hello")]), {}
    server = emulate(lambda request: answer, vendor=vendor)
    settings = {"thinking": {"type": "enabled", "budget_tokens": 1_024}} if api == "messages" else {}
    model = server.model(name, api=api, vendor=vendor, retries=QUICK, settings=settings)
    for step in range(24):
        answer = chance.choice(ANSWERS)
        prompt |= {12: {"instructions": "Be kind."}, 16: {"tools": (LOOKUP, OTHER)}}.get(step, {})
        with monkeypatch.context() as patch:  # Nothing settles, so the whole view is rendered in one piece.
            patch.setattr("callboard.models.rendering._SETTLED_AT_ONCE", 10_000)
            await complete(client, model, tuple(view), **prompt)
        output = (await complete(client, model, view, **prompt)).output
        assert server.requests[-1].body == server.requests[-2].body, step
        if step == 20:
            output = Output(**vars(output) | {"native": f'{{"{FRESH_START}": true}}'})
        view.append(output)
        view += (Result(call=one.id, text="ok", attachments=(SMALL,) * (step % 2)) for one in output.calls)
        if not output.calls or chance.random() < 0.3:
            view += chance.choice(NEWS)
    assert len(view.rendering.settled) > 30 and server.refusals == []


@every_api
async def test_a_late_step_renders_no_more_than_an_early_one(client, emulate, api):
    model, view = emulate().model(api=api), View([user("Hello")])
    await complete(client, model, view)
    rendering = view.rendering
    for step in range(30):
        view += answered_call(f"call_{step}")
        await complete(client, model, view)
        assert view.rendering is rendering and len(rendering.rest) <= 8
    assert len(rendering.messages) == 61


def test_a_total_measures_each_item_once():
    measured, view = [], View([user("ab"), user("c")])

    def measure(item):
        measured.append(item)
        return text_length(item)

    assert view.total(measure) == 3
    view.append(user("defg"))
    assert (view.total(measure), view.total(measure), measured) == (7, 7, view)
