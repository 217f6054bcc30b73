"""A lead and a coder fix a failing test, with real commands in a sandbox. It needs bubblewrap.

python examples/fix_a_test.py [FOLDER]

Kill it at any point and run it again: it goes on where it was. The result is saved in FOLDER, or in `fixed`.
"""

import asyncio
import os
import sys
from pathlib import Path

from offline import with_any_model

from callboard import Agent, Bubblewrap, Runtime, Team, Worker, Workspace
from callboard.testing import Request, assign, call

HERE = Path(__file__).parent
TEST = "python -m unittest"

repo = Workspace(commands=Bubblewrap(read_only=[sys.prefix]))
team = Team(
    Agent(
        "lead",
        instructions=f"Give the work to the coder. Then check it with `{TEST}`, and say what was wrong.",
        tools=[repo],
        workers=[Worker("coder", files="write")],
    ),
    Agent("coder", description="Changes the code.", tools=[repo], skills=[HERE / "skills"]),
    name="fixers",
    model=os.environ.get("OPENAI_MODEL", "gpt-5.4-mini"),
)


async def main(address: str | None = None, folder: str | Path = "fixed") -> None:
    # The scripted model dies with this program. The actors last a moment longer, and must not give up on it.
    with with_any_model(team, play, attempts=8) as ready:
        async with Runtime(ready, address=address) as runtime:
            chat = runtime.conversation("failing-test")
            if not await chat.files.list():
                await chat.files.put_folder(HERE / "broken_repo")
            # Under the same id, a second run follows the turn that the first began.
            async for event in chat.stream("A test fails. Fix the code.", id="fix"):
                if event.type == "tool_call":
                    print(f"  {event.agent}: {event.tool} {event.arguments}", flush=True)
            print((await chat.wait("fix")).text)
            await chat.files.save(folder)
            print(f"The files are in {folder}.")


# The rest plays the models when there is no key.

FIXED = "[cents // people + (n < cents % people) for n in range(people)]"
STEPS = {
    "lead": [assign("coder", "Make the failing test pass."), call("run_command", command=TEST)],
    "coder": [
        call("load_skill", name="fixing-tests"),
        call("run_command", command=TEST),
        call("read_file", path="refunds.py"),
        call("edit_file", path="refunds.py", old="[cents // people] * people", new=FIXED),
        call("run_command", command=f"echo '- No cent is lost in a split.' >> CHANGES.md; sleep 1; {TEST}"),
    ],
}


def play(request: Request) -> object:
    steps, results = STEPS[str(request.agent)], request.texts("result")
    if len(results) < len(steps):
        return steps[len(results)]
    return "The tests pass. A split dropped the odd cents." if "\nOK" in results[-1] else results[-1]


if __name__ == "__main__":
    asyncio.run(main(None, *sys.argv[1:2]))
