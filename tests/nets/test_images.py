import shutil
from functools import partial

import pytest
import torch
from gymnasium.spaces import Box
from torch.func import functional_call, vmap

import tropism as tp
from tests.conformance import cases, tiny
from tests.conformance.puzzle import Puzzle
from tropism.nets.images import ImageEncoder
from tropism.nets.normalizer import ImageNormalizer
from tropism.nets.observer import Observer
from tropism.settings.policy import PolicySettings
from tropism.spaces import ROOT


def test_the_encoders_have_the_sizes_of_their_papers():
    nature, small = ImageEncoder((4, 84, 84), "nature"), ImageEncoder((4, 42, 42), "small")
    assert (nature.features, sum(p.numel() for p in nature.parameters())) == (512, 1_684_128)
    assert small.features == 288


@pytest.mark.parametrize("kind", ["nature", "small"])
@pytest.mark.parametrize("shape", [(1, 36, 36), (3, 35, 50), (20, 7, 7), (2, 1, 9)])
def test_any_size_of_image_is_encoded(kind, shape):
    encoder = ImageEncoder(shape, kind)
    assert encoder(torch.rand(2, *shape)).shape == (2, encoder.features)


def test_bfloat16_gives_nearly_the_same_float32_features():
    torch.manual_seed(0)
    exact, fast = ImageEncoder((4, 42, 42), "small"), ImageEncoder((4, 42, 42), "small", bfloat16=True)
    fast.load_state_dict(exact.state_dict())
    images = torch.rand(3, 4, 42, 42)
    assert not torch.equal(fast(images), exact(images))
    torch.testing.assert_close(fast(images), exact(images), atol=0.03, rtol=0)


def test_an_encoder_maps_over_a_population():
    encoder, images = ImageEncoder((3, 8, 8), "small"), torch.rand(2, 1, 3, 8, 8)
    members = {name: torch.stack([p, p]) for name, p in encoder.named_parameters()}
    mapped = vmap(lambda weights, x: functional_call(encoder, weights, x))(members, images)
    torch.testing.assert_close(mapped[:, 0], encoder(images[:, 0]))


def test_the_normalizer_takes_away_the_scenery_and_keeps_colours_apart():
    normalizer, frames = ImageNormalizer((1, 10, 10)), torch.rand(1, 10, 10).repeat(4, 1, 1, 1)
    torch.testing.assert_close(normalizer(frames.clone()), frames)
    frames[:, 0, 0, 0] = torch.tensor([0.0, 0.0, 0.9, 1.0])
    normalizer.update(frames)
    seen = normalizer(frames).flatten(1)
    torch.testing.assert_close(seen[:, 0], torch.tensor([-4.75, -4.75, 4.25, 5.25]))  # at the floor of the deviation
    assert seen[:, 1:].abs().max() < 1e-5

    noise = torch.rand(500, 1, 10, 10, generator=torch.Generator().manual_seed(0))
    (normalizer := ImageNormalizer((1, 10, 10))).update(noise)
    assert normalizer(noise).std() == pytest.approx(1, abs=0.01)


def test_scaling_and_normalising_leave_the_callers_float_images_alone():
    observer = Observer(Box(-1, 3, (1, 10, 10)), PolicySettings(normalize_images=True))
    images = torch.full((2, 1, 10, 10), 2.0)
    (seen,) = observer.normalized_images({ROOT: images})
    assert (seen == 0.75).all() and (images == 2).all()


IMAGES = partial(Puzzle, cases.OBSERVATIONS["nested"], cases.ACTIONS["Discrete"])


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_statistics_of_images_are_learnt_saved_and_resumed(algo, tmp_path):
    run = tiny.start(algo, IMAGES, out=tmp_path / "whole", checkpoint_every=1, normalize_images=True)
    next(run)
    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    trained = tiny.weights(run.finish().policy)
    assert 0.2 < trained["observer.image_normalizers.0.mean"].mean() < 0.8
    assert tiny.differences(trained, tiny.weights(tp.resume(tmp_path / "broken", env=IMAGES).policy)) == []
    assert tiny.differences(trained, tiny.weights(tp.load(tmp_path / "whole"))) == []


def test_evolution_takes_statistics_of_images_only_from_a_trained_policy(tmp_path):
    with pytest.raises(tp.UsageError, match="normalize_images only from a trained policy"):
        tiny.start("es", IMAGES, normalize_images=True)
    first = tiny.train("ppo", IMAGES, out=tmp_path, normalize_images=True)
    second = tiny.train("es", IMAGES, init_from=tmp_path)
    scales = (tiny.weights(run.policy.observer.image_normalizers) for run in (first, second))
    assert tiny.differences(*scales) == []
