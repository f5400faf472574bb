import sys
from datetime import UTC, datetime

import numpy as np
import pytest
from scipy.io import loadmat, savemat

from tests.recordings.series import read_series
from tests.recordings.test_reading import FAST, MATLAB, SLOW, cell, check
from tropism import UsageError
from tropism.muscles.recordings.kinematics import KinematicsOptions, read_kinematics
from tropism.muscles.recordings.rates import read_rates

matio, pynwb, pandas = (pytest.importorskip(name) for name in ("matio", "pynwb", "pandas"))

DT, SIDES, TRIALS = 0.02, {"right": 1, "left": -1}, 40
STEPS = dict.fromkeys(SIDES, 20)
ALIGNED = {"columns": {"condition": "side"}, "align": "go_time", "crop": [0, 0.4]}


@pytest.mark.parametrize("form", MATLAB)
def test_matlab_v73_reads_as_the_older_versions_do(tmp_path, form):
    savemat(tmp_path / "old.mat", MATLAB[form] | {"conditions": cell("slow", "fast")})
    variables = {name: value for name, value in loadmat(tmp_path / "old.mat").items() if name[0] != "_"}
    matio.save_to_mat(tmp_path / "new.mat", variables, version="v7.3")
    check(read_series(tmp_path / "new.mat"))


def test_matlab_strings_and_tables_are_read(tmp_path):
    names = np.array([["slow", "fast"]], np.dtypes.StringDType())
    matio.save_to_mat(tmp_path / "a.mat", {"kin": cell(SLOW, FAST), "fs": np.array([[10.0, 20]]), "conditions": names})
    check(read_series(tmp_path / "a.mat"))
    table = pandas.DataFrame(np.vstack([SLOW, FAST]), columns=["x", "y"])
    table = table.assign(time=[0, 0.1, 0.2, 0, 0.05], condition=pandas.Categorical(["slow"] * 3 + ["fast"] * 2))
    matio.save_to_mat(tmp_path / "b.mat", {"T": table})
    check(read_series(tmp_path / "b.mat"))


def write_session(path, units):
    """Trials of 2 s. From `go_time` the hand moves at 10 cm/s, and unit k fires at 100 (k + 1) Hz if it goes right."""
    file = pynwb.NWBFile("reaches", path.stem, datetime(2020, 1, 1, tzinfo=UTC))
    file.add_trial_column("side", "the target")
    file.add_trial_column("go_time", "the movement's start")
    times = np.arange(200 * TRIALS) / 100
    hand, spikes = np.zeros((len(times), 2)), [[] for _ in range(units)]
    for trial in range(TRIALS):
        side, go = list(SIDES)[trial % 2], 2 * trial + 0.5 + 0.01 * trial
        file.add_trial(start_time=2.0 * trial, stop_time=2 * trial + 1.9, side=side, go_time=go)
        during = slice(200 * trial, 200 * trial + 200)
        hand[during, 0] = SIDES[side] * 100 * np.maximum(times[during] - go, 0)
        for unit in range(units if side == "right" else 0):
            spikes[unit] += [*(go + np.arange((trial % 20 + 1) / 20, 60 * (unit + 1)) / (100 * (unit + 1)))]
    for unit, train in enumerate(spikes):  # the last unit was lost half way
        until = TRIALS if unit == units - 1 else 2 * TRIALS
        file.add_unit(spike_times=[time for time in train if time < until], obs_intervals=[[0.0, float(until)]])
    series = pynwb.behavior.SpatialSeries(
        name="hand", data=hand, rate=100.0, reference_frame="the table", unit="centimeters", conversion=0.1
    )
    file.create_processing_module("behavior", "the hand").add(pynwb.behavior.Position(series))
    file.add_acquisition(pynwb.TimeSeries(name="emg", data=hand[:, 0], timestamps=times, unit="V", offset=1.0))
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(file)


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nwb")
    write_session(folder / "day1.nwb", 2)
    write_session(folder / "day2.nwb", 1)
    return folder


def test_nwb_kinematics_are_the_mean_of_each_conditions_trials(sessions):
    options = KinematicsOptions(kinematics=sessions, repeats="average", **ALIGNED)
    paths = read_kinematics(options, ("hand",), DT, rest=np.zeros((1, 3)))
    assert list(paths) == ["left", "right"]
    for side, sign in SIDES.items():
        np.testing.assert_allclose(paths[side].targets[:, 0, 0], sign * 0.1 * DT * np.arange(21), atol=1e-9)


def test_nwb_spikes_become_rates_over_the_trials_in_which_a_unit_was_observed(sessions):
    found = read_rates(sessions, None, STEPS, DT, reading=ALIGNED | {"neurons": "by_session"})
    np.testing.assert_allclose(found["right"], np.tile([100, 200, 100], (20, 1)), rtol=0.06)
    assert not found["left"].any()


def test_an_nwb_series_is_chosen_by_name(sessions):
    found = read_rates(f"{sessions}/day1.nwb:emg", None, STEPS, DT, reading=ALIGNED)
    np.testing.assert_allclose(found["left"][:, 0], 1 - 100 * DT * np.arange(20), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "reading", "message"),
    [
        ("", {}, r"columns=\{condition: NAME\}. They have side"),
        (":hnad", ALIGNED, "Did you mean 'hand'.*behavior/Position/hand"),
        ("", ALIGNED | {"align": "go_tme"}, "Did you mean 'go_time'"),
        ("", ALIGNED | {"align": "side"}, "one time for each trial"),
        (":emg", ALIGNED | {"crop": [0, 400]}, "does not cover"),
        ("", ALIGNED | {"rate": 50}, "its own clock"),
    ],
)
def test_an_nwb_message_names_the_setting(sessions, name, reading, message):
    with pytest.raises(UsageError, match=message):
        read_rates(f"{sessions}/day2.nwb{name}", None, STEPS, DT, reading=reading)


def test_a_damaged_file_and_a_missing_extra_are_told_apart(sessions, tmp_path, monkeypatch):
    (tmp_path / "cut.nwb").write_bytes((sessions / "day1.nwb").read_bytes()[:5000])
    with pytest.raises(UsageError, match="cut short"):
        read_series(tmp_path / "cut.nwb")
    matio.save_to_mat(tmp_path / "new.mat", {"kin": SLOW})
    for module, file in {"pynwb": sessions / "day1.nwb", "matio": tmp_path / "new.mat"}.items():
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(UsageError, match=r"tropism\[recordings\]"):
            read_series(file)
