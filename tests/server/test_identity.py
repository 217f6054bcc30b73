"""Named staff, an application's own sign-in, and who may use each route."""

import logging
from collections import defaultdict

import jwt
import openai
import pytest
from api_routes import API_ROUTES, CHAT, UNKNOWN_IDS, api_bodies
from later_kit import events_of
from openai_kit import WAYS, go_on
from server_kit import CLIENT, STAFF, bearer, events_in, with_tokens
from test_agui import by_hand

from callboard import Agent, Context, InvalidInput, Person, tool
from callboard.server import Access, Principal, create_app
from callboard.testing import assign, call

SECRET = "a-secret-of-at-least-thirty-two-bytes"
ANN, BOB, SAM = (jwt.encode({"sub": name, "staff": name == "sam"}, SECRET) for name in ("ann", "bob", "sam"))
NAMED = "the-token-of-nina-from-staff"


def authenticate(request):
    token = request.cookies.get("session") or request.headers.get("authorization", "").removeprefix("Bearer ")
    claims = jwt.decode(token, SECRET, algorithms=["HS256"])
    return Principal(claims["sub"], staff=claims["staff"], data={"plan": f"{claims['sub']}'s"})


# Trying every route takes more requests than the default rate allows in one burst.
ACCESS = with_tokens(authenticate=authenticate, staff_tokens={"nina": NAMED}, client_rate=60_000)


def whose(ctx: Context):
    return f"{ctx.owner} on {ctx.data['plan']}"


@tool(approval=True)
def refund():
    return "refunded"


@pytest.fixture
async def served(serve, planner):
    planner.plans = {"who": call("whose"), "wait": [call("refund"), assign("staff", "May I?")]}
    members = (Agent("bot", tools=[whose, refund], workers=["staff"]), Person("staff"))
    return await serve(*members, access=ACCESS, play=planner)


MESSAGE = {"role": "user", "content": "hello"}
# The status for the owner, another customer and staff. Nobody gets 401, unless the route is public.
ROUTES = {
    ("GET", "/"): (200, 200, 200),
    ("GET", "/healthz"): (200, 200, 200),
    ("GET", "/v1/models"): (200, 200, 200),
    ("GET", "/v1/models/{id}"): (200, 200, 200),
    ("GET", "/v1/responses/{id}"): (200, 404, 200),
    ("POST", "/v1/responses"): (200, 400, 409),  # By then the owner has gone on from that open turn.
    ("POST", "/v1/chat/completions"): (200, 200, 200),
    ("POST", "/ag-ui"): (200, 200, 200),
    ("GET", "/.well-known/agent-card.json"): (200, 200, 200),
    ("POST", "/a2a"): (200, 200, 200),  # JSON-RPC has its errors in the body.
    ("POST", "/a2a/"): (200, 200, 200),
    ("POST", "/mcp"): (200, 200, 200),
    ("GET", "/metrics"): (403, 403, 200),
    **API_ROUTES,
}
PUBLIC = ("/", "/healthz", "/api/openapi.json", "/.well-known/agent-card.json")


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


async def private_case(served):
    """Ann's conversation, with an approval and a question open, as what fills each route's path and body."""
    responses = served.openai(ANN).responses
    first = await responses.create(model="desk", input="my private matter")
    newest = await responses.create(model="desk", input="wait", previous_response_id=first.id)
    chat = served.runtime.conversation(newest.callboard["conversation"])
    reply, (asked,) = await chat.wait(), await chat.assignments()
    approval, pending = reply.approvals[0].id, reply.pending[0].id
    ids = {
        **UNKNOWN_IDS,
        "conversation": chat.id,
        "turn": reply.id,
        "approval": approval,
        "awaited": approval,
        "id": newest.id,
    }
    bodies = {
        "responses": {"model": "desk", "input": "hello", "previous_response_id": newest.id},
        "completions": {"model": "desk", "messages": [MESSAGE]},
        "ag-ui": {"threadId": "t", "runId": "r", "messages": [{"id": "m", **MESSAGE}]},
        "a2a": rpc("tasks/get", id=f"{chat.id}:{first.id}"),
        "": rpc("tasks/cancel", id=f"{chat.id}:{reply.id}"),
        "mcp": rpc("tools/call", name="ask_desk", arguments={"message": "hello", "conversation": chat.id}),
        **api_bodies(pending),
    }
    return ids | {
        "pending": pending,
        "assignment": asked.id,
        "envelope": asked.id,
        "result": asked.id,
        "path": "a.txt",
    }, bodies


def routes_of(routes):
    for route in routes:
        yield from (
            (method, route.path) for method in getattr(route, "methods", None) or () if method != "HEAD"
        )


@pytest.mark.slow
async def test_every_route_as_the_owner_another_customer_staff_and_nobody(served):
    documented = (await served.get("/api/openapi.json")).json()["paths"]
    routes = {(method.upper(), path) for path, methods in documented.items() for method in methods}
    assert routes | set(routes_of(create_app(served.runtime).routes)) == ROUTES.keys()
    statuses = defaultdict(list)
    for method, template in ROUTES:
        ids, bodies = await private_case(served)
        path = template.format(**ids | ({"id": "desk"} if "models" in template else {}))
        body = bodies.get(template.rpartition("/")[2]) if method in ("POST", "PUT") else None
        chat = served.runtime.conversation(ids["conversation"])
        before = await chat.export()
        for token in (None, BOB, ANN, SAM):
            response = await served.http.request(method, path, headers=bearer(token), json=body)
            statuses[method, template].append(response.status_code)
            if token in (None, BOB):
                assert "my private matter" not in response.text
                assert await chat.export() == before
        await served.runtime.purge(owner="ann")
    assert statuses == {
        route: [200 if route[1] in PUBLIC else 401, other, owner, staff]
        for route, (owner, other, staff) in ROUTES.items()
    }


@WAYS
async def test_a_customer_needs_no_secret_to_go_on_and_tools_know_who_it_is(served, ask):
    for token, name in ((ANN, "ann"), (BOB, "bob")):
        history = await go_on(ask, served.openai(token), [], "hello")
        assert (await go_on(ask, served.openai(token), history, "who"))[-1][
            "content"
        ] == f"{name} on {name}'s"
    assert [(one.owner, one.turns) for one in await served.runtime.conversations()] == [
        ("bob", 2),
        ("ann", 2),
    ]


async def test_customers_who_name_the_same_thread_do_not_share_it(served):
    for token, name in ((ANN, "ann"), (BOB, "bob")):
        events = events_in(await by_hand(served, "who", token=token, thread="1"))
        assert "".join(event.get("delta", "") for event in events) == f"{name} on {name}'s"


async def test_a_customer_lists_and_uses_their_own_and_takes_no_id_of_the_applications(served):
    await served.post("/api/conversations/ticket-1/messages", STAFF, text="hello", owner="ann")
    await served.runtime.conversation("ticket-2", owner="bob").send("hello")
    cookie = {"cookie": f"session={ANN}"}
    assert (
        await served.http.post("/api/conversations/ticket-1/messages", headers=cookie, json={"text": "who"})
    ).json()["text"] == "ann on ann's"
    for action, body in (("messages", {"text": "mine"}), ("close", {})):
        assert (await served.post(f"/api/conversations/ticket-3/{action}", ANN, **body)).status_code == 404
    assert (
        await served.post(f"{await served.new_chat(ANN)}/messages", ANN, text="hi", owner="bob")
    ).status_code == 403
    assert [one["id"] for one in (await served.get("/api/conversations?search=hello", ANN)).json()] == [
        "ticket-1"
    ]
    assert [one["id"] for one in (await served.get("/api/conversations?owner=bob", SAM)).json()] == [
        "ticket-2"
    ]
    for path, token, status in (("?owner=bob", ANN, 403), ("", CLIENT, 403), ("?owner=", SAM, 400)):
        assert (await served.get(f"/api/conversations{path}", token)).status_code == status
    for body in ({"owner": None, "older_than": 0}, {"owner": ""}, {"older_than": None}):
        assert (await served.post("/api/purge", SAM, **body)).status_code == 400
    assert len(await served.runtime.conversations()) == 2


async def test_a_message_for_a_missing_owner_enters_no_conversation(served):
    chat = served.runtime.conversation("ticket-1", owner="ann")
    await chat.send("hello")
    for id in ("ticket-1", "ticket-2"):
        refused = await served.post(f"/api/conversations/{id}/messages", STAFF, text="who", owner=None)
        assert (refused.status_code, "owner" in refused.text) == (400, True)
    assert [one.turns for one in await served.runtime.conversations()] == [1]


async def test_what_staff_do_is_recorded_under_their_names(served):
    ids, _ = await private_case(served)
    path = CHAT.format(**ids)
    await served.post(f"{path}/pending/{ids['pending']}", NAMED, result="Yes.")
    await served.post(f"{path}/approvals/{ids['approval']}", SAM, approve=True)
    await served.post(f"{path}/messages", ANN, text="wait")
    await served.post(f"{path}/cancel", ANN)
    await served.post(f"{path}/close", STAFF)
    events = await events_of(
        served.runtime.conversation(ids["conversation"]), "resolution", "decision", "done", "closed"
    )
    assert [(event.type, event.by) for event in events if event.by] == [
        ("resolution", "nina"),
        ("decision", "sam"),
        ("done", "ann"),
    ]
    assert "nina" not in (await served.get(f"{path}/events", ANN)).text


async def test_a_sign_in_that_goes_wrong_lets_nobody_in(serve, caplog):
    async def careless(request):
        return {"true": True, "name": "ann", "bad": None}[
            request.headers["authorization"].split()[1]
        ] or Principal("")

    served = await serve(access=Access(authenticate=careless))
    for token in (None, "true", "name", "bad", "other"):
        assert (await served.get("/api/me", token)).status_code == 401
    assert any(
        record.levelno == logging.ERROR and "must give a Principal" in record.message
        for record in caplog.records
    )
    with pytest.raises(openai.AuthenticationError):
        await served.openai("other").models.list()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Principal("ann", staff="false"),
        lambda: Principal(None),
        lambda: Access(staff_tokens={"ann": "short"}),
        lambda: Access(staff_tokens={"": NAMED}),
        lambda: Access(staff_tokens=[NAMED]),
        lambda: Access(staff_tokens={"ann": NAMED, "bob": NAMED}),
        lambda: Access(staff_tokens={"ann": CLIENT}, client_tokens=[CLIENT]),
    ],
)
def test_unsafe_identities_are_refused(make):
    with pytest.raises(InvalidInput):
        make()
