from pydantic import BaseModel

from callboard import Agent


class Before(BaseModel):
    cents: int


class WithDefault(Before):
    currency: str = "EUR"


class WithRequired(Before):
    currency: str


async def test_an_old_answer_that_no_longer_fits_is_a_dict_and_the_log_says_why(start, caplog):
    runtime = await start(Agent("a", output=Before), play=lambda _: '{"cents": 5}')
    await runtime.conversation("c").send("go", id="first")

    runtime = await start(Agent("a", output=WithDefault))
    assert (await runtime.conversation("c").wait()).output == WithDefault(cents=5)
    assert caplog.messages == []

    runtime = await start(Agent("a", output=WithRequired))
    assert (await runtime.conversation("c").wait()).output == {"cents": 5}
    (warning,) = caplog.messages
    assert (
        "turn 'first' in conversation 'c' no longer fits WithRequired (currency: Field required)" in warning
    )
