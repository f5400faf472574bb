"""The parts of a self-contained HTML page: no scripts, no links, and every figure inline. All text is escaped."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

_WIDTH = 10.5  # inches; at 96 pixels to the inch, the width of the page
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 1010px; margin: 2em auto;
       padding: 0 1em; }
h1 { font-size: 1.7em; margin-bottom: .3em; }
h2 { font-size: 1.25em; margin-top: 1.8em; border-bottom: 1px solid #d8dee4; }
.notice { padding: .6em 1em; border-left: 4px solid #57606a; background: #f6f8fa; }
.notice.bad { border-left-color: #cf222e; background: #ffebe9; }
summary { cursor: pointer; }
figure { margin: 1em 0; }
img { width: 100%; }
figcaption { color: #57606a; font-size: .9em; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; margin: .8em 0; font-variant-numeric: tabular-nums; }
th, td { padding: .2em .9em; text-align: right; border-bottom: 1px solid #eaeef2; }
th { border-bottom-color: #8c959f; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
"""


def page(title: str, parts: Iterable[str]) -> str:
    """A whole document, from parts that the other functions here made."""
    head = (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<h1>{escape(title)}</h1>"
    )
    text = "\n".join([head, *parts, "</body>\n</html>\n"])
    return text.encode(errors="replace").decode()  # a name that came from a path may not be UTF-8


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def notice(text: str, is_bad: bool = True) -> str:
    """A finding that the reader must not miss."""
    return f'<p class="notice{" bad" if is_bad else ""}">{escape(text)}</p>'


def folded(title: str, part: str) -> str:
    """A long part, shown when its title is clicked."""
    return f"<details><summary>{escape(title)}</summary>\n{part}\n</details>"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Cells are shown as `str` gives them, so format numbers first."""
    lines = [_row("th", header), *(_row("td", row) for row in rows)]
    return '<div class="scroll"><table>\n' + "\n".join(lines) + "\n</table></div>"


def _row(tag: str, cells: Sequence[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"


def key(colours: Mapping[str, Any]) -> str:
    """A legend as text, which shows any name in any script. `colours` are Matplotlib's."""
    swatch = '<span style="margin-right: 1.5em"><span style="color: {}">&#9632;</span>&nbsp;{}</span>'
    return "<p>" + " ".join(swatch.format(to_hex(colour), escape(name)) for name, colour in colours.items()) + "</p>"


def name_panel(panel: Axes, name: str) -> None:
    """Title a panel as typed. Matplotlib would take what stands between two dollar signs for mathematics."""
    panel.set_title(name, fontsize=10, parse_math=False, usetex=False)


def panels(rows: int = 1, columns: int = 1, height: float = 3.4, **sharing: Any) -> tuple[Figure, np.ndarray]:
    """A page-wide figure, `height` inches a row, and its axes as a flat array. It needs no screen and no pyplot."""
    canvas = Figure(figsize=(_WIDTH, height * rows), layout="constrained")
    axes = canvas.subplots(rows, columns, squeeze=False, **sharing).ravel()
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=9)
    return canvas, axes


def figure(canvas: Figure, caption: str) -> str:
    """A Matplotlib figure as an inline image above its caption."""
    image = io.BytesIO()
    canvas.savefig(image, format="png", dpi=144, metadata={"Software": None})
    source = "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
    return f'<figure><img src="{source}" alt="{escape(caption)}"><figcaption>{escape(caption)}</figcaption></figure>'
