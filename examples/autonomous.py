"""Agents that go on without the user: a writer revises for some rounds, and an editor has the last word.

OPENAI_API_KEY=... python examples/autonomous.py
"""

import os

from callboard import Agent, BlockingRuntime, Limits, Team

team = Team(
    Agent(
        "writer",
        description="Writes and revises the text.",
        instructions="Write one draft in each reply, better than the last. "
        "After your second draft, transfer to the editor.",
        handoffs=["editor"],
        rounds=4,
    ),
    Agent(
        "editor",
        description="Chooses and polishes the final text.",
        instructions="Give the best draft, polished, and nothing else. "
        "If none will do, transfer to the writer.",
        handoffs=["writer"],
    ),
    name="newsroom",
    model=os.environ.get("OPENAI_MODEL", "gpt-5.4-mini"),
    # Whatever the models do, the turn ends.
    limits=Limits(model_calls=15, handoffs=3),
)


def main(address: str | None = None) -> None:
    with BlockingRuntime(team, address=address) as runtime:
        for event in runtime.conversation().stream("Write a slogan for a bakery that opens at four."):
            if event.type == "message":
                print(f"{event.agent}: {event.text}")


if __name__ == "__main__":
    main()
