"""Carries a policy's actions over between SAC's head, which ends in a tanh, and the others', which clip.

The same weights would give other actions under the other head, so the new policy is first fitted to the old one's.
"""

from contextlib import closing

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from tropism.envs.task import Task
from tropism.experience.collector import Collector
from tropism.nets.encoder import eval_mode, evaluating
from tropism.policy import Policy
from tropism.seeding import derive, stream
from tropism.settings import Settings

_ENVS, _STEPS = 4, 1024  # that the old policy takes, to show which observations matter
_UPDATES, _MINIBATCH, _SEQUENCE, _RATE = 1000, 256, 32, 2e-3


def imitate(policy: Policy, teacher: Policy, task: Task, settings: Settings) -> None:
    """`policy` has `teacher`'s weights, and gets its greedy actions on the observations that `teacher` meets."""
    weights = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    if not weights:
        return
    seed, size = derive(settings.seed, "imitation"), policy.actions.size
    task = task if task.num_envs else task.local()
    with closing(Collector(task, teacher, min(_ENVS, settings.num_envs), seed, settings.fused)) as collector:
        rollout = collector.collect(_STEPS)
    optimizer, rng, span = torch.optim.Adam(weights), stream(seed), _SEQUENCE if policy.recurrent else 1
    with eval_mode(policy):
        for update in range(_UPDATES):
            first, columns = (rng.integers(n, size=_MINIBATCH // span) for n in (_STEPS - span + 1, collector.size))
            inputs = rollout.inputs.select((first + np.arange(span)[:, None], columns))
            state = rollout.states[first, columns]
            with evaluating(teacher):
                wanted = teacher.head.mode(teacher.outputs(inputs, state)).clamp(-1, 1)
            means = policy.outputs(inputs, state)[..., :size]
            if policy.squash:  # this loss has the gradient tanh(mean) - wanted, which does not vanish near a bound
                loss = binary_cross_entropy_with_logits(2 * means, (wanted + 1) / 2)
            else:
                loss = mse_loss(means, wanted)
            optimizer.param_groups[0]["lr"] = _RATE * min(update / 50, 1 - update / _UPDATES)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
