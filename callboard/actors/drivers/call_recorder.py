"""Noting in a session that a model was called: just enough to tell later what the model was shown."""

import hashlib
import time
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from callboard.actors.job import JobContext
from callboard.actors.session import compaction
from callboard.actors.session.changes import CHANGES, Excerpt, Prompted
from callboard.actors.session.session import Session
from callboard.actors.session.setup import SETUP, PrivateSetup, Setup
from callboard.actors.tools import built_in
from callboard.messages.cleaning import common_prefix
from callboard.messages.model_calls import OfferedTool
from callboard.messages.timings import Timed
from callboard.messages.values import well_formed_json
from callboard.models.view import Completion, ModelError, Prompt, RequestForm, ToolSpec

_REMEMBERED = 256


@dataclass(slots=True)
class Stopwatch:
    """For one model call at a time."""

    model: str = ""
    began: float = 0
    waited: float = 0

    def start(self, model: str) -> None:
        self.model, self.began, self.waited = model, time.monotonic(), 0

    def add_wait(self, seconds: float) -> None:
        self.waited += seconds

    def seconds(self, until: float | None = None) -> float:
        return max((until or time.monotonic()) - self.began - self.waited, 0)


def _timings(
    ending: Completion | ModelError, watch: Stopwatch, seconds: float, first_text_at: float | None
) -> Iterator[Timed]:
    name, error = ending.model or watch.model, ending.code if isinstance(ending, ModelError) else ""
    yield "model", name, seconds, error, ending.usage.cost or 0
    yield "waiting", name, watch.waited, "", 0
    if first_text_at and not error:
        yield "first_token", name, watch.seconds(first_text_at), "", 0


class CallRecorder:
    """One for each replica."""

    def __init__(self, declared: Iterable[ToolSpec]) -> None:
        self._declared = set(map(id, declared))
        self._setups: dict[Hashable, tuple[str, bytes]] = {}

    def record(
        self,
        job: JobContext,
        prompt: Prompt,
        shown: Session | None,
        ending: Completion | ModelError,
        watch: Stopwatch,
    ) -> None:
        """`shown` is the session whose view the prompt has. A summary's has none."""
        session, seconds = job.session, watch.seconds()
        job.unsaved.timings += _timings(ending, watch, seconds, job.channel.first_text_at)
        is_fixed = not shown or isinstance(job.agent.instructions, str)
        clients = [spec for spec in prompt.tools if _is_clients(job, spec)] if job.frame.client_tools else []
        digest, packed = self._setup(prompt, ending.form, is_fixed, clients)
        if digest not in job.channel.stored_setups:
            job.unsaved.setups[digest] = packed
        private = ""
        if clients or not is_fixed:
            own = PrivateSetup(instructions="" if is_fixed else prompt.instructions, tools=_offered(clients))
            private = own.model_dump_json()
        job.change(
            Prompted(
                ms=round(seconds * 1_000),
                waited_ms=round(watch.waited * 1_000) or None,
                setup=None if digest == session.setup else digest,
                private=_difference(session.private_setup, private) if shown else None,
                error=ending.code if isinstance(ending, ModelError) else None,
                trial=CHANGES.pack(list(shown.trial)) if shown and shown.trial else None,
                summarised=None if shown else _excerpt(prompt.view[0].text, compaction.as_text(session)),
                summary=ending.output.text if not shown and isinstance(ending, Completion) else None,
            )
        )

    def _setup(
        self, prompt: Prompt, form: RequestForm | None, is_fixed: bool, clients: list[ToolSpec]
    ) -> tuple[str, bytes]:
        shared = [spec for spec in prompt.tools if spec not in clients] if clients else prompt.tools
        instructions = prompt.instructions if is_fixed else None
        # Other tools, such as an MCP server's, are described anew for each call, and may have changed.
        tools = tuple(id(spec) if id(spec) in self._declared else repr(spec) for spec in shared)
        key = (form, instructions, tools, bool(prompt.output), bool(prompt.hosted_tools))
        if key not in self._setups:
            if len(self._setups) >= _REMEMBERED:
                self._setups.clear()
            hosted = (OfferedTool(name=str(tool.get("type"))) for tool in prompt.hosted_tools)
            packed = SETUP.pack(
                Setup(
                    form=form,
                    instructions=instructions,
                    tools=(*_offered(shared), *hosted),
                    output_schema=well_formed_json(dict(prompt.output.schema)) if prompt.output else None,
                )
            )
            self._setups[key] = (hashlib.sha256(packed).hexdigest()[:20], packed)
        return self._setups[key]


def _is_clients(job: JobContext, spec: ToolSpec) -> bool:
    return getattr(job.toolset.get(spec.name), "function", None) is built_in.ask_client


def _offered(specs: Iterable[ToolSpec]) -> tuple[OfferedTool, ...]:
    return tuple(
        OfferedTool(
            name=spec.name, description=spec.description, parameters=well_formed_json(dict(spec.parameters))
        )
        for spec in specs
    )


def _difference(last: str, text: str) -> tuple[int, str, int] | None:
    if text == last:
        return None
    head = common_prefix(last, text)
    tail = common_prefix(last[head:][::-1], text[head:][::-1])
    return head, text[head : len(text) - tail], tail


def _excerpt(text: str, known: str) -> Excerpt:
    """A piece is the summary so far, and then a stretch of the view."""
    own = bisect_left(range(len(text)), True, key=lambda cut: text[cut:] in known)
    start = known.index(text[own:])
    return Excerpt(text=text[:own], start=start, end=start + len(text) - own)
