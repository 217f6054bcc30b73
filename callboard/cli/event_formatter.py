"""An event as a line for a person to read, the same while it happens and in a stored timeline."""

from rich.text import Text

from callboard.cli.teams import local_time
from callboard.cli.text import arguments_in, call_text, one_line, pending_text, plain
from callboard.messages.envelopes import USER
from callboard.messages.events import Event

_BRIEF = 160
_SPOKEN = ("message_worker", "ask_assigner")
"""What these calls say has an event of its own: a correction, a follow-up or a question."""
_COLOURS = ("cyan", "green", "magenta", "blue", "yellow", "bright_cyan", "bright_green", "bright_magenta")


class EventFormatter:
    """Remembers who is at work, so that each worker's lines are indented and carry its own name."""

    def __init__(self, *, longest: int = _BRIEF) -> None:
        """A longer text is cut, unless the user or an agent in control said it."""
        self._longest = longest
        self._styles: dict[str, str] = {}
        self._workers: dict[str | None, tuple[str, int]] = {}
        self._assigned: dict[tuple[str, str], int] = {}
        self._supervised: set[str | None] = set()
        """The agents at either end of a supervised assignment."""
        self._asking: set[str | None] = set()

    def name(self, agent: str, assignment: str | None = None) -> Text:
        style = self._styles.setdefault(agent, f"bold {_COLOURS[len(self._styles) % len(_COLOURS)]}")
        return Text(one_line(self._workers.get(assignment, (agent, 0))[0]), style)

    def indent(self, assignment: str | None) -> str:
        return "  " * (self._workers.get(assignment, ("", 1))[1] + 1) if assignment else "  "

    def message(self, agent: str, text: str) -> Text:
        return Text.assemble(self.name(agent), ": ", _hanging(text))

    def of(self, event: Event) -> Text | None:
        """None for an event that says nothing new. Give each stored event once, in order."""
        if event.type == "assignment":
            self._meet_worker(event)
        elif event.type == "return" and event.outcome == "asked":
            self._asking.add(event.assignment)
        if event.type == "input":
            files = event.entry.attachments if event.entry else ()
            attached = "".join(f" [{one.filename or one.kind}]" for one in files)
            return user_message((event.text or "") + attached)
        if event.is_progress:
            speaker = self.name(event.agent, event.assignment)
            return Text.assemble(
                self.indent(event.assignment), speaker, ": ", (one_line(event.text or ""), "italic")
            )
        if event.type == "message" and not event.assignment:
            return self.message(event.agent, event.text or "")
        if not (action := self.action(event)):
            return None
        return Text.assemble(
            self.indent(event.assignment), self.name(event.agent, event.assignment), " ", action
        )

    def action(self, event: Event) -> Text | None:
        """The part of the event's line that follows the agent's name."""
        text, tool = one_line(event.text or "", self._longest), one_line(event.tool or "")
        worker = self.name(event.target or "", event.envelope) if event.type == "assignment" else Text()
        detail, by = f": {text}" if text else "", f" by {one_line(event.by)}" if event.by else ""
        match event.type:
            case "message":
                return Text(f"says{detail}", "dim")
            case "handoff":
                return Text.assemble(("hands off to ", "dim"), self.name(event.target or ""), (detail, "dim"))
            case "assignment" if event.follows in self._asking:
                return Text.assemble(("answers ", "dim"), worker, (detail, "dim"))
            case "assignment" if event.follows:
                return Text.assemble(("sends ", "dim"), worker, (f" back{detail}", "dim"))
            case "assignment" if event.outcome == "background":
                what = Text(tool, "dim") if tool else Text.assemble(worker, (detail, "dim"))
                return Text.assemble(("leaves to the background: ", "dim"), what)
            case "assignment":
                return Text.assemble(("assigns ", "dim"), worker, (detail, "dim"))
            case "correction":
                sender = event.by or ("you" if event.sender == USER else event.sender or "")
                return Text(f"is told by {one_line(sender)}{detail}", "yellow")
            case "return" if event.outcome == "asked":
                return Text.assemble(("asks ", "yellow"), self.name(event.target or ""), (detail, "yellow"))
            case "return" if event.outcome == "done" and event.assignment == event.turn:
                return Text("is done in the background", "dim")
            case "return" if event.outcome == "done":
                return Text.assemble(("returns to ", "dim"), self.name(event.target or ""))
            case "return":
                return Text(f"returns {event.outcome}{detail}", "red")
            case "takeover":
                return Text(f"gives way to {one_line(event.by or 'staff')}", "yellow")
            case "retry" if event.assignment:
                return Text(f"failed, and will try again{detail}", "yellow")
            case "retry":
                return Text("goes on from where the turn failed", "dim")
            case "tool_call" | "tool_result" if (
                event.tool in _SPOKEN and event.agent in self._supervised and event.outcome in (None, "ok")
            ):
                return None
            case "progress":
                return Text(f"is in {tool}{detail}" if tool else f"is at work{detail}", "dim")
            case "compaction":
                how = (
                    "summarises its older history" if event.outcome == "summarised" else "clears old results"
                )
                return Text(f"{how} to make room", "dim")
            case "tool_call":
                return Text(f"calls {one_line(call_text(tool, arguments_in(event)), self._longest)}", "dim")
            case "tool_result" if event.outcome == "ok":
                return Text(f"gets{detail}", "dim")
            case "tool_result":
                outcome = (event.outcome or "").replace("_", " ")
                return Text(f"gets no result from {tool}{detail or f': {outcome}'}", "yellow")
            case "warning":
                return Text(f"warns{detail}", "yellow")
            case "approval" if event.approval:
                return Text(f"needs approval for {one_line(event.approval.tool)}", "yellow")
            case "decision" if event.approval:
                return Text(
                    f"hears that {one_line(event.approval.tool)} is {event.outcome}{by}{detail}", "dim"
                )
            case "pending" if event.pending:
                return Text(one_line(pending_text(event.pending), self._longest), "yellow")
            case "resolution" if event.outcome in ("expired", "lapsed"):
                return Text(f"waits no longer: the call has {event.outcome}", "yellow")
            case "resolution" if by:
                return Text(f"is answered{by}", "dim")
            case "scheduled" if event.due_at:
                return Text(f"will get a note at {local_time(event.due_at)}{detail}", "dim")
            case "note" if event.entry:
                return Text(f"gets a note from {one_line(event.entry.author)}{detail}", "dim")
            case "queued" if event.entry and event.entry.role == "user":
                return Text(f"has a message in the queue{detail}", "dim")
        return None

    def _meet_worker(self, event: Event) -> None:
        target = event.target or ""
        count = self._assigned[event.turn, target] = self._assigned.get((event.turn, target), 0) + 1
        depth = self._workers.get(event.assignment, ("", 0))[1] + 1
        self._workers[event.envelope] = (
            event.handle or (target if count == 1 else f"{target} #{count}"),
            depth,
        )
        if event.handle:
            self._supervised |= {event.agent, target}


def user_message(text: str) -> Text:
    return Text.assemble(("you", "bold"), ": ", _hanging(text))


def _hanging(text: str) -> str:
    """Later lines are indented, so that none can pass for another speaker's."""
    return plain(text.strip()).replace("\n", "\n  ")
