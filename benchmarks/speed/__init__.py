"""Tropism beside its peers on the same cores. `python -m benchmarks.speed --help` says how to run it."""
