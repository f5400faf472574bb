import numpy as np
import pytest

from tropism import storage
from tropism.errors import RunError, UsageError
from tropism.search import ARS, CEM, CMA, ES
from tropism.search.es import estimate_gradient
from tropism.search.shaping import centred_ranks, elite_weights, z_scores

OURS = [ES, ARS, CEM]


def sphere(points):
    return -((np.asarray(points) - 1.0) ** 2).sum(axis=1)


def advance(searcher, generations):
    for _ in range(generations):
        searcher.tell(sphere(searcher.ask()))
    return searcher


@pytest.mark.parametrize("noise", [{}, {"noise_rank": 1, "shapes": [(3, 3), (3,)]}], ids=["full", "rank 1"])
def test_the_es_estimate_is_the_gradient_of_a_quadratic(noise):
    random = np.random.default_rng(0)
    root, x = random.normal(size=(12, 12)), random.normal(size=12)
    curvature = root @ root.T
    members = ES(x, population=100_000, **noise).ask()
    points = members[:]
    estimate = estimate_gradient(members, -0.5 * ((points @ curvature) * points).sum(axis=1))
    assert np.linalg.norm(estimate + curvature @ x) < 0.04 * np.linalg.norm(curvature @ x)


def test_ars_takes_the_step_in_the_paper():
    ars = ARS(np.zeros(3), population=6, sigma=0.5, lr=0.1, elite_fraction=2 / 3)
    directions = ars.ask()[0::2] / 0.5
    ars.tell([5, 1, 0, 2, 3, 4])
    expected = 0.1 / (2 * np.std([5, 1, 3, 4])) * ((5 - 1) * directions[0] + (3 - 4) * directions[2])
    np.testing.assert_allclose(ars.mean, expected, rtol=1e-5)


def test_cem_refits_to_the_elites_and_adds_decaying_noise():
    cem = CEM(np.ones(3), population=20, sigma=2.0, elite_fraction=0.25, extra_noise=0.1)
    elites = cem.ask()[-5:]
    cem.tell(np.arange(20), remaining=0.5)
    np.testing.assert_allclose(cem.mean, elites.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(cem.std**2, elites.var(axis=0) + (0.1 * 2.0 * 0.5**2) ** 2, atol=1e-5)


def test_weight_decay_pulls_the_es_mean_towards_zero():
    plain, decayed = (advance(ES(np.full(4, 3.0), lr=0.1, weight_decay=decay), 1) for decay in (0.0, 0.5))
    np.testing.assert_allclose(plain.mean - decayed.mean, 0.1 * 0.5 * 3.0)


def test_weight_decay_goes_on_when_no_pair_tells_its_members_apart():
    es = ES(np.ones(4), population=4, lr=0.1, weight_decay=0.5)
    es.tell([1, 1, 2, 2])
    np.testing.assert_allclose(es.mean, 0.95)


def test_ties_share_their_weight():
    fitness = np.array([7.0, 1.0, 3.0, 3.0, 9.0])
    np.testing.assert_allclose(centred_ranks(fitness), [0.25, -0.5, -0.125, -0.125, 0.5])
    np.testing.assert_allclose(elite_weights(fitness, 3), np.array([1, 0, 0.5, 0.5, 1]) / 3)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_z_scores_do_not_depend_on_the_scale(scale):
    np.testing.assert_allclose(z_scores(np.array([1.0, 3.0]) * scale), [-1, 1])


@pytest.mark.parametrize(
    "make", [*OURS, CMA, lambda x: ES(x, shaping="z_scores", weight_decay=0.1)], ids=["es", "ars", "cem", "cma", "z"]
)
def test_flat_fitness_is_a_zero_step(make):
    searcher = advance(make(np.zeros(4)), 3)
    mean, members = searcher.mean.copy(), searcher.ask()[:]
    searcher.tell(np.full(searcher.population, 0.1))
    np.testing.assert_array_equal(searcher.mean, mean)
    assert not np.array_equal(searcher.ask()[:], members)


@pytest.mark.parametrize("kind", OURS)
def test_a_restored_searcher_goes_on_identically(kind, tmp_path):
    unbroken, resumed = advance(kind(np.zeros(4, np.float32)), 3), kind(np.zeros(4, np.float32))
    storage.save(tmp_path / "state", "searcher", unbroken.state())
    resumed.restore(storage.load(tmp_path / "state", "searcher"))
    np.testing.assert_array_equal(advance(resumed, 3).mean, advance(unbroken, 3).mean)
    assert resumed.mean.dtype == np.float32


@pytest.mark.parametrize("kind", [*OURS, CMA])
def test_a_nan_fitness_is_reported_with_its_member_and_changes_nothing(kind):
    searcher = kind(np.zeros(4), population=8)
    with pytest.raises(RunError, match="member 5 in generation 0 is nan"):
        searcher.tell([0, 1, 2, 3, 4, np.nan, 6, 7])
    assert searcher.generation == 0
    assert not searcher.mean.any()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        *[(kind, {"sigma": sigma}, "sigma should be") for kind in [*OURS, CMA] for sigma in (0, np.nan)],
        *[(kind, {"population": 1}, "population should be") for kind in [*OURS, CMA]],
        *[(kind, {"population": 7}, "should be even") for kind in (ES, ARS)],
        *[(kind, {"elite_fraction": 0.01}, "no elites") for kind in (ARS, CEM)],
        (CEM, {"elite_fraction": 2}, "at most 1"),
        (ES, {"shaping": "rank"}, "shaping should be"),
        (ES, {"noise_rank": 1}, "needs `shapes`"),
        (ES, {"noise_rank": 1, "shapes": [(2, 3)]}, "add up to 6"),
    ],
)
def test_settings_that_cannot_work_are_refused(kind, settings, message):
    with pytest.raises(UsageError, match=message):
        kind(np.zeros(4), **settings)
