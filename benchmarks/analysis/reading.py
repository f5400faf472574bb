"""Seconds and memory to read an hour of 50 markers at 200 Hz as a task's targets, and a tenth of that.

Each reading is timed in a fresh process, from a file that is made here. It needs 2 GB in a temporary folder.
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from tests.recordings import capture_files as files
from tropism.muscles.recordings.kinematics import KinematicsOptions, read_kinematics

RATE, NAMES = 200, tuple(f"M{k}" for k in range(50))
PERIOD = 1000  # frames, after which the movement and its gaps come again
TEXT = {"a.trc": files.trc, "vicon.csv": files.vicon, "qualisys.tsv": files.qualisys, "optitrack.csv": files.optitrack}
TEXT["dlc.csv"] = files.deeplabcut_csv


def movement():
    """In mm, with a tenth of each marker's samples lost."""
    rng = np.random.default_rng(0)
    phases = 2 * np.pi * (np.arange(PERIOD)[:, None, None] / PERIOD + rng.random((len(NAMES), 3)))
    return np.where(rng.random((PERIOD, len(NAMES), 1)) < 0.1, np.nan, 500 + 100 * np.sin(phases))


def write(path, frames):
    """Text is made of one period's lines, numbered on."""
    points = movement()
    if path.suffix == ".h5":
        return files.deeplabcut_h5(path, np.tile(points, (frames // PERIOD, 1, 1)), RATE, NAMES)
    if path.suffix == ".c3d":
        return files.c3d(path, np.tile(points, (frames // PERIOD, 1, 1)), RATE, NAMES)
    if path.name == "table.csv":
        header, mark, lead = ["frame,time," + ",".join(f"{name}_{x}_mm" for name in NAMES for x in "xyz")], ",", 2
        rows = [",".join(f"{x:.3f}" for x in frame.ravel()) for frame in points]
    else:
        lines = TEXT[path.name](path, points, RATE, NAMES).read_text().split("\n\nModel Outputs")[0].splitlines()
        header = [line.replace(str(PERIOD), str(frames)) for line in lines[:-PERIOD]]
        mark, lead = "," if path.suffix == ".csv" else "\t", {"qualisys.tsv": 0, "dlc.csv": 1}.get(path.name, 2)
        rows = [line.split(mark, lead)[-1] for line in lines[-PERIOD:]]
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in header)
        for k in range(frames):
            file.write(mark.join([*[str(k + 1), f"{k / RATE:.3f}"][:lead], rows[k % PERIOD]]) + "\n")
    return path


def measure(path, markers):
    options = {"rate": RATE, "scale": 0.0005} if path.stem == "dlc" else {}
    if path.stem == "table":
        options = {"columns": [f"{name}_{x}" for name in markers for x in "xyz"]}
    start, before = time.process_time(), peak_megabytes()
    read_kinematics(KinematicsOptions(kinematics=path, **options), markers, 0.02, np.zeros((len(markers), 3)))
    return f"{time.process_time() - start:.2f} s, {peak_megabytes() - before:.0f} MB"


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


if __name__ == "__main__":
    print("| file | 3 markers, 6 minutes | an hour | all 50, 6 minutes | an hour |\n" + "| --- " * 5 + "|")
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as fresh:
        for name in sys.argv[1:] or [*TEXT, "table.csv", "dlc.h5", "a.c3d"]:
            found = {}
            for minutes in (6, 60):
                with tempfile.TemporaryDirectory() as folder:
                    path = fresh.submit(write, Path(folder, name), 60 * RATE * minutes).result()
                    for markers in (NAMES[23:26], NAMES):
                        found[len(markers), minutes] = fresh.submit(measure, path, markers).result()
            print(f"| {name} | " + " | ".join(found[key] for key in sorted(found)) + " |", flush=True)
