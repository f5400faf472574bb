"""A policy as one ONNX file, which acts as `policy.act` does and needs nothing else."""

import copy
import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tropism import storage
from tropism.capture import unvalidated
from tropism.errors import RunError, require
from tropism.nets.images import ImageEncoder
from tropism.policy import Inputs, Policy
from tropism.spaces import MASK
from tropism.threads import limited
from tropism.version import __version__

_OPSET = 18
_MEANINGS = {
    MASK: "True where an action is legal, with the groups of all discrete parts end to end.",
    "state": "Zeros at an episode's start, and after that the last step's next_state.",
    "reward": "The last step's reward. It is ignored at an episode's start.",
    "action": "The greedy action, in the environment's own units and dtype.",
    "next_state": "The next step's state.",
}


class _Step(nn.Module):
    """One greedy step for a batch, from the environment's observations to the environment's actions.

    The state is the core's, then the last raw action, then a 1 that says the episode has begun. So zeros start one.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy).cpu().requires_grad_(False)
        for module in self.policy.modules():
            if isinstance(module, ImageEncoder):
                module.bfloat16_inside = False
        actions = policy.actions
        self.sizes = [policy.memory.state_size, actions.size, 1]
        self.outputs = [".".join(["action", *map(str, part.route)]) for part in actions.parts]
        self.outputs += ["next_state"] * policy.recurrent
        for name in ("starts", "offset", "scale", "low", "high", "mask_order"):
            self.register_buffer(name, torch.tensor(getattr(actions, name)))

    def example(self, batch: int) -> dict[str, np.ndarray]:
        """Random inputs, by name."""
        policy, rng, inputs = self.policy, np.random.default_rng(batch), {}
        for path, leaf in copy.deepcopy(policy.observer.observations.plain).items():
            leaf.seed(batch)
            values = np.array([leaf.sample() for _ in range(batch)], leaf.dtype)
            inputs[path] = values.clip(-10, 10) if values.dtype.kind == "f" else values
        for padded in policy.observer.observations.sets.values():
            inputs |= padded.random(batch)
        if not policy.actions.continuous:
            inputs[MASK] = np.ones((batch, policy.actions.logits), bool)
        if policy.recurrent:
            inputs["state"] = rng.random((batch, sum(self.sizes)), np.float32).round()
            if policy.settings.reward_input:
                inputs["reward"] = rng.standard_normal(batch, np.float32)
        return inputs

    def forward(self, given: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        obs = {name: value[None] for name, value in given.items() if name not in ("state", "reward")}
        if MASK in obs and self.policy.actions.nested:
            obs[MASK] = obs[MASK][..., self.get_buffer("mask_order")]
        zeros = torch.zeros(next(iter(given.values())).shape[0], sum(self.sizes))
        hidden, last_action, begun = given.get("state", zeros).split(self.sizes, 1)
        inputs = Inputs(obs, begun.T == 0, last_action[None], given.get("reward", zeros[:, 0])[None])
        params, _, hidden = self.policy(inputs, hidden)
        raw = self.policy.head.mode(params[0])
        if not self.policy.recurrent:
            return self._decode(raw)
        return *self._decode(raw), torch.cat([hidden, raw, torch.ones_like(begun)], 1)

    def _decode(self, raw: Tensor) -> tuple[Tensor, ...]:
        """`Actions.decode` on tensors, part by part."""
        actions, decoded = self.policy.actions, []
        for _, space, columns in actions.parts:
            dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
            if columns.start < actions.choices:
                values = raw[:, columns].long() + self.get_buffer("starts")[columns]
            else:
                own = slice(columns.start - actions.choices, columns.stop - actions.choices)
                scale, offset, low, high = (self.get_buffer(name)[own] for name in ("scale", "offset", "low", "high"))
                values = (raw[:, columns].double() * scale + offset).maximum(low).minimum(high)
                values = values if dtype.is_floating_point else values.round()
            decoded.append(values.reshape(-1, *space.shape).to(dtype))
        return tuple(decoded)


def write_onnx(policy: Policy, path: Path) -> None:
    """Write a file that takes a batch of observations and gives their greedy actions, once onnxruntime has tried it."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, "onnx")
    step = _Step(policy).eval()
    with limited(1), torch.no_grad():
        model = _trace(step)
        if not policy.actions.continuous and not policy.notes.get("masked"):
            _make_mask_optional(model.graph, policy.actions.logits)
        _describe(model, policy)
        content = model.SerializeToString()
        _verify(content, step)
    with storage.replacing(path) as partial:
        partial.write_bytes(content)


def _trace(step: _Step) -> Any:
    example = _tensors(step.example(2))
    batch = torch.export.Dim("batch", max=2**31)  # PyTorch 2.6 and 2.7 cannot prove a slice right for an unbounded size
    try:
        step(example)
        with _quietly(), unvalidated(), _symbolic_len(step.policy):
            # Traced apart, since older exporters fall back on a trace that fixes the batch size and every branch.
            shapes = ({name: {0: batch} for name in example},)
            with _KeptWeights():
                traced = torch.export.export(step, (example,), dynamic_shapes=shapes, strict=False)
            if torch.__version__ < "2.8":  # they also need batch normalisation spelt out
                aten = torch.ops.aten
                batch_norm = [aten._native_batch_norm_legit_no_training, aten._native_batch_norm_legit]
                traced = traced.run_decompositions(torch._decomp.get_decompositions(batch_norm))
            program = torch.onnx.export(
                traced,
                input_names=list(example),
                output_names=step.outputs,
                dynamic_shapes=shapes,
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # tracing's errors have no base class of their own
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        hint = " Your own module must pass torch.export at any batch size." if step.policy.user_modules else ""
        raise RunError(f"PyTorch could not export the policy: {cause}.{hint}") from error
    assert program is not None
    return program.model_proto


class _KeptWeights(TorchFunctionMode):
    """Skips `weight.data = ...`, which cannot be traced. After one call, a constraint written so changes nothing."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if getattr(function, "__self__", None) is Tensor.data and isinstance(args[0], nn.Parameter):
            return args[0].detach() if function.__name__ == "__get__" else None
        return function(*args, **kwargs or {})


@contextmanager
def _symbolic_len(policy: Policy) -> Iterator[None]:
    """Python's `len` gives a plain number, with which a user's module would fix the size of the batch."""
    parts = [part for module in policy.given_modules().values() for part in module.modules()]
    homes = {type(part).__module__ for part in parts if not type(part).__module__.startswith("torch.")}
    spaces = [vars(sys.modules[home]) for home in homes & sys.modules.keys() if not hasattr(sys.modules[home], "len")]
    for names in spaces:
        names["len"] = lambda x: x.shape[0] if isinstance(x, Tensor) else len(x)
    try:
        yield
    finally:
        for names in spaces:
            del names["len"]


def _make_mask_optional(graph: Any, width: int) -> None:
    """Give it a default, a row that allows everything. Few runtimes have ONNX's own optional type."""
    onnx = require("onnx", "onnx")
    mask = next(value for value in graph.input if value.name == MASK)
    mask.type.tensor_type.shape.dim[0].dim_param = "rows"  # the batch's, or one for all of it
    graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, width), bool), MASK))
    del graph.value_info[:]


def _describe(model: Any, policy: Policy) -> None:
    """Say how the file is used, and take out what the exporter notes about this machine, such as source paths."""
    onnx, graph = require("onnx", "onnx"), model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]
    for value in (*graph.input, *graph.output):
        value.doc_string = _MEANINGS.get(
            value.name.partition(".")[0], "An observation, as the environment gave it in training."
        )
        if any(value.name in padded.leaves for padded in policy.observer.observations.sets.values()):
            value.doc_string = "Part of a Sequence or a Graph: its items, then zeros. A mask is true for the items."
    facts = {
        "format": storage.FORMAT,
        **{name: policy.notes.get(name) for name in ("algo", "env", "steps", "task")},
        "observation_space": str(policy.observation_space),
        "action_space": str(policy.action_space),
        "observations": policy.observer.observations.routes,
    }
    model.producer_name, model.producer_version = "tropism", __version__
    model.doc_string = "A greedy policy. The first axis of every input and output is the batch.\n" + "\n".join(
        f"{value.name}: {value.doc_string}" for value in (*graph.input, *graph.output)
    )
    onnx.helper.set_model_props(model, {"tropism": json.dumps(facts, default=str)})


def _verify(content: bytes, step: _Step) -> None:
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for batch in (1, 5):
        example = step.example(batch)
        try:
            found = runtime.InferenceSession(content, options, ["CPUExecutionProvider"]).run(None, example)
        except Exception as error:  # its errors have no base class of their own
            raise RunError(f"onnxruntime cannot run the exported policy, so it was not written: {error}") from error
        for name, ours, theirs in zip(step.outputs, step(_tensors(example)), found):
            tolerance = 1e-3 * max(ours.double().abs().max().item(), 1) if ours.is_floating_point() else 0
            if ours.shape != theirs.shape or not np.allclose(ours.numpy(), theirs, rtol=0, atol=tolerance):
                raise RunError(
                    f"The exported policy gives another {name} than the live one, so it was not written. "
                    "Does a module of yours draw random numbers, or keep a state of its own?"
                )


def _tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that we do not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
