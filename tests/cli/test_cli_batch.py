import json
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import ray

from callboard import BlockingRuntime, InvalidInput
from callboard.cli.batches.row_files import read_rows
from callboard.cli.teams import load_team
from callboard.testing import Answer, call, faults

CLEAN = 'id,message\n1,"Hello, you"\n2,"Two\nlines; ""quoted"""\n3,Grüße\n'
ROWS = [["Hello, you", "1"], ['Two\nlines; "quoted"', "2"], ["Grüße", "3"]]
CLERK = """
from callboard import Agent, Model, Price, Team, tool

@tool(approval=True)
def pay() -> str:
    return "paid"

team = Team(Agent("clerk", tools=[pay]), model=Model("emulated", price=Price(1, 0)))
"""
COMMAND = ("batch", "clerk.py", "rows.csv", "--out", "out.jsonl")


@pytest.fixture
def results(folder, emulator):
    (folder / "clerk.py").write_text(CLERK)
    (folder / "rows.csv").write_text(CLEAN)
    emulator.play = lambda request: request.last.text.upper()

    def read(*fields):
        lines = sorted(
            map(json.loads, (folder / "out.jsonl").read_text().splitlines()), key=lambda r: r["index"]
        )
        return [tuple(line[field] for field in fields) for line in lines]

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        'sep=;\nID ; Message\n1;Hello, you\n;\n\n2;"Two\nlines; ""quoted"""\n3;Grüße;\n'.encode(),
        f"Tickets,\n{CLEAN}".encode(),
        f"Tickets, March\n{CLEAN}".encode(),
        'Tickets, March\n\nid\tmessage\n1\tHello, you\n2\t"Two\nlines; ""quoted"""\n3\tGrüße'.encode(),
        "\n\n".join(json.dumps({"ID": int(id), "Message": text}) for text, id in ROWS).encode("utf-8-sig"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path, saved):
    (path := tmp_path / "rows.txt").write_bytes(saved)
    for column in ("message", None):
        assert [row.cells for row in read_rows(path, [column, "id"])] == ROWS


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ('{"message": "    x=1\\n    y=2\\n"}', "    x=1\n    y=2\n"),
        ('id,message\n\n1, "    x=""1""\n    y=2\n"\n', '    x="1"\n    y=2\n'),
        ('id,message\n" 1 ",\t x \n', "x"),
        ("id;Name, first, last;message\n1;a;b\n", "b"),
        ("Price, net, EUR;message\n1,5;b\n", "b"),
        ("id,message,,\n1,b\n", "b"),
    ],
)
def test_a_cell_is_read_as_it_was_meant(tmp_path, saved, message):
    (path := tmp_path / "rows.txt").write_text(saved)
    for column in ("message", None):
        assert [row.cells for row in read_rows(path, [column])] == [[message]]


def test_space_around_a_cell_is_sent_and_makes_no_other_row(callboard, results, emulator, folder):
    for saved in ('id,message\n" 1","  a "\n', "id,message\n1,a\n"):
        (folder / "rows.csv").write_text(saved)
        assert callboard(*COMMAND, "--key", "id").status == 0
    assert [request.last.text for request in emulator.requests] == ["  a "]


def test_a_lone_column_keeps_its_commas(tmp_path):
    (path := tmp_path / "rows.csv").write_text('Text\nHello, you; all\n"Quoted, too"\ntext, more\n')
    assert [row.cells for row in read_rows(path, [None])] == [
        ["Hello, you; all"],
        ["Quoted, too"],
        ["text, more"],
    ]


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (CLEAN.encode("cp1252"), "Line 5 .* not UTF-8"),
        (b"id,message\n1,Hello, you\n", "Line 2 .* 3 cells"),
        (b"id,name,message,lang\n1,Hello,en\n", "Line 2 .* 3 cells, and the header has 4"),
        (b"id,message\n1,a\nmessage,id\nb,2\n", "Line 3 .* another order"),
        (b'id,message\n1,"Hello\n2,you\n', "line 2 .* not closed"),
        (b"id,body\n1,Hello\n", "'id', 'body'.* --column"),
        (b"id,channel,body\n1,text,Hello\n2,mail,Goodbye\n", "'id', 'channel', 'body'.* --column"),
        (b"Where is my parcel?\nHello\n", "add a header"),
        (b"Message,MESSAGE\na,b\n", "twice"),
        (b'{"message": "a"}\n{"message": \n', "Line 2 .* not JSON"),
        (b"message\nHel\0lo\n", "Line 2 .* NUL"),
        (b"PK\x03\x04...", "spreadsheet"),
        (b"\n", "empty"),
    ],
)
def test_a_file_that_cannot_be_read_for_sure_is_refused(tmp_path, saved, words):
    (path := tmp_path / "rows.csv").write_bytes(saved)
    with pytest.raises(InvalidInput, match=words):
        list(read_rows(path, [None]))


def test_each_row_gets_a_line_and_a_second_run_costs_nothing(callboard, results, emulator):
    for _ in range(2):
        finished = callboard(*COMMAND, "--template", "{Message} {{#{id}}}", "--key", "id")
        assert (finished.status, finished.out, len(emulator.requests)) == (0, "", 3)
        assert results("index", "key", "text", "output", "error")[2] == (2, "3", "GRÜSSE {#3}", None, None)
    assert "3 of 3 rows: 3 done. 3 had finished in an earlier run." in finished.err
    assert "3 model calls" in finished.err and "$0.0" in finished.err


def test_the_output_follows_an_edited_input_and_a_torn_last_line(callboard, results, emulator, folder):
    callboard(*COMMAND)
    (folder / "out.jsonl").write_bytes((folder / "out.jsonl").read_bytes()[:-30])
    (folder / "rows.csv").write_text('message\nNew\nGrüße\nGrüße\n"Hello, you"\n')
    assert callboard(*COMMAND).status == 0 and len(emulator.requests) == 5
    assert results("index", "text") == list(enumerate(["NEW", "GRÜSSE", "GRÜSSE", "HELLO, YOU"]))


def test_failed_and_waiting_rows_are_replaced_when_they_finish(callboard, results, emulator):
    def play(request):
        return {"Grüße": faults.HttpError(400, "No."), "Hello, you": call("pay")}.get(
            request.last.text, "Done."
        )

    emulator.play = play
    assert callboard(*COMMAND).status == 1
    assert results("status", "code") == [("waiting", None), ("done", None), ("failed", "rejected")]
    emulator.play = lambda request: "Done."
    assert callboard(*COMMAND).status == 3
    (approval,) = json.loads(callboard("approvals", "clerk.py", "--json").out)
    callboard("approvals", "clerk.py", "--approve", approval["id"])
    assert callboard(*COMMAND).status == 0 and results("status") == [("done",)] * 3


def test_max_cost_stops_the_command_and_usage_shows_the_batch(callboard, results, emulator):
    emulator.play = lambda request: Answer("Done.", usage={"input_tokens": 1_000_000, "output_tokens": 2})
    stopped = callboard(*COMMAND, "--max-cost", "2")
    assert stopped.status == 1 and "max_cost=2" in stopped.err and len(results("index")) == 2
    table = [line.split() for line in callboard("usage", "--by", "batch,model").out.splitlines()]
    assert table[1:] == [
        ["rows-out", "emulated", "2", "2,000,000", "0", "4", "$2.00"],
        ["total", "2", "2,000,000", "0", "4", "$2.00"],
    ]
    (row,) = json.loads(callboard("usage", "--json").out)
    assert (row["agent"], row["usage"]["cost"], len(row["day"])) == ("clerk", 2, 10)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--column", "body"], "no column 'body'"),
        (["--template", "{id"], "malformed"),
        (["--template", "Hello"], "names no column"),
        (["--key", "message", "--column", "id"], "Line 3 of rows.csv repeats the key"),
        (["--out", "clerk.py"], "left as it is"),
        (["--out", "rows.csv"], "must not be the input"),
        (["--out", "no/out.jsonl"], "folder that exists"),
        (["--concurrency", "0"], "at least 1"),
    ],
)
def test_a_mistake_is_named_before_anything_is_spent(callboard, results, emulator, folder, more, words):
    (folder / "rows.csv").write_text("id,message\n1,a\n2,a\n")
    refused = callboard(*(COMMAND[:-2] if "--out" in more else COMMAND), *more)
    assert refused.status and words in refused.err
    assert not emulator.requests and (folder / "clerk.py").read_text() == CLERK


FLOW = """
from callboard import Team, workflow

@workflow
async def clerk(ctx, text):
    return text

team = Team(clerk)
"""


@pytest.mark.parametrize("first_run", ["done", "stopped", "without a model"])
def test_files_of_the_same_names_are_not_taken_for_one_batch(callboard, results, emulator, folder, first_run):
    def run(month, *more):
        return callboard("batch", "clerk.py", f"{month}/rows.csv", "--out", f"{month}/out.jsonl", *more)

    for month in ("jan", "feb"):
        (folder / month).mkdir()
        (folder / month / "rows.csv").write_text("message\nRemind Ann\n")
    if first_run == "without a model":
        (folder / "clerk.py").write_text(FLOW)
    emulator.play = lambda _: faults.quota() if first_run == "stopped" else "Done."
    run("jan")
    emulator.play = lambda _: "Done."
    refused = run("feb")
    assert refused.status == 1 and "--name rows-out" in refused.err
    assert not (folder / "feb/out.jsonl").exists()
    assert run("jan").status == 0 and "earlier run" not in run("feb", "--name", "feb").err

    (folder / "jan").rename(folder / "moved")
    assert "1 had finished in an earlier run" in run("moved").err
    (folder / "moved/out.jsonl").unlink()
    assert run("moved").status == 1
    assert "1 had finished in an earlier run" in run("moved", "--name", "rows-out").err


def test_an_edited_template_keeps_the_answers_and_gets_advice_that_works(callboard, results, emulator):
    keyed = (*COMMAND[:3], "--key", "id", "--template")
    callboard(*keyed, "A {message}", "--out", "out.jsonl")
    before = results("key", "status", "text")
    refused = callboard(*keyed, "B {message}", "--out", "out.jsonl")
    assert refused.status == 1 and "give a new --out." in refused.err and "same command" not in refused.err
    assert results("key", "status", "text") == before and len(emulator.requests) == 3
    assert callboard(*keyed, "B {message}", "--out", "new.jsonl").status == 0 and len(emulator.requests) == 6


def test_a_row_waits_for_the_approval_of_its_background_work(callboard, results, emulator, folder):
    (folder / "clerk.py").write_text(CLERK.replace("approval=True", "approval=True, background=True"))
    (folder / "rows.csv").write_text("message\nPay\n")
    emulator.play = lambda asked: call("pay") if asked.last.text == "Pay" else asked.last.text
    assert callboard(*COMMAND).status == 3 and results("status") == [("waiting",)]
    (approval,) = json.loads(callboard("approvals", "clerk.py", "--json").out)
    callboard("approvals", "clerk.py", "--approve", approval["id"])
    assert callboard(*COMMAND).status == 0 and results("text")[0][0].endswith("paid")


def test_another_batchs_results_are_not_overwritten(callboard, results):
    callboard(*COMMAND)
    assert "another batch" in callboard(*COMMAND, "--name", "second").err and len(results("index")) == 3


@pytest.mark.slow
def test_after_ctrl_c_and_a_kill_each_row_stands_once(results, emulator, folder):
    (folder / "rows.csv").write_text("message\n" + "".join(f"row {n}\n" for n in range(60)))
    command, out = (
        [sys.executable, "-m", "callboard", *COMMAND, "--concurrency", "4"],
        folder / "out.jsonl",
    )
    for stop, rows in ((signal.SIGINT, 15), (signal.SIGKILL, 35)):
        emulator.play = lambda r, rows=rows: r.last.text if int(r.last.text[4:]) < rows else faults.hang()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as running:
            while running.poll() is None and not (out.exists() and out.read_text().count("\n") == rows):
                time.sleep(0.05)
            running.send_signal(stop)
            assert stop == signal.SIGKILL or "the same command goes on" in running.communicate()[1]
    emulator.play = lambda request: request.last.text
    subprocess.run(command, check=True)
    assert results("index", "text") == [(n, f"row {n}") for n in range(60)]
    answered = Counter(request.last.text for request in emulator.requests)
    assert {answered[f"row {n}"] for n in range(15)} == {1}


@pytest.mark.slow
def test_a_batch_runs_on_a_deployment(callboard, results, store):
    team = load_team("clerk.py")
    with BlockingRuntime(team, store=store):  # Its embedded Ray stands in for a cluster.
        address = ray.get_runtime_context().gcs_address
    BlockingRuntime(team, address=address, store=store, pass_env=["OPENAI_BASE_URL"]).deploy()
    try:
        words = ("batch", "--deployed", "clerk", "--address", address, *COMMAND[2:], "--max-cost", "1")
        assert callboard(*words, inline=False).status == 0
    finally:
        BlockingRuntime.down("clerk", address=address)
    assert results("text")[0] == ("HELLO, YOU",)
