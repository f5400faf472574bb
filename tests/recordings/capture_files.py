"""One recording in each format of motion capture. `points` [T, M, 3] are in mm, and NaN where a marker was hidden."""

import pickle

import numpy as np

NAMES = ("RELB", "RWRA")


def _text(path, header, rows, separator):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in [*header, *rows]))
    return path


def _frames(points, hidden, places=3):
    return [[hidden if np.isnan(x) else f"{x:.{places}f}" for x in frame.ravel()] for frame in points]


def _each(names, *cells):
    return [cell.format(name, k) for k, name in enumerate(names, 1) for cell in cells]


def trc(path, points, rate, names=NAMES, hidden=""):
    header = [
        ["PathFileType", 4, "(X/Y/Z)", path.name],
        "DataRate CameraRate NumFrames NumMarkers Units OrigDataRate OrigDataStartFrame OrigNumFrames".split(),  # noqa: SIM905
        [rate, rate, len(points), len(names), "mm", rate, 1, len(points)],
        ["Frame#", "Time", *_each(names, "{}", "", "")],
        ["", "", *_each(names, "X{1}", "Y{1}", "Z{1}")],
        [],
    ]
    rows = [[k + 1, f"{k / rate:.3f}", *frame] for k, frame in enumerate(_frames(points, hidden))]
    return _text(path, header, rows, "\t")


def vicon(path, points, rate, names=NAMES):
    header = [["Devices"], [1000], ["", "", "Plate"], ["Frame", "Sub Frame", "Fx"], ["", "", "N"], [1, 0, 9.5], []]
    header += [["Trajectories"], [rate], ["", "", *_each(names, "Subject:{}", "", "")]]
    header += [["Frame", "Sub Frame", *_each(names, *"XYZ")], ["", "", *["mm"] * 3 * len(names)]]
    rows = [[k + 1, 0, *frame] for k, frame in enumerate(_frames(points, ""))]
    return _text(path, header, [*rows, [], ["Model Outputs"], [rate], ["", "", "Angles"]], ",")


def qualisys(path, points, rate, names=NAMES, hidden="0.000", labelled=False):
    header = [["NO_OF_FRAMES", len(points)], ["NO_OF_CAMERAS", 8], ["NO_OF_MARKERS", len(names)], ["FREQUENCY", rate]]
    header += [["DESCRIPTION", "--"], ["DATA_INCLUDED", "3D"], ["EVENT", "go", 2, 0.01], ["MARKER_NAMES", *names]]
    rows = _frames(points, hidden)
    if labelled:
        header.append(["Frame", "Time", *_each(names, "{} X", "{} Y", "{} Z"), ""])
        rows = [[k + 1, f"{k / rate:.5f}", *frame] for k, frame in enumerate(rows)]
    return _text(path, header, rows, "\t")


def optitrack(path, points, rate, names=NAMES):
    """Each marker comes after where its rigid body would have it."""
    count = 3 * len(names)
    facts = ["Format Version", 1.23, "Take Notes", "", "Capture Frame Rate", 2 * rate, "Export Frame Rate", rate]
    header = [[*facts, "Total Exported Frames", len(points), "Length Units", "Meters"], []]
    header += [["", "Type", *["Rigid Body Marker"] * count, *["Marker"] * count]]
    header += [["", "Name", *_each(names * 2, *["Arm:{}"] * 3)], ["", "ID", *['"A1"'] * 2 * count]]
    header += [["", "", *["Position"] * 2 * count], ["Frame", "Time (Seconds)", *_each(names * 2, *"XYZ")]]
    rows = [[k, f"{k / rate:.6f}", *[9] * count, *frame] for k, frame in enumerate(_frames(points / 1000, "", 6))]
    return _text(path, header, rows, ",")


def _tracked(points, names):
    """At two pixels a millimetre. A lost marker is placed somewhere all the same."""
    likelihood = np.where(np.isnan(points[..., :1]), 0.01, 0.99)
    values = np.concatenate([np.nan_to_num(2 * points[..., :2], nan=31.5), likelihood], axis=2)
    return values, [("DLC_resnet50", name, part) for name in names for part in ("x", "y", "likelihood")]


def deeplabcut_csv(path, points, rate, names=NAMES):
    values, labels = _tracked(points, names)
    header = [[level, *cells] for level, cells in zip(("scorer", "bodyparts", "coords"), zip(*labels))]
    return _text(path, header, [[k, *frame] for k, frame in enumerate(_frames(values, ""))], ",")


def deeplabcut_h5(path, points, rate, names=NAMES, stored_labels=None):
    import h5py

    values, labels = _tracked(points, names)
    table = np.zeros(len(values), [("index", int), ("values_block_0", float, len(labels))])
    table["index"], table["values_block_0"] = np.arange(len(values)), values.reshape(len(values), -1)
    with h5py.File(path, "w") as file:
        file["df_with_missing/table"] = table
        file["df_with_missing"].attrs["pandas_type"] = b"frame_table"
        file["df_with_missing/table"].attrs["values_block_0_kind"] = np.bytes_(pickle.dumps(stored_labels or labels, 0))
    return path


def c3d(path, points, rate, names=NAMES, scale=-1.0, angle=None):
    """A hidden marker keeps a position, and has a residual of -1."""
    import c3d

    hidden = np.isnan(points[..., :1])
    frames = np.concatenate([np.nan_to_num(points, nan=77.0), -1.0 * hidden, 0.0 * hidden], axis=2)
    writer = c3d.Writer(point_rate=rate, point_scale=scale, point_units="mm")
    writer.add_frames([(frame, np.zeros((0, 0))) for frame in frames.astype(np.float32)])
    writer.set_point_labels(names)
    if angle:
        writer.point_group.add_str("ANGLES", "", angle, len(angle), 1)
    with path.open("wb") as file:
        writer.write(file)
    return path
