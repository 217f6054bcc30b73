import pytest
from server_kit import CLIENT, STAFF, with_tokens

from callboard import Agent, Price
from callboard.testing import Answer


@pytest.mark.slow
async def test_cost_and_model_calls_are_for_staff_alone(serve, emulator):
    agent = Agent("desk", instructions="Secret rules.", model=emulator.model(price=Price(2, 0)))
    answer = Answer("Hi.", usage={"input_tokens": 1_000_000, "output_tokens": 0})
    http = (await serve(agent, play=lambda _: answer, access=with_tokens())).http
    client, staff = ({"authorization": f"Bearer {token}"} for token in (CLIENT, STAFF))
    path = f"/api/conversations/{(await http.post('/api/conversations', headers=client)).json()['id']}"
    picture = {"kind": "image", "url": "data:image/png;base64,AAAA"}
    sent = await http.post(f"{path}/messages", json={"text": "Hi", "attachments": [picture]}, headers=client)
    assert sent.json()["usage"]["cost"] is None
    for read in (path, f"{path}/events"):
        texts = [(await http.get(read, headers=who)).text.replace(" ", "") for who in (client, staff)]
        assert ['"cost":2' in text for text in texts] == [False, True]
    for route in (f"{path}/model-calls", "/api/usage"):
        assert (await http.get(route, headers=client)).status_code == 403

    (made,) = (await http.get(f"{path}/model-calls", headers=staff)).json()
    assert (made["instructions"], made["items"][0]["attachments"][0]["url"]) == ("Secret rules.", "data:,")
    await http.delete(path, headers=staff)
    (row,) = (await http.get("/api/usage?by=model&since=2020-01-01", headers=staff)).json()
    assert (row["model"], row["agent"], row["usage"]["cost"]) == ("emulated", None, 2)
    metrics = (await http.get("/metrics", headers=staff)).text
    assert 'callboard_cost_dollars_total{agent="desk",model="emulated"} 2.0' in metrics
