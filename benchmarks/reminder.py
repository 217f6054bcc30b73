"""Which words make an agent get on with its job after a transfer? Measured on the local model.

    PATH="$(.ci/llama):$PATH" python benchmarks/reminder.py [reminders] [tasks] [confirm]

A handoff scores when the receiver calls its own tool; otherwise it hands the user back or only talks.
A task scores when the worker looks up the one invoice that it was asked about. The messages and their
expected outcomes are model-labelled. One small model, few messages: a difference of one or two is noise.
"""

import asyncio
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import Mock

import openai

from callboard.demo.llama import local_model
from callboard.messages.transcript import Entry
from callboard.models.client import ModelClient
from callboard.models.view import (
    FunctionCall,
    ModelError,
    Output,
    Prompt,
    Reminder,
    Result,
    ToolSpec,
    ViewItem,
)
from callboard.team.model import Model

Json = dict[str, Any]

REMINDERS = {
    "notice": "The conversation was transferred from {sender} to {receiver}.",
    "continue": "You are {receiver}. Continue helping the user.",
    "take over": "{sender} handed this conversation to you, {receiver}. Take over from here.",
    "act": "The transfer is complete. You are {receiver}. Handle the user's latest request now, "
    "using your tools if needed.",
    "stay": "You are {receiver}, and {sender} has transferred the user to you. Do not transfer back. "
    "Handle the user's request yourself, using your tools.",
}
WINNER = "continue"

TASKS = {
    "bare": "{task}",
    "labelled": "Your task: {task}",
    "framed": "The conversation above is background. Do only this task, and reply with the result:\n{task}",
}

QUESTIONS = (
    "Has invoice 1041 been paid?",
    "I was charged twice on invoice 2210.",
    "How much do I owe on invoice 3307?",
    "When is invoice 4128 due?",
    "Invoice 5512 looks too high to me.",
    "Can you check the status of invoice 6093?",
    "Did my payment for invoice 7450 go through?",
    "What is the total of invoice 8176?",
    "I got a reminder for invoice 9034, but I already paid.",
    "Which card was used for invoice 1187?",
    "Why is there a late fee on invoice 2765?",
    "Please look up invoice 3921 for me.",
)
# Not used in choosing the winner.
FRESH_QUESTIONS = (
    "Is invoice 5230 still open?",
    "My bank says that invoice 6614 bounced.",
    "What was I billed for on invoice 7082?",
    "I need the amount of invoice 8845.",
    "Was tax included in invoice 9376?",
    "Something is wrong with invoice 1593.",
)
ANNOUNCEMENTS = (
    "Transferring you to billing…",
    "Let me pass you to our billing team, who can help with that.",
    "I can't see invoices myself. One moment, I'll connect you with billing.",
)

BILLING = "You are the billing agent. Answer questions about invoices. Look an invoice up before you answer."
AUDITOR = "You are the auditor. Look up the invoice that you are asked about and report on it."

# Enough for a sentence before a call. A reply that has called nothing by then counts as talk.
PATIENCE_TOKENS = 24


def function(name: str, description: str, *arguments: str) -> Json:
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"name": name, "description": description, "parameters": parameters}


LOOK_UP = function("look_up_invoice", "Look up an invoice by its number.", "invoice")
BILLING_TOOLS = (
    LOOK_UP,
    function("transfer_to_triage", "Hand the conversation to triage. Routes the customer."),
    function("transfer_to_shipping", "Hand the conversation to shipping. Tracks parcels."),
)


def said(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def handoffs(questions: Sequence[str]) -> Iterator[tuple[str, str, list[Json]]]:
    """The situation, the sender and billing's view, in each way that a view can need a reminder."""
    for number, question in enumerate(questions):
        announcement = said("assistant", ANNOUNCEMENTS[number % len(ANNOUNCEMENTS)])
        yield "announced", "triage", [said("user", question), announcement]
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "transfer_to_shipping", "arguments": "{}"},
    }
    for number, question in enumerate(questions):
        there_and_back = [
            said("user", f"Where is my parcel? Also: {question}"),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1", "content": "Transferred to shipping."},
        ]
        if number % 2:
            answer = said("assistant", "Your parcel arrives on Friday. Transferring you to billing…")
            yield "back, after text", "shipping", [*there_and_back, answer]
        else:
            yield "back, silently", "shipping", there_and_back


def assignments() -> Iterator[tuple[list[Json], str, str]]:
    """A transcript that mentions two invoices, a task about one of them, and that one's number."""
    for number, question in enumerate(QUESTIONS):
        invoice = str(4400 + 37 * number)
        transcript = [said("user", f"{question} Last month's was invoice {invoice}.")]
        if number % 2:
            transcript.append(said("assistant", "I'll have our auditor check both."))
        task = ("Check invoice {}.", "Was invoice {} paid?", "Find any errors in invoice {}.")[number % 3]
        yield transcript, task.format(invoice), invoice


def ask(
    client: openai.OpenAI, instructions: str, view: list[Json], tools: Sequence[Json], **more: Any
) -> Any:
    request: Json = {
        "messages": [said("system", instructions), *view],
        "tools": [{"type": "function", "function": tool} for tool in tools],
    }
    return client.chat.completions.create(model="local", temperature=0, **request, **more)


def first_move(client: openai.OpenAI, view: list[Json]) -> str:
    """Stops reading as soon as a tool is named, to save time."""
    with ask(client, BILLING, view, BILLING_TOOLS, max_tokens=PATIENCE_TOKENS, stream=True) as chunks:
        for chunk in chunks:
            for call in chunk.choices[0].delta.tool_calls or ():
                return outcome(call.function.name)
    return outcome(None)


def outcome(tool: str | None) -> str:
    if tool is None:
        return "talked"
    return "own tool" if tool == LOOK_UP["name"] else "bounced"


def compare_cues(client: openai.OpenAI) -> None:
    """Speaks to the server directly, since Callboard's own client sends a reminder in one role only."""
    scores: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for situation, sender, view in handoffs(QUESTIONS):
        scores["no reminder"][situation][first_move(client, view)] += 1
        for role in ("user", "system"):  # llama.cpp turns developer into system.
            for name, wording in REMINDERS.items():
                reminder = said(role, wording.format(sender=sender, receiver="billing"))
                scores[f"{name}, as {role}"][situation][first_move(client, [*view, reminder])] += 1
    print_table(scores)


def compare_tasks(client: openai.OpenAI) -> None:
    scores: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for transcript, task, invoice in assignments():
        for name, wording in TASKS.items():
            note = said("user", f"[Note from billing]\n{wording.format(task=task)}")
            reply = ask(client, AUDITOR, [*transcript, note], [LOOK_UP], max_tokens=64)
            calls = reply.choices[0].message.tool_calls or ()
            on_task = len(calls) == 1 and invoice in calls[0].function.arguments
            scores[name]["on task"]["own tool" if on_task else "strayed" if calls else "talked"] += 1
    print_table(scores)


async def confirm(model: Model) -> None:
    """The winner as a system message, on fresh questions, through Callboard's own client and both APIs."""
    scores: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    tools = [ToolSpec(**tool) for tool in BILLING_TOOLS]
    async with AsyncExitStack() as stack:
        client = ModelClient()
        stack.push_async_callback(client.close)
        for situation, sender, view in handoffs(FRESH_QUESTIONS):
            reminder = Reminder(text=REMINDERS[WINNER].format(sender=sender, receiver="billing"))
            prompt = Prompt("billing", BILLING, [*map(view_item, view), reminder], tools)
            for api, cap in (("chat", "max_tokens"), ("responses", "max_output_tokens")):
                brief = replace(model, api=api, settings={"temperature": 0, cap: 64})
                try:
                    calls = (await client.complete(brief, prompt, Mock())).output.calls
                    move = outcome(calls[0].name if calls else None)
                except ModelError as error:
                    move = f"failed ({error})"
                scores[f"{WINNER}, as system, on {api}"][situation][move] += 1
    print_table(scores)


def view_item(message: Json) -> ViewItem:
    match message:
        case {"tool_calls": [call]}:
            return Output(calls=(FunctionCall(id=call["id"], **call["function"]),))
        case {"tool_call_id": call_id}:
            return Result(call=call_id, text=message["content"])
        case _:
            return Entry(role=message["role"], text=message["content"])


def print_table(scores: dict[str, dict[str, Counter[str]]]) -> None:
    columns = list(next(iter(scores.values())))
    print("| Wording |", " | ".join(columns), "| Misses |")
    print("|---" * (len(columns) + 2) + "|")
    for name, row in scores.items():
        hits = (f"{row[column]['own tool']}/{row[column].total()}" for column in columns)
        total = sum(row.values(), Counter[str]())
        misses = ", ".join(f"{count} {miss}" for miss, count in sorted(total.items()) if miss != "own tool")
        print(f"| {name} |", " | ".join(hits), f"| {misses} |")


def main(parts: Sequence[str]) -> None:
    with local_model() as model, openai.OpenAI(base_url=model.base_url, api_key="unused") as client:
        measurements = {
            "reminders": lambda: compare_cues(client),
            "tasks": lambda: compare_tasks(client),
            "confirm": lambda: asyncio.run(confirm(model)),
        }
        for part in parts:
            started = time.monotonic()
            measurements[part]()
            print(f"\n{part}: {time.monotonic() - started:.0f} s\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ("reminders", "tasks", "confirm"))
