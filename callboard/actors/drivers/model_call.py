"""One model call, under a permit and inside the user's hooks."""

from callboard.actors import spans, user_code
from callboard.actors.job import Desk
from callboard.models.view import Completion, Listener, ModelError, Prompt
from callboard.team.context import ModelCall
from callboard.team.model import Model


class Silence:
    """A listener for text that no caller may see, or not yet."""

    def text(self, delta: str) -> None:
        pass

    def reset(self) -> None:
        pass


async def ask(desk: Desk, model: Model, prompt: Prompt, listener: Listener) -> Completion:
    async def complete() -> Completion:
        try:
            work = desk.equipment.models.complete(model, prompt, listener)
            completion = await spans.model_call(desk, model, prompt, work)
        except ModelError as error:
            desk.spend(error.usage.model_copy(update={"model_calls": 1}))
            raise
        desk.spend(completion.usage)
        return completion

    await desk.obtain_permit()
    if not desk.role.hooks:
        return await complete()
    action = ModelCall(model.name, prompt.instructions, tuple(tool.name for tool in prompt.tools))
    return await user_code.observed(desk.role.hooks, desk.context(), action, complete)
