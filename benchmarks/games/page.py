"""The results as tables and as a chart."""

from statistics import median

import numpy as np

from benchmarks.games.cases import CASES, LEVEL, PONG
from benchmarks.games.judge import PLAYED, WINDOW
from benchmarks.long_runs import write_tables
from benchmarks.speed.environments import ROOT
from benchmarks.speed.tables import table

_NAMES = {"reward": "the game's reward", "icm": "ICM alone", "e3b": "E3B alone", "pong": "PPO"}
_COLOURS = {"reward": "#1b7f5c", "icm": "#c2571a", "e3b": "#3566b0", "pong": "#1b7f5c"}


def _finished(results: dict, env: str) -> dict[str, dict]:
    return {name: results[name] for name, case in CASES.items() if case.env == env and name in results}


def _mario(results: dict) -> str:
    rows = [
        [
            _NAMES[name],
            f"{run['curve'][-1]:,.0f}",
            f"{run['flags']:,} of {run['episodes']:,}",
            f"{run['sampled']['furthest_x']:,.0f}",
            f"{run['sampled']['flags'] * PLAYED:.0f} of {PLAYED}",
            "the flag" if run["greedy"]["flags"] else f"{run['greedy']['furthest_x']:,.0f}",
            f"{run['unseen']['furthest_x']:,.0f}",
        ]
        for name, run in _finished(results, LEVEL).items()
    ]
    lacking = [name for name, case in CASES.items() if case.env == LEVEL and name not in results]
    rows += [[_NAMES[name], "not run", *[""] * 5] for name in lacking]
    if chance := results.get("random"):
        here, unseen = (f"{chance[where]['furthest_x']:,.0f}" for where in ("sampled", "unseen"))
        flags = f"{chance['sampled']['flags'] * WINDOW[LEVEL]:.0f} of {WINDOW[LEVEL]}"
        rows.append(["nothing: random play", "", "", here, flags, "", unseen])
    training = [f"training: x, last {WINDOW[LEVEL]} episodes", "training: flags"]
    return table(["trained by", *training, "sampled: x", "sampled: flags", "greedy: x", "unseen level: x"], rows)


def _share(shares: list[float] | None) -> str:
    return f"{median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})" if shares else ""


def _rate(results: dict) -> str:
    rates = results.get("rate", {})
    names = {"alone": "two emulators alone"} | {name: f"training by {text}" for name, text in _NAMES.items()}
    rows = [[names[name], f"{found['rate']:,}", _share(found.get("shares"))] for name, found in rates.items()]
    rows = rows or [["not run", "", ""]]
    return table(["what runs", "agent steps a second", "of the emulators' rate"], rows)


def _pong(results: dict) -> str:
    rows = [
        [f"{run['steps']:,}", f"{run['minutes']:.0f}", f"{run['curve'][-1]:.1f}"]
        + [f"{run[how]['return']:.1f}" for how in ("sampled", "greedy")]
        for run in _finished(results, PONG).values()
    ]
    return table(["steps", "minutes", f"training, last {WINDOW[PONG]} games", "sampled", "greedy"], rows)


def _draw(results: dict) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    with mpl.rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "games"}):
        canvas = Figure(figsize=(9, 3.2), layout="constrained")
        mario, pong = canvas.subplots(1, 2)
        for panel, env, title, what in (mario, LEVEL, "Mario, level 1-1", "furthest x"), (pong, PONG, "Pong", "score"):
            for name, run in _finished(results, env).items():
                curve = np.array(run["curve"], float)
                millions = np.arange(1, len(curve) + 1) * run["steps"] / len(curve) / 1e6
                panel.plot(millions, curve, color=_COLOURS[name], linewidth=1.1, label=_NAMES[name])
            panel.set(xlabel="million agent steps", ylabel=f"{what}, mean of {WINDOW[env]} episodes", xlim=0)
            panel.set_title(title, loc="left", fontweight="bold")
            panel.spines[["top", "right"]].set_visible(False)
        if chance := results.get("random"):
            mario.axhline(chance["sampled"]["furthest_x"], color="#6b7178", linestyle="--", label="random play")
        mario.set_ylim(bottom=0)
        mario.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.12))
        canvas.savefig(ROOT / "docs" / "games.svg", metadata={"Date": None})


def write(results: dict) -> None:
    write_tables("games", {"mario": _mario(results), "rate": _rate(results), "pong": _pong(results)})
    _draw(results)
