"""What the page's figures share. An episode has the same colour and the same label in all of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from tropism.analysis.html import figure, panels
from tropism.analysis.recording import Recording
from tropism.analysis.targets import Plane

PHASE = "phase (cycles)"
_GAPS = LinearSegmentedColormap.from_list("gaps", [(0, "0.9"), (0.01, "#f6c9c4"), (1, "#b3121b")])


def colours(recording: Recording) -> list[Any]:
    names = list(dict.fromkeys(recording.conditions))
    palette = colormaps["turbo"](np.linspace(0.06, 0.94, len(names)))
    return [palette[names.index(name)] for name in recording.conditions]


def label(recording: Recording, episode: int) -> str:
    name = recording.conditions[episode]
    return f"{name} (held out)" if name in recording.held_out else name


def spread_of_episodes(recording: Recording, most: int) -> list[int]:
    """The first episode of each condition, or of `most` conditions from the first to the last."""
    firsts = [recording.conditions.index(name) for name in dict.fromkeys(recording.conditions)]
    count = min(most, len(firsts))
    places = np.linspace(0, len(firsts) - 1, count).round() if count > 1 else [len(firsts) // 2]
    return [firsts[int(place)] for place in places]


def times(recording: Recording, steps: int) -> np.ndarray:
    return (recording.first_step + np.arange(steps)) * (recording.dt or 1)


def time_label(recording: Recording) -> str:
    return "time (s)" if recording.dt else "step"


def lines(
    panel: Any, recording: Recording, x: np.ndarray, y: np.ndarray, episodes: Sequence[int] | None = None, **style: Any
) -> None:
    """A line for each row of y [episode, step], dashed where its condition was held out. NaN is not drawn.

    The rows are the recording's `episodes`, by default all.
    """
    palette = colours(recording)
    for xs, ys, episode in zip(np.broadcast_to(x, y.shape), y, episodes or range(len(y))):
        dashes = "--" if recording.conditions[episode] in recording.held_out else "-"
        panel.plot(xs, ys, **{"color": palette[episode], "ls": dashes, "lw": 1.2} | style)


def paths(panel: Any, recording: Recording, plane: Plane, positions: np.ndarray, **style: Any) -> None:
    """Every marker's path in a plane, in millimetres, from `positions` [episode, step, marker, 3]."""
    for marker in np.moveaxis(1000 * positions @ plane.axes.T, 2, 0):
        lines(panel, recording, marker[..., 0], marker[..., 1], **style)
    panel.set_aspect("equal", adjustable="datalim")


def gaps(missing: Mapping[str, np.ndarray], dt: float | None, what: str, channel: str) -> list[str]:
    """A figure of how much is missing and where, from [step, channel] for each condition. Nothing if nothing is."""
    if not any(block.any() for block in missing.values()):
        return []
    canvas, (panel,) = panels(1, 1, 0.9 + 0.25 * len(missing))
    for row, block in enumerate(missing.values()):
        extent = (0, len(block) * (dt or 1), row + 0.4, row - 0.4)
        panel.imshow(block.mean(axis=1)[None], _GAPS, vmin=0, vmax=1, aspect="auto", extent=extent)
    labels = [f"{name}: {block.mean():.0%}" for name, block in missing.items()]
    panel.set_yticks(range(len(missing)), labels, parse_math=False)
    span = (0, max(map(len, missing.values())) * (dt or 1))
    panel.set(xlabel="time (s)" if dt else "step", xlim=span, ylim=(len(missing) - 0.5, -0.5))
    share = np.concatenate(list(missing.values())).mean()
    caption = (
        f"{share:.1%} of the {what} are missing, and are not scored. They are in red, paler if some {channel} remain."
    )
    return [figure(canvas, caption)]


def grid(count: int, height: float, **sharing: Any) -> tuple[Figure, np.ndarray]:
    """`count` panels in rows of three or four."""
    columns = min(count, 3 if count in (5, 6, 9) else 4)
    canvas, axes = panels(-(-count // columns), columns, height if count > columns else max(height, 2.6), **sharing)
    for panel in axes[count:]:
        panel.remove()
    for panel in axes[:count]:
        panel.locator_params(nbins=4)
    # Margins by hand: with a dozen panels, measuring their labels takes longer than drawing them.
    canvas.set_layout_engine(None)
    inch = 1 / canvas.get_figheight()
    canvas.subplots_adjust(left=0.08, right=0.99, bottom=0.6 * inch, top=1 - 0.3 * inch, wspace=0.27, hspace=0.3)
    return canvas, axes[:count]
