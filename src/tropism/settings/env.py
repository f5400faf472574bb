"""Settings of the environments and of what steps them."""

import sys
from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field, field_validator

from tropism.settings.fields import Count, Group, Positive

NOT_SAVED = "(an object)"
"""What a file has in place of a wrapper that cannot be imported by name."""


class EnvSettings(Group):
    env_args: dict[str, Any] = Field(default_factory=dict)
    """Keywords for the environment's constructor."""
    wrappers: tuple[str | Callable[..., Any], ...] = ()
    """Wrappers for every copy, innermost first, each as module:Name. In Python, also classes or functions."""
    obs_keys: tuple[str, ...] = ()
    """The parts of a Dict observation that the policy sees, with dots for nested ones. None given: all."""
    max_episode_steps: Count | None = None
    """A time limit in agent steps. None: the environment's own."""
    num_envs: Count = 8
    """Environments stepped side by side."""
    backend: Literal["auto", "native", "sync", "process", "envpool", "ale", "ray"] = "auto"
    """What steps the environments. `auto` picks the fastest that gives the same task and resumes exactly."""
    workers: Count | None = None
    """Worker processes. None: one for each core. Results do not depend on it."""
    worker_timeout: Positive = 120.0
    """Seconds that a worker may stay silent before it counts as hung."""
    ray_address: str | None = None
    """The Ray cluster to join. None: start a local one."""

    @field_validator("wrappers", "obs_keys", mode="before")
    @classmethod
    def _one_will_do(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str) or callable(value) else value

    @field_validator("wrappers")
    @classmethod
    def _by_name_where_possible(cls, wrappers: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(_importable_name, wrappers))


def _importable_name(wrapper: Any) -> Any:
    """`module:Name` if that finds it in any process, and otherwise the wrapper itself."""
    module, name = getattr(wrapper, "__module__", ""), getattr(wrapper, "__name__", "")
    found = module != "__main__" and getattr(sys.modules.get(module), name, None) is wrapper
    return f"{module}:{name}" if found else wrapper
