import math

import pytest
import torch
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from tropism.learners.on_policy.loss import approximate_kl, value_loss
from tropism.learners.ppo import ClippedSurrogate
from tropism.maths.distributions import ILLEGAL, categorical, gaussian, squashed_gaussian


def test_the_surrogate_is_clipped_only_where_the_ratio_moved_in_its_favour():
    log_ratio = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss = ClippedSurrogate(clip=0.2)(log_ratio, torch.tensor([2.0, -2, 2, -2]))
    assert_close(loss, torch.tensor([-2.4, 3, -1, 1.6]))
    assert_close(torch.autograd.grad(loss.sum(), log_ratio)[0], torch.tensor([0.0, 3, -1, 0]))


def test_value_losses_and_kl_match_worked_numbers():
    errors = torch.tensor([0.5, -3.0])
    assert value_loss(errors, huber=False).tolist() == [0.125, 4.5]
    assert value_loss(errors, huber=True).tolist() == [0.125, 2.5]
    assert approximate_kl(torch.tensor(2.0).log()).item() == pytest.approx(1 - math.log(2))


def test_distributions_agree_with_pytorchs_and_sum_over_dimensions():
    torch.manual_seed(0)
    logits, actions = torch.randn(4, 5), torch.tensor([[0, 2], [1, 1], [1, 0], [0, 0]])
    parts = [Categorical(logits=part) for part in logits.split([2, 3], 1)]
    expected = sum(p.log_prob(a) for p, a in zip(parts, actions.T)), sum(p.entropy() for p in parts)
    assert_close(categorical(logits, (2, 3), actions), expected)

    mean, log_std, noise = 0.5 * torch.randn(3, 4, 2, dtype=torch.float64)
    normal = Normal(mean, log_std.exp())
    assert_close(gaussian(mean, log_std, noise), (normal.log_prob(noise).sum(1), normal.entropy().sum(1)))
    squashed, log_prob = squashed_gaussian(mean, log_std, noise)
    assert_close(log_prob, TransformedDistribution(normal, TanhTransform()).log_prob(squashed).sum(1))


def test_masked_actions_and_a_saturated_tanh_stay_finite():
    logits = torch.tensor([[0.0, ILLEGAL, 0.0]], requires_grad=True)
    log_prob, entropy = categorical(logits, (3,), torch.tensor([[2]]))
    assert (log_prob.item(), entropy.item()) == pytest.approx((-math.log(2), math.log(2)))
    assert torch.autograd.grad(log_prob + entropy, logits)[0].isfinite().all()
    assert squashed_gaussian(torch.tensor([100.0]), torch.zeros(1), torch.zeros(1))[1].isfinite()
