"""`callboard check`."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from callboard.actors.drivers.model import declared_tools
from callboard.cli.options import TeamArgument
from callboard.cli.teams import load_team
from callboard.cli.text import counted, one_line
from callboard.team.agent import Agent
from callboard.team.edges import Edge, Worker
from callboard.team.limits import Limits
from callboard.team.model import Model
from callboard.team.person import Person
from callboard.team.remote import Remote
from callboard.team.team import Role, Team, chart_of, role_of
from callboard.team.toolkit import check_toolkits
from callboard.team.workflow import Workflow
from callboard.toolkits.skills import Skills


def check(
    team: TeamArgument,
    mermaid: Annotated[
        bool, typer.Option("--mermaid", help="Print the graph as a Mermaid flowchart.")
    ] = False,
    live: Annotated[
        bool, typer.Option("--live", help="Also make a few short calls to each model, and say what works.")
    ] = False,
) -> None:
    """Validate a team and print its graph. Calls no model, unless --live is given."""
    loaded = load_team(team)
    from callboard.cluster.on_ray.pickles import ship  # Imports Ray, but starts nothing.

    for name in loaded.agents:
        ship(role_of(loaded, name))
    check_toolkits(kit for agent in loaded.agents.values() for kit in agent.toolkits)
    print(*(_flowchart(loaded) if mermaid else _outline(loaded)), sep="\n")
    if live and not asyncio.run(check_models(loaded)):
        raise typer.Exit(1)


def _outline(team: Team) -> Iterator[str]:
    kinds = Counter(member.kind for member in chart_of(team).agents)
    yield f"Team {team.name} is valid: {' and '.join(counted(kinds[kind], kind) for kind in sorted(kinds))}."
    first, reached = next(iter(team.agents)), _reached(team)
    for name in team.agents:
        role = ", takes each new conversation" if name == first else ""
        agent, model = role_of(team, name).agent, role_of(team, name).model_name
        other = f"at {agent.url}" if isinstance(agent, Remote) else "a workflow"
        yield f"\n{name} ({one_line(model or other)}{role})"
        if name not in reached:
            yield f"  Warning: no handoff or assignment leads here from {first}."
        if tools := _tools(agent):
            yield f"  tools: {one_line(', '.join(tools))}"
        for skill in (one for kit in agent.toolkits if isinstance(kit, Skills) for one in kit.found.values()):
            yield f"  skill {skill.name} ({counted(len(skill.files), 'file')})"
            yield from (f"    Warning: {one_line(problem)}" for problem in skill.problems)
        for verb, edges in (("hands off to", agent.handoffs), ("assigns work to", agent.workers)):
            for edge in edges:
                terms = _terms(edge)
                yield f"  {verb} {edge.target}" + (f" ({terms})" if terms else "")


def _tools(agent: Agent) -> list[str]:
    sent = [tool for tool in agent.tools if not tool.on_demand]
    return [
        *(f"{tool.name} (needs approval)" if tool.approval else tool.name for tool in sent),
        *([f"{len(agent.tools) - len(sent)} on demand"] if len(sent) < len(agent.tools) else []),
        *(f"{hosted['type']} (hosted)" for hosted in agent.hosted_tools),
        *map(repr, agent.tool_sources),
    ]


def _terms(edge: Edge) -> str:
    terms = (
        edge.filter_name and f"filter: {edge.filter_name}",
        edge.input and f"input: {edge.input.__name__}",
        edge.when and "conditional",
        edge.files and f"files: {edge.files}",
        *(_supervision(edge) if isinstance(edge, Worker) else ()),
    )
    return one_line("; ".join(term for term in terms if isinstance(term, str)))


def _supervision(worker: Worker) -> Iterator[str]:
    if worker.retries:
        yield f"retries: {worker.retries}"
    if worker.timeout:
        yield f"timeout: {worker.timeout:g} s"
    if worker.limits:
        usual = asdict(Limits())
        own = [f"{name}={value}" for name, value in asdict(worker.limits).items() if value != usual[name]]
        yield f"limits: {', '.join(own) or 'the defaults'}"
    if worker.share_result:
        yield "shares its result"
    if worker.supervise:
        yield "supervised"


def _reached(team: Team) -> set[str]:
    reached, ahead = set[str](), [next(iter(team.agents))]
    while ahead:
        agent = team.agents[ahead.pop()]
        reached.add(agent.name)
        ahead += {edge.target for edge in (*agent.handoffs, *agent.workers)} - reached
    return reached


def _flowchart(team: Team) -> Iterator[str]:
    # Nodes are numbered, because a name may be anything, Mermaid's keywords included.
    nodes = {name: f"a{number}" for number, name in enumerate(team.agents)}
    yield "flowchart LR"
    yield "    user((user)) --> a0"
    for name, node in nodes.items():
        shape = {Workflow: "[[{}]]", Person: "([{}])"}.get(type(team.agents[name]), "[{}]")
        yield f"    {node}{shape.format(_label(name))}"
    for name in team.agents:
        agent = role_of(team, name).agent
        for kind, arrow, edges in (("handoff", "-->", agent.handoffs), ("assignment", "-.->", agent.workers)):
            for edge in edges:
                label = ", ".join(filter(None, (kind, _terms(edge))))
                yield f"    {nodes[name]} {arrow}|{_label(label)}| {nodes[edge.target]}"


def _label(text: str) -> str:
    return '"' + "".join(c if c.isalnum() or c in " _-,." else f"#{ord(c)};" for c in text) + '"'


async def check_models(team: Team) -> bool:
    """Prints each finding as it is made. Says whether all that the team needs works."""
    users: dict[Model, list[Role]] = {}
    for role in (role_of(team, name) for name in team.agents):
        model: Model | None = role.model
        while model:
            users.setdefault(model, []).append(role)
            model = model.fallback
    if chosen := [name for name in team.agents if role_of(team, name).choose_model]:
        print(
            f"\nNot checked, since a function chooses the model in each turn: {one_line(', '.join(chosen))}."
        )
    elif not users:
        print("\nThe team has only workflows, so there is no model to check.")
    return all([await _check(model, roles) for model, roles in users.items()])


async def _check(model: Model, roles: list[Role]) -> bool:
    from callboard.models.client import ModelClient  # These import openai, which is slow.
    from callboard.models.probes import ModelProbe

    agents = ", ".join(role.agent.name for role in roles)
    print("\n" + one_line(f"Model {model.name} (api={model.api!r}), for {agents}"))
    on_demand = {tool.name for role in roles for tool in role.agent.tools if tool.on_demand}
    tools = {
        role.agent.name: [spec for spec in specs.values() if spec.name not in on_demand]
        for role in roles
        if (specs := declared_tools(role)) or role.agent.tool_sources
    }
    client, findings = ModelClient(), []
    probe = ModelProbe(client, model)
    try:
        async for finding in probe.findings(tools, typed=any(role.agent.output for role in roles)):
            findings.append(finding)
            verdict = "ok" if not finding.problem else "FAILED" if finding.is_needed else "no"
            print(
                f"  {verdict:6} {one_line(': '.join(filter(None, (finding.check, finding.problem))))}",
                flush=True,
            )
        for advice in probe.advice() if not findings[0].problem else ():
            print(f"  {'advice':6} {advice}")
    finally:
        await client.close()
    print(
        f"  Used {counted(probe.usage.model_calls, 'call')} and {counted(probe.usage.total_tokens, 'token')}."
    )
    return not any(finding.problem and finding.is_needed for finding in findings)
