"""A run as a notebook shows it."""

import base64
import html
import io
from collections.abc import Mapping, Sequence
from typing import Any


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
