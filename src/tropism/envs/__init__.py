"""One batch interface over every backend, pixel preprocessing and the built-in tasks."""
