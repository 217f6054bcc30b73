"""What is put into a conversation's data reads back as it was, or is refused."""

import copy
import json
from datetime import datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from helpers import echo
from pydantic import AnyUrl, BaseModel, SecretStr

from callboard import Agent, Context, InvalidInput, TurnFailed, workflow
from callboard.messages.typed.data_values import TAG
from callboard.testing import call, script


class Plan(Enum):
    PRO = "pro"


class Cart(BaseModel):
    total: Decimal
    note: str = ""


class Login(BaseModel):
    password: SecretStr


VALUES = {
    "amount": Decimal("1.234567890123456780"),
    "due": datetime(2027, 3, 25, 9, tzinfo=ZoneInfo("Europe/Berlin")),
    "nested": [{1: (2, 3), "1": {Plan.PRO}}, UUID(int=7)],
    "cart": Cart(total=Decimal("9.90")),
    "page": AnyUrl("https://example.com"),
    "lookalikes": {TAG: TAG + '["date","2027-01-01"]'},
}


@pytest.mark.parametrize("writer", ["tool", "send", "set_data"])
async def test_values_read_back_as_they_were_after_a_restart(start, writer):
    seen = []

    def keep(ctx: Context):
        ctx.data.update(VALUES if writer == "tool" else {})

    def look(ctx: Context):
        seen.append(dict(ctx.data))

    @workflow(tools=[keep, look])
    async def desk(ctx, message):
        await ctx.call(keep if message == "keep" else look)
        return repr(dict(sorted(ctx.data.items())))

    chat = (await start(desk)).conversation("c")
    await chat.send("keep", data=VALUES if writer == "send" else None)
    await chat.set_data(VALUES if writer == "set_data" else {})
    chat = (await start(desk)).conversation("c")
    assert (await chat.send("look")).text == repr(dict(sorted(VALUES.items())))
    for data in (*seen, await chat.data()):
        assert data == VALUES and data["due"].tzinfo.key == "Europe/Berlin"
        assert data["cart"].model_fields_set == {"total"}
    exported = json.loads(json.dumps(await chat.export()))["data"]
    assert (exported["amount"], exported["cart"]) == ("1.234567890123456780", {"total": "9.90", "note": ""})


@pytest.mark.parametrize("value", [SecretStr("x"), [Login(password="x")], object(), iter([1])])
async def test_what_would_change_is_refused(start, value):
    def keep(ctx: Context):
        ctx.data["it"] = value

    chat = (await start(Agent("a", tools=[keep]), play=script(a=[call("keep"), echo]))).conversation()
    with pytest.raises(InvalidInput, match=r"data\['it'\] cannot be stored"):
        await chat.send("Go", data={"it": value})
    assert "data['it'] cannot be stored" in (await chat.send("Go")).text
    assert await chat.data() == {}


async def test_a_write_outside_a_tool_is_refused_and_not_lost(start):
    def instructions(ctx):
        copy.deepcopy(ctx.data)["harmless"] = json.dumps(ctx.data)
        ctx.data["greeted"] = True

    chat = (await start(Agent("a", instructions=instructions))).conversation()
    with pytest.raises(TurnFailed, match="Only a tool can write"):
        await chat.send("Go", data={"a": 1})
