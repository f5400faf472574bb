"""What the labels of columns and variables mean: a name, and perhaps a unit."""

import re
from unicodedata import normalize

SECONDS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "msecs", "millis", "millisecond", "milliseconds"], 1e-3),
    **dict.fromkeys(["us", "\N{GREEK SMALL LETTER MU}s", "usec", "microseconds"], 1e-6),
}
METRES = {"m": 1.0, "cm": 1e-2, "mm": 1e-3}
HERTZ = {"hz": 1.0, "1/s": 1.0, "spikes/s": 1.0, "sp/s": 1.0, "fps": 1.0, "khz": 1e3}
TIME_NAMES = {"t", "time", "times", "timestamp", "timestamps", "time_stamp", "time_stamps"}
RATE_NAMES = {"rate", "fs", "sample_rate", "sampling_rate", "samplerate", "samplingrate"}
CONDITION_NAMES = {"condition", "conditions", "cond"}
ROLES = {"condition": CONDITION_NAMES, "time": TIME_NAMES, "rate": RATE_NAMES, "trial": {"trial"}}
COUNTERS = {"", "index", "frame", "sample", "unnamed_0"}  # row numbers that pandas, R and trackers add
FRAME_NAME = re.compile(r"frames?_?(idx|index|id|no|nr|num|number)?")

_SUFFIXES = {*SECONDS, *METRES, "hz", "khz"}
_BRACKETED = re.compile(r"(.+?)\s*[(\[]\s*([^()\[\]]+?)\s*[)\]]")
_TIME_AND_UNIT = re.compile(rf"time(?:stamps?)?_?(?:in_?)?({'|'.join(SECONDS)})")  # TimeMs, "time in ms"


def split_label(label: str) -> tuple[str, str | None]:
    """A label as a plain name and a unit: "Hand X (cm)", "hand.x [cm]" and "hand_x_cm" give ("hand_x", "cm")."""
    text = normalize("NFKC", label).strip().lower()
    if bracketed := _BRACKETED.fullmatch(text):
        name, inner = split_label(bracketed[1])
        # Units that disagree, as in "time_ms (s)", make one that no reader accepts.
        return name, bracketed[2] if inner is None or same_unit(inner, bracketed[2]) else f"{inner} and {bracketed[2]}"
    words = re.findall(r"[^\W_]+", text)
    name = "_".join(words)
    if name not in TIME_NAMES and (time := _TIME_AND_UNIT.fullmatch(name)):
        return "time", time[1]
    if len(words) > 1 and words[-1] in _SUFFIXES:
        return "_".join(words[:-1]), words[-1]
    return name, None


def role_of(label: str | None) -> str | None:
    """Which of `ROLES` a label names. None for data."""
    name = split_label(label or "")[0]
    return next((role for role, names in ROLES.items() if name in names), None)


def with_unit_of(old: str, new: str) -> str:
    """A column's new label, which keeps the old one's unit unless it has its own."""
    unit = split_label(old)[1]
    return f"{new} ({unit})" if unit and split_label(new)[1] is None else new


def same_unit(one: str, other: str) -> bool:
    return one == other or any(one in sizes and sizes[one] == sizes.get(other) for sizes in (SECONDS, HERTZ))
