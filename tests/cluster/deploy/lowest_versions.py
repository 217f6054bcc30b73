"""What `.ci/lowest` runs, in an environment that has the lowest versions that Callboard allows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from callboard import Agent, ClusterError, MCPServer, Remote, Runtime, Team
from callboard.cli.main import app
from callboard.testing import call

TESTS = Path(__file__).parents[2]


def look_up(order: int) -> str:
    return f"order {order} is paid"


def play(request):
    return request.last.text if request.results else call("look_up", order=7)


async def check_turn(runtime):
    assert (await runtime.conversation("case").send("Is my parcel paid?")).text == "order 7 is paid"
    assert [found.id for found in await runtime.conversations(search="parcel")] == ["case"]
    await runtime.conversation("case").delete()


@pytest.mark.parametrize("command", ["", *get_command(app).commands])
def test_core_gives_help(command):
    ran = CliRunner().invoke(app, [*command.split(), "--help"], catch_exceptions=False)
    assert ran.exit_code == 0 and "Usage" in ran.output


@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_core_takes_a_turn(start, api):
    await check_turn(await start(Agent("clerk", tools=[look_up]), play=play, mode={"api": api}))


async def test_core_says_which_ray_the_embedded_start_needs(start):
    with pytest.raises(ClusterError, match="pip install"):
        await start(Agent("clerk"), address=None)


async def test_extras_serve_a_turn_with_an_mcp_tool(start, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "server")
    from server_kit import serving

    result = {"content": [{"type": "text", "text": "See **shop.example.com**"}]}
    runtime = await start(
        Agent("clerk", tools=[MCPServer([sys.executable, TESTS / "actors/tools/echo_server.py"])]),
        play=lambda request: request.last.text if request.results else call("echo", result=result),
        mode={"api": "messages"},
    )
    async with serving(runtime) as served:
        answer = await served.openai().responses.create(model=runtime.chart.name, input="Hello")
        assert answer.output_text == result["content"][0]["text"]
        for path in ("/", "/api/conversations", "/metrics", "/api/openapi.json"):
            assert (await served.get(path)).status_code == 200, path


async def test_extras_call_a_team_over_a2a(start, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(TESTS / "server")
    from server_kit import STAFF, serving

    monkeypatch.setenv("CLERK_TOKEN", STAFF)
    async with serving(await start(Agent("clerk"), play=lambda _: "Hello")) as served:
        team = Team(Remote("clerk", served.url, token_env="CLERK_TOKEN"))
        async with Runtime(team, address="inline", store=tmp_path / "caller.db") as runtime:
            assert (await runtime.conversation().send("Hi")).text == "Hello"


def test_extras_load_the_exporters_of_spans():
    program = "from callboard.telemetry.tracer import Tracer; Tracer().close()"
    for exporter in ("console", "otlp"):
        settings = {"OTEL_TRACES_EXPORTER": exporter, "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}
        assert subprocess.run([sys.executable, "-c", program], env=os.environ | settings).returncode == 0


async def test_extras_take_a_turn_on_a_joined_ray_and_postgres(start):
    def look_up(order: int) -> str:  # Local, so that it travels by value.
        return f"order {order} is paid"

    options = {"store": os.environ["SEALED_STORE"]}  # A stock Ray starts only where the network is sealed.
    head = ["start", "--head", "--num-cpus=1", "--include-dashboard=false", "--object-store-memory=100000000"]
    subprocess.run([Path(sys.executable).with_name("ray"), *head], check=True)  # It ends with the seal.
    await check_turn(await start(Agent("clerk", tools=[look_up]), play=play, address="auto", runtime=options))
