"""Missing samples in bare tables and arrays, of kinematics and of rates."""

import numpy as np
import pytest
from scipy.io import savemat

from tests.recordings.test_kinematics import DT, circle, read, write
from tropism import UsageError
from tropism.errors import as_it_was_read
from tropism.muscles.recordings.gaps import bridged
from tropism.muscles.recordings.rates import read_rates

TIMES = DT * np.arange(61)
PATH = circle(TIMES) + np.array([0.1, 0.4])
LOST = np.isin(np.arange(61), [5, *range(20, 35)])
HOLED = np.where(LOST[:, None], np.nan, PATH)


def targets(source, **options):
    (path,) = read(source, **options).values()
    return path.targets[:, 0, :2]


TABLES = {
    "zeros": ([["time", "x", "y"], *np.c_[TIMES, np.nan_to_num(HOLED)]], {}),
    "repeats": ([["time", "x", "y"], *np.c_[TIMES, PATH[np.maximum.accumulate(np.arange(61) * ~LOST)]]], {}),
    "skipped times": ([["time", "x", "y"], *np.c_[TIMES, PATH][~LOST]], {}),
    "skipped ticks": ([["time", "x", "y"], *np.c_[np.arange(61), PATH][~LOST]], {"rate": 50}),
    "skipped frames": ([["frame", "x", "y"], *([k, *PATH[k]] for k in np.flatnonzero(~LOST))], {"rate": 50}),
    "frames as floats": ([["frame", "x", "y"], *np.c_[np.arange(61), PATH][~LOST]], {"rate": 50}),
    "frames along a row": (
        [[name, *row] for name, row in zip(["frame", "x", "y"], np.c_[np.arange(61), PATH][~LOST].T)],
        {"rate": 50, "transpose": True},
    ),
    "SLEAP's frames": ([["frame_idx", "x", "y"], *np.c_[np.arange(61), PATH][~LOST]], {"rate": 50, "columns": "x,y"}),
    "a likelihood": (
        [["time", "paw_x", "paw_y", "paw_likelihood", "nose_likelihood"], *np.c_[TIMES, PATH, ~LOST, LOST]],
        {"columns": "paw_x,paw_y"},
    ),
    "one likelihood": ([["time", "a", "b", "likelihood"], *np.c_[TIMES, PATH, ~LOST]], {"columns": "a,b"}),
    "German Excel's": ([["x", "y"], *(["#NV"] * 2 if lost else row for lost, row in zip(LOST, PATH))], {"rate": 50}),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_tables_lost_samples_are_missing_but_for_a_stored_run(tmp_path, form):
    rows, options = TABLES[form]
    np.testing.assert_allclose(targets(write(tmp_path / "a.csv", rows), **options), HOLED)
    with as_it_was_read(True):
        assert np.isfinite(targets(tmp_path / "a.csv", **options)).all()


def test_an_empty_row_is_refused_where_no_clock_says_what_it_is(tmp_path):
    with pytest.raises(UsageError, match=r"line 3, is an empty row.*NaN"):
        targets(write(tmp_path / "a.csv", [["x", "y"], [0.1, 0.2], ["", ""], [0.1, 0.3]]), rate=50)


def test_a_blank_line_in_a_single_column_is_an_empty_row(tmp_path):
    path = write(tmp_path / "a.csv", [["emg"], [0.5], [0.7], [""], [0.6], [0.4]])
    with pytest.raises(UsageError, match="line 4, is an empty row"):
        read_rates(path, 50, {"a": 4}, DT)


@pytest.mark.parametrize(
    ("label", "numbers", "step"),
    [
        ("", np.flatnonzero(~LOST), "4 to 6"),
        ("sample", np.flatnonzero(~LOST), "4 to 6"),
        ("seconds", TIMES[~LOST], "0.08 to 0.12"),
        ("", [*range(44), "mean"], "43 to mean"),
        ("frame", np.arange(45) // 2, "0 to 0"),  # two animals
    ],
)
def test_numbers_of_rows_that_may_show_a_gap_are_refused(tmp_path, label, numbers, step):
    path = write(tmp_path / "a.csv", [[label, "x", "y"], *([k, *row] for k, row in zip(numbers, PATH))])
    with pytest.raises(UsageError, match=f"from {step} in.*ignore={label or 0}"):
        targets(path, rate=50, columns="x,y")
    np.testing.assert_allclose(targets(path, rate=50, columns="x,y", ignore=[label or 0]), PATH[:45])


def test_rounded_times_show_no_gaps_at_the_rate_that_they_keep(tmp_path):
    times = np.arange(91) / 75
    path = write(tmp_path / "a.csv", [["time", "x", "y"], *np.c_[times.round(2), circle(times)]])
    np.testing.assert_allclose(targets(path, rate=75), circle(TIMES), atol=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_times_come_before_a_rate_in_whichever_order_they_were_saved(order):
    np.testing.assert_allclose(targets(dict([("t", TIMES[~LOST]), ("kin", PATH[~LOST]), ("fs", 1000)][::order])), HOLED)


def test_a_structs_own_rate_comes_before_the_files():
    np.testing.assert_allclose(targets({"hand": {"kin": PATH, "fs": 50}, "fs": 1000}), PATH)
    with pytest.raises(UsageError, match="both 'fs' and 'dt', which disagree"):
        targets({"kin": PATH, "fs": 1000, "dt": DT})


def test_the_callers_arrays_are_left_as_they_were():
    given = np.nan_to_num(HOLED)
    targets(given, rate=50, scale=2), targets({"a": given[:, 0], "b": given[:, 1]}, rate=50, scale=2, columns="a,b")
    np.testing.assert_array_equal(given, np.nan_to_num(HOLED))


def test_an_arrays_masked_or_skipped_samples_are_missing():
    np.testing.assert_allclose(targets({"kin": PATH[~LOST], "time": np.flatnonzero(~LOST)}, rate=50), HOLED)
    durations = np.flatnonzero(~LOST) * np.timedelta64(20, "ms")
    np.testing.assert_allclose(targets({"kin": PATH[~LOST], "time": durations}, rate=50), HOLED)
    np.testing.assert_allclose(targets(np.ma.array(PATH, mask=np.isnan(HOLED)), rate=50), HOLED)


def test_a_path_may_rest_at_zero_and_a_target_may_step_from_it():
    reach = np.clip(TIMES - 0.3, 0, 0.5)[:, None] ** 2 * [0.4, 0.2]
    for path in (reach, 0.1 * (reach > 0)):
        np.testing.assert_allclose(targets(path, rate=50), path)


def test_a_path_may_pause():
    paused = PATH[np.r_[:20, [20] * 10, 21:52]]
    np.testing.assert_allclose(targets(paused, rate=50), paused)


def test_a_label_on_every_row_is_not_read_as_a_neuron():
    rates = np.random.default_rng(0).random((2, 45, 3))
    rates[..., 1] = 0
    assert read_rates(dict(zip("ab", rates)), None, {"a": 45, "b": 45}, DT)["a"].shape == (45, 3)
    rates[..., 1] = [[0.6], [0.9]]
    with pytest.raises(UsageError, match="Column 2 of the rates has one value for each condition"):
        read_rates(dict(zip("ab", rates)), None, {"a": 45, "b": 45}, DT)


def test_a_clock_may_change_its_rate_or_mark_a_few_waypoints():
    for times in (np.r_[np.arange(60) / 100, 0.6 + np.arange(40) / 25], np.array([0, 0.1, 0.2, 2.16])):
        found = targets({"kin": 0.1 + times[:, None] * [0.1, 0.2], "time_s": times})
        np.testing.assert_allclose(found, 0.1 + DT * np.arange(109)[:, None] * [0.1, 0.2])


def test_trials_are_averaged_where_each_is_known():
    trials = np.stack([np.nan_to_num(HOLED), PATH])
    np.testing.assert_allclose(targets(trials, rate=50, transpose="trial,time,channel"), PATH)


@pytest.mark.parametrize("endpoint", [True, False])
@pytest.mark.parametrize("lost", [[0], [1], [-1], [-2], [-1, 0], [-3, -2, -1, 0, 1, 2]])
def test_a_cycle_keeps_its_period_with_samples_lost_at_its_seam(endpoint, lost):
    cycle = circle(np.linspace(0, 1, 100 + endpoint, endpoint=endpoint)).round(6)
    cycle[lost] = np.nan
    np.testing.assert_allclose(read(cycle, rate=100, cycles=3)["0"].phases, DT * np.arange(151))


def test_a_seam_that_could_close_in_two_ways_takes_its_period_from_crop():
    cycle = circle(np.arange(100) / 100) + np.random.default_rng(0).normal(0, 5e-4, (100, 2))
    cycle[-20:] = np.nan
    with pytest.raises(UsageError, match=r"its period.*`crop`"):
        read(cycle, rate=100, cycles=3)
    np.testing.assert_allclose(read(cycle, rate=100, cycles=3, crop=[0, 1])["0"].phases, DT * np.arange(151))


@pytest.mark.parametrize("anchor", ["start", "centre"])
def test_a_lost_frame_does_not_move_the_anchor(anchor):
    clean = circle(np.arange(201) / 200)
    holed = np.where(np.isin(np.arange(201), [0, 49, 50, 51])[:, None], np.nan, clean)
    assert np.nanmax(np.abs(targets(holed, rate=200, anchor=anchor) - targets(clean, rate=200, anchor=anchor))) < 1e-4


def test_only_a_short_gap_is_bridged():
    cubic = (TIMES**3)[:, None]
    filled = bridged(np.where(LOST[:, None], np.nan, cubic), DT)
    np.testing.assert_allclose(filled, np.where((LOST & (TIMES > 0.2))[:, None], np.nan, cubic))


def test_rates_are_not_smoothed_across_a_long_gap():
    rates = np.where(TIMES < 0.5, 10.0, 50.0)
    source = {"left": rates[~LOST], "time_s": TIMES[~LOST]}
    found = read_rates(source, None, {"left": 60}, DT, reading={"smooth": 0.2})["left"][:, 0]
    np.testing.assert_allclose(found, np.where(LOST, np.nan, rates)[:60])


def test_a_clock_that_jitters_and_skips_is_not_read_as_a_neuron():
    rng = np.random.default_rng(0)
    rates = np.c_[(TIMES + rng.uniform(0, DT / 2, 61))[~LOST], rng.random((45, 3))]
    with pytest.raises(UsageError, match="Column 1 of the rates looks like a time"):
        read_rates({"left": rates}, None, {"left": 45}, DT)


@pytest.mark.parametrize(("variable", "options"), [(":pos", {}), ("", {"columns": "x,y"})])
def test_a_variable_of_frames_shows_those_that_were_dropped(tmp_path, variable, options):
    x, y = PATH[~LOST].T
    savemat(tmp_path / "a.mat", {"frame": np.flatnonzero(~LOST) + 1.0, "pos": PATH[~LOST], "x": x, "y": y, "fs": 50})
    source = f"{tmp_path}/a.mat{variable}"
    np.testing.assert_allclose(targets(source, **options), HOLED)
    np.testing.assert_allclose(targets(source, ignore="frame", **options), PATH[~LOST])
    with as_it_was_read(True):
        np.testing.assert_allclose(targets(source, **options), PATH[~LOST])


def test_frames_beside_the_data_are_no_condition_but_data_may_be_called_frames():
    np.testing.assert_allclose(targets({"frame": np.flatnonzero(~LOST), "pos": PATH[~LOST]}, rate=50), HOLED)
    np.testing.assert_allclose(targets({"frames": PATH}, rate=50), PATH)


@pytest.mark.parametrize("labels", [["x", "y"], None])
def test_a_data_frames_index_shows_the_rows_that_were_dropped(labels):
    table = pytest.importorskip("pandas").DataFrame(HOLED, columns=labels).dropna()
    np.testing.assert_allclose(targets(table.rename_axis("frame"), rate=50), HOLED)
    np.testing.assert_allclose(targets(table.reset_index(drop=True), rate=50), PATH[~LOST])
    with pytest.raises(UsageError, match=r"from 4 to 6 in its index.*reset_index"):
        targets(table, rate=50)
    with as_it_was_read(True):
        np.testing.assert_allclose(targets(table, rate=50), PATH[~LOST])


def test_one_negative_whole_number_among_rates_is_refused():
    rates = np.random.default_rng(0).random((61, 3))
    marked = np.where(LOST[:, None], -1, rates)
    with pytest.raises(UsageError, match=r"no negative value but -1.*NaN"):
        read_rates(marked, 50, {"a": 60}, DT)
    np.testing.assert_allclose(read_rates(marked - 0.5, 50, {"a": 60}, DT)["a"], marked[:60] - 0.5)
    with as_it_was_read(True):
        np.testing.assert_allclose(read_rates(marked, 50, {"a": 60}, DT)["a"], marked[:60])


@pytest.mark.parametrize("clock", [TIMES, 1000 * TIMES + 7, np.arange(61), TIMES + DT * (TIMES > 0.5)])
def test_an_unnamed_clock_is_not_read_as_x(clock):
    table, options = np.c_[clock, PATH], {"rate": 50, "scale": 1}
    with pytest.raises(UsageError, match=r"first column.*would be read as x"):
        targets(table, **options)
    np.testing.assert_allclose(targets(table, ignore=0, **options), PATH)
    np.testing.assert_allclose(targets(table, columns="0,1,2", **options), table[:, :2])
    with as_it_was_read(True):
        np.testing.assert_allclose(targets(table, **options), table[:, :2])


def test_a_steady_movement_is_no_clock():
    path = np.c_[0.9 * TIMES, PATH[:, 1]]
    np.testing.assert_allclose(targets(path, rate=50), path)
