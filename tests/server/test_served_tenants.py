"""A principal's tenant confines them on every route."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families
from server_kit import STAFF, bearer, with_tokens
from test_identity import ANN, ROUTES, private_case, refund, whose

from callboard import Agent, InvalidInput, Person, Quota, TurnFailed
from callboard.server import Access, Principal
from callboard.testing import assign, call, faults

PRINCIPALS = {
    ANN: Principal("ann", tenant="acme"),
    "ann-of-bolt": Principal("ann", tenant="bolt"),
    "staff-of-bolt": Principal("sam", staff=True, tenant="bolt"),
    "staff-of-acme": Principal("sam", staff=True, tenant="acme"),
}
ACCESS = Access(
    staff_token=STAFF,
    client_rate=600_000,
    authenticate=lambda request: PRINCIPALS.get(
        request.headers.get("authorization", "").removeprefix("Bearer ")
    ),
)
QUERIES = ("", "?search=private", "?owner=ann", "?tenant=acme", "?by=owner&by=tenant")


@pytest.fixture
async def served(serve, planner):
    planner.plans = {"wait": [call("refund"), assign("staff", "May I?")], "fail": faults.quota()}
    members = (Agent("bot", tools=[whose, refund], workers=["staff"]), Person("staff"))
    return await serve(*members, access=ACCESS, play=planner)


@pytest.mark.slow
async def test_no_route_shows_or_changes_anything_of_another_tenant(served):
    """The table of routes is checked against the app's, so a new route is tried here too."""
    runtime = served.runtime
    ids, bodies = await private_case(served)
    with pytest.raises(TurnFailed):
        await runtime.conversation("acme-failed", owner="ann", tenant="acme").send("fail")
    await runtime.set_quota("acme", Quota(concurrent=77))

    async def acmes():
        exports = [
            await runtime.conversation(one.id).export() for one in await runtime.conversations(tenant="acme")
        ]
        return exports, await runtime.quotas(), await runtime.usage(tenant="acme")

    before, secrets = (
        await acmes(),
        ("my private matter", "May I?", "acme", ids["conversation"][4:], ids["pending"]),
    )
    assert len(before[0]) == 2
    for method, template in ROUTES:
        path = template.format(**ids | {"tenant": "acme"})
        body = bodies.get(template.rpartition("/")[2]) if method in ("POST", "PUT") else None
        for token in ("ann-of-bolt", "staff-of-bolt"):
            for query in QUERIES if method == "GET" else ("",):
                response = await served.http.request(method, path + query, headers=bearer(token), json=body)
                sent = f"{path}{query} {body}"
                assert response.status_code < 500, sent
                if path not in ("/", "/api/openapi.json"):
                    assert not [one for one in secrets if one in response.text and one not in sent], sent
                if "{conversation}" in template:
                    # A stream has begun by the time that it is refused.
                    assert response.status_code in (400, 403, 404) or '"NotFound"' in response.text, sent
        assert await acmes() == before, (method, template)
    assert {one.tenant for one in await runtime.conversations()} == {"acme", "bolt"}


async def test_a_tenants_staff_see_and_decide_its_own_and_nothing_of_the_cluster(served):
    ids, _ = await private_case(served)
    for path in ("conversations?search=private", "inbox", "approvals", "events"):
        assert ids["conversation"] in (await served.get(f"/api/{path}", "staff-of-acme")).text
    assert (await served.get("/api/waiting", "staff-of-acme")).json()["approvals"] == 1
    assert (await served.get("/api/waiting", "staff-of-bolt")).json()["approvals"] == 0
    assert (await served.get("/api/usage", "staff-of-bolt")).json() == []
    path = f"/api/conversations/{ids['conversation']}/approvals/{ids['approval']}"
    assert (await served.post(path, "staff-of-acme", approve=True)).status_code == 200
    for path in ("/metrics", "/api/status"):
        assert (await served.get(path, "staff-of-acme")).status_code == 403


def test_a_missing_claim_does_not_stand_for_every_tenant():
    with pytest.raises(InvalidInput, match="tenant must be text"):
        Principal("sam", staff=True, tenant=None)


async def test_metrics_have_histograms_and_failures_with_no_label_of_a_tenant(served):
    sends = (
        served.runtime.conversation(tenant=f"t{n}").send(text) for n, text in enumerate(["hi", "hi", "fail"])
    )
    await asyncio.gather(*sends, return_exceptions=True)
    families = text_string_to_metric_families((await served.get("/metrics", STAFF)).text)
    samples = {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
    for kind, count in {"turn": 3, "model": 3, "waiting": 3, "first_token": 2}.items():
        assert samples[f"callboard_{kind}_seconds_count", "bot"] == count
        assert samples[f"callboard_{kind}_seconds_bucket", "bot", "+Inf"] == count
    assert samples["callboard_turn_failures_total", "bot", "quota"] == 1
    assert not [key for key in samples if "t1" in key]


async def test_a_spent_quota_is_answered_on_each_protocol_without_its_sum(serve):
    access = with_tokens(authenticate=lambda _: Principal("ann", tenant="acme"))
    served = await serve(Agent("desk"), access=access)
    await served.runtime.set_quota("acme", Quota(cost=0))
    hi = [{"id": "m", "role": "user", "content": "hi"}]
    answers = [
        await served.post(f"{await served.new_chat('ann')}/messages", "ann", text="hi"),
        await served.post("/ag-ui", "ann", threadId="t", runId="r", messages=hi),
        await served.post("/v1/responses", "ann", model="desk", input="hi"),
        await served.post("/v1/chat/completions", "ann", model="desk", messages=hi, stream=True),
    ]
    assert [one.text for one in answers if "reached its limit" not in one.text or "$" in one.text] == []
