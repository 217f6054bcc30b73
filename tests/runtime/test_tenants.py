"""Many tenants on the same actors: whose data, model, key and tools each gets."""

import asyncio
import sqlite3

import pytest
from helpers import collect, echo, until

from callboard import (
    Agent,
    Busy,
    Context,
    Forbidden,
    InvalidInput,
    Limits,
    Model,
    NotFound,
    Price,
    Retries,
    Runtime,
    Team,
    TeamError,
    TurnFailed,
    Worker,
    Workspace,
    requests,
    tool,
    workflow,
)
from callboard.messages import bounds
from callboard.supervisor import rate_limiter
from callboard.supervisor.requests.table import HANDLERS
from callboard.testing import assign, call, faults

both_hosts = pytest.mark.parametrize("address", ["inline", None])


def keyed(url, how="api_key", **options):
    def model_for(ctx):
        key = f"secret-of-{ctx.tenant}"
        given = {"api_key": key, "token_provider": lambda: key, "headers": {"Authorization": f"Bearer {key}"}}
        return Model("emulated", base_url=url, **{how: given[how]}, **options)

    return model_for


def tenant_of(request):
    return request.headers["authorization"].removeprefix("Bearer secret-of-")


@tool(approval=True)
def refund(ctx: Context) -> str:
    return f"refunded for {ctx.tenant}"


@tool(deferred=True)
def ship() -> str:
    return "parcel-1"


def by_name(request):
    return (
        echo(request) if request.results else "hi" if request.last.text == "hi" else call(request.last.text)
    )


async def test_a_tenant_is_stored_with_the_first_message_and_confines_whoever_names_it(start):
    runtime = await start(Agent("desk", tools=[refund]), play=by_name)
    chat = runtime.conversation("c", owner="ann", tenant="acme")
    (approval,) = (await chat.send("refund")).approvals
    for other in ({"tenant": "bolt"}, {"tenant": "bolt", "owner": "ann"}, {"tenant": "acme", "owner": "bob"}):
        with pytest.raises(NotFound):
            await runtime.conversation("c", **other).decide(approval.id, approve=True)
        with pytest.raises(NotFound):
            await runtime.conversation("c", **other).fork()
    assert (await runtime.conversation("c").decide(approval.id, approve=True)).text == "refunded for acme"
    assert (await (await runtime.conversation("c").fork()).summary()).tenant == "acme"
    await runtime.conversation("nobodys").send("hi")
    with pytest.raises(NotFound):
        await runtime.conversation("nobodys", tenant="acme").summary()
    for missing in (None, "", " "):
        with pytest.raises(InvalidInput, match="A tenant must be text"):
            runtime.conversation("c", tenant=missing)


async def test_every_view_of_the_store_keeps_to_the_tenant(start, each_store):
    team = Agent("desk", tools=[refund, ship])
    runtime = await start(team, play=by_name, runtime={"store": each_store, "shards": 2})
    for tenant in ("acme", "bolt"):
        for text in ("refund", "ship", "hi"):
            await runtime.conversation(f"{tenant}-{text}", owner="ann", tenant=tenant).send(text)
    acme = runtime.for_tenant("acme")
    assert {one.id for one in await acme.conversations()} == {"acme-refund", "acme-ship", "acme-hi"}
    assert [one.id for one in await runtime.conversations(tenant="acme", search="refund")] == ["acme-refund"]
    assert [one.conversation for one in await runtime.approvals(tenant="acme")] == ["acme-refund"]
    assert [one.conversation for one in await acme.pending()] == ["acme-ship"]
    assert [one.id for one in await acme.inbox()] == ["acme-refund", "acme-ship"]
    assert (await acme.waiting(), await runtime.waiting()) == ((1, 1, 0), (2, 2, 0))
    assert {one.conversation[:4] for one in await collect(acme.events(follow=False))} == {"acme"}
    assert [(one.tenant, one.usage.model_calls) for one in await acme.usage(by=["tenant"])] == [("acme", 3)]
    assert (await acme.resolve("parcel-1", "there")).status == "done"  # Both tenants have this reference.
    assert [one.conversation for one in await runtime.pending()] == ["bolt-ship"]

    for beyond in (acme.status, lambda: acme.usage(tenant="bolt"), lambda: acme.set_quota("acme", None)):
        with pytest.raises(Forbidden):
            await beyond()
    assert await runtime.purge(owner="ann", tenant="acme") == 3
    spent = await runtime.usage(by=["tenant", "owner"])
    assert [(one.tenant, one.owner, one.usage.model_calls) for one in spent] == [
        ("acme", "", 4),
        ("bolt", "ann", 3),
    ]
    assert await runtime.purge(tenant="bolt") == 3


async def test_a_new_request_about_the_whole_store_is_refused_for_a_tenant(start, monkeypatch):
    runtime = await start(Agent("desk"))

    class Everything(requests.Request[int]):
        pass

    monkeypatch.setitem(
        HANDLERS, Everything, HANDLERS[requests.SetQuota].__class__(lambda *_: 7, "reading", False, False)
    )
    assert await runtime.ask(Everything()) == 7
    with pytest.raises(Forbidden):
        await runtime.for_tenant("acme").ask(Everything())


async def test_owners_of_one_name_in_two_tenants_have_memories_of_their_own(start):
    runtime = await start(Agent("desk", tools=[Workspace("memory", scope="owner")]), play=lambda _: "hi")
    chats = {name: runtime.conversation(name, owner="ann", tenant=name) for name in ("acme", "bolt")}
    for name, chat in chats.items():
        await chat.send("hi")
        await chat.workspace("memory").put("MEMORY.md", name.encode())
    assert await runtime.conversation("acme").workspace("memory").get("MEMORY.md") == b"acme"
    await runtime.purge(owner="ann", tenant="acme")
    assert await chats["acme"].workspace("memory").list() == []
    assert await chats["bolt"].workspace("memory").get("MEMORY.md") == b"bolt"


async def test_two_tenants_batches_of_one_name_are_apart(start, emulator):
    runtime = await start(Agent("desk"), play=tenant_of, model=keyed(emulator.base_url))
    for tenant in ("acme", "bolt", "acme"):
        (outcome,) = await collect(runtime.map(["hi"], name="nightly", tenant=tenant))
        assert outcome.reply.text == tenant
    assert len(emulator.requests) == 2


# Models and keys


@both_hosts
async def test_each_tenants_key_goes_with_its_requests_alone_and_is_never_stored(
    start, emulator, store, address
):
    def play(request):
        if request.agent == "desk" and not request.results:
            return assign("clerk", request.last.text)
        return echo(request) or tenant_of(request)

    team = Agent("desk", workers=["clerk"]), Agent("clerk")
    runtime = await start(*team, play=play, model=keyed(emulator.base_url), address=address)
    names = [f"t{number}" for number in range(20)]
    replies = await asyncio.gather(*(runtime.conversation(tenant=name).send(name) for name in names))
    assert [reply.text for reply in replies] == names
    assert all(tenant_of(one) in " ".join(one.texts("user")).split() for one in emulator.requests)
    with sqlite3.connect(store) as db:
        assert b"secret-of" not in db.serialize()


@pytest.mark.parametrize("keys", [{}, {"acme": None}, {"acme": ""}])
async def test_a_missing_key_fails_the_turn_and_no_other_is_used(start, emulator, keys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-operators")

    async def model_for(ctx):
        return emulator.model(api_key=keys[ctx.tenant])

    runtime = await start(
        Agent("desk", model=model_for), play=lambda request: request.headers["authorization"]
    )
    chat = runtime.conversation(tenant="acme")
    with pytest.raises(TurnFailed, match="model function 'model_for' of agent 'desk' raised"):
        await chat.send("hi")
    assert not emulator.requests
    keys["acme"] = "its-own"
    assert (await chat.retry()).text == "Bearer its-own"


async def test_the_environments_organisation_does_not_go_with_a_tenants_key(start, emulator, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-operator")
    own = keyed(emulator.base_url)
    runtime = await start(
        Agent("desk"), play=lambda _: "hi", model=lambda ctx: own(ctx) if ctx.tenant else emulator.model()
    )
    await runtime.conversation().send("hi")
    await runtime.conversation(tenant="acme").send("hi")
    assert [one.headers.get("openai-organization") for one in emulator.requests] == ["org-operator", None]


async def test_a_chosen_model_must_be_a_model_and_have_a_price_under_a_limit(start, emulator):
    models = {"none": None, "free": emulator.model(), "priced": emulator.model(price=Price(1, 1))}
    runtime = await start(
        Agent("desk"), play=lambda _: "hi", model=lambda ctx: models[ctx.tenant], limits=Limits(cost=1)
    )
    for tenant, problem in (
        ("none", "gave NoneType, not a Model"),
        ("free", "price of model 'emulated' is unknown"),
    ):
        with pytest.raises(TurnFailed, match=problem):
            await runtime.conversation(tenant=tenant).send("hi")
    assert (await runtime.conversation(tenant="priced").send("hi")).text == "hi"
    assert len(emulator.requests) == 1


def test_a_declared_model_cannot_hold_a_key():
    with pytest.raises(TeamError, match="cannot hold a key"):
        Team(Agent("desk"), model=Model("m", fallback=Model("n", api_key="sk-1234")))
    assert "sk-1234" not in repr(Model("n", api_key="sk-1234"))


# Tools


@pytest.mark.parametrize("terms", [{}, {"background": True}, {"on_demand": True}])
async def test_a_tool_is_offered_and_runs_only_where_its_condition_holds(start, emulator, terms):
    ran = []
    wipe = tool(lambda: ran.append(1), name="wipe", when=lambda ctx: ctx.tenant == "acme", **terms)
    runtime = await start(Agent("desk", tools=[wipe]), play=by_name)
    assert "no tool" in (await runtime.conversation(tenant="bolt").send("wipe")).text.lower()
    assert not ran
    assert not {"wipe", "search_tools"} & set(emulator.requests[0].tools)
    emulator.play = lambda request: call("wipe") if len(request.seen) == 1 else "done"
    await runtime.conversation(tenant="acme").send("wipe")
    await until(lambda: ran)


@pytest.mark.parametrize("background", [False, True])
async def test_an_approved_call_does_not_run_once_its_condition_has_ceased(start, background):
    ran, allowed = [], [True]
    wipe = tool(
        lambda: ran.append(1), name="wipe", approval=True, when=lambda _: allowed[0], background=background
    )
    runtime = await start(
        Agent("desk", tools=[wipe]), play=lambda one: call("wipe") if len(one.seen) == 1 else "ok"
    )
    chat = runtime.conversation()
    (approval,) = (await chat.send("wipe")).approvals
    allowed[0] = False
    assert (await chat.decide(approval.id, approve=True)).status == "done"
    assert not ran


async def test_a_workflow_knows_its_tenant_and_cannot_call_a_tool_that_is_not_for_it(start):
    wipe = tool(lambda: "wiped", name="wipe", when=lambda ctx: ctx.tenant == "acme")

    @workflow(tools=[wipe])
    async def flow(ctx, text: str) -> str:
        return f"{await ctx.call(wipe)} {ctx.tenant}"

    runtime = await start(flow)
    assert (await runtime.conversation(tenant="acme").send("go")).text == "wiped acme"
    with pytest.raises(TurnFailed, match="wipe"):
        await runtime.conversation(tenant="bolt").send("go")


# Fair shares


class Gate:
    """A model that answers one call each time that it is told to."""

    def __init__(self):
        self.seen, self.allowed = [], 0

    async def __call__(self, request):
        self.seen.append(request.last.text)
        number = len(self.seen)
        await until(lambda: self.allowed >= number)
        return "hi"


async def queued(runtime, count):
    async def has_them():
        return (await runtime.status()).queued == count

    await until(has_them)


@pytest.mark.parametrize(("by", "address"), [("tenant", "inline"), ("owner", "inline"), ("tenant", None)])
@pytest.mark.slow
async def test_behind_a_flood_another_waits_for_one_slot(start, by, address):
    gate = Gate()
    runtime = await start(Agent("desk"), play=gate, mode={"max_concurrent": 1}, address=address)
    for _ in range(30):
        await runtime.conversation(**{by: "flood"}).post("flood")
    await queued(runtime, 29)
    await runtime.conversation(**{by: "calm"}).post("calm")
    await queued(runtime, 30)
    gate.allowed = 99
    await until(lambda: len(gate.seen) == 31)
    assert gate.seen.index("calm") == 1


async def test_a_flood_fills_only_its_own_share_of_a_models_queue(start, monkeypatch):
    monkeypatch.setattr(rate_limiter, "QUEUED_CALLS", 3)
    gate = Gate()
    runtime = await start(Agent("desk"), play=gate, mode={"max_concurrent": 1})
    for _ in range(4):
        await runtime.conversation(tenant="flood").post("flood")
    await queued(runtime, 3)
    with pytest.raises(Busy):
        await runtime.conversation(tenant="flood").send("flood")
    calm = asyncio.create_task(runtime.conversation(tenant="calm").send("calm"))
    await queued(runtime, 4)
    gate.allowed = 99
    assert (await calm).text == "hi"


async def test_a_flood_leaves_room_among_the_running_turns(start, monkeypatch):
    monkeypatch.setattr(bounds, "RUNNING_TURNS", 8)
    runtime = await start(Agent("desk"), play=(gate := Gate()))
    for _ in range(4):
        await runtime.conversation(tenant="flood").post("flood")
    with pytest.raises(Busy, match="its share"):
        await runtime.conversation(tenant="flood").post("flood")
    await runtime.conversation(tenant="calm").post("calm")
    await until(lambda: "calm" in gate.seen)
    gate.allowed = 99


@pytest.mark.parametrize("how", ["api_key", "token_provider", "headers"])
async def test_a_429_pauses_only_its_own_key(start, emulator, how):
    def play(request):
        return faults.rate_limit(retry_after=500) if tenant_of(request) == "flood" else "hi"

    model = keyed(emulator.base_url, how, retries=Retries(longest_wait=600))
    runtime = await start(Agent("desk"), play=play, model=model)
    await runtime.ready()

    async def is_paused():
        await runtime.conversation(tenant="flood").post("hi")
        await asyncio.sleep(0.2)
        return (await runtime.status()).queued

    await until(is_paused)
    async with asyncio.timeout(60):
        assert (await runtime.conversation(tenant="calm").send("hi")).text == "hi"


async def test_a_store_is_read_for_one_tenant_without_a_team(start, store):
    runtime = await start(Agent("desk", workers=[Worker("clerk")]), Agent("clerk"), play=lambda _: "hi")
    for tenant in ("acme", "bolt"):
        await runtime.conversation(tenant, tenant=tenant).send("hi")
    async with Runtime.open_store(store=store) as stored:
        assert [one.id for one in await stored.conversations(tenant="bolt")] == ["bolt"]
        with pytest.raises(NotFound):
            await stored.conversation("acme", tenant="bolt").transcript()


async def test_an_approval_is_listed_for_and_decided_by_its_own_tenant_alone(start):
    desk = Agent("desk", tools=[tool(lambda: "paid", name="pay", approval=True)])
    runtime = await start(desk, play=lambda one: one.last.text if one.results else call("pay"))
    own, other = (runtime.conversation("c", owner="ann", tenant=one) for one in ("acme", "bolt"))
    (approval,) = (await own.send("go")).approvals
    assert [len(await runtime.approvals(tenant=one)) for one in ("acme", "bolt")] == [1, 0]
    with pytest.raises(NotFound):
        await other.decide(approval.id, approve=True)
    assert (await own.decide(approval.id, approve=True)).text == "paid"
