"""What one member's work produces reaches another only through the filters between them."""

import asyncio

import pytest
from helpers import asked, everything, until
from later_kit import at_rest

from callboard import Agent, Context, Handoff, Person, TurnFailed, Worker, filters, tool
from callboard.testing import assign, call, transfer

CARD = "4242424242424242"
NO_CARDS = filters.redact(r"\d{16}")


@pytest.fixture
def handed_off():
    return asyncio.Event()


@pytest.fixture
def triage(planner, handed_off):
    @tool(background=True)
    async def check() -> str:
        await handed_off.wait()
        return f"Ann's card {CARD} was charged twice."

    def remind(ctx: Context) -> str:
        return ctx.schedule(f"Ask Ann about card {CARD}.", delay=1)

    planner.replies["?audit"] = [f"Ann's card {CARD} is fine."]
    planner.plans |= {"tool": call("check"), "timer": call("remind"), "worker": assign("auditor", "?audit")}
    planner.plans |= {f"to {name}": transfer(name) for name in ("billing", "legal", "triage", "staff")}
    planner.plans |= {(name, f"to {name}"): "Here." for name in ("billing", "legal", "triage")}

    def make(*handoffs):
        first = Agent(
            "triage", tools=[check, remind], workers=[Worker("auditor", background=True)], handoffs=handoffs
        )
        return first, Agent("auditor")

    return make


def shown_to(emulator, agent):
    return "\n".join(map(everything, asked(emulator, agent)))


@pytest.mark.parametrize("source", ["tool", "timer", "worker"])
async def test_a_note_passes_the_filter_of_each_handoff_since(
    start, emulator, planner, triage, handed_off, source
):
    billing = Agent("billing", handoffs=[Handoff("legal", filter=filters.redact("Ann", "N."))])
    chat = (await start(*triage(Handoff("billing", filter=NO_CARDS)), billing, Agent("legal"))).conversation()
    for message in (source, "to billing", "to legal"):
        await chat.send(message)
    handed_off.set()
    planner.release("?audit")
    heard = (await at_rest(chat))[-1]
    assert "N." in heard and "card [redacted]" in heard
    assert CARD not in shown_to(emulator, "billing") + shown_to(emulator, "legal")


async def test_a_note_comes_whole_to_its_own_member_when_control_is_back(start, triage, handed_off):
    members = *triage(Handoff("billing", filter=NO_CARDS)), Agent("billing", handoffs=["triage"])
    chat = (await start(*members)).conversation()
    for message in ("tool", "to billing", "to triage"):
        await chat.send(message)
    handed_off.set()
    assert CARD in (await at_rest(chat))[-1]


def only_the_user(entries):
    return [entry for entry in entries if entry.role == "user"]


def breaks_on_notes(entries):
    assert entries[-1].role != "note"
    return entries


@pytest.mark.parametrize("filter", [only_the_user, breaks_on_notes])
async def test_a_note_that_does_not_pass_is_kept_for_its_own_member(
    start, emulator, triage, handed_off, filter
):
    members = *triage(Handoff("billing", filter=filter)), Agent("billing", handoffs=["triage"])
    chat = (await start(*members)).conversation()
    await chat.send("tool")
    await chat.send("to billing")
    handed_off.set()
    (work,) = await chat.assignments()
    if filter is only_the_user:
        assert (await chat.wait(work.id)).status == "cancelled"
    else:
        with pytest.raises(TurnFailed, match="breaks_on_notes"):
            await chat.wait(work.id)
    await chat.send("to triage")
    assert CARD in shown_to(emulator, "triage") and CARD not in shown_to(emulator, "billing")


async def test_a_person_reads_a_note_as_the_filter_left_it(start, triage, handed_off):
    chat = (await start(*triage(Handoff("staff", filter=NO_CARDS)), Person("staff"))).conversation()
    await chat.send("tool")
    (pending,) = (await chat.send("to staff")).pending
    handed_off.set()

    async def notes():
        return [entry.text for entry in await chat.transcript(pending=pending.id) if entry.role == "note"]

    (note,) = await until(notes)
    assert "card [redacted] was" in note


@pytest.mark.slow
async def test_a_forks_model_is_told_what_goes_on_in_the_original(start, emulator, triage):
    chat = (await start(*triage())).conversation()
    await chat.send("tool")
    await chat.send("timer")
    await (await chat.fork()).send("Any news?")
    work, timer = [text for text in emulator.requests[-1].texts() if "a copy of another" in text]
    assert "(check) goes on" in work and "do not start it again" in work and "scheduled" in timer
