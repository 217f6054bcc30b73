"""A real server on loopback, and a small team for it."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import httpx2
from openai import AsyncOpenAI

from callboard import Agent, Runtime, tool
from callboard.server import Access
from callboard.server.access import is_guarded
from callboard.server.http_server import Server, listen, url_of
from callboard.testing import assign, call, transfer

STAFF = "staff-token-for-tests"
CLIENT = "client-token-for-tests"
OTHER_CLIENT = "other-client-token-for-tests"


def with_tokens(**options):
    return Access(staff_token=STAFF, client_tokens=[CLIENT, OTHER_CLIENT], **options)


def bearer(token):
    return {"authorization": f"Bearer {token}"} if token else {}


@dataclass
class Served:
    url: str
    runtime: Runtime
    http: httpx2.AsyncClient

    def openai(self, token=STAFF):
        return AsyncOpenAI(base_url=f"{self.url}/v1", api_key=token, http_client=self.http)

    async def get(self, path, token=None, **options):
        return await self.http.get(path, headers=bearer(token), **options)

    async def post(self, path, token=None, **body):
        return await self.http.post(path, headers=bearer(token), json=body or None)

    async def new_chat(self, token=None):
        return "/api/conversations/" + (await self.post("/api/conversations", token)).json()["id"]


@asynccontextmanager
async def serving(runtime, access=None, port=0):
    """If `access` has no token, the server gets the staff's, and `http` sends it with every request."""
    access, token = access or Access(), None
    if not is_guarded(access):
        access, token = replace(access, staff_token=STAFF), STAFF
    with listen("127.0.0.1", port, access) as listener:
        server, url = Server(runtime, access, drain=0), url_of(listener)
        running = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx2.AsyncClient(
                base_url=url, headers=bearer(token), timeout=60, trust_env=False, verify=False
            ) as http:
                yield Served(url, runtime, http)
        finally:
            server.stop()
            await running


def events_in(response):
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: ")]


def types(events):
    """With each run of equal types given once."""
    kinds = [event["type"] for event in events]
    return [kind for n, kind in enumerate(kinds) if kinds[n - 1 : n] != [kind]]


class Desk:
    """Triage hands everything to billing, whose model does what the user's last word says."""

    def __init__(self):
        self.ran = []
        self.gate = threading.Event()

        def look_up(order: str) -> str:
            """Look up an order."""
            return "internal ledger row"

        async def dawdle() -> str:
            """Wait for the test."""
            self.ran.append("dawdle")
            while not self.gate.is_set():
                await asyncio.sleep(0.01)
            return "woke"

        @tool(approval=True)
        def refund(cents: int) -> str:
            """Refund."""
            self.ran.append(f"refund {cents}")
            return "refunded"

        @tool(approval=True, approver="user")
        def subscribe(plan: str) -> str:
            """Subscribe."""
            self.ran.append(f"subscribe {plan}")
            return "subscribed"

        self.agents = (
            Agent("triage", handoffs=["billing"]),
            Agent("billing", tools=[look_up, dawdle, refund, subscribe], workers=["auditor"]),
            Agent("auditor", tools=[look_up, refund, dawdle]),
        )

    def play(self, request):
        if request.agent == "triage":
            return transfer("billing")
        if request.results:
            return f"{request.agent} got {request.last.text}"
        said = [text for text in request.texts("user") if "You are billing" not in text][-1]
        if request.agent == "billing" and said.startswith("audit"):
            return assign("auditor", f"Please do: {said.split()[-1]}")
        calls = {
            "lookup": call("look_up", order="7"),
            "dawdle": call("dawdle"),
            "refund": call("refund", cents=500),
            "subscribe": call("subscribe", plan="pro"),
        }
        if request.agent == "auditor":
            return next(made for word, made in calls.items() if f"Please do: {word}" in said)
        return calls.get(said, f"You said {said}")
