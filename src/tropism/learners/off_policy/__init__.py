"""SAC's parts: its twin critics, and the gradient of its losses by two paths."""
