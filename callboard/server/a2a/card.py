"""The team's agent card. Anyone may read the short one, so only the extended one names other members."""

from importlib.metadata import version

from a2a import types as a2a

from callboard.team.chart import Chart

_BEARER = "token"
_VERSION = version("callboard")


def card_of(chart: Chart, url: str, *, extended: bool) -> a2a.AgentCard:
    members = {agent.name: agent for agent in chart.agents}
    names = [chart.first]
    for name in names if extended else ():
        names += [edge.target for edge in members[name].handoffs if edge.target not in names]
    about = members[chart.first].description or f"The team {chart.name}."
    return a2a.AgentCard(
        name=chart.name,
        description=about,
        version=_VERSION,
        supported_interfaces=[
            a2a.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=spoken)
            for spoken in ("1.0", "0.3")
        ],
        capabilities=a2a.AgentCapabilities(
            streaming=True, push_notifications=False, extended_agent_card=True
        ),
        security_schemes={
            _BEARER: a2a.SecurityScheme(http_auth_security_scheme=a2a.HTTPAuthSecurityScheme(scheme="Bearer"))
        },
        security_requirements=[a2a.SecurityRequirement(schemes={_BEARER: a2a.StringList()})],
        default_input_modes=["text/plain", "application/json", "application/pdf", "image/*"],
        default_output_modes=["text/plain", "application/json"],
        skills=[
            a2a.AgentSkill(id=name, name=name, description=members[name].description or about, tags=[name])
            for name in names
        ],
    )
