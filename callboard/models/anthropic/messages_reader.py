"""The stream of the Messages API."""

from collections.abc import Callable

from callboard.messages.transcript import Citation
from callboard.messages.usage import Usage
from callboard.messages.values import well_formed_json
from callboard.models.anthropic import thinking
from callboard.models.anthropic.messages_body import in_container
from callboard.models.failures import AttemptFailed, Kind, check_finish_reason, cut_off, reported
from callboard.models.request import ModelRequest
from callboard.models.stream_reader import BETWEEN_MESSAGES, ParsedResponse, StreamReader, calls_from
from callboard.models.transport.encoding import Json, load, without_nulls
from callboard.models.view import Listener

_MOST_PAUSES = 10
_STREAMED_FIELDS = ("text", "thinking", "signature", "partial_json")


class MessagesReader(StreamReader):
    """Reads one response, which a server that pauses for its own tools spreads over several streams."""

    def __init__(self, request: ModelRequest, listener: Listener) -> None:
        super().__init__(request, listener)
        self._blocks: list[Json] = []
        self._at: dict[int, Json] = {}
        self._counts: Json = {}
        self._ending: Json = {}
        self._pauses = 0
        self._first_count = 0
        self._container: str | None = None
        self._body: Json = {}

    @property
    def prompt_tokens(self) -> int:
        """The final count has the prompt once more for each hosted tool that ran."""
        return self._first_count or super().prompt_tokens

    def _take(self, event: Json) -> str | None:
        match event.get("type"):
            case "content_block_delta":
                return self._extend(self._at[event["index"]], event["delta"])
            case "content_block_start":
                block = self._at[event["index"]] = without_nulls(event["content_block"])
                self._blocks.append(block)
                if block["type"] == "text":
                    # Citations cut one passage into many blocks. Only a hosted tool begins a new one.
                    is_new = self.has_text and self._blocks[-2]["type"] != "text"
                    return (BETWEEN_MESSAGES if is_new else "") + str(block.get("text", ""))
            case "message_start":
                self._count(event["message"].get("usage"))
                self._note_container(event["message"])
                self._first_count = self.usage.input_tokens if self.usage else 0
                self.has_final_counts = False
                self.on_progress(self)
            case "message_delta":
                self._ending |= without_nulls(event["delta"])
                self._note_container(event["delta"])
                self._count(event.get("usage"))
                self.has_final_counts = bool(event.get("usage"))
            case "message_stop":
                self.ended = True
            case kind if kind == "error" or event.get("error"):
                raise reported(event)
        return None

    def _extend(self, block: Json, delta: Json) -> str | None:
        for name in _STREAMED_FIELDS:
            if name in delta:
                block[name] = block.get(name, "") + delta[name]
        self._reasoned(delta.get("thinking"))
        self._wrote(delta.get("thinking") or delta.get("partial_json"))
        if "citation" in delta:
            block.setdefault("citations", []).append(delta["citation"])
        return delta.get("text")

    def _note_container(self, holder: Json) -> None:
        self._container = (holder.get("container") or {}).get("id") or self._container

    def _count(self, counts: Json | None) -> None:
        """Each count is a total so far, and `input_tokens` leaves out all that touches the cache."""
        self._counts |= without_nulls(counts or {})
        count = self._counts.get
        cached = count("cache_read_input_tokens", 0)
        self.reported.counts = self._counts
        self.usage = Usage(
            model_calls=1,
            input_tokens=count("input_tokens", 0) + count("cache_creation_input_tokens", 0) + cached,
            output_tokens=count("output_tokens", 0),
            cached_tokens=cached,
            reasoning_tokens=count("output_tokens_details", {}).get("thinking_tokens") or 0,
        )

    def _continue(self, body: Json) -> Json | None:
        self._body = body
        if self._ending.get("stop_reason") != "pause_turn":
            return None
        if any(block["type"] == "tool_use" for block in self._blocks):  # It goes on after their results.
            self._ending["stop_reason"] = "tool_use"
            return None
        if (pauses := self._pauses + 1) > _MOST_PAUSES:
            raise cut_off(f"the server paused it {pauses} times")
        self._pauses, self._counts, self._ending = pauses, {}, {}
        so_far = {"role": "assistant", "content": well_formed_json(self._items())}
        return {**body, **in_container(body, self._container), "messages": [*body["messages"], so_far]}

    def _assemble(self) -> ParsedResponse:
        if self._ending.get("stop_reason") == "refusal":
            # The vendor asks for the refused turn to be removed, or it refuses the next ones too.
            reason = self._ending.get("stop_details", {}).get("explanation") or "no reason given"
            raise AttemptFailed(Kind.FILTERED, f"the model refused: {reason}")
        check_finish_reason(self._ending.get("stop_reason"))
        calls = calls_from(
            (block.get("id"), block.get("name"), block.get("partial_json") or block.get("input"))
            for block in self._blocks
            if block["type"] == "tool_use"
        )
        passages, citations = self._passages(self._mending(calls))
        items = self._items()
        is_plain = all(item["type"] in ("text", "tool_use") and not item.get("citations") for item in items)
        native: Json = {} if is_plain else {"items": thinking.marked(items, self._body)}
        if self._container and calls:
            native = {"items": items, **native, "container": self._container}
        text = BETWEEN_MESSAGES.join(passages)
        return ParsedResponse(text, calls, citations, native, final=passages[-1] if passages else "")

    def _passages(self, mend: Callable[[str], str]) -> tuple[list[str], tuple[Citation, ...]]:
        passages = [""]
        citations: list[Citation] = []
        for block in self._blocks:
            if block["type"] != "text":
                passages += [""] if passages[-1] else []
                continue
            start, text = len(BETWEEN_MESSAGES.join(passages)), mend(block.get("text", ""))
            passages[-1] += text
            citations += (
                Citation(
                    kind="url_citation",
                    url=cited["url"],
                    title=cited.get("title"),
                    start=start,
                    end=start + len(text),
                )
                for cited in well_formed_json(block.get("citations", []))
                if cited.get("url")
            )
        return list(filter(None, passages)), tuple(citations)

    def _items(self) -> list[Json]:
        """The blocks as the API takes them back."""
        items = []
        for block in self._blocks:
            item = dict(block)
            streamed_input = item.pop("partial_json", "")
            if item["type"] == "tool_use":  # The journal has the rest in the output's calls.
                item = {name: value for name, value in item.items() if name not in ("id", "name", "input")}
            elif streamed_input:
                item["input"] = load(streamed_input)
            if item["type"] != "text" or item.get("text", "").strip():
                items.append(item)
        return items
