import pytest
from dialogue_kit import Crew
from files_kit import PNG, need_sandbox, read, run
from helpers import echo, everything
from server_kit import CLIENT, OTHER_CLIENT, STAFF, bearer, with_tokens

from callboard import Agent, Workspace, tool
from callboard.server import Principal
from callboard.testing import call, transfer


def authenticate(request):
    return (
        Principal(name) if (name := request.headers.get("authorization", "")[7:]) in ("ann", "bob") else None
    )


@pytest.fixture
async def served(serve):
    coder = Agent("coder", tools=[Workspace(), Workspace("memory", scope="owner")])
    access = with_tokens(authenticate=authenticate, max_body=10_000)
    return await serve(coder, access=access, play=lambda request: echo(request) or read("a/é %.txt"))


async def new_chat(served, token):
    return "/api/conversations/" + (await served.post("/api/conversations", token)).json()["id"]


@pytest.mark.parametrize(("own", "other"), [(CLIENT, OTHER_CLIENT), ("ann", "bob")])
async def test_files_are_for_those_who_may_use_the_conversation(served, own, other):
    chat = await new_chat(served, own)

    async def ask(method, path, token=own, **more):
        return await served.http.request(method, f"{chat}/files{path}", headers=bearer(token), **more)

    assert (await ask("PUT", "/a/é %25.txt", content=b"one\r\n")).status_code == 204
    await ask("PUT", "/page.html", content=PNG)
    assert (await served.post(f"{chat}/messages", own, text="read")).json()["text"] == "one\r\n"
    for token in (own, STAFF):
        listed = (await ask("GET", "", token)).json()
        assert [(one["path"], one["size"]) for one in listed] == [("a/é %.txt", 5), ("page.html", len(PNG))]
    got = await ask("GET", "/page.html")
    assert (got.content, got.headers["content-type"]) == (PNG, "application/octet-stream")
    assert got.headers["content-disposition"].startswith("attachment")
    for method, path in (("GET", ""), ("GET", "/page.html"), ("PUT", "/new"), ("DELETE", "/page.html")):
        assert (await ask(method, path, other)).status_code == 404
    assert (await ask("GET", "?workspace=memory")).status_code == 403
    assert (await ask("PUT", "/large", content=bytes(10_001))).status_code == 413
    assert (await ask("PUT", "/..%2F..%2Fout")).status_code == 400
    assert (await ask("DELETE", "/page.html")).status_code == 204
    assert (await ask("GET", "/page.html")).status_code == 404


async def test_a_team_without_a_workspace_stores_nothing_for_clients(serve):
    served = await serve(access=with_tokens())
    chat = await new_chat(served, CLIENT)
    assert (await served.http.put(f"{chat}/files/a", headers=bearer(CLIENT), content=b"x")).status_code == 403


async def test_a_client_has_the_teams_default_workspace_whichever_member_is_in_control(serve):
    desk = Agent("desk", tools=[Workspace("uploads")], handoffs=["auditor"])
    crew = Crew(
        desk=[transfer("auditor")], auditor=[call("audit_write_file", path="verdict", text="x"), "ok"]
    )
    served = await serve(desk, Agent("auditor", tools=[Workspace("audit")]), access=with_tokens(), play=crew)
    chat = await new_chat(served, CLIENT)
    await served.http.put(f"{chat}/files/receipt", headers=bearer(CLIENT), content=b"x")
    await served.post(f"{chat}/messages", CLIENT, text="go")
    assert [one["path"] for one in (await served.get(f"{chat}/files", CLIENT)).json()] == ["receipt"]
    assert (await served.get(f"{chat}/files/verdict", CLIENT)).status_code == 404
    assert (await served.get(f"{chat}/files/verdict?workspace=audit", STAFF)).text == "x"


async def test_no_protocol_shows_a_client_what_toolkits_give_the_model(serve, tmp_path, emulator):
    need_sandbox()
    (folder := tmp_path / "refunds").mkdir()
    (folder / "SKILL.md").write_text("---\nname: refunds\ndescription: Rules.\n---\nPRIVATE rule.")
    hidden = tool(lambda: "", name="PRIVATE_parcel", on_demand=True)
    tools = [Workspace(commands=True), Workspace("memory", scope="owner"), hidden]
    uses = [run("echo PRIVATE"), call("load_skill", name="refunds"), call("search_tools", query="parcel")]
    served = await serve(
        Agent("desk", tools=tools, skills=[folder]),
        access=with_tokens(authenticate=authenticate),
        play=lambda request: "Done." if request.results else uses,
    )
    await served.runtime.conversation(owner="ann").workspace("memory").put("MEMORY.md", "PRIVATE memory")
    hi = [{"id": "m", "role": "user", "content": "hi"}]
    answers = [
        await served.post(f"{await new_chat(served, 'ann')}/messages", "ann", text="hi", stream=True),
        await served.post("/ag-ui", "ann", threadId="t", runId="r", messages=hi),
        await served.post("/v1/responses", "ann", model="desk", input="hi", stream=True),
        await served.post("/v1/chat/completions", "ann", model="desk", messages=hi, stream=True),
    ]
    assert all("Done." in one.text and "PRIVATE" not in one.text for one in answers)
    assert all("PRIVATE memory" in everything(request) for request in emulator.requests)
