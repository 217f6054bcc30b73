"""What one turn may spend."""

from dataclasses import dataclass, fields

from callboard.messages.errors import TeamError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one turn, over its whole tree of assignments."""

    model_calls: int = 50
    handoffs: int = 10
    depth: int = 3
    """How deep assignments may nest."""
    fan_out: int = 10
    """How many workers one assigner may have at once."""
    tokens: int | None = None
    """Checked before each model call, so the last call may go past it."""
    seconds: float = 600.0
    """Time spent down, or waiting for a person, is not counted."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if name == "seconds":
                check_seconds("Limits: seconds", value)
            elif value is not None or name != "tokens":
                check_count(f"Limits: {name}", value, least=1 if name in ("model_calls", "tokens") else 0)


def check_count(what: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise TeamError(f"{what} must be a whole number of at least {least}, not {value!r}.")


def check_seconds(what: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise TeamError(f"{what} must be a finite number of seconds above 0, not {value!r}.")
