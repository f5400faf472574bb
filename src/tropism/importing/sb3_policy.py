"""Builds the policy that acts as a Stable-Baselines3 actor does. What differs is linear, and goes into the weights."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary, flatdim
from torch import Tensor, nn

from tropism.actions import Actions
from tropism.envs.task import Task
from tropism.importing.sb3_actor import Actor, Layer, refuse
from tropism.importing.sb3_files import Model, Statistics
from tropism.importing.sb3_task import is_image
from tropism.nets.heads import LOG_STD_RANGE
from tropism.nets.mlp import ACTIVATIONS
from tropism.nets.normalizer import NO_CLIP
from tropism.nets.observer import NORMALIZED, intensity_range
from tropism.policy import Policy
from tropism.randomness import Draws
from tropism.settings import Settings
from tropism.spaces import Observations

_MODEST_BOUND = 10.0
_TRIED = 16  # observations, on which gSDE's noise is measured


def architecture(model: Model, actor: Actor, statistics: Statistics) -> dict[str, Any]:
    """The policy's settings."""
    seen = Observations(model.observation_space).leaves
    settings: dict[str, Any] = {"hidden": [len(layer.bias) for layer in actor.layers[:-1]]}
    settings |= {"activation": actor.activation, "normalize_obs": False}
    if statistics.mean or any(_pixel_scale(model, path) != 1 for path in seen if path not in actor.cnns):
        settings |= {"normalize_obs": True, "fixed_obs_clip": min(statistics.clip, NO_CLIP)}
    for layers in actor.cnns.values():
        settings["cnn_features"] = len(layers[-1].bias)
    if isinstance(model.action_space, Box) and not actor.squash:
        settings["action_range"] = _action_range(Actions(model.action_space))
    return settings


def _action_range(actions: Actions) -> list[float]:
    """The means were learnt in the environment's units. Within wide bounds they would be lost in rounding, as shares
    of the range, and a step of training would move them too far. So there, a raw action keeps those units."""
    wide = (np.maximum(-actions.low, actions.high) > _MODEST_BOUND) & (actions.high - actions.low > 2)
    middle = np.clip(0, actions.low + 1, actions.high - 1)
    ranges = np.where(wide, [middle - 1, middle + 1], [actions.low, actions.high])
    return ranges.T.ravel().tolist() if wide.any() else []


def _pixel_scale(model: Model, path: str) -> float:
    leaf = Observations(model.observation_space).leaves[path]
    return 1 / 255 if is_image(leaf) and model.policy_kwargs.get("normalize_images", True) else 1.0


@torch.no_grad()
def build_policy(model: Model, actor: Actor, statistics: Statistics, settings: Settings, task: Task) -> Policy:
    with Draws(0):  # initial weights must not use up the caller's random numbers
        policy = Policy(task.observation_space, task.action_space, settings, squash=actor.squash).eval()
    for each in policy.observer.ids:
        refuse(model, f"{each.path} has {each.n:,} values, which the built-in layers look up and do not one-hot encode")
    _set_statistics(policy, model, statistics)
    for path, cnn in zip(policy.observer.images, policy.encoder.get_submodule("cnns").children()):
        _load(cnn, _cnn_layers(policy, model, path, actor.cnns[path]))

    first, *rest = actor.layers
    columns = _columns(policy, model, actor)
    *hidden, last = Layer(first.weight[:, columns], first.bias), *rest
    log_std = actor.log_std
    if isinstance(log_std, Layer) and not hidden:
        log_std = Layer(log_std.weight[:, columns], log_std.bias)
    if actor.sde_std is not None:
        log_std = _sde_log_std(policy, actor, hidden)
    _load(policy.mlp, [*hidden, _output_layer(policy, actor, last, log_std)])
    if not all(weights.isfinite().all() for weights in policy.parameters()):
        refuse(model, "its weights hold NaN or infinity")
    return policy


def _load(module: nn.Module, layers: list[Layer]) -> None:
    own = [part for part in module.modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    for part, layer in zip(own, layers, strict=True):
        part.load_state_dict(layer._asdict())


def _order(policy: Policy, model: Model, path: str) -> np.ndarray:
    """For each of the features that we make of a leaf that is no image, its place among the model's."""
    theirs = Observations(model.observation_space).leaves[path]
    if not isinstance(theirs, Box):
        return np.arange(flatdim(theirs))
    places = np.arange(math.prod(theirs.shape)).reshape(theirs.shape)
    is_transposed = theirs.shape != policy.observer.observations.leaves[path].shape
    return (places.transpose(1, 2, 0) if is_transposed else places).ravel()


def _columns(policy: Policy, model: Model, actor: Actor) -> Tensor:
    """The same for all the features. The model has them in its Dict's order, and we have them by kind and name."""
    places, count = {}, 0
    for path in Observations(model.observation_space).leaves:
        own = np.arange(policy.settings.cnn_features) if path in actor.cnns else _order(policy, model, path)
        places[path], count = own + count, count + len(own)
    if count != actor.layers[0].weight.shape[1]:
        raise ValueError(f"its first layer does not take the {count} features of its observations")
    observer = policy.observer
    paths = *observer.numbers, *observer.bits, *observer.categories, *observer.images
    return torch.as_tensor(np.concatenate([places[path] for path in paths]))


def _set_statistics(policy: Policy, model: Model, statistics: Statistics) -> None:
    observer, normalizer, seen = policy.observer, policy.observer.normalizer, Observations(model.observation_space)
    if not normalizer.enabled:
        return
    normalizer.count.fill_(max(model.steps, 1))
    sizes = list(observer.numbers.values())
    buffers = (buffer.split(sizes) for buffer in (normalizer.mean, normalizer.var, normalizer.tail))
    for path, mean, var, tail in zip(observer.numbers, *buffers):
        if path not in statistics.mean:
            var.fill_(_pixel_scale(model, path) ** -2)
            continue
        tail.zero_()
        for buffer, values in (mean, statistics.mean[path]), (var, statistics.var[path]):
            if values.shape == seen.leaves[path].shape:
                values = values.ravel()[_order(policy, model, path)]
            else:  # of one frame
                values = np.tile(values, len(buffer) // values.size)
            buffer.copy_(torch.as_tensor(values.ravel()))


def _cnn_layers(policy: Policy, model: Model, path: str, layers: list[Layer]) -> list[Layer]:
    """We scale an image by its bounds, and flatten the last convolution's output with its channels last."""
    first, second, third, dense = layers
    low, high = intensity_range(policy.observer.observations.leaves[path])
    weight = first.weight * _pixel_scale(model, path)
    first = Layer(weight * (high - low), first.bias + low * weight.sum((1, 2, 3)))  # exact, since nothing is padded
    channels_last = dense.weight.unflatten(1, (len(third.bias), -1)).transpose(1, 2).flatten(1)
    return [first, second, third, Layer(channels_last, dense.bias)]


def _sde_log_std(policy: Policy, actor: Actor, hidden: list[Layer]) -> Tensor:
    """gSDE's noise grows with the last hidden layer's activity. This is its size on some ordinary observations."""
    assert actor.sde_std is not None
    observer, normalizer = policy.observer, policy.observer.normalizer
    obs = observer.random_obs(torch.arange(_TRIED))
    if normalizer.enabled and observer.numbers:
        with Draws(0):
            obs[NORMALIZED] = torch.randn(_TRIED, len(normalizer.mean))
    x = policy.encoder(observer, obs).double()
    for layer in hidden[: actor.sde_layer]:
        x = ACTIVATIONS[actor.activation]()(x @ layer.weight.T + layer.bias)
    if x.shape[1] != len(actor.sde_std):  # before version 1.7, the noise could have layers of its own
        x = x.new_ones(1, len(actor.sde_std))
    variance = x.square().mean(0) @ actor.sde_std.square()
    return (variance.log() / 2).clamp(LOG_STD_RANGE[0], 0).expand(policy.actions.size)


def _output_layer(policy: Policy, actor: Actor, last: Layer, log_std: Layer | Tensor | None) -> Layer:
    """The last layer as our heads read it. Free deviations go to the head."""
    actions = policy.actions
    if isinstance(actions.space, MultiBinary):  # a pair of logits for each bit, off and on
        return Layer(*(torch.stack([torch.zeros_like(part), part], 1).flatten(0, 1) for part in last))
    if actor.values:  # as advantages
        return Layer(*(part - part.mean(0) for part in last))
    if log_std is None:
        return last
    if actor.squash:
        spread = log_std if isinstance(log_std, Layer) else Layer(torch.zeros_like(last.weight), log_std)
        return Layer(*map(torch.cat, zip(last, spread)))
    assert isinstance(log_std, Tensor)
    scale, offset = torch.as_tensor(np.where(actions.scale > 0, actions.scale, 1)), torch.as_tensor(actions.offset)
    policy.head.load_state_dict({"log_std": log_std - scale.log()})
    return Layer(last.weight / scale[:, None], (last.bias - offset) / scale)
