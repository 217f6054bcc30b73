"""AG-UI 1.0, at `/ag-ui`. A thread is a conversation, and a run is a turn or the rest of one."""
