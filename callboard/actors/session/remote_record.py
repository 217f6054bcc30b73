"""What a `Remote`'s session knows of the agent elsewhere: what it was sent, and where its task stands."""

from dataclasses import dataclass, field

from callboard.actors.session.changes import RemoteStep

SEND = "remote.send"
"""Each answer is stored as this call's result, for a replay. No tool can have the name."""


@dataclass(slots=True)
class RemoteRecord:
    step: RemoteStep
    sent: set[str] = field(default_factory=set)
    """The keys of all that it has been given, or may have been."""
    taken: set[str] = field(default_factory=set)
    """Those that it is known to have accepted."""
    is_in_doubt: bool = False
    """An earlier try at the newest message may have arrived, whatever becomes of this one."""
    doubted: set[str] = field(default_factory=set)
    """The ids of the answers that may reach the present task at any time."""

    @property
    def is_open(self) -> bool:
        return self.step.is_open

    def apply(self, step: RemoteStep) -> None:
        if step.task != self.step.task:
            self.doubted.clear()
        if step.task and step.stage == "doubted":
            self.doubted.add(step.message)
        self.step = step
        self.is_in_doubt = step.stage == "doubted" or (self.is_in_doubt and step.stage == "sending")
        if step.stage == "unsent":
            self.sent.difference_update(step.keys)
        else:
            self.sent.update(step.keys)
        if step.stage == "working":
            self.taken.update(step.keys)
