"""How far an exported policy's actions are from the live one's: `python -m benchmarks.export`.

Each policy is trained briefly, and then plays whole episodes. Three others see the same observations: the file with its
own state, the file given the live policy's state at each step, and the live policy's weights in float64.
"""

import copy
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime

import tropism as tp

ENV = "tropism/PendulumNoVel-v0"
EPISODES = 5


def in_float64(policy):
    precise = copy.deepcopy(policy).double()
    for layers in (precise.mlp, *([precise.memory.input_layer] if policy.recurrent else [])):
        layers.register_forward_pre_hook(lambda _, inputs: (inputs[0].double(),))
    precise.initial_state = lambda batch: policy.initial_state(batch).double()
    return precise


def gaps(policy, session):
    """At each step, the three others' largest differences from the live action."""
    env, precise = gym.make(ENV), in_float64(policy)
    start = [np.zeros((1, given.shape[1]), np.float32) for given in session.get_inputs() if given.name == "state"]

    def exported(obs, state):
        return session.run(None, dict(zip(("obs", "state"), (obs[None], *state))))

    for seed in range(EPISODES):
        obs, _ = env.reset(seed=seed)
        own, shared, live, exact, over = start, start, None, None, False
        while not over:
            action, live = policy.act(obs, live)
            reference, exact = precise.act(obs, exact)
            carried, *own = exported(obs, own)
            yield [np.abs(other - action).max() for other in (carried, exported(obs, shared)[0], reference)]
            shared = start and [np.hstack([live.hidden, live.last_action, [[1]]], dtype=np.float32)]
            obs, _, terminated, truncated, _ = env.step(action)
            over = terminated or truncated


def main():
    print("| core | one step | whole episodes | steps beyond 1e-5 | float32 against float64 |")
    print("| --- | --- | --- | --- | --- |")
    for core in ("none", "rnn", "gru", "lstm"):
        policy = tp.train("ppo", ENV, core=core, steps=60_000, gamma=0.95, eval_every=0, threads=1).policy
        with tempfile.TemporaryDirectory() as folder:
            tp.export(policy, path := Path(folder, "policy.onnx"))
            whole, single, rounding = np.array(list(gaps(policy, onnxruntime.InferenceSession(path)))).T
        beyond = np.mean(whole > 1e-5)
        print(
            f"| `{core}` | {single.max():.1e} | {whole.max():.1e} | {beyond:.1%} | {rounding.max():.1e} |", flush=True
        )


if __name__ == "__main__":
    main()
