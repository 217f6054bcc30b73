"""OpenAI's two APIs, Responses and Chat Completions, which many vendors speak."""
