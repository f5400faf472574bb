"""The factors of the conformance sweep, what is known of each pair of values, and the cases that cover the pairs."""

import random
from collections import defaultdict
from functools import cache
from itertools import combinations, product

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tropism.learners.registry import LEARNERS

OBSERVATIONS = {
    "Box": Box(-5, 9, (2, 2), np.float64),
    "Discrete": Discrete(5, start=-2),
    "MultiDiscrete": MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-1, 5]]),
    "MultiBinary": MultiBinary((2, 2)),
    "nested": Dict(a=Box(0, 1, ()), b=Tuple([Discrete(3), Dict(c=Box(0, 255, (8, 8, 1), np.uint8))])),
    "image": Box(0, 255, (3, 12, 12), np.uint8),
}
ACTIONS = {
    "Box": Box(np.array([[-1, 0], [2, -9]]), np.array([[3, 1], [5, -8]]), dtype=np.float64),
    "unbounded Box": Box(-np.inf, np.inf, ()),
    "Discrete": Discrete(3, start=4),
    "masked Discrete": Discrete(7, start=-1),
    "MultiDiscrete": MultiDiscrete([[2, 3], [3, 2]], start=[[0, 1], [-2, 0]]),
    "MultiBinary": MultiBinary(3),
    "mixed Dict": Dict(move=Box(-2, 0, (2,)), use=Tuple([Discrete(3, start=1), MultiBinary(2)])),
}
PLAYERS = [algo for algo in LEARNERS if algo != "bc"]  # it steps no environment, and has its own tests
FACTORS = {
    "learner": PLAYERS,
    "core": ["none", "rnn", "gru", "lstm"],
    "observations": list(OBSERVATIONS),
    "actions": list(ACTIONS),
    "curiosity": ["none", "icm", "rnd", "e3b"],
    "backend": ["sync", "process", "vector", "native", "envpool", "ale"],
    "fused": ["true", "false"],
}

OWN_TASKS = {  # backends that step only their own environments: (observations, actions): id
    "native": {("Box", "Discrete"): "CartPole-v1", ("Box", "Box"): "Pendulum-v1"},
    "envpool": {("Box", "Discrete"): "CartPole-v1", ("Box", "Box"): "Pendulum-v1"},
    "ale": {("image", "Discrete"): "ALE/Pong-v5"},
}
INEXACT = {
    *((("learner", learner), ("backend", "envpool")) for learner in PLAYERS),
    *((("learner", learner), ("backend", "vector")) for learner in ("ppo", "a2c", "sac", "dqn")),
}
"""Pairs with which a run resumes from fresh episodes, and warns that it does."""


def _refusals(learners, factor, values, reason, message):
    return {(("learner", learner), (factor, value)): (reason, message) for learner, value in product(learners, values)}


_DISCRETE = [name for name, space in ACTIONS.items() if not isinstance(space, Box)]
REFUSED = {  # pair: (the reason for the manual, a pattern that the error must match)
    **_refusals(["sac"], "actions", ["unbounded Box"], "a squashed policy needs finite bounds", "bound"),
    **_refusals(["sac"], "actions", _DISCRETE, "it needs continuous actions", "needs continuous"),
    **_refusals(
        ["dqn"], "actions", ["Box", "unbounded Box", "mixed Dict"], "it needs discrete actions", "needs discrete"
    ),
    **_refusals(
        ["sac", "dqn"], "curiosity", ["e3b"], "a replayed step has no episode so far to be scored in", "episode so far"
    ),
}


def pairs(case):
    return set(combinations(case.items(), 2))


def exists(case):
    return (case["observations"], case["actions"]) in OWN_TASKS.get(
        case["backend"], [(case["observations"], case["actions"])]
    )


@cache
def _candidates():
    every = (dict(zip(FACTORS, values)) for values in product(*FACTORS.values()))
    return [case for case in every if exists(case)]


@cache
def working():
    """Cases that between them hold every pair of values that can be trained, chosen greedily."""
    allowed = [case for case in _candidates() if not pairs(case) & REFUSED.keys()]
    random.Random(0).shuffle(allowed)
    allowed.sort(key=lambda case: case["backend"] == "process")  # ties go to the first, and workers start slowly
    bits = defaultdict(lambda: 1 << len(bits))  # sets of pairs as integers, for speed
    offers = [sum(bits[pair] for pair in combinations(case.items(), 2)) for case in allowed]
    missing, chosen = (1 << len(bits)) - 1, []
    while missing:
        gains = [(offer & missing).bit_count() for offer in offers]
        best = gains.index(max(gains))
        chosen.append(allowed[best])
        missing &= ~offers[best]
    return chosen


def refused():
    """For each refused pair, a case that has nothing else wrong with it."""
    return {pair: next(case for case in _candidates() if pairs(case) & REFUSED.keys() == {pair}) for pair in REFUSED}
