"""Brings what an earlier release stored up to today's format, as it is read. Nothing else knows of older formats.

A policy's `observer_version` is no format: it says by which rules the policy was trained, and stays as it is.
"""

from typing import Any

_ON_POLICY, _OFF_POLICY = ("ppo", "a2c"), ("sac", "dqn")
_MEANT_IF_LACKING: dict[str, dict[str, Any]] = {
    "ppo": {"critic_warmup": 0},
    "a2c": {"critic_warmup": 0},
    "sac": {"critic_warmup": 0, "value_bins": 1, "critic_batch_norm": False, "unit_weights": False}
    | {"actor_every": 1, "hindsight": False, "pessimistic": True},
}
"""A run's config holds every setting of its day, so one that lacks these was trained without what they turn on."""


def upgrade_settings(values: dict[str, Any], version: int, algo: str = "") -> dict[str, Any]:
    """With each setting that is newer than the file at the value that does what was done without it."""
    meant = {"observer_version": 1} if version == 1 else {}
    meant |= {"old_readings": True} if algo and version < 3 else {}  # only a config has a learner
    return meant | {"normalize_module_obs": True, "max_items": 0} | _MEANT_IF_LACKING.get(algo, {}) | values


def upgrade(kind: str, tree: Any, version: int) -> Any:
    """A policy's or a checkpoint's tree, of format 1 or 2, as format 3 has it."""
    if kind == "policy":
        tree["settings"] = upgrade_settings(tree["settings"], version)
        if isinstance(task := tree["notes"].get("task"), dict):
            task["old_readings"] = True
    elif kind == "checkpoint":
        _upgrade_checkpoint(tree)
    return tree


def _upgrade_checkpoint(tree: dict[str, Any]) -> None:
    """None stands for a part that starts afresh."""
    agent, algo = tree["agent"], tree["config"]["algo"]
    learner = agent["learner"]
    tree["set_env"] = {"values": {}, "waiting": {}} | (tree.get("set_env") or {})
    _fill(tree, set={}, horizon=None)
    _fill(agent, statistics={}, context=None, spaces=None, masked=False, fitted=[])
    if agent["bonus"]:
        _fill(agent["bonus"], statistics={})
    if algo in (*_ON_POLICY, *_OFF_POLICY):
        _fill(learner, conditioner={"centring": {}, "catastrophes": {}})
        _upgrade_collector(learner["collector"])
    for collector in (agent["context"] or {}).get("collectors", ()):
        _upgrade_collector(collector)
    if algo in _ON_POLICY:
        _fill(learner, steps=0)
    if algo in _OFF_POLICY:
        _fill(learner, tether=None, hindsight=None, bonus_scale=None, largest_return=None)
        _fill(learner, recent_returns=[], due=(0, 0), endings=(0, 0))
    if algo == "bc":
        _fill(learner, held_out=(None, False))


def _upgrade_collector(collector: dict[str, Any]) -> None:
    _fill(collector, held_noise=None)
    environments = collector["envs"] or {}
    if "states" in environments:  # format 1's compiled tasks draw only when they are reset
        _fill(environments, generators=0, set={})
    if "seeds" in environments:
        _fill(environments, changes=[])


def _fill(part: dict[str, Any], **lacking: Any) -> None:
    part |= {name: value for name, value in lacking.items() if name not in part}
