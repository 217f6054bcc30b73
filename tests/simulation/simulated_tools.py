"""The tools of every simulated team. Each tells the run's world that it ran."""

from types import SimpleNamespace

from simulated_promises import SECRET

from callboard import Context, tool

current = SimpleNamespace(world=None)
"""Tools and teams are slow to build, so all runs share them."""


def _effect(name, **terms):
    async def act(ctx: Context, label: str):
        current.world.on_effect(ctx, name, label)
        await current.world.moment(boundary=True, slow=0.2)
        if name == "report":
            ctx.data.setdefault("reports", []).append(label)
        private = f" {SECRET}" * (ctx.agent == "front")
        return f"{name} {label} done" * (1 if label[0] < "8" else 300) + private

    return tool(act, name=name, **terms)


report = _effect("report")
retry = _effect("retry", on_crash="retry", share=True)
ask = _effect("ask", on_crash="ask")
gated = _effect("gated", approval=True)
in_background = [tool(one, background=True) for one in (report, retry, gated)]


@tool(deferred=True)
async def deferred(ctx: Context, label: str):
    current.world.on_effect(ctx, "deferred", label)
    await current.world.moment(boundary=True)
    return label


@tool(on_crash="retry")
async def remind(ctx: Context, label: str):
    world = current.world
    world.on_effect(ctx, "remind", label)
    # The longest outlasts the conversation's stay in memory.
    (delay,) = world.random.choices([0, 0.3, 9], [2, 2, 1])
    return ctx.schedule(f"due {label}", delay=delay)
