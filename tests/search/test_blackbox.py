import numpy as np
import pytest
import torch
from torch import nn

import tropism as tp
from tropism.errors import RunError, UsageError

METHODS = ["es", "ars", "cem", "cma"]
OPTIMUM = np.linspace(-3, 3, 8)


def sphere(x):
    return -((x - OPTIMUM) ** 2).sum(axis=-1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", METHODS)
def test_each_method_finds_the_optimum_of_a_shifted_sphere(method, seed):
    best = tp.maximize(sphere, np.zeros(8), method, seed=seed, batched=True)
    np.testing.assert_allclose(best.x, OPTIMUM, atol=0.01)
    assert best.value == sphere(best.x)


@pytest.mark.parametrize("method", METHODS)
def test_a_search_keeps_to_its_budget_and_depends_only_on_its_seed(method):
    seen = []
    one_by_one = tp.maximize(lambda x: seen.append(x) or sphere(x), [0] * 8, method, evaluations=500)
    batched = tp.maximize(sphere, [0] * 8, method, evaluations=500, batched=True)
    other = tp.maximize(sphere, [0] * 8, method, evaluations=500, batched=True, seed=1)
    assert 400 < len(seen) == one_by_one.evaluations <= 500
    assert one_by_one.value == batched.value != other.value


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("low", "high"), [(-1, 2), (None, 2), (-np.ones(8), None)])
def test_no_point_leaves_the_bounds_and_an_optimum_on_them_is_found(method, low, high):
    def guarded(x):
        assert (np.clip(x, low, high) == x).all()
        return sphere(x)

    best = tp.maximize(guarded, np.zeros(8), method, bounds=(low, high), batched=True)
    np.testing.assert_allclose(best.x, np.clip(OPTIMUM, low, high), atol=0.15)


def test_bounds_set_the_scale_of_each_coordinate():
    width = np.array([1e4, 1e-4])
    best = tp.maximize(lambda x: -((x / width - 0.7) ** 2).sum(), [0, 0], bounds=(0, width), evaluations=2000)
    np.testing.assert_allclose(best.x / width, 0.7, atol=0.01)


def test_a_function_may_write_to_its_argument():
    def careless(x):
        x -= OPTIMUM
        return -(x**2).sum()

    best = tp.maximize(careless, np.zeros(8), evaluations=500)
    assert best.value == sphere(best.x)


def test_a_module_is_searched_through_a_copy_with_buffers_and_frozen_parameters_left_alone():
    torch.manual_seed(0)
    module = nn.Sequential(nn.BatchNorm1d(2).requires_grad_(False), nn.Dropout(), nn.Linear(2, 1))
    before = module[2].weight.clone()
    x = torch.randn(16, 2)

    def fit(candidate):
        return -(candidate(x) - (x[:, :1] - 2 * x[:, 1:] + 0.5)).square().mean()

    best = tp.maximize(fit, module, evaluations=2000)
    assert best.value == fit(best.x).item() > -1e-3
    assert torch.equal(module[2].weight, before)
    assert module.training
    torch.testing.assert_close(best.x[0].state_dict(), module[0].state_dict())


def test_a_failing_function_is_reported_with_its_member():
    def fails_on_call(number, failure):
        calls = iter(range(10_000))
        return lambda x: failure() if next(calls) == number else 0.0

    with pytest.raises(RunError, match="nan for member 2 of generation 1"):
        tp.maximize(fails_on_call(13, lambda: np.nan), [0], population=10)
    with pytest.raises(RunError, match=r"ZeroDivisionError.* for member 2 of generation 1") as caught:
        tp.maximize(fails_on_call(13, lambda: 1 / 0), [0], population=10)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "cmaes"}, "Did you mean 'cma'"),
        ({"sigm": 1}, "Did you mean 'sigma'"),
        ({"evaluations": 10}, "at least 66"),
        ({"x0": []}, "at least one entry"),
        ({"x0": [np.nan]}, "NaN"),
        ({"x0": "zeros"}, "vector of numbers"),
        ({"bounds": (1, 2)}, "outside the bounds"),
        ({"bounds": (1, -1)}, "every low below"),
        ({"bounds": [(0, 1)] * 8}, r"should be \(low, high\)"),
        ({"f": lambda x: None}, "should give one number"),
        ({"f": lambda x: x}, "should give one number"),
        ({"f": lambda x: 0.0, "batched": True}, "each of the 64 points"),
        ({"x0": nn.ReLU()}, "no trainable parameters"),
    ],
)
def test_a_wrong_call_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        tp.maximize(**{"f": sphere, "x0": np.zeros(8), **arguments})
