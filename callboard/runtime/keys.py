"""Finding a missing key before a team starts, and not in a turn that it then fails."""

from callboard.models.transport.address import address_of
from callboard.team.team import Team, role_of


def check_keys(team: Team) -> None:
    """Raises if an agent's endpoint cannot be addressed with this process's environment. Sends nothing."""
    for name in team.agents:
        if model := role_of(team, name).model:
            address_of(model)
