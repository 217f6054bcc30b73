"""`callboard show`."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import typer
from rich.text import Text

from callboard.cli.event_formatter import EventFormatter
from callboard.cli.options import JsonOption, OptionalTeam, StoreOption, WrongUsage
from callboard.cli.records.call_listing import call_listing
from callboard.cli.teams import local_time, reading
from callboard.cli.text import aligned, as_json, console, counted, dollars, marked, one_line, usage_text
from callboard.messages.errors import NotFound
from callboard.messages.events import Assignment, Event, Summary
from callboard.requests import Export, Exported

_MOST_SIBLINGS = 20
_HEADS = ("WORKER", "STATUS", "ATTEMPTS", "TIME", "TOKENS", "COST", "TASK")


def show(
    team: OptionalTeam = None,
    conversation: Annotated[
        str | None, typer.Option("--conversation", "-c", metavar="ID", help="Show this one's timeline.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, metavar="N", help="How many to list.")] = 50,
    assignments: Annotated[
        bool, typer.Option("--assignments", help="With -c: show only the assignments, and all of them.")
    ] = False,
    calls: Annotated[
        bool, typer.Option("--calls", help="With -c: show what each model call was sent, and its response.")
    ] = False,
    json: JsonOption = False,
    store: StoreOption = None,
) -> None:
    """List stored conversations, or show one's transfers, tools, assignments and cost."""
    if (assignments or calls) and conversation is None:
        raise WrongUsage(f"{'--calls' if calls else '--assignments'} needs -c ID.")
    if assignments and calls:
        raise WrongUsage("Give --assignments or --calls, not both.")
    with reading(team, store) as runtime:
        if conversation is None:
            _list(runtime.conversations(limit=limit + 1), limit, json=json)
            return
        chat = runtime.conversation(conversation)
        try:
            whole = chat.ask(Export())
        except NotFound as error:
            raise NotFound(f"{error} Leave out -c to list those that there are.") from None
        if calls and json:
            _print_list(call.model_dump(mode="json") for call in chat.model_calls())
        elif calls:
            print("\n".join(call_listing(chat.model_calls())) or "No model has been called.")
        elif json:
            print(as_json(chat.export()["assignments"] if assignments else chat.export(), indent=2))
        else:
            if not assignments:
                console().print(Text("\n").join(_timeline(whole)), end="\n\n" if whole.assignments else "\n")
            if assignments or whole.assignments:
                print(*assignment_tree(whole.assignments, whole=assignments), sep="\n")


def _list(found: Sequence[Summary], limit: int, *, json: bool) -> None:
    if json:
        print(as_json([summary.model_dump(mode="json") for summary in found[:limit]], indent=2))
        return
    if not found:
        print("There are no conversations.")
        return
    rows: list[tuple[str, ...]] = [
        ("CONVERSATION", "UPDATED", "STATUS", "AGENT", "TURNS", "TOKENS", "COST", "FIRST MESSAGE")
    ]
    rows += map(_row, found[:limit])
    print(*aligned(rows), sep="\n")
    if len(found) > limit:
        print(f"These are the newest {limit}. For more, raise --limit.")


def _print_list(items: Iterable[object]) -> None:
    """One at a time, since each model call repeats its whole history."""
    separator = "["
    for item in items:
        print(separator, "  " + as_json(item, indent=2).replace("\n", "\n  "), sep="\n", end="")
        separator = ","
    print("[]" if separator == "[" else "\n]")


def _row(summary: Summary) -> tuple[str, ...]:
    return (
        one_line(summary.id),
        local_time(summary.updated_at),
        summary.status,
        one_line(summary.agent or ""),
        str(summary.turns),
        marked(f"{summary.usage.total_tokens:,}", summary.usage),
        marked(dollars(summary.usage.cost), summary.usage),
        one_line(summary.title, 40),
    )


def _timeline(whole: Exported) -> Iterator[Text]:
    summary = whole.summary
    lines, began = EventFormatter(whole=True), summary.created_at
    yield Text(f"{one_line(summary.id)}: {summary.status}, {counted(summary.turns, 'turn')}", "bold")
    for event in whole.events:
        at = event.at or began
        if event.type in ("input", "retry") and not event.assignment:
            began = at
            yield Text(f"\n{local_time(at)}  {one_line(event.turn)}", "dim")
        if line := lines.of(event) or _ending(event):
            used = None if event.type in ("done", "failed") else event.usage
            tokens = f"  [{marked(counted(used.total_tokens, 'token'), used)}]" if used else ""
            yield Text.assemble((f"{at - began:7.2f}s ", "dim"), line, (tokens, "dim"))
        if event.reply and event.reply.status != "waiting" and len(event.reply.usage_by_agent) > 1:
            for agent, usage in event.reply.usage_by_agent.items():
                yield Text(f"{'':11}{one_line(agent)}: {usage_text(usage)}", "dim")
    yield Text(f"\nIn all: {usage_text(summary.usage)}")


def _ending(event: Event) -> Text | None:
    spent = f" ({usage_text(event.usage)})" if event.usage else ""
    if event.error:
        return Text(f"failed{spent}: {one_line(event.error.message)}", "red")
    if event.reply:
        return Text(f"{event.reply.status}{spent}", "dim")
    return Text("closed", "dim") if event.type == "closed" else None


def assignment_tree(assignments: Sequence[Assignment], *, whole: bool) -> Iterator[str]:
    """Unless `whole`, a long run of siblings is cut to those that most need a look."""
    children: defaultdict[str | None, list[Assignment]] = defaultdict(list)
    for one in assignments:
        children[one.parent].append(one)

    def rows(parent: str | None, indent: str) -> Iterator[tuple[str, ...]]:
        siblings = children[parent]
        left_out = [] if whole else sorted(siblings, key=_is_routine)[_MOST_SIBLINGS:]
        hidden = {one.id for one in left_out}
        for one in siblings:
            if one.id not in hidden:
                yield _assignment_row(one, indent)
                yield from rows(one.id, indent + "  ")
        if left_out:
            rest = f"{_tally(left_out)}. To list them, add --assignments."
            yield (f"{indent}{len(left_out):,} more", "", "", "", "", "", rest)

    yield f"{counted(len(assignments), 'assignment')}: {_tally(assignments) or 'none was given'}"
    if assignments:
        yield from aligned([_HEADS, *rows(None, "")])


def _is_routine(one: Assignment) -> bool:
    return one.status in ("done", "queued", "cancelled") and one.attempts <= 1


def _tally(assignments: Iterable[Assignment]) -> str:
    return ", ".join(f"{n:,} {status}" for status, n in Counter(one.status for one in assignments).items())


def _assignment_row(one: Assignment, indent: str) -> tuple[str, ...]:
    seconds = "" if one.started_at is None else f"{(one.ended_at or time.time()) - one.started_at:,.2f}s"
    why = f" ({one_line(one.result or '', 120)})" if one.status == "failed" else ""
    figures = (
        str(one.attempts),
        seconds,
        marked(f"{one.usage.total_tokens:,}", one.usage),
        marked(dollars(one.usage.cost), one.usage),
    )
    task = f"{one.tool} {one.task}" if one.tool else one.task
    return (indent + one_line(one.worker), one.status, *figures, one_line(task, 60) + why)
