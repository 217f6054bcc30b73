"""The answers to requests that only read a conversation."""

from callboard.messages import requests as q
from callboard.messages.errors import NotFound
from callboard.supervisor.routing import queries
from callboard.supervisor.routing.outlines import events_of_turns, missed_before, outlines
from callboard.supervisor.routing.state import State


def answer_read(state: State, request: int, read: q.Read) -> q.CallerResponse:
    match read.part:
        case "transcript" if read.awaited:
            return q.CallerResponse(id=request, entries=queries.shown_to_person(state, read.awaited))
        case "transcript":
            return q.CallerResponse(id=request, entries=tuple(state.transcript))
        case "data":
            return q.CallerResponse(id=request, data=state.data)
        case "assignments":
            return q.CallerResponse(id=request, assignments=queries.assignments(state))
        case "outlines":
            return q.CallerResponse(id=request, outlines=outlines(state))
        case "events" if read.seqs:
            found = (state.events.at(seq) for seq in read.seqs if 0 < seq <= len(state.events))
            return q.CallerResponse(id=request, events=tuple(found))
        case "events" if read.awaited:
            about = (e for e in state.events if (one := e.approval or e.pending) and one.id == read.awaited)
            return q.CallerResponse(id=request, events=tuple(about))
        case "events" if read.after is not None:
            return q.CallerResponse(id=request, events=tuple(state.events.after(read.after)))
        case "call":
            messages, about_call = queries.around_call(state, read.awaited or "")
            return q.CallerResponse(id=request, entries=messages, events=about_call)
        case "events":
            return q.CallerResponse(id=request, events=tuple(events_of_turns(state, set(read.turns or ()))))
        case "missed":
            (turn,) = read.turns or ("",)
            return q.CallerResponse(id=request, events=tuple(missed_before(state, turn)))
        case "summary" | "all" if not state.exists:
            raise NotFound(f"There is no conversation {state.id!r}.")
        case "summary":
            return q.CallerResponse(id=request, summaries=(state.summary(),))
        case _:
            entries, events = tuple(state.transcript), tuple(state.events)
            return q.CallerResponse(
                id=request,
                summaries=(state.summary(),),
                entries=entries,
                events=events,
                data=state.data,
                assignments=queries.assignments(state),
            )
