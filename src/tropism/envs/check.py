"""What is wrong with an environment, found by playing it at random and then replaying the same episodes."""

import re
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import check_env

from tropism.actions import Actions, mask_in
from tropism.envs.backends.sync import SyncBatch
from tropism.envs.backends.trial import random_actions
from tropism.envs.batch import Step
from tropism.envs.games.trial import blaming, state_size, survey_game
from tropism.envs.sharing import complaint, copies_interfere
from tropism.envs.soundness import refuse_unsound
from tropism.envs.task import Task
from tropism.errors import TropismError
from tropism.seeding import derive, episode_seeds, stream
from tropism.spaces import MASK, Obs, Observations

LONGEST_PLAY = 10.0
"""Seconds after which random play stops, however few steps it has taken."""

_HUGE_OBSERVATION, _HUGE_ACTION = 1e5, 1e4
_NO_NEWS = re.compile(
    "infinity|symmetric and normalized|unwrapped version|although similar|share an object|not within the obs"
)
"""Gymnasium's advice that does not matter to Tropism, or that is found here in more detail."""


class Finding(NamedTuple):
    level: Literal["error", "warning"]  # an error stops or spoils training
    text: str


@dataclass
class Played:
    """One episode, or as much of it as was played."""

    seed: int
    checksums: list[int] = field(default_factory=list)  # of the reset, and then of each step
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    ended: bool = False


@dataclass
class Diagnosis:
    findings: list[Finding]
    episodes: list[Played]
    steps_per_second: float | None  # of one environment, resets included
    unfit: dict[str, str]  # the learners that cannot take it, and why
    masked: bool = False
    summary: dict[str, str] = field(default_factory=dict)  # what the environment says of the files that it read


def check(task: Task, steps: int, seed: int = 0, must_share: bool = False) -> Diagnosis:
    """A game is played from the seats of each team in turn. Unless they `must_share`, training may split a team."""
    if task.roster is None:
        return _check(task, steps, seed)
    roster, teams = task.roster, range(len(task.roster.teams))
    diagnosis, *others = [_check(task.seated(team=k), max(steps // len(teams), 1), seed) for k in teams]
    findings = diagnosis.findings = list(dict.fromkeys(x for each in (diagnosis, *others) for x in each.findings))
    names, facts = [roster.names(k) for k in teams], {}
    if len(roster.learners) > 1 and not any(finding.level == "error" for finding in findings):
        with closing(task.recipe.game()) as game, blaming(task.name):
            seen, size = survey_game(game, roster), state_size(game)
        if seen.confuses_seats and not must_share:
            names = [[name] for team in names for name in team]
        if roster.is_joint:
            kind = task.settings.game_kind or seen.kind
            facts = {"game_kind": kind, "world state": f"{size} numbers, for a critic" if size else "none"}
            if kind != "cooperative" or len(names) > 1:
                diagnosis.unfit |= dict.fromkeys(
                    ("sac", "dqn", "es", "ars", "cem"), "they train only a team with one policy"
                )
    diagnosis.summary = {"policies": "; ".join(map(" and ".join, names)), **facts}
    for k in teams[1:]:
        seated = task.seated(team=k)
        diagnosis.summary[f"{roster.names(k)[0]} "] = (
            f"sees {seated.observation_space}, and acts in {seated.action_space}"
        )
    diagnosis.summary["shown below"] = f"the spaces and the turns of {' or '.join(roster.names(0))}"
    return diagnosis


def _check(task: Task, steps: int, seed: int) -> Diagnosis:
    diagnosis = Diagnosis([], [], None, _unfit(Actions(task.action_space)))
    findings, episodes, watched = diagnosis.findings, diagnosis.episodes, _Watched(task.make(), task.max_items)
    diagnosis.summary = getattr(watched.unwrapped, "_summary", {})
    try:
        with closing(SyncBatch(lambda: watched, 1, task.name, max_items=task.max_items)) as batch:
            _play(batch, episodes, steps, seed)
        findings += _scales(task, watched, episodes)
        findings += _endings(task, episodes)
        findings += _seeding(task, episodes)
        findings += _sharing(task)
        refuse_unsound(task)
        diagnosis.steps_per_second = sum(len(episode.actions) for episode in episodes) / watched.seconds
    except TropismError as error:
        findings.append(Finding("error", str(error)))
    findings += watched.findings.values()
    if note := task.note_on_unread():
        findings.append(Finding("warning", note))
    diagnosis.masked = watched.masked
    if not (task.roster or any(finding.level == "error" for finding in findings)):
        findings += _ask_gymnasium(task, watched.masked)
    findings.sort(key=lambda finding: finding.level)
    return diagnosis


class _Watched(gym.Wrapper):
    """Sees what the environment returns before a batch has cast and copied it. Keeps the first of each fault."""

    def __init__(self, env: gym.Env, max_items: int) -> None:
        super().__init__(env)
        self.findings: dict[tuple[str, str], Finding] = {}
        self.observations, self.masked = Observations(env.observation_space, max_items), False
        self.largest = dict.fromkeys(self.observations.leaves, 0.0)  # in magnitude, by leaf
        self._previous: dict[str, Any] = {}
        self._episode = self._step = 0
        self.seconds = 0.0  # spent inside the environment

    def reset(self, **kwargs: Any) -> Any:
        self._episode, self._step = self._episode + 1, 0
        return self._watch(lambda: self.env.reset(**kwargs), length=2)

    def step(self, action: Any) -> Any:
        self._step += 1
        return self._watch(lambda: self.env.step(action), length=5)

    def _watch(self, call: Callable[[], Any], length: int) -> Any:
        start, result = time.perf_counter(), call()
        self.seconds += time.perf_counter() - start
        if not (isinstance(result, tuple) and len(result) == length and isinstance(result[-1], dict)):
            return result  # the batch says what is wrong with it
        self.masked |= mask_in(result[-1], nested=False) is not None
        for path, value in self.observations.flatten(result[0]).items():
            is_plain = path in self.observations.plain
            given = reduce(getitem, self.observations.routes[path], result[0]) if is_plain else value
            self._watch_leaf(path, self.observations.leaves[path], given, value)
        reward = np.asarray(result[1] if length == 5 else 0.0)
        if reward.dtype.kind == "f" and not np.isfinite(reward).all():
            self._note("reward", "", "error", f"The reward is {reward} {self._when()}. Training would stop there.")
        return result

    def _watch_leaf(self, path: str, space: Any, given: Any, value: np.ndarray) -> None:
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            text = f"{_entry(path, value, ~np.isfinite(value))} {self._when()}. Training would stop there."
            self._note("finite", path, "error", text)
        elif not space.contains(value):
            where = _entry(path, value, (value < space.low) | (value > space.high)) if isinstance(space, Box) else ""
            text = (
                f"{where or f'{path} is {value}'} {self._when()}, which is outside its space, {self._declared(path)}."
            )
            if isinstance(space, Box):
                text += " Tropism trains on it all the same, but other code may not."
                self._note("space", path, "warning", text)
            else:
                self._note("space", path, "error", f"{text} Widen the space, or keep the observation inside it.")
        elif value.size:
            self.largest[path] = max(self.largest[path], float(np.abs(value).max()))
        if isinstance(given, np.ndarray) and np.may_share_memory(given, self._previous.get(path, ())):
            text = f"{path} is a reused array: each step writes over the last. Tropism copies it, but wrappers and "
            self._note("reuse", path, "warning", text + "other code that keep observations will not. Return a copy.")
        self._previous[path] = given

    def _declared(self, path: str) -> Any:
        """The space of a leaf, or of one item of it."""
        items = (table.columns[path].space for table in self.observations.tables if path in table.columns)
        return next(items, self.observations.leaves[path])

    def _note(self, fault: str, path: str, level: Literal["error", "warning"], text: str) -> None:
        self.findings.setdefault((fault, path), Finding(level, text))

    def _when(self) -> str:
        return f"at {f'step {self._step}' if self._step else 'the reset'} of episode {self._episode}"


def _entry(path: str, value: np.ndarray, wrong: np.ndarray) -> str:
    index = tuple(np.argwhere(wrong)[0].tolist())
    return f"{path}{list(index) if index else ''} is {value[index]!s}"


def _checksum(obs: Obs, step: Step | None = None) -> int:
    arrays = (*obs.values(), *(step[1:4] if step else ()))
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def _play(batch: SyncBatch, episodes: list[Played], steps: int, seed: int) -> None:
    actions, rng, key = Actions(batch.envs[0].action_space), stream(seed, "actions"), derive(seed, "episodes")
    deadline = time.monotonic() + LONGEST_PLAY
    for _ in range(steps):
        if not episodes or episodes[-1].ended:
            episodes.append(episode := Played(episode_seeds(key, 0, len(episodes)).item()))
            obs = batch.reset_one(episode.seed)
            episode.checksums.append(_checksum(obs))
        action = random_actions(actions, obs, rng)
        step = batch.step(action)
        obs, episode.ended = step.obs, bool(step.ended[0])
        episode.actions.append(action)
        episode.rewards.append(float(step.reward[0]))
        episode.checksums.append(_checksum(obs, step))
        if time.monotonic() > deadline:
            break


def _replay(task: Task, episodes: list[Played]) -> str | None:
    """Play the episodes again on a new environment, and say where they first differ."""
    with closing(SyncBatch(task.recipe, 1, task.name)) as batch:
        for episode in episodes:
            for number, expected in enumerate(episode.checksums):
                step = batch.step(episode.actions[number - 1]) if number else None
                obs = step.obs if step else batch.reset_one(episode.seed)
                if _checksum(obs, step) != expected:
                    return f"step {number}" if number else "the reset"
    return None


def _seeding(task: Task, episodes: list[Played]) -> list[Finding]:
    if where := _replay(task, episodes):
        cure = "Call super().reset(seed=seed), and draw all randomness from self.np_random."
        cure = "Draw all randomness from a generator that reset() makes from its seed." if task.roster else cure
        cause = f"Seeding does not repeat: the same seed and actions gave a different result at {where}. {cure}"
    elif len(episodes) > 2 and (where := _replay(task, episodes[-2:])):
        cause = (
            f"An episode depends on those before it: played without them, it differed at {where}. Have reset() "
            "clear whatever is carried over, unless that is meant."
        )
    else:
        return []
    return [Finding("warning", f"{cause} Until then, a resumed run will differ from an unbroken one.")]


def _sharing(task: Task) -> list[Finding]:
    try:
        interfere = copies_interfere(task.recipe, task.name)
    except TropismError as error:
        return [Finding("warning", f"Two copies could not be played side by side, as training plays them. {error}")]
    return [Finding("error", complaint(task.name))] if interfere else []


def _endings(task: Task, episodes: list[Played]) -> Iterator[Finding]:
    if task.max_episode_steps is None and not episodes[0].ended:
        yield Finding(
            "warning",
            f"No episode ended in {len(episodes[0].actions):,} steps, and there is no time limit. If episodes never "
            "end, training reports no return and evaluation is slow: set max_episode_steps.",
        )


def _scales(task: Task, watched: _Watched, episodes: list[Played]) -> Iterator[Finding]:
    """The normalisers make the units of observations and rewards irrelevant, and the second is on by default."""
    for path, largest in watched.largest.items():
        is_box = isinstance(watched.observations.leaves[path], Box)
        if is_box and largest > _HUGE_OBSERVATION and not task.settings.normalize_obs:
            text = f"{path} has an extreme scale: it reaches {largest:.3g}."
            yield Finding("warning", f"{text} Rescale it to about 1, or leave normalize_obs on.")
    if not any(reward for episode in episodes for reward in episode.rewards):
        yield Finding("warning", "Random play was never rewarded. If rewards are that rare, try curiosity=icm.")
    actions = Actions(task.action_space)
    if actions.scale.max(initial=0) > _HUGE_ACTION:
        yield Finding(
            "warning",
            f"Actions have an extreme scale: a new policy explores the whole of {task.action_space}. "
            "Give the bounds that matter, or infinite ones.",
        )


def _unfit(actions: Actions) -> dict[str, str]:
    unfit = {} if actions.bounded.all() else {"sac": "it needs finite action bounds"}
    if actions.choices:
        unfit["sac"] = "it needs continuous actions"
    return unfit | ({"dqn": "it needs discrete actions"} if actions.dimensions else {})


def _ask_gymnasium(task: Task, masked: bool) -> list[Finding]:
    with closing(task.make()) as env, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        complaints = []
        try:
            check_env(_WithoutNaN(_Legal(env) if masked else env), skip_render_check=True, skip_close_check=True)
        except Exception as error:
            complaints.append(str(error) or repr(error))
    complaints += [re.sub(r"\x1b\[\d+m|WARN: ", "", str(w.message)) for w in caught if "WARN: " in str(w.message)]
    news = [text for text in dict.fromkeys(complaints) if not _NO_NEWS.search(text)]
    return [Finding("warning", f"Gymnasium's checker says: {text}") for text in news]


class _WithoutNaN(gym.Wrapper):
    """NaN in `info` may mean that there is no value. Gymnasium's checker would find it unequal to itself."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._cleaned(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self._cleaned(*self.env.step(action))

    def _cleaned(self, *result: Any) -> Any:
        floats = {key: value for key, value in result[-1].items() if isinstance(value, float | np.ndarray)}
        return *result[:-1], result[-1] | {key: np.nan_to_num(value) for key, value in floats.items()}


class _Legal(gym.Wrapper):
    """Takes a legal action in place of the one given, because Gymnasium's checker knows nothing of masks."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        obs, self._info = self.env.reset(seed=seed, options=options)
        return obs, self._info

    def step(self, action: Any) -> Any:
        actions = Actions(self.action_space)
        if (mask := mask_in(self._info, nested=False)) is not None and not actions.continuous:
            action = random_actions(actions, {MASK: actions.mask(mask)[None]}, stream(0))[0]
            action = actions.member(action) if actions.nested else action
        *rest, self._info = self.env.step(action)
        return *rest, self._info
