"""The training loop, and everything that it reads and writes."""
