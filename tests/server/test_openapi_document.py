"""Schemathesis makes up requests from the document, and checks the answers against it."""

import asyncio
import sys

import pytest
from server_kit import STAFF

from callboard import Agent

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# A stream that follows never ends, most made-up ids would name no conversation, and most texts are empty.
CONFIG = """
[parameters]
"query.follow" = false

[[operations]]
include-path-regex = "messages|approvals|export|transcript|fork"
parameters = { "path.conversation" = "known", "body.text" = "hi" }

[[operations]]
include-operation-id = ["close_conversation", "delete_conversation"]
parameters = { "path.conversation" = "doomed" }
"""


@pytest.mark.slow
async def test_made_up_requests_get_the_documented_answers(serve, emulator, tmp_path):
    served = await serve(Agent("solo"), play=lambda _: "ok")
    await served.runtime.conversation("known").send("hi")
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    options = f"--checks {CHECKS} --phases coverage,fuzzing --max-examples 8 --seed 1 --no-color"
    options += " --generation-database none --suppress-health-check all"
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    process = await asyncio.create_subprocess_exec(
        *command,
        f"{served.url}/api/openapi.json",
        *options.split(),
        f"--header=Authorization: Bearer {STAFF}",
        cwd=tmp_path,
        stdout=asyncio.subprocess.PIPE,
    )
    output, _ = await process.communicate()
    assert process.returncode == 0, output.decode()
    assert len(emulator.requests) > 1  # Made-up messages took turns, which a made-up purge may have erased.
