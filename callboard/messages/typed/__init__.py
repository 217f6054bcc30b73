"""The one way that a typed value travels between a model, a tool, a workflow, a caller and the store."""
