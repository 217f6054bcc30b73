"""Typed values arrive as they were sent: in a tool, in a worker, in the function and at the caller."""

import sqlite3
from contextlib import closing

import pytest
from pydantic import AliasChoices, BaseModel, Field, SecretStr

from callboard import Agent, Attachment, TurnFailed, tool, workflow

IMAGE = Attachment(kind="image", url="data:image/png;base64,AAAA", filename="scan.png")


class Line(BaseModel):
    written: int = Field(0, serialization_alias="Written")
    read: int = Field(0, validation_alias="Read")
    both: int = Field(0, alias="Both")
    either: int = Field(0, validation_alias=AliasChoices("Either", "other"))


class Order(BaseModel):
    lines: dict[str, list[Line]]


ORDER = Order(lines={"a": [Line(written=1, Read=2, Both=3, Either=4)]})


async def test_no_kind_of_alias_loses_a_field(start, workers):
    seen = []

    def echo(order: Order) -> Order:
        seen.append(order)
        return order

    @workflow
    async def inner(ctx, order: Order) -> Order:
        seen.append(order)
        return order

    @workflow(workers=["inner", "clerk"], tools=[echo])
    async def flow(ctx, message) -> Order:
        seen.append(await ctx.call(echo, order=ORDER))
        seen.append(await ctx.assign(inner, ORDER))
        seen.append(await ctx.assign("clerk", "order"))
        return ORDER

    workers.replies["order"] = ['{"lines": {"a": [{"written": 1, "Read": 2, "Both": 3, "Either": 4}]}}']
    reply = await (await start(flow, inner, Agent("clerk", output=Order))).conversation().send("Go")
    assert [*seen, reply.output] == [ORDER] * 6


async def test_a_set_is_the_same_argument_in_whatever_order_a_process_has_it(start):
    class Labels(BaseModel):
        numbers: set[int]

    @tool(approval=True)
    def label(labels: Labels) -> list[int]:
        return sorted(labels.numbers)

    def flow_with(*numbers):
        async def flow(ctx, message):
            return str(await ctx.call(label, labels=Labels(numbers=set(numbers))))

        return workflow(flow, tools=[label])

    assert list(set((0, 8))) != list(set((8, 0)))  # noqa: C405
    (approval,) = (await (await start(flow_with(0, 8))).conversation("c").send("Go")).approvals
    chat = (await start(flow_with(8, 0))).conversation("c")
    assert (await chat.decide(approval.id, approve=True)).text == "[0, 8]"


async def test_a_secret_never_reaches_a_tool_as_asterisks(start):
    passwords = []

    def set_password(password: SecretStr):
        passwords.append(password)

    @workflow(tools=[set_password])
    async def flow(ctx, message):
        await ctx.call(set_password, password=SecretStr(message))

    with pytest.raises(TurnFailed, match="a secret would arrive as asterisks"):
        await (await start(flow)).conversation().send("hunter2")
    assert not passwords


class Scan(BaseModel):
    page: Attachment
    title: str = Field(alias="Title")


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Attachment, IMAGE),
        (tuple[str, Attachment], ("Page 1", IMAGE)),
        (list, ["Page 1", IMAGE, IMAGE]),
        (Scan, Scan(page=IMAGE, Title="Page 1")),
    ],
)
async def test_a_tools_attachments_reach_the_function_also_in_a_replay(start, kind, value):
    results = []

    def scan() -> kind:
        return value

    @tool(approval=True)
    def file():
        pass

    @workflow(tools=[scan, file])
    async def flow(ctx, message):
        results.append(await ctx.call(scan))
        await ctx.call(file)

    (approval,) = (await (await start(flow)).conversation("c").send("Go")).approvals
    await (await start(flow)).conversation("c").decide(approval.id, approve=True)
    assert results == [value, value]


@pytest.mark.parametrize("is_listed", [False, True])
async def test_code_gets_the_columns_that_a_model_is_not_shown(start, is_listed):
    def account():
        with closing(sqlite3.connect(":memory:")) as db:
            db.row_factory = sqlite3.Row
            rows = db.execute("SELECT 'abc' AS password_hash").fetchall()
        return rows if is_listed else rows[0]

    @workflow(tools=[account])
    async def flow(ctx, message):
        found = await ctx.call(account)
        return (found[0] if is_listed else found)["password_hash"]

    assert (await (await start(flow)).conversation().send("Go")).text == "abc"
