"""What a person approves is the value that runs."""

from datetime import datetime
from decimal import Decimal
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from later_kit import at_rest
from pydantic import BaseModel, Field, SecretStr, field_validator

from callboard import Agent, InvalidInput, ToolCall, tool, workflow
from callboard.testing import Call, call, script


class Purchase(BaseModel):
    bottles: int
    reference: UUID = Field(default_factory=uuid4)
    note: str | None = None

    @field_validator("bottles")
    @classmethod
    def in_whole_crates(cls, bottles):
        return -(-bottles // 24) * 24


@pytest.fixture
def bought(planner):
    planner.plans["Buy"] = call("buy", purchase={"bottles": 25}, pin="1234")
    return []


def buyer(bought, express=False, **terms):
    def buy(purchase: Purchase, pin: SecretStr, express: bool = express) -> str:
        bought.append((purchase, pin.get_secret_value(), express))
        return "Ordered."

    return Agent("a", tools=[tool(buy, approval=True, **terms)])


@pytest.mark.parametrize("background", [False, True])
async def test_validated_values_and_defaults_are_shown_and_run_even_after_an_edit_of_the_code(
    start, bought, background
):
    (approval,) = (
        await (await start(buyer(bought, background=background))).conversation("c").send("Buy")
    ).approvals
    chat = (await start(buyer(bought, express=True, background=background))).conversation("c")
    await chat.decide(approval.id, approve=True)
    await at_rest(chat)
    ((purchase, pin, express),) = bought
    assert approval.arguments == {
        "purchase": purchase.model_dump(mode="json"),
        "pin": pin,
        "express": express,
    }
    assert (purchase.bottles, purchase.model_fields_set, express) == (48, {"bottles"}, False)


async def test_an_edit_that_validation_changes_is_shown_again(start, bought):
    chat = (await start(buyer(bought))).conversation()
    (first,) = (await chat.send("Buy")).approvals
    edit = first.arguments | {"purchase": first.arguments["purchase"] | {"bottles": 10}}
    (second,) = (await chat.decide(first.id, approve=True, arguments=edit)).approvals
    assert (
        second.arguments["purchase"]["bottles"] == 24 and "Validation changed" in second.reason and not bought
    )
    await chat.decide(second.id, approve=True)
    ((purchase, pin, _),) = bought
    assert (purchase.model_dump(mode="json"), pin) == (second.arguments["purchase"], "1234")
    assert "note" not in purchase.model_fields_set


class Changes(BaseModel):
    town: str | None = None
    phone: str | None = None


class Move(Changes):
    on: datetime


@pytest.mark.parametrize("editor", ["person", "guardrail"])
async def test_an_edit_leaves_the_rest_of_a_workflows_value_as_it_was(start, editor):
    got, day = [], datetime(2027, 3, 25, 9, tzinfo=ZoneInfo("Europe/Berlin"))

    @tool(approval=editor == "person")
    def update(changes: Changes) -> None:
        got.append(changes)

    def to_leeds(arguments):
        return {"changes": arguments["changes"] | {"town": "Leeds"}}

    guardrails = [lambda ctx, call: ToolCall(call.tool, to_leeds(call.arguments))] * (editor == "guardrail")

    @workflow(tools=[update], tool_guardrails=guardrails)
    async def flow(ctx, message):
        await ctx.call(update, changes=Move(town="York", on=day))

    chat = (await start(flow)).conversation()
    for approval in (await chat.send("Go")).approvals:
        await chat.decide(approval.id, approve=True, arguments=to_leeds(approval.arguments))
    assert got == [Move(town="Leeds", on=day)]
    assert (got[0].model_fields_set, got[0].on.tzinfo) == ({"town", "on"}, day.tzinfo)


async def test_a_models_long_decimal_is_exact_in_a_nested_argument_a_typed_input_and_an_answer(
    start, emulator
):
    class Payment(BaseModel):
        amount: Decimal

    got, digits = [], "1.234567890123456789"
    written = f'{{"amount": {digits}}}'

    def pay(payments: dict[str, Payment]) -> None:
        got.append(payments["a"].amount)

    @workflow
    async def check(ctx, payment: Payment) -> None:
        got.append(payment.amount)

    calls = [Call("pay", f'{{"payments": {{"a": {written}}}}}'), Call("assign_to_check", written)]
    emulator.play = lambda request: written if request.results else calls
    chat = (await start(Agent("a", tools=[pay], workers=["check"], output=Payment), check)).conversation()
    got.append((await chat.send("Pay")).output.amount)
    assert got == [Decimal(digits)] * 3


@pytest.mark.parametrize(
    ("value", "why"),
    [(SecretStr("x"), "asterisks"), ([datetime(2027, 3, 25, tzinfo=ZoneInfo("Europe/Berlin"))], "its zone")],
)
async def test_an_edit_that_json_would_change_is_refused(start, value, why):
    act = tool(lambda what: None, name="act", approval=True)
    chat = (await start(Agent("a", tools=[act]), play=script(a=[call("act", what=1)]))).conversation()
    (approval,) = (await chat.send("Go")).approvals
    with pytest.raises(InvalidInput, match=why):
        await chat.decide(approval.id, approve=True, arguments={"what": value})
