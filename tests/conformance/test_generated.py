"""Spaces and patterns of endings that nobody wrote down."""

import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tropism as tp
from tests.conformance import tiny
from tests.conformance.puzzle import DIAL, Puzzle

quick = settings(
    max_examples=12 if "--long" in sys.argv else 5,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
starts = st.integers(-3, 3)
boxes = st.builds(
    lambda low, width, shape, dtype: Box(low, low + width, shape, dtype),
    starts,
    st.integers(1, 50),
    shapes,
    st.sampled_from([np.float16, np.float32, np.float64, np.int16]),
)
choices = st.one_of(
    st.builds(Discrete, st.integers(1, 4), start=starts),
    st.builds(
        lambda shape, n, start: MultiDiscrete(np.full(shape, n), start=np.full(shape, start)),
        shapes.filter(len),
        st.integers(1, 3),
        starts,
    ),
    st.builds(MultiBinary, st.integers(1, 3) | shapes.filter(len)),
)
leaves = boxes | choices
nested = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from(["obs", "0", "a b", "x.y", "mask", "é"]), inner, min_size=1, max_size=3).map(
            Dict
        )
    ),
    max_leaves=5,
)
flags = st.sampled_from([(True, False), (False, True), (True, True)])
endings = st.lists(st.builds(lambda length, both: (length, *both), st.integers(1, 12), flags), min_size=1, max_size=4)
cores = st.sampled_from(["none", "gru"])


@pytest.mark.parametrize("algo", tiny.SETTINGS)
@given(observations=nested, core=cores, data=st.data())
@quick
def test_any_spaces_train_and_load_to_the_same_actions(algo, observations, core, data):
    actions = data.draw({"sac": boxes, "dqn": choices}.get(algo, leaves))
    env = partial(Puzzle, observations, actions)
    with TemporaryDirectory() as folder:
        run = tiny.train(algo, env, core=core, steps=24, out=folder)
        loaded = tp.load(folder)
    assert (loaded.observation_space, loaded.action_space) == (observations, actions)
    np.testing.assert_array_equal(tiny.play(loaded, env()), tiny.play(run.policy, env()))


class Audited(Puzzle):
    """Pays 1 a step, and notes each step and each ending in a ledger that all its copies share."""

    def __init__(self, algo, ledger, endings):
        super().__init__(actions=MultiBinary(1) if algo == "dqn" else DIAL, endings=endings)
        self.ledger = ledger

    def reward(self, action):
        self.ledger.append(self.time == self.ending[0])
        return 1.0 if self.time > 1 else 1.0 + float(action[0]) * 1e-6


@pytest.mark.parametrize("algo", tiny.SETTINGS)
@given(endings=endings, core=cores, pause=st.integers(1, 3))
@quick
def test_any_endings_are_counted_rightly_and_resume_exactly(algo, endings, core, pause):
    ledger = []
    with TemporaryDirectory() as folder:
        whole, broken = Path(folder, "whole"), Path(folder, "broken")
        run = tiny.start(algo, lambda: Audited(algo, ledger, endings), core=core, out=whole)
        reports = [report for _, report in zip(range(pause), run)]
        shutil.copytree(whole, broken)
        metrics = [*reports, *run][-1].metrics
        assert (run.steps, metrics["episodes"]) == (len(ledger), sum(ledger))
        assert metrics["return"] == pytest.approx(metrics["length"], abs=1e-5)
        tp.resume(broken, env=lambda: Audited(algo, [], endings))
        assert tiny.differences(tiny.learned(whole), tiny.learned(broken)) == []
