"""Black-box search on flat vectors: `maximize`, and the ask/tell searchers behind it. All of them maximise.

A searcher's `mean` is its best guess. `ask` gives a generation's members, indexed like an array [population, n], and
the same ones until `tell` moves towards the fitter. Let `remaining` fall from 1 to 0, and the search settles.
"""

from tropism.search.ars import ARS
from tropism.search.blackbox import Best, maximize
from tropism.search.cem import CEM
from tropism.search.cma import CMA
from tropism.search.es import ES

__all__ = ["ARS", "CEM", "CMA", "ES", "Best", "maximize"]
