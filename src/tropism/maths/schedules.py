"""How rates decay over a run."""


def scheduled(schedule: str, remaining: float) -> float:
    """The share of its starting value that a scheduled quantity has left."""
    return remaining if schedule == "linear" else 1.0
