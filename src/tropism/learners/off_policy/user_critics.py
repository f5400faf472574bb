"""SAC's twin critics, made of a user's `critic=`."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from tropism.capture.trees import leaves, mapped
from tropism.errors import UsageError
from tropism.learners.off_policy.critics import Critics, TwinCritics, features_at
from tropism.maths.bins import Bins
from tropism.nets.encoder import Encoder, evaluating
from tropism.nets.module_checks import check_module, random_rows
from tropism.nets.observer import Observer
from tropism.nets.weights import reinitialized
from tropism.policy import Policy
from tropism.rollout import Inputs
from tropism.settings.policy import PolicySettings

_ROWS = 3  # in a trial


class UserCritics(TwinCritics):
    """The module gets what a `network=` would read, and the action in [-1, 1]: as two arguments, or side by side.

    If it gives one value, its twin is a copy with fresh weights. A critic that sees only the present could never teach
    an actor to use its memory, so with a core in `settings`, built-in critics add what the past makes of each value.
    """

    def __init__(self, policy: Policy, settings: PolicySettings, bins: Bins, module: nn.Module) -> None:
        super().__init__(bins)
        observer, self._one_argument = policy.observer, _takes_one_argument(module)
        self.encoder: nn.Module | None = None  # None: the twins read the observations themselves
        if "encoder" in policy.user_modules:
            self.encoder = deepcopy(policy.encoder)
        elif self._one_argument:
            self.encoder = Encoder(observer, settings, with_ids=False)
        self.twins = nn.ModuleList([module])
        self.to(policy.device)

        def arguments(rows: Tensor) -> tuple:
            features = self._encode(observer, observer.random_obs(rows))
            return self._arguments(features, random_rows(rows, policy.actions.size, policy.device))

        count, self._rows_first = _count_values(self, arguments)
        check_module(self, "critic", lambda rows: self._values(module, arguments(rows))[..., 0].T)
        if count == 1:
            self.twins.append(reinitialized(module))  # only now, when any lazy layers have their shapes
        self.from_memory: Critics | None = None
        if settings.core != "none" and settings.observer_version > 2:
            self.from_memory = Critics(policy, settings, bins, batch_norm=False)
            for twin in self.from_memory.twins:
                for weights in list(twin.children())[-1].parameters():
                    nn.init.zeros_(weights)

    def reading(self, policy: Policy, inputs: Inputs) -> Callable[[Any], Any]:
        present = features_at(policy, self._encode, None, inputs)
        past = self.from_memory.reading(policy, inputs) if self.from_memory else lambda rows: None
        return lambda rows: (present(rows), past(rows))

    def forward(self, features: tuple[Any, Tensor | None], actions: Tensor) -> Tensor:
        arguments = self._arguments(features[0], actions)
        values = torch.cat([self._values(twin, arguments) for twin in self.twins])
        return values + self.from_memory(features[1], actions) if self.from_memory else values

    def _encode(self, observer: Observer, obs: dict[str, Tensor]) -> Any:
        return observer.nested(obs) if self.encoder is None else self.encoder(observer, obs)

    def _arguments(self, features: Any, actions: Tensor) -> tuple:
        return (torch.cat([features, actions], 1),) if self._one_argument else (features, actions)

    def _values(self, twin: nn.Module, arguments: tuple) -> Tensor:
        """[K, N, 1], for the one or two values that it gives."""
        output, rows = twin(*mapped(Tensor.clone, Tensor, arguments)), len(arguments[-1])  # it may work in place
        if not isinstance(output, Tensor):
            return torch.stack([part.reshape(rows, 1) for part in leaves(output)])
        return output.reshape(rows, -1).T[..., None] if self._rows_first else output.reshape(-1, rows, 1)


def _count_values(critics: UserCritics, arguments: Callable[[Tensor], tuple]) -> tuple[int, bool]:
    """How many values the module gives for each row, and whether its rows are its first axis."""
    try:
        with evaluating(critics):
            parts = list(leaves(critics.twins[0](*arguments(torch.arange(_ROWS)))))
    except Exception as error:
        raise UsageError(
            f"The module given as critic= failed on a batch of {_ROWS} observations and actions: {error}. It gets "
            "the two as forward(obs, action), or if it takes one argument, concatenated."
        ) from error
    sizes = [part.numel() if isinstance(part, Tensor) else 0 for part in parts]
    if sizes not in ([_ROWS], [2 * _ROWS], [_ROWS, _ROWS]):
        given = " and ".join(f"{size / _ROWS:g}" for size in sizes)
        raise UsageError(f"critic= gives {given} values for each observation and action, but must give one, or two.")
    return sum(sizes) // _ROWS, len(parts[0]) == _ROWS


def _takes_one_argument(module: nn.Module) -> bool:
    """`torch.compile` wraps a module in one that takes anything, so the question is put to the module inside."""
    parameters = list(inspect.signature(getattr(module, "_orig_mod", module).forward).parameters.values())
    return len(parameters) == 1 and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL
