"""The part of a Stable-Baselines3 model that chooses actions, picked out of its weights, whatever its algorithm."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from gymnasium.spaces import Box
from torch import Tensor

from tropism.errors import UsageError
from tropism.importing import pickles
from tropism.importing.sb3_files import Model
from tropism.nets.mlp import ACTIVATIONS
from tropism.spaces import ROOT, Observations

_FAMILIES = {  # by the module of the policy's class
    "stable_baselines3.common.policies": "ppo",  # and A2C and TRPO
    "stable_baselines3.sac.policies": "sac",
    "stable_baselines3.td3.policies": "td3",  # and DDPG
    "stable_baselines3.dqn.policies": "dqn",
    "sb3_contrib.common.maskable.policies": "maskable_ppo",
    "sb3_contrib.tqc.policies": "sac",
    "sb3_contrib.qrdqn.policies": "qrdqn",
    "sb3_contrib.ars.policies": "ars",
}
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
_USUAL_NOISE = 0.1  # for a policy that has none of its own. TD3 is mostly trained with this


class Layer(NamedTuple):
    weight: Tensor  # [outputs, inputs, ...]
    bias: Tensor


@dataclass
class Actor:
    cnns: dict[str, list[Layer]]  # for each leaf that has one, its three convolutions and its dense layer
    layers: list[Layer]  # the last gives logits, means or action values
    activation: str
    squash: bool = False
    log_std: Layer | Tensor | None = None  # from the last hidden layer; or free, [actions]
    sde_std: Tensor | None = None  # gSDE's noise for each hidden unit, [units, actions or 1]
    sde_layer: int = 0  # how many layers come before those units
    values: bool = False  # whether its outputs are action values
    masked: bool = False
    learner: str = "ppo"  # the nearest of ours


def refuse(model: Model, cause: str) -> NoReturn:
    raise UsageError(f"{model.path} cannot be imported, because {cause}.")


def read_actor(model: Model) -> Actor:
    module, name = model.policy_class
    family, options, weights = _FAMILIES.get(module), model.policy_kwargs, model.weights
    if family is None:
        refuse(
            model,
            f"its policy is {name}, from {module}. Those that carry over are the stock policies of PPO, A2C, SAC, TD3, "
            "DDPG and DQN, and of sb3-contrib's TRPO, MaskablePPO, TQC, QR-DQN and ARS",
        )
    if (extractor := options.get("features_extractor_class")) is not None:
        module, name = pickles.origin(extractor)
        if module != "stable_baselines3.common.torch_layers" or name not in _EXTRACTORS:
            refuse(model, f"it has a features extractor of its own, {name}, and no code is run from the file")

    prefix = {"sac": "actor.", "td3": "actor.", "dqn": "q_net.", "qrdqn": "quantile_net."}.get(family, "")
    cnns = _cnns(model, f"{prefix}features_extractor")
    activation = _activation(model, default="tanh" if family in ("ppo", "maskable_ppo") else "relu")
    continuous = isinstance(model.action_space, Box)
    match family:
        case "ppo" | "maskable_ppo":  # before version 1.8, some layers could be shared with the value
            layers = _layers(weights, "mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net")
            actor = Actor(cnns, layers, activation, bool(options.get("squash_output")), masked=family != "ppo")
            if continuous:
                _free_noise(actor, weights["log_std"], options)
        case "sac":
            actor = Actor(cnns, _layers(weights, "actor.latent_pi", "actor.mu"), activation, True, learner="sac")
            if "actor.log_std" in weights:
                _free_noise(actor, weights["actor.log_std"], options)
                _clip_means(model, actor, float(options.get("clip_mean", 2.0)))
            else:
                (actor.log_std,) = _layers(weights, "actor.log_std")
        case "td3":
            actor = Actor(cnns, _layers(weights, "actor.mu"), activation, True, learner="sac")
        case "dqn":
            actor = Actor(cnns, _layers(weights, "q_net.q_net"), activation, values=True, learner="dqn")
        case "qrdqn":  # it acts on the mean of its quantiles, which is linear in the last layer
            *hidden, last = _layers(weights, "quantile_net.quantile_net")
            mean = Layer(*(part.unflatten(0, (options.get("n_quantiles", 200), -1)).mean(0) for part in last))
            actor = Actor(cnns, [*hidden, mean], activation, values=True, learner="dqn")
        case _:
            is_mlp = model.policy_class[1] != "ARSLinearPolicy"
            layers = _layers(weights, "action_net", with_bias=options.get("with_bias", is_mlp))
            actor = Actor(cnns, layers, activation, continuous and options.get("squash_output", is_mlp), learner="ars")
    if continuous and family in ("td3", "ars"):
        actor.log_std = torch.full_like(actor.layers[-1].bias, math.log(_USUAL_NOISE))
    return actor


def _layers(weights: dict[str, Tensor], *modules: str, with_bias: bool = True) -> list[Layer]:
    """Those of some modules, in order. Each is one layer or a `Sequential`."""
    layers = []
    for module in modules:
        found = filter(None, (re.fullmatch(rf"({re.escape(module)}(?:\.(\d+))?)\.weight", name) for name in weights))
        for match in sorted(found, key=lambda match: int(match[2] or 0)):
            weight = weights[match[0]]
            layers.append(Layer(weight, weights[f"{match[1]}.bias"] if with_bias else weight.new_zeros(len(weight))))
    return layers


def _cnns(model: Model, extractor: str) -> dict[str, list[Layer]]:
    cnns = {}
    for path in Observations(model.observation_space).leaves:
        module = extractor if path == ROOT else f"{extractor}.extractors{path.removeprefix(ROOT)}"
        if layers := _layers(model.weights, f"{module}.cnn", f"{module}.linear"):
            cnns[path] = layers
    return cnns


def _activation(model: Model, default: str) -> str:
    if (given := model.policy_kwargs.get("activation_fn")) is None:
        return default
    module, name = pickles.origin(given)
    known = {kind.__name__: setting for setting, kind in ACTIVATIONS.items()}
    if module != "torch.nn.modules.activation" or name not in known:
        name = f"{name}, from {module}" if isinstance(given, type) else "a function"
        refuse(model, f"its activation_fn is {name}, and the built-in layers have only PyTorch's {', '.join(known)}")
    return known[name]


def _free_noise(actor: Actor, log_std: Tensor, options: dict[str, Any]) -> None:
    actor.sde_layer = len(actor.layers) - 1
    if log_std.ndim == 1:
        actor.log_std = log_std
    elif options.get("use_expln"):
        actor.sde_std = torch.where(log_std > 0, log_std.clamp(min=0).log1p() + 1, log_std.exp())
    else:
        actor.sde_std = log_std.exp()


def _clip_means(model: Model, actor: Actor, limit: float) -> None:
    """With gSDE, SAC clips its means. One more layer does that: clip(x) = relu(x + limit) - relu(x - limit) - limit."""
    if limit <= 0:
        return
    if actor.activation != "relu":
        refuse(model, f"gSDE's clip_mean carries over only with ReLU, and its activation is {actor.activation}")
    weight, bias = actor.layers.pop()
    identity = torch.eye(len(bias), dtype=bias.dtype)
    actor.layers.append(Layer(torch.cat([weight, weight]), torch.cat([bias + limit, bias - limit])))
    actor.layers.append(Layer(torch.cat([identity, -identity], 1), torch.full_like(bias, -limit)))
