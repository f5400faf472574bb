import pytest
import torch
from torch.func import functional_call, vmap

from tropism.nets.images import ImageEncoder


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
