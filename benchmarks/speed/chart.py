"""One small chart: a panel of bars for each workload."""

import math
from pathlib import Path
from statistics import median

from benchmarks.speed.players import ENTRANTS
from benchmarks.speed.results import Records
from benchmarks.speed.tables import figure, latest
from benchmarks.speed.workloads import COMPARED


def draw(machines: list[Records], path: Path) -> None:
    import matplotlib as mpl  # only now, because a child's peak memory starts from its parent's
    from matplotlib.figure import Figure

    measured = {workload: found for workload in COMPARED if (found := latest(workload, machines))[1]}
    rows = max(1, math.ceil(len(measured) / 2))
    with mpl.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "speed"}):
        canvas = Figure(figsize=(9, 1.9 * rows), layout="constrained")
        canvas.suptitle("Steps a second on the same work (median and range)")
        for place, (workload, (machine, records)) in enumerate(measured.items(), 1):
            panel = canvas.add_subplot(rows, 2, place)
            found = [(entrant, records.get(f"{workload}/{name}")) for name, entrant in ENTRANTS.items()]
            for entrant, record in found:
                if isinstance(record, dict):
                    low, middle, high = min(record["rates"]), median(record["rates"]), max(record["rates"])
                    colour = "#1b7f5c" if entrant.ours else "#a8adb3"
                    bar = panel.barh(entrant.title, middle, xerr=[[middle - low], [high - middle]], color=colour)
                    panel.bar_label(bar, [figure(middle)], padding=3)
            panel.set_title(workload, loc="left", fontweight="bold")
            panel.set_title(machine.split(" (")[0], loc="right", fontsize=8)
            panel.set_xticks([])
            panel.margins(x=0.18)
            panel.invert_yaxis()
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        canvas.savefig(path, metadata={"Date": None})
