"""Motion capture: one movement in every format, with a tenth of its samples lost in that format's own way."""

import re
from functools import partial

import numpy as np
import pytest

from tests.recordings import capture_files as files
from tests.recordings.test_kinematics import DT, read
from tropism import UsageError
from tropism.errors import as_it_was_read
from tropism.muscles.recordings import kinematics, sources
from tropism.muscles.recordings.delimited import Delimited
from tropism.muscles.recordings.rates import read_rates

pytestmark = pytest.mark.filterwarnings("ignore:No analog data")

RATE, FRAMES = 120, 241


def wrist(times):
    """In mm."""
    return np.stack([100 + 50 * np.cos(3 * times), 400 + 50 * np.sin(3 * times), 30 + 10 * times], axis=1)


LOST = np.isin(np.arange(FRAMES), [0, 7, 31, 32, 90, *range(140, 158), 240])
POINTS = np.stack([wrist(np.arange(FRAMES) / RATE) / 2, wrist(np.arange(FRAMES) / RATE)], axis=1)
POINTS[LOST, 1] = np.nan
PIXELS = {"rate": RATE, "scale": 0.0005}
TEXT = {
    "blanks.trc": files.trc,
    "zeros.trc": partial(files.trc, hidden="0.00000"),
    "nans.trc": partial(files.trc, hidden="NaN"),
    "vicon.csv": files.vicon,
    "qualisys.tsv": files.qualisys,
    "labelled.tsv": partial(files.qualisys, hidden="NULL", labelled=True),
    "optitrack.csv": files.optitrack,
    "dlc.csv": files.deeplabcut_csv,
}
FORMATS = TEXT | {"dlc.h5": files.deeplabcut_h5, "floats.c3d": files.c3d, "whole.c3d": partial(files.c3d, scale=0.02)}


@pytest.fixture
def written(tmp_path):
    def write(name):
        if name not in TEXT:
            pytest.importorskip("c3d" if name.endswith("c3d") else "h5py")
        return FORMATS[name](tmp_path / name, POINTS, RATE)

    return write


def hand(path, **options):
    options = {"columns": {"hand": "rwra"}} | (PIXELS if path.stem == "dlc" else {}) | options
    return read(path, **options)[path.stem].targets[:, 0]


def check(targets, axes=3):
    frames = DT * np.arange(101) * RATE
    lost = LOST[np.floor(frames + 1e-9).astype(int)] | LOST[np.ceil(frames - 1e-9).astype(int)]
    expected = np.where(lost[:, None] | (np.arange(3) >= axes), np.nan, wrist(frames / RATE) / 1000)
    np.testing.assert_allclose(targets, expected, atol=3e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_targets_and_the_same_gaps(written, name):
    check(hand(written(name)), 2 if name.startswith("dlc") else 3)


def resaved(text, separator, decimal="."):
    own = "\t" if "\t" in text else ","
    return re.sub(r"(?<=\d)\.(?=\d)", decimal, text.replace(own, separator))


VARIANTS = {
    "semicolons": lambda text: resaved(text, ";").encode(),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: resaved(text, "\t").encode("utf-16"),
    "capitals": lambda text: text.upper().encode(),
    "empty rows": lambda text: resaved(text, ";").replace("\n", ";\n\n;;;\n").encode(),
    "a title": lambda text: f"Singe Léon\n{text}".encode("cp1252"),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "decimal commas": lambda text: re.sub(r"(,\d+)", r"\g<1>0", resaved(text, ";", ",")).encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", TEXT)
def test_text_reads_the_same_however_it_was_saved_again(written, name, variant):
    path = written(name)
    clean = hand(path)
    path.write_bytes(VARIANTS[variant](path.read_text()))
    np.testing.assert_array_equal(hand(path), clean)


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_was_cut_short_is_refused_as_such(written, name):
    path = written(name)
    whole = path.read_bytes()
    line_end = whole.find(b"\n", len(whole) // 2)
    cuts = [line_end - 12, line_end - 1, 120] if name in TEXT else [len(whole) // 2, 120]
    for cut in cuts + [line_end + 1] * (name in TEXT and name not in ("vicon.csv", "dlc.csv")):  # those count no frames
        path.write_bytes(whole[:cut])
        with pytest.raises(UsageError, match="cut short"):
            hand(path)


def test_rows_may_be_left_out_or_end_early(written):
    path = written("blanks.trc")
    lines = path.read_text().splitlines()
    kept = [line.rstrip("\t") for k, line in enumerate(lines) if not 140 <= k - 6 < 158]
    path.write_text("\n".join(kept) + "\n")
    check(hand(path))
    check(hand(path, rate=RATE))


def test_markers_are_chosen_by_name(written):
    path = written("vicon.csv")
    both = read(path, ("rwra", "Subject:RELB"))["vicon"].targets
    check(both[:, 0])
    np.testing.assert_allclose(both[:, 1], wrist(DT * np.arange(101)) / 2000, atol=3e-5)
    np.testing.assert_array_equal(read(path, ("hand", "elbow"), columns="RWRA,RELB")["vicon"].targets, both)
    check(read(f"{path}:RWRA")["vicon"].targets[:, 0])
    check(read(f"{path}:RWRA", columns="y,x,z")["vicon"].targets[:, 0, [1, 0, 2]])
    turned = hand(path, columns={"x": "RWRA X", "y": "RWRA_z", "z": "rwra_y"}, scale=[1, -1, 1])
    check(turned[:, [0, 2, 1]] * [1, 1, -1])


def test_a_folder_is_a_condition_for_each_recording(written, tmp_path):
    written("blanks.trc"), written("floats.c3d"), files.c3d(tmp_path / "blanks.c3d", POINTS, RATE)
    assert list(read(tmp_path, columns="RWRA")) == ["blanks", "floats"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("blanks.trc", {"columns": None}, r"no one marker named 'hand'.*RELB, RWRA.*columns=\{hand: MARKER\}"),
        ("blanks.trc", {"columns": "RWRB"}, "Did you mean 'RWRA'"),
        ("blanks.trc", {"scale": 0.001}, "would do so again"),
        ("dlc.csv", {"columns": "4,5"}, "Choose by name"),
        ("dlc.csv", {"scale": None}, "in pixels.*`scale`"),
        ("dlc.csv", {"rate": None}, "Set `rate`"),
        ("dlc.csv", {"likelihood": 1}, "no frame in which.*`likelihood`"),
    ],
)
def test_a_message_names_the_setting(written, name, options, message):
    with pytest.raises(UsageError, match=message):
        hand(written(name), **options)


def test_a_rate_that_contradicts_the_times_is_refused(written):
    path = written("blanks.trc")
    path.write_text(path.read_text().replace("\n120\t120", "\n60\t60"))
    with pytest.raises(UsageError, match=r"4 s at the 60 Hz of its header, and 2 s by its times. Set `rate`"):
        hand(path)
    check(hand(path, rate=RATE))


@pytest.mark.parametrize("name", ["blanks.trc", "vicon.csv"])
def test_markers_are_not_rates(written, name):
    with pytest.raises(UsageError, match="markers alone"):
        read_rates(written(name), None, {"blanks": 100}, DT)


def edited(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.MULTILINE)
    assert count
    path.write_text(text)
    return path


def doubled(frame):
    return f"{2 * int(frame[0])}"


FRAME = r"^\d+(?=[\t,].*\.)"
AS_LABS_WRITE = {
    "times coarser than a frame": ("blanks.trc", r"^(\d+)\t(\d\.\d+)", lambda m: f"{m[1]}\t{float(m[2]):.2f}"),
    "a camera twice as fast": ("optitrack.csv", FRAME, doubled),
    "a name over each axis": ("blanks.trc", r"(R[A-Z]+)\t\t", r"\1_X\t\1_Y\t\1_Z"),
    "columns counted as markers": ("blanks.trc", r"\t2\tmm", r"\t6\tmm"),
    "a blank among the facts": ("blanks.trc", r"^120\t120", r"120\t"),
    "Windows's NaN": ("nans.trc", "NaN", "-nan(ind)"),
    "its older NaN": ("nans.trc", "NaN", "1.#QNAN0"),
    "a comma in the notes": ("optitrack.csv", "Take Notes,", "Take Notes,left, tired"),
}


@pytest.mark.parametrize("form", AS_LABS_WRITE)
def test_a_file_with_one_reading_is_read(written, form):
    name, *edit = AS_LABS_WRITE[form]
    check(hand(edited(written(name), *edit)))


def test_the_times_show_dropped_rows_that_were_numbered_again(written):
    path = written("blanks.trc")
    lines = path.read_text().replace("\t241\t2\t", "\t223\t2\t").splitlines()
    rows = [line.split("\t", 1)[1] for k, line in enumerate(lines[6:]) if not 140 <= k < 158]
    path.write_text("\n".join(lines[:6] + [f"{k + 1}\t{row}" for k, row in enumerate(rows)]) + "\n")
    check(hand(path))
    check(hand(path, rate=RATE))


def test_every_other_frame_does_not_hide_that_a_file_was_cut(written):
    path = edited(written("optitrack.csv"), FRAME, doubled)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-50]))
    with pytest.raises(UsageError, match="cut short"):
        hand(path)


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "message"),
    [
        ("blanks.trc", r"\tmm\t", r"\t\t", "OpenSim's header.*lacks 'units'"),
        ("blanks.trc", r"^120", "fast", "'fast' where a number belongs"),
        ("blanks.trc", r"^Frame#.*\n", "", "lacks 'Frame#'"),
        ("vicon.csv", r"^,,mm.*\n", "", "not its row of units"),
        ("vicon.csv", "Model Outputs", "Trajectories", "has 1 fields"),
        ("qualisys.tsv", r"\tRELB", "", "counts 2 markers and names 1"),
        ("optitrack.csv", "Length Units", "Units", "lacks 'length units'"),
        ("dlc.csv", FRAME, doubled, "one frame in 2, so `rate`"),
    ],
)
def test_a_refusal_names_what_is_wrong_with_the_file(written, name, pattern, replacement, message):
    with pytest.raises(UsageError, match=message):
        hand(edited(written(name), pattern, replacement))


def test_a_bone_is_a_position_only_in_global_coordinates(written):
    path = edited(edited(written("optitrack.csv"), ",Marker", ",Bone"), "Meters", "Meters,Coordinate Space,Global")
    check(hand(path))
    with pytest.raises(UsageError, match="local coordinates"):
        hand(edited(path, "Global", "Local"))


def test_an_angle_in_a_c3d_file_is_no_position(tmp_path):
    pytest.importorskip("c3d")
    path = files.c3d(tmp_path / "a.c3d", POINTS, RATE, angle="RELB")
    check(hand(path))
    with pytest.raises(UsageError, match="one of the angles"):
        hand(path, columns="RELB")


def test_a_short_c3d_file_may_run_past_the_last_frame_that_its_header_counts(written):
    path = written("floats.c3d")
    data = bytearray(path.read_bytes())
    data[6:10] = np.array([65400, 65535], "<u2").tobytes()
    path.write_bytes(data.replace(b"ACTUAL_", b"UNUSED_").replace(b"FRAMES", b"UNUSED"))
    np.testing.assert_allclose(hand(path)[1:100], hand(written("blanks.trc"))[1:100], atol=1e-6)


@pytest.mark.parametrize(("hidden", "decimal"), [("", ","), ("NA", "."), ("#N/A", ","), (" ", ".")])
def test_only_the_first_rows_are_read_cell_by_cell(tmp_path, monkeypatch, hidden, decimal):
    path, slow = files.trc(tmp_path / "a.trc", POINTS, RATE, hidden=hidden), []
    monkeypatch.setattr(Delimited, "numbers", lambda *given, read=Delimited.numbers: slow.append(1) or read(*given))
    check(hand(edited(path, r"\.", decimal)))
    assert len(slow) <= 1


def test_a_late_decimal_point_among_commas_is_refused(written):
    with pytest.raises(UsageError, match="beside"):
        hand(edited(edited(written("blanks.trc"), r"\.", ","), r"^230\t1,", r"230\t1."))


def test_an_h5_file_cannot_run_code(tmp_path):
    pytest.importorskip("h5py")
    with pytest.raises(UsageError, match="could run code"):
        hand(files.deeplabcut_h5(tmp_path / "dlc.h5", POINTS, RATE, stored_labels=[print]))


def test_a_stored_run_still_reads_an_export_by_its_column_numbers(written):
    with as_it_was_read(True):
        targets = hand(written("dlc.csv"), columns="4,5")
    np.testing.assert_allclose(targets[[0, 50], :2], [[0.01575] * 2, wrist(np.ones(1))[0, :2] / 1000], atol=1e-6)


def test_a_stored_run_still_reads_an_export_by_its_column_names(tmp_path):
    path = files.deeplabcut_csv(tmp_path / "dlc.csv", POINTS[:, 1:], RATE, ["RWRA"])
    with as_it_was_read(True):
        assert np.isfinite(hand(path, columns="x,y")[:, :2]).all()


def test_a_large_file_is_read_once_until_it_changes(written, monkeypatch):
    reads, path = [], written("blanks.trc")
    monkeypatch.setattr(sources, "_LARGE", 0)
    monkeypatch.setattr(kinematics, "_read", lambda *given, read=kinematics._read: reads.append(1) or read(*given))
    check(hand(path)), check(hand(path))
    check(hand(files.trc(path, POINTS, RATE, hidden="NaN")))
    assert len(reads) == 2


@pytest.mark.parametrize("suffix", ["csv", "h5"])
@pytest.mark.parametrize(
    ("stem", "name"), [("reach0DLC_resnet50_filtered", "reach0"), ("DLC_resnet50", "DLC_resnet50")]
)
def test_deeplabcuts_condition_is_named_after_the_video(written, suffix, stem, name):
    path = written(f"dlc.{suffix}")
    assert list(read(path.rename(path.with_stem(stem)), columns=files.NAMES[1], **PIXELS)) == [name]
