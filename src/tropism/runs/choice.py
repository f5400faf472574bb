"""The rules by which `auto` chooses. They see what a task is, and never what it is called."""

from collections.abc import Iterator
from itertools import islice
from statistics import fmean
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
_COSTLY, _QUIET = 3, -3  # times the cost of doing nothing; and SAC's entropy then, for each action dimension
_MOST_RIVALS = 2  # beside the first choice
_LONG_EPISODE = 100  # steps: as far as the usual discount looks
_RARE = "beyond steady costs, a reward is too rare to be found by chance"


class Candidate(NamedTuple):
    algo: str
    settings: dict[str, Any]
    why: str
    needs_margin: bool = True  # over the first of a race, so that luck does not win it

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
    needs_luck = seen.reward_is_rare and _can_be_curious(task)

    # SAC on Pendulum with no velocity: -150 with a core, and -1,200 without. A race needs episodes that end.
    if (seen.past_predicts and seen.is_whole) or (seen.past_predicts_reward and not seen.returns):
        yield [_remembering(first, f"{first.why}, and the past predicts what the present does not")]
        yield [first]
        return
    # DQN's optimism finds MountainCar's flag in 40k steps. SAC learns to stand still, where curiosity scores 93.
    if needs_luck and not seen.found_reward and (task.continuous or steps >= _EXPLORING_STEPS):
        yield [_curious(_RARE)]
    racers = [first, *islice(_rivals(first, task, seen, seconds), _MOST_RIVALS)]
    if seen.past_predicts_reward:  # the first of a race has the benefit of any doubt
        racers.insert(0, _remembering(first, "the past predicts rewards that the present does not"))
    elif seen.actions_change_nothing and not (seen.pays_at_the_end or seen.is_ambiguous):
        why = "an action seems to change nothing but its own reward"  # so later rewards are only noise
        racers.append(Candidate(first.algo, first.settings | {"gamma": 0.5}, why, needs_margin=False))
    yield racers
    if needs_luck:
        yield [_curious(_RARE)]
    # On a double integrator with no walls, SAC's values are swamped by the costs of its early drift, and PPO's are not.
    is_dense = not (seen.reward_is_rare or task.has_goals)
    other_kind = [Candidate("ppo", {}, f"{first.algo} did not learn")] if is_dense and first.algo != "ppo" else []
    remembering = [_remembering(first, "a memory may be what it lacks")] if seen.longest > 1 else []
    yield other_kind + (challengers(first, task, seen) or remembering)


def _rivals(first: Candidate, task: Traits, seen: Survey, seconds: float | None) -> Iterator[Candidate]:
    """For each doubt that random play has raised, what would do better if it is well founded."""
    if seen.past_predicts:  # Humanoid hides nothing, but eight sums of its observation do
        yield _remembering(first, "the past may predict what the present does not")
    elif seen.is_ambiguous and seen.longest > 1:
        yield _remembering(first, "one observation and action had different rewards")
    elif 0 < _photo_side(task) <= _LARGEST_SIDE:  # paid to follow a dot's drift, DQN gets half with one frame
        yield Candidate(first.algo, {"frame_stack": _FRAMES}, "one picture shows no movement")
    if seen.rewards_cancel:  # a discount then pays for a lunge. PPO on Swimmer: 50 at 0.99, and 360 at 0.999
        yield _far_sighted("rewards soon cancel, so only a long view shows progress")
    elif seen.pays_at_the_end:
        yield _far_sighted("much of the reward comes at the end of a long episode")
    if seconds and first.algo != "ppo" and not task.has_goals and _speed_of_ppo(task, seen) >= _SEVERAL_TIMES:
        yield Candidate("ppo", {}, f"it takes more steps than {first.algo} in the minutes given")


def challengers(first: Candidate, task: Traits, seen: Survey) -> list[Candidate]:
    """For a learner that gets no further, the usual causes. A large task would not show in time which one holds."""
    if task.images or not (task.is_small or task.symbolic or task.discrete):
        return []
    found = [_remembering(first, "a memory may be what it lacks")] if seen.longest > 1 else []
    found += [_curious("a small reward may hide a greater one")] if found and _can_be_curious(task) else []
    return found + ([_far_sighted("a reward may come long after its cause")] if seen.longest > _LONG_EPISODE else [])


def _remembering(first: Candidate, why: str) -> Candidate:
    return Candidate(first.algo, {"core": "gru"}, why)


def _curious(why: str) -> Candidate:
    return Candidate("ppo", {"curiosity": "e3b"}, why)


def _can_be_curious(task: Traits) -> bool:
    return not (task.has_goals or task.sets)  # no bonus reads a set


def _far_sighted(why: str) -> Candidate:
    return Candidate("ppo", {"gamma": 0.999}, why)


def _learner(task: Traits, seen: Survey, steps: int | None, seconds: float | None) -> Candidate:
    if not task.continuous and not task.discrete:
        return Candidate("ppo", {}, "only it takes actions of both kinds")
    if not task.is_bounded:
        return Candidate("ppo", {}, "sac needs bounds on the actions")
    algo = "sac" if task.continuous else "dqn"
    if task.has_goals:
        return Candidate(algo, {}, "the observation holds a goal, and ppo cannot learn in hindsight")
    if seconds:
        if _speed_of_ppo(task, seen) >= _MANY_TIMES:
            return Candidate("ppo", {}, f"it can take {_MANY_TIMES} times the steps of {algo} in the minutes given")
        steps = min(steps or int(seconds / (seen.step_seconds + _PPO_SECONDS)), _PLENTY - 1)
    is_cheap = task.tabular or task.images
    plenty = _PLENTY_IF_CHEAP if is_cheap else _COMPILED_STEPS if seen.step_seconds <= _COMPILED_SECONDS else _PLENTY
    if steps and steps >= plenty:
        return Candidate("ppo", {}, "there are steps enough, and it needs the least time")
    # SAC has all but solved Pendulum after 5,000 steps at 3 updates each, and not at 1.
    updates = min(_FEWEST_UPDATES // (steps or _FEWEST_UPDATES), _MOST_UPDATES_PER_STEP)
    settings: dict[str, Any] = {"updates_per_step": updates} if updates > 2 and not task.images else {}
    # Ordering 0 to 200 where 10 are sold, SAC scores -150 of 477, and about 300 with these. A mass that drifts off
    # gives outliers that swamp a batch's statistics: SAC scores -40 to -1,700 there, and -4 to -40 with these.
    if algo == "sac" and _noise_is_costly(seen):
        settings |= {"target_entropy": _QUIET * task.actions, "critic_batch_norm": False}
        return Candidate(algo, settings, "it needs the fewest steps, and noise costs far more than doing nothing")
    return Candidate(algo, settings, "it needs the fewest steps")


def _noise_is_costly(seen: Survey) -> bool:
    if seen.idle_return is None or seen.reward_is_rare or not seen.returns:
        return False
    return fmean(seen.returns) < -_COSTLY * abs(seen.idle_return)


def _speed_of_ppo(task: Traits, seen: Survey) -> float:
    """Its steps for each of SAC's or DQN's, in the same time."""
    return (seen.step_seconds + off_policy_step_seconds(task)) / (seen.step_seconds + _PPO_SECONDS)
