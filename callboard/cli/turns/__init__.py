"""The commands that take turns, `run` and `chat`, and how they show them."""
