"""Staff take control for a `Person`, write as that member, or hand back, without waiting for the user.

Each is a turn of its own, which enters the queue at its head. The member in control hands over as usual,
so its edge's filter runs. See `actors/drivers/takeover.py`.
"""

from collections.abc import Iterable, Iterator

from callboard.journal import records as r
from callboard.messages.errors import Conflict, InvalidInput, NotFound
from callboard.messages.requests import TakeOver
from callboard.messages.transcript import Entry
from callboard.messages.waits import Takeover
from callboard.supervisor.routing import arrivals, turns
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart
from callboard.team.names import suggestion
from callboard.team.remote import has_declared_filter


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
    _check_filters_hold(state.control or chart.first, person, chart)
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


def _check_filters_hold(sender: str, person: str, chart: Chart) -> None:
    """Without an edge to the person, the sender runs the filters of its handoffs. It can run no others."""
    handoffs = {agent.name: [edge.target for edge in agent.handoffs] for agent in chart.agents}
    if sender == person or sender not in handoffs or person in handoffs[sender]:
        return
    guarded = _reach(chart, [sender], past_filters=True) - _reach(chart, [sender, *handoffs[sender]])
    if exposed := guarded & _reach(chart, handoffs[person]):
        raise InvalidInput(
            f"What {sender!r} knows reaches {min(exposed)!r} only through a filter, and {person!r} would be "
            f"a way round it. Give {sender!r} a Handoff({person!r}, filter=...) that says what may pass."
        )


def _reach(chart: Chart, members: Iterable[str], *, past_filters: bool = False) -> set[str]:
    """Handoffs first, and then assignments, since a worker cannot hand off."""
    found = set(members)
    for edges in (
        {agent.name: agent.handoffs for agent in chart.agents},
        {agent.name: agent.workers for agent in chart.agents},
    ):
        ahead = list(found)
        while ahead:
            passable = (one for one in edges[ahead.pop()] if past_filters or not has_declared_filter(one))
            new = {edge.target for edge in passable} - found
            found |= new
            ahead += new
    return found
