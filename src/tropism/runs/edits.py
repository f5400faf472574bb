"""Which edits of `config.yaml` a resumed run takes. Each is either applied or refused, and none is ignored."""

from pathlib import Path
from typing import Any

from tropism.errors import FormatError
from tropism.learners.cem import CEMSettings
from tropism.runs.config import Config

MOVABLE = ("checkpoint_every", "device", "threads", "workers", "worker_timeout", "ray_address")
"""The settings, besides `steps`, that `resume` takes: those that belong to a machine."""
_EDITABLE = (*MOVABLE, "steps", "stop_at", "eval_every", "eval_episodes", "snapshots", "init_from", "target_kl")


def check_edits(config: Config, written: dict[str, Any], path: Path) -> None:
    """Rates and weights may be edited, say after a divergence. What shapes the state, or is part of it, may not."""
    now = {"algo": config.algo, **config.stored()}
    for name, value in written.items():
        if name in _EDITABLE or now.get(name, value) == value:
            continue
        found = f"{path} has {name}: {now[name]}, but the checkpoint was trained with {value}."
        if not (isinstance(value, float) and isinstance(now[name], float)):
            raise FormatError(f"{found} Restore it.")
        if reason := _why_fixed(name, config):
            raise FormatError(f"{found} {reason} Restore it, or start a new run with init_from.")


def _why_fixed(name: str, config: Config) -> str | None:
    """Why an edit of this number would not take effect, if it would not."""
    settings = config.settings
    ours = [group for group in type(settings).__mro__ if group.__module__.startswith("tropism.")]
    if not any(name in getattr(group, "model_fields", ()) for group in ours):
        return f"The state that {config.algo} saved may hold the old value, as an optimiser's does."
    if (
        name == "initial_std"
        or (name == "temperature" and getattr(settings, "learn_temperature", False))
        or (name == "sigma" and isinstance(settings, CEMSettings))
    ):
        return "That is only a starting value, and the checkpoint holds what has been learned since."
    if name in ("lr", "core_lr") and "optimizer" in config.objects:
        return "Your optimizer= has a rate of its own, which is the one to change."
    return None
