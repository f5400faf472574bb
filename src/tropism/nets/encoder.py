"""Encoders: raw observations [N, ...] to features [N, F], by way of an `Observer`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tropism.capture.trees import mapped
from tropism.errors import UsageError
from tropism.nets.images import ImageEncoder
from tropism.nets.items import ItemObserver
from tropism.nets.lookup import Id
from tropism.nets.observer import Observer
from tropism.nets.sets import SetEncoder
from tropism.settings.policy import PolicySettings


class Encoder(nn.Module):
    """The built-in encoder: the observer's vector beside the features of each image, Sequence and Graph.

    The features begin with its `ids`, which only a `Lookup` can read. Without them, every category is one-hot.
    """

    def __init__(self, observer: Observer, settings: PolicySettings, with_ids: bool = True) -> None:
        super().__init__()
        self.ids = observer.ids if with_ids else ()
        example = observer.example(1)
        shapes = [_channels_first(example[path], layout).shape[1:] for path, layout in observer.images.items()]
        cnns = [ImageEncoder((c, h, w), settings.cnn, settings.bfloat16, settings.cnn_features) for c, h, w in shapes]
        self.cnns = nn.ModuleList(cnns)
        size = observer.vector_size if with_ids else observer.one_hot_size
        self.sets = nn.ModuleList(SetEncoder(tables, size - len(self.ids)) for tables in _tables_by_set(observer))
        self.features = size + sum(cnn.features for cnn in cnns) + len(self.sets) * SetEncoder.features

    def forward(self, observer: Observer, obs: Mapping[str, Tensor]) -> Tensor:
        parts = [observer.vector(obs, with_ids=bool(self.ids))] if observer.vector_size else []
        if self.sets:
            context = parts[0][:, len(self.ids) :] if parts else None
            parts += [encode(tables, obs, context) for encode, tables in zip(self.sets, _tables_by_set(observer))]
        for cnn, images, layout in zip(self.cnns, observer.normalized_images(obs), observer.images.values()):
            parts.append(cnn(_channels_first(images, layout)))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class UserEncoder(nn.Module):
    """A user's module from observations to features."""

    ids: tuple[Id, ...] = ()

    def __init__(self, observer: Observer, module: nn.Module, keyword: str) -> None:
        super().__init__()
        self.module = module
        self.features = output_size(module, keyword, observer.nested(observer.example(2)))

    def forward(self, observer: Observer, obs: Mapping[str, Tensor]) -> Tensor:
        features = self.module(observer.nested(obs))
        return features.reshape(-1, self.features)


def _tables_by_set(observer: Observer) -> list[list[ItemObserver]]:
    items = iter(observer.items)
    return [[next(items) for _ in padded.tables] for padded in observer.observations.sets.values()]


def _channels_first(images: Tensor, layout: str) -> Tensor:
    if layout == "hw":
        return images[:, None]
    return images.permute(0, 3, 1, 2) if layout == "hwc" else images


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """No dropout and frozen batch statistics, and afterwards every part back in the mode that it was in."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """The same, with no gradients."""
    with eval_mode(module), torch.no_grad():
        yield


def frozen(module: nn.Module) -> bool:
    """Whether a module has weights and none of them learns."""
    learning = [parameter.requires_grad for parameter in module.parameters()]
    return bool(learning) and not any(learning)


def set_training(*modules: nn.Module) -> None:
    """Train mode, except in frozen parts: a pretrained encoder keeps its batch statistics along with its weights."""
    with torch._C.DisableTorchFunction():
        with_frozen_parts = [module for module in modules if not set_mode(module, training=True)]
    for module in with_frozen_parts:
        for part in filter(frozen, module.modules()):
            part.eval()


def set_mode(module: nn.Module, training: bool) -> bool:
    """`module.train(training)`, in a tenth of the time. True if all of its weights learn."""
    if type(module).train is not nn.Module.train:
        return all(weights.requires_grad for weights in module.train(training).parameters())
    own = vars(module)
    own["training"], all_learn = training, True
    for weights in own["_parameters"].values():
        all_learn &= weights is None or weights.requires_grad
    for part in own["_modules"].values():
        all_learn &= part is None or set_mode(part, training)
    return all_learn


def output_size(module: Any, keyword: str, *example: Any) -> int:
    """Try a user's module on a batch of two, wherever it lives, and return how many numbers it gives for each."""
    if not isinstance(module, nn.Module):
        hint = " Call it first." if isinstance(module, Callable) else ""  # type: ignore[arg-type]
        raise UsageError(f"{keyword}= takes an instance of torch.nn.Module, not {module!r}.{hint}")
    try:
        with evaluating(module):
            output = call_in_place(module, *example)
    except Exception as error:
        given = ", ".join(str(list(x.shape)) if isinstance(x, Tensor) else type(x).__name__ for x in example)
        raise UsageError(
            f"The module given as {keyword}= failed on a batch of two inputs ({given}): {error}"
        ) from error
    if not isinstance(output, Tensor) or output.shape[:1] != (2,):
        raise UsageError(f"The module given as {keyword}= must return one tensor with a row for each input.")
    return output[0].numel()


def call_in_place(module: nn.Module, *inputs: Any) -> Any:
    return module(*moved_to(module, inputs))


def moved_to(module: nn.Module, inputs: Any) -> Any:
    """Nested tensors, moved to wherever a module lives. One on `meta` has no values to move, so it becomes zeros."""
    place = next((tensor.device for tensor in (*module.parameters(), *module.buffers())), torch.device("cpu"))
    return mapped(lambda x: torch.zeros_like(x, device=place) if x.is_meta else x.to(place), Tensor, inputs)
