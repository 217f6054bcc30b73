import io
import zipfile

import pytest
from dialogue_kit import Crew
from files_kit import PNG, need_sandbox, read, run
from helpers import echo, everything
from server_kit import CLIENT, OTHER_CLIENT, STAFF, bearer, with_tokens

from callboard import Agent, Workspace, tool
from callboard.messages.files.client import FileClient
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
    for method, path in (
        ("GET", ""),
        ("GET", ".zip"),
        ("GET", "/page.html"),
        ("PUT", "/new"),
        ("DELETE", "/page.html"),
    ):
        assert (await ask(method, path, other)).status_code == 404
    assert (await ask("GET", "?workspace=memory")).status_code == 403
    assert (await ask("PUT", "/large", content=bytes(10_001))).status_code == 413
    assert (await ask("PUT", "/..%2F..%2Fout")).status_code == 400
    assert (await ask("DELETE", "/page.html")).status_code == 204
    assert (await ask("GET", "/page.html")).status_code == 404


@pytest.mark.parametrize("method", ["DELETE", "PUT"])
async def test_what_staff_have_removed_is_gone_from_the_turn_that_wrote_it(serve, method):
    crew = Crew(desk=[call("write_file", path="a", text="another's card"), "ok"])
    served = await serve(Agent("desk", tools=[Workspace()]), access=with_tokens(), play=crew)
    chat = await new_chat(served, CLIENT)
    link = f"{chat}/files/a?turn=" + (await served.post(f"{chat}/messages", CLIENT, text="go")).json()["id"]
    assert (await served.get(link, CLIENT)).text == "another's card"
    await served.http.request(method, f"{chat}/files/a", headers=bearer(STAFF), content=b"")
    assert (await served.get(link, CLIENT)).status_code == 404


async def test_a_team_without_a_workspace_stores_nothing_for_clients(serve):
    served = await serve(access=with_tokens())
    chat = await new_chat(served, CLIENT)
    assert (await served.http.put(f"{chat}/files/a", headers=bearer(CLIENT), content=b"x")).status_code == 403


@pytest.mark.parametrize(("guarded", "status"), [("files", 403), ("audit", 204)])
async def test_a_clients_file_is_no_way_round_an_input_guardrail(serve, guarded, status):
    auditor = Agent("auditor", tools=[Workspace(guarded)], input_guardrails=[lambda ctx, text: None])
    served = await serve(
        Agent("desk", tools=[Workspace()], handoffs=["auditor"]), auditor, access=with_tokens()
    )
    chat, archive = await new_chat(served, CLIENT), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("b", "x")
    for path, content in [("files/a", b"x"), ("files.zip", archive.getvalue())]:
        answer = await served.http.put(f"{chat}/{path}", headers=bearer(CLIENT), content=content)
        assert answer.status_code == status and (status == 204 or "Attach the file" in answer.text)
    await served.http.put(f"{chat}/files/c", headers=bearer(STAFF), content=b"x")
    listed = [one["path"] for one in (await served.get(f"{chat}/files", CLIENT)).json()]
    assert listed == (["c"] if status == 403 else ["a", "b", "c"])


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


def zipped(*members, method=zipfile.ZIP_DEFLATED):
    """Each is a name, its content, and perhaps its mode."""
    with zipfile.ZipFile(body := io.BytesIO(), "w") as archive:
        for name, content, *mode in members:
            member = zipfile.ZipInfo(name)
            member.external_attr = sum(mode) << 16
            archive.writestr(member, content, method)
    return body.getvalue()


async def test_a_folder_goes_in_and_out_as_one_zip_file(served):
    chat = await new_chat(served, CLIENT)
    body = zipped(
        ("./", ""),
        ("src/", ""),
        ("src/run.sh", "echo", 0o100755),
        ("docs\\é.txt", "From Windows"),
        ("src/__pycache__/run.pyc", "Kept"),
        ("__MACOSX/src/._run.sh", "From Finder"),
    )
    url, token = f"{chat}/files.zip", bearer(CLIENT)
    assert (await served.http.put(url, headers=bearer(OTHER_CLIENT), content=body)).status_code == 404
    assert (await served.http.put(url, headers=token, content=body)).status_code == 204
    archive = zipfile.ZipFile(io.BytesIO((await served.http.get(url, headers=token)).content))
    found = {one.filename: (archive.read(one), one.external_attr >> 16) for one in archive.infolist()}
    assert found == {
        "docs/é.txt": (b"From Windows", 0o100644),
        "src/run.sh": (b"echo", 0o100755),
        "src/__pycache__/run.pyc": (b"Kept", 0o100644),
    }


async def test_a_zip_file_shows_the_workspace_at_one_moment(served, monkeypatch):
    async def listing_then_change(client):
        found = dict(await listing(client))
        monkeypatch.undo()
        await served.http.put(url, headers=token, content=zipped(("later/", ""), ("a", "A")))
        return found

    url, token, listing = f"{await new_chat(served, CLIENT)}/files.zip", bearer(CLIENT), FileClient.listing
    await served.http.put(url, headers=token, content=zipped(("empty/", ""), ("a", "A")))
    monkeypatch.setattr(FileClient, "listing", listing_then_change)
    archive = zipfile.ZipFile(io.BytesIO((await served.http.get(url, headers=token)).content))
    assert archive.namelist() == ["empty/", "a"]


async def test_empty_folders_survive_the_round_trip(served, tmp_path):
    body, token = zipped(("logs/old/", ""), ("src/", ""), ("src/a", "A")), bearer(CLIENT)
    for _ in range(2):
        chat = await new_chat(served, CLIENT)
        assert (await served.http.put(f"{chat}/files.zip", headers=token, content=body)).status_code == 204
        await served.runtime.conversation(chat.rpartition("/")[2]).files.save(saved := tmp_path / chat[-8:])
        assert (saved / "logs/old").is_dir()
        body = (await served.http.get(f"{chat}/files.zip", headers=token)).content
        members = zipfile.ZipFile(io.BytesIO(body)).infolist()
        assert {one.filename: one.external_attr >> 16 for one in members} == {
            "logs/old/": 0o40755,
            "src/a": 0o100644,
        }


GOOD = ("good.txt", "Good")
BAD_ARCHIVES = {
    "no zip file": b"Hello",
    "can be read": zipped(GOOD)[:-3] + b"\x01\0\0",  # Its directory is said to begin past its end.
    "Bad CRC": zipped(GOOD, method=zipfile.ZIP_STORED).replace(b"Good", b"Evil"),
    "leads outside": zipped(GOOD, ("../out.txt", "")),
    "is a link": zipped(GOOD, ("link", "good.txt", 0o120777)),
    "both a file and a folder": zipped(GOOD, ("good.txt/inner", "")),
    "twice": zipped(GOOD, ("./good.txt", "Other")),
    "another method": zipped(GOOD, method=zipfile.ZIP_BZIP2),
    "10,000 bytes": zipped(GOOD, ("zeros", bytes(10_000))),
}


@pytest.mark.parametrize("cause", BAD_ARCHIVES)
async def test_nothing_of_a_bad_zip_file_is_added(served, cause):
    chat = await new_chat(served, CLIENT)
    answer = await served.http.put(f"{chat}/files.zip", headers=bearer(CLIENT), content=BAD_ARCHIVES[cause])
    assert answer.status_code in (400, 413) and cause in answer.text
    assert (await served.http.get(f"{chat}/files", headers=bearer(CLIENT))).json() == []
