"""`run`, `chat` from a pipe, `show` and `approvals`."""

import json
import shlex

import pytest
from helpers import asked

from callboard import BlockingRuntime
from callboard.cli.teams import load_team
from callboard.testing import assign, call, faults, script, transfer

HOSTILE = "[red]hi[/] :smile: \x1b[2J\x1b]0;title\x07\u202e\x9b"


def repeat(request):
    return request.last.text


def refunds(request):
    if request.agent == "triage":
        return transfer("billing")
    if request.results:
        return " / ".join(result.text for result in request.results)
    return [call("refund", cents=int(word)) for word in request.last.text.split()]


def test_run_prints_only_the_answer_on_standard_output(callboard, emulator):
    emulator.play = script(triage=[transfer("billing")], billing=[call("look_up", order="7"), "Paid."])
    done = callboard("run", "shop.py", "Is 7 paid?")
    assert (done.status, done.out) == (0, "Paid.\n")
    assert "triage hands off to billing" in done.err and 'billing calls look_up(order="7")' in done.err


def test_run_takes_standard_input_attachments_and_data_and_continues(callboard, emulator, folder):
    emulator.play = repeat
    (folder / "a cat.png").write_bytes(b"meow")
    options = ["-c", "case", "--attach", "a cat.png", "--data", '{"customer": 7}', "--json"]
    first = json.loads(callboard("run", "shop.py", *options, stdin="\ufeffhé 🙂\r\n".encode()).out)
    assert (first["conversation"], first["status"], first["text"]) == ("case", "done", "hé 🙂")
    assert emulator.requests[0].last.attachments == ("data:image/png;base64,bWVvdw==",)

    assert callboard("run", "shop.py", "-", "-c", "case", stdin=b"again").out == "again\n"
    assert emulator.requests[-1].texts("user") == ["hé 🙂", "again"]
    assert json.loads(callboard("show", "-c", "case", "--json").out)["data"] == {"customer": 7}


@pytest.mark.parametrize(
    ("words", "stdin", "message"),
    [
        (["run", "shop.py"], b"", "The message is empty."),
        (["run", "shop.py"], b"\xe9t\xe9", "not UTF-8"),
        (["run", "shop.py", "Hi", "--attach", "absent.png"], b"", "'absent.png' cannot be read"),
        (["run", "shop.py", "Hi", "--data", "[1]"], b"", "--data must be a JSON object"),
        (["show"], b"", "There is no store under .callboard/"),
        (["show", "shop.py"], b"", "There is no store at"),
        (["show", "--store", "shop.py"], b"", "not a Callboard journal"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(callboard, folder, words, stdin, message):
    done = callboard(*words, stdin=stdin)
    assert (done.status, done.out) == (1, "") and message in done.err
    assert not (folder / ".callboard").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["approvals", "--approve", "a", "--deny", "a"], "not both"),
        (["approvals", "--deny", "a", "--arguments", "{}"], "--arguments goes with --approve"),
        (["demo", "--scripted", "--local"], "only one of"),
        (["approvals", "shop.py", "--deployed", "shop"], "has its own code"),
        (["serve", "shop.py", "--deployed", "shop"], "has its own code"),
        (["serve", "--deployed", "shop", "--shards", "2"], "has its own code"),
        (["serve"], "Name the team to serve"),
    ],
)
def test_a_wrong_command_line_ends_with_status_2(callboard, folder, words, message):
    done = callboard(*words)
    assert (done.status, done.out) == (2, "") and message in done.err
    assert not (folder / ".callboard").exists()


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_standard_input_means_the_same_however_it_was_saved(callboard, emulator, encoding, ending):
    emulator.play = repeat
    saved = f"hé 🙂{ending}上 two{ending}".encode(encoding)
    callboard("run", "shop.py", stdin=saved)
    assert emulator.requests[-1].texts("user") == ["hé 🙂\n上 two"]
    callboard("chat", "shop.py", stdin=saved)
    assert emulator.requests[-1].texts("user") == ["hé 🙂", "上 two"]


def test_chat_stops_at_a_line_that_it_cannot_read(callboard, emulator):
    emulator.play = repeat
    done = callboard("chat", "shop.py", stdin=b"fine\ncaf\xe9\nnever\n")
    assert done.status == 1 and "Line 2 of standard input is not UTF-8" in done.err
    assert emulator.requests[-1].texts("user") == ["fine"]


def test_a_failed_turn_ends_run_but_not_chat(callboard, emulator):
    emulator.play = lambda request: faults.quota() if request.last.text == "fail" else "Fine."
    done = callboard("run", "shop.py", "fail")
    assert done.status == 1 and done.err.count("Error: ") == 1
    done = callboard("chat", "shop.py", stdin=b"fail\n\nagain\n")
    assert done.status == 0 and done.out.count("Error: ") == 1 and "triage: Fine." in done.out


def test_text_stays_text_everywhere(callboard, emulator):
    emulator.play = script(
        triage=[transfer("billing")], billing=[call("look_up", order=HOSTILE), repeat, repeat]
    )
    outputs = [
        callboard("chat", "shop.py", "-c", "c", stdin=f"{HOSTILE}\n".encode()).out,
        callboard("run", "shop.py", HOSTILE, "-c", "c").out,
        callboard("show").out,
        callboard("show", "-c", "c").out,
        callboard("show", "-c", "c", "--json").out,
    ]
    for out in outputs:
        assert "[red]hi[/] :smile:" in out and not set(out) & set("\x1b\x07\u202e\x9b")
    assert json.loads(outputs[-1])["transcript"][0]["text"] == HOSTILE


@pytest.mark.slow
def test_chat_approves_denies_and_edits(callboard, emulator):
    emulator.play = refunds
    typed = ["1 2 3", "what?", "y", "n", "too much", "e", "{", "e", '{"cents": "x"}', "e", '{"cents": 30}']
    out = callboard("chat", "shop.py", stdin="\n".join(typed).encode()).out
    assert "billing wants to call refund(cents=2)" in out
    assert "The arguments must be a JSON object" in out and "The edited arguments were invalid" in out
    approved, denied, edited = emulator.requests[-1].texts("result")
    assert approved == "refunded 1" and denied.endswith("too much") and edited.endswith("refunded 30")
    assert out.count("billing: refunded 1 / ") == 1


def test_chat_resumes_at_the_approval_that_it_left(callboard, emulator):
    emulator.play = refunds
    hint = callboard("chat", "shop.py", stdin=b"5\n").out.splitlines()[-1]
    out = callboard(*shlex.split(hint.removeprefix("To go on: callboard")), stdin=b"y\n").out
    assert out.index("you: 5") < out.index("wants to call refund(cents=5)") < out.index("billing: refunded 5")


def test_chat_ends_with_its_conversation(callboard, emulator):
    emulator.play = script(triage=[transfer("billing")], billing=[call("close_case"), "Bye."])
    done = callboard("chat", "shop.py", stdin=b"Close it\nHello?\n")
    assert done.status == 0 and done.out.endswith("billing: Bye.\nThe conversation is closed.\n")


@pytest.mark.slow
def test_approvals_are_listed_across_conversations_and_decided_later(callboard, emulator):
    emulator.play = refunds
    waiting = [callboard("run", "shop.py", cents, "-c", f"case-{cents}") for cents in "123"]
    assert [done.status for done in waiting] == [3, 3, 3]
    assert "billing wants to call refund(cents=2)" in callboard("approvals").out
    first, second, third = json.loads(callboard("approvals", "shop.py", "--json").out)
    assert (first["conversation"], third["arguments"]) == ("case-1", {"cents": 3})

    assert "takes the team" in callboard("approvals", "--approve", first["id"]).err
    hinted = shlex.split(waiting[0].err.partition("To approve: callboard")[2])
    assert callboard(*hinted).out == "refunded 1\n"
    assert "may be decided already" in callboard(*hinted).err
    assert callboard("approvals", "shop.py", "--deny", second["id"], "--reason", "no").out.endswith(
        "reason: no\n"
    )
    edit = ["approvals", "shop.py", "--approve", third["id"], "--arguments"]
    assert callboard(*edit, '{"cents": "x"}').status == 3
    (again,) = json.loads(callboard("approvals", "--json").out)
    edit[3] = again["id"]
    assert callboard(*edit, '{"cents": 9}').out.endswith("refunded 9\n")
    assert callboard("approvals").out == "Nothing waits for approval.\n"


def waiting_refund(callboard, emulator):
    emulator.play = refunds
    callboard("run", "shop.py", "60")
    (approval,) = json.loads(callboard("approvals", "--json").out)
    return ["approvals", "shop.py", "--approve", approval["id"]]


def test_an_invalid_edit_is_named_before_the_new_approval_is_offered(callboard, emulator):
    again = callboard(*waiting_refund(callboard, emulator), "--arguments", '{"cent": 5}')
    assert again.status == 3 and "The edited arguments were invalid" in again.err


def test_without_a_key_nothing_is_decided_or_served(callboard, emulator, folder):
    approve = waiting_refund(callboard, emulator)
    keyed = 'model=Model("emulated", api_key_env="NO_SUCH_KEY")'
    shop = (folder / "shop.py").read_text().replace('model="emulated"', keyed)
    (folder / "keyed.py").write_text(f"from callboard import Model\n{shop}")
    for words in (["approvals", "keyed.py", *approve[2:]], ["serve", "keyed.py", "--port", "0"]):
        refused = callboard(*words)
        assert refused.status == 1 and "NO_SUCH_KEY is not set" in refused.err and "--local" in refused.err
    assert callboard(*approve).out == "refunded 60\n"


def test_a_turn_that_fails_after_its_approval_says_what_the_tool_did(callboard, emulator):
    approve = waiting_refund(callboard, emulator)
    emulator.play = lambda request: faults.HttpError(400, "no more today")
    failed = callboard(*approve)
    assert failed.status == 1 and "no more today" in failed.err
    assert "The decision counted, and refund ended with the outcome 'ok': refunded 60." in failed.err


@pytest.mark.slow
def test_deciding_beside_a_running_team_points_to_that_team(callboard, emulator):
    approve = waiting_refund(callboard, emulator)
    with BlockingRuntime(load_team("shop.py"), address="inline") as runtime:
        assert "Nothing was decided, because the team is running elsewhere" in callboard(*approve).err
        (summary,) = runtime.conversations()
        assert (summary.status, summary.usage.model_calls) == ("waiting", 2)


@pytest.mark.parametrize(
    "line",
    [
        "team.run('Hello', address='inline')",
        "with BlockingRuntime(team, address='inline') as runtime: runtime.conversation().send('Hello')",
        "futures.ThreadPoolExecutor().submit(team.run, 'Hi', address='inline').result()",
        "asyncio.run(Runtime(team, address='inline').deploy())",
    ],
)
def test_a_file_that_runs_its_team_on_import_is_stopped_first(callboard, emulator, folder, line):
    emulator.play = lambda request: "Refunded."
    imports = "import asyncio; from concurrent import futures; from callboard import *; from shop import team"
    (folder / "eager.py").write_text(f"{imports}\n{line}\n")
    checked = callboard("check", "eager.py")
    assert 'under `if __name__ == "__main__":`' in checked.err and "eager.py, line 2" in checked.err
    assert not emulator.requests and not list(folder.rglob("*.db"))


def test_show_reads_a_store_that_a_runtime_owns(callboard, emulator):
    def play(request):
        if request.agent == "triage":
            return transfer("billing")
        if request.results:
            return request.last.text
        if request.agent == "auditor":
            return call("look_up", order=request.last.text[-1])
        return [assign("auditor", "Check 1"), assign("auditor", "Check 2")]

    emulator.play = play
    with BlockingRuntime(load_team("shop.py"), address="inline") as runtime:
        usage = runtime.conversation("old").send("Audit").usage
        runtime.conversation("new").send("Audit again")
        _, newest, more = callboard("show", "--limit", "1").out.splitlines()[-3:]
        timeline = callboard("show", "shop.py", "-c", "old").out
        assert (
            json.loads(callboard("show", "-c", "old", "--json").out) == runtime.conversation("old").export()
        )
    assert (
        newest.startswith("new ")
        and "idle" in newest
        and newest.endswith("Audit again")
        and "--limit" in more
    )
    for part in (
        "you: Audit",
        "triage hands off to billing",
        "billing assigns auditor #2: Check 2",
        '    auditor calls look_up(order="1")',
        '    auditor #2 calls look_up(order="2")',
        "    auditor #2 returns to billing",
        f"auditor: {len(asked(emulator, 'auditor')) // 2} model calls",
        f"done (7 model calls, {usage.input_tokens:,} tokens in",
    ):
        assert part in timeline
    assert "There is no conversation 'absent'" in callboard("show", "-c", "absent").err


def test_show_lists_the_model_calls_without_repeating_itself(callboard, emulator):
    emulator.play = script(triage=[transfer("billing")], billing=[call("look_up", order="7"), "Paid.\x1b[2J"])
    callboard("run", "shop.py", "Is it paid?", "-c", "case")
    last = callboard("show", "-c", "case", "--calls").out.partition("Call 2: billing  emulated")[2]
    assert [line.strip() for line in last.splitlines()[1:-1]] == [
        "tools: as in call 1",
        "the first 1 item: as in call 1",
        'assistant: look_up({"order": "7"})',
        "tool: order 7 is paid",
        "response: Paid.\\x1b[2J",
    ]
    listed = json.loads(callboard("show", "-c", "case", "--calls", "--json").out)
    assert [len(one["items"]) for one in listed] == [1, 1, 3]
    assert callboard("show", "--calls").status == 2
