def split(cents: int, people: int) -> list[int]:
    """Divide a refund as evenly as whole cents allow."""
    return [cents // people] * people
