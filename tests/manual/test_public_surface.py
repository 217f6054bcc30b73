"""Users depend on the names, flags and routes in surface.txt, so its lines are never changed or removed.

Running this file prints the lines that are not pinned yet. Append those that users may now rely on.
"""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin, is_typeddict

import pytest
from compatibility import breaks
from pydantic import BaseModel
from typer.main import get_command

import callboard
from callboard.cli.main import app as command_line
from callboard.server import create_app

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()
MODULES = [
    "callboard",
    "callboard.filters",
    "callboard.testing",
    "callboard.testing.faults",
    "callboard.server",
    "callboard.demo",
]
MADE_FOR_THE_USER = {"Conversation", "BlockingConversation", "Tool"}


def parameters(function):
    shown = []
    for one in inspect.signature(function).parameters.values():
        unpacked = next(iter(get_args(one.annotation)), None)
        if one.kind is one.VAR_KEYWORD and is_typeddict(unpacked):
            shown += [
                inspect.Parameter(key, one.KEYWORD_ONLY, default=...) for key in unpacked.__annotations__
            ]
        elif not one.name.startswith("_") and one.name != "self":
            shown.append(
                one.replace(annotation=one.empty, default=one.default if is_plain(one.default) else ...)
            )
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def is_plain(default):
    return default is inspect.Parameter.empty or isinstance(default, str | int | float | tuple | None)


def fields(model):
    for name, field in model.model_fields.items():
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        shown = marked(name, field.is_required())
        yield f"{shown} ({' | '.join(choices)})" if choices else shown


def marked(name, required):
    return name if required else f"{name}?"


def describe(name, thing):
    if inspect.isroutine(thing):
        yield name + parameters(thing)
    elif not inspect.isclass(thing):
        yield name
    elif issubclass(thing, Exception):
        yield " < ".join([name, *(base.__name__ for base in thing.__mro__[1:-2])])
    elif issubclass(thing, BaseModel):
        yield f"{name}: {', '.join(fields(thing))}"
        yield from members(name, thing)
    else:
        yield name if thing.__name__ in MADE_FOR_THE_USER else name + parameters(thing)
        yield from members(name, thing)


def members(name, kind):
    stored = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else ()
    for member, value in sorted(vars(kind).items()):
        if not (member.startswith(("_", "model_")) or member in stored):
            yield from describe(f"{name}.{member}", getattr(kind, member, value))


def commands():
    root = get_command(command_line)
    for name, command in {
        "callboard": root,
        **{f"callboard {k}": v for k, v in root.commands.items()},
    }.items():
        places = [one for one in command.params if one.param_type_name == "argument"]
        needed = [one.name for one in command.params if one.required and one not in places]
        given = [one.name + "=..." * (not one.required) for one in places]
        yield f"$ {name}({', '.join([*given, '*', *needed] if needed else given)})"
        for one in command.params:
            if one.param_type_name == "argument":
                yield f"$ {name} {one.metavar}"
            else:
                default = "" if one.default in (None, False) else f" = {one.default}"
                value = "" if one.is_flag else f" {one.metavar or 'VALUE'}{'...' * one.multiple}"
                yield f"$ {name} {'|'.join(one.opts + one.secondary_opts)}{value}{default}"


def routes():
    app = create_app(None)
    document = app.openapi()
    for route in app.routes:
        if not getattr(route, "include_in_schema", True):
            yield f"{min(route.methods)} {route.path}"
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            asked = [one for one in operation.get("parameters", ()) if one["in"] != "path"]
            given = [marked(one["name"], one["required"]) for one in asked]
            body = operation.get("requestBody", {})
            given += [marked(shape, body.get("required")) for shape in shapes_in(body)]
            answers = [
                " ".join([status, *shapes_in(answer)])
                for status, answer in operation["responses"].items()
                if status.startswith("2")
            ]
            call = f"{operation['operationId']}({', '.join(given)})"
            yield f"{method.upper()} {path} {call} -> {', '.join(answers)}"
    # These also show the types that Python callers only meet as fields, such as an event's error.
    for name, schema in document["components"]["schemas"].items():
        if name not in callboard.__all__:
            shown = [marked(field, field in schema.get("required", ())) for field in schema["properties"]]
            yield f"schema {name}: {', '.join(shown)}"


def shapes_in(part):
    return re.findall(r"#/components/schemas/([\w-]+)", str(part))


def names_in_text():
    """Environment variables, headers and metrics."""
    source = "".join(file.read_text() for file in Path(callboard.__file__).parent.rglob("*.py"))
    metrics = (Path(callboard.__file__).parent / "server/metrics.py").read_text()
    yield from sorted(set(re.findall(r'"(CALLBOARD_[A-Z_]+|x-callboard-[a-z-]+)"', source)))
    yield from sorted(re.findall(r'"(callboard_[a-z_]+)"', metrics))


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from commands()
    yield from routes()
    yield from names_in_text()


def test_all_that_is_pinned_still_works():
    assert list(breaks(PINNED, surface())) == []


PROGRAM = """
from typing import assert_type
from pydantic import BaseModel
from callboard import Agent, BlockingRuntime, Context, Handoff, Runtime, Team, filters, tool
from callboard import WorkflowContext, workflow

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

class Plan(BaseModel):
    steps: list[str]

planner, writer = Agent("planner", output=Plan), Agent("writer")

@tool
def count(text: str) -> int:
    return len(text)

async def fetch(url: str) -> list[float]:
    return []

@workflow
async def draft(ctx: WorkflowContext, topic: str) -> Plan:
    return Plan(steps=[topic])

@workflow(workers=["planner", "writer", "draft"], tools=[refund, count, fetch])
async def research(ctx: WorkflowContext, question: str) -> str:
    assert_type(await ctx.assign(planner, question), Plan)
    text: str = await ctx.assign(writer, question)
    assert_type(await ctx.assign(draft, question), Plan)
    assert_type(await ctx.call(refund, cents=5), str)
    assert_type(await ctx.call(count, text=question), int)
    assert_type(await ctx.call(fetch, url=question), list[float])
    await ctx.assign(planner, 5)  # wrong
    return await ctx.assign(planner, question)  # wrong

Team(research, draft, planner, writer, model="m")
"""


@pytest.mark.slow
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
    print(*(line for line in surface() if line not in PINNED), sep="\n")
