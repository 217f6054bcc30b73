"""The part of the chaos run in which a lead and staff talk with a worker that has large results.

Both models go by what they are shown alone, so a kill changes nothing in what they do next.
"""

import json
import re

from callboard import Agent, Event, Tool, Worker, tool
from callboard.testing import Answer, Emulator, Request, assign, call

TELL = "mark-tell"

_FROM_THE_LEAD = {"": "mark-correction", " asks: ": "mark-answer", " is done: ": "mark-follow-up"}
"""Each is sent once, when a note has those words."""
_STEPS = 9
_NEEDLE = "the-failing-test"


@tool(on_crash="retry")
def run_tests(step: int) -> str:
    """The first log is stored in parts, and the others fill the window until it is cleared."""
    return f"{'.' * 600_000}{_NEEDLE}{'.' * 600_000}" if step == 1 else "." * 3_900


def agents(emulator: Emulator, charge: Tool) -> list[Agent]:
    return [
        Agent("lead", workers=[Worker("coder", background=True, supervise=True)]),
        Agent("coder", tools=[charge, run_tests], model=emulator.model(context_window=8_000)),
    ]


def play_lead(request: Request) -> Answer:
    calls, notes = " ".join(request.texts("call")), request.texts("user")[1:]
    if not calls:
        return Answer(calls=[assign("coder", "mark-task")], delay=0.05)
    for words, mark in _FROM_THE_LEAD.items():
        if words in " ".join(notes) and mark not in calls:
            return Answer(calls=[call("message_worker", worker="coder-1", text=mark)], delay=0.05)
    return Answer(notes[-1] if notes else "On it.")


def play_coder(request: Request) -> Answer:
    made = [json.loads(text) for text in request.texts("call")]
    step = max((arguments.get("step", 0) for arguments in made), default=0)
    results = request.texts("result")
    if not made:
        wanted = call("charge")
    elif step < _STEPS:
        wanted = call("run_tests", step=step + 1)
    elif not any(text.startswith("mark-") for text in results):
        wanted = call("ask_assigner", question="May I?")
    elif not any("find" in arguments for arguments in made):
        wanted = call("read_result", id="result-1", find=_NEEDLE)
    else:  # Says what it has been shown, for the audit. In capitals, since its answer comes back to it.
        shown = [text for text in request.texts("user") if text.startswith("[Note from")] + results
        found = re.findall(rf"mark-[\w-]+|{_NEEDLE}", " ".join(shown))
        return Answer(" ".join(found).upper(), delay=0.05)
    return Answer(calls=[wanted], delay=0.02)


def messages_lost_or_repeated(events: list[Event], *, was_told: bool) -> int:
    """By the worker's last answer, which the lead repeats."""
    seen = events[-1].reply.text.lower().split() if events[-1].reply else []
    owed = dict.fromkeys(("mark-task", *_FROM_THE_LEAD.values()), 1) | {TELL: int(was_told)}
    return sum(seen.count(mark) != times for mark, times in owed.items())


def results_lost(events: list[Event]) -> int:
    """Whether the large result could no longer be searched, once it had been cleared."""
    is_cleared = any(event.outcome == "cleared" for event in events)
    return not (is_cleared and events[-1].reply and _NEEDLE.upper() in events[-1].reply.text)
