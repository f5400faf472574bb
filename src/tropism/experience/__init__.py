"""Collecting, storing and scoring what a policy does."""
