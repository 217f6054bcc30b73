"""Seconds from a process's start to its first token: `startup URL STORE`, or with no store, on bare Ray.

Both sides start the same embedded Ray, and their first token takes one model call in one agent.
"""

import asyncio
import json
import sys
import time

import psutil

from benchmarks.overhead import workload

# With this in its history, the model server answers at once.
MESSAGE = f"{workload.question(0, 0)} RESULT 0-0 is known."


def age() -> float:
    # On the clock since boot, because `create_time` is only good to a second as a date.
    return time.clock_gettime(time.CLOCK_BOOTTIME) - (psutil.Process().create_time() - psutil.boot_time())


async def on_callboard(url: str, store: str) -> dict[str, float]:
    from benchmarks.overhead.systems import direct
    from callboard import Runtime, Team

    team = direct.team(url)
    billing_first = Team(*(team.agents[name] for name in (*workload.SPECIALISTS, "triage")), model=team.model)
    async with Runtime(billing_first, store=store) as runtime:
        first, *_ = [age() async for event in runtime.conversation().stream(MESSAGE) if event.type == "text"]
        await runtime.ready()
        await asyncio.sleep(1)
        from benchmarks.overhead.drive import megabytes

        return {"seconds": first, "idle_megabytes": megabytes()}


def on_bare_ray(url: str) -> dict[str, float]:
    import ray

    from callboard.cluster.on_ray import embedded

    class Asker:
        async def first_token(self) -> str:
            import openai

            client = openai.AsyncOpenAI(base_url=url, api_key="unused")
            instructions = workload.instructions(workload.SPECIALISTS[0])
            async for event in await client.responses.create(
                model="fast", instructions=instructions, input=MESSAGE, stream=True
            ):
                if event.type == "response.output_text.delta":
                    return event.delta
            raise AssertionError("no text came")

    embedded.start()
    asker = ray.remote(num_cpus=0)(Asker).remote()
    assert " 0-0 " in ray.get(asker.first_token.remote())
    return {"seconds": age()}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(on_callboard(*sys.argv[1:3])) if sys.argv[2:] else on_bare_ray(sys.argv[1])))
