"""Reinforcement learning by gradient, evolution or curiosity.

The public interface is `__all__` here and in `tropism.analysis`, `tropism.learners` and `tropism.search`. Every other
module is private. Names load on first use, so that importing the package does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tropism.errors import TropismError, UsageError
from tropism.tasks import register_tasks as _register_tasks
from tropism.version import __version__ as __version__

if TYPE_CHECKING:
    from tropism import analysis, learners, search
    from tropism.envs.compiled.env import compiled_env
    from tropism.experiments.export import export
    from tropism.importing.sb3 import import_sb3
    from tropism.policy import Policy
    from tropism.runs.api import evaluate, load, make_env, resume, train
    from tropism.runs.loop import Report
    from tropism.runs.run import Run
    from tropism.search import maximize

__all__ = [
    "Policy",
    "Report",
    "Run",
    "TropismError",
    "UsageError",
    "analysis",
    "compiled_env",
    "evaluate",
    "export",
    "import_sb3",
    "learners",
    "load",
    "make_env",
    "maximize",
    "resume",
    "search",
    "train",
]

_HOMES = {
    "Policy": "policy",
    "Report": "runs.loop",
    "Run": "runs.run",
    "compiled_env": "envs.compiled.env",
    "evaluate": "runs.api",
    "export": "experiments.export",
    "import_sb3": "importing.sb3",
    "load": "runs.api",
    "make_env": "runs.api",
    "maximize": "search",
    "resume": "runs.api",
    "train": "runs.api",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"tropism.{_HOMES[name]}"), name)
    if name in ("analysis", "learners", "search"):
        return import_module(f"tropism.{name}")
    raise AttributeError(f"module 'tropism' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_register_tasks()
