"""Tiny environments whose right answers are known, and a way to build a learner without a run."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from tropism.capture import capture
from tropism.capture.trees import mapped
from tropism.envs.task import Task
from tropism.learners.off_policy.minibatches import sequences, transitions
from tropism.learners.on_policy.update import read
from tropism.learners.ppo import ClippedSurrogate
from tropism.learners.protocol import Context, Supplies
from tropism.learners.registry import find_learner
from tropism.nets.batch_norm import BatchNorm
from tropism.policy import Policy


class Probe(gym.Env):
    """Observations come from `observe(t)`, rewards from `pay(t, action)`, and it ends at step `length`."""

    def __init__(self, length=1, action_space=None, observation_space=None, ending="terminated", masks=False):
        self.length, self.ending, self.masks = length, ending, masks
        self.action_space = Discrete(2) if action_space is None else action_space
        self.observation_space = observation_space or Box(-np.inf, np.inf, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(0), self.info()

    def step(self, action):
        assert self.action_space.contains(action)
        reward = self.pay(self.t, action)
        self.t += 1
        over = self.t >= self.length
        flags = over and self.ending != "truncated", over and self.ending != "terminated"
        return self.observe(self.t), reward, *flags, self.info()

    def observe(self, t):
        return np.zeros(2, np.float32)

    def pay(self, t, action):
        return 1.0

    def info(self):
        return {}


class Counter(Probe):
    """Shows its step number and a tag drawn for the episode, and pays the step number."""

    def observe(self, t):
        if t == 0:
            self.tag = self.np_random.integers(1000, 1_000_000)
        return np.array([t, self.tag], np.float32)

    def pay(self, t, action):
        return float(t)


class Noise(Probe):
    """Random observations, rewards, masks and episode lengths, with both kinds of ending."""

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        result = super().reset(seed=seed)
        self.length, self.ending = self.np_random.integers(1, 8), self.np_random.choice(["terminated", "truncated"])
        return result

    def observe(self, t):
        return self.observation_space.sample()

    def pay(self, t, action):
        return 3 * self.np_random.normal()

    def info(self):
        if not self.masks:
            return {}
        groups = np.ravel(getattr(self.action_space, "nvec", getattr(self.action_space, "n", None)))
        return {
            "action_mask": np.concatenate(
                [self.np_random.permutation(n) < self.np_random.integers(1, n + 1) for n in groups]
            )
        }


def build(algo, env, seed=0, bonus=None, **settings):
    learner = find_learner(algo)
    settings = learner.Settings(**{"seed": seed, "threads": 1, "steps": 4000} | settings)  # too few for workers
    task = Task(env, settings)
    torch.manual_seed(seed)
    spaces = task.observation_space, task.action_space
    context = Context(settings, task, lambda **options: Policy(*spaces, settings, **options), Supplies(bonus))
    return learner(settings, context)


def shake(*modules, scale=0.3):
    """Move every weight, so that no test passes because something started at zero or one."""
    with torch.no_grad():
        for module in modules:
            for name, parameter in module.named_parameters():
                parameter += scale * torch.randn_like(parameter)
                if name.endswith(".var"):
                    parameter.abs_()


def take_gradients(*modules):
    """Without those of a BatchNorm's statistics, which must be zero."""
    norms = [part for module in modules for part in module.modules() if isinstance(part, BatchNorm)]
    idle = {statistic for norm in norms for statistic in (norm.mean, norm.var)}
    assert not any(p.grad.any() for p in idle)
    gradients = [p.grad.clone() for module in modules for p in module.parameters() if p not in idle]
    for module in modules:
        module.zero_grad(set_to_none=False)
    return gradients


def assert_same_gradients(actual, expected, tolerance=1e-4):
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected):
        assert wanted.norm() > 0
        assert (found - wanted).norm() <= tolerance * wanted.norm()


def assert_tape_is_autograd(gradient, *modules, tolerance=1e-4):
    """`gradient` adds to the modules' gradients, and gives some numbers. Running statistics are put back."""
    taped, before, found = capture(gradient), [deepcopy(module.state_dict()) for module in modules], []
    for function in taped, taped, gradient:
        for module, weights in zip(modules, before):
            module.load_state_dict(weights)
        report = torch.stack([*function()]).detach()
        found.append((report, take_gradients(*modules), [deepcopy(module.state_dict()) for module in modules]))
    assert taped.taped
    np.testing.assert_allclose(found[1][0], found[2][0], rtol=1e-4, atol=1e-6)
    assert_same_gradients(found[1][1], found[2][1], tolerance)
    torch.testing.assert_close(found[1][2], found[2][2])


def experience(learner, batch):
    """A minibatch as an off-policy loss gets it."""
    recurrent, preparer = learner.policy.recurrent, learner.loop.preparer
    stacked = sequences(batch, preparer, 0.0) if recurrent else transitions(batch, 1, preparer)
    return mapped(lambda field: torch.from_numpy(field[0]), np.ndarray, stacked)


def assert_ppos_tape_is_autograd(learner, targets, chosen):
    """Gives the report."""
    found = []
    for refusal in None, None, "it is not wanted":
        learner.update.captured.refusal = refusal
        found.append(
            (
                *read(learner.update(targets, [chosen], ClippedSurrogate(0.2), steps=False)),
                take_gradients(learner.policy, learner.critic),
            )
        )
        assert refusal or learner.update.captured.taped
    np.testing.assert_allclose(found[1][0], found[2][0], rtol=1e-4, atol=1e-6)
    assert_same_gradients(found[1][1], found[2][1])
    return found[1][0]
