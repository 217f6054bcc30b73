"""What `model_calls` says that a model saw, against what the emulator received."""

import json
import os
import random
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from pydantic import BaseModel

from callboard import (
    Agent,
    Attachment,
    Blocked,
    Handoff,
    InvalidInput,
    Limits,
    Retries,
    TurnFailed,
    Worker,
    filters,
    tool,
)
from callboard.actors import prompts
from callboard.testing import Answer, Emulator, call, faults, script

SEEDS = int(os.environ.get("CALLBOARD_SEEDS", 2 if os.environ.get("CI") else 1))
NAMES = ["ann", "bob", "cy"]
PICTURE = Attachment(kind="image", url="data:image/png;base64," + "AAAA" * 20_000)
KINDS = {
    "user": "user",
    "assistant": "assistant",
    "tool": "result",
    "system": "system",
    "developer": "system",
}


class Verdict(BaseModel):
    text: str


def as_received(request):
    seen = [one for one in request.seen if one.kind != "reasoning"]
    items = [
        (one.kind, one.name, json.loads(one.text)) if one.kind == "call" else (one.kind, one.text)
        for one in seen
    ]
    attached = [url for one in seen for url in one.attachments]
    return json.dumps([request.agent, request.model, request.instructions, request.tools, items, attached])


def as_recorded(made):
    items = []
    for item in made.items:
        items += [(KINDS[item.role], item.text)] if item.text or not item.calls else []
        items += [("call", one.name, json.loads(one.arguments)) for one in item.calls]
    attached = [one.url for item in made.items for one in item.attachments]
    return json.dumps(
        [made.agent, made.model, made.instructions, [one.name for one in made.tools], items, attached]
    )


def small(label: str):
    return f"result {label}"


def huge(label: str):
    return f"{label} " * 2_000


@tool(share=True)
def poison(label: str):
    return f"FORBIDDEN {label}"


def random_team(dice):
    edges = [None, filters.last(2), filters.nest(), filters.redact("s3cret"), filters.nothing()]
    return [
        Agent(
            name,
            instructions=dice.choice(
                [f"I am {name}.", lambda ctx: f"I am {ctx.agent}, in {ctx.turn}. Be brief."]
            ),
            tools=[small, huge, poison],
            handoffs=[Handoff(other, filter=dice.choice(edges)) for other in NAMES if other != name],
            workers=[Worker("judge", filter=dice.choice(edges))],
            input_guardrails=dice.choice([[], [lambda ctx, text: text.replace("s3cret", "***")]]),
            output_guardrails=dice.choice([[], [lambda ctx, text: text.replace("said", "edited")]]),
        )
        for name in NAMES
    ] + [Agent("judge", instructions="Judge.", tools=[small], output=Verdict)]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.slow
async def test_each_call_is_what_the_model_received(start, mode, seed):
    dice, answers = random.Random(f"{seed} {mode}"), []

    def respond(request):
        label = f"{dice.getrandbits(24):x}"
        if request.instructions == prompts.SUMMARISER:
            return Answer(f"summary {label}")
        if dice.random() < (0.3 if request.results else 0.7) and request.tools:
            names = dice.choices(request.tools, k=dice.choice([1, 1, 2]))
            keys = [{"assign": "task", "transfer": None}.get(name.split("_")[0], "label") for name in names]
            calls = [
                call(name, **({key: label} if key else {})) for name, key in zip(names, keys, strict=True)
            ]
            return Answer(dice.choice(["", f"said {label}"]), calls=calls)
        is_typed = request.agent == "judge" and dice.random() < 0.6
        return Answer(json.dumps({"text": label}) if is_typed else f"said {label} s3cret")

    async def play(request):
        if any("FORBIDDEN" in text for text in request.texts("result")[-2:]) and request.results:
            return faults.content_filter()
        if dice.random() < 0.15:
            return dice.choice([faults.empty(), faults.drop(keep=True), faults.server_error(503)])
        answers.append((request, respond(request)))
        return answers[-1][1]

    vendor = (
        "anthropic"
        if mode.get("api") == "messages"
        else dice.choice(["openai", "vllm"] if "api" in mode else ["openai"])
    )
    with Emulator(play, reasoning=True, vendor=vendor) as server:
        spare = server.model("spare", **mode, retries=Retries(attempts=9, first_wait=0))
        model = server.model(
            **mode, context_window=1_500, fallback=spare, retries=Retries(attempts=2, first_wait=0)
        )
        agents, limits = random_team(dice), Limits(model_calls=200, handoffs=50)
        for turn in range(8):
            if turn in (0, 5):
                chat = (await start(*agents, model=model, limits=limits)).conversation("c")
            try:
                await chat.send(f"user {turn} s3cret " + "word " * 150, attachments=[PICTURE] * (turn == 1))
            except TurnFailed as failure:
                assert failure.code in ("refused", "bad_answer")
        made = await chat.model_calls()
    answered = [one for one in made if not one.error]
    assert len(answered) >= 8 and not any(one.not_recorded for one in made)
    assert Counter(map(as_recorded, answered)) == Counter(as_received(request) for request, _ in answers)
    assert {as_recorded(one) for one in made} <= {as_received(request) for request in server.requests}
    said = Counter((one.response.text.replace("edited", "said"), len(one.response.calls)) for one in answered)
    assert said == Counter((answer.text, len(answer.calls)) for _, answer in answers)
    assert sum(one.usage.total_tokens for one in made) == (await chat.summary()).usage.total_tokens


@pytest.mark.parametrize("address", ["inline", None])
async def test_a_call_says_whose_it_was_and_can_be_paged(start, address):
    lead = Agent("lead", instructions="Lead.", workers=["judge"])
    play = script(lead=[call("assign_to_judge", task="Judge it"), "Done."], judge=[Verdict(text="Fine")])
    chat = (await start(lead, Agent("judge", output=Verdict), play=play, address=address)).conversation()
    reply = await chat.send("Go")
    first, judged, last = await chat.model_calls()
    (assignment,) = await chat.assignments()
    assert [(one.turn, one.assignment) for one in (first, judged)] == [
        (reply.id, None),
        (reply.id, assignment.id),
    ]
    assert first.tools[0].parameters["required"] == ["task"] and judged.output_schema["required"] == ["text"]
    assert last.items[-1].answers == first.response.calls[0].id and last.seconds > 0
    assert await chat.model_calls(start=1, limit=1) == (judged,)
    assert await (await chat.fork()).model_calls() == (first, judged, last)
    with pytest.raises(InvalidInput):
        await chat.model_calls(start=-1)


async def test_an_edit_changes_no_past_and_a_blocked_answer_is_not_kept(start):
    def block(ctx, text):
        raise Blocked("No.")

    await (
        (await start(Agent("desk", instructions="Old."), play=lambda _: "Hi.")).conversation("c").send("One")
    )
    chat = (await start(Agent("desk", instructions="New.", output_guardrails=[block]))).conversation("c")
    with pytest.raises(Blocked):
        await chat.send("Two")
    calls = await chat.model_calls()
    assert [(one.instructions, one.response and one.response.text) for one in calls] == [
        ("Old.", "Hi."),
        ("New.", None),
    ]


async def test_fixed_instructions_are_stored_once_and_no_key_or_erased_word_at_all(start, emulator, store):
    hosted = {
        "type": "mcp",
        "server_label": "shop",
        "server_url": "https://shop.example",
        "require_approval": "never",
        "authorization": "hosted-key",
    }
    model = emulator.model(headers={"x-key": "header-key"})
    fixed = Agent("desk", instructions="Fixed rules. " * 50, tools=[hosted], handoffs=["own"], replicas=2)
    own = Agent(
        "own", instructions=lambda ctx: f"{'Own rules. ' * 50} Customer {ctx.data['name']}, {ctx.turn}."
    )
    runtime = await start(
        fixed, own, model=model, play=lambda r: call("transfer_to_own") if r.tools else "Hi."
    )
    for id in ("a", "b", "b", "b"):
        await runtime.conversation(id).send("Hi", data={"name": f"Private-{id}"})
    assert [one.name for one in (await runtime.conversation("a").model_calls())[0].tools] == [
        "transfer_to_own",
        "mcp",
    ]
    await runtime.conversation("a").delete()
    with closing(sqlite3.connect(store)) as db:
        stored = b"".join(
            data for (data,) in db.execute("SELECT data FROM records UNION ALL SELECT data FROM setups")
        )
    assert (stored.count(b"Fixed rules."), stored.count(b"Own rules.")) == (50, 50)
    assert not any(word in stored for word in (b"hosted-key", b"header-key", b"Private-a"))
