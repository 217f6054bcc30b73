"""Plays the model for the demo desk, by keywords. The tools, transfers and approvals are the real ones."""

import re

from callboard.testing.answers import Answer, Call, assign, call, transfer
from callboard.testing.request import Request, Seen

_PAUSE = 0.02
"""Seconds between deltas, so that a person can see the text stream."""

_TOPICS = {
    "person": r"person|human|\bstaff",
    "follow-up": r"follow.?up|remind",
    "refund": r"refund|money back|reimburse",
    "audit": r"audit|twice|double|duplicate",
    "parcel": r"parcel|package|deliver|shipping|shipment|track",
    "invoice": r"invoice|bill|\bpaid\b|\bpay|charge",
    "thanks": r"thank|\bbye|goodbye",
}
_OWNERS = {
    "refund": "billing",
    "audit": "billing",
    "invoice": "billing",
    "person": "billing",
    "follow-up": "billing",
    "parcel": "shipping",
}
_HELP = (
    "My replies are scripted, so I know only a few things. I can look up invoice 1042 or 1043, "
    "have one checked for a double charge, refund one, or find parcel 7731."
)


def play(request: Request) -> Answer | Call:
    reply = _report(request.results[-1]) if _has_news(request) else _respond(request)
    return Answer(reply, chunk_delay=_PAUSE) if isinstance(reply, str) else reply


def _has_news(request: Request) -> bool:
    return bool(request.results) and not (request.last.name or "").startswith("transfer_to")


def _respond(request: Request) -> str | Call:
    # After a handoff, Callboard's own cue may follow the customer's words.
    said = [text for text in request.texts("user") if not text.startswith(f"You are {request.agent}.")]
    if request.agent == "auditor":
        return call("list_payments", invoice=_number("invoice", said) or "1042")
    latest = said[-1] if said else ""
    if latest.startswith("[Note from"):
        return _tell_of(latest)
    if request.agent == "billing" and _is_handed_back(request):
        return "I am back. Is there anything else?"
    topic = next((name for name, words in _TOPICS.items() if re.search(words, latest, re.IGNORECASE)), None)
    if topic is None or topic == "thanks":
        return "You are welcome." if topic else _HELP
    if _OWNERS[topic] != request.agent:
        return transfer(_OWNERS[topic])
    if topic in ("person", "follow-up") and "follow_up" not in request.tools:
        return "For that, start the demo with --background."
    if topic == "person":
        return transfer("staff")
    if topic == "follow-up":
        seconds = re.search(r"(\d{1,6}) second", latest)
        return call("follow_up", seconds=int(seconds[1]) if seconds else 5)
    if topic == "parcel":
        return call("track_parcel", parcel=_number("parcel", said) or "7731")
    invoice = _number("invoice", said) or "1042"
    if topic == "audit":
        return assign("auditor", f"Check invoice {invoice} for a double charge.")
    if topic == "refund":
        amount = re.search(r"\$(\d{1,6})|(\d{1,6}) dollars?", latest)
        return call("refund", invoice=invoice, dollars=int(amount[1] or amount[2]) if amount else 49)
    return call("look_up_invoice", invoice=invoice)


def _is_handed_back(request: Request) -> bool:
    """Callboard's cue ends the request, and billing's last call was its transfer to staff."""
    calls = [seen.name for seen in request.seen if seen.kind == "call"]
    return (
        calls[-1:] == ["transfer_to_staff"]
        and request.last.kind == "user"
        and request.last.text.startswith("You are")
    )


def _number(kind: str, said: list[str]) -> str | None:
    """The number that the customer last gave for this kind of thing."""
    found = re.findall(rf"{kind}\W+(?:number\W+)?(\d+)", "\n".join(said), re.IGNORECASE)
    return found[-1] if found else None


def _tell_of(note: str) -> str:
    if "The background" not in note:
        return "I said that I would come back to you. Is all well now?"
    name = "refund" if "call to refund" in note else "assign_to_auditor"
    return _report(Seen("result", note.partition(": ")[2], name))


def _report(result: Seen) -> str:
    if "in the background" in result.text:
        what = "asked our staff to approve the refund" if result.name == "refund" else "asked the auditor"
        return f"I have {what}, and will come back to you."
    if result.name == "refund":
        if "Refunded" not in result.text:
            return "The refund was not approved, so no money has moved."
        return f"{result.text[result.text.index('Refunded') :]} It reaches your card within five days."
    if result.name == "assign_to_auditor":
        offer = (
            " Shall I refund one of the payments? Just ask for a refund." if "twice" in result.text else ""
        )
        return f"The auditor has checked. {result.text}{offer}"
    return result.text
