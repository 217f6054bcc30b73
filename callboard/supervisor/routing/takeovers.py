"""Staff take control for a `Person`, write as that member, or hand back, without waiting for the user.

Each is a turn of its own, which enters the queue at its head. The member in control hands over as usual,
so its edge's filter runs. See `actors/drivers/takeover.py`.
"""

from collections.abc import Iterator

from callboard.journal import records as r
from callboard.messages.errors import Conflict, InvalidInput, NotFound
from callboard.messages.requests import TakeOver
from callboard.messages.transcript import Entry
from callboard.messages.waits import Takeover
from callboard.supervisor.routing import arrivals, turns
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart
from callboard.team.names import suggestion


def take_over(state: State, request: TakeOver, chart: Chart) -> Iterator[r.Record]:
    # No member reads this entry. By its digest a repeat is told from another use of the id.
    asked = request.model_dump_json(include={"person", "text", "handoff"})
    entry = Entry(id=f"{request.turn}.entry", role="note", author="callboard", text=asked)
    if state.knows(request.turn):
        if state.digests.get(request.turn) != arrivals.digest_of(entry):
            raise Conflict(f"{request.turn!r} is in use in conversation {state.id!r}. Choose another id.")
        return
    if not state.exists:
        raise NotFound(f"There is no conversation {state.id!r}. A takeover needs one that has begun.")
    turns.check_open(state)
    person = _person(state, request, chart)
    if state.turn and state.control == person:
        raise Conflict(f"{person!r} is to answer a message already. Read it, and resolve that.")
    if (state.turn and state.turn.takeover) or any(queued.takeover for queued in state.queue):
        raise Conflict(f"Another takeover of conversation {state.id!r} is under way.")
    takeover = Takeover(person=person, text=request.text, handoff=request.handoff, by=request.by)
    yield r.Queued(turn=request.turn, entry=entry, takeover=takeover)
    if state.turn:
        yield from turns.cancel(state, request.by)


def _person(state: State, request: TakeOver, chart: Chart) -> str:
    people = {one.name: one for one in chart.agents if one.kind == "person"}
    if not people:
        raise InvalidInput("The team has no Person who could take over. Add one, as in Person('staff').")
    name = request.person or (state.control if state.control in people else None) or next(iter(people))
    if name not in people:
        raise InvalidInput(f"The team has no Person {name!r}. {suggestion(name, people)}")
    targets = [edge.target for edge in people[name].handoffs]
    if request.handoff is not None and request.handoff not in targets:
        hint = suggestion(request.handoff, targets)
        raise InvalidInput(f"{name!r} cannot hand off to {request.handoff!r}. {hint}")
    return name
