"""Two agents on the tools of one MCP server: one may only read, and the other needs approval to erase.

pip install ".[mcp]"
OPENAI_API_KEY=... python examples/mcp_team.py
callboard chat examples/mcp_team.py
"""

import os
import sys
from pathlib import Path

from callboard import Agent, MCPServer, Team

NOTEBOOK = [sys.executable, str(Path(__file__).with_name("notebook_server.py"))]

team = Team(
    Agent(
        "librarian",
        instructions="Answer from the notes. For any change to them, transfer to the scribe.",
        tools=[MCPServer(NOTEBOOK, tools=["read_notes"])],
        handoffs=["scribe"],
    ),
    Agent(
        "scribe",
        description="Writes and erases notes.",
        instructions="Change the notes as the user asks, and say what you did.",
        tools=[MCPServer(NOTEBOOK, per_tool={"erase_note": {"approval": True}})],
        handoffs=["librarian"],
    ),
    name="notebook",
    model=os.environ.get("OPENAI_MODEL", "gpt-5.4-mini"),
)


def main(address: str | None = None) -> None:
    print(team.run("Note that the boiler is serviced on 3 May.", address=address).text)
    print(team.run("When is the boiler serviced?", address=address).text)


if __name__ == "__main__":
    main()
