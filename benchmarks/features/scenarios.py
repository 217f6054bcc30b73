"""For each feature: a team, what its model does, and what a user does with it. Every answer is checked."""

import os
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.features.interfaces import CONVERSATION, Interface
from callboard import (
    Agent,
    Context,
    Limits,
    Model,
    Price,
    Quota,
    Remote,
    Runtime,
    Schedules,
    Team,
    Worker,
    Workspace,
    tool,
)
from callboard.testing import Request, assign, call

_NEEDLE = "the-failing-test"


class Scenario:
    """A plain turn. The others override what they need."""

    unit, usual = "", 1

    def __init__(self, size: int, folder: Path) -> None:
        self.size, self.folder = size, folder

    def members(self) -> list[Any]:
        return [Agent("desk")]

    def team(self, url: str) -> Team:
        model = Model("emulated", base_url=url, price=Price(1, 1))
        return Team(*self.members(), name="bench", model=model, limits=Limits(model_calls=1_000, fan_out=100))

    def write_inputs(self) -> None: ...

    async def prepare(self, runtime: Runtime) -> None:
        """Fills the store, before the clock starts."""

    def calls(self) -> list[Any]:
        """The first member's responses, in turn. It then answers with the last result."""
        return []

    def play(self, request: Request) -> Any:
        results = request.texts("result")
        steps = self.calls() if request.agent == "desk" else []
        done = sum(one.kind == "call" and before.kind != "call" for before, one in pairwise(request.seen))
        return steps[done] if done < len(steps) else results[-1] if results else "Done."

    async def use(self, interface: Interface) -> None:
        await self.expect(interface, "Done.")

    async def expect(self, interface: Interface, words: str) -> None:
        assert words in (answer := await interface.send("Go")), answer


class Dialogue(Scenario):
    unit, usual = "follow-ups", 10

    def members(self) -> list[Any]:
        return [Agent("desk", workers=[Worker("coder", supervise=True)]), Agent("coder")]

    def calls(self) -> list[Any]:
        again = [call("message_worker", worker="coder-1", text=f"Again {n}") for n in range(self.size)]
        return [assign("coder", "Port it"), *again]


class LargeResult(Scenario):
    unit, usual = "MB, searched and read whole", 4

    def log(self) -> str:
        return "A test has passed.\n" * (self.size * 1_000_000 // 19) + _NEEDLE

    def members(self) -> list[Any]:
        return [Agent("desk", tools=[self.log])]

    def calls(self) -> list[Any]:
        return [call("log"), call("read_result", id="result-1", find=_NEEDLE)]

    async def use(self, interface: Interface) -> None:
        await self.expect(interface, _NEEDLE)
        assert await interface.first_result() == self.log()


class Files(Scenario):
    unit, usual = "files of 10 kB, put, searched, edited and saved", 200

    def members(self) -> list[Any]:
        return [Agent("desk", tools=[Workspace()])]

    def write_inputs(self) -> None:
        for number in range(self.size):
            (file := self.folder / f"tree/{number // 25}/{number}.txt").parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_text(os.urandom(5_000).hex() + _NEEDLE * (number == 0))

    def calls(self) -> list[Any]:
        return [
            call("search_files", text=_NEEDLE),
            call("edit_file", path="0/0.txt", old=_NEEDLE, new="mended"),
        ]

    async def use(self, interface: Interface) -> None:
        await interface.put_folder(self.folder / "tree")
        await interface.send("Go")
        await interface.save(saved := self.folder / f"saved-{interface.name}")
        assert (saved / "0/0.txt").read_text().endswith("mended") and len(
            [*saved.rglob("*.txt")]
        ) == self.size


class Commands(Files):
    unit = "files, and five commands"

    def members(self) -> list[Any]:
        return [Agent("desk", tools=[Workspace(commands=True)])]

    async def prepare(self, runtime: Runtime) -> None:
        await runtime.conversation(CONVERSATION).files.put_folder(self.folder / "tree")

    def calls(self) -> list[Any]:
        return [call("run_command", command=f"echo {n} >> log; echo lines $(wc -l < log)") for n in range(5)]

    async def use(self, interface: Interface) -> None:
        await self.expect(interface, "lines 5")


class Memory(Files):
    unit = "files in an owner's memory, searched and added to"

    def members(self) -> list[Any]:
        return [Agent("desk", tools=[Workspace("memory", scope="owner")])]

    async def prepare(self, runtime: Runtime) -> None:
        chat = runtime.conversation(CONVERSATION, owner="ann")
        await chat.load([{"role": "user", "content": "Hello"}])
        await chat.workspace("memory").put_folder(self.folder / "tree")

    def calls(self) -> list[Any]:
        return [
            call("memory_write_file", path="MEMORY.md", text="Dutch"),
            call("memory_search_files", text=_NEEDLE),
        ]

    async def use(self, interface: Interface) -> None:
        await self.expect(interface, "0/0.txt")


class Skills(Scenario):
    unit, usual = "skills, of which one is loaded", 20

    def write_inputs(self) -> None:
        for number in range(self.size):
            (folder := self.folder / f"skills/skill-{number}").mkdir(parents=True)
            head = f"---\nname: skill-{number}\ndescription: For cases of kind {number}.\n---\n"
            (folder / "SKILL.md").write_text(head + f"Rule {number}. " * 500)
            (folder / "reference.md").write_text(os.urandom(25_000).hex())

    def members(self) -> list[Any]:
        return [Agent("desk", skills=[self.folder / "skills"])]

    def calls(self) -> list[Any]:
        return [call("load_skill", name="skill-7")]

    async def use(self, interface: Interface) -> None:
        await self.expect(interface, "Rule 7.")


def _lookup(number: int) -> Callable[..., str]:
    def look_up(order: str, verbose: bool = False) -> str:
        return f"Found by {number}"

    look_up.__name__, look_up.__doc__ = f"look_up_{number}", f"Look an order up in warehouse w{number}."
    return look_up


class ToolSearch(Scenario):
    unit, usual = "tools on demand", 100

    def members(self) -> list[Any]:
        return [Agent("desk", tools=[tool(_lookup(n), on_demand=True) for n in range(self.size)])]

    def calls(self) -> list[Any]:
        return [call("search_tools", query="warehouse w7"), call("look_up_7", order="A")]

    async def use(self, interface: Interface) -> None:
        await self.expect(interface, "Found by 7")


def whose(ctx: Context) -> str:
    return f"Tenant {ctx.tenant}"


class Tenants(Scenario):
    unit, usual = "tenants with quotas: a turn, and the list", 100

    def members(self) -> list[Any]:
        return [Agent("desk", tools=[whose])]

    async def prepare(self, runtime: Runtime) -> None:
        for number in range(self.size):
            await runtime.set_quota(f"t{number}", Quota(cost=100, concurrent=5))
            await runtime.conversation(tenant=f"t{number}").send("Hello")
        await runtime.conversation(CONVERSATION, tenant="t7").load([{"role": "user", "content": "Hello"}])

    def calls(self) -> list[Any]:
        return [call("whose")]

    async def use(self, interface: Interface) -> None:
        await self.expect(interface, "Tenant t7")
        assert len(await interface.quotas()) == self.size


class Scheduling(Scenario):
    unit, usual = "schedules that a model sets", 10

    def members(self) -> list[Any]:
        return [Agent("desk", tools=[Schedules()])]

    def calls(self) -> list[Any]:
        return [[call("set_schedule", text=f"Report {n}", cron="0 9 1 1 *") for n in range(self.size)]]

    async def use(self, interface: Interface) -> None:
        await interface.send("Go")
        assert (await interface.export())["timers"] == self.size


class RemoteMember(Scenario):
    unit, usual = "tasks for a remote agent", 5

    def members(self) -> list[Any]:
        remote = Remote("far", os.environ["BENCH_REMOTE"], description="Far away.", token_env="BENCH_TOKEN")
        return [Agent("desk", workers=["far"]), remote]

    def calls(self) -> list[Any]:
        return [assign("far", f"Task {n}") for n in range(self.size)]


SCENARIOS = {
    "plain": Scenario,
    "dialogue": Dialogue,
    "results": LargeResult,
    "files": Files,
    "commands": Commands,
    "memory": Memory,
    "skills": Skills,
    "search": ToolSearch,
    "tenants": Tenants,
    "schedules": Scheduling,
    "remote": RemoteMember,
}


def team_file(name: str, scenario: Scenario, url: str) -> Path:
    file = scenario.folder / "bench_team.py"
    file.write_text(
        "from pathlib import Path\n\nfrom benchmarks.features.scenarios import SCENARIOS\n\n"
        f"team = SCENARIOS[{name!r}]({scenario.size}, Path(__file__).parent).team({url!r})\n"
    )
    return file
