"""Getting an agent's code to its actor. Only code travels as a pickle, and it is never stored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from callboard.cluster.on_ray import main_script
from callboard.messages.errors import TeamError
from callboard.team.import_guard import importing
from callboard.team.signatures import name_of
from callboard.team.team import Role


@dataclass(frozen=True)
class PickledCode:
    agent: str
    code: bytes

    def load(self) -> Role:
        try:
            with importing():
                role: Role = main_script.loads(self.code)
        except (Exception, SystemExit) as error:
            raise TeamError(
                f"The code of agent {self.agent!r} cannot be loaded in its actor: "
                f"{type(error).__name__}: {str(error).rstrip('.')}. "
                "Each module that it uses must be importable there, and safe to import a second time. "
                "If something from your main script is named here, move it to a module that you import."
            ) from None
        return role


def ship(role: Role) -> PickledCode:
    instances = [getattr(tool.function, "__self__", None) for tool in role.agent.tools]
    try:
        # An instance that holds a client or a lock cannot be copied, but its module can make it again.
        imported = [one for one in instances if one is not None and not main_script.can_pickle(one)]
        return PickledCode(role.agent.name, main_script.dumps(role, imported))
    except Exception as error:
        culprit = next(
            (what for what, part in _parts(role) if not main_script.can_pickle(part)), "definition"
        )
        raise TeamError(
            f"The {culprit} of agent {role.agent.name!r} cannot be sent to its actor ({error}). "
            "It uses something that belongs to this process, such as a lock, a connection or a client. "
            "Move it and what it uses to a module that you import, or make that thing with "
            "Agent(resources={...}) and take it from ctx.resources."
        ) from None


def _parts(role: Role) -> Iterator[tuple[str, object]]:
    agent = role.agent
    yield from ((f"tool {tool.name!r}", tool) for tool in agent.tools)
    yield from ((f"edge to {edge.target!r}", edge) for edge in (*agent.handoffs, *agent.workers))
    yield from ((f"resource {name!r}", factory) for name, factory in agent.resources.items())
    functions: dict[str, Iterable[object]] = {
        "instructions": [agent.instructions],
        "guardrail": [*agent.input_guardrails, *agent.output_guardrails, *agent.tool_guardrails],
        "hook": role.hooks,
        "closing condition": [role.close_when],
    }
    yield from (
        (f"{what} {name_of(function)!r}", function) for what, found in functions.items() for function in found
    )
