"""`callboard show`."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import typer
from rich.text import Text

from callboard.cli.event_formatter import EventFormatter
from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    ErrorOption,
    JsonOption,
    OptionalTeam,
    SinceOption,
    StoreOption,
    TenantOption,
    WrongUsage,
    failure_filter,
)
from callboard.cli.records.call_listing import call_listing
from callboard.cli.teams import attached_or_stored, local_time
from callboard.cli.text import (
    aligned,
    as_json,
    console,
    counted,
    dollars,
    marked,
    one_line,
    plain,
    usage_text,
)
from callboard.cli.turns.replies import command_line
from callboard.journal.formats import failure_of
from callboard.messages.errors import NotFound
from callboard.messages.events import Assignment, Event, Summary
from callboard.requests import Export, Exported

_MOST_SIBLINGS = 20
_LONGEST = 500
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
    result: Annotated[
        str | None,
        typer.Option(metavar="ID", help="With -c: print the whole result of this call or assignment."),
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="List those whose newest turn failed.")] = False,
    error: ErrorOption = None,
    since: SinceOption = None,
    tenant: TenantOption = None,
    json: JsonOption = False,
    deployed: DeployedOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
) -> None:
    """List stored conversations, or show one's transfers, tools, assignments and cost."""
    parts = {"--assignments": assignments, "--calls": calls, "--result": result is not None}
    wanted = [option for option, is_given in parts.items() if is_given]
    if wanted and conversation is None:
        raise WrongUsage(f"{wanted[0]} needs -c ID.")
    if len(wanted) > 1:
        raise WrongUsage(f"Give {wanted[0]} or {wanted[1]}, not both.")
    narrowed = failure_filter(since, error, tenant)
    if conversation is not None and (failed or narrowed):
        raise WrongUsage(
            "--failed, --error, --since and --tenant narrow the list, so they do not go with -c."
        )
    with attached_or_stored(team, store, deployed, address) as runtime:
        if conversation is None:
            _list(runtime.conversations(limit=limit + 1, failed=failed, **narrowed), limit, json=json)
            return
        chat = runtime.conversation(conversation)
        try:
            whole = chat.ask(Export())
        except NotFound as error:
            raise NotFound(f"{error} Leave out -c to list those that there are.") from None
        if result is not None:
            print((as_json if json else plain)(chat.result(result)))
        elif calls and json:
            _print_list(call.model_dump(mode="json") for call in chat.model_calls())
        elif calls:
            print("\n".join(call_listing(chat.model_calls())) or "No model has been called.")
        elif json:
            print(as_json(chat.export(brief=True)["assignments"] if assignments else chat.export(), indent=2))
        else:
            if not assignments:
                which = ["--deployed", deployed] if deployed else filter(None, [team])
                again = command_line("show", *which, "-c", chat.id, store=store, address=address)
                timeline = Text("\n").join(_timeline(whole, again))
                console().print(timeline, end="\n\n" if whole.assignments else "\n")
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


def _standing(summary: Summary) -> str:
    return f"failed ({code})" if (code := failure_of(summary)) else summary.status


def _row(summary: Summary) -> tuple[str, ...]:
    return (
        one_line(summary.id),
        local_time(summary.updated_at),
        _standing(summary),
        one_line(summary.agent or ""),
        str(summary.turns),
        marked(f"{summary.usage.total_tokens:,}", summary.usage),
        marked(dollars(summary.usage.cost), summary.usage),
        one_line(summary.title, 40),
    )


def _timeline(whole: Exported, command: str) -> Iterator[Text]:
    summary = whole.summary
    lines, began, is_cut = EventFormatter(longest=_LONGEST), summary.created_at, False
    yield Text(f"{one_line(summary.id)}: {_standing(summary)}, {counted(summary.turns, 'turn')}", "bold")
    for event in whole.events:
        at = event.at or began
        if event.type in ("input", "retry", "takeover") and not event.assignment:
            began = at
            yield Text(f"\n{local_time(at)}  {one_line(event.turn)}", "dim")
        if line := lines.of(event) or _ending(event):
            used = None if event.type in ("done", "failed") else event.usage
            tokens = f"  [{marked(counted(used.total_tokens, 'token'), used)}]" if used else ""
            yield Text.assemble(
                (f"{at - began:7.2f}s ", "dim"), line, (_whole_result(event), "dim"), (tokens, "dim")
            )
            is_cut |= line.plain.endswith("…") or bool(_whole_result(event))
        if event.reply and event.reply.status != "waiting" and len(event.reply.usage_by_agent) > 1:
            for agent, usage in event.reply.usage_by_agent.items():
                yield Text(f"{'':11}{one_line(agent)}: {usage_text(usage)}", "dim")
    if is_cut:
        yield Text(f"\nLong texts are cut. To see one result whole: {command} --result ID", "dim")
        yield Text(f"To see everything: {command} --json", "dim")
    yield Text(f"\nIn all: {usage_text(summary.usage)}")


def _whole_result(event: Event) -> str:
    """The size and the id of a result that is cut."""
    id = {"tool_result": event.call, "return": event.assignment}.get(event.type)
    if not id or len(event.text or "") <= _LONGEST:
        return ""
    size = f"over {event.omitted:,}" if event.omitted else f"{len(event.text or ''):,}"
    return f"  [{size} characters: --result {one_line(id)}]"


def _ending(event: Event) -> Text | None:
    spent = f" ({usage_text(event.usage)})" if event.usage else ""
    if event.error:
        return Text(f"failed{spent}: {one_line(event.error.message)}", "red")
    if event.reply:
        took, release = event.reply.seconds, event.reply.release
        times = f", waiting {took.waiting:.2f}s, model {took.model:.2f}s, tools {took.tools:.2f}s"
        known = (times if took.model or took.tools else "") + (f", release {release}" if release else "")
        return Text(f"{event.reply.status}{spent}{known}", "dim")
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
    why = f" ({one_line(one.result or '', 120)})" if one.status in ("failed", "asked") else ""
    figures = (
        str(one.attempts),
        seconds,
        marked(f"{one.usage.total_tokens:,}", one.usage),
        marked(dollars(one.usage.cost), one.usage),
    )
    task = f"{one.tool} {one.task}" if one.tool else one.task
    # Without a handle, the id is the only name that `callboard tell` knows it by.
    why += f" ({one.id})" if one.ended_at is None and not (one.handle or one.tool) else ""
    name = one_line(one.handle or one.worker) + (" (again)" if one.follows else "")
    return (indent + name, one.status, *figures, one_line(task, 60) + why)
