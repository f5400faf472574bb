"""A policy in use: observations in the environment's own form go in, and actions in its own units come out."""

import threading
from collections.abc import Sized
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from torch import Tensor

from tropism import fused
from tropism.actions import mask_in, one_by_one
from tropism.envs.batch import flatten_exactly
from tropism.errors import UsageError
from tropism.nets.encoder import evaluating
from tropism.nets.network import PolicyNetwork
from tropism.rollout import Inputs
from tropism.spaces import MASK, Obs


class ActingState(NamedTuple):
    hidden: Tensor  # [B, S]
    last_action: np.ndarray  # raw, [B, size]


_MOST_ROWS = 256  # that a recording takes one by one. Beyond that, PyTorch's batches are as fast
_CALLS_TO_REPAY = 200  # a recording
_NO_STATE = torch.zeros(1, 0)
_NO_STATE_ARRAY = _NO_STATE.numpy()
_threads_own = threading.local()


class Recordings(threading.local):
    """Each thread's recording of a policy with a user's modules or a set. A copy of the policy starts with none."""

    def __init__(self) -> None:
        self._mirror: fused.RecordedMirror | None = None
        self._credit = _CALLS_TO_REPAY * 4

    def __reduce__(self) -> tuple:
        return Recordings, ()

    def player(self, policy: PolicyNetwork, rows: int) -> fused.Player | None:
        """None for good, once the policy has been refused, or has changed too often for recording it to pay."""
        if rows > _MOST_ROWS or self._credit < 0:
            return None
        self._credit += 1
        if not (self._mirror and self._mirror.catch_up()):
            self._mirror = fused.RecordedMirror.of(policy, _MOST_ROWS)
            self._credit = self._credit - _CALLS_TO_REPAY if self._mirror else -1
        return self._mirror.player if self._mirror else None


def checked_leaves(policy: PolicyNetwork, obs: Any, batch: tuple[int, ...] = ()) -> Obs:
    """An observation, or a batch of them, as leaves that the policy can read."""
    observer: Any = policy._modules["observer"]  # `Module.__getattr__` would be a twentieth of an action's time
    leaves = flatten_exactly(observer.observations, obs, batch)
    for path, leaf in leaves.items():
        if leaf.dtype.kind == "f" and np.count_nonzero(np.isfinite(leaf)) < leaf.size:
            raise UsageError(f"The observation holds NaN or infinity at {path}.")
        if path in observer.categories:
            space = observer.observations.leaves[path]
            for one in leaf if batch else [leaf]:
                if not space.contains(one):
                    raise UsageError(f"The observation is {one} at {path}, which is outside its space, {space}.")
    return leaves


def act(
    policy: PolicyNetwork, obs: Any, state: Any, greedy: bool, mask: Any, reward: float | None, generator: Any = None
) -> tuple[Any, ActingState]:
    """Without a `generator`, samples come from PyTorch's global one."""
    leaves = checked_leaves(policy, obs)
    if (mask := _mask_for(policy, obs, mask)) is not None:
        leaves[MASK] = policy.actions.mask(mask)
    player = _player_of(policy, 1, leaves)
    if player is not None and player.spec.core is None:  # the usual case, with nothing built that it does not need
        noise = fused.GREEDY if greedy else _noise(policy, 1, generator)
        after = ActingState(_NO_STATE, player(leaves, None, None, None, _NO_STATE_ARRAY, noise)[0])
    else:
        rows = {path: leaf[None] for path, leaf in leaves.items()}
        after = _step(policy, player, *_inputs(policy, rows, state, None, reward), greedy, generator)
    return policy.actions.decode_one(after.last_action), after


def act_batch(
    policy: PolicyNetwork, obs: Any, state: Any, starts: Any, greedy: bool, mask: Any, reward: Any
) -> tuple[Any, ActingState]:
    rows = _count(policy, obs)
    leaves = checked_leaves(policy, obs, (rows,))
    if (mask := _mask_for(policy, obs, mask)) is not None:
        if len(masks := one_by_one(mask, policy.action_space)) != rows:
            raise UsageError(f"mask needs a row for each of the {rows} observations, and has {len(masks)}.")
        leaves[MASK] = np.stack([policy.actions.mask(row) for row in masks])
    after = _step(policy, _player_of(policy, rows), *_inputs(policy, leaves, state, starts, reward), greedy)
    return policy.actions.members(policy.actions.decode(after.last_action)), after


def distribution(policy: PolicyNetwork, obs: Any, state: Any, mask: Any, reward: float | None) -> Any:
    leaves, actions = checked_leaves(policy, obs), policy.actions
    if (mask := _mask_for(policy, obs, mask)) is not None:
        leaves[MASK] = actions.mask(mask)
    inputs, hidden = _inputs(policy, {path: leaf[None] for path, leaf in leaves.items()}, state, None, reward)
    with evaluating(policy):
        params = policy(inputs.select(None).tensors(policy.device), hidden).params[0, 0].double().cpu()
    groups = [logits.softmax(0).numpy() for logits in params[: actions.logits].split(list(actions.groups))]
    mean, log_std = params[actions.logits :].reshape(2, actions.dimensions)
    low, middle, high = (
        (raw.tanh() if policy.squash else raw).numpy() * actions.scale + actions.offset
        for raw in (mean - log_std.exp(), mean, mean + log_std.exp())
    )

    def described(space: Any, columns: slice) -> Any:
        if isinstance(space, Box):
            own = slice(columns.start - actions.choices, columns.stop - actions.choices)
            return middle[own].reshape(space.shape), ((high - low)[own] / 2).reshape(space.shape)
        if isinstance(space, MultiBinary):
            return np.reshape([on for _, on in groups[columns]], space.shape)
        return groups[columns.start] if isinstance(space, Discrete) else groups[columns]

    return actions.nest([described(part.space, part.columns) for part in actions.parts])


def _count(policy: PolicyNetwork, obs: Any) -> int:
    """The length of a batch's leading axis."""
    observations = policy.observer.observations
    for padded in observations.sets.values():
        if not (isinstance(members := padded.part_of(obs), Sized) and len(members)) or hasattr(members, "nodes"):
            raise UsageError(f"act_batch needs a list with a member of {padded.space} for each row at {padded.path}.")
        return len(members)
    path, route = next(iter(observations.routes.items()))
    try:
        shape = np.shape(reduce(getitem, route, obs))
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UsageError(f"The batch does not fit {observations.space} at {path}: {error!r}.") from error
    if len(shape) != len(observations.leaves[path].shape) + 1 or not shape[0]:
        raise UsageError(f"act_batch needs a leading axis of observations, but {path} has shape {shape}.")
    return shape[0]


def _inputs(policy: PolicyNetwork, leaves: Obs, state: Any, starts: Any, reward: Any) -> tuple[Inputs, Tensor]:
    """One step of B rows, and the core's state before it."""
    rows = len(next(iter(leaves.values())))
    if state is None or not policy.recurrent:
        state, starts = (policy.initial_state(rows), np.zeros((rows, policy.actions.size), np.float32)), True
    hidden, last_action = state
    if hidden.shape != (rows, policy.memory.state_size):
        raise UsageError(f"The state has shape {tuple(hidden.shape)}, which is not this policy's for {rows} rows.")
    starts = _each("starts", starts, rows, bool)
    if reward is None and policy.settings.reward_input and not starts.all():
        raise UsageError("This policy reads the last reward. After an episode's first step, pass it as reward=.")
    return Inputs(leaves, starts, last_action, _each("reward", reward, rows, float)), hidden


def _each(name: str, values: Any, rows: int, dtype: type) -> np.ndarray:
    given: np.ndarray = np.array(0 if values is None else values, dtype)
    if given.ndim and given.size != rows:
        raise UsageError(f"{name} needs a value for each of the {rows} observations, and has shape {given.shape}.")
    return np.full(rows, given.ravel())


def _step(
    policy: PolicyNetwork,
    player: fused.Player | None,
    inputs: Inputs,
    hidden: Tensor,
    greedy: bool,
    generator: Any = None,
) -> ActingState:
    if player is not None:
        noise = fused.GREEDY if greedy else _noise(policy, len(hidden), generator)
        raw, _, after = player(*inputs, hidden.numpy(force=True), noise)
        return ActingState(torch.from_numpy(after), raw)
    inputs = inputs._replace(obs=policy.observer.observations.trimmed(inputs.obs))
    with evaluating(policy):
        params, _, hidden = policy(inputs.select(None).tensors(policy.device), hidden)
        chosen = policy.head.mode(params) if greedy else policy.head.sample(params, generator)
    return ActingState(hidden, chosen[0].double().cpu().numpy())


def _noise(policy: PolicyNetwork, rows: int, generator: Any) -> np.ndarray:
    uniform = torch.rand(rows, policy.actions.choices, generator=generator)
    return torch.cat([uniform, torch.randn(rows, policy.actions.dimensions, generator=generator)], 1).numpy()


def _mask_for(policy: PolicyNetwork, obs: Any, mask: Any) -> Any:
    """The mask that was given, or else the observation's own. None if every action is legal."""
    if mask is not None or not policy.notes.get("masked"):
        return None if mask is True else mask
    if (found := mask_in(obs)) is None:
        raise UsageError(
            "This policy was trained with action masks, and without one it may choose an illegal action. Pass "
            'mask=info["action_mask"] or mask=env.action_masks(), or mask=True where every action is legal.'
        )
    return found


def _player_of(policy: PolicyNetwork, rows: int, only: Obs | None = None) -> fused.Player | None:
    """The kernels that act for a policy on this thread, if any do. One of format 1 keeps to its exact bits."""
    if policy.settings.observer_version == 1:
        return None
    if policy.user_modules or policy._modules["observer"].items:  # type: ignore[union-attr]
        if "_recordings" not in vars(policy):  # they refer to the policy, and so must go with it
            vars(policy)["_recordings"] = Recordings()
        return vars(policy)["_recordings"].player(policy, rows)
    if not hasattr(_threads_own, "mirrors"):
        _threads_own.mirrors = WeakKeyDictionary()
    mirror = _threads_own.mirrors.get(policy)
    if not (mirror and rows <= mirror.player.rows and mirror.catch_up(only)):
        mirror = _threads_own.mirrors[policy] = fused.Mirror.of(policy, rows) if fused.applies(policy) else None
    return mirror.player if mirror else None
