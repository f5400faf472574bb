"""Settings of the environments and of what steps them."""

from typing import Any, Literal

from pydantic import Field

from tropism.settings.fields import Count, Group, Positive


class EnvSettings(Group):
    env_args: dict[str, Any] = Field(default_factory=dict)
    """Keywords for the environment's constructor."""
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
