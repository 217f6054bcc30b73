"""The routes behind the console: takeovers, timers, failures, quotas, erasing, and a tenant's staff."""

import asyncio
import json
import time

import pytest
from openai_kit import WAYS, assistant, go_on
from server_kit import CLIENT, STAFF, bearer, with_tokens
from test_agui import official_client, said

from callboard import Agent, Person, TurnFailed, Workspace, tool
from callboard.server import Principal
from callboard.server.context import PERSON_NOTICE
from callboard.testing import call, faults


def authenticate(request):
    """The token is the name of the tenant whose staff this is."""
    tenant = request.headers.get("authorization", "")[7:]
    return Principal("sam", staff=True, tenant=tenant) if tenant in ("acme", "globex") else None


@pytest.fixture
async def served(serve, planner):
    planner.plans = {"fail": faults.quota(), "refund": call("refund")}
    bot = Agent("bot", tools=[tool(lambda: "refunded", name="refund", approval=True), Workspace()])
    access = with_tokens(authenticate=authenticate)
    served = await serve(bot, Person("staff", handoffs=["bot"]), play=planner, access=access)
    served.http.headers.update(bearer(STAFF))
    return served


async def got(served, path, token=STAFF, **params):
    response = await served.get(f"/api/{path}", token, params=params)
    assert response.status_code == 200, response.text
    return response.json()


async def test_a_takeover_is_named_and_safe_to_repeat(served):
    await served.post("/api/conversations/c/messages", text="hello", tenant="acme")
    path = "/api/conversations/c/takeover"
    for _ in range(2):
        assert (await served.post(path, "acme", text="Sam here.", id="t")).json()["text"] == "Sam here."
    assert [one["text"] for one in await got(served, "conversations/c/transcript")][2:] == ["Sam here."]
    assert (await served.post(path, "globex", text="Mine.")).status_code == 404
    assert (await served.post(path, handoff="nobody")).status_code == 400
    assert (await served.post(path)).json()["status"] == "waiting"
    assert (await served.post(path, text="Unread.")).status_code == 409


async def write_twice(runtime):
    (summary,) = await runtime.conversations()
    for text in ("Sam here.", "It is refunded."):
        await runtime.conversation(summary.id).take_over(text)


@WAYS
async def test_an_openai_client_gets_what_staff_wrote_with_its_next_answer(served, ask):
    history = await go_on(ask, served.openai(), [], "hello")
    await write_twice(served.runtime)
    history = await go_on(ask, served.openai(), history, "thanks")
    assert history[-1] == assistant(f"Sam here.\n\nIt is refunded.\n\n{PERSON_NOTICE}")
    assert len(await served.runtime.conversations()) == 1


async def test_an_ag_ui_client_gets_what_staff_wrote_once(served):
    async with official_client(served, CLIENT) as run:
        await run(say="hello")
        await write_twice(served.runtime)
        await run()
        _, messages = await run()
    assert said(messages)[2:] == [("staff", "Sam here."), ("staff", "It is refunded.")]


async def test_failures_are_filtered_and_retried_within_a_tenant(served, planner):
    for tenant in ("acme", "globex"):
        with pytest.raises(TurnFailed):
            await served.runtime.conversation(tenant, tenant=tenant).send("fail")
    await served.runtime.conversation("fine", tenant="acme").send("hello")

    async def found(token=STAFF, **params):
        return [one["id"] for one in await got(served, "conversations", token, **params)]

    assert await found(failed=True) == await found(error="quota") == ["globex", "acme"]
    assert await found(failed=True, tenant="acme") == await found("acme", failed=True) == ["acme"]
    assert await found(error="auth") == await found(since=time.time() + 60) == []
    planner.plans = {}
    (would,) = (await served.post("/api/retry", "acme", dry_run=True)).json()
    assert (would["conversation"]["id"], would["turn"], await found(failed=True)) == (
        "acme",
        None,
        ["globex", "acme"],
    )
    assert (await served.post("/api/retry", "acme", tenant="globex")).status_code == 403
    (done,) = (await served.post("/api/retry", "acme", error="quota")).json()
    assert (await served.runtime.conversation("acme").wait(done["turn"])).status == "done"
    assert await found(failed=True) == ["globex"]


async def test_only_staff_of_the_whole_store_set_a_quota(served):
    for tenant in ("acme", "globex"):
        assert (await served.post("/api/quotas", tenant=tenant, concurrent=2)).status_code == 204
        await served.runtime.conversation(tenant=tenant).send("hello")
    assert (await served.post("/api/quotas", "acme", tenant="acme", concurrent=99)).status_code == 403
    assert (await served.post("/api/quotas", tenant="acme", cost=-1)).status_code == 400
    (own,) = await got(served, "quotas", "acme")
    assert (own["tenant"], own["quota"]["concurrent"]) == ("acme", 2)
    await served.post("/api/quotas", tenant="acme")
    assert [one["tenant"] for one in await got(served, "quotas")] == ["globex"]
    assert [one["tenant"] for one in await got(served, "usage", by="tenant")] == ["acme", "globex"]
    assert [one["tenant"] for one in await got(served, "usage", by=["tenant", "release"], tenant="acme")] == [
        "acme"
    ]


async def test_a_schedule_is_set_listed_and_cancelled_and_no_turn_passes_for_one(served):
    turn = (await served.post("/api/conversations/c/messages", text="refund")).json()["id"]
    assert (await served.post("/api/conversations/c/notes", text="x", cron="often")).status_code == 400
    await served.post("/api/conversations/c/notes", text="daily", cron="0 9 * * *", tz="Asia/Tokyo", id="d")
    (timer,) = await got(served, "conversations/c/timers")
    assert (timer["id"], timer["tz"], timer["due_at"] % 86_400) == ("d", "Asia/Tokyo", 0)
    for id, status in ((turn, 404), ("d", 204), ("d", 404)):
        assert (await served.http.delete(f"/api/conversations/c/timers/{id}")).status_code == status
    assert (await got(served, "conversations/c"))["status"] == "waiting"


async def test_a_preview_of_a_purge_erases_nothing_and_keeps_to_the_tenant(served):
    for tenant in ("acme", "globex"):
        await served.runtime.conversation(tenant, owner="kim", tenant=tenant).send("refund")
    preview = await got(served, "purge", "acme", owner="kim")
    assert (preview["count"], preview["open_turns"], preview["newest"][0]["id"]) == (1, 1, "acme")
    assert (await got(served, "purge", owner="kim"))["count"] == 2


async def test_another_members_files_can_only_be_read(served):
    await served.runtime.conversation("c").files.put("a.txt", "one")
    path = "/api/conversations/c/files/a.txt?holder="
    assert (await served.get(path)).text == "one"
    for method in ("PUT", "DELETE"):
        assert (await served.http.request(method, path)).status_code == 400
    assert await served.runtime.conversation("c").files.get("a.txt") == b"one"


async def test_the_inbox_pushes_each_change_of_its_tenant_and_no_other(served):
    own, other = (served.runtime.conversation(tenant=tenant) for tenant in ("acme", "globex"))
    async with served.http.stream("GET", "/api/inbox/events?follow=true", headers=bearer("acme")) as stream:
        counts = (
            json.loads(line[6:])["approvals"] async for line in stream.aiter_lines() if line[:6] == "data: "
        )
        assert await anext(counts) == 0
        await other.send("refund")
        await other.delete()
        await asyncio.sleep(0.5)  # Longer than the server puts changes together.
        await own.send("refund")
        assert await anext(counts) == 1
        await own.delete()
        while await anext(counts):  # The turn's pause may come as a change of its own.
            pass
