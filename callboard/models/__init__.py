"""All that knows the OpenAI wire: both APIs, cursors and retries."""
