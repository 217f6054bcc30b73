"""Checks on the edges to workers that need the whole team."""

from collections.abc import Iterator, Mapping

from callboard.messages.errors import TeamError
from callboard.team.agent import Agent
from callboard.team.edges import Worker
from callboard.team.limits import Limits
from callboard.team.workflow import Workflow


def check_supervision(assigner: Agent, members: Mapping[str, Agent]) -> None:
    for edge in (edge for edge in assigner.workers if edge.supervise):
        for agent, names in (
            (assigner, ("message_worker", "check_worker")),
            (members[edge.target], ("ask_assigner",)),
        ):
            for tool in () if isinstance(agent, Workflow) else agent.tools:
                if tool.name in names:
                    raise TeamError(
                        f"{agent} has a tool {tool.name!r}, and Worker({edge.target!r}, supervise=True) "
                        "gives it another of that name. Rename yours."
                    )


def unreachable_limits(members: Mapping[str, Agent], turn: Limits) -> Iterator[str]:
    """A worker in the foreground also counts against the turn, so a higher limit of its own has no effect."""
    targets = {edge.target for agent in members.values() for edge in agent.handoffs}
    in_turn = [name for number, name in enumerate(members) if not number or name in targets]
    for name in in_turn:
        for edge in (edge for edge in members[name].workers if not edge.background):
            in_turn += {edge.target}.difference(in_turn)
            for limit, own in _stated(edge).items():
                # A model spends a call of the turn to give the task.
                spent = limit == "model_calls" and not isinstance(members[name], Workflow)
                if (most := getattr(turn, "seconds" if limit == "timeout" else limit)) and own > most - spent:
                    yield (
                        f"The worker {edge.target!r} of {members[name]} can never reach its {limit}={own:g}: "
                        f"the whole turn ends at {most:g}. Raise that in Team(limits=...), or give the "
                        "worker background=True."
                    )


def _stated(edge: Worker) -> dict[str, float]:
    """A default is not something that the user counts on."""
    limits = {name: getattr(edge.limits, name, None) for name in ("model_calls", "tokens", "seconds", "cost")}
    stated = {name: own for name, own in limits.items() if own and own != getattr(Limits(), name)}
    return stated | ({"timeout": edge.timeout} if edge.timeout else {})
