"""Token counts. They depend only on what the model saw and said, so every API and state mode agrees."""

from callboard.testing.answers import Answer
from callboard.testing.request import Request

_PER_ITEM = 4
_PER_TOOL = 20
_PER_ATTACHMENT = 85


def input_tokens(request: Request) -> int:
    return _preamble(request) + sum(_sizes(request))


def usage(request: Request, answer: Answer) -> dict[str, int]:
    # Everything up to the model's last words has been through it before, and so counts as cached.
    spoken = [at for at, seen in enumerate(request.seen, 1) if seen.kind in ("assistant", "call")]
    sizes = _sizes(request)
    reasoning = _tokens(answer.reasoning or "")
    said = [
        answer.commentary,
        answer.text,
        answer.refusal or "",
        *(call.name + call.arguments for call in answer.calls),
    ]
    return {
        "input_tokens": _preamble(request) + sum(sizes),
        "cached_tokens": _preamble(request) + sum(sizes[: spoken[-1]]) if spoken else 0,
        "cache_write_tokens": 0,
        "output_tokens": reasoning + sum(map(_tokens, said)),
        "reasoning_tokens": reasoning,
        **(answer.usage or {}),
    }


def _preamble(request: Request) -> int:
    return _tokens(request.instructions) + _PER_TOOL * len(request.tools)


def _sizes(request: Request) -> list[int]:
    return [_PER_ITEM + _tokens(seen.text) + _PER_ATTACHMENT * len(seen.attachments) for seen in request.seen]


def _tokens(text: str) -> int:
    return (len(text) + 3) // 4
