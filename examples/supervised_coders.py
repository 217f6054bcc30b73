"""A lead with three long-running coders. It corrects one, answers another, and sends the third back.

python examples/supervised_coders.py
"""

import asyncio
import os
import re

from offline import with_any_model

from callboard import Agent, Context, Conversation, Event, Limits, Runtime, Team, Worker
from callboard.requests import ListEvents
from callboard.testing import Request, assign, call

PACKAGES = ("billing", "shipping", "search")


def list_files(package: str) -> list[str]:
    """List the files of a package."""
    return [f"{package}/part_{number}.py" for number in range(30)]


async def port_file(ctx: Context, path: str, keep_old_names: bool = False) -> str:
    """Port one file to the new logging library."""
    ctx.progress(f"rewriting {path}")
    await asyncio.sleep(0.1)  # Stands in for real work.
    ctx.data[path] = "ported, with its old names" if keep_old_names else "ported"
    return f"{path} is {ctx.data[path]}."


def run_tests(ctx: Context, package: str) -> str:
    """Run a package's tests. The log is long, so the model sees its ends and can search the rest."""
    lines = []
    for path in list_files(package):
        lines += (f"{path}::test_{number} passed" for number in range(200))
        lines += [] if path in ctx.data else [f"FAILED {path} still uses the old library"]
    return "\n".join(lines)


team = Team(
    Agent(
        "lead",
        instructions=f"Give each of the packages {', '.join(PACKAGES)} to a coder. "
        "Pass on what the user asks for, and answer the coders' questions. "
        "When one is done, run its tests, and send it back if any FAILED.",
        tools=[run_tests],
        workers=[Worker("coder", background=True, supervise=True, limits=Limits(model_calls=100))],
    ),
    Agent(
        "coder",
        description="Ports one package.",
        instructions="Port every file of your package, one at a time. If the task is unclear, ask.",
        tools=[list_files, port_file],
    ),
    name="port",
    model=os.environ.get("OPENAI_MODEL", "gpt-5.4-mini"),
)


def line_for(event: Event) -> str | None:
    if event.type == "correction":
        return f"  correction for {event.handle}: {event.text}"
    if event.type == "assignment":
        return f"  {'follow-up' if event.follows else 'task'} for {event.handle}: {event.text}"
    if event.type == "return":
        return f"  {event.handle} {event.outcome}: {event.text}"
    if event.type in ("input", "message") and not event.assignment:
        return f"{'you' if event.type == 'input' else event.agent}: {event.text}"
    return None


async def watch(chat: Conversation) -> None:
    """Until the lead has had its say on the last outcome."""
    async for event in chat.events(follow=True):
        if line := line_for(event):
            print(line)
        if event.type in ("done", "failed") and event.seq:
            summary = await chat.summary()
            is_at_rest = summary.status == "idle" and not summary.background
            if is_at_rest and not await chat.ask(ListEvents(after=event.seq)):
                return


async def main(address: str | None = None) -> None:
    with with_any_model(team, play) as ready:
        async with Runtime(ready, address=address) as runtime:
            chat = runtime.conversation()
            await chat.post("Port our packages to the new logging library.")
            await chat.post("Other teams import billing, so it must keep its old names.")
            await watch(chat)
            for one in await chat.assignments():
                print(f"{one.handle}: {one.status}, model calls: {one.usage.model_calls}")


# The rest plays the models when there is no key.


def play(request: Request) -> object:
    return play_lead(request) if request.agent == "lead" else play_coder(request)


def play_coder(request: Request) -> object:
    told = "\n".join(request.texts("user")).partition("Your task: ")[2]
    package, results = told.split()[1].rstrip("."), request.texts("result")
    left = [path for path in list_files(package) if not any(one.startswith(path) for one in results)]
    if package == "search" and "FAILED" not in told:
        left.remove("search/part_17.py")  # The slip that it is sent back for.
    if package == "shipping" and len(results) == 10:
        return call("ask_assigner", question="Some files are generated. Shall I port those too?")
    if left:
        return call("port_file", path=left[0], keep_old_names="old names" in told)
    return f"I have ported {package}."


def play_lead(request: Request) -> object:
    heard = request.last.text
    if "Port our packages" in heard:
        return [assign("coder", f"Port {package}.") for package in PACKAGES]
    if "Other teams" in heard:
        return call("message_worker", worker="coder-1", text="From now on, keep the old names.")
    if "Shall I" in heard:
        return call("message_worker", worker="coder-2", text="Yes, port them all.")
    if done := re.search(r"I have ported (\w+)", heard):
        return call("run_tests", package=done[1])
    if log := re.search(r"kept as (result-\d+)", heard):
        return call("read_result", id=log[1], find="FAILED")
    if failure := re.search(r"FAILED .*", heard):
        return call("message_worker", worker="coder-3", text=f"{failure[0]}. Please port it.")
    return "Its tests pass." if "does not occur" in heard else "The work goes on."


if __name__ == "__main__":
    asyncio.run(main())
