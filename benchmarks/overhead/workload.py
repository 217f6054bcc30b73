"""What every system is asked to do, and how its answers are checked. Imports nothing of any system."""

SPECIALISTS = ("billing", "shipping")
DELTAS = 60


def instructions(agent: str) -> str:
    return f"You are AGENT_{agent}. Help the customer, and pass them on if the topic is another agent's."


def others(agent: str) -> list[str]:
    return [name for name in SPECIALISTS if name != agent]


def question(conversation: int, turn: int) -> str:
    """Turns alternate between the specialists, so each begins with a handoff."""
    return f"QUESTION {conversation}-{turn} for {SPECIALISTS[turn % 2]}: where does my order stand?"


async def lookup(order: str) -> str:
    """Look up an order."""
    return f"RESULT {order} is on its way"


def words(order: str, questions_seen: int) -> list[str]:
    return [f"{order} ", f"{questions_seen} ", *(f"word{number} " for number in range(DELTAS - 3)), "end"]


def check(conversation: int, turn: int, streamed: str) -> None:
    """The answer shows that the tool ran, and that the model saw every question so far."""
    expected = "".join(words(f"{conversation}-{turn}", turn + 1))
    if streamed != expected:
        raise AssertionError(f"Conversation {conversation}, turn {turn}: got {streamed!r}")
