"""`callboard check --live`."""

from callboard.actors.drivers.model import declared_tools
from callboard.cli.text import counted, one_line
from callboard.models.client import ModelClient
from callboard.models.probes import ModelProbe
from callboard.team.model import Model
from callboard.team.team import Role, Team, role_of


async def check_models(team: Team) -> bool:
    """Prints each finding as it is made. Says whether all that the team needs works."""
    users: dict[Model, list[Role]] = {}
    for role in (role_of(team, name) for name in team.agents):
        model: Model | None = role.model
        while model:
            users.setdefault(model, []).append(role)
            model = model.fallback
    if not users:
        print("\nThe team has only workflows, so there is no model to check.")
    return all([await _check(model, roles) for model, roles in users.items()])


async def _check(model: Model, roles: list[Role]) -> bool:
    agents = ", ".join(role.agent.name for role in roles)
    print("\n" + one_line(f"Model {model.name} (api={model.api!r}), for {agents}"))
    tools = {
        role.agent.name: list(specs.values())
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
