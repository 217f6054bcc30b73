import os
import subprocess
import sys

import pytest

from callboard.demo import scripted
from callboard.demo.desk import FURTHER_QUESTIONS, desk_team

STEPS = (
    "triage hands off to billing",
    'billing calls look_up_invoice(invoice="1042")',
    "billing assigns auditor",
    "auditor returns to billing",
)


@pytest.mark.slow
def test_the_scripted_demo_runs_on_ray_and_leaves_nothing_behind(tmp_path):
    here, temporary = tmp_path / "here", tmp_path / "tmp"
    here.mkdir()
    temporary.mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "callboard", "demo", "--scripted"],
        cwd=here,
        env={**os.environ, "TMPDIR": str(temporary)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert all(part in done.stdout for part in ("The replies are scripted", "each a Ray actor", *STEPS))
    assert not [*here.iterdir(), *temporary.glob("callboard*")]


def test_the_demo_uses_the_endpoint_in_the_environment(callboard, emulator):
    emulator.play = scripted.play
    out = callboard("demo", "--model", "house-model").out
    assert all(part in out for part in ("house-model at OPENAI_BASE_URL", *STEPS))
    assert {request.model for request in emulator.requests} == {"house-model"}


def test_the_scripted_desk_takes_free_chat(rehearse):
    chat = rehearse(desk_team("any"), scripted.play)
    assert "scripted" in chat.send("Hello there").text
    assert "not paid yet" in chat.send("What about invoice #1043?").text

    (approval,) = chat.send("I want $18 as a refund").approvals
    assert approval.arguments == {"invoice": "1043", "dollars": 18}
    assert "not approved" in chat.decide(approval.id, approve=False).text

    refund, parcel = FURTHER_QUESTIONS
    reply = chat.send(parcel)
    assert reply.agent == "shipping" and "Lyon" in reply.text
    (approval,) = chat.send(refund).approvals
    edited = chat.decide(approval.id, approve=True, arguments={"invoice": "1042", "dollars": 5})
    assert edited.text.startswith("Refunded $5 on invoice 1042.")
    assert "There is no parcel 1" in chat.send("Track parcel 1").text
