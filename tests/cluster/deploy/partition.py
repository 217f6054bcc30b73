"""A node is cut off and later healed. test_three_nodes.py runs this in a network of its own.

The node keeps its way to the database, a Unix socket, so only fencing stands between it and the journal.
"""

import asyncio
import os
import subprocess
import time
from pathlib import Path

import psutil
import psycopg
import pytest
from ray_nodes import Nodes, wait_until

from callboard import Agent, BlockingRuntime, Context, Model, Team, tool
from callboard.cluster.background import Background
from callboard.testing import Emulator, call

HEAD, STALE, FRESH = "10.77.0.1", "10.77.0.2", "10.77.0.3"


def ip(command, inside=()):
    subprocess.run([*inside, "ip", *command.split()], check=True)


def lay_cable():
    """A second network namespace, joined to this one by a virtual cable. Gives the way into it."""
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec sleep 900"], stdout=subprocess.PIPE
    )
    holder.stdout.readline()
    inside = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")
    ip(f"link add cable type veth peer name cable-end netns {holder.pid}")
    for command in (f"addr add {HEAD}/24 dev cable", f"addr add {FRESH}/24 dev cable", "link set cable up"):
        ip(command)
    for command in ("link set lo up", f"addr add {STALE}/24 dev cable-end", "link set cable-end up"):
        ip(command, inside)
    return inside


def relayed(emulator):
    """The emulator listens on loopback, which the other namespace does not share."""

    async def copy(reader, writer):
        while data := await reader.read(65_536):
            writer.write(data)
        writer.close()

    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", emulator.origin.rpartition(":")[2])
        await asyncio.gather(copy(reader, requests), copy(answers, writer), return_exceptions=True)

    Background("relay").submit(asyncio.start_server(relay, HEAD, 8_000)).result()
    return f"http://{HEAD}:8000/v1"


def sockets_to_shard(runtime):
    """This process's connections to the port on which the supervisor takes links."""
    shard = asyncio.run(runtime._inner._open.manager.shards[0].handle.socket_address())
    return [one for one in psutil.Process().net_connections() if one.raddr == (STALE, shard.port)]


def query(sql):
    with psycopg.connect(os.environ["SEALED_STORE"]) as connection:
        return connection.execute(sql).fetchall()


@pytest.mark.timeout(600)
def test_stale_actors_change_nothing_in_the_journal():
    inside, home = lay_cable(), Path.home()
    nodes = Nodes(HEAD)
    nodes.add(STALE, inside=inside)

    @tool(on_crash="retry")
    def pay(ctx: Context) -> str:
        attempt = len(list(home.glob("began-*"))) + 1
        (home / f"began-{attempt}").write_text(ctx.key)
        while not (home / f"go-{attempt}").exists():
            time.sleep(0.05)
        return f"paid in attempt {attempt}"

    def journal():
        return query("SELECT * FROM callboard_clerk.records ORDER BY conversation, number")

    def refused():
        return query("SELECT sum(xact_rollback) FROM pg_stat_database")[0][0]

    with Emulator(lambda request: request.last.text if request.results else call("pay")) as emulator:
        team = Team(Agent("clerk", tools=[pay]), model=Model("emulated", base_url=relayed(emulator)))
        with BlockingRuntime(team, address=nodes.address, store=os.environ["SEALED_STORE"]) as runtime:
            stale = runtime.status().actors
            assert {actor.node for actor in stale} == {STALE}
            assert runtime.conversations() == [] and sockets_to_shard(runtime)
            nodes.add(FRESH)
            chat = runtime.conversation()
            chat.post("Pay")
            wait_until((home / "began-1").exists)

            ip("link set cable-end down", inside)
            wait_until((home / "began-2").exists)
            assert all(Path(f"/proc/{actor.pid}").exists() for actor in stale)
            before, refused_before = journal(), refused()
            (home / "go-1").touch()
            wait_until(
                lambda: refused() > refused_before
            )  # The stale supervisor has tried to save the result.
            assert journal() == before

            ip("link set cable-end up", inside)
            wait_until(lambda: not any(Path(f"/proc/{actor.pid}").exists() for actor in stale))
            assert journal() == before

            (home / "go-2").touch()
            assert chat.wait().text == "paid in attempt 2"
            assert (home / "began-1").read_text() == (home / "began-2").read_text()
            assert {actor.node for actor in runtime.status().actors} <= {HEAD, FRESH}
