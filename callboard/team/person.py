"""A member of a team that is driven by staff."""

from collections.abc import Iterable

from callboard.messages.errors import TeamError
from callboard.team.agent import Agent
from callboard.team.checks import check_seconds
from callboard.team.edges import Handoff


class Person(Agent[str]):
    """A handoff to it is a takeover, and an assignment is a question. Staff answer with `resolve`.

    Args:
        description: Tells agents' models when to turn to a person.
        handoffs: The members that staff may give control to. The first gets it if nobody answers in time.
        expires: Seconds that staff have for each answer.
    """

    def __init__(
        self,
        name: str,
        *,
        description: str = "",
        handoffs: Iterable[Handoff | str] = (),
        expires: float | None = None,
        replicas: int | tuple[int, int] = 1,
    ) -> None:
        super().__init__(name, description=description, handoffs=handoffs, replicas=replicas)
        if edge := next((edge for edge in self.handoffs if edge.input), None):
            raise TeamError(f"{self}: the handoff to {edge.target!r} has an input, which staff cannot give.")
        if expires is not None:
            check_seconds(f"{self}: expires", expires)
        self.expires = expires

    def __repr__(self) -> str:
        return f"Person({self.name!r})"
