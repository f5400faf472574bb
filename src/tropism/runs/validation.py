"""The one check that every setting passes, whether it came as a keyword, a flag or a line of a file."""

import os
import reprlib
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
from pydantic import ConfigDict, ValidationError

from tropism.errors import UsageError, suggest
from tropism.learners.registry import KEYWORDS, LEARNERS, Algo, find_learner, name_of
from tropism.settings import Settings

_ELSEWHERE = {  # other libraries' names, where the nearest spelling would mislead
    "learning_rate": "lr",
    "total_timesteps": "steps",
    "n_steps": "rollout_steps",
    "num_steps": "rollout_steps",
    "ent_coef": "entropy_weight",
    "vf_coef": "value_weight",
    "clip_range": "clip",
    "net_arch": "hidden",
    "buffer_size": "replay_size",
    "learning_starts": "warmup_steps",
    "n_timesteps": "steps",
    "n_envs": "num_envs",
    "batch_size": "minibatch_size",
    "n_epochs": "epochs",
    "train_freq": "rollout_steps",
    "gradient_steps": "updates_per_step",
    "exploration_final_eps": "epsilon",
    "exploration_fraction": "epsilon_decay",
    "target_update_interval": "tau",
    "normalize": "normalize_obs",
    "normalize_advantage": "normalize_advantages",
    "policy_kwargs": "hidden",
    "activation_fn": "activation",
    "log_std_init": "initial_std",
    "env_wrapper": "wrappers",
    "env_kwargs": "env_args",
    "replay_buffer_class": "hindsight",
    "n_delta": "population",
    "n_top": "elite_fraction",
    "delta_std": "sigma",
    "n_eval_episodes": "eval_episodes",
    "eval_freq": "eval_every",
}
_OFF_POLICY_ELSEWHERE = {"n_steps": "n_step", "ent_coef": "temperature"}  # what the same names mean for SAC and DQN
_NOT_NEEDED = (
    "policy",
    "use_sde",
    "sde_sample_freq",
    "use_sde_at_warmup",
    "use_rms_prop",
    "clip_range_vf",
    "noise_type",
    "noise_std",
    "optimize_memory_usage",
    "replay_buffer_kwargs",
    "normalize_kwargs",
    "vec_env_wrapper",
    "alive_bonus_offset",
    "zero_policy",
)


def validate(algo: Algo, values: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> Settings:
    """The learner's settings, or a `UsageError` that lists every wrong one. `origins` says where each was written."""
    settings = _build(find_learner(algo).Settings, name_of(algo), values, origins or {})
    if name_of(algo) not in LEARNERS:  # giving a common setting a new default drops its bounds
        _build(Settings, "", {name: getattr(settings, name) for name in Settings.model_fields}, origins or {})
    return settings


def validate_common(values: Mapping[str, Any]) -> Settings:
    """The same, for settings that belong to no one learner."""
    return _build(Settings, "", values, {})


class _Unchecked(Settings):
    model_config = ConfigDict(extra="allow")


def validate_stored(algo: str, values: Mapping[str, Any], origins: Mapping[str, str]) -> Settings:
    """The same, with nothing imported: the settings that a user's own learner adds are taken as they are."""
    return validate(algo, values, origins) if ":" not in algo else _build(_Unchecked, algo, values, origins)


def _build(model: type[Settings], algo: str, values: Mapping[str, Any], origins: Mapping[str, str]) -> Settings:
    try:
        return model(**{name: _plain(value, model.model_fields.get(name)) for name, value in values.items()})
    except ValidationError as error:
        problems = [_explain(model, algo, problem, origins) for problem in error.errors()]
        raise UsageError("\n".join(dict.fromkeys(problems))) from None


def _plain(value: Any, field: Any) -> Any:
    """Unwrap paths, devices and NumPy values, and read the word "none" as None wherever that is allowed."""
    if isinstance(value, os.PathLike) or type(value).__name__ == "device":
        return str(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: item.item() if isinstance(item, np.generic) else item for key, item in value.items()}
    options = get_args(field.annotation) if field else ()
    if value is None and field and field.default_factory:
        return field.default_factory()
    if value is None or (isinstance(value, str) and value.lower() in ("none", "null")):
        return None if type(None) in options else "none" if "none" in options else value
    return value


def _explain(model: type[Settings], algo: str, problem: Any, origins: Mapping[str, str]) -> str:
    cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not problem["loc"]:  # settings that do not go together
        return f"{cause}."
    name, given = problem["loc"][0], problem["input"]
    where = f"{origins[name]}: " if name in origins else ""
    if problem["type"] == "extra_forbidden":
        return where + _unknown(model, algo, name)
    if problem["type"] == "missing":
        return f"{name} has no default, so it must be given."
    choices = get_args(model.model_fields[name].annotation)
    words = [word for choice in choices for word in (choice, *get_args(choice)) if isinstance(word, str)]
    hint = suggest(given.lower(), words) if isinstance(given, str) else ""
    return f"{where}{name} cannot be {reprlib.repr(given)}: {cause.replace('Input should', 'it should')}.{hint}"


def _unknown(model: type[Settings], algo: str, name: str) -> str:
    if name in KEYWORDS:
        return f"{name!r} is not a setting. Pass it to the call or the command itself."
    if owners := [other for other in LEARNERS if name in find_learner(other).Settings.model_fields]:
        return f"{name!r} is a setting of {', '.join(owners)}, not of {algo or 'the task'}."
    known = [*model.model_fields, *KEYWORDS]
    ours = (_ELSEWHERE | (_OFF_POLICY_ELSEWHERE if "n_step" in known else {})).get(name)
    if name in _NOT_NEEDED or (ours and ours not in known):
        return f"There is no setting called {name!r}, and {algo or 'Tropism'} has none like it. Leave it out."
    hint = suggest(ours or name.lower(), known)
    hint = hint or f" `tropism train {algo or 'ALGO'} --help` lists them, and the environment's own go in env_args."
    return f"There is no setting called {name!r}.{hint}"


def describe(model: type[Settings], name: str) -> str:
    """A setting's docstring on one line, taken from a base class where a learner changes only the default."""
    fields = (getattr(base, "model_fields", {}).get(name) for base in model.__mro__)
    return " ".join(next((field.description for field in fields if field and field.description), "").split())
