"""Logged behaviour to learn from: checked against a policy's spaces, and turned into rollouts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary

from tropism.actions import Actions, mask_in, one_by_one
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.hindsight import Hindsight
from tropism.experience.provenance import LOG_WRAPPED, refuse_unwrapped
from tropism.experience.replay import Replay
from tropism.padding import Padded
from tropism.policy import Inputs, Policy
from tropism.rollout import Ends, Rollout
from tropism.spaces import MASK, Obs, Observations

OTHER_ENDINGS = ("dones", "done", "terminated", "terminals", "terminal")
"""Other libraries' names, which may or may not count a time limit as an ending."""
_ENDINGS = ("terminations", "truncations", "terminated")

Demonstration = Mapping[str, Any]
"""One episode, under Minari's names: `observations`, `actions`, and perhaps `rewards`, `terminations` and `infos`."""


def as_rollouts(episodes: Sequence[Demonstration], policy: Policy, task: Task, with_rewards: bool) -> list[Rollout]:
    """A rollout of one column for each episode. `with_rewards`: they must also say what followed each action."""
    rollouts = []
    for number, episode in enumerate(episodes):
        try:
            rollouts.append(_rollout(episode, policy, with_rewards))
        except UsageError as error:
            hint = f" {LOG_WRAPPED}" if task.wrapper_layers else ""
            raise UsageError(f"In episode {number} of the demonstrations, {error}{hint}") from None
    if not any(rollout.steps for rollout in rollouts):
        raise UsageError("The demonstrations hold no steps to learn from.")
    if with_rewards:
        _refuse_lost_rewards(episodes, rollouts)
    rollouts = [rollout for rollout in rollouts if rollout.steps]
    refuse_unwrapped(rollouts, policy.actions, task, with_rewards)
    return rollouts


def _refuse_lost_rewards(episodes: Sequence[Demonstration], rollouts: Sequence[Rollout]) -> None:
    """A last step is left out if nothing says what followed it. That must not lose what the episodes were for."""
    kept = np.concatenate([rollout.rewards.ravel() for rollout in rollouts])
    for number, (episode, rollout) in enumerate(zip(episodes, rollouts)):
        rewards, says_how = np.ravel(episode["rewards"]), any(episode.get(name) is not None for name in _ENDINGS)
        if len(rewards) > rollout.steps and not says_how and abs(rewards[-1] - kept.mean()) > 2 * np.ptp(kept):
            raise UsageError(
                f"In episode {number} of the demonstrations, the last step is paid {rewards[-1]:g}, unlike any other, "
                "and nothing says what followed it. Give `terminations`, or the observation after the last action."
            )


def as_replay(rollouts: Sequence[Rollout], policy: Policy, hindsight: Hindsight | None = None) -> Replay:
    rows = sum(rollout.steps + 1 for rollout in rollouts)
    replay = Replay(policy, rows, 1, rows)
    for rollout in rollouts:
        replay.add(rollout, hindsight.beyond_rules(rollout) if hindsight else None)
    return replay


def _rollout(episode: Demonstration, policy: Policy, with_rewards: bool) -> Rollout:
    needed = ["observations", "actions"]
    if with_rewards or (policy.recurrent and policy.settings.reward_input):
        needed.append("rewards")
    if not isinstance(episode, Mapping):
        raise UsageError(f"there is a {type(episode).__name__} in place of a dict with {', '.join(needed)}.")
    if missing := [name for name in needed if episode.get(name) is None]:
        raise UsageError(f"`{missing[0]}` is missing.")
    actions = _raw_actions(episode["actions"], policy.actions)
    if episode.get("terminations") is None and (flag := episode.get("terminated")) is not None and np.ndim(flag) == 0:
        episode = {**episode, "terminations": (np.arange(len(actions)) == len(actions) - 1) * bool(flag)}  # as d3rlpy's
    if with_rewards:
        _refuse_other_names(episode, "terminations", OTHER_ENDINGS)
    obs, steps = _leaves(episode["observations"], policy.observer.observations), len(actions)
    rewards, terminations = (_column(episode, name, steps) for name in ("rewards", "terminations"))
    lengths = {len(leaf) for leaf in obs.values()}
    if lengths not in ({steps}, {steps + 1}):
        found = ", ".join(str(len(leaf)) for leaf in obs.values())
        raise UsageError(f"`observations` has {found} entries for {steps} actions. It needs as many, or one more.")
    if (early := np.flatnonzero((terminations + _column(episode, "truncations", steps))[:-1])).size:
        raise UsageError(f"`terminations` or `truncations` ends it at step {early[0]} of {steps}. Split it there.")
    terminated = bool(steps and terminations[-1])
    if steps and lengths == {steps}:  # the last observation is lacking
        if with_rewards and not terminated:  # and so is the value of what followed the last action
            steps -= 1
        else:
            obs = {path: np.concatenate([leaf, leaf[-1:]]) for path, leaf in obs.items()}

    infos = episode.get("infos") if not policy.actions.continuous else None
    masks = _given_masks(infos, policy.actions, len(actions))
    observed = None if policy.actions.continuous else mask_in(policy.observer.observations.nest(obs))
    if masks is not None or observed is not None:  # a value is that of the best legal action
        given = one_by_one(observed, policy.action_space) if masks is None else masks
        obs[MASK] = _masks(given, policy.actions, steps + 1)
        taken = actions[:steps, : policy.actions.choices].astype(np.int64)
        legal = np.take_along_axis(obs[MASK][:steps], taken + policy.actions.edges[:-1], 1)
        _refuse("actions", taken + policy.actions.starts, ~legal, "which its action mask rules out")
        if not obs[MASK].all():
            policy.notes["masked"] = True

    last = (np.arange(steps) == steps - 1)[:, None]
    starts = np.concatenate([[[True]], last])
    last_action = np.concatenate([np.zeros((1, actions.shape[1]), np.float32), actions[:steps]])[:, None]
    last_reward = np.append(0.0, rewards[:steps])[:, None]
    inputs = Inputs({path: leaf[:, None] for path, leaf in obs.items()}, starts, last_action, last_reward)
    states = np.zeros((steps + 1, 1, policy.memory.state_size), np.float32)
    ends, final_obs = Ends(last & terminated, last & (not terminated)), {path: leaf[-1:] for path, leaf in obs.items()}
    return Rollout(inputs, states, np.full(last.shape, np.nan), ends, np.ones_like(last), final_obs, [])


def _refuse_other_names(fields: Mapping[str, Any], wanted: str, others: Sequence[str]) -> None:
    """An optional field under another library's name would be passed over, and the wrong thing learnt."""
    if fields.get(wanted) is None and (found := [name for name in others if name in fields]):
        raise UsageError(f"`{found[0]}` is not read. Give it as `{wanted}`, if that is what it means.")


def _given_masks(infos: Any, actions: Actions, steps: int) -> list[Any] | None:
    """`infos` is a dict of arrays, or a list with a dict for each observation."""
    by_step = [infos] if isinstance(infos, Mapping) else [] if infos is None else list(infos)
    for info in by_step:
        if not isinstance(info, Mapping):
            raise UsageError(f"`infos` must be a dict or a list of dicts, and has a {type(info).__name__}.")
        _refuse_other_names(info, MASK, ("action_masks",))
    if not any(MASK in info for info in by_step):
        return None
    if isinstance(infos, Mapping):
        return one_by_one(infos[MASK], actions.space)
    if len(by_step) != steps + 1:  # a list of only the steps' infos would put each mask one step early
        raise UsageError(f"`infos` has {len(by_step)} entries for {steps} actions. It needs reset's, then each step's.")
    return [info.get(MASK) for info in by_step]


def _numbers(given: Any, field: str, shape: tuple[int, ...]) -> np.ndarray:
    """[N, *shape], finite."""
    try:
        values = np.asarray(given)
    except ValueError:
        step = next((t for t, entry in enumerate(given) if np.array(entry, object).shape != shape), 0)
        raise UsageError(f"`{field}` does not have the shape {shape} at step {step}.") from None
    if values.dtype.kind not in "biuf" or values.ndim == 0:
        raise UsageError(f"`{field}` must be numbers, one entry for each step.")
    if len(values) and [n for n in values.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise UsageError(f"`{field}` has entries of shape {values.shape[1:]}, but the environment's have {shape}.")
    values = values.reshape(len(values), *shape)
    _refuse(field, values, ~np.isfinite(values), "which is not finite")
    return values


def _refuse(field: str, values: np.ndarray, wrong: np.ndarray, why: str) -> None:
    if wrong.any():
        where = tuple(np.argwhere(wrong)[0])
        raise UsageError(f"`{field}` has {values[where]} at step {where[0]}, {why}.")


def _within(space: Any, values: np.ndarray, field: str) -> None:
    if isinstance(space, Box | MultiBinary):
        low, high = (space.low, space.high) if isinstance(space, Box) else (0, 1)
    else:
        low, high = space.start, space.start + (space.n if isinstance(space, Discrete) else space.nvec) - 1
    if space.dtype.kind == "f":
        slack = 1e-5 * np.maximum(np.abs(low), np.abs(high))  # for data that went through text, or float32
        _refuse(field, values, (values < low - slack) | (values > high + slack), f"which is outside {space}")
    else:
        _refuse(field, values, (values < low) | (values > high) | (values % 1 != 0), f"which is outside {space}")


def _column(episode: Demonstration, field: str, steps: int) -> np.ndarray:
    values = np.zeros(steps) if episode.get(field) is None else _numbers(episode[field], field, ())
    if len(values) != steps:
        raise UsageError(f"`{field}` has {len(values)} entries for {steps} actions.")
    return values.astype(np.float64)


def _masks(given: Any, actions: Actions, count: int) -> np.ndarray:
    """One for each observation. That of a terminal one may be lacking, or allow nothing."""
    if len(given) < count - 1:
        raise UsageError(f"`infos` has {len(given)} action masks for {count} observations.")
    masks = np.ones((count, actions.logits), bool)
    for step, mask in enumerate(given[:count]):
        with suppress(UsageError) if step == count - 1 else nullcontext():
            masks[step] = True if mask is None else actions.mask(mask)
    return masks


def _raw_actions(given: Any, actions: Actions) -> np.ndarray:
    """Nested ones come as a nest of arrays, or as a list of steps."""
    if actions.nested and isinstance(given, np.ndarray) and given.shape[1:] == actions.shape:  # as a recording has them
        given = actions.members(given)
    columns = []
    for part in actions.parts:
        field = ".".join(["actions", *map(str, part.route)])
        try:
            found = [part.of(step) for step in given] if part.route and isinstance(given, list) else part.of(given)
        except (KeyError, IndexError, TypeError) as error:
            raise UsageError(f"`{field}` is missing, which {actions.space} needs.") from error
        values = _numbers(found, field, part.space.shape)
        _within(part.space, values, field)
        columns.append(values.reshape(len(values), part.columns.stop - part.columns.start))
    if len({len(column) for column in columns}) > 1:
        raise UsageError(f"the parts of `actions` have {', '.join(str(len(x)) for x in columns)} entries.")
    chosen, numbers = np.split(np.concatenate(columns, 1), [actions.choices], 1)
    scaled = actions.raw_numbers(numbers)
    return np.concatenate([chosen - actions.starts, scaled], 1).astype(np.float32)


def _leaves(given: Any, observations: Observations) -> Obs:
    obs = {}
    for path, values in _columns(given, observations):
        leaf, field = observations.leaves[path], path.replace("obs", "observations", 1)
        values = _numbers(values, field, leaf.shape)
        if leaf.dtype.kind != "f":  # environments often stray outside a vector's bounds, and no harm comes of it
            _within(leaf, values, field)
        else:
            _refuse(field, values, np.abs(values) > np.finfo(leaf.dtype).max, f"which is too large for {leaf.dtype}")
        obs[path] = values.astype(leaf.dtype)
    for padded in observations.sets.values():
        obs |= _set_leaves(given, padded)
    return obs


def _set_leaves(given: Any, padded: Padded) -> Obs:
    """A Sequence or a Graph over time: as the environment gave it at each step, or padded, as a recording has it."""
    names = {path: path.removeprefix("obs.") for path in padded.leaves}
    if isinstance(given, Mapping) and all(name in given for name in names.values()):
        leaves = padded.repad({path: np.asarray(given[name]) for path, name in names.items()})
    else:
        steps = [padded.part_of(step) for step in given] if isinstance(given, list) else padded.part_of(given)
        leaves = padded.pad(steps, (len(steps),))
    for path, leaf in leaves.items():
        _refuse(path.replace("obs", "observations", 1), leaf, ~np.isfinite(leaf), "which is not finite")
    return leaves


def _columns(given: Any, observations: Observations) -> Iterator[tuple[str, Any]]:
    """Each leaf over time. Nested observations come as a nest of arrays, by leaf, or as a list of steps."""
    for path in observations.plain:
        name, route = path.removeprefix("obs."), observations.routes[path]
        try:
            if isinstance(given, Mapping) and name in given:
                yield path, given[name]
            elif route and isinstance(given, list):
                yield path, [reduce(getitem, route, step) for step in given]
            else:
                yield path, reduce(getitem, route, given)
        except (KeyError, IndexError, TypeError) as error:
            raise UsageError(f"`observations` has no part {name!r}, which {observations.space} needs.") from error
