"""Evolution written in JAX: an episode on gymnax's Acrobot, vmapped over members, with a generation compiled whole."""

from collections.abc import Iterator

import gymnax
import jax
import optax
from flax import linen as nn
from jax import numpy as jnp
from jax.flatten_util import ravel_pytree

from benchmarks.speed.workloads import ES


def es(work: ES, chunk: int | None = None) -> Iterator[int]:
    """With `chunk`, only so many members are vmapped at a time, and their weights stay in the processor's cache."""
    env, rules = gymnax.make(work.env)
    layers = []
    for size in work.hidden:
        layers += [nn.Dense(size, kernel_init=nn.initializers.orthogonal(2**0.5)), nn.LayerNorm(), nn.relu]
    network = nn.Sequential([*layers, nn.Dense(work.sizes[-1], kernel_init=nn.initializers.orthogonal(0.01))])
    key = jax.random.key(0)
    mean, unravel = ravel_pytree(network.init(key, jnp.zeros(work.sizes[0])))
    adam, pairs = optax.adam(work.lr), work.population // 2

    def episode(member):
        weights, key = unravel(member[0]), member[1]

        def step(carry):
            _, obs, state, total, steps = carry
            action = jax.random.categorical(jax.random.fold_in(key, steps), network.apply(weights, obs))
            obs, state, reward, done, _ = env.step_env(key, state, action, rules)  # `step` would also work out a reset
            return done, obs, state, total + reward, steps + 1

        return jax.lax.while_loop(lambda carry: ~carry[0], step, (False, *env.reset(key, rules), 0.0, 0))[3:]

    @jax.jit
    def generation(mean, moments, key):
        key, noise_key, episode_key = jax.random.split(key, 3)
        noise = jax.random.normal(noise_key, (pairs, mean.size))
        members = mean + work.sigma * jnp.concatenate([noise, -noise])
        keys = jnp.tile(jax.random.split(episode_key, pairs), 2)
        returns, steps = jax.lax.map(episode, (members, keys), batch_size=chunk or work.population)
        ranks = returns.argsort().argsort() / (work.population - 1) - 0.5
        change, moments = adam.update((ranks[pairs:] - ranks[:pairs]) @ noise / (work.population * work.sigma), moments)
        return (mean + change, moments, key), steps.sum()

    state = mean, adam.init(mean), key
    compiled = generation.lower(*state).compile()
    yield 0
    while True:
        state, steps = jax.block_until_ready(compiled(*state))
        yield int(steps)
