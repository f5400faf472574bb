"""Changes to rewards that leave the best policy as it is, and keep their differences large enough to learn.

A critic's precision is a share of its largest value. A constant that is added to every reward uses it up, and so does a
crash that costs a million where other steps pay 1.
"""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from tropism.maths.arrays import as_array, where
from tropism.rollout import Episodes, Rollout

_FAR_FROM_ZERO, _FEWEST_REWARDS = 10.0, 32  # deviations; and how many rewards it takes to know
_RECENT_REWARDS = 1000
_VARIES = -1
_GAP = 5  # powers of two with no reward in them, between a catastrophe and the rest
_BY_CHANCE = 8  # catastrophes: the gaps between so few say little
_ORDINARY_SHARE = 0.05  # of the rewards that are not zero, at the least
_OUTWEIGHS = 2.0  # times any ordinary return
_REVIEWS = 20  # of a catastrophe's weight, in a run
_MEMORY, _RARE_MEMORY = 0.7, 0.9  # of a crash's spread of advantages, from one rollout to the next
_EXPONENTS = 256  # that are told apart, around 2 ** 0


@dataclass
class Centring:
    """Subtracts the mean of rewards that lie far from zero, as long as no action can change an episode's length."""

    offset: float = 0.0
    length: int = 0  # of every episode so far, or `_VARIES`
    terminates: bool = False
    origin: float = 0.0  # the first reward. The sums are of differences from it
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def update(self, rewards: np.ndarray, lengths: list[int], terminated: bool, follows: bool = False) -> None:
        """If it `follows`, the offset is taken afresh whenever a better policy's rewards lie as far from it."""
        self.terminates |= terminated
        if lengths:
            self.length = lengths[0] if {*lengths} == {self.length or lengths[0]} else _VARIES
        if self.terminates and self.length == _VARIES:
            self.offset = 0.0
        elif (follows or not self.offset) and len(rewards):
            self.origin = self.origin if self.count else float(rewards[0])
            differences = rewards - self.origin
            self.count, self.total = self.count + len(rewards), self.total + float(differences.sum())
            self.squares += float(differences @ differences)
            shift = self.total / self.count
            mean, spread = self.origin + shift, max(self.squares / self.count - shift**2, 0) ** 0.5
            is_known = self.count >= (_RECENT_REWARDS if self.offset else _FEWEST_REWARDS)
            if is_known and 3e-7 * abs(mean) < spread < abs(mean - self.offset) / _FAR_FROM_ZERO:
                self.offset = mean
            if is_known and self.offset and follows:
                self.count, self.total, self.squares = 0, 0.0, 0.0


def _by_exponent(sizes: Any) -> tuple[np.ndarray, np.ndarray]:
    """How many of some positive numbers have each exponent, and their sum."""
    mantissa_and_exponent: Any = np.frexp(sizes) if isinstance(sizes, np.ndarray) else sizes.frexp()
    exponents = (mantissa_and_exponent[1] + _EXPONENTS // 2).clip(0, _EXPONENTS - 1)
    if isinstance(sizes, np.ndarray):
        return np.bincount(exponents, minlength=_EXPONENTS), np.bincount(exponents, sizes, _EXPONENTS)
    counts = exponents.bincount(minlength=_EXPONENTS)  # with weights, a GPU would add in no fixed order
    used, sums = counts.nonzero(), np.zeros(_EXPONENTS)
    sums[as_array(used[:, 0])] = as_array(sizes.where(exponents == used, 0.0).sum(1))
    return as_array(counts), sums


@dataclass
class Catastrophes:
    """Scales down costs that are far larger than all other rewards, until they just outweigh any ordinary return.

    A policy that is best under the smaller cost, and never pays it, is best under the true one too. So the cost
    doubles, up to its true size, whenever the policy goes on paying it. A rare one also outweighs what is earned
    between two payments.
    """

    boundary: float = math.inf  # a cost above this is one
    factor: float = 1.0
    doublings: int = 0
    paid: tuple[float, int] = (math.inf, 0)  # how often: between the last two reviews, and since
    reviews: int = 0
    counts: np.ndarray = field(default_factory=lambda: np.zeros(_EXPONENTS))  # of rewards, by their size's exponent
    sums: np.ndarray = field(default_factory=lambda: np.zeros(_EXPONENTS))  # of their sizes
    largest_gain: float = 0.0
    steps: int = 0
    spread: float = 0.0  # of recent advantages
    rarity: float = math.inf  # steps for each payment, when they were most frequent

    def update(self, rewards: np.ndarray, chosen: np.ndarray, gamma: float, progress: float) -> None:
        """`chosen` marks the steps whose actions were the policy's own choice, and no exploration."""
        counts, sums = _by_exponent(abs(rewards[rewards != 0]))
        self.counts, self.sums, self.steps = self.counts + counts, self.sums + sums, self.steps + len(rewards)
        self.largest_gain = max(self.largest_gain, float(rewards.max()) if len(rewards) else 0.0)
        self.boundary, self.factor = math.inf, 1.0
        self.spread *= _RARE_MEMORY if self.are_rare_in(len(rewards)) else _MEMORY
        used = self.counts.nonzero()[0]
        if not len(gaps := (used[1:] - used[:-1] > _GAP).nonzero()[0]):
            return
        below, above = used[gaps[-1]], used[gaps[-1] + 1]
        boundary, ordinary = 2.0 ** (below - _EXPONENTS // 2), slice(below + 1)
        if self.largest_gain > boundary or self.counts[ordinary].sum() < _ORDINARY_SHARE * self.counts.sum():
            return
        largest, least_cost = (self.sums[k] / self.counts[k] for k in (below, above))
        mean = self.sums[ordinary].sum() / (self.steps - self.counts[above:].sum())
        enough = _OUTWEIGHS * max(largest, mean / max(1 - gamma, 1e-3))
        self._review(int((chosen & (rewards < -boundary)).sum()), progress)
        seen = self.counts[above:].sum()
        self.rarity = min(self.rarity if seen > _BY_CHANCE else math.inf, self.steps / seen)
        cost = max(enough, _OUTWEIGHS * largest * self.rarity) * 2.0**self.doublings
        self.boundary, self.factor = boundary, float(min(cost / least_cost, 1))

    def are_rare_in(self, steps: int) -> bool:
        """Whether so many steps had fewer than two, even when they were most frequent."""
        return self.rarity > steps / 2

    def weight_of(self, advantages: np.ndarray) -> float:
        """For a rollout's standardised advantages. One in which nothing crashed must not count as much as a crash."""
        if self.boundary == math.inf or not len(advantages):
            return 1.0
        self.spread = max(own := float(((advantages - advantages.mean()) ** 2).mean() ** 0.5), self.spread)
        return own / self.spread if own else 1.0

    def _review(self, paid: int, progress: float) -> None:
        before, since = self.paid[0], self.paid[1] + paid
        self.paid = before, since
        if int(progress * _REVIEWS) > self.reviews:
            self.doublings += since >= max(0.8 * before, 2)
            self.paid, self.reviews = (since, 0), int(progress * _REVIEWS)


class Conditioner:
    """Call it on rewards. `update` it with fresh ones first."""

    def __init__(self, gamma: float, on_policy: bool = False) -> None:
        """A replay keeps old rewards, so only `on_policy` can the offset follow the present ones."""
        self._on_policy = on_policy
        self.gamma, self.centring, self.catastrophes = gamma, Centring(), Catastrophes()

    def update(
        self, rewards: np.ndarray, chosen: np.ndarray, lengths: list[int], terminated: bool, progress: float
    ) -> bool:
        """Gives whether rewards now have another size altogether, so that any scale must be measured afresh.

        `lengths` are those of the episodes that ended, `terminated` is whether any did so before a time limit, and
        `progress` goes from 0 to 1 over the run.
        """
        offset, factor = self.centring.offset, self.catastrophes.factor
        self.centring.update(rewards, lengths, terminated, follows=self._on_policy)
        self.catastrophes.update(rewards, chosen, self.gamma, progress)
        return offset != self.centring.offset or self.catastrophes.factor < factor / 4

    def observe(self, rollout: Rollout, progress: float) -> bool:
        """`update`, with a rollout's rewards."""
        live, lengths = rollout.counted, Episodes.of(rollout.episodes).lengths
        chosen = rollout.live if rollout.explored is None else ~rollout.explored
        terminated = bool(rollout.ends.terminated.any())
        return self.update(rollout.rewards[live].ravel(), chosen[live].ravel(), lengths, terminated, progress)

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        if self.catastrophes.factor < 1:
            rewards = where(rewards < -self.catastrophes.boundary, rewards * self.catastrophes.factor, rewards)
        return rewards - np.float64(self.centring.offset) if self.centring.offset else rewards

    @property
    def worth_depends_on_age(self) -> bool:
        centring = self.centring
        return bool(centring.offset) and centring.length > 1 and (centring.terminates or self.gamma == 1)

    def offset_worth(self, age: float = 0.0) -> float:
        """What centring has taken from the value of a step that comes `age` steps into its episode."""
        centring, gamma = self.centring, self.gamma
        steps = centring.length - age if centring.terminates or gamma == 1 else math.inf
        return centring.offset and centring.offset * (steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma))

    def state(self) -> dict[str, Any]:
        return {"centring": asdict(self.centring), "catastrophes": asdict(self.catastrophes)}

    def restore(self, state: dict[str, Any]) -> None:
        self.centring, self.catastrophes = Centring(**state["centring"]), Catastrophes(**state["catastrophes"])
