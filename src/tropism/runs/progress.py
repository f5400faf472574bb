"""What a run shows in a terminal or a notebook: its progress, and its learning curve."""

import base64
import html
import io
import math
import sys
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TextIO, cast

import numpy as np

from tropism.muscles.tasks.verdict import errors_in
from tropism.runs.compiling import working_time
from tropism.runs.console import Forgiving

_LINE_SECONDS, _BAR_SECONDS = 10.0, 0.25
_BLOCKS = " ▁▂▃▄▅▆▇█"


class Progress:
    """A bar with the return, speed and time left, or a plain line now and then where there is no terminal.

    Time spent on compiling kernels counts in neither the speed nor the time left.
    """

    def __init__(self, title: str, steps: int, horizon: int, suited: Mapping[str, Any]) -> None:
        self._first, self._horizon = steps, horizon
        self._began = self._printed = self._updated = working_time()
        self._eval_return = math.nan
        self._errors: tuple[float, float] | None = None  # at a muscle task's latest evaluation
        self._bar: Any = None
        self._out = cast(TextIO, Forgiving(sys.stdout))
        print(title, file=self._out, flush=True)
        if suited:
            chosen = ", ".join(f"{name}={_shown(value)}" for name, value in suited.items())
            print(f"Chosen for this task: {chosen}", file=self._out, flush=True)
        if self._out.isatty():
            from rich import console, progress

            columns = progress.BarColumn(None), "{task.description}"
            self._bar = progress.Progress(*columns, console=console.Console(file=self._out), transient=True)
            self._task = self._bar.add_task("starting", total=horizon, completed=steps)
            self._bar.start()

    def update(self, steps: int, horizon: int, metrics: Mapping[str, float], most_seconds: float = math.inf) -> None:
        """`most_seconds` is what is left of any `minutes`."""
        self._horizon, self._most_seconds = horizon, most_seconds
        now = self._updated = working_time()
        self._eval_return = metrics.get("eval_return", self._eval_return)
        self._errors = errors_in(metrics, "eval_") or self._errors
        if self._bar:
            self._bar.update(
                self._task, total=horizon, completed=steps, description=self._status(steps, metrics["return"], now)
            )
        elif "eval_return" in metrics or now - self._printed >= _LINE_SECONDS:
            self._printed = now
            print(self._status(steps, metrics["return"], now), file=self._out, flush=True)

    def evaluating(self, steps: int, ended: int) -> None:
        """Called after each step of an evaluation."""
        now = working_time()
        if now - max(self._printed, self._updated) >= (_BAR_SECONDS if self._bar else _LINE_SECONDS):
            self._printed, text = now, f"{steps:,} steps  evaluating: {ended} episodes so far"
            self._bar.update(self._task, description=text) if self._bar else print(text, file=self._out, flush=True)

    def _status(self, steps: int, mean_return: float, now: float) -> str:
        speed = max(steps - self._first, 1) / max(now - self._began, 1e-6)
        left = timedelta(seconds=round(min(max(self._horizon - steps, 0) / speed, self._most_seconds)))
        returns = {"return": mean_return, "eval": self._eval_return}
        scores = [f"{name} {value:.5g}" for name, value in returns.items() if not math.isnan(value)]
        if self._errors:
            scores.append(f"error {1000 * self._errors[0]:.1f} mm (still {1000 * self._errors[1]:.0f})")
        return "  ".join([f"{steps:,} steps", *scores, f"{speed:,.0f}/s", f"{left} left"])

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def curve(rows: Sequence[Mapping[str, Any]], width: int = 60, height: int = 6) -> str:
    """The training return against steps, drawn in text. Empty if there is nothing to draw."""
    points = np.array([(row["steps"], row["return"]) for row in rows if "return" in row]).reshape(-1, 2)
    if len(points) < 2:
        return ""
    steps, returns = points.T
    columns = np.interp(np.linspace(0, steps[-1], 16 * width), steps, returns).reshape(width, -1).mean(axis=1)
    low, high = columns.min(), columns.max()
    eighths = 1 + np.rint((columns - low) / ((high - low) or 1) * (8 * height - 1)).astype(int)
    blocks = _BLOCKS if "utf" in Forgiving(sys.stdout).encoding.lower() else " ...:::##"
    labels = {height - 1: f"{high:.4g}", height // 2: "return", 0: f"{low:.4g}"}
    lines = [
        f"{labels.get(level, ''):>10} " + "".join(blocks[n] for n in np.clip(eighths - 8 * level, 0, 8))
        for level in reversed(range(height))
    ]
    return "\n".join([*lines, f"{'':>10} 0" + f"{steps[-1]:,.0f} steps".rjust(width - 1)])


def curve_html(title: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """The title, over the training and evaluation returns against steps."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="steps", ylabel="return")
    for name, label, style in (("return", "training", "-"), ("eval_return", "evaluation", "o")):
        if points := [(row["steps"], row[name]) for row in rows if name in row]:
            axes.plot(*zip(*points), style, label=label, markersize=4)
    heading = f"<p><code>{html.escape(title)}</code></p>"
    if not axes.lines:
        return heading
    axes.legend(frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'{heading}<img alt="Return against steps" src="data:image/png;base64,{encoded}">'
