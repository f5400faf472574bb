"""The rules by which `auto` chooses. They see what a task is, and never what it is called."""

import math
from collections.abc import Iterator
from statistics import fmean, pvariance
from typing import Any, NamedTuple

from tropism.runs.defaults import Traits, off_policy_step_seconds
from tropism.runs.survey import Survey
from tropism.settings import MODULES

_PLENTY = 1_500_000  # steps, in which PPO catches up with learners that would take far longer over them
_PLENTY_IF_CHEAP = 100_000  # the same for a table of states, or for images
_COMPILED_STEPS, _COMPILED_SECONDS = 500_000, 5e-6  # the budget of a task whose step takes no longer than this
_SMALL_STEPS, _LARGE_STEPS, _FEWEST_STEPS, _LONGEST = 100_000, 300_000, 2_000, 1800.0  # seconds, of an unasked budget
_PPO_SECONDS = 1e-5  # for a step
_SEVERAL_TIMES, _MANY_TIMES = 4, 20  # as many steps as another learner gets in the same time
_EXPLORING_STEPS = 100_000  # that curiosity needs at the least
_FEWEST_UPDATES, _MOST_UPDATES_PER_STEP = 20_000, 4  # that SAC and DQN get from a small budget
_LARGEST_SIDE, _SHRUNK_SIDE, _FRAMES = 128, 84, 3  # of a picture, in pixels; and how many show its movement
_FAIR_TRIAL, _FAIR_IF_LARGE = 5_000, 25_000  # steps. Sooner, even a learner that will succeed scores as chance does
_FEWEST_EPISODES = 3  # by which a trial is judged


class Candidate(NamedTuple):
    algo: str
    settings: dict[str, Any]
    why: str

    @property
    def name(self) -> str:
        return " ".join([self.algo, *(f"{name}={value}" for name, value in self.settings.items())])


def budget(task: Traits, seen: Survey) -> tuple[int, str]:
    """The steps to train for, where the user has given no budget, and why."""
    if seen.step_seconds <= _COMPILED_SECONDS:
        return _COMPILED_STEPS, "its steps cost almost nothing"
    wanted = _SMALL_STEPS if task.is_small or task.symbolic else _LARGE_STEPS
    affordable = max(int(float(f"{_LONGEST / seen.step_seconds:.1g}")), _FEWEST_STEPS)
    if affordable < wanted:
        return affordable, "that is about half an hour of this simulator"
    return wanted, f"the task is {'small' if wanted == _SMALL_STEPS else 'large'}"


def candidates(task: Traits, seen: Survey, steps: int | None, seconds: float | None) -> Iterator[list[Candidate]]:
    """Rounds, best first. Those of one round are tried side by side, and a later round only if none of them learns."""
    screen = {"image_size": _SHRUNK_SIDE, "frame_stack": _FRAMES} if _photo_side(task) > _LARGEST_SIDE else {}
    for group in _rounds(task, seen, steps, seconds):  # a screen is too dear to be tried both still and moving
        yield [each._replace(settings=each.settings | screen) for each in group]


def _photo_side(task: Traits) -> int:
    """0 if the picture must stay as it is, because something of the user's was made for it."""
    made_for_it = {*MODULES, "init_from", "demonstrations"} & {*task.chosen, *task.objects}
    return 0 if made_for_it or task.sets else task.photo_side


def _rounds(task: Traits, seen: Survey, steps: int | None, seconds: float | None) -> Iterator[list[Candidate]]:
    first = _learner(task, seen, steps, seconds)
    steps = steps or int((seconds or 0) / (seen.step_seconds + _PPO_SECONDS))
    remembering = Candidate(first.algo, {"core": "gru"}, "a memory may be what it lacks")
    curious = Candidate("ppo", {"curiosity": "e3b"}, "the reward is too rare to be found by chance")
    needs_luck = seen.reward_is_rare and not (task.has_goals or task.sets)  # no bonus reads a set

    if seen.past_predicts and seen.is_whole:  # SAC on Pendulum with no velocity: -150 with a core, and -1,200 without
        yield [remembering._replace(why=f"{first.why}, and the past predicts what the present does not")]
        yield [first]
        return
    # DQN's optimism finds MountainCar's flag in 40k steps. SAC learns to stand still, where curiosity scores 93.
    if needs_luck and not seen.found_reward and (task.continuous or steps >= _EXPLORING_STEPS):
        yield [curious]
    if seen.past_predicts:  # Humanoid hides nothing, but eight sums of its observation do
        yield [first, remembering._replace(why="the past may predict what the present does not")]
    elif seen.is_ambiguous:
        yield [first, remembering._replace(why="one observation and action had different rewards")]
    elif 0 < _photo_side(task) <= _LARGEST_SIDE:  # paid to follow a dot's drift, DQN gets half with one frame
        yield [first, Candidate(first.algo, {"frame_stack": _FRAMES}, "one picture shows no movement")]
    elif seen.rewards_cancel:  # a discount then pays for a lunge. PPO on Swimmer: 50 at 0.99, and 360 at 0.999
        yield [first, Candidate("ppo", {"gamma": 0.999}, "rewards soon cancel, so only a long view shows progress")]
    elif seconds and first.algo != "ppo" and not task.has_goals and _speed_of_ppo(task, seen) >= _SEVERAL_TIMES:
        yield [first, Candidate("ppo", {}, f"it takes more steps than {first.algo} in that time")]
    else:
        yield [first]
    if needs_luck:
        yield [curious]
    yield [remembering]


def _learner(task: Traits, seen: Survey, steps: int | None, seconds: float | None) -> Candidate:
    if not task.continuous and not task.discrete:
        return Candidate("ppo", {}, "only it takes actions of both kinds")
    algo = "sac" if task.continuous else "dqn"
    if task.has_goals:
        return Candidate(algo, {}, "the observation holds a goal, from which it learns in hindsight")
    if seconds:
        if _speed_of_ppo(task, seen) >= _MANY_TIMES:
            return Candidate("ppo", {}, f"it can take {_MANY_TIMES} times the steps of {algo} in that time")
        steps = min(steps or int(seconds / (seen.step_seconds + _PPO_SECONDS)), _PLENTY - 1)
    is_cheap = task.tabular or task.images
    plenty = _PLENTY_IF_CHEAP if is_cheap else _COMPILED_STEPS if seen.step_seconds <= _COMPILED_SECONDS else _PLENTY
    if steps and steps >= plenty:
        return Candidate("ppo", {}, "there are steps enough, and it needs the least time")
    # SAC has all but solved Pendulum after 5,000 steps at 3 updates each, and not at 1.
    updates = min(_FEWEST_UPDATES // (steps or _FEWEST_UPDATES), _MOST_UPDATES_PER_STEP)
    settings = {"updates_per_step": updates} if updates > 2 and not task.images else {}
    return Candidate(algo, settings, "it needs the fewest steps")


def _speed_of_ppo(task: Traits, seen: Survey) -> float:
    """Its steps for each of SAC's or DQN's, in the same time."""
    return (seen.step_seconds + off_policy_step_seconds(task)) / (seen.step_seconds + _PPO_SECONDS)


def winner(returns: list[list[float]], steps: int, task: Traits, seen: Survey) -> int:
    """Of a round, by each trial's latest episodes. The first is the plainest, so luck is not enough to unseat it."""
    if min(map(len, returns)) < _FEWEST_EPISODES:
        return 0
    best = max(range(len(returns)), key=lambda k: fmean(returns[k]))
    is_clear = fmean(returns[best]) - fmean(returns[0]) > 2 * math.hypot(_error(returns[best]), _error(returns[0]))
    return best if is_clear or not is_learning(returns[0], steps, task, seen) else 0


def _error(returns: list[float]) -> float:
    """The standard error of their mean."""
    return math.sqrt(pvariance(returns) / len(returns))


def is_learning(returns: list[float], steps: int, task: Traits, seen: Survey) -> bool:
    """Whether a trial's latest episodes beat random play, and doing nothing. If it is too soon to tell, it goes on."""
    fair = _FAIR_TRIAL if task.is_small or task.symbolic else _FAIR_IF_LARGE
    if len(returns) < _FEWEST_EPISODES or steps < fair or not seen.returns:
        return True
    if seen.idle_return is not None:
        return max(returns) > score_to_beat(seen)
    if seen.reward_is_rare and max(returns) > max(seen.returns):
        return True
    return fmean(returns) - _error(returns) > score_to_beat(seen)


def score_to_beat(seen: Survey) -> float:
    """That of random play, with its standard error, or of doing nothing. Some episode must have ended."""
    mean = fmean(seen.returns)
    if seen.idle_return is not None:
        return seen.idle_return + 0.01 * abs(seen.idle_return - mean)
    return mean + _error(seen.returns)
