"""The commands of the manual's page on operating, as they are printed, in a home folder that has nothing."""

import os
import re
import subprocess
import sys
from pathlib import Path

from samples import ROOT, samples

from callboard.testing import Emulator, faults

PAGE = "docs/operating.md"
# Before the block that retries: an outage, which is over by then.
OUTAGE = """python -c '
import callboard, contextlib
with callboard.BlockingRuntime.attach("desk") as runtime, contextlib.suppress(callboard.TurnFailed):
    runtime.conversation("ticket-7").send("Hello")
'
"""


def blocks(page):
    return re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_commands_run_one_after_another():
    assert "SEALED_STORE" in os.environ, "Run this file through sealing.py."
    (Path.home() / "desk.py").write_text(samples(PAGE)[0])
    script = "".join(OUTAGE * ("top desk" in block) + block for block in blocks(PAGE))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    vendor = Emulator(lambda _: faults.server_error() if len(vendor.requests) <= 4 else "Hello.")
    # Files, since Ray's processes would hold a pipe open.
    with vendor, (Path.home() / "said").open("w") as said, (Path.home() / "errors").open("w") as errors:
        options = {"cwd": Path.home(), "env": environment | {"OPENAI_BASE_URL": vendor.base_url}}
        status = subprocess.run(["sh", "-ec", script], stdout=said, stderr=errors, **options).returncode
    text = " ".join((Path.home() / "said").read_text().split())
    assert status == 0, text + (Path.home() / "errors").read_text()
    for expected in (
        "v2 current 90% 0 0",
        "v3 trial 10% 0 0",
        "Counted since",
        "Release v3 takes all new turns. Release v2 takes all new turns. Nothing waits.",
        "1 unavailable",
        "failed (unavailable)",
        "unavailable would be retried Retried 0 of 1",
        "unavailable done Retried 1 of 1",
        "desk is down",
    ):
        assert expected in text


def test_the_page_on_applications_starts_ray_in_the_same_way():
    (own,) = [block for block in blocks("docs/application.md") if "ray start" in block]
    assert blocks(PAGE)[0].startswith(own.strip())
