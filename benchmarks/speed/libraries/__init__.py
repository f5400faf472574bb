"""One script for each library, run in that library's own environment.

A script has a generator for each kind of workload that it can do, named by the workload's `kind`. The generator yields
the live steps of each iteration, for ever. What comes before its first yield is start-up, and is not timed.
"""
