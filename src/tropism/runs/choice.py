"""The rules by which `auto` chooses. They see what a task is, and never what it is called."""

from collections.abc import Iterator
from statistics import fmean, pvariance
from typing import Any, NamedTuple

from tropism.runs.defaults import Traits, off_policy_step_seconds
from tropism.runs.survey import Survey

_PLENTY = 1_500_000  # steps, in which PPO catches up with learners that would take far longer over them
_PLENTY_IF_CHEAP = 100_000  # the same for a table of states, or for images
_COMPILED_STEPS, _COMPILED_SECONDS = 500_000, 5e-6  # the budget of a task whose step takes no longer than this
_SMALL_STEPS, _LARGE_STEPS, _FEWEST_STEPS, _LONGEST = 100_000, 300_000, 2_000, 1800.0  # seconds, of an unasked budget
_PPO_SECONDS = 1e-5  # for a step
_MANY_TIMES = 20  # as many steps as another learner gets in the same time
_EXPLORING_STEPS = 100_000  # that curiosity needs at the least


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
    first = _learner(task, seen, steps, seconds)
    steps = steps or int((seconds or 0) / (seen.step_seconds + _PPO_SECONDS))
    remembering = Candidate(first.algo, {"core": "gru"}, "a memory may be what it lacks")
    curious = Candidate("ppo", {"curiosity": "e3b"}, "the reward is too rare to be found by chance")
    is_hidden = seen.reward_is_rare and not seen.found_reward and not task.has_goals

    if seen.past_predicts:
        yield [remembering._replace(why=f"{first.why}, and the past predicts what the present does not")]
        yield [first]
        return
    if is_hidden and steps >= _EXPLORING_STEPS and not task.continuous:
        yield [curious]
    if seen.is_ambiguous and not seconds:
        yield [first, remembering._replace(why="one observation and action had different rewards")]
    else:
        yield [first]
    if seen.reward_is_rare and not task.has_goals:
        yield [curious]
    yield [remembering]


def _learner(task: Traits, seen: Survey, steps: int | None, seconds: float | None) -> Candidate:
    if not task.continuous and not task.discrete:
        return Candidate("ppo", {}, "only it takes actions of both kinds")
    algo, settings = "sac" if task.continuous else "dqn", dict[str, Any]()
    if task.has_goals:
        return Candidate(algo, settings, "the observation holds a goal, from which it learns in hindsight")
    if seconds:
        by_ppo = seconds / (seen.step_seconds + _PPO_SECONDS)
        if by_ppo >= _MANY_TIMES * seconds / (seen.step_seconds + off_policy_step_seconds(task)):
            return Candidate("ppo", {}, f"it can take {_MANY_TIMES} times the steps of {algo} in that time")
        steps = min(steps or int(by_ppo), _PLENTY - 1)
    is_cheap = task.tabular or task.images
    plenty = _PLENTY_IF_CHEAP if is_cheap else _COMPILED_STEPS if seen.step_seconds <= _COMPILED_SECONDS else _PLENTY
    if steps and steps >= plenty and not (task.continuous and seen.reward_is_rare):
        return Candidate("ppo", {}, "there are steps enough, and it needs the least time")
    if task.continuous and seen.reward_is_rare:  # fresh noise at each step averages out, and goes nowhere
        settings["hold_noise"] = True
    return Candidate(algo, settings, "it needs the fewest steps")


def is_learning(returns: list[float], seen: Survey) -> bool:
    """Whether a trial's latest episodes beat random play, and doing nothing. With too few to tell, it goes on."""
    if len(returns) < 3 or not seen.returns:
        return True
    if seen.idle_return is not None:
        return max(returns) > seen.idle_return + 0.01 * abs(seen.idle_return - fmean(seen.returns))
    if seen.reward_is_rare and max(returns) > max(seen.returns):
        return True
    error = (pvariance(returns) / len(returns) + pvariance(seen.returns) / len(seen.returns)) ** 0.5
    return fmean(returns) - fmean(seen.returns) > error
