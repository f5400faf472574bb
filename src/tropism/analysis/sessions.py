"""Playing episodes with a probe in the policy: as it is, or perturbed beside a baseline."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from tropism.analysis.body import BodyEditor, BodyPerturbation
from tropism.analysis.perturbations import ActivityEditor, Cut, Perturbation, find_taps
from tropism.analysis.recording import Recording
from tropism.envs.backends.sync import BorrowedBatch
from tropism.errors import UsageError
from tropism.experience.episodes import Turn, play
from tropism.muscles.recordings.conditions import choose_conditions, find_condition
from tropism.nets.encoder import eval_mode
from tropism.nets.taps import choose, tapped
from tropism.policy import Policy, check_fit
from tropism.seeding import derive, episode_seeds
from tropism.spaces import ROOT

_FIELDS = {"input": "inputs", "recurrent": "recurrent", "state": "states", "readout": "hidden"}  # by site
_EPISODES_WITHOUT_CONDITIONS = 8
_LARGEST_TAP = 1024  # numbers, of those that are kept unasked

Steps = dict[str, list[np.ndarray]]


@dataclass(frozen=True)
class Effect:
    """The same episodes, from the same seeds, without and with perturbations."""

    baseline: Recording
    perturbed: Recording

    @property
    def return_change(self) -> np.ndarray:
        """Perturbed minus baseline, for each episode."""
        return self.perturbed.returns - self.baseline.returns

    def distance(self, name: str) -> np.ndarray:
        """How far apart the two are in "states", "actions", "position" or the like, [episode, step].

        It is NaN once either episode has ended.
        """
        shared = np.minimum(self.baseline.lengths, self.perturbed.lengths)
        a, b = (run[name][:, : shared.max()].astype(np.float64) for run in (self.baseline, self.perturbed))
        distances = np.linalg.norm((a - b).reshape(*a.shape[:2], -1), axis=2)
        return np.where(np.arange(a.shape[1]) < shared[:, None], distances, np.nan)


def record(
    policy: Policy,
    env: gym.Env,
    episodes: int | None = None,
    *,
    conditions: Sequence[str] | None = None,
    seed: int = 0,
    greedy: bool = True,
    max_steps: int = 1000,
    taps: Sequence[str] | None = None,
) -> Recording:
    """Play `episodes` in each of the task's `conditions` (by default one in each, held-out ones too; or 8 in all).

    `env` is one environment, as from `tropism.make_env`. An episode is cut at `max_steps`. `taps` are the submodules
    of your own whose outputs are kept: by default, all that give at most 1,024 numbers.
    """
    _check(policy, env)
    if (episodes is not None and episodes < 1) or max_steps < 1 or (conditions is not None and not np.size(conditions)):
        raise UsageError("`episodes`, `max_steps` and the number of `conditions` must each be at least 1.")
    known = [str(name) for name in task_attribute(env, "conditions", ())]
    wanted = known if conditions is None else choose_conditions(conditions, known, "conditions")
    names = [name for name in wanted for _ in range(episodes or 1)]
    names = names or [str(k) for k in range(episodes or _EPISODES_WITHOUT_CONDITIONS)]
    seeds = episode_seeds(derive(seed, "recording"), np.arange(len(names)), 0)
    found = find_taps(policy, task_attribute(env, "channels", {}))
    taps = [name for name, tap in found.items() if tap.size <= _LARGEST_TAP] if taps is None else taps
    modules = choose(
        [taps] if isinstance(taps, str) else taps, {name: tap.module for name, tap in found.items()}, "taps"
    )
    return _record(policy, env, names, seeds, greedy, modules, max_steps)


def perturb(
    policy: Policy, env: gym.Env, *perturbations: Perturbation | BodyPerturbation, baseline: Recording | None = None
) -> Effect:
    """Play the episodes of `baseline` (by default, `record(policy, env)`) again, with the perturbations in order."""
    _check(policy, env)
    edits = [each for each in perturbations if not isinstance(each, BodyPerturbation)]
    channels = task_attribute(env, "channels", {})
    taps = find_taps(policy, channels)
    ActivityEditor(edits, policy, channels, {}, taps)  # refuses a wrong one before any work
    on_body = [each for each in perturbations if isinstance(each, BodyPerturbation)]
    body = BodyEditor(on_body, task_attribute(env, "limb", None))
    edited = [each.site for each in edits if each.site in taps]
    small = [name for name, tap in taps.items() if tap.size <= _LARGEST_TAP]
    baseline = baseline or record(policy, env, taps=[*small, *edited])
    if lacking := [each.site for each in edits if isinstance(each, Cut) and each.site in taps.keys() - baseline.taps]:
        raise UsageError(f"Cut replays the baseline's {lacking[0]!r}, so record it with taps={lacking}.")
    modules = {name: tap.module for name, tap in taps.items() if name in (*baseline.taps, *edited)}
    for each in perturbations:
        if each.start >= baseline.lengths.max():
            warnings.warn(f"{each} does nothing: every episode ends by step {baseline.lengths.max()}.", stacklevel=2)
    replay = (policy, env, baseline.conditions, baseline.seeds, baseline.greedy, modules)
    opening = _record(*replay, 1)
    for name in ("states", "actions", "rewards"):
        again, before = opening[name], baseline[name][:, :1]
        if again.shape != before.shape or not np.allclose(again, before, rtol=1e-4, atol=1e-5):
            raise UsageError(
                f"The baseline cannot be reproduced: its first {name} differ. It must be an unperturbed recording of "
                "this policy in this environment, and the environment must honour reset(seed=...)."
            )
    editors = (
        ActivityEditor(edits, policy, channels, _sites(baseline, row), taps) for row in range(len(baseline.lengths))
    )
    return Effect(baseline, _record(*replay, baseline.max_steps, editors, body))


def _sites(recording: Recording, episode: int) -> dict[str, np.ndarray]:
    """What each site held in one episode, [step, entry]."""
    steps, obs = recording.lengths[episode], recording.observations
    leaves = obs.values() if isinstance(obs, Mapping) else [obs]
    neural = {site: recording[field][episode, :steps] for site, field in _FIELDS.items()}
    neural |= {name: array[episode, :steps] for name, array in recording.taps.items()}
    return neural | {ROOT: np.hstack([leaf[episode, :steps].reshape(steps, -1) for leaf in leaves])}


def task_attribute(env: gym.Env, name: str, default: Any) -> Any:
    return getattr(env.unwrapped, name, default)


def _check(policy: Policy, env: gym.Env) -> None:
    if not isinstance(policy, Policy):
        raise UsageError(f"This takes a policy, from run.policy or tropism.load, not a {type(policy).__name__}.")
    if not isinstance(env, gym.Env):
        raise UsageError(f"This takes one environment, from tropism.make_env(run) or gymnasium.make(id), not {env!r}.")
    check_fit(policy, env)


def _record(
    policy: Policy,
    env: gym.Env,
    names: Sequence[str],
    seeds: np.ndarray,
    greedy: bool,
    taps: Mapping[str, nn.Module],
    max_steps: int,
    editors: Iterable[ActivityEditor] | None = None,  # one for each episode
    body: BodyEditor | None = None,
) -> Recording:
    editors = editors or repeat(ActivityEditor((), policy, {}, {}, {}))
    body = body or BodyEditor((), None)
    has_conditions, played = bool(task_attribute(env, "conditions", ())), []
    with eval_mode(policy):
        for name, seed, editor in zip(names, seeds.tolist(), editors):
            trial = _Trial(env, name if has_conditions else None, body)
            generator = None if greedy else torch.Generator().manual_seed(seed)
            try:
                played.append(_episode(policy, trial, seed, editor, taps, generator, max_steps))
            finally:
                body.release()
    lengths = np.array([len(steps["rewards"]) for steps in played])
    arrays = {key: _padded([steps[key] for steps in played]) for key in played[0] if _is_regular(key, played, lengths)}
    groups = {
        group: {key.removeprefix(f"{group}."): array for key, array in arrays.items() if key.startswith(f"{group}.")}
        for group in (ROOT, "info", "taps")
    }
    held_out = [find_condition(label, list(dict.fromkeys(names))) for label in task_attribute(env, "held_out", ())]
    dt = task_attribute(env, "dt", None)
    action_repeat = policy.notes.get("task", {}).get("action_repeat") or 1
    return Recording(
        conditions=tuple(names),
        seeds=seeds.copy(),
        lengths=lengths,
        observations=arrays.get(ROOT, groups[ROOT]),
        **{name: arrays.get(name, np.empty((len(names), lengths.max(), 0), np.float32)) for name in _FIELDS.values()},
        actions=arrays["actions"],
        rewards=arrays["rewards"],
        info=groups["info"],
        taps=groups["taps"],
        dt=float(dt) * action_repeat if isinstance(dt, int | float) else None,
        held_out=tuple(name for name in held_out if name),
        greedy=greedy,
        max_steps=max_steps,
        fitted=tuple(policy.notes.get("fitted", ())),
    )


class _Trial(gym.Wrapper):
    """Starts its episode in a given condition, perturbs the body before each step, and keeps the latest `info`."""

    def __init__(self, env: gym.Env, condition: str | None, body: BodyEditor) -> None:
        super().__init__(env)
        self._body, self._steps = body, count()
        self._options: dict[str, Any] = {} if condition is None else {"options": {"condition": condition}}
        self.info: Mapping[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, **self._options)

    def step(self, action: Any) -> Any:
        self._body.set(next(self._steps))
        *rest, self.info = self.env.step(action)
        return *rest, self.info


def _episode(
    policy: Policy,
    trial: _Trial,
    seed: int,
    editor: ActivityEditor,
    taps: Mapping[str, nn.Module],
    generator: torch.Generator | None,
    max_steps: int,
) -> Steps:
    steps: Steps = defaultdict(list)

    def probe(site: str, activity: Tensor) -> Tensor:
        activity = editor.probe(site, activity)
        steps[_FIELDS[site]].append(activity[0].cpu().numpy().copy())
        if site == "state" and policy.memory.core is None:
            steps["hidden"].append(steps["states"][-1][: policy.memory.units])
        return activity

    def tap(name: str, output: Tensor) -> Tensor:
        output = editor.probe(name, output)
        steps[f"taps.{name}"].append(output.cpu().numpy().ravel().copy())
        return output

    @torch.no_grad()
    def act(turn: Turn) -> tuple[np.ndarray, np.ndarray]:
        given = turn.inputs.obs
        sensed = editor.sense({path: given[path][0, ...] for path in policy.observer.observations.leaves})
        for path, leaf in sensed.items():
            steps[path].append(leaf)
        inputs = turn.inputs._replace(obs=given | {path: leaf[None] for path, leaf in sensed.items()}).select(None)
        with tapped(taps, tap):
            params, _, state = policy(
                inputs.tensors(policy.device), torch.as_tensor(turn.state).to(policy.device), probe
            )
        raw = policy.head.mode(params) if generator is None else policy.head.sample(params, generator)
        return raw[0].cpu().numpy(), state.cpu().numpy()

    name = trial.unwrapped.spec.id if trial.unwrapped.spec else "The environment"
    batch = BorrowedBatch([trial], name, max_items=policy.observer.observations.max_items)
    for move in play(batch, name, policy, act, np.array([seed]), max_steps):
        steps["actions"].append(policy.actions.decode(move.actions)[0, ...])
        steps["rewards"].append(move.step.reward[0, ...])
        for key, value in trial.info.items():
            if isinstance(value, int | float | np.ndarray | np.generic) and np.asarray(value).dtype.kind in "biuf":
                steps[f"info.{key}"].append(np.array(value))
    return steps


def _is_regular(key: str, played: list[Steps], lengths: np.ndarray) -> bool:
    """Whether every step of every episode has this entry, in one shape."""
    complete = all(len(steps.get(key, ())) == length for steps, length in zip(played, lengths))
    return complete and len({value.shape for steps in played for value in steps[key]}) == 1


def _padded(episodes: list[list[np.ndarray]]) -> np.ndarray:
    blocks = [np.stack(episode) for episode in episodes]
    dtype = np.result_type(*{block.dtype for block in blocks})
    shape = (len(blocks), max(map(len, blocks)), *blocks[0].shape[1:])
    padded = np.full(shape, np.nan if dtype.kind == "f" else 0, dtype)
    for row, block in zip(padded, blocks):
        row[: len(block)] = block
    return padded
