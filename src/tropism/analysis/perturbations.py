"""Edits to a policy's activity or senses, over a window of steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tropism.errors import UsageError, suggest
from tropism.nets.encoder import evaluating
from tropism.nets.taps import submodules, tapped
from tropism.policy import Inputs, Policy
from tropism.randomness import Draws
from tropism.spaces import ROOT, Obs

NEURAL_SITES = ("input", "recurrent", "state", "readout")


@dataclass(frozen=True, eq=False, kw_only=True)
class Timed:
    start: int = 0
    """The first step that is perturbed."""
    stop: int | None = None
    """The first step that is not. None: to the end."""

    def __post_init__(self) -> None:
        if self.start < 0 or (self.stop is not None and self.stop <= self.start):
            raise UsageError(f"{self} has an empty window. It needs 0 <= start < stop.")
        if self.start % 1 or (self.stop or 0) % 1:
            raise UsageError(f"{self} counts `start` and `stop` in whole steps. Divide seconds by the recording's dt.")

    def covers(self, step: int) -> bool:
        return self.start <= step and (self.stop is None or step < self.stop)


@dataclass(frozen=True, eq=False)
class Perturbation(Timed):
    site: str
    """Where: "state" (carried on), "readout" (seen only by the layers after the core), "recurrent" (what the last
    state feeds each unit), "input" (the input layer), "obs", a sensory channel's name, or that of a submodule of
    your own."""
    _: KW_ONLY
    units: Any = None
    """Indices or a slice into the site. None: all."""

    def edited(self, history: list[np.ndarray]) -> Any:
        """The chosen units' new values, given what they have been at each step up to this one."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Add(Perturbation):
    """Add a number, or one for each unit."""

    value: Any

    def edited(self, history: list[np.ndarray]) -> Any:
        return history[-1] + np.asarray(self.value)


@dataclass(frozen=True, eq=False)
class Clamp(Perturbation):
    """Hold at a number, or at one for each unit."""

    value: Any

    def edited(self, history: list[np.ndarray]) -> Any:
        return np.asarray(self.value)


class Silence(Perturbation):
    """Hold at zero. `Silence("recurrent")` cuts the recurrent connections."""

    def edited(self, history: list[np.ndarray]) -> Any:
        return 0.0


@dataclass(frozen=True, eq=False)
class Delay(Perturbation):
    """Give the value of `steps` steps ago, or the episode's first while there is none that old."""

    steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.steps, int | np.integer) or self.steps < 0:
            raise UsageError(f"A delay is a whole number of steps, 0 or more, not {self.steps!r}.")

    def edited(self, history: list[np.ndarray]) -> Any:
        return history[max(0, len(history) - 1 - self.steps)]


class Cut(Perturbation):
    """Give what the baseline had at each step, so that the site tells the policy nothing of any other perturbation.

    `Cut("obs")` opens the feedback loop without the shock of a sense that suddenly reads zero.
    """


def senses(policy: Policy, channels: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The positions of each sensory channel in the flattened observation: a Dict's keys, and the task's own names."""
    leaves = policy.observer.observations.leaves
    ends = np.cumsum([int(np.prod(leaf.shape)) for leaf in leaves.values()])
    everything = np.arange(ends[-1])
    found = dict(zip((path.removeprefix(f"{ROOT}.") for path in leaves), np.split(everything, ends[:-1])))
    depth = policy.notes.get("task", {}).get("frame_stack", 1)
    if depth == 1 or [len(leaf.shape) for leaf in leaves.values()] == [1]:  # in a stack, a channel is in every frame
        found |= {name: np.ravel([at[where] for at in np.split(everything, depth)]) for name, where in channels.items()}
    return {f"{ROOT}.{name}" if name in NEURAL_SITES else name: at for name, at in found.items()} | {ROOT: everything}


def is_outside_sets(policy: Policy, entries: np.ndarray) -> bool:
    """Whether none of these positions is in a Sequence or a Graph, whose leaves come after all the others."""
    return bool(np.all(entries < sum(np.prod(leaf.shape) for leaf in policy.observer.observations.plain.values())))


class Tap(NamedTuple):
    """A submodule of the user's that gives one tensor in each step."""

    module: nn.Module
    size: int


def find_taps(policy: Policy, channels: Mapping[str, Any]) -> dict[str, Tap]:
    """By the names that they have as sites, which no other site of the policy has."""
    own_sites = NEURAL_SITES if policy.memory.core else ("input", "state") if policy.recurrent else ()
    modules, sizes = submodules(policy, taken={*own_sites, *senses(policy, channels)}), defaultdict(list)

    def measure(name: str, output: Tensor) -> Tensor:
        sizes[name].append(output.numel())
        return output

    if modules:
        obs = {path: leaf[None] for path, leaf in policy.observer.random_obs(torch.arange(1)).items()}
        step = Inputs(obs, [[False]], torch.zeros(1, 1, policy.actions.size), [[0.0]]).tensors(policy.device)
        with Draws(0), evaluating(policy), tapped(modules, measure):
            policy(step, policy.initial_state(1), lambda _, activity: activity)
    return {name: Tap(modules[name], found[0]) for name, found in sizes.items() if len(found) == 1}


class ActivityEditor:
    """Applies perturbations in order through one episode. Call `sense` once a step, and `probe` at each site.

    `baseline` has what each neural site, and "obs", held in the unperturbed episode, [step, entry].
    """

    def __init__(
        self,
        perturbations: Sequence[Perturbation],
        policy: Policy,
        channels: Mapping[str, Any],
        baseline: Mapping[str, np.ndarray],
        taps: Mapping[str, Tap],
    ) -> None:
        self._baseline = baseline
        sites = {name: at[None] for name, at in senses(policy, channels).items()}
        senses_alone, memory = set(sites), policy.memory
        if policy.recurrent and memory.core is None:
            sites |= {
                "input": np.arange(memory.inputs)[None],
                "state": np.arange(memory.state_size).reshape(-1, memory.units),
            }
        if (core := memory.core) is not None:
            # A unit has several entries at some sites, one in each row: an LSTM's h and c, or each gate's input.
            sites["input"] = np.arange(core.layer.input_size)[None]
            sizes = {"recurrent": len(core.layer.weight_hh_l0), "state": core.state_size, "readout": core.size}
            sites |= {site: np.arange(size).reshape(-1, core.size) for site, size in sizes.items()}
        self._edits: dict[str, list[tuple[Perturbation, np.ndarray, list[np.ndarray]]]] = {}
        sites |= {name: np.arange(tap.size)[None] for name, tap in taps.items()}
        for perturbation in perturbations:
            entries = _entries(perturbation, sites)
            place = ROOT if perturbation.site in senses_alone else perturbation.site
            delays_all = isinstance(perturbation, Delay) and np.isin(sites[ROOT], entries).all()
            if place == ROOT and not (delays_all or is_outside_sets(policy, entries)):
                raise UsageError(
                    f"{perturbation} would change a Sequence or a Graph, whose items have no fixed places. Name a site "
                    "outside it, delay the whole observation, or change the items with a wrapper."
                )
            self._edits.setdefault(place, []).append((perturbation, entries, []))

    def sense(self, obs: Obs) -> Obs:
        if ROOT not in self._edits:
            return obs
        flat = self._apply(ROOT, np.concatenate([leaf.ravel() for leaf in obs.values()], dtype=np.float64))
        parts = np.split(flat, np.cumsum([leaf.size for leaf in obs.values()])[:-1])
        return {path: _like(leaf, part) for (path, leaf), part in zip(obs.items(), parts)}

    def probe(self, site: str, activity: Tensor) -> Tensor:
        if site not in self._edits:
            return activity
        edited = self._apply(site, activity.cpu().numpy().ravel().copy())
        return torch.as_tensor(edited, device=activity.device).reshape(activity.shape)

    def _apply(self, place: str, values: np.ndarray) -> np.ndarray:
        for perturbation, entries, history in self._edits[place]:
            history.append(values[entries])
            if not perturbation.covers(step := len(history) - 1):
                continue
            if isinstance(perturbation, Cut):  # if the baseline ended sooner, its last values stay
                values[entries] = self._baseline[place][: step + 1][-1][entries]
            else:
                values[entries] = perturbation.edited(history)
        return values


def _like(leaf: np.ndarray, values: np.ndarray) -> np.ndarray:
    if leaf.dtype.kind in "iu":  # pixels saturate
        values = np.clip(np.rint(values), np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max)
    return values.astype(leaf.dtype).reshape(leaf.shape)


def _entries(perturbation: Perturbation, sites: dict[str, np.ndarray]) -> np.ndarray:
    if not isinstance(perturbation, Perturbation):
        raise UsageError(f"A perturbation is an Add, a Clamp, a Silence, a Push or the like, not {perturbation!r}.")
    site, units = perturbation.site, perturbation.units
    if site not in sites:
        why = " This policy has no built-in core." if site in NEURAL_SITES else suggest(str(site), sites)
        raise UsageError(f"There is no site {site!r} to perturb: choose from {', '.join(sites)}.{why}")
    try:
        entries = sites[site][:, slice(None) if units is None else units].reshape(len(sites[site]), -1)
    except (IndexError, TypeError, ValueError) as error:
        raise UsageError(f"The site {site!r} has {sites[site].shape[1]} units, and no units {units!r}.") from error
    value = np.asarray(getattr(perturbation, "value", 0.0), np.float64)
    if value.shape not in ((), (1,), entries.shape[1:]) or not np.isfinite(value).all():
        raise UsageError(f"{perturbation} needs one finite value, or one for each of its {entries.shape[1]} units.")
    return entries
