"""Environments written as plain functions, which are compiled so that kernels can step them."""
