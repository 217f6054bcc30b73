"""A model for tests of work that outlives a turn."""

from helpers import collect, until
from workflow_kit import Workers


class Planner(Workers):
    """Does what `plans` has for a message, and repeats results and notes. Tasks go as with `Workers`."""

    def __init__(self):
        super().__init__()
        self.plans = {}

    async def __call__(self, request):
        if request.results and not request.last.name.startswith("transfer_to"):
            return " | ".join(result.text for result in request.results)
        said = [text for text in request.texts("user") if not text.startswith(f"You are {request.agent}.")]
        text = said[-1].rpartition("]\n")[2]
        if text.startswith("Your task: "):
            return await super().__call__(request)
        plan = self.plans.get((request.agent, text)) or self.plans.get(text)
        if plan:
            return plan(request) if callable(plan) else plan
        return f"heard {text}" if said[-1].startswith("[Note from") else f"re {text}"


async def events_of(chat, *types):
    return [event for event in await collect(chat.events()) if event.type in types]


async def at_rest(chat):
    """Waits until nothing runs or is yet to come, and gives what the members have said."""

    async def is_over():
        summary = await chat.summary()
        return summary.status == "idle" and not (summary.background or summary.timers)

    await until(is_over)
    return [entry.text for entry in await chat.transcript() if entry.role == "assistant"]
