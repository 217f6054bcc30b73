"""What one turn may spend."""

from dataclasses import dataclass, fields

from callboard.team.checks import check_count, check_dollars, check_seconds


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one turn and its assignments. `tokens` and `cost` also cover the later work it causes."""

    model_calls: int = 50
    handoffs: int = 10
    depth: int = 3
    """How deep assignments may nest."""
    fan_out: int = 10
    """How many workers one assigner may have at once."""
    tokens: int | None = None
    """Checked before each model call and while it streams, so the calls under way may go a little past it."""
    seconds: float = 600.0
    """Time spent down, waiting for a person, or queued for a model's limits, is not counted."""
    cost: float | None = None
    """In US dollars. Checked as `tokens` is."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if name == "seconds":
                check_seconds("Limits: seconds", value)
            elif name == "cost":
                if value is not None:
                    check_dollars("Limits: cost", value)
            elif value is not None or name != "tokens":
                check_count(f"Limits: {name}", value, least=1 if name in ("model_calls", "tokens") else 0)
