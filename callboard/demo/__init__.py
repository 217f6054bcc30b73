"""The demo desk and the small local model that can run it."""
