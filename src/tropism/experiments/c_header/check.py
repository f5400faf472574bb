"""Compiling a header, playing random episodes with it, and comparing each step with the policy's."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from tropism.errors import RunError
from tropism.experiments.c_header.layout import Layout, as_float
from tropism.policy import Inputs, Policy
from tropism.spaces import MASK
from tropism.threads import limited

_STEPS, _EPISODE = 64, 16
_TOLERANCE = 1e-3
_PLAYER = """
#include "exported.h"
#include <stdio.h>

int main(void) {{
    static float obs[{NAME}_OBS_SIZE], state[{NAME}_STATE_SIZE], action[{NAME}_ACTION_SIZE];
    static bool mask[{width} + 1];
    double value;
    for (int step = 0; step < {steps}; step++) {{
        for (int i = 0; i < {NAME}_OBS_SIZE + {width}; i++) {{
            if (scanf("%lf", &value) != 1) return 1;
            if (i < {NAME}_OBS_SIZE) obs[i] = (float)value;
            else mask[i - {NAME}_OBS_SIZE] = value > 0;
        }}
        if (step % {episode} == 0)
            for (int i = 0; i < {NAME}_STATE_SIZE; i++) state[i] = 0;
        {name}_act(obs, step % 2 ? mask : NULL, state, action);
        for (int i = 0; i < {NAME}_STATE_SIZE; i++) printf("%.17g ", (double)state[i]);
        for (int i = 0; i < {NAME}_ACTION_SIZE; i++) printf("%.17g ", (double)action[i]);
    }}
    return 0;
}}
"""


def working_compiler() -> str | None:
    """The first that builds a program that runs here. Some systems have a `cc` that only offers to install one."""
    for compiler in ("cc", "gcc", "clang"):
        try:
            _run(compiler, {"main.c": "#include <math.h>\nint main(void) { return 0; }\n"}, "")
        except (OSError, subprocess.CalledProcessError):
            continue
        return compiler
    return None


def check(header: str, name: str, policy: Policy, layout: Layout, compiler: str) -> None:
    """Raise unless the header acts as the policy does."""
    obs, masks = _random_inputs(policy, layout)
    player = _PLAYER.format(name=name, NAME=name.upper(), width=masks.shape[1], steps=_STEPS, episode=_EPISODE)
    given = " ".join(map(repr, np.hstack([obs, masks[:, np.argsort(layout.mask)]]).ravel().tolist()))
    try:
        printed = _run(compiler, {"main.c": player, "exported.h": header}, given)
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip()[:1000] or error
        raise RunError(
            f"The header could not be built and run with {compiler}, so it was not written: {cause}"
        ) from error
    states, actions = np.split(np.array(printed.split(), float).reshape(_STEPS, -1), [layout.state_size], 1)
    with limited(1), torch.no_grad():
        agrees = _agrees(policy, layout, obs, masks, states, actions[:, layout.action])
    if not agrees:
        raise RunError("The header acts otherwise than the policy, so it was not written. Export as ONNX instead.")


def _run(compiler: str, files: dict[str, str], given: str) -> str:
    """Build main.c, and return what it prints when it reads `given`."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="ascii")
        program = str(Path(folder, "main.exe"))
        for command in ([compiler, "-std=c99", "main.c", "-o", program, "-lm"], [program]):
            done = subprocess.run(command, cwd=folder, input=given, capture_output=True, errors="replace", check=True)
        return done.stdout


def _random_inputs(policy: Policy, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Observations like those of training, which floats can carry, and masks for the odd steps. Both are [T, ...]."""
    rng, observer = np.random.default_rng(0), policy.observer
    obs = rng.standard_normal((_STEPS, layout.obs_size))
    for path, part in layout.obs.items():
        values = obs[:, part]
        if path in observer.numbers:
            values[:] = layout.mean[layout.numbers[path]] + layout.deviation[layout.numbers[path]] * values
        elif path in observer.bits:
            values[:] = values > 0
        else:
            starts, counts = np.transpose(observer.categories[path])
            values[:] = starts + rng.integers(counts, size=values.shape)
    obs = as_float(obs)
    for index, value in layout.constants.items():
        obs[obs[:, index] == as_float(value), index] = value
    masks = rng.random((_STEPS, policy.actions.logits)) < 0.5
    masks[::2] = True
    for edge, n in zip(policy.actions.edges, policy.actions.groups):
        masks[np.arange(_STEPS), edge + rng.integers(n, size=_STEPS)] = True
    return obs, masks


def _agrees(
    policy: Policy, layout: Layout, obs: np.ndarray, masks: np.ndarray, states: np.ndarray, actions: np.ndarray
) -> bool:
    """The policy takes each step from the header's own last state, so that rounding cannot build up in a core."""
    space, hidden_size = policy.actions, policy.memory.state_size
    leaves = {path: obs[:, part].reshape(_STEPS, *layout.leaves[path].shape) for path, part in layout.obs.items()}
    before = np.roll(states, 1, 0).astype(np.float32)
    inputs = Inputs(
        leaves if space.continuous else leaves | {MASK: masks},
        np.arange(_STEPS) % _EPISODE == 0,
        before[:, layout.last_action] if policy.recurrent else np.zeros((_STEPS, space.size), np.float32),
        np.zeros(_STEPS) if layout.reward is None else obs[:, layout.reward],
    )
    params, _, hidden = policy(inputs.select(None).tensors(policy.device), torch.from_numpy(before[:, :hidden_size]))
    if not np.allclose(states[:, :hidden_size], hidden.numpy(), rtol=_TOLERANCE, atol=_TOLERANCE):
        return False

    # Rounding may break a tie either way, so any action passes that outputs within the tolerance would give.
    raw, kept, n = policy.head.mode(params[0]).double().numpy(), states[:, layout.last_action], space.choices
    slack = _TOLERANCE * max(np.abs(raw[:, n:]).max(initial=0), 1) * (np.arange(space.size) >= n)
    if policy.recurrent and not np.isclose(kept, raw, rtol=0, atol=slack)[:, n:].all():
        return False
    least, most = (as_float(space.decode(raw + shift)).reshape(actions.shape) for shift in (-slack, slack))
    if space.dtype == np.float16:  # C has no such type, so the header leaves this rounding to its caller
        actions = actions.astype(np.float16)
    if not ((least <= actions) & (actions <= most))[:, n:].all():
        return False
    if policy.recurrent and (as_float(kept[:, :n] + space.starts) != actions[:, :n]).any():
        return False
    logits = params[0, :, : space.logits].numpy()
    margin = _TOLERANCE * np.abs(logits[masks]).max(initial=0)
    for group, start, chosen in zip(np.split(logits, space.edges[1:-1], 1), space.starts, actions.T):
        is_chosen = as_float(start + np.arange(group.shape[1])) == chosen[:, None]
        if not (is_chosen & (group >= group.max(1, keepdims=True) - margin)).any(1).all():
            return False
    return True
