"""The `tropism` command: parsing and printing only."""
