"""What the evolutionary learners share: scoring a searcher's population as policies."""

from tropism.learners.evolution.settings import EvolutionSettings, PopulationSize
from tropism.learners.evolution.trials import Trials

__all__ = ["EvolutionSettings", "PopulationSize", "Trials"]
