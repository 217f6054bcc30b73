"""The supervisor actor: pure routing, budgets, approvals and the journal. No user code runs here."""
