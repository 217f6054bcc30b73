"""One model call, under a permit and inside the user's hooks."""

from callboard.actors import spans, user_code
from callboard.actors.job import JobContext
from callboard.models.view import Completion, Listener, ModelError, Prompt
from callboard.team.context import ModelCall
from callboard.team.model import Model


class NullListener:
    """A listener for text that no caller may see, or not yet."""

    def text(self, delta: str) -> None:
        pass

    def reset(self) -> None:
        pass


async def ask(job: JobContext, model: Model, prompt: Prompt, listener: Listener) -> Completion:
    async def complete() -> Completion:
        try:
            work = job.replica.models.complete(model, prompt, listener)
            completion = await spans.model_call(job, model, prompt, work)
        except ModelError as error:
            job.spend(error.usage.model_copy(update={"model_calls": 1}))
            raise
        job.spend(completion.usage)
        return completion

    await job.obtain_permit()
    if not job.role.hooks:
        return await complete()
    action = ModelCall(model.name, prompt.instructions, tuple(tool.name for tool in prompt.tools))
    return await user_code.observed(job.role.hooks, job.context(), action, complete)
