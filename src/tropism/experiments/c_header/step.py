"""One greedy step of a policy as C statements: normalising, the recorded policy, and what `Actions.decode` does."""

import copy
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from tropism.capture import OneRow, Refused
from tropism.capture.c_source import CSource, literal, table
from tropism.errors import UsageError
from tropism.experiments.c_header.layout import Layout
from tropism.fused import example_row, leaf_sizes, step_on_row
from tropism.policy import Policy

ROUTINES = """
static inline double $name_clip(double x, double low, double high) {
    return x < low ? low : x > high ? high : x;
}

static inline double $name_compress(double x, double knee, double tail) {
    double within = $name_clip(x, -knee, knee);
    return within + tail * (x - within);
}"""


def refuse(cause: str) -> NoReturn:
    raise UsageError(f"A C header cannot hold this policy, because {cause}. Export it as ONNX instead.")


def _greedy_step(policy: Policy, width: int, x: Tensor) -> Tensor:
    """From a row of `width` numbers and then the mask, to the next state and the raw action."""
    params, state = step_on_row(policy, x[:, :width], x[:, width:] != 0 if policy.actions.choices else None)
    return torch.cat([state, policy.head.mode(params)], 1)


class Step:
    """The `statements` read `obs` and `mask`, move `state` and write `action`. They refer to the constant `tables`."""

    def __init__(self, policy: Policy, layout: Layout) -> None:
        self.policy, self.layout = copy.deepcopy(policy), layout
        self.tables: list[str] = []
        self.statements: list[str] = []
        filled = self._observe()
        row = example_row(self.policy)
        example = torch.cat([row, torch.ones(1, policy.actions.logits)], 1)
        try:
            program = OneRow(partial(_greedy_step, self.policy, row.shape[1]), example, padded=False)
            source = CSource(program)
        except Refused as refusal:
            refuse(str(refusal))
        sizes = {"x": program.inputs, "y": program.outputs, "work": source.work_size + 1}
        self.statements.insert(0, f"float {', '.join(f'{name}[{size}]' for name, size in sizes.items())};")
        self.local_floats = sum(sizes.values())
        if policy.recurrent:
            self._recall(filled)
        for index, place in enumerate(layout.mask, row.shape[1]):
            self.statements.append(f"x[{index}] = !mask || mask[{place}];")
        self.statements += ["(void)mask, (void)state, (void)x, (void)work;", "", *source.statements, ""]
        self.tables += source.tables
        if policy.recurrent:
            self._each(program.outputs, "state[i] = y[i];")
            self.statements.append(f"state[{layout.begun}] = 1.0f;")
        self._decode(raw=policy.memory.state_size)

    def _observe(self) -> int:
        """Begin the row with the observation's leaves, and give how many numbers they are."""
        layout, observer = self.layout, self.policy.observer
        if normalised := observer.normalizer.enabled and observer.numbers and not self.policy.reads_raw_numbers:
            mean, deviation = self._table("mean", layout.mean), self._table("deviation", layout.deviation)
            tail = self._table("tail", observer.normalizer.tail)
            knee, clip = observer.normalizer.knee, observer.normalizer.clip
        filled = 0
        for path, size in leaf_sizes(observer).items():
            value, place = f"obs[{layout.obs[path].start} + i]", f"{filled} + i"
            if path in observer.numbers and normalised:
                value = f"(double)(float){value}" if layout.leaves[path].dtype == np.float32 else value
                score = f"({value} - {mean}[{place}]) / {deviation}[{place}]"
                value = f"$name_clip($name_compress({score}, {knee}, {tail}[{place}]), {-clip}, {clip})"
            elif path in observer.categories and path in layout.too_fine and not self.policy.user_modules:
                starts, counts = zip(*observer.categories[path])  # a float holds them only if they count from 0
                observer.categories[path] = [(0, n) for n in counts]
                observer.observations.leaves[path].start *= 0
                value = f"({value} - {self._table(f'starts{filled}', starts)}[i])"
            self._each(size, f"x[{place}] = (float){value};")
            filled += size
        return filled

    def _recall(self, first: int) -> None:
        """The rest of the row: the start, the last action and reward, and the state."""
        policy, layout, size = self.policy, self.layout, self.policy.actions.size
        reward = "0" if layout.reward is None else f"obs[{layout.reward}]"
        if (normalizer := policy.observer.reward_normalizer) is not None:
            mean, scale = (literal(each.item(), "double") for each in normalizer.mean_and_scale())
            reward = f"(({reward} - ({mean})) * {scale})"
        self.statements.append(f"x[{first}] = !(state[{layout.begun}] > 0.0f);")
        self._each(size, f"x[{first + 1} + i] = state[{layout.last_action.start} + i];")
        self.statements.append(f"x[{first + 1 + size}] = state[{layout.begun}] > 0.0f ? (float){reward} : 0.0f;")
        self._each(policy.memory.state_size, f"x[{first + 2 + size} + i] = state[i];")

    def _decode(self, raw: int) -> None:
        """The raw action, which begins at y[raw], in the environment's units."""
        actions, places = self.policy.actions, self.layout.action
        for index, start in enumerate(actions.starts):
            self.statements.append(f"action[{places[index]}] = (double)y[{raw + index}] + {float(start)};")
        if not actions.dimensions:
            return
        tables = [self._table(name, getattr(actions, name)) for name in ("scale", "offset", "low", "high")]
        for _, space, columns in (part for part in actions.parts if part.columns.start >= actions.choices):
            scale, offset, low, high = (f"{each}[{columns.start - actions.choices} + i]" for each in tables)
            value = f"$name_clip((double)y[{raw + columns.start} + i] * {scale} + {offset}, {low}, {high})"
            value = value if space.dtype.kind == "f" else f"rint({value})"
            self._each(columns.stop - columns.start, f"action[{places[columns.start]} + i] = {value};")

    def _each(self, size: int, statement: str) -> None:
        self.statements.append(f"for (int i = 0; i < {size}; i++) {statement}")

    def _table(self, name: str, values: Any) -> str:
        """Add a constant array of doubles, and give its name."""
        self.tables.append(table(f"$name_{name}", np.asarray(values), "double"))
        return f"$name_{name}"
