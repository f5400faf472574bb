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


def test_markers_are_not_rates(written):
    with pytest.raises(UsageError, match="markers alone"):
        read_rates(written("blanks.trc"), None, {"blanks": 100}, DT)


def test_an_h5_file_cannot_run_code(tmp_path):
    pytest.importorskip("h5py")
    with pytest.raises(UsageError, match="could run code"):
        hand(files.deeplabcut_h5(tmp_path / "dlc.h5", POINTS, RATE, stored_labels=[print]))


def test_a_stored_run_still_reads_an_export_by_its_column_numbers(written):
    with as_it_was_read(2):
        targets = hand(written("dlc.csv"), columns="4,5")
    np.testing.assert_allclose(targets[[0, 50], :2], [[0.01575] * 2, wrist(np.ones(1))[0, :2] / 1000], atol=1e-6)


def test_a_large_file_is_read_once_until_it_changes(written, monkeypatch):
    reads, path = [], written("blanks.trc")
    monkeypatch.setattr(sources, "_LARGE", 0)
    monkeypatch.setattr(kinematics, "_read", lambda *given, read=kinematics._read: reads.append(1) or read(*given))
    check(hand(path)), check(hand(path))
    check(hand(files.trc(path, POINTS, RATE, hidden="NaN")))
    assert len(reads) == 2
