"""A program that runs the boat's kernel in Numba's CUDA simulator, and compares each step with the CPU's."""

import numpy as np
from numba import cuda

from tests.gpu.boat import Boat
from tropism.envs.backends.compiled import NativeBatch, units_of
from tropism.gpu.generator import Generator
from tropism.gpu.kernel import source
from tropism.gpu.stepper import Envs, Now, Steps
from tropism.kernels.acting import Head
from tropism.seeding import episode_seeds

T, B, LIMIT, KEY = 8, 3, 5, 7

one, rng = Boat()._batch, np.random.default_rng(0)
batch, actions = NativeBatch(one.program, one.params, "Boat", B, LIMIT), one.definition.actions
first, arrays = batch.reset(np.arange(B), np.arange(B)), batch.env_arrays
begun, before, after = np.ones(B, np.int64), (T + 1, B), (T, B)
carried = arrays.states.copy(), arrays.generators.copy(), arrays.elapsed.copy(), begun.copy(), *np.zeros((2, B))
envs = Envs(*carried, np.zeros(B, np.int64), np.full(B, -1), np.ones((3, 3)), np.array([4.0, 10.0]))
now = Now(np.zeros((B, 3)), first["action_mask"], *map(np.zeros, [B, (B, 2), B, (B, 3)]))
shapes = [(*before, 3), (*before, 5), before, (*before, 2), before, after, after, after, (*after, 3), (*after, 5)]
out = Steps(*map(np.zeros, [*shapes, after, after]))
out, noise = out._replace(legal=out.legal.astype(bool)), rng.random((T, B, 2))

head = Head(actions.edges, np.zeros(0, np.float32), (-10.0, 2.0), False)
helpers = {"params_at": lambda _: batch.params.as_tuple(), "generator_at": Generator, "carray": lambda x, *_: x}
kernel = cuda.jit(source(batch, head, units_of(actions), **helpers))
for t in range(T):
    kernel[1, B + 1](KEY, LIMIT, 0, rng.normal(size=(B, 5)), noise, envs, now, out)
    assert np.allclose(now.normalized, out.obs[t + 1] - 1)
    step = batch.step(out.last_action[t + 1])
    seen, ended = next(iter(step.obs.values())), np.flatnonzero(step.ended)
    assert np.allclose(out.last_reward[t + 1], step.reward)
    assert np.array_equal(out.starts[t + 1], step.ended)
    assert np.allclose(np.where(step.ended[:, None], out.final_obs[t], out.obs[t + 1]), seen)
    batch.reset(ended, episode_seeds(KEY, ended, begun[ended]))
    begun[ended] += 1
    assert np.allclose(envs.states, arrays.states)
    assert np.array_equal(envs.generators, arrays.generators)
assert begun.min() > 1
assert not envs.faults.any()
