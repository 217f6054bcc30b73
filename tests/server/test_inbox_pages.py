"""`/api/inbox`, `/api/waiting` and the gauges that count the same calls."""

import pytest

from callboard.server.api import staff


@pytest.fixture
async def served(serve):
    served = await serve()
    for id, text in zip("edxcba", ("refund", "subscribe", "hello", *["refund"] * 3), strict=True):
        await served.runtime.conversation(id).send(text)
    return served


async def inbox(served, **params):
    return (await served.get("/api/inbox", params=params)).json()


async def test_the_inbox_comes_in_pages_or_whole(served, monkeypatch):
    pages = [await inbox(served, limit=2)]
    while pages[-1]:
        last = pages[-1][-1]
        pages.append(await inbox(served, limit=2, after_time=last["updated_at"], after_id=last["id"]))
    assert ["".join(one["id"] for one in page) for page in pages] == ["ed", "cb", "a", ""]
    monkeypatch.setattr(staff, "_PAGE", 2)
    assert await inbox(served) == [one for page in pages for one in page]


async def test_the_counts_and_the_gauges_agree_with_the_inbox(served):
    await served.http.delete("/api/conversations/c")
    assert len(await inbox(served)) == 4
    assert (await served.get("/api/waiting")).json() == {"approvals": 4, "pending": 0, "for_clients": 0}
    assert "\ncallboard_approvals_pending 4.0\n" in (await served.get("/metrics")).text


async def test_a_page_that_cannot_be_is_refused(served):
    for wrong in ({"limit": 0}, {"limit": 10_001}, {"after_time": "nan"}, {"after_id": "a\0"}):
        assert (await served.get("/api/inbox", params=wrong)).status_code == 400, wrong


async def test_brief_model_calls_leave_out_what_was_shown(served):
    path = "/api/conversations/x/model-calls"
    whole, brief = [(await served.get(path, params={"brief": one})).json() for one in (False, True)]
    assert len(whole) == 2 and all(call["items"] for call in whole)
    assert brief == [call | {"instructions": None, "tools": None, "items": None} for call in whole]
