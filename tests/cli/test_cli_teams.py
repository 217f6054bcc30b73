"""Finding a team, reading .env, and `check`."""

import os
import subprocess
import sys

import pytest

HEAD = "from callboard import *\n"
LONE = HEAD + "desk = Team(Agent('solo'), model='m')\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


@pytest.mark.slow
def test_help_imports_neither_ray_nor_openai():
    command = [sys.executable, "-X", "importtime", "-m", "callboard", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"ray", "openai", "mcp", "fastapi"}
    assert "approvals" in done.stdout


@pytest.mark.parametrize(
    ("file", "spec"),
    [
        ("my équipe/the desk.py", "my équipe/the desk.py"),
        ("a:b/lone.py", "a:b/lone.py:desk"),
        ("lone.py", "lone:desk"),
        ("lone.py", "lone"),
    ],
)
def test_a_team_is_found_by_file_or_module(callboard, folder, file, spec):
    write(folder / file, LONE)
    assert callboard("check", spec).out.startswith("Team solo is valid: 1 agent.")


def test_a_file_in_a_package_may_import_its_neighbours(callboard, folder):
    write(folder / "src/firm/__init__.py", "")
    write(folder / "src/firm/staff.py", LONE)
    write(folder / "src/firm/front.py", "from .staff import desk")
    assert callboard("check", "src/firm/front.py").status == 0


@pytest.mark.parametrize(
    ("spec", "source", "message"),
    [
        ("shp.py", None, "There is no Python file shp.py. Did you mean 'shop.py'?"),
        ("absent:team", None, "There is no module 'absent'."),
        ("not a team", None, "neither a Python file nor a module"),
        ("shop.py:teem", None, "has no team 'teem'. Did you mean 'team'?"),
        ("shop.py:look_up", None, "is of type function, not a Team"),
        ("t.py", "x = 1", "defines no team"),
        ("t.py", LONE + "other = Team(Agent('b'), model='m')", "Name one, as in t.py:desk."),
        ("t.py", "def (", "SyntaxError"),
        ("t.py", "import absent", "No module named 'absent'"),
        ("t.py", "\n1 / 0", "t.py, line 2: 1 / 0"),
        ("t.py", "raise SystemExit(0)", "cannot be loaded. SystemExit"),
        ("t.py", HEAD + "Team(Agent('a', handoffs=['b']), model='m')", "hands off to 'b', which is not"),
        ("email.py", LONE, "would hide the module 'email'"),
        ("openai.py", LONE, "would hide the module 'openai'"),
        ("v1.2.py", LONE, "because of the dot"),
        (
            "t.py",
            HEAD + "import threading\nheld = threading.Lock()\n"
            "team = Team(Agent('a', tools=[tool(lambda: held.locked(), name='peek')]), model='m')",
            "The tool 'peek' of agent 'a' cannot be sent to its actor",
        ),
    ],
)
def test_what_is_wrong_is_said_without_a_traceback(callboard, folder, spec, source, message):
    if source:
        write(folder / spec, source)
    done = callboard("check", spec)
    assert (done.status, done.out) == (1, "")
    assert done.err.startswith("Error: ") and message in done.err and "Traceback" not in done.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_env_files_fill_in_what_is_not_set(callboard, folder, encoding):
    os.environ["CB_SET"] = "shell"
    write(folder / "sub/lone.py", LONE)
    lines = "CB_FIRST=\"é a\"\r\nexport CB_SECOND='b' # note\r\nCB_SET=file\r\n"
    (folder / ".env").write_bytes(lines.encode(encoding))
    write(folder / "sub/.env", "CB_FIRST=beside\nCB_THIRD=c")
    assert callboard("check", "sub/lone.py").status == 0
    assert [os.environ[f"CB_{name}"] for name in ("FIRST", "SECOND", "THIRD", "SET")] == [
        "é a",
        "b",
        "c",
        "shell",
    ]


@pytest.mark.parametrize(
    "data", [b"KEY=caf\xe9", b"A=1\n" + "B=2\r\n".encode("utf-16-le")], ids=["latin-1", "UTF-16 appended"]
)
def test_an_env_file_that_is_not_text_is_named(callboard, folder, data):
    (folder / ".env").write_bytes(data)
    assert ".env is not UTF-8 text" in callboard("check", "shop.py").err


@pytest.mark.parametrize(
    "line",
    ['$env:CB_KEY="secret"', "set CB_KEY=secret", "CB_KEY: secret", "CB_KEY=“secret”", 'CB_KEY="secret'],
)
def test_an_env_line_that_is_skipped_is_named_once(callboard, folder, line):
    write(folder / ".env", f"# a=“b”\nCB_BEFORE=a\n\n{line}\nCB_AFTER=b\n")
    done = callboard("check", "shop.py")
    assert done.status == 0 and done.err.count(f"line 4 of {folder / '.env'} is skipped") == 1
    assert done.err.count("\n") == 1 and "secret" not in done.err
    assert {name: value for name, value in os.environ.items() if "CB_" in name} == {
        "CB_BEFORE": "a",
        "CB_AFTER": "b",
    }


def test_a_team_file_from_windows_loads_or_says_why_not(callboard, folder):
    (folder / "marked.py").write_text(LONE, encoding="utf-8-sig", newline="\r\n")
    assert callboard("check", "marked.py").status == 0
    (folder / "wide.py").write_text(LONE, encoding="utf-16")
    assert "wide.py is UTF-16" in callboard("check", "wide.py").err


ODD = (
    HEAD
    + """team = Team(
    Agent('end', handoffs=[Handoff('say "hi" <b>|#', filter=filters.last(2))], workers=['監査']),
    Agent('say "hi" <b>|#', tools=[MCPServer(url='http://me:secret@localhost/mcp?key=secret')]),
    Agent('監査'), Agent('alone'), model='m')"""
)


def test_check_prints_the_graph(callboard, folder):
    assert "tools: look_up, refund (needs approval), close_case" in callboard("check", "shop.py").out
    write(folder / "odd.py", ODD)
    out = callboard("check", "odd.py").out
    assert '  hands off to say "hi" <b>|# (filter: ' in out and "  assigns work to 監査\n" in out
    assert "MCPServer('http://localhost/mcp')" in out and "secret" not in out
    assert out.count("Warning") == 1 and "alone (m)\n  Warning" in out


def test_mermaid_escapes_odd_names(callboard, folder):
    write(folder / "odd.py", ODD)
    lines = [line.strip() for line in callboard("check", "odd.py", "--mermaid").out.splitlines()]
    assert lines[:5] == [
        "flowchart LR",
        "user((user)) --> a0",
        'a0["end"]',
        'a1["say #34;hi#34; #60;b#62;#124;#35;"]',
        'a2["監査"]',
    ]
    assert lines[-2].startswith('a0 -->|"handoff, filter') and lines[-1] == 'a0 -.->|"assignment"| a2'
