"""Finding a learner: a built-in one by its name, and a user's by its class or as `module:Class`."""

from typing import TYPE_CHECKING, Any

from tropism.errors import UsageError, imported, suggest
from tropism.settings import Settings

if TYPE_CHECKING:
    from tropism.learners.protocol import Learner

LEARNERS = {
    "ppo": "tropism.learners.ppo:PPO",
    "a2c": "tropism.learners.a2c:A2C",
    "sac": "tropism.learners.sac:SAC",
    "dqn": "tropism.learners.dqn:DQN",
    "bc": "tropism.learners.bc:BC",
    "es": "tropism.learners.es:ES",
    "ars": "tropism.learners.ars:ARS",
    "cem": "tropism.learners.cem:CEM",
}

KEYWORDS = ("out", "overwrite", "config", "display", "progress", "eval_env", "optimizer")
"""What `train` takes that is no setting."""

Algo = str | type
"""A built-in learner's name, `module:Class`, or a class."""


def name_of(algo: Algo) -> str:
    """What `config.yaml` calls a learner. Nothing is imported."""
    if isinstance(algo, type):
        algo = f"{algo.__module__}:{algo.__qualname__}"
    if not isinstance(algo, str):
        raise UsageError(f"The algorithm must be a name, such as 'ppo', or a learner's class, not {algo!r}.")
    if ":" in algo:
        return next((name for name, home in LEARNERS.items() if home == algo), algo)
    if algo.lower() not in LEARNERS:
        raise UsageError(
            f"Unknown algorithm {algo!r}: choose from {', '.join(LEARNERS)}.{suggest(algo.lower(), LEARNERS)} "
            "A learner of your own is written module:Class. `train` also takes auto, which chooses one."
        )
    return algo.lower()


def find_learner(algo: Algo) -> "type[Learner]":
    name = name_of(algo)
    learner: Any = algo if isinstance(algo, type) else imported(LEARNERS.get(name, name), "learner")
    settings = getattr(learner, "Settings", None)
    if not (isinstance(learner, type) and isinstance(settings, type) and issubclass(settings, Settings)):
        raise UsageError(
            f"{name} is not a learner: it must be a class whose `Settings` is tropism.learners.Settings or extends it."
        )
    if missing := [method for method in ("step", "state", "restore") if not callable(getattr(learner, method, None))]:
        raise UsageError(f"{name} is not a learner: it has no method {' or '.join(missing)}.")
    if taken := [field for field in KEYWORDS if field in settings.model_fields]:
        raise UsageError(f"{name} cannot have a setting called {taken[0]!r}, which is a keyword of train. Rename it.")
    return learner
