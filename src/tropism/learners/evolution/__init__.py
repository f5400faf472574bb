"""What the evolutionary learners share: scoring a searcher's population as policies."""

from tropism.learners.evolution.learner import Evolution
from tropism.learners.evolution.settings import EvolutionSettings, PopulationSize

__all__ = ["Evolution", "EvolutionSettings", "PopulationSize"]
