"""Rejax, on gymnax. Its iterations run in one compiled loop, as in its own `train`, which adds only evaluation."""

from collections.abc import Iterator
from functools import partial

import jax
import rejax

from benchmarks.speed.workloads import PPO, SAC


def ppo(work: PPO) -> Iterator[int]:
    algorithm = rejax.PPO.create(
        env=work.env,
        agent_kwargs={"hidden_layer_sizes": work.hidden, "activation": "tanh"},
        num_envs=work.num_envs,
        num_steps=work.rollout_steps,
        num_minibatches=work.rollout_size // work.minibatch_size,
        num_epochs=work.epochs,
        learning_rate=work.lr,
        max_grad_norm=work.max_grad_norm,
        ent_coef=0.0,
    )
    return _train(algorithm, 65_536 // work.rollout_size or 8)


def sac(work: SAC) -> Iterator[int]:
    algorithm = rejax.SAC.create(
        env=work.env,
        hidden_layer_sizes=work.hidden,
        agent_kwargs={"activation": "relu"},
        num_envs=1,
        num_epochs=1,
        batch_size=work.minibatch_size,
        learning_rate=work.lr,
        fill_buffer=work.warmup_steps,
        buffer_size=work.replay_size,
    )
    return _train(algorithm, work.warmup_steps + 1)


def _train(algorithm, iterations: int) -> Iterator[int]:
    @partial(jax.jit, donate_argnums=0)
    def advance(state):
        return jax.lax.fori_loop(0, iterations, lambda _, state: algorithm.train_iteration(state), state)

    # With no weak types or shared buffers in the first state, the first call is the only one that compiles.
    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(0))
    state, counted = jax.tree.map(lambda leaf: jax.numpy.array(leaf, leaf.dtype), state), 0
    while True:
        state = jax.block_until_ready(advance(state))
        assert advance._cache_size() == 1, "compiling must stay out of the timed iterations"
        yield int(state.global_step) - counted
        counted = int(state.global_step)
