"""Environments with several agents. Begin with `game.py`."""
