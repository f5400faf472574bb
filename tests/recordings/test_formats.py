import sys
from datetime import UTC, datetime

import numpy as np
import pytest
from scipy.io import loadmat, savemat

from tests.recordings.series import read_series
from tests.recordings.test_reading import FAST, MATLAB, SLOW, cell, check
from tropism import UsageError
from tropism.errors import as_it_was_read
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


@pytest.mark.parametrize("version", ["v7", "v7.3"])
@pytest.mark.parametrize("unit", ["ms", "us"])
@pytest.mark.parametrize("name", ["time", "time_ms", "dt", "table", "timetable"])
@pytest.mark.filterwarnings("ignore:.*MATLAB")
def test_a_matlab_duration_is_in_its_own_unit(tmp_path, name, unit, version):
    clock = np.array([0, 500, 1000], "timedelta64[ms]").astype(f"timedelta64[{unit}]")
    table = pandas.DataFrame(SLOW, columns=["x", "y"])
    forms = {"table": {"T": table.assign(time=clock)}, "timetable": {"T": table.set_index(clock)}}
    variables = forms.get(name, {"kin": SLOW, name: clock[None, 1:2] if name == "dt" else clock[None]})
    matio.save_to_mat(tmp_path / "a.mat", variables, version=version)
    np.testing.assert_allclose(read_series(tmp_path / "a.mat")[0].times, [0, 0.5, 1])


TICKS = np.arange(401) / 100


def nwb(path, *, acquired=(), processed=(), trials=(), invalid=()):
    file = pynwb.NWBFile("a session", path.stem, datetime(2020, 1, 1, tzinfo=UTC))
    for item in acquired:
        file.add_acquisition(item)
    file.create_processing_module("analysed", "the rest").add(list(processed))
    for start in trials:
        file.add_trial(start_time=start, stop_time=start + 1)
    for start, stop in invalid:
        file.add_invalid_time_interval(start, stop)
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(file)
    return path


def hand(x=0.1 + 0.01 * TICKS, kept=slice(None)):
    data = np.c_[x, x][kept]
    return pynwb.behavior.SpatialSeries(name="hand", data=data, timestamps=TICKS[kept], reference_frame="the table")


def unit_at_400_hz(observed, name="units"):
    units = pynwb.misc.Units(name=name)
    spikes = (np.arange(1600) + 0.25) / 400
    units.add_unit(spike_times=spikes[spikes > observed[0][0]], obs_intervals=observed)
    return units


def x_of(source):
    options = KinematicsOptions(kinematics=source)
    (path,) = read_kinematics(options, ("hand",), DT, rest=np.zeros((1, 3))).values()
    return path.targets[:, 0, 0]


@pytest.mark.parametrize("loss", ["timestamps", "zeros", "invalid_times"])
def test_what_an_nwb_series_lacks_is_missing(tmp_path, loss):
    lost, x = (TICKS > 1.205) & (TICKS < 1.495), 0.1 + 0.01 * TICKS
    if loss == "invalid_times":
        path, span = nwb(tmp_path / "a.nwb", acquired=[hand(x + lost)], invalid=[(1.205, 1.495)]), slice(None, None, 2)
    else:
        series = hand(x, ~lost) if loss == "timestamps" else hand(x * ~lost)
        path, span = nwb(tmp_path / "a.nwb", acquired=[series], trials=[1.0]), slice(100, 201, 2)
    np.testing.assert_allclose(x_of(path), np.where(lost, np.nan, x)[span])
    with as_it_was_read(True):
        assert np.isfinite(x_of(path)).all()


def test_a_trial_fills_in_for_one_that_has_a_gap(tmp_path):
    series = hand(0.1 + 0.01 * (TICKS % 2), (TICKS < 1.9) | (TICKS > 2.4))
    found = x_of(nwb(tmp_path / "a.nwb", acquired=[series], trials=[0.0, 2.0]))
    np.testing.assert_allclose(found, 0.1 + 0.01 * TICKS[:101:2])


def test_a_unit_is_observed_through_intervals_that_touch(tmp_path):
    units = unit_at_400_hz([[1.0, 2.0], [2.0, 3.0], [3.0, 4.0]])
    path = nwb(tmp_path / "a.nwb", processed=[units], trials=[1.0, 2.0, 3.0])
    found = read_rates(path, None, {"a": 35}, DT, reading={"crop": [-0.1, 0.6]})
    np.testing.assert_allclose(found["a"], 400)


def test_a_unit_has_a_rate_wherever_it_was_observed_and_valid(tmp_path):
    path = nwb(tmp_path / "a.nwb", processed=[unit_at_400_hz([[2.0, 4.0]])], invalid=[(3.0, 3.2)])
    rates = read_rates(path, None, {"a": 200}, DT, reading={"crop": [0, 4]})["a"][:, 0]
    assert np.isnan(rates[np.r_[:101, 150:161]]).all()
    np.testing.assert_allclose(rates[np.r_[101:150, 161:200]], 400)


def test_an_nwb_series_is_chosen_by_its_path(tmp_path):
    path = nwb(tmp_path / "a.nwb", acquired=[hand(0.2 + 0 * TICKS)], processed=[pynwb.behavior.Position(hand())])
    for name, x in {"acquisition/hand": 0.2, "Position/hand": 0.1, "/processing/analysed/Position/hand": 0.1}.items():
        assert x_of(f"{path}:{name}")[0] == pytest.approx(x)
    with pytest.raises(UsageError, match="acquisition/hand, processing/analysed/Position/hand"):
        x_of(f"{path}:hand")


def test_units_are_found_anywhere_and_no_other_series_stands_in_for_them(tmp_path):
    def licks():
        return [pynwb.TimeSeries(name="licks", data=np.sin(TICKS), rate=100.0, unit="V")]

    path = nwb(tmp_path / "a.nwb", acquired=licks(), processed=[unit_at_400_hz([[0.0, 4.0]], "sorted")])
    np.testing.assert_allclose(read_rates(path, None, {"a": 200}, DT)["a"][:-5], 400, rtol=0.01)
    with pytest.raises(UsageError, match=r"no units.*acquisition/licks"):
        read_rates(nwb(tmp_path / "b.nwb", acquired=licks()), None, {"b": 200}, DT)


@pytest.mark.parametrize(
    ("markers", "columns"),
    [(("a", "b"), None), (("b",), "2,3"), (("a", "b"), {"b_x": 2, "a_x": 0, "a_y": 1, "b_y": 3})],
)
def test_an_nwb_marker_that_jumps_to_zero_is_missing_whatever_stands_beside_it(tmp_path, markers, columns):
    data = np.tile(0.1 + 0.01 * TICKS[:, None], 4)
    data[(TICKS > 0.99) & (TICKS < 1.11), 2:] = 0
    series = pynwb.TimeSeries(name="paws", data=data, timestamps=TICKS, unit="m")
    options = KinematicsOptions(kinematics=nwb(tmp_path / "a.nwb", acquired=[series]), columns=columns)
    (path,) = read_kinematics(options, markers, DT, rest=np.zeros((len(markers), 3))).values()
    assert np.isnan(path.targets[50:56, -1, :2]).all() and np.nanmin(path.targets) >= 0.1
    assert np.isfinite(path.targets[:, :-1, :2]).all() and np.isfinite(path.targets[:48, -1, :2]).all()
