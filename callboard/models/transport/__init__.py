"""HTTP to a model's server: addresses, connections, retries and event streams."""
