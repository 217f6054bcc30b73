"""The demo desk and the small local model that can run it."""

from callboard.demo.llama import local_model

__all__ = ["local_model"]
