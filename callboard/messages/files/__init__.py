"""Files in the journal: what describes them, and how a caller or a tool reads and writes them."""
