"""The one step loop. A fresh job, a resumed one and one recovered after a crash all start at the top."""

import logging

from callboard.actors import inbox, user_code
from callboard.actors.drivers.background_call import BackgroundCallDriver
from callboard.actors.drivers.driver import Driver
from callboard.actors.drivers.note_filter import NoteFilterDriver
from callboard.actors.drivers.takeover import (
    TakeoverDriver,
    is_driven_by_staff,
    requests_held,
    would_run_again,
)
from callboard.actors.job import JobContext
from callboard.actors.tools.calls import CallRunner
from callboard.actors.transfers import FilterFailed
from callboard.messages.errors import CallboardError, Problem, TurnFailed
from callboard.messages.steps import Fail, Finish, Then

log = logging.getLogger("callboard")


async def run_job(job: JobContext, driver: Driver) -> Then:
    """Take the job as far as it goes here, and say how that ends."""
    calls = CallRunner(job)
    if job.background_call or job.internal == "filter":
        driver = BackgroundCallDriver() if job.background_call else NoteFilterDriver()
    elif (takeover := job.frame.takeover) and is_driven_by_staff(job, takeover):
        driver = TakeoverDriver(takeover)
    try:
        if job.playback:
            await job.playback.before_job(job)
        await job.load_session()
        held = requests_held(job)
        await inbox.receive(job)
        if would_run_again(job, held):
            return Finish(text="")
        if job.session.exchange:
            await job.refresh_toolset()
        while True:
            if ending := await calls.answer(driver) or await driver.next_step(job):
                return await _finish(job, ending) if isinstance(ending, Finish) else ending
    except CallboardError as error:
        job.channel.reset()
        return Fail(problem=Problem.of(error), whole_turn=isinstance(error, FilterFailed))
    except Exception as error:
        log.exception("Agent %r failed unexpectedly", job.agent.name)
        return Fail(
            problem=Problem.of(TurnFailed(f"Agent {job.agent.name!r} failed: {user_code.describe(error)}"))
        )
    finally:
        calls.cancel_running()


async def _finish(job: JobContext, finish: Finish) -> Finish:
    if job.role.close_when and not job.assignment:
        job.unsaved.close |= bool(
            await user_code.consult("closing condition", job.role.close_when, job.context())
        )
    return finish
