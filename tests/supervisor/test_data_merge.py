"""Calls and workers that change ctx.data at once lose nothing, or else the later one is told."""

import asyncio
from decimal import Decimal

import pytest
from helpers import echo
from later_kit import events_of

from callboard import Agent, Context, ToolFailed, workflow
from callboard.testing import assign, call, script


def editor(calls):
    """Runs a line of Python, once so many calls have all read the data."""
    gate = asyncio.Barrier(calls)

    async def edit(ctx: Context, line: str) -> str:
        exec(line, {"data": ctx.data, "Decimal": Decimal})
        await gate.wait()
        return "Edited."

    return edit


async def run_at_once(start, before, *lines):
    play = script(a=[[call("edit", line=line) for line in lines], "Done."])
    chat = (await start(Agent("a", tools=[editor(len(lines))]), play=play)).conversation()
    await chat.send("Go", data=before)
    return await chat.data(), await events_of(chat, "tool_result")


@pytest.mark.parametrize(
    ("before", "lines", "after"),
    [
        ({}, ["data.setdefault('a', []).append(1)"] * 3, {"a": [1, 1, 1]}),
        (
            {"a": {"n": 1}},
            ["data['a']['x'] = 1", "data['a']['y'] = 2", "del data['a']['n']"],
            {"a": {"x": 1, "y": 2}},
        ),
        ({"a": [1, 2]}, ["data['a'].remove(1)", "data['a'] += [3]"], {"a": [2, 3]}),
        ({"a": [{}, {}]}, ["data['a'][0]['x'] = 1", "data['a'][1]['y'] = 2"], {"a": [{"x": 1}, {"y": 2}]}),
        ({}, [f"data.setdefault('a', set()).add({n})" for n in (1, 2)], {"a": {1, 2}}),
        ({"a": {1, 2}}, ["data['a'].remove(1)", "data['a'].add('x')"], {"a": {2, "x"}}),
        ({"a": {1: 1}}, ["data['a'][2] = Decimal(2)", "data['a']['2'] = ()"], {"a": {1: 1, 2: 2, "2": ()}}),
        ({"a": 1}, ["data['b'] = 7", "data['b'] = 7", "del data['a']"], {"b": 7}),
    ],
)
async def test_changes_that_do_not_collide_are_merged(start, before, lines, after):
    data, results = await run_at_once(start, before, *lines)
    assert data == after and {result.outcome for result in results} == {"ok"}


@pytest.mark.parametrize(
    ("before", "lines", "either"),
    [
        ({"a": 5}, ["data['a'] += 1"] * 2, [6]),
        ({}, ["data['a'] = data.get('a', 0) + 1"] * 2, [1]),
        ({"a": "x"}, ["data['a'] += '!'"] * 2, ["x!"]),
        ({}, ["data['a'] = [1]", "data['a'] = [2]"], [[1], [2]]),
        ({"a": [1, 2]}, ["data['a'].pop(0)"] * 2, [[2]]),
        ({"a": {}}, ["del data['a']", "data['a']['x'] = 1"], [None, {"x": 1}]),
    ],
)
async def test_a_collision_fails_the_later_call_and_keeps_nothing_that_it_wrote(start, before, lines, either):
    lines = [f"{line}; data['by {number}'] = True" for number, line in enumerate(lines)]
    data, (first, second) = await run_at_once(start, before, *lines)
    assert data.pop("a", None) in either and len(data) == 1
    assert (first.outcome, second.outcome) == ("ok", "error")
    assert "the tool ran, but ctx.data['a'] was changed" in second.text and "Edited." in second.text


async def test_workers_and_the_application_merge_too(start):
    began, go_on = asyncio.Semaphore(0), asyncio.Event()

    async def add(ctx: Context) -> None:
        ctx.data["basket"].append(ctx.agent)
        began.release()
        await go_on.wait()

    play = script(
        a=[[assign("b", "Add"), assign("c", "Add")], "Done."], b=[call("add"), echo], c=[call("add"), echo]
    )
    members = Agent("a", workers=["b", "c"]), Agent("b", tools=[add]), Agent("c", tools=[add])
    chat = (await start(*members, play=play)).conversation()
    await chat.post("Go", data={"basket": []})
    await asyncio.gather(began.acquire(), began.acquire())
    await chat.set_data({"basket": ["app"]})
    go_on.set()
    await chat.wait()
    assert sorted((await chat.data())["basket"]) == ["app", "b", "c"]


async def test_a_workflow_is_told_of_a_collision(start):
    @workflow(tools=[editor(2)])
    async def flow(ctx, message):
        both = (ctx.call("edit", line=f"data['a'] = {number}") for number in (1, 2))
        return str(
            [
                isinstance(one, ToolFailed) for one in await asyncio.gather(*both, return_exceptions=True)
            ].count(True)
        )

    assert (await (await start(flow)).conversation().send("Go")).text == "1"


@pytest.mark.parametrize(
    ("before", "lines"),
    [
        ({"a": Decimal(1)}, ["data['a'] += 1"] * 2),
        ({"a": ()}, ["data['a'] += (1,)"] * 2),
        ({}, ["data.setdefault('a', set()).add('x')", "data.setdefault('a', {})['x'] = 1"]),
    ],
)
async def test_changes_to_values_that_json_lacks_collide_too(start, before, lines):
    _, results = await run_at_once(start, before, *lines)
    assert sorted(result.outcome for result in results) == ["error", "ok"]
