"""Ready-made tools. They use only what any tool can."""
