"""OpenTelemetry: one trace for each turn, in the GenAI semantic conventions."""
