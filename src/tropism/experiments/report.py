"""One self-contained page about any number of runs: scores, curves, clips, diagnostics and settings."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any

from tropism import storage
from tropism.analysis import html
from tropism.errors import TropismError, require
from tropism.experiments import figures
from tropism.experiments.results import Result, RunGroup
from tropism.experiments.tables import Standings, Table
from tropism.policy import check_fit
from tropism.runs import saved, watch
from tropism.runs.games import among_its_own
from tropism.runs.layout import POLICY
from tropism.runs.named_modules import open_policies
from tropism.threads import limited

_MOST_CLIPS = 8
_MOST_DIAGNOSTICS = 32
_CLIP_FRAMES = 150
_CLIP_RATE = 25  # frames a second, at most
_CLIP_SIDE = 360  # pixels
_UNNAMED = "An environment made in Python"


def write_report(
    groups: Sequence[RunGroup], path: Path, *, clips: bool = True, preface: Sequence[tuple[str, Table]] = ()
) -> None:
    """`preface` is tables to put first, each with its heading."""
    tasks: dict[str, list[RunGroup]] = {}  # returns on different environments do not belong on one axis
    for group in groups:
        tasks.setdefault(group.config.env or _UNNAMED, []).append(group)
    colour = figures.colours(groups)
    parts = [part for title, table in preface for part in (html.heading(title), *_table(table))]
    for env, among in tasks.items():
        where = f": {env}" if len(tasks) > 1 else ""
        sections = {
            "Scores": [part for table in Standings(among).tables() for part in _table(table)],
            "Learning curves": _curves(among, colour),
            "The policy at work": _clips(among) if clips else [],
            "Diagnostics": _diagnostics(among, colour),
        }
        parts += [part for title, body in sections.items() if body for part in (html.heading(title + where), *body)]
    parts += [html.heading("Settings"), *_settings(groups), html.heading("Runs"), *_table(_runs(groups))]
    title = ", ".join(dict.fromkeys(group.config.algo for group in groups))
    title += f" on {next(iter(tasks))}" if len(tasks) == 1 and _UNNAMED not in tasks else ""
    storage.write_text(path, html.page(title, parts))


def _table(table: Table) -> Iterator[str]:
    yield html.table(table.header, table.rows)
    if table.note:
        yield html.paragraph(table.note)


def _key(groups: Sequence[RunGroup], colour: figures.Colours) -> str:
    return html.key({group.name: colour[group.name] for group in groups})


def _curves(groups: Sequence[RunGroup], colour: figures.Colours) -> list[str]:
    if (canvas := figures.learning_curves(groups, colour)) is None:
        return [html.paragraph("No episode has ended yet.")]
    caption = "Training return includes exploration, and evaluation is greedy unless curiosity is the only reward"
    caption += " or the policy must mix its play."
    if any(group.config.settings.is_competitive for group in groups):
        caption += " In self-play rivals' returns cancel, so evaluation is against random play, from each seat in turn."
    caption += " The seconds leave evaluation out."
    if any(len(group.runs) > 1 for group in groups):
        caption += " A line is the interquartile mean over seeds, and its band the 95% bootstrap interval."
    return [_key(groups, colour), html.figure(canvas, caption)]


def _diagnostics(groups: Sequence[RunGroup], colour: figures.Colours) -> list[str]:
    if not (names := figures.diagnostic_names(groups)):
        return []
    caption = "Each against steps."
    if more := names[_MOST_DIAGNOSTICS:]:
        caption += f" TensorBoard has {len(more)} more: {', '.join(more)}."
    return [_key(groups, colour), html.figure(figures.diagnostics(groups, colour, names[:_MOST_DIAGNOSTICS]), caption)]


def _clips(groups: Sequence[RunGroup]) -> list[str]:
    shown, missing = [], dict[str, list[str]]()
    for group in groups[:_MOST_CLIPS]:
        run = next((run for run in group.runs if (run.folder / POLICY).is_file()), group.runs[0])
        try:
            source = "data:image/gif;base64," + base64.b64encode(_gif(run.folder)).decode()
        except TropismError as error:
            missing.setdefault(str(error), []).append(group.name)
            continue
        caption = escape(f"{group.name}, seed {run.config.settings.seed}")
        shown.append(
            f'<figure style="width: {240 if len(groups) > 2 else 360}px"><img src="{source}" alt="{caption}" '
            f'style="outline: 1px solid #d8dee4"><figcaption>{caption}</figcaption></figure>'
        )
    if groups[_MOST_CLIPS:]:
        missing["`tropism watch` shows any run."] = [group.name for group in groups[_MOST_CLIPS:]]
    row = '<div style="display: flex; flex-wrap: wrap; gap: 0 1em">' + "".join(shown) + "</div>"
    return [row, *(html.paragraph(f"No clip of {', '.join(names)}. {why}") for why, names in missing.items())]


def _gif(folder: Path) -> bytes:
    """The start of one episode, as a GIF. Where there can be none, the `TropismError` says why."""
    image, policies = require("PIL.Image", "video"), open_policies(saved.policy_file(folder))
    policy, task = policies[0], among_its_own(saved.open_task(folder), policies[0], policies)
    check_fit(policy, task)
    with closing(watch.frames(policy, task)) as frames:  # type: ignore[type-var]
        rate = next(frames)[1]
    every, pictures = math.ceil(rate / _CLIP_RATE), []
    with limited(1), closing(watch.frames(policy, task, every=every)) as frames:  # type: ignore[type-var]
        for frame, _ in islice(frames, _CLIP_FRAMES):
            picture = image.fromarray(frame)
            picture.thumbnail((_CLIP_SIDE, _CLIP_SIDE), image.Resampling.BOX)
            pictures.append(picture.quantize(64, image.Quantize.FASTOCTREE))
    file = io.BytesIO()
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=1000 * every / rate, loop=0)
    return file.getvalue()


def _settings(groups: Sequence[RunGroup]) -> Iterator[str]:
    columns = [{"algo": g.config.algo, "env": g.config.env, **dict(g.config.settings)} for g in groups]
    names = dict.fromkeys(name for column in columns for name in column if name != "seed")
    rows = [[name, *(_text(column[name]) if name in column else "" for column in columns)] for name in names]
    shared = [row for row in rows if len(set(row[1:]) - {""}) == 1]
    header = ["", *(group.name for group in groups)]
    if differing := [row for row in rows if row not in shared]:
        yield html.table(header, differing)
    summary = "Those that do not differ" if differing else "Every setting"
    yield f"<details><summary>{summary}</summary>{html.table(header, shared)}</details>"


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={item}" for key, item in value.items()) or "None"
    return f"{value:,}" if type(value) is int else str(value)


def _runs(groups: Sequence[RunGroup]) -> Table:
    def row(group: RunGroup, run: Result) -> list[str]:
        horizon = "" if run.finished else f" of {run.config.settings.steps:,}"
        returns = run.latest("return"), run.latest("eval_return"), run.score and run.score.mean_return
        counters = [str(run.config.settings.seed), f"{run.steps:,}{horizon}", f"{run.seconds:,.1f}"]
        return [group.name, *counters, *("" if value is None else f"{value:.5g}" for value in returns)]

    header = ["", "seed", "steps", "seconds", "training return", "evaluation return", "score"]
    columns = len(header) - (not any(len(group.scores) for group in groups))
    return Table(header[:columns], [row(group, run)[:columns] for group in groups for run in group.runs])
