import json

from callboard import Agent, BlockingRuntime, Team
from callboard.cli import serve


def test_purge_and_usage_by_owner(callboard, emulator, folder):
    emulator.play, store = lambda request: "Hello.", folder / "shop.db"
    options = ("--store", str(store))
    with BlockingRuntime(Team(Agent("a"), model=emulator.model()), address="inline", store=store) as runtime:
        for owner in ("quixote", "quixote", "bob"):
            runtime.conversation(owner=owner).send(f"I am {owner}")
        runtime.conversation("open").send("hi")
        runtime.conversation("open").note("later", delay=600)
        assert len(runtime.conversations(search="quixote")) == 2
        assert "running elsewhere" in callboard("purge", *options, "--owner", "bob").err
    totals = json.loads(callboard("usage", *options, "--by", "owner", "--json").out)
    assert {one["owner"]: one["usage"]["model_calls"] for one in totals} == {"": 1, "bob": 1, "quixote": 2}
    for words, status in (
        ((), 2),
        (("--owner", ""), 1),
        (("--older-than", "soon"), 2),
        (("--older-than", "-1d"), 2),
    ):
        assert callboard("purge", *options, *words).status == status
    assert "no store" in callboard("purge", "--store", "typo.db", "--owner", "bob").err
    assert "--stopped" in callboard("purge", "shop.py", "--store", "postgresql://x/y", "--owner", "bob").err
    assert callboard("purge", *options, "--older-than", "1d").out == "Erased 0 conversations.\n"
    assert callboard("purge", *options, "--owner", "quixote").out == "Erased 2 conversations.\n"
    assert b"quixote" not in b"".join(file.read_bytes() for file in folder.glob("shop.db*"))
    assert callboard("purge", *options, "--older-than", "0").out == "Erased 1 conversation.\n"
    assert [one["id"] for one in json.loads(callboard("show", *options, "--json").out)] == ["open"]


def test_serve_takes_named_tokens_and_a_sign_in(callboard, folder, monkeypatch):
    served = []

    def note_access(main):
        served.append(main.cr_frame.f_locals["access"])
        main.close()

    (folder / "sign_in.py").write_text("def who(request):\n    return None\n")
    monkeypatch.setattr(serve, "_run", note_access)
    monkeypatch.setenv(
        "CALLBOARD_STAFF_TOKENS", " Ann Lee = the-first-token-of-two== , bob=the-second-token-of-two,"
    )
    command = ("serve", "shop.py", "--port", "0", "--authenticate")
    assert callboard(*command, "sign_in.py:who").status == 0
    assert served[0].staff_tokens == {"Ann Lee": "the-first-token-of-two==", "bob": "the-second-token-of-two"}
    assert served[0].authenticate.__name__ == "who"
    assert "no function 'whom'" in callboard(*command, "sign_in.py:whom").err
    monkeypatch.setenv("CALLBOARD_STAFF_TOKENS", "a-token-without-a-name")
    refused = callboard(*command, "sign_in.py:who").err
    assert "ann=TOKEN" in refused and "without-a-name" not in refused
