"""Users' programs depend on these names. Add to surface.txt freely; a changed line breaks someone."""

import dataclasses
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

HERE = Path(__file__).parent
MODULES = ["callboard", "callboard.filters", "callboard.testing", "callboard.server"]


def parameters(function):
    signature = inspect.signature(function)
    shown = [
        one.replace(annotation=one.empty, default=one.default if is_plain(one.default) else ...)
        for one in signature.parameters.values()
        if not one.name.startswith("_") and one.name != "self"
    ]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def is_plain(default):
    return default is inspect.Parameter.empty or isinstance(default, str | int | float | tuple | None)


def describe(name, thing):
    if inspect.isfunction(thing):
        yield name + parameters(thing)
    elif not inspect.isclass(thing):
        yield name
    elif issubclass(thing, Exception):
        yield f"{name} < {thing.__base__.__name__}"
    else:
        yield (
            f"{name}: {', '.join(thing.model_fields)}"
            if issubclass(thing, BaseModel)
            else name + parameters(thing)
        )
        fields = (
            {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else ()
        )
        for member, value in sorted(vars(thing).items()):
            if not member.startswith(("_", "model_")) and member not in fields:
                yield from describe(f"{name}.{member}", getattr(thing, member, value))


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == (HERE / "surface.txt").read_text().splitlines()


PROGRAM = """
from callboard import Agent, BlockingRuntime, Context, Handoff, Runtime, Team, filters, tool

@tool(approval=True)
async def refund(ctx: Context, cents: int) -> str:
    return ctx.key

team = Team(Agent("a", tools=[refund], handoffs=[Handoff("b", filter=filters.nest())]), Agent("b"), model="m")

async def main() -> str:
    async with Runtime(team) as runtime:
        chat = runtime.conversation()
        async for event in chat.stream("hi", when_busy="reject"):
            print(event.type)
        await chat.send("hi", when_busy="later")  # wrong
        await refund(Context(), "five")  # wrong
        return (await chat.decide("id", approve=True)).text

with BlockingRuntime(team) as blocking:
    text: str = blocking.conversation().decide("id", approve=True).text
    number: int = blocking.conversation().send("hi").text  # wrong
"""


def test_a_users_program_is_type_checked(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", tmp_path / "program.py"], capture_output=True, text=True
    )
    flagged = [int(line.split(":")[1]) for line in checked.stdout.splitlines() if ": error:" in line]
    assert flagged == [number for number, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line], (
        checked.stdout
    )


if __name__ == "__main__":
    print(*surface(), sep="\n")
