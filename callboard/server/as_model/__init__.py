"""The team as a model, under `/v1`. It has its own instructions and tools, and ignores a request's."""
