"""The one step loop. A fresh job, a resumed one and one recovered after a crash all start at the top."""

import logging

from callboard.actors import inbox, user_code
from callboard.actors.drivers.model import think
from callboard.actors.drivers.model_response import take_response
from callboard.actors.job import Desk
from callboard.actors.tools.calls import Calls
from callboard.actors.tools.toolset import make_offer
from callboard.actors.transfers import FilterFailed
from callboard.messages.errors import CallboardError, Problem, TurnFailed
from callboard.messages.steps import Fail, Finish, Then

log = logging.getLogger("callboard")


async def work(desk: Desk) -> Then:
    """Take the job as far as it goes here, and say how that ends."""
    try:
        await inbox.receive(desk)
        offer = await make_offer(desk) if desk.session.exchange else {}
        while True:
            exchange = desk.session.exchange
            if exchange and exchange.calls and (ending := await Calls(desk, exchange, offer).answer()):
                return ending
            await desk.obtain_permit()
            offer = await make_offer(desk)
            if finish := await take_response(desk, await think(desk, offer)):
                return await _finish(desk, finish)
    except CallboardError as error:
        desk.channel.reset()
        return Fail(problem=Problem.of(error), whole_turn=isinstance(error, FilterFailed))
    except Exception as error:
        log.exception("Agent %r failed unexpectedly", desk.agent.name)
        return Fail(
            problem=Problem.of(TurnFailed(f"Agent {desk.agent.name!r} failed: {user_code.describe(error)}"))
        )


async def _finish(desk: Desk, finish: Finish) -> Finish:
    if desk.role.close_when and not desk.job.assignment:
        desk.unsaved.close |= bool(
            await user_code.consult("closing condition", desk.role.close_when, desk.context())
        )
    return finish
