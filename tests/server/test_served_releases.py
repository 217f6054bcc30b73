"""A server goes on through a deploy."""

import asyncio

from helpers import until
from release_kit import Desk
from server_kit import serving


async def test_a_request_ends_in_its_release_and_its_thread_goes_on_in_the_next(start, emulator, store):
    await (desk := Desk(start, emulator, store)).open()
    async with serving(desk.runtime) as served:
        create = served.openai().responses.create
        first = asyncio.create_task(create(model="none", input="hold"))
        await until(lambda: desk.holding)
        await desk.deploy("v2")
        desk.is_held = False
        second = await create(model="none", input="hi", previous_response_id=(await first).id)
    assert (first.result().output_text, second.output_text) == ("v1", "v2")
    assert [one.turns for one in await desk.runtime.conversations()] == [2]
