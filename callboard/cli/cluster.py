"""Commands for a team that lives on a Ray cluster: deploy, promote, rollback, status, scale and down."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, TypeVar

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from callboard.cli.options import (
    JsonOption,
    PassEnvOption,
    ShardsOption,
    ShipOption,
    StoreOption,
    TeamArgument,
)
from callboard.cli.teams import load_team, local_time
from callboard.cli.text import as_json, console, counted, dollars, duration, one_line
from callboard.cluster.lifecycle.status import ActorStatus, Status
from callboard.messages.values import Value
from callboard.runtime.blocking import BlockingRuntime
from callboard.runtime.runtime import Options

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The deployed team's name.")]
ClusterOption = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="ADDRESS",
        help="The Ray head node's host:port. By default RAY_ADDRESS, or the cluster on this machine.",
    ),
]
WatchOption = Annotated[bool, typer.Option("--watch", "-w", help="Refresh every second, until Ctrl-C.")]
V = TypeVar("V", bound=Value)


def deploy(
    context: typer.Context,
    team: TeamArgument,
    release: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its name. By default the time.")
    ] = None,
    traffic: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", min=0, max=100, help="A trial: give it this share of conversations."),
    ] = None,
    address: ClusterOption = None,
    store: StoreOption = None,
    shards: ShardsOption = 1,
    pass_env: PassEnvOption = None,
    ship: ShipOption = None,
) -> None:
    """Leave a team running on a Ray cluster, in place of its earlier release. Nobody waits.

    That one's store, shards, variables and shipped files stay unless they are given. An empty value, as in
    --pass-env '', stands for none.
    """
    given = Options(address=address, store=store)
    if (source := context.get_parameter_source("shards")) and source.name != "DEFAULT":
        given["shards"] = shards
    if pass_env:
        given["pass_env"] = list(filter(None, pass_env))
    if ship:
        given["ship"] = list(filter(None, ship))
    runtime = BlockingRuntime(load_team(team), **given)
    runtime.deploy(release=release, traffic=traffic)
    with BlockingRuntime.attach(runtime.chart.name, address=address) as attached:
        console().print(f"Deployed {one_line(runtime.chart.name)}.", _overview(attached.status()), sep="\n")


def promote(name: NameArgument, address: ClusterOption = None) -> None:
    """End a trial: all new turns go to its release."""
    with BlockingRuntime.attach(name, address=address) as runtime:
        console().print(f"Release {runtime.promote()} takes all new turns.")


def rollback(name: NameArgument, address: ClusterOption = None) -> None:
    """End a trial and keep the current release, or without one, return to the release before."""
    with BlockingRuntime.attach(name, address=address) as runtime:
        console().print(f"Release {runtime.rollback()} takes all new turns.")


def status(
    name: NameArgument,
    address: ClusterOption = None,
    watch: WatchOption = False,
    json: JsonOption = False,
) -> None:
    """Show a deployed team's releases, actors, nodes, sessions, queues and restarts."""
    with BlockingRuntime.attach(name, address=address) as runtime:
        show(runtime.status, _overview, watch=watch, json=json)


def show(read: Callable[[], V], render: Callable[[V], RenderableType], *, watch: bool, json: bool) -> None:
    screen = console()
    with suppress(KeyboardInterrupt):
        if watch and screen.is_terminal and not json:
            with Live(console=screen, auto_refresh=False) as live:
                while True:
                    live.update(render(read()), refresh=True)
                    time.sleep(1)
        while True:
            if json:
                print(as_json(read().model_dump(mode="json")), flush=True)
            else:
                screen.print(render(read()))
            if not watch:
                return
            time.sleep(1)


def scale(
    name: NameArgument,
    agent: Annotated[str, typer.Argument(metavar="AGENT")],
    replicas: Annotated[int, typer.Argument(metavar="N", min=0)],
    address: ClusterOption = None,
) -> None:
    """Give an agent of a deployed team N replicas. Those that go finish their jobs first."""
    with BlockingRuntime.attach(name, address=address) as runtime:
        runtime.scale(agent, replicas)
    console().print(f"{one_line(agent)} has {counted(replicas, 'replica')}.")


def down(name: NameArgument, address: ClusterOption = None) -> None:
    """Drain a deployed team and remove its actors. Its store stays."""
    BlockingRuntime.down(name, address=address)
    console().print(f"{one_line(name)} is down. Open turns go on when it is deployed again.")


def _overview(status: Status) -> Group:
    is_mixed = len(status.releases) > 1
    actors = _table(
        "ACTOR", *(["RELEASE"] if is_mixed else []), "STATE", "NODE", "PID", "SESSIONS", "JOBS", "RESTARTS"
    )
    by_node: dict[str, list[ActorStatus]] = defaultdict(list)
    for one in status.actors:
        figures = (one.node or "-", one.pid or "-", one.sessions, one.jobs, one.restarts)
        actors.add_row(
            _label(one), *([one.release or "-"] if is_mixed else []), one.state, *map(str, figures)
        )
        if one.node:
            by_node[one.node].append(one)
    nodes = _table("NODE", "ACTORS", "SESSIONS", "JOBS")
    for node, there in sorted(by_node.items()):
        totals = (len(there), sum(one.sessions for one in there), sum(one.jobs for one in there))
        nodes.add_row(node, *map(str, totals))
    headline = f"{one_line(status.team)}: {counted(status.running, 'turn')} running, {status.queued:,} queued"
    notes = [Text(f"{_label(one)}: {one_line(one.problem)}") for one in status.actors if one.problem]
    if status.scaled_to_zero:
        notes.append(Text(f"No actor until there is work: {one_line(', '.join(status.scaled_to_zero))}"))
    store = Text(f"Store: {one_line(status.store or '-')}")
    return Group(Text(headline), store, *_releases(status), Text(), actors, Text(), nodes, *notes)


def _releases(status: Status) -> Iterator[RenderableType]:
    if len(status.releases) < 2:
        yield from (Text(f"Release: {one.name}") for one in status.releases)
        return
    since = next(filter(None, (one.since for one in status.releases)), None)
    compared = ("TURNS", "FAILED", "MEDIAN", "P95", "COST") if since else ()
    table = _table("RELEASE", "STATE", "TRAFFIC", *compared)
    for one in status.releases:
        figures = (
            f"{one.turns:,}",
            f"{one.failures:,}",
            duration(one.median),
            duration(one.p95),
            dollars(one.cost),
        )
        table.add_row(one.name, one.state, f"{one.traffic:g}%", *(figures if one.since else ()))
    yield from (Text(), table)
    if since:
        yield Text(f"Counted since {local_time(since)}.")
    for one in (one for one in status.releases if one.open_work):
        named = one_line(", ".join(one.kept_by)) + (", ..." if one.open_work > len(one.kept_by) else "")
        yield Text(f"{one.name} ends after the work in {counted(one.open_work, 'conversation')}: {named}")


def _label(actor: ActorStatus) -> str:
    return f"{one_line(actor.name)}/{actor.replica}"


def _table(*columns: str) -> Table:
    return Table(*columns, box=None, pad_edge=False)
