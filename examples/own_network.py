"""Train a network of your own, and load it again."""

import tempfile

from torch import manual_seed, nn

import tropism as tp


class Residual(nn.Module):
    """Normalised observations [N, 4] to one logit for each action, [N, 2]."""

    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Linear(4, width)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.GELU(), nn.Linear(width, width))
        self.logits = nn.Linear(width, 2)

    def forward(self, obs):
        x = self.embed(obs)
        return self.logits(x + self.block(x))


manual_seed(0)  # your module's first weights are yours to seed
with tempfile.TemporaryDirectory() as folder:
    tp.train("ppo", "CartPole-v1", network=Residual(), steps=50_000, stop_at=475, out=folder)
    policy = tp.load(folder, network=Residual())  # the file holds weights and no code, so the module comes again

score = tp.evaluate(policy, "CartPole-v1", episodes=20).mean_return
print(f"Mean return {score:.0f}.")
