"""What a network's units must predict neurons better than, before they can be said to resemble them."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box

from tropism.actions import Actions
from tropism.analysis.recording import Recording, by_condition
from tropism.analysis.targets import target_positions
from tropism.errors import UsageError
from tropism.nets.encoder import evaluating
from tropism.nets.memory import Memory
from tropism.nets.user_memory import UserMemory
from tropism.nets.weights import reinitialized
from tropism.policy import Policy
from tropism.randomness import Draws
from tropism.rollout import Inputs
from tropism.seeding import derive, stream
from tropism.settings.policy import PolicySettings
from tropism.spaces import ROOT

Kernel = Callable[[int | slice], np.ndarray]  # how like one sample each is, [S]; given all, how like itself each is

_UNTRAINED_NETWORKS = 4
_WIDEST = 400  # observations wider than this, such as pixels, are projected down to it
_CORES = {1: "rnn", 3: "gru", 4: "lstm"}  # by the gates that each unit has
_ROUNDING = 1e-6  # of a signal's size
_SCALES = {2.0: 1.0, 1.0: 1.0, 0.5: 0.3, 0.25: 0.06, 0.125: 0.01}  # a width, in radians of a cycle: its weight
_DRIFT = 0.1  # the weight of time beside phase, for what differs from one cycle to the next
_MOST_FUNCTIONS = 240
_TARGET_ROUNDING = 1e-5  # of the targets' size


class Controls:
    """Predictors [S, N] at the samples that are compared: those `kept` [bool] from the conditions `names`, end to end.

    A control that the recording has nothing for is an empty list.
    """

    def __init__(self, recording: Recording, names: Sequence[str], kept: np.ndarray, seed: int) -> None:
        self._recording, self._names, self._kept, self._seed = recording, names, kept, seed
        self._observations = self._observed()

    def kinematics(self) -> list[np.ndarray]:
        """The target's position, velocity, acceleration and speed, each scaled to one spread so that none dominates.

        Only where a task reports no target does the position, or failing that the observation, take its place.
        """
        sources = target_positions(self._recording), self._recording.info.get("position"), self._observations
        source = next(filter(self._covers, sources), None)
        if source is None:
            return []
        positions = self._blocks(source)
        velocities = [_rate_of_change(block) for block in positions]
        accelerations = [_rate_of_change(block) for block in velocities]
        speeds = [np.linalg.norm(block, axis=1, keepdims=True) for block in velocities]
        orders = [self._samples(blocks) for blocks in (positions, velocities, accelerations, speeds)]
        floor = _ROUNDING * np.abs(orders[0]).max() or 1.0  # a target at rest moves only by rounding
        return [np.hstack([order / max(np.linalg.norm(order.std(axis=0)), floor) for order in orders])]

    def bases(self) -> list[np.ndarray]:
        """Smooth functions of time or phase, and of condition."""
        nothing = np.zeros((len(self._recording.lengths), self._recording.lengths.max(), 0))
        sources = target_positions(self._recording), self._recording.info.get("phase"), self._observations
        targets, phases, observations = (self._blocks(each if self._covers(each) else nothing) for each in sources)
        # A condition's signal is whatever is observed that is steady within each condition, and differs between them.
        firsts = np.array([block[0] for block in observations])
        is_steady = np.all([np.ptp(block, axis=0) < _ROUNDING for block in observations], axis=0)
        signals = firsts[:, is_steady & (np.ptp(firsts, axis=0) > 10 * _ROUNDING)]
        return _smooth_bases([_Condition(*parts) for parts in zip(targets, phases, signals)], self._kept)

    def observations(self) -> list[np.ndarray]:
        return [] if self._observations is None else [self._samples(self._blocks(self._observations))]

    def untrained(self, policy: Policy | None) -> list[np.ndarray]:
        """The units of several networks as training would first draw them, each fed the recorded observations.

        They get no previous action: the recorded ones would pass on what the trained units knew.
        """
        recording = self._recording
        if self._observations is None or not recording.hidden.shape[2]:
            return []
        found = []
        with torch.no_grad():
            features, actions, settings = self._inferred() if policy is None else self._as_in(policy)
            steps, episodes = features.shape[:2]
            starts = torch.zeros(steps, episodes, dtype=torch.bool)
            starts[0] = True
            rewards = torch.tensor(np.nan_to_num(recording.rewards.T), dtype=torch.float32).roll(1, 0)
            inputs = Inputs({}, starts, torch.zeros(steps, episodes, actions.size), rewards)
            if policy and isinstance(policy.memory, UserMemory):
                return [
                    self._untrained_like(policy.memory, features, starts, draw) for draw in range(_UNTRAINED_NETWORKS)
                ]
            as_in_policy = (
                (policy.encoder.ids, deepcopy(policy.observer).cpu().reward_normalizer) if policy else ((), None)
            )
            for draw in range(_UNTRAINED_NETWORKS):
                with Draws(derive(self._seed, "untrained", draw)):
                    memory = Memory(features.shape[2], actions, settings, *as_in_policy)
                outputs, _ = memory(features, inputs, torch.zeros(episodes, memory.state_size))
                found.append(self._samples(self._blocks(outputs[..., : settings.core_size].numpy().swapaxes(0, 1))))
        return found

    def _untrained_like(
        self, memory: UserMemory, features: torch.Tensor, starts: torch.Tensor, draw: int
    ) -> np.ndarray:
        with Draws(derive(self._seed, "untrained", draw)):
            fresh = reinitialized(memory).cpu().eval()
        states = fresh.unroll(features, starts, torch.zeros(starts.shape[1], fresh.state_size))[1]
        return self._samples(self._blocks(states[..., : fresh.units].numpy().swapaxes(0, 1)))

    def _inferred(self) -> tuple[torch.Tensor, Actions, PolicySettings]:
        """Features [T, B, F] and an architecture, from the recording alone: its arrays' widths give the layers'."""
        recording, units = self._recording, self._recording.hidden.shape[2]
        assert self._observations is not None
        core = _CORES.get(recording.recurrent.shape[2] // units, "rnn")
        layers = (recording.inputs.shape[2] or units,)
        settings = PolicySettings.model_validate({"core": core, "core_size": units, "hidden": layers})
        features = torch.tensor(np.nan_to_num(self._observations).swapaxes(0, 1), dtype=torch.float32)
        return features, Actions(Box(-1, 1, (recording.actions[0, 0].size,))), settings

    def _as_in(self, policy: Policy) -> tuple[torch.Tensor, Actions, PolicySettings]:
        """The same from the policy, with its own observation statistics and any encoder."""
        if not isinstance(policy, Policy):
            raise UsageError(f"`policy` is the recorded one, from run.policy or tropism.load, not {policy!r}.")
        given = self._recording.observations
        leaves = {f"{ROOT}.{key}": leaf for key, leaf in given.items()} if isinstance(given, dict) else {ROOT: given}
        shapes = {path: leaf.shape for path, leaf in policy.observer.observations.leaves.items()}
        units = policy.memory.units
        if units != self._recording.hidden.shape[2] or shapes != {path: a.shape[2:] for path, a in leaves.items()}:
            raise UsageError("`policy` has other units or observations than the recording. Give the one recorded.")
        obs = {path: torch.tensor(np.nan_to_num(a).swapaxes(0, 1), device=policy.device) for path, a in leaves.items()}
        with evaluating(policy):
            features = policy.encode(Inputs(obs, torch.zeros(self._recording.rewards.T.shape), None, None))
        return features.to("cpu", torch.float32), policy.actions, policy.settings

    def _observed(self) -> np.ndarray | None:
        """The observations, flat and standardised, [episode, step, F]."""
        given = self._recording.observations
        leaves = list(given.values()) if isinstance(given, dict) else [given]
        if not leaves or not all(map(self._covers, leaves)):
            return None
        flat = np.concatenate([leaf.reshape(*leaf.shape[:2], -1) for leaf in leaves], axis=2, dtype=np.float32)
        if flat.shape[2] > _WIDEST:
            flat = flat @ stream(self._seed, "projection").standard_normal((flat.shape[2], _WIDEST), np.float32)
        played = flat[np.arange(flat.shape[1]) < self._recording.lengths[:, None]].astype(np.float64)
        spreads = played.std(axis=0)
        varies = spreads > _ROUNDING * np.abs(played).max(axis=0)
        return (flat - played.mean(axis=0)) / np.where(varies, spreads, np.inf)

    def _covers(self, array: Any) -> bool:
        """Whether an array has a value at every step. A recording that was put together by hand may lack some."""
        lengths = self._recording.lengths
        if array is None or array.shape[1] < lengths.max():
            return False
        return bool(np.isfinite(array[np.arange(array.shape[1]) < lengths[:, None]]).all())

    def _blocks(self, array: Any) -> list[np.ndarray]:
        means = by_condition(self._recording, array)
        return [means[name] for name in self._names]

    def _samples(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(blocks)[self._kept]


class _Condition(NamedTuple):
    """What is known of one condition before anything moves. What a task does not report has a width of 0."""

    targets: np.ndarray  # [T, D]
    phases: np.ndarray  # cycles completed, [T, 1]
    signal: np.ndarray  # what the policy is told, [K]


def _smooth_bases(conditions: Sequence[_Condition], kept: np.ndarray) -> list[np.ndarray]:
    """Bases [S, functions] for the comparison to choose among. `kept` picks the S from all the samples, end to end.

    Each is given by a kernel, which says how alike two samples are: alike along the movement, times alike in
    condition. Conditions are alike by their speed, place and signal, and never by name, so that a basis can predict
    one that it was not fitted to. On a circle this is harmonics of the phase times a smooth function of the speed.
    """
    lengths = [len(condition.targets) for condition in conditions]
    owners = np.repeat(np.arange(len(conditions)), lengths)[kept]
    alike = _condition_kernel(conditions)

    def kernel(places: Sequence[np.ndarray]) -> Kernel:
        """`places` holds a point [T, P] for each step of each condition."""
        points = np.concatenate(places)[kept]

        def column(sample: int | slice) -> np.ndarray:
            squares = np.square(points - points[sample]).sum(axis=1)
            along = sum(weight * np.exp(squares / (-2 * width**2)) for width, weight in _SCALES.items())
            return along * alike[owners[sample], owners]

        return column

    time = kernel([2 * np.pi * np.arange(length)[:, None] / max(lengths) for length in lengths])
    kernels = [time]
    if len(set(lengths)) > 1:  # one movement, made faster or slower
        kernels.append(kernel([np.linspace(0, 2 * np.pi, length)[:, None] for length in lengths]))
    angles = [2 * np.pi * condition.phases for condition in conditions if condition.phases.size]
    on_a_circle = [np.hstack([np.cos(angle), np.sin(angle)]) for angle in angles]
    loops = [kernel(places) for places in (on_a_circle, _along_the_path(conditions)) if places]
    if loops:
        kernels += [*loops, lambda sample: loops[0](sample) + _DRIFT * time(sample)]
    return [_pivoted_cholesky(each, len(owners)) for each in kernels]


def _rate_of_change(values: np.ndarray) -> np.ndarray:
    """For each step, [T, N]."""
    return np.gradient(values, axis=0) if len(values) > 1 else np.zeros_like(values)


def _along_the_path(conditions: Sequence[_Condition]) -> list[np.ndarray]:
    """The target's place and heading, which tell the phase where the task does not. Empty if no target moves."""
    size, places = _size(conditions), []
    if not any(np.ptp(condition.targets, axis=0).max(initial=0) > _TARGET_ROUNDING * size for condition in conditions):
        return []
    for condition in conditions:
        velocity = _rate_of_change(condition.targets)
        speed = np.linalg.norm(velocity, axis=1, keepdims=True)
        heading = velocity / (speed + 0.02 * speed.max() + _TARGET_ROUNDING * size)  # it fades where the target rests
        places.append(np.hstack([condition.targets / size, heading]) / np.sqrt(2))
    return places


def _size(conditions: Sequence[_Condition]) -> float:
    """The targets' root mean square distance from their middle, or 1 if they are all one point."""
    targets = np.concatenate([condition.targets for condition in conditions])
    size = float(np.linalg.norm(targets.std(axis=0)))
    return size if size > _TARGET_ROUNDING * np.abs(targets).max(initial=0) else 1.0


def _condition_kernel(conditions: Sequence[_Condition]) -> np.ndarray:
    """[C, C]: what all conditions share, a trend across them, and less of anything else that is smooth."""
    size = _size(conditions)
    progress = [condition.phases if condition.phases.size else condition.targets / size for condition in conditions]
    speeds = np.array([np.linalg.norm(_rate_of_change(each), axis=1).mean() for each in progress])
    extents = np.array([[condition.targets.min(axis=0), condition.targets.max(axis=0)] for condition in conditions])
    # Speeds and extents that hardly differ between conditions must not be blown up to look as if they did.
    speed_unit = max(speeds.std(), 0.1 * speeds.mean(), _TARGET_ROUNDING)
    movements = np.column_stack([speeds / speed_unit, extents.reshape(len(conditions), -1) / (2 * size)])
    signals = np.array([condition.signal for condition in conditions])
    signals = signals / signals.std(axis=0) / np.sqrt(max(signals.shape[1], 1))

    alike = np.ones((len(conditions), len(conditions)))
    for traits in (movements, signals):
        traits = traits - traits.mean(axis=0)
        squares = np.square(traits[:, None] - traits).sum(axis=2)
        alike += 0.1 * traits @ traits.T + 0.2 * np.exp(-squares / 8) + 0.01 * np.exp(-squares)
    return alike


def _pivoted_cholesky(kernel: Kernel, samples: int) -> np.ndarray:
    """Functions F [S, K] such that F F^T is nearly the kernel. Each fills the largest gap left."""
    functions = np.zeros((_MOST_FUNCTIONS, samples))
    gaps = kernel(slice(None))
    least = 1e-7 * gaps.max()
    for count in range(_MOST_FUNCTIONS):
        pivot = int(gaps.argmax())
        if gaps[pivot] < least:
            return functions[:count].T
        functions[count] = (kernel(pivot) - functions[:count, pivot] @ functions[:count]) / np.sqrt(gaps[pivot])
        gaps -= functions[count] ** 2
    return functions.T
