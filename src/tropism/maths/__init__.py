"""Pure functions: returns, losses and distributions."""
