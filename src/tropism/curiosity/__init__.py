"""Intrinsic rewards. `methods.py` has each method's loss and novelty, and `Curiosity` does all the rest."""

from gymnasium import Space

from tropism.actions import Actions
from tropism.curiosity.bonus import Curiosity
from tropism.curiosity.embedding import Whitener
from tropism.curiosity.methods import E3B, ICM, RND
from tropism.experience.bonus import Bonus
from tropism.randomness import Draws
from tropism.seeding import derive
from tropism.settings import Settings

METHODS = {"icm": ICM, "rnd": RND, "e3b": E3B}


def make_bonus(settings: Settings, observation_space: Space, action_space: Space) -> Bonus | None:
    """The bonus that the settings ask for, if any. It leaves PyTorch's generator as it found it."""
    if settings.curiosity is None:
        return None
    whitener = Whitener(observation_space, settings)
    with Draws(derive(settings.seed, "curiosity", "weights")):
        method = METHODS[settings.curiosity](whitener.shapes, Actions(action_space, settings), settings)
    return Curiosity(method, whitener, settings)
