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
    doubted: set[str] = field(default_factory=set)
    """The ids of the messages that may arrive at any time. If there is a task, they are answers to it."""

    @property
    def is_open(self) -> bool:
        """An answer in doubt may have set its task going."""
        return self.step.is_open or bool(self.step.task and self.doubted)

    def apply(self, step: RemoteStep) -> None:
        if step.task != self.step.task:
            self.doubted.clear()
        if step.stage == "doubted":
            self.doubted.add(step.message)
        self.step = step
        if step.stage == "unsent":
            self.sent.difference_update(step.keys)
        else:
            self.sent.update(step.keys)
        if step.stage == "working":
            self.taken.update(step.keys)
