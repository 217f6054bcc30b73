"""JSON's escapes hide no word from a filter or a guardrail."""

import json
import random
import re

import pytest
from helpers import asked
from pydantic import BaseModel

from callboard import Agent, Blocked, Entry, Handoff, Worker, filters, tool, workflow
from callboard.messages.json_strings import spelled_out, without_added_spaces
from callboard.testing import assign, call, script, transfer

CARD, PATTERN = "4242424242424242", r"\b\d{16}\b"
TEXT, MASKED = f'Card:\n{CARD}\n "C:\\new"', 'Card:\nX\n "C:\\new"'


class Ticket(BaseModel):
    note: str


def masked(ctx, text):
    return re.sub(PATTERN, "X", text)


def masked_as_json(ctx, text):
    return json.dumps({"note": masked(ctx, json.loads(text)["note"])})


@tool(share=True)
def look_up():
    return {"note": TEXT}


@tool(share=True)
def save(note: str):
    return "Saved."


@pytest.mark.parametrize("is_filter", [True, False])
@pytest.mark.parametrize("first", [call("look_up"), call("save", note=TEXT), assign("clerk", "Look.")])
async def test_in_a_shared_result(start, emulator, first, is_filter):
    edge = Handoff("billing", filter=filters.redact(PATTERN, "X") if is_filter else None)
    members = (
        Agent("triage", tools=[look_up, save], handoffs=[edge], workers=[Worker("clerk", share_result=True)]),
        Agent("billing", input_guardrails=[] if is_filter else [masked]),
        Agent("clerk", output=Ticket),
    )
    play = script(triage=[first, transfer("billing")], clerk=[{"note": TEXT}], billing=["Done."])
    await (await start(*members, play=play)).conversation().send("Hello")
    shown = " ".join(asked(emulator, "billing")[0].texts())
    assert json.dumps(MASKED) in shown and CARD not in shown


@pytest.mark.parametrize("edge", [Handoff("billing", input=Ticket), Worker("billing", input=Ticket)])
async def test_in_a_typed_input(start, emulator, edge):
    is_handoff = isinstance(edge, Handoff)
    triage = Agent("triage", **{"handoffs" if is_handoff else "workers": [edge]})
    billing = Agent("billing", instructions=lambda ctx: ctx.input["note"], input_guardrails=[masked])
    play = script(triage=[call(edge.tool_name, note=TEXT), "Done."], billing=["Done."])
    await (await start(triage, billing, play=play)).conversation().send("Hello")
    assert asked(emulator, "billing")[0].instructions == MASKED


@pytest.mark.parametrize("guardrail", [masked, masked_as_json])
async def test_in_a_typed_answer(start, guardrail):
    desk = Agent("desk", output=Ticket, output_guardrails=[guardrail])
    reply = await (await start(desk, play=script(desk=[{"note": TEXT}]))).conversation().send("Hello")
    assert reply.output.note == MASKED


async def test_in_a_workflows_answer(start):
    @workflow(output_guardrails=[masked])
    async def desk(ctx, text: str) -> Ticket:
        return Ticket(note=TEXT)

    reply = await (await start(desk)).conversation().send("Hello")
    assert reply.output.note == MASKED


async def test_a_letter_that_is_escaped_is_seen_and_an_answer_that_passes_is_unchanged(start):
    answers = [json.dumps({"note": one}) for one in ("Zoë\n\tpaid", "Müller")]
    desk = Agent("desk", output=Ticket, output_guardrails=[lambda ctx, text: "Müller" not in text])
    chat = (await start(desk, play=script(desk=answers))).conversation()
    assert (await chat.send("Who?")).text == answers[0]
    with pytest.raises(Blocked):
        await chat.send("Who else?")


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_redact_reads_json_within_json(depth):
    given, wanted = TEXT, MASKED
    for _ in range(depth):
        given, wanted = json.dumps({"a": given}), json.dumps({"a": wanted})
    (entry,) = filters.redact(PATTERN, "X")((Entry(role="note", text=given),))
    assert entry.text == wanted


@pytest.mark.parametrize(
    ("pattern", "text", "left"),
    [
        (r"(?s)BEGIN.*?END|BEGIN", r'"a\n BEGIN" secret END', r'"a\n [redacted]'),
        (r"\b[a-z]{8,}", r'"\n abcdefgh \u00e9 .\u0061bcdefgh"', r'"\n [redacted] \u00e9 .[redacted]"'),
        (r"[\w.]+@[\w.]+|\b\d{4}\b", r'"To:\na@b.c\nPin:\n1234"', r'"To:[redacted]\nPin:\n[redacted]"'),
        (r"\S+@\S+|\b\d{4}\b", r'["to a@b.c", "Pin:\n1234"]', r'["to [redacted] "Pin:\n[redacted]"]'),
        (
            r"(?m)^Pin: .*|^\d+$",
            r'["Pin: 1\nx", "x\nPin: 2", "x\n3"]',
            r'["[redacted]\nx", "x\n[redacted]", "x\n[redacted]"]',
        ),
        (r'token=[^"]+', r'{"a": "x\ntoken=1", "b": 2}', r'{"a": "x\n[redacted]", "b": 2}'),
        (r"(?:\d[\s-]?){4}", r'{"a": "\n1234", "b": "5678"}', r'{"a": "\n[redacted]", "b": "[redacted]"}'),
        (r'"name": "[\w ]+"', r'{"name": "Zo\u00eb M", "b": 2}', '{[redacted], "b": 2}'),
        (r"\b\d{4}\b", r"{'a': 'Pin:\n1234'}", r"{'a': 'Pin:\n[redacted]'}"),
        ("tom|😀", r'C:\tom "\ud83d\uDE00"', r'C:[redacted] "[redacted]"'),
    ],
)
def test_redact_hides_no_less_and_nothing_twice(pattern, text, left):
    assert filters.redact(pattern)((Entry(role="note", text=text),))[0].text == left


def test_redacted_json_is_the_json_of_the_redacted_value():
    dice, redact = random.Random(0), filters.redact(r"(?<=\n)7+|é😀")
    for _ in range(500):
        value = "".join(dice.choices('77 \t\n"é😀\\', k=12))
        wanted = redact.pattern.sub("[redacted]", value)
        for _ in range(3):
            value, wanted = json.dumps(value), json.dumps(wanted)
            assert redact.text(value) == wanted


async def test_a_note_is_also_judged_as_it_is_written(start):
    def no_finance(ctx, text):
        return "finance" not in text

    chat = (await start(Agent("a", input_guardrails=[no_finance]), play=lambda request: "ok")).conversation()
    await chat.send("Hello")
    with pytest.raises(Blocked):
        await chat.wait(await chat.note(r'Open "D:\finance\refunds.txt"'))


@pytest.mark.parametrize(
    ("guardrail", "note"),
    [
        (lambda ctx, text: text.replace('"}', '!"}'), "1\n2\nb!"),
        (lambda ctx, text: re.sub(r"\b2\b", "X", text.replace(r"\nb", r"\nY")), "1\nX\nY"),
    ],
)
async def test_a_rewrite_holds_once_whichever_form_shows_its_cause(start, guardrail, note):
    desk = Agent("desk", output=Ticket, output_guardrails=[guardrail])
    reply = await (await start(desk, play=script(desk=[{"note": "1\n2\nb"}]))).conversation().send("Hello")
    assert reply.output.note == note


def test_spelling_out_can_be_undone():
    dice = random.Random(0)
    for _ in range(500):
        value = ["".join(dice.choices('\\n" \n\t\0ué\U0001f600', k=dice.randrange(8))) for _ in "12"]
        assert json.loads(without_added_spaces(spelled_out(json.dumps(value)))) == value
