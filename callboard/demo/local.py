"""A small real model on this machine, for trying Callboard without a key."""

from collections.abc import Iterator
from contextlib import contextmanager

from callboard.demo.llama import CONTEXT_TOKENS, find_server, serve
from callboard.demo.weights import MODEL_NAME, ensure_weights
from callboard.team.model import Model, Price

# A model this small sometimes repeats itself for ever.
OUTPUT_TOKENS = 512


@contextmanager
def local_model() -> Iterator[Model]:
    """Serve the model on a free loopback port until the block ends. The first use downloads it."""
    server = find_server()  # First, so that nobody downloads what they cannot run.
    with serve(server, ensure_weights()) as base_url:
        yield Model(
            MODEL_NAME,
            # On its Responses API, llama.cpp ignores output schemas and reports a cut-off reply as whole.
            api="chat",
            price=Price(0, 0),
            base_url=base_url,
            vendor="llama.cpp",
            settings={"temperature": 0, "max_tokens": OUTPUT_TOKENS},
            context_window=CONTEXT_TOKENS,
        )
