"""Whether a movement was learnt, in the words that training and the analysis page both use."""

_LEARNT = 1 / 3  # the most error that counts as learnt, as a share of that of holding still


def learnt(error: float, still_error: float) -> bool:
    """Both are mean distances from the target: the markers', and that of the place where they started."""
    return error < _LEARNT * still_error


def verdict(error: float, still_error: float) -> str:
    """One or two sentences, given both errors in metres."""
    figures = f"The mean error is {1000 * error:.1f} mm, where holding still misses by {1000 * still_error:.1f} mm."
    return figures if learnt(error, still_error) else f"{figures} The task was not learnt."
