"""Ready-made filters. A filter is any function, sync or async, from entries to entries."""

from callboard.messages.filters import Filter, last, nest, nothing, redact

__all__ = ["Filter", "last", "nest", "nothing", "redact"]
