"""What each part of a user's network's output means: by its name, or else by its type, its shape and its graph."""

from dataclasses import is_dataclass
from itertools import product
from typing import Any, NamedTuple, get_args

from gymnasium.spaces import MultiBinary
from torch import Tensor
from torch import distributions as kinds
from torch.nn.functional import softplus

from tropism.actions import Actions
from tropism.errors import UsageError
from tropism.nets.graphs import ancestors, last_nodes, last_operation, name_of, operands, weights_behind
from tropism.nets.heads import log_of
from tropism.nets.module_checks import RETURN_NO_SAMPLE, are_close, are_probabilities
from tropism.settings.policy import Output

*NAMES, SKIP = get_args(Output)
TRIAL_ROWS = 5
_SAME_AS = {"probs": "logits", "std": "log_std", "log_probs": "logits"}
_SLICING = ("Slice", "Select", "Split", "SplitWithSizes", "Unbind")

Reading = tuple[str, ...]
"""A name for each part."""


def parts_of(output: Any) -> tuple[list[Any], list[str] | None]:
    """The parts of what a module returned, and their names if they have any."""
    if is_dataclass(output):
        output = vars(output)
    if hasattr(output, "_asdict"):
        return list(output), list(output._fields)
    if hasattr(output, "keys"):
        return list(output.values()), [str(key) for key in output.keys()]  # noqa: SIM118
    return list(output) if isinstance(output, tuple | list) else [output], None


def parameters_of(name: str, part: Any, bits: bool) -> list[tuple[str, Tensor]]:
    """A named part as logits, means, log standard deviations or values. With `bits`, a probability is that of a 1."""
    if name == "probs":
        return [("logits", log_of(part) - log_of(1 - part) if bits else log_of(part))]
    if name == "std":
        return [("log_std", part.log())]
    if name != "distribution":
        return [(name, part)]
    part = unwrapped(part)
    if isinstance(part, kinds.Categorical | kinds.OneHotCategorical | kinds.Bernoulli):
        return [("logits", part.logits)]
    if isinstance(part, kinds.Normal):
        return [("mean", part.loc), ("log_std", part.scale.log())]
    raise UsageError(
        f"The module given as network= returns a {type(part).__name__}. A policy's actions are drawn from a "
        "Categorical, a Bernoulli or a Normal, so return one of those, or its parameters."
    )


def unwrapped(distribution: Any) -> Any:
    """Without any `Independent`, and without the tanh that SAC's head applies itself."""
    while isinstance(distribution, kinds.Independent) or is_squashed(distribution):
        distribution = distribution.base_dist
    return distribution


def is_squashed(distribution: Any) -> bool:
    while isinstance(distribution, kinds.Independent):
        distribution = distribution.base_dist
    steps = distribution.transforms if isinstance(distribution, kinds.TransformedDistribution) else ()
    return len(steps) == 1 and isinstance(steps[0], kinds.TanhTransform)


class Part(NamedTuple):
    """One part of the output, in trials on several rows."""

    value: Any  # with its graph
    rows: Tensor | None  # as [N, width], from weights that are not blank. None unless it is a tensor of floats
    is_shared: bool = False  # it is the same in every row, or has no rows
    is_random: bool = False

    @property
    def width(self) -> int:
        return 0 if self.rows is None else self.rows.shape[1]


def readings(parts: list[Part], states: list[int], actions: Actions) -> list[Reading]:
    """Every way to name the parts that leaves the fewest unexplained. `states` are those that could be the state."""
    found: dict[Reading, int] = {}
    usable = {k: part for k, part in enumerate(parts) if part.width and not part.is_random}
    for state in states or [-1]:
        rest = {k: part for k, part in usable.items() if k != state}
        policies = _policies(parts, rest, actions)
        needed = {k for policy in policies for k in policy} | set(states)
        for policy in policies:
            values = [k for k, part in rest.items() if k not in policy and _is_value(part, parts, policy)]
            for value in values or [-1]:
                names = policy | {state: "state", value: "value"}
                reading = tuple(names.get(k, SKIP) for k in range(len(parts)))
                found[reading] = sum(reading[k] == SKIP for k in needed | set(values))
    return [reading for reading, unexplained in found.items() if unexplained == min(found.values())]


def _policies(parts: list[Part], tensors: dict[int, Part], actions: Actions) -> list[dict[Any, str]]:
    """Each way to make the action's distribution of some parts."""
    if given := [k for k, part in enumerate(parts) if isinstance(part.value, kinds.Distribution)]:
        return [dict.fromkeys(given, "distribution")]
    if actions.choices and actions.dimensions:
        return [{k: "logits"} for k in _sources(tensors, actions.width, actions.width + actions.dimensions)]
    if actions.choices:
        distinct: dict[int, Tensor] = {}
        for k in _sources(tensors, actions.logits, actions.size if isinstance(actions.space, MultiBinary) else 0):
            rows: Any = tensors[k].rows
            chances = rows / rows.sum(1, True) if are_probabilities(rows) else rows.softmax(1)
            if not any(are_close(chances, other) for other in distinct.values()):
                distinct[k] = chances
        heads = [k for k, part in tensors.items() if part.width > 1]
        choices = [[k] for k in distinct] or [heads] * (tuple(tensors[k].width for k in heads) == actions.groups)
        return [
            {k: "probs" if gives_probabilities(tensors[k], actions) else "logits" for k in each} for each in choices
        ]
    fitting = _sources(tensors, actions.dimensions)
    fitting += [k for k, part in tensors.items() if part.width == 1 and k not in fitting and _as_deviation(part)]
    policies: list[dict[Any, str]] = [{k: "mean"} for k in _sources(tensors, 2 * actions.dimensions)]
    for mean, other in product(fitting, [None, *fitting]):
        if mean != other and not _as_deviation(tensors[mean]):
            names = [""] if other is None else _as_deviation(tensors[other]) or _either(tensors[other])
            policies += [{mean: "mean"} | ({other: name} if name else {}) for name in names]
    return [policy for policy in policies if not fitting or next(iter(policy)) in fitting]


def gives_probabilities(part: Part, actions: Actions) -> bool:
    of_bits = isinstance(actions.space, MultiBinary) and part.width == actions.size
    return are_probabilities(part.value.reshape(TRIAL_ROWS, -1), of_bits)


def _either(part: Part) -> list[str]:
    return ["log_std", "std"] if (part.value > 0).all() else ["log_std"]


def _sources(tensors: dict[int, Part], *widths: int) -> list[int]:
    """The parts of these widths, without those that are computed from another of them and need no further weight."""
    fitting = {k: part.value for k, part in tensors.items() if part.width in widths}

    def follows_from(x: Tensor, source: Tensor) -> bool:
        comes_from = source.grad_fn is not x.grad_fn and (source.grad_fn in ancestors(x) or source.grad_fn is None)
        return comes_from and source.requires_grad and weights_behind(x) == weights_behind(source)

    return [k for k, x in fitting.items() if not any(follows_from(x, y) for y in fitting.values() if y is not x)]


def _as_deviation(part: Part) -> list[str]:
    """The names that a part can have if it is plainly a deviation, and none if it could as well be a mean."""
    for node in last_nodes(part.value):
        name = name_of(node)
        if name in ("Exp", "Softplus"):
            inner = node._saved_result if name == "Exp" else softplus(node._saved_self, node._saved_beta)
            if inner.numel() == part.value.numel() and (part.value.flatten() < inner.flatten() - 0.1).all():
                return ["log_std"]  # a soft lower bound, which is negative
            return ["std"] if (part.value > 0).all() else []
        low, high = (getattr(node, f"_saved_{end}", None) for end in ("min", "max"))
        if name == "Clamp" and isinstance(low, int | float) and isinstance(high, int | float) and low < -abs(high):
            return ["log_std"]
        if name not in ("Add", "Sub", "Mul", "Clamp", "ClampMin") or operands(node) > 1:
            break
    return _either(part) if part.is_shared else []


def _is_value(part: Part, parts: list[Part], policy: dict[Any, str]) -> bool:
    """One number for each row, which the action's distribution does not determine as it does an entropy."""
    if part.width != 1 or _as_deviation(part):
        return False
    sources = [x for k, name in policy.items() for _, x in parameters_of(name, parts[k].value, False)]
    own = weights_behind(part.value).difference(*map(weights_behind, sources))
    return bool(own) or not part.value.requires_grad or last_operation(part.value) in _SLICING


def choose_reading(found: list[Reading], keys: list[str] | None, parts: list[Part], actions: Actions) -> Reading:
    """The one reading, which agrees with any names that the parts have."""
    keys = keys and [SKIP if _SAME_AS.get(key) in keys else key for key in keys]
    if keys and all(key in (*NAMES, SKIP) for key in keys):
        return tuple(keys)
    agreeing = [
        each for each in found if all(key not in (*NAMES, SKIP) or key == name for key, name in zip(keys or (), each))
    ]
    named = tuple(key if key in NAMES else SKIP for key in keys or ())
    if not agreeing and {"logits", "probs", "mean", "distribution"} & set(named):
        agreeing = [tuple(key if key in NAMES else name for key, name in zip(keys or (), each)) for each in found]
    agreeing = list(dict.fromkeys(agreeing))
    is_guess = any(name not in (key, SKIP, "distribution") for each in agreeing for key, name in zip(keys or (), each))
    has_sample = any(part.is_random for part in parts)
    guessed = {name for each in agreeing for name in each} - set(named)
    hides_normal = has_sample and bool(guessed & {"mean", "log_std", "std"})  # those may be a value and an entropy
    if len(agreeing) == 1 and not (is_guess or hides_normal):
        return agreeing[0]
    shapes = [f"{key}: " * bool(key) + describe(part.value) for key, part in zip(keys or [""] * len(parts), parts)]
    returns = f"The module given as network= returns ({', '.join(shapes)})"
    if hides_normal or (has_sample and not agreeing):
        raise UsageError(f"{returns}, some of it drawn at random. {RETURN_NO_SAMPLE} Or name those with outputs=.")
    if not agreeing:
        raise UsageError(
            f"{returns}, and none of those is the logits or the means of {actions.space}. Name the parts with "
            f"outputs=, from {', '.join(NAMES)}, and {SKIP} to skip one."
        )
    cause = f"not all of its names are among {', '.join(NAMES)}" if is_guess else "that can be read in several ways"
    raise UsageError(f"{returns}, and {cause}. Say what the parts are: {' or '.join(map(spelt, agreeing))}.")


def spelt(reading: Reading) -> str:
    return f"outputs={list(reading)}".replace("'", '"')


def describe(part: Any) -> str:
    """With N for the rows of a trial."""
    if not isinstance(part, Tensor):
        return type(part).__name__
    shape = [str(n) for n in part.shape]
    if str(TRIAL_ROWS) in shape:
        shape[shape.index(str(TRIAL_ROWS))] = "N"
    return f"[{', '.join(shape)}]"
