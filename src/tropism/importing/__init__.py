"""Models that other libraries trained, as ordinary policies."""
