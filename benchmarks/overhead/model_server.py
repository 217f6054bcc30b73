"""A Responses server that costs almost nothing: `python -m benchmarks.overhead.model_server [pause [host]]`.

It reads requests with regular expressions and answers from templates. Each event is a chunk of its own.
With a pause, each stream waits that many seconds before each token, on a clock of its own. Without one,
a response's chunks are written together, as from a model that is never the bottleneck.
"""

import asyncio
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import uvloop

from benchmarks.overhead import workload

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_QUESTION = re.compile(rb"QUESTION ([\d-]+) for (\w+)")
_AGENT = re.compile(rb"AGENT_(\w+)")
_PREVIOUS = re.compile(rb'"previous_response_id": ?"(\w+)"')
_DELTA = re.compile(rb'"delta":"(.*?)"')
_STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_END = b"0\r\n\r\n"
_STORED = b'{"output": [{"type": "message"}]}'


def _template(item: dict[str, Any], start: dict[str, Any], middle: list[dict[str, Any]]) -> list[bytes]:
    usage = {
        "input_tokens": 2_000,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": 60,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": 2_060,
    }
    response = {"id": "resp_@ID", "object": "response", "created_at": 1, "model": "fast", "tools": []}
    response |= {"parallel_tool_calls": True, "tool_choice": "auto", "previous_response_id": "@PREVIOUS"}
    events = [
        {"type": "response.created", "response": response | {"status": "in_progress", "output": []}},
        {
            "type": "response.output_item.added",
            "output_index": 0,
            "item": item | start | {"status": "in_progress"},
        },
        *({"item_id": item["id"], "output_index": 0} | event for event in middle),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {
            "type": "response.completed",
            "response": response | {"status": "completed", "output": [item], "usage": usage},
        },
    ]
    numbered = (event | {"sequence_number": number} for number, event in enumerate(events))
    return [
        f"event: {e['type']}\ndata: {json.dumps(e, separators=(',', ':'))}\n\n".encode() for e in numbered
    ]


def _call_template() -> bytes:
    item = {
        "type": "function_call",
        "id": "fc_@ID",
        "call_id": "call_@ID",
        "name": "@NAME",
        "status": "completed",
    }
    middle = [
        {"type": "response.function_call_arguments.delta", "delta": "@ARGUMENTS"},
        {"type": "response.function_call_arguments.done", "name": "@NAME", "arguments": "@ARGUMENTS"},
    ]
    return b"\0".join(_template(item | {"arguments": "@ARGUMENTS"}, {"arguments": ""}, middle))


def _answer_template() -> bytes:
    deltas = workload.words("@ORDER", "@SEEN")
    part = {"type": "output_text", "text": "@TEXT", "annotations": []}
    item = {"type": "message", "id": "msg_@ID", "role": "assistant", "status": "completed", "content": [part]}
    middle: list[dict[str, Any]] = [
        {"type": "response.content_part.added", "part": part | {"text": ""}},
        *({"type": "response.output_text.delta", "delta": delta, "logprobs": []} for delta in deltas),
        {"type": "response.output_text.done", "text": part["text"], "logprobs": []},
        {"type": "response.content_part.done", "part": part},
    ]
    return b"\0".join(_template(item, {"content": []}, [{"content_index": 0} | event for event in middle]))


class Model:
    def __init__(self) -> None:
        self._call, self._answer = _call_template(), _answer_template()
        self._ids = itertools.count()
        self._chains: dict[bytes, tuple[int, tuple[bytes, bytes]]] = {}

    def respond(self, body: bytes) -> list[bytes]:
        id, previous = b"%09d" % next(self._ids), _PREVIOUS.search(body)
        seen, newest = self._chains[previous[1]] if previous else (0, (b"", b""))
        questions = list(dict.fromkeys(_QUESTION.findall(body)))
        seen, newest = seen + len(questions), questions[-1] if questions else newest
        if not re.search(rb'"store": ?false', body):
            self._chains[b"resp_" + id] = seen, newest
        order, specialist = newest
        agent = _AGENT.search(body)
        if not agent or agent[1] != specialist:
            transfer = re.search(rb"(?:transfer|handoff)_to_" + specialist, body)
            assert transfer, "no handoff is on offer"
            stream = self._call.replace(b"@NAME", transfer[0]).replace(b"@ARGUMENTS", b"{}")
        elif b"RESULT " + order + b" " not in body:
            stream = self._call.replace(b"@NAME", b"lookup").replace(
                b"@ARGUMENTS", b'{\\"order\\":\\"%s\\"}' % order
            )
        else:
            stream = self._answer.replace(b"@ORDER", order).replace(b"@SEEN", b"%d" % seen)
        stream = stream.replace(b"@ID", id).replace(
            b'"@PREVIOUS"', b'"%s"' % previous[1] if previous else b"null"
        )
        return stream.split(b"\0")


def _writes(events: list[bytes]) -> Iterator[bytes]:
    """Each ends with a token, which is stamped as it is taken. The closing events go with the last token."""
    tokens, chunks, text = sum(b'"delta":' in event for event in events), [_STREAM], b""
    for event in events:
        if b"@NOW" in event:
            event = event.replace(b"@NOW", workload.stamp())
            text += _DELTA.search(event)[1]
        event = event.replace(b"@TEXT", text)
        chunks.append(b"%x\r\n%s\r\n" % (len(event), event))
        if b'"delta":' in event and (tokens := tokens - 1):
            yield b"".join(chunks)
            chunks = []
    yield b"".join([*chunks, _END])


class Connection(asyncio.Protocol):
    def __init__(self, model: Model, pause: float) -> None:
        self._model, self._pause, self._received = model, pause, b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, blank, body = self._received.partition(b"\r\n\r\n")
        if not blank or len(body) < (int(length[1]) if (length := _LENGTH.search(head)) else 0):
            return
        self._received = b""
        if head.startswith(b"GET"):  # A client checks that responses are stored.
            self._transport.write(
                b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(_STORED), _STORED)
            )
        elif self._pause:
            self._later(_writes(self._model.respond(body)))
        else:
            self._transport.write(b"".join(_writes(self._model.respond(body))))

    def _later(self, writes: Iterator[bytes]) -> None:
        asyncio.get_running_loop().call_later(self._pause, self._trickle, writes)

    def _trickle(self, writes: Iterator[bytes]) -> None:
        if not self._transport.is_closing():
            self._transport.write(write := next(writes))
            if not write.endswith(_END):
                self._later(writes)


async def serve(pause: str = "0", host: str = "127.0.0.1") -> None:
    model = Model()
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(model, float(pause)), host, 0, backlog=4096
    )
    print(f"http://{host}:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Until whoever started it is gone.


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
