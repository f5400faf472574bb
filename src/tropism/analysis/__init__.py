"""Open a policy up: record it, perturb it, find its fixed points and compare it with recorded neurons.

Names load on first use, so that PyTorch and Matplotlib are imported only by what needs them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tropism.analysis.body import AddMass, CurlField, Push, Weaken
    from tropism.analysis.dynamics import fixed_points
    from tropism.analysis.neurons import compare_neurons
    from tropism.analysis.page import write_page
    from tropism.analysis.perturbations import Add, Clamp, Cut, Delay, Silence
    from tropism.analysis.projections import jpca, pca
    from tropism.analysis.recording import Recording
    from tropism.analysis.sessions import perturb, record

__all__ = [
    "Add",
    "AddMass",
    "Clamp",
    "CurlField",
    "Cut",
    "Delay",
    "Push",
    "Recording",
    "Silence",
    "Weaken",
    "compare_neurons",
    "fixed_points",
    "jpca",
    "pca",
    "perturb",
    "record",
    "write_page",
]

_HOMES = {
    "body": ("AddMass", "CurlField", "Push", "Weaken"),
    "dynamics": ("fixed_points",),
    "neurons": ("compare_neurons",),
    "page": ("write_page",),
    "perturbations": ("Add", "Clamp", "Cut", "Delay", "Silence"),
    "projections": ("jpca", "pca"),
    "recording": ("Recording",),
    "sessions": ("perturb", "record"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
