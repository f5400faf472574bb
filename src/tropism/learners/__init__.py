"""The learners, one file each. A new one is a class that fits `Learner`, and a line here."""

from importlib import import_module
from typing import TYPE_CHECKING

from tropism.errors import UsageError, suggest

if TYPE_CHECKING:
    from tropism.learners.protocol import Learner

LEARNERS = {
    "ppo": "ppo:PPO",
    "a2c": "a2c:A2C",
    "sac": "sac:SAC",
    "es": "es:ES",
    "ars": "ars:ARS",
    "cem": "cem:CEM",
}


def find_learner(algo: str) -> "type[Learner]":
    if algo not in LEARNERS:
        raise UsageError(
            f"Unknown algorithm {algo!r}: choose from {', '.join(LEARNERS)}.{suggest(str(algo), LEARNERS)}"
        )
    module, name = LEARNERS[algo].split(":")
    return getattr(import_module(f"tropism.learners.{module}"), name)
