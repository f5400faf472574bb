"""Black-box search on flat vectors: `maximize`, and the ask/tell searchers behind it. All of them maximise."""

from tropism.search.ars import ARS
from tropism.search.blackbox import Best, maximize
from tropism.search.cem import CEM
from tropism.search.cma import CMA
from tropism.search.es import ES

__all__ = ["ARS", "CEM", "CMA", "ES", "Best", "maximize"]
