"""What every system is asked to do, and how its answers are checked. Imports nothing of any system."""

import re
import time

SPECIALISTS = ("billing", "shipping")
DELTAS = 60
TOKEN_SECONDS = 0.02
"""The pause before each token of the lifelike model."""

_POLICY = "".join(
    f'Rule {number}: if the customer says "case {number}", look the order up and explain what happens next.\n'
    for number in range(65)
)
"""6 kB."""
_STAMP = re.compile(r"<(\d{12})> ")


def instructions(agent: str) -> str:
    role = f"You are AGENT_{agent}. Help the customer, and pass them on if the topic is another agent's."
    return f"{role}\n{_POLICY}"


def others(agent: str) -> list[str]:
    return [name for name in SPECIALISTS if name != agent]


def question(conversation: int, turn: int) -> str:
    """Turns alternate between the specialists, so each begins with a handoff."""
    return f"QUESTION {conversation}-{turn} for {SPECIALISTS[turn % 2]}: where does my order stand?"


async def lookup(order: str) -> str:
    """Look up an order."""
    return f"RESULT {order} is on its way"


def stamp() -> bytes:
    """The time on a clock that all processes share. Each token says so when it was sent."""
    return b"%012d" % (time.monotonic() * 10_000)


def words(order: str, questions_seen: int | str) -> list[str]:
    return [f"<@NOW> {order} {questions_seen} ", *["<@NOW> "] * (DELTAS - 1)]


def sent_at(text: str) -> list[float]:
    return [int(digits) / 10_000 for digits in _STAMP.findall(text)]


def check(conversation: int, turn: int, streamed: str) -> None:
    """The answer shows that the tool ran, that the model saw every question, and that no token is lost."""
    expected, stamps = "".join(words(f"{conversation}-{turn}", turn + 1)), _STAMP.findall(streamed)
    if _STAMP.sub("<@NOW> ", streamed) != expected or stamps != sorted(stamps):
        raise AssertionError(f"Conversation {conversation}, turn {turn}: got {streamed!r}")
