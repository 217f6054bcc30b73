"""Nothing that a model says or a server answers may keep the next message from being answered."""

import random
from contextlib import suppress

import pytest
from helpers import everything, slow
from pydantic import BaseModel

from callboard import Agent, Retries, TurnFailed
from callboard.testing import Answer, Call, Emulator, faults

WINDOW = 4_000
NAMES = ["lookup", "dump", "transfer_to_a", "transfer_to_b", "assign_to_w"] * 2
NAMES += ["multi_tool_use.parallel", "look up", "", "查找", "x" * 300, "\ud83d", "a\nb"]
ARGUMENTS = ["{}", '{"task": "Check"}'] * 3
ARGUMENTS += ["", " ", "{", "[]", "null", '"{}"', '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud83d"}', "{}{}"]
ARGUMENTS += ['{"a":' * 400 + "1" + "}" * 400, "[" * 5_000, f'{{"a": {"9" * 5_000}}}', '{"a": "\x00"}']
IDS = [None] * 6 + ["", "twin", "twin", "functions.lookup:0", "y" * 100, "\udc00", "a\nb"]
TEXTS = ["Fine.", '{"cents": 1}', "", " \n", "\x00", "\ud83d", "<think>", "<think>a</think>", "word " * 4_000]
# The server refuses each, in words that nobody knows, for as long as it is in the request.
POISONS = {"poison-400": 400, "poison-422": 422, "poison-500": 500}
HOSTED = [
    "web_search_call",
    {"type": "computer_call", "call_id": "call_c"},
    {"type": "mcp_approval_request"},
    {"type": "never_heard_of", "text": "\udc00"},
]


class Verdict(BaseModel):
    cents: int


def lookup() -> str:
    return ""


def dump() -> str:
    return "line\n" * 20_000


def odd_answer(dice):
    calls = [
        Call(dice.choice(NAMES), dice.choice(ARGUMENTS), dice.choice(IDS)) for _ in range(dice.randrange(4))
    ]
    hosted = dice.sample(HOSTED, dice.choice([0, 0, 1, 2]))
    return Answer(
        dice.choice([*TEXTS, *POISONS, "forbidden"]),
        calls=calls,
        reasoning=dice.choice([None, None, "", "Hmm.", "\ud83d"]),
        commentary=dice.choice(["", "", "", *TEXTS]),
        phase=dice.choice([None, "commentary", "final_answer", "never_heard_of"]),
        hosted=hosted,
        paused="web_search_call" in hosted and dice.random() < 0.5,
    )


def odd_reply(dice):
    answer = odd_answer(dice)
    if dice.random() < 0.7:
        return answer
    return dice.choice(
        [
            faults.incomplete(
                answer, reason=dice.choice(["max_output_tokens", "content_filter", "who_knows"])
            ),
            faults.truncate(answer, keep=True),
            faults.error_event(answer, code=dice.choice(["server_error", "invalid_prompt", "who_knows"])),
            faults.HttpError(dice.choice([400, 401, 404, 413, 418, 429, 500, 529]), dice.choice(TEXTS)),
            faults.HttpError(400, "Bad image.", "invalid_image"),
            *(faults.refusal(), faults.empty(), faults.quota(), faults.content_filter()),
            *(faults.context_overflow(), faults.malformed_call()),
        ]
    )


def lasting_objection(request):
    seen = everything(request)
    if "forbidden" in seen:
        return faults.content_filter()
    if any(one.kind == "hosted" and one.name != "web_search_call" for one in request.seen):
        return faults.HttpError(400, "No tool output found for computer call call_c.")
    return next((faults.HttpError(status, "Nein.") for word, status in POISONS.items() if word in seen), None)


@pytest.mark.parametrize("seed", [0, 1, *slow(*range(2, 12))])
@pytest.mark.slow
async def test_after_any_turn_a_sane_model_gets_to_answer(start, mode, seed):
    dice, odd_replies, failures = random.Random(seed), 0, 0

    async def play(request):
        nonlocal odd_replies
        if objection := lasting_objection(request):
            return objection
        odd_replies -= 1
        return odd_reply(dice) if odd_replies >= 0 else Verdict(cents=42)

    with Emulator(play, context_window=WINDOW) as server:
        retries, window = Retries(attempts=2, first_wait=0), dice.choice([None, WINDOW])
        runtime = await start(
            Agent("a", tools=[lookup, dump], handoffs=["b"], workers=["w"]),
            Agent("b", tools=[lookup, dump], handoffs=["a"], output=Verdict),
            Agent("w", tools=[lookup, dump]),
            model=server.model(retries=retries, context_window=window, **mode),
        )
        chat = runtime.conversation()

        async def is_answered(text):
            with suppress(TurnFailed):
                return (await chat.send(text)).status == "done"

        for turn in range(12):
            odd_replies = dice.randint(1, 4)
            has_failed = not await is_answered(f"Odd {turn}")
            odd_replies = 0
            # What an answered turn leaves behind may fail the next one. After a failure, none may.
            if has_failed or not await is_answered(f"Sane {turn}"):
                failures += 1
                assert (await chat.send(f"After {turn}")).text == '{"cents": 42}'
    assert failures
    # The last two come from the server's own odd values, which are sent back once.
    broken = {refusal.rule: refusal.error for refusal in server.refusals}
    assert broken.keys() <= {"context_overflow", "unknown_phase", "foreign_thinking"}, broken
