"""Asking the user's function which model a call is to use."""

import asyncio

from callboard.actors.user_code import consult
from callboard.messages.errors import TeamError, TurnFailed
from callboard.team.agent import ModelChoice
from callboard.team.context import Context
from callboard.team.model import Model
from callboard.team.prices import check_priced
from callboard.team.signatures import name_of


async def chosen_model(choose: ModelChoice, ctx: Context, *, needs_price: bool) -> Model:
    model = await consult("model function", choose, ctx)
    if not isinstance(model, Model):
        raise TurnFailed(
            f"The model function {name_of(choose)!r} of agent {ctx.agent!r} gave {type(model).__name__}, "
            "not a Model."
        )
    if needs_price and (model.fallback or not model.price):
        try:
            await asyncio.to_thread(check_priced, model, "The limit on cost")  # It may load the table.
        except TeamError as error:
            raise TurnFailed(str(error)) from None
    return model
