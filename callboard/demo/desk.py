"""The demo's support desk, and the choice of a model to run it.

The prompts are short and blunt because a model of 350 million parameters has to follow them. It
notices a single word, so run the demo on it after any change to them or to the questions.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from callboard.messages.errors import CallboardError
from callboard.team.agent import Agent
from callboard.team.context import Context
from callboard.team.edges import Worker
from callboard.team.limits import Limits
from callboard.team.model import Model
from callboard.team.person import Person
from callboard.team.team import Team
from callboard.team.tools import tool

DEFAULT_MODEL = "gpt-5.4-mini"

QUESTIONS = (
    "Has my invoice 1042 been paid?",
    "Ask the auditor: was I charged twice for invoice 1042?",
)
"""Between them: a handoff, a tool, and an assignment that returns."""
FURTHER_QUESTIONS = ("Please refund 49 dollars on invoice 1042.", "Where is my parcel 7731?")
BACKGROUND_QUESTIONS = (
    QUESTIONS[1],
    "Please refund 49 dollars on invoice 1042.",
    "Has my invoice 1043 been paid?",
    "Please follow up with me in 3 seconds.",
    "Transfer me to a person on your staff.",
)
"""For the desk whose work outlives a turn."""

_INVOICES = {"1042": "Pro plan, $49, paid on 3 March", "1043": "Extra seats, $18, not paid yet"}
_PAYMENTS = {"1042": "charged twice, $49 at 09:14 and $49 at 09:15", "1043": "no payment so far"}
_PARCELS = {"7731": "in Lyon and arrives on Friday"}


def _look_up(kind: str, number: str, known: dict[str, str], verb: str = ":") -> str:
    digits = "".join(filter(str.isdigit, number))
    if digits not in known:
        return f"There is no {kind} {number}. This customer has: {', '.join(known)}."
    return f"{kind.capitalize()} {digits}{verb} {known[digits]}."


def look_up_invoice(invoice: str) -> str:
    """Look up an invoice's amount and whether it is paid."""
    return _look_up("invoice", invoice, _INVOICES)


def list_payments(invoice: str) -> str:
    """List the card payments for an invoice."""
    return _look_up("invoice", invoice, _PAYMENTS)


def track_parcel(parcel: str) -> str:
    """Find where a parcel is."""
    return _look_up("parcel", parcel, _PARCELS, " is")


@tool(approval=True)
def refund(ctx: Context, invoice: str, dollars: int) -> str:
    """Refund money to the customer."""
    ctx.data["refunded"] = ctx.data.get("refunded", 0) + dollars
    return f"Refunded ${dollars} on invoice {invoice}."


def follow_up(ctx: Context, seconds: int) -> str:
    """Come back to the customer after some seconds."""
    ctx.schedule("Ask the customer whether all is well now.", delay=seconds)
    return f"I will follow up in {seconds} seconds."


def desk_team(model: Model | str, *, background: bool = False) -> Team:
    """With `background`, audits and refunds hold up no turn, and billing can follow up and call on staff."""
    staff = (
        [Person("staff", description="A person, for hard cases.", handoffs=["billing"])] if background else []
    )
    return Team(
        Agent(
            "triage",
            description="Greets customers and routes them.",
            instructions="You route customers. Never answer yourself; always call exactly one tool. "
            "Invoices, payments and refunds go to billing. Parcels and deliveries go to shipping.",
            handoffs=["billing", "shipping"],
        ),
        Agent(
            "billing",
            description="Handles invoices, payments and refunds.",
            instructions="You are the billing agent. "
            "Use your tools, then tell the customer the result in one short sentence.",
            tools=[
                look_up_invoice,
                *([tool(refund, background=True), follow_up] if background else [refund]),
            ],
            handoffs=["shipping", *(person.name for person in staff)],
            workers=[Worker("auditor", background=background)],
        ),
        Agent(
            "shipping",
            description="Handles parcels and deliveries.",
            instructions="You are the shipping agent. Use your tools, then answer in one short sentence.",
            tools=[track_parcel],
            handoffs=["billing"],
        ),
        Agent(
            "auditor",
            description="Checks an invoice for double charges.",
            instructions="You are the auditor. Call list_payments, then report in one short sentence.",
            tools=[list_payments],
        ),
        *staff,
        name="demo",
        model=model,
        limits=Limits(model_calls=12, handoffs=3),
    )


@dataclass(frozen=True)
class Demo:
    team: Team
    note: str
    """Tells a person where the replies come from."""


@contextmanager
def open_demo(
    *, scripted: bool = False, local: bool = False, model: str | None = None, background: bool = False
) -> Iterator[Demo]:
    """The desk on the environment's endpoint if there is one, and otherwise on the local model."""
    base_url, key = (os.environ.get(name, "").strip() for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"))
    desk = partial(desk_team, background=background)
    if scripted:
        from callboard.demo.scripted import play
        from callboard.testing.emulator import Emulator

        with Emulator(play) as emulator:
            yield Demo(desk(emulator.model("scripted")), "The replies are scripted: no model is running.")
    elif not local and (base_url or key or model):
        # Every compatible server speaks Chat Completions, and only some the Responses API.
        chosen = Model(model or DEFAULT_MODEL, api="chat" if base_url else "responses")
        where = "OPENAI_BASE_URL" if base_url else "OpenAI"
        yield Demo(desk(chosen), f"The replies come from {chosen.name} at {where}.")
    else:
        from callboard.demo.llama import local_model

        with ExitStack() as running:
            try:
                chosen = running.enter_context(local_model())
            except CallboardError as error:
                raise CallboardError(
                    f"{error}\nOr set OPENAI_API_KEY, or run: callboard demo --scripted"
                ) from None
            yield Demo(desk(chosen), f"The replies come from {chosen.name}, a small model on this machine.")
