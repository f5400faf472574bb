"""Kinematics and firing rates, read from the files that people keep them in."""
