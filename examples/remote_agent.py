"""One team is served over A2A, and another uses it as a worker and answers its question. Needs no key.

pip install ".[a2a,server]"
python examples/remote_agent.py
"""

import asyncio
import os
import secrets
import socket
import tempfile

import uvicorn
from offline import with_any_model

from callboard import Agent, Remote, Runtime, Team, Worker, tool
from callboard.server import Access, create_app
from callboard.testing import Request, assign, call

MODEL = os.environ.get("OPENAI_MODEL", "gpt-5.4-mini")


@tool(approval=True, approver="user")  # Over A2A, this becomes a question to the caller.
def book(city: str, euros: int) -> str:
    """Book a train."""
    return f"Booked: {city}, for {euros} euros, seat 12A."


team = Team(
    Agent("agency", description="Books trains.", instructions="Every train costs 80 euros.", tools=[book]),
    name="agency",
    model=MODEL,
)


def office(url: str) -> Team:
    """It knows the agency only by its address. Any A2A agent could be there."""
    assistant = Agent(
        "assistant",
        instructions="Have the agency book trips. If it asks, answer yes for up to 100 euros.",
        workers=[Worker("travel", supervise=True)],
    )
    travel = Remote("travel", url, description="Books trains.", token_env="AGENCY_TOKEN")
    return Team(assistant, travel, model=MODEL)


def play(request: Request) -> object:
    if request.agent == "agency":
        return request.last.text if request.results else call("book", city="Lyon", euros=80)
    if not request.results:
        return assign("travel", "Book a train to Lyon.")
    if "May I" in request.last.text:
        return call("message_worker", worker="travel-1", text="yes")
    return "Your train to Lyon is booked, in seat 12A."


async def main(address: str | None = "inline") -> None:
    token = os.environ["AGENCY_TOKEN"] = secrets.token_hex(16)
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
        with_any_model(team, play) as agency,
    ):
        customer = office(f"http://127.0.0.1:{listener.getsockname()[1]}").with_model(agency.model)
        async with (
            Runtime(agency, address=address, store=f"{folder}/agency.db") as served,
            Runtime(customer, address=address, store=f"{folder}/office.db") as runtime,
        ):
            app = create_app(served, Access(client_tokens=[token]))  # What `callboard serve` runs.
            server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
            serving = asyncio.create_task(server.serve([listener]))
            try:
                async for event in runtime.conversation().stream("I need to be in Lyon tomorrow."):
                    if event.type in ("assignment", "return"):
                        print(f"{event.agent} -> {event.target}: {event.text}")
                    elif event.reply:
                        print(f"{event.agent}: {event.reply.text}")
            finally:
                server.should_exit = True
                await serving


if __name__ == "__main__":
    asyncio.run(main())
