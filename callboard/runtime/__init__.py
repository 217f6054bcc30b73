"""The caller's side: Runtime and Conversation."""
