"""`AutogradLoss` by kernels, for the built-in networks on a CPU."""

from functools import partial

import numpy as np

from tropism.fused.memory import FusedMemory
from tropism.fused.mlp import FusedMLP
from tropism.kernels import surrogate
from tropism.kernels.surrogate import Loss, Samples
from tropism.learners.on_policy.autograd import Targets
from tropism.learners.on_policy.critic import Critic
from tropism.learners.on_policy.settings import OnPolicySettings
from tropism.nets.flat import flat_gradients
from tropism.nets.mlp import MLP
from tropism.policy import Inputs, Policy
from tropism.policy.actors import NO_MASK, FusedPolicy
from tropism.spaces import MASK
from tropism.threads import Pair


class FusedLoss:
    def __init__(self, policy: Policy, critic: Critic, settings: OnPolicySettings, parallel: bool) -> None:
        assert isinstance(critic.mlp, MLP)
        self.recurrent, self.settings = policy.recurrent, settings
        self.actor, self.memory, self.mlp = FusedPolicy(policy), FusedMemory(critic.memory), FusedMLP(critic.mlp)
        self._d_log_std = flat_gradients(policy.head.parameters()).numpy()
        self._both = Pair(parallel)

    def values(self, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self.actor.observer.vector(inputs.obs, inputs.starts.size)
        remembered, state = self.memory.forward(x, inputs, state)
        return self.mlp.forward(remembered).reshape(*inputs.starts.shape, -1).copy(), state

    def load(self, targets: Targets) -> None:
        self.targets, rollout = targets, targets.rollout
        rows, obs = rollout.live.size, rollout.obs
        self._x = self.actor.observer.vector(obs, rows)
        self._samples = Samples(
            obs[MASK].reshape(rows, -1) if MASK in obs else NO_MASK,
            rollout.actions.reshape(rows, -1),
            rollout.log_probs.reshape(rows),
            targets.advantages.reshape(rows),
            targets.returns.reshape(rows, -1),
            rollout.live.reshape(rows),
        )

    def backward(self, chosen: np.ndarray, clip: float) -> np.ndarray:
        settings, rows, count = self.settings, chosen, len(chosen)
        if self.recurrent:
            steps, size = self.targets.rollout.live.shape
            rows = (np.arange(steps)[:, None] * size + chosen).ravel()
            count = int(np.count_nonzero(self._samples.live[rows])) or 1
        loss = Loss(clip, settings.entropy_weight, settings.value_weight, settings.value_loss == "huber", 1 / count)
        if self.recurrent:
            shared = self._x[rows], self.targets.rollout.inputs.select(np.s_[:-1, chosen]), chosen, rows, loss
            reports = self._both(partial(self._unroll_actor, *shared), partial(self._unroll_critic, *shared))
        else:
            reports = self._both(
                partial(self._tiles, self.actor.mlp, rows, loss), partial(self._tiles, self.mlp, rows, loss)
            )
        return reports[0] + reports[1]

    def _tiles(self, mlp: FusedMLP, rows: np.ndarray, loss: Loss) -> np.ndarray:
        network = mlp.net, mlp.workspace(surrogate.TILE), mlp.gradient, mlp is self.actor.mlp
        return surrogate.feed_forward(*network, self.actor.head, self._d_log_std, self._x, self._samples, rows, loss)

    def _unroll_actor(
        self, x: np.ndarray, inputs: Inputs, columns: np.ndarray, rows: np.ndarray, loss: Loss
    ) -> np.ndarray:
        actor, report = self.actor, np.zeros(len(surrogate.REPORTED))
        outputs = actor.mlp.forward(actor.memory.forward(x, inputs, self.targets.rollout.states[0, columns])[0])
        actor.backward(surrogate.policy_loss(actor.head, outputs, self._samples, rows, loss, self._d_log_std, report))
        return report

    def _unroll_critic(
        self, x: np.ndarray, inputs: Inputs, columns: np.ndarray, rows: np.ndarray, loss: Loss
    ) -> np.ndarray:
        report = np.zeros(len(surrogate.REPORTED))
        values = self.mlp.forward(self.memory.forward(x, inputs, self.targets.critic_state[columns])[0])
        d = surrogate.value_loss(values, self._samples, rows, loss, report)
        self.memory.backward(self.mlp.backward(d, to_input=True))
        return report

    def close(self) -> None:
        self._both.close()
