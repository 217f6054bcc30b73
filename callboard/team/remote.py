"""A member of a team that is an A2A agent elsewhere. Its driver is `actors/drivers/remote.py`."""

import importlib.util
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from callboard.messages.errors import TeamError, TurnFailed
from callboard.messages.transcript import Entry
from callboard.team.agent import Agent, E, Output
from callboard.team.chart import ChartEdge
from callboard.team.checks import check_amount, install_extra
from callboard.team.context import Guardrail
from callboard.team.edges import Worker
from callboard.team.model import base_url_problem, is_variable_name


class Remote(Agent[Output]):
    """A worker, or the target of a handoff, that someone else runs.

    Args:
        url: The agent's address, below which its card is, or that of the card. No other origin is contacted.
        description: Tells agents' models when to turn to it. Its card is never shown to them.
        token_env: The name of the variable that holds a bearer token for it.
        history: Also send it the transcript, as the edge's filter leaves that.
        cost_per_message: What each message to it costs, in US dollars. A limit on cost needs this.
        output: A pydantic model that its answer must fit.
        input_guardrails: Judge what it is about to be sent.
        output_guardrails: Judge what it says.
    """

    def __init__(
        self,
        name: str,
        url: str,
        *,
        description: str = "",
        token_env: str | None = None,
        history: bool = False,
        cost_per_message: float | None = None,
        output: type[Output] | None = None,
        input_guardrails: Iterable[Guardrail] = (),
        output_guardrails: Iterable[Guardrail] = (),
        replicas: int | tuple[int, int] = 1,
    ) -> None:
        super().__init__(
            name,
            description=description,
            output=output,
            input_guardrails=input_guardrails,
            output_guardrails=output_guardrails,
            replicas=replicas,
        )
        if not importlib.util.find_spec("a2a"):
            raise TeamError(f"{self} needs the a2a-sdk package. {install_extra('a2a')}")
        if base_url_problem(url) or "@" in (parts := urlsplit(url)).netloc or parts.query or parts.fragment:
            raise TeamError(
                f"{self}: url must be an address such as 'https://agent.example.com', with no password or "
                "query. A token goes in the variable that token_env names."
            )
        if token_env is not None and not is_variable_name(token_env):
            raise TeamError(f"{self}: token_env takes the name of a variable, never the secret itself.")
        if not isinstance(history, bool):
            raise TeamError(f"{self}: history must be True or False, not {history!r}.")
        if cost_per_message is not None:
            check_amount(f"{self}: cost_per_message", cost_per_message)
        self.url, self.token_env, self.history = url, token_env, history
        self.cost_per_message = cost_per_message

    def __repr__(self) -> str:
        return f"Remote({self.name!r})"


def unknown_cost(remote: Remote, limit: str) -> str:
    return (
        f"{limit} cannot hold, because the cost of {remote} is unknown. Give it in US dollars: "
        f"Remote({remote.name!r}, ..., cost_per_message=...)."
    )


def token_of(remote: Remote) -> str | None:
    if not remote.token_env:
        return None
    token = os.environ.get(remote.token_env, "").strip()
    if not (token and token.isascii() and token.isprintable()):
        problem = "holds a character that no header has" if token else "is not set"
        raise TurnFailed(f"{remote} needs the variable {remote.token_env}, which {problem}.", code="auth")
    return token


def without_history(edge: E, sender: Agent, target: Agent) -> E:
    """As a filter, so that the record of the delivery says what has left."""
    if not isinstance(target, Remote) or target.history:
        return edge
    if not isinstance(edge, Worker):
        return replace(edge, filter=(*edge.filters, newest_request))
    if edge.share:
        raise TeamError(f"{sender} shares results with {target}, which is sent those only with history=True.")
    return replace(edge, filter=(*edge.filters, no_history))


def as_declared(edge: E) -> E:
    """Without the filter that every edge to its target has, and that nothing can therefore get round."""
    return replace(edge, filter=tuple(one for one in edge.filters if one not in (no_history, newest_request)))


def has_declared_filter(edge: ChartEdge) -> bool:
    return edge.filter not in (None, no_history.__name__, newest_request.__name__)


def no_history(entries: Sequence[Entry]) -> Sequence[Entry]:
    return ()


def newest_request(entries: Sequence[Entry]) -> Sequence[Entry]:
    return [entry for entry in entries if entry.role == "user"][-1:]
