"""Every learner trains the same kind of policy, so PPO can go on from where evolution stopped."""

import tempfile

import tropism as tp

with tempfile.TemporaryDirectory() as folder:
    evolved = tp.train("es", "Acrobot-v1", steps=200_000, hidden=(32,), population=32, out=folder)
    tuned = tp.train("ppo", "Acrobot-v1", steps=40_000, init_from=folder)  # the architecture comes with the weights

before, after = (tp.evaluate(run.policy, "Acrobot-v1").mean_return for run in (evolved, tuned))
print(f"Mean return {before:.1f} after evolution, and {after:.1f} after PPO.")
