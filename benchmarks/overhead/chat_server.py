"""A Chat Completions server that does what its address says, and then answers "Done.".

At `/5` it assigns five tasks at once. At `/loop/5` it calls the tool `look` five times in a row.
"""

import asyncio
import json
import sys

import uvloop
from aiohttp import web

_ASSIGN = {"name": "assign_to_worker", "arguments": '{"task": "Look"}'}
_LOOK = {"name": "look", "arguments": "{}"}


async def _assign(request: web.Request) -> web.Response:
    """Keeps no request in memory."""
    tail, has_results = b"", False
    async for chunk in request.content.iter_any():
        has_results, tail = has_results or b'"tool_call_id"' in tail + chunk, chunk[-20:]
    return _answer(_ASSIGN, range(0 if has_results else int(request.match_info["count"])))


async def _loop(request: web.Request) -> web.Response:
    body = await request.read()
    steps = body.count(b'"tool_call_id"', body.rfind(b'"role":"user"'))
    numbers = [body.count(b'"tool_call_id"')] if steps < int(request.match_info["count"]) else []
    return _answer(_LOOK, numbers)


def _answer(function: dict[str, str], numbers: range | list[int]) -> web.Response:
    calls = [
        {"index": index, "id": f"call_{number}", "type": "function", "function": function}
        for index, number in enumerate(numbers)
    ]
    choice = {
        "index": 0,
        "delta": {"tool_calls": calls} if calls else {"content": "Done.", "role": "assistant"},
        "finish_reason": "tool_calls" if calls else "stop",
    }
    return web.Response(
        text=f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n",
        content_type="text/event-stream",
    )


async def _serve() -> None:
    app = web.Application(client_max_size=0)
    app.router.add_post("/{count}/chat/completions", _assign)
    app.router.add_post("/loop/{count}/chat/completions", _loop)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4_096).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve())
