"""One agent serves several companies from FastAPI, each with its own key, tools and quota. Needs no key.

pip install ".[server]"
python examples/tenants.py
"""

import asyncio
import socket
import tempfile
from contextlib import asynccontextmanager
from typing import Annotated

import httpx2
import uvicorn
from fastapi import FastAPI, Header, HTTPException

from callboard import Agent, Context, LimitReached, Model, Price, Quota, Runtime, Schedules, Team, tool
from callboard.testing import Emulator, Request, call

# Your own database would have these, so that a new company needs no deploy.
ACCOUNTS = {
    "acme": {"key": "key-of-acme", "plan": "pro", "dollars": 50},
    "bolt": {"key": "key-of-bolt", "plan": "free", "dollars": 0.000_01},
}
SIGN_INS = {"token-of-ann": ("acme", "ann"), "token-of-bob": ("bolt", "bob")}


@tool(when=lambda ctx: ACCOUNTS[ctx.tenant]["plan"] == "pro")
def export_report(ctx: Context) -> str:
    """Export this month's report."""
    return f"Exported the report of {ctx.tenant}."


def team_at(base_url: str | None) -> Team:
    def model_for(ctx: Context) -> Model:
        key = ACCOUNTS[ctx.tenant]["key"]
        return Model("gpt-5.4-mini", base_url=base_url, api_key=key, price=Price(0.25, 2.00))

    return Team(Agent("assistant", tools=[export_report, Schedules()]), name="tenants", model=model_for)


team = team_at(None)


def app_for(runtime: Runtime) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI):
        async with runtime:
            for tenant, account in ACCOUNTS.items():
                await runtime.set_quota(tenant, Quota(cost=account["dollars"], concurrent=20))
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/chat")
    async def chat(text: str, authorization: Annotated[str, Header()]) -> str:
        if not (user := SIGN_INS.get(authorization.removeprefix("Bearer "))):
            raise HTTPException(401)
        tenant, owner = user
        try:
            return (
                await runtime.conversation(f"{tenant}/{owner}", owner=owner, tenant=tenant).send(text)
            ).text
        except LimitReached:
            raise HTTPException(402, "Your company has used up its quota.") from None

    return app


def play(request: Request) -> object:
    """Stands in for the vendor."""
    if request.results:
        return request.last.text
    if "Monday" in request.last.text:
        return call("set_schedule", text="Export the report.", cron="0 9 * * MON", tz="Europe/Berlin")
    return call("export_report") if "export_report" in request.tools else "Reports are not in your plan."


async def main(address: str | None = None) -> None:
    with (
        Emulator(play) as vendor,
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        runtime = Runtime(team_at(vendor.base_url), address=address, store=f"{folder}/tenants.db")
        server = uvicorn.Server(uvicorn.Config(app_for(runtime), log_level="warning"))
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/chat"
        async with httpx2.AsyncClient(timeout=120, trust_env=False) as client:
            for name, text in (
                ("ann", "Export the report."),
                ("bob", "Export the report."),
                ("bob", "Please?"),
                ("ann", "Do that every Monday at nine."),
            ):
                headers = {"authorization": f"Bearer token-of-{name}"}
                answer = await client.post(url, params={"text": text}, headers=headers)
                print(f"{name}: {text}\n  {answer.status_code} {answer.text}")
        print(
            "Keys that the vendor saw:",
            *dict.fromkeys(one.headers["authorization"][7:] for one in vendor.requests),
        )
        for use in await runtime.quotas():
            print(f"{use.tenant} has spent ${use.spent:f} of ${use.quota.cost:f}.")
        server.should_exit = True
        await serving


if __name__ == "__main__":
    asyncio.run(main())
