"""A Chat Completions server that assigns as many tasks as its address says, or else answers "Done."."""

import asyncio
import json
import sys

import uvloop
from aiohttp import web

_ASSIGN = {"name": "assign_to_worker", "arguments": '{"task": "Look"}'}


async def _answer(request: web.Request) -> web.Response:
    """Keeps no request in memory."""
    tail, has_results = b"", False
    async for chunk in request.content.iter_any():
        has_results, tail = has_results or b'"tool_call_id"' in tail + chunk, chunk[-20:]
    count = 0 if has_results else int(request.match_info["count"])
    calls = [{"index": n, "id": f"call_{n}", "type": "function", "function": _ASSIGN} for n in range(count)]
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
    app = web.Application()
    app.router.add_post("/{count}/chat/completions", _answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4_096).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve())
