from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal

from model_kit import both_apis
from pydantic import BaseModel, Field, create_model

from callboard.models.view import ToolSpec


class Colour(Enum):
    RED = "red"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    branches: list["Tree"]


class Page(BaseModel):
    size: int = 20


def taking(annotation):
    return create_model("Arguments", value=annotation)


def nested(levels):
    return int if levels == 0 else create_model(f"Level{levels}", inner=nested(levels - 1))


STRICT = [
    create_model("Nothing"),
    taking(int | None),
    taking(list[Cat]),
    taking(date),
    taking(Annotated[Colour, Field(description="Beside a reference.")]),
    create_model("Keywords", default=int, properties=str, format=str),
    Tree,
    nested(5),
]
LOOSE = [
    Page,
    taking(Page),
    taking(dict[str, int]),
    taking(Any),
    taking(set[int]),
    taking(tuple[int, str]),
    taking(Path),
    taking(Annotated[Cat | Dog, Field(discriminator="kind")]),
    taking(Literal[tuple(range(1001))]),
    nested(12),
]


async def sent_functions(server, session, models):
    tools = [ToolSpec(f"tool_{index}", "", model.model_json_schema()) for index, model in enumerate(models)]
    await session.say(tools=tools)
    assert [tool.parameters for tool in tools] == [model.model_json_schema() for model in models]
    return [tool.get("function", tool) for tool in server.requests[0].body["tools"]]


@both_apis
async def test_schemas_that_allow_it_are_strict_and_accepted(emulate, talk, api):
    server = emulate()
    functions = await sent_functions(server, talk(server, api=api), STRICT)
    assert [function["strict"] for function in functions] == [True] * len(STRICT)


@both_apis
async def test_other_schemas_go_unchanged_and_say_that_they_are_not_strict(emulate, talk, api):
    server = emulate()
    functions = await sent_functions(server, talk(server, api=api), LOOSE)
    assert [function["strict"] for function in functions] == [False] * len(LOOSE)
    assert [function["parameters"] for function in functions] == [each.model_json_schema() for each in LOOSE]
