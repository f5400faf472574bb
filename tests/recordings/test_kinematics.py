import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy.io import savemat

from tropism import UsageError
from tropism.errors import as_it_was_read
from tropism.muscles.recordings.kinematics import KinematicsOptions, read_kinematics

DT, REST = 0.02, np.array([[0.1, 0.2, 1.0]])
SAMPLES = {"slow": 120, "fast": 80}  # in a cycle, at 100 Hz


def circle(phases):
    return 0.05 * np.stack([np.cos(2 * np.pi * phases), np.sin(2 * np.pi * phases)], axis=1)


CYCLES = {name: circle(np.arange(count) / count) for name, count in SAMPLES.items()}


def read(source, markers=("hand",), **options):
    return read_kinematics(KinematicsOptions(kinematics=source, **options), markers, DT, REST)


def check(source, **options):
    """Two turns of the circle at each speed, with z free."""
    paths = read(source, cycles=2, **options)
    assert list(paths) == list(SAMPLES)
    for name, (targets, phases, _) in paths.items():
        np.testing.assert_allclose(phases, np.linspace(0, 2, SAMPLES[name] + 1), atol=1e-9)
        np.testing.assert_allclose(targets[:, 0, :2], circle(phases), atol=1e-6)
        assert np.isnan(targets[:, 0, 2]).all()


def write(path, rows):
    path.write_text("\n".join(",".join(map(str, row)) for row in rows))
    return str(path)


def cell(items):
    array = np.empty(len(items), object)
    for k, item in enumerate(items):
        array[k] = item
    return array


def padded(axis):
    return np.array([np.pad(c[:, axis], (0, 120 - len(c)), constant_values=np.nan) for c in CYCLES.values()])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(30, 300), st.booleans(), st.floats(0.5, 2), st.floats(0, 1))
def test_a_cycle_repeats_whether_or_not_its_last_sample_is_its_first(samples, endpoint, period, start):
    cycle = circle(start + np.linspace(0, 1, samples + endpoint, endpoint=endpoint))
    targets, phases, _ = read(cycle, rate=samples / period, cycles=2.5)["0"]
    np.testing.assert_allclose(phases, DT * np.arange(len(phases)) / period)
    assert 0 <= 2.5 - phases[-1] + 1e-6 < DT / period + 1e-6
    np.testing.assert_allclose(targets[:, 0, :2], circle(start + phases), atol=3e-4)


@pytest.mark.parametrize("endpoint", [True, False])
def test_a_cycle_that_turns_back_at_its_seam_keeps_its_period(endpoint):
    line = circle(np.linspace(0, 1, 50 + endpoint, endpoint=endpoint)) * [1, 0]
    assert read(line, rate=50, periodic=True)["0"].phases[50] == pytest.approx(1)


def test_a_cycle_that_does_not_close_is_warned_of_or_refused():
    with pytest.warns(UserWarning, match="jumps once a cycle"):
        read(circle(np.linspace(0, 0.95, 100)), rate=100, cycles=2)
    with pytest.raises(UsageError, match=r"not one cycle.*`crop`"):
        read(circle(np.linspace(0, 1.5, 151)), rate=100, cycles=2)
    assert read(circle(np.linspace(0, 1.5, 151)), rate=100, cycles=2, crop=[0.2, 1.2])["0"].phases[-1] == 2


HEADS = {
    "bare": (None, lambda name: [], {"conditions": "slow,fast"}),
    "named": (None, lambda name: [name], {}),
    "headed": (["speed", *(f"t{k}" for k in range(120))], lambda name: [name], {}),
    "numbered": (["condition", *range(120)], lambda name: [name], {}),
    "by pandas": (["", *range(120)], lambda name: [len(name)], {"conditions": "slow,fast"}),
    "by speed": (["speed", *range(120)], lambda name: [SAMPLES[name]], {"conditions": {120: "slow", 80: "fast"}}),
    "by a number": (None, lambda name: [SAMPLES[name]], {"conditions": "slow,fast", "columns": {"condition": 0}}),
}


@pytest.mark.parametrize("form", HEADS)
def test_a_text_file_for_each_axis_has_a_row_for_each_speed(tmp_path, form):
    header, labels, options = HEADS[form]
    files = {}
    for k, axis in enumerate("xy"):
        rows = [[*labels(name), *(1000 * cycle[:, k])] for name, cycle in CYCLES.items()]
        files[axis] = write(tmp_path / f"{axis}.csv", [["Monkey C"], *([header] if header else []), *rows])
    check(files, rate=100, scale=0.001, transpose=True, **options)
    with pytest.raises(UsageError, match="transpose=true"):
        read(files, rate=100)


def test_a_wrong_first_sample_is_not_taken_for_a_label(tmp_path):
    rows = [cycle[:, 0].tolist() for cycle in CYCLES.values()]
    notes = [["Subject: C"], ["Day: Monday"], ["Units: m"]]
    file = write(tmp_path / "x.csv", [*notes, ["NaN", *rows[0][1:]], rows[1]])
    assert read({"x": file}, rate=100, transpose=True, cycles=1)["0"].phases[60] == pytest.approx(1)
    file = write(tmp_path / "x.csv", [["#DIV/0!", *rows[0][1:]], rows[1]])
    with pytest.raises(UsageError, match="line 1, has '#DIV/0!'"):
        read({"x": file}, rate=100, transpose=True)


def test_the_header_is_found_by_the_columns_that_are_named(tmp_path):
    rows = [["C", "Monday", "ok", name, *xy] for name, cycle in CYCLES.items() for xy in cycle]
    file = write(tmp_path / "a.csv", [["Monkey", "Day", "Quality", "Speed", "A", "B"], *rows])
    check(file, rate=100, columns={"condition": "Speed", "x": "A", "y": "B"})
    check({"x": f"{file}:A", "y": f"{file}:B"}, rate=100, columns={"condition": "Speed"})


def test_axes_are_paired_by_the_names_of_their_conditions(tmp_path):
    times = np.arange(120) / 100
    x = write(tmp_path / "x.csv", [["time", "slow", "fast"], *zip(times, *padded(0))])
    y = write(tmp_path / "y.csv", [["time", "Fast", "Slow"], *zip(times, *100 * padded(1)[::-1])])
    check({"x": x, "y_cm": y})
    other = write(tmp_path / "z.csv", [["time", "slow", "medium"], *zip(times, *padded(1))])
    with pytest.raises(UsageError, match="axis y has the conditions slow, medium"):
        read({"x": x, "y": other})


def test_a_matlab_file_or_variable_for_each_axis(tmp_path):
    for k, axis in enumerate("xy"):
        savemat(tmp_path / f"{axis}.mat", {"pos": padded(k), "fs": [100, 100], "speeds": cell(list(SAMPLES))})
    files = {axis: tmp_path / f"{axis}.mat" for axis in "xy"}
    check(files, transpose=True, columns={"condition": "speeds"})
    with pytest.raises(UsageError, match="transpose=true"):
        read(files)
    savemat(tmp_path / "both.mat", {a: cell([c[:, k] for c in CYCLES.values()]) for k, a in enumerate("XY")})
    check({a: f"{tmp_path}/both.mat:{a.upper()}" for a in "xy"}, rate=100, conditions="slow,fast")


def test_columns_say_which_is_the_time_the_condition_and_each_axis(tmp_path):
    rows = [[n, 10 * k, 1e3 * y, "ok", -1e3 * x] for n, c in CYCLES.items() for k, (x, y) in enumerate(c)]
    headed = write(tmp_path / "a.csv", [["Speed", "Clock", "Up (mm)", "Quality", "Left (mm)"], *rows])
    columns = {"condition": "speed", "time_ms": "Clock", "x": "Left", "y": "Up"}
    check(headed, columns=columns, scale=[-1, 1])
    check(write(tmp_path / "b.csv", rows), columns=dict(zip(columns, [0, 1, 4, 2])), scale="-0.001,0.001")
    with pytest.raises(UsageError, match="would do so again"):
        read(headed, columns=columns, scale=0.001)
    with pytest.raises(UsageError, match=r"`columns` names 'Lefty'.*Did you mean 'left'"):
        read(headed, columns=columns | {"x": "Lefty"})
    with pytest.raises(UsageError, match=r"columns=\{condition: NAME\}.*`ignore`"):
        read(headed)


def test_columns_of_arrays_go_by_number_and_fields_by_name(tmp_path):
    check({n: np.c_[c[:, 1], np.ones(len(c)), c[:, 0]] for n, c in CYCLES.items()}, rate=100, columns="2,0")
    check({n: np.c_[10 * np.arange(len(c)), c].T for n, c in CYCLES.items()}, columns={"time_ms": 0}, transpose=True)
    fields = [(name, object) for name in ("label", "px", "py", "emg", "tt")]
    structs = np.array([(n, *c.T, np.ones((7, 4)), np.arange(len(c)) / 100) for n, c in CYCLES.items()], fields)
    savemat(tmp_path / "a.mat", {"D": structs, "other": np.ones((5, 5))})
    check(tmp_path / "a.mat", columns={"x": "px", "y": "py", "time": "tt", "condition": "label"})


def test_a_list_of_columns_permutes_axes_but_does_not_rename_one_unasked(tmp_path):
    file = write(tmp_path / "a.csv", [["x", "y", "z"], [0.1, 0.2, 0.3], [0.1, 0.2, 0.3]])
    assert read(file, rate=50, columns="z,x,y")["a"].targets[0].tolist() == [[0.3, 0.1, 0.2]]
    with pytest.raises(UsageError, match=r"columns=\{x: NAME, z: NAME\}"):
        read(file, rate=50, columns="x,z")


def test_a_field_is_chosen_by_its_path(tmp_path):
    savemat(tmp_path / "a.mat", {name: {"hand": cycle, "eye": -cycle, "fs": 100} for name, cycle in CYCLES.items()})
    check(f"{tmp_path}/a.mat:*.hand")
    with pytest.raises(UsageError, match=r"in each of.*\*\.hand"):
        read(f"{tmp_path}/a.mat:hand")
    with as_it_was_read(True):  # as a stored run of that format has it
        assert list(read(f"{tmp_path}/a.mat:hand")) == ["a"]


def test_the_dimensions_of_a_stack_are_named():
    stack = np.stack([padded(0), padded(1)]).transpose(2, 0, 1)
    check(stack, rate=100, transpose="time,axis,condition", conditions=list(SAMPLES))
    trials = np.stack([stack + 0.01, stack - 0.01], axis=-1)
    check(trials, rate=100, transpose=["time", "channel", "condition", "trial"], conditions=list(SAMPLES))
    with pytest.raises(UsageError, match="transpose=time,channel,condition"):
        read(stack, rate=100)


def test_trials_and_sessions_are_averaged_or_kept_apart(tmp_path):
    rows = [[n, k, *(xy + d)] for n, c in CYCLES.items() for k, d in enumerate([0.01, -0.01]) for xy in c]
    files = [write(tmp_path / f"day{k}.csv", [["condition", "trial", "x", "y"], *rows]) for k in (1, 2)]
    check(files, rate=100, repeats="average")
    assert list(read(files, rate=100, repeats="separate"))[:3] == ["day1_slow_1", "day1_slow_2", "day1_fast_1"]
    with pytest.raises(UsageError, match="repeats=average"):
        read(files, rate=100)


@pytest.mark.parametrize(("anchor", "centre"), [("centre", [0, 0]), ("start", [-0.05, 0]), ("origin", [0.3, -0.7])])
def test_a_path_is_placed_at_the_resting_hand(anchor, centre):
    source = {name: 100 * cycle + [30, -70] for name, cycle in CYCLES.items()}
    targets, phases, _ = read(source, rate=100, cycles=1, scale=0.01, anchor=anchor, offset=[0, 0.02])["fast"]
    np.testing.assert_allclose(targets[:, 0, :2], REST[0, :2] + centre + [0, 0.02] + circle(phases), atol=1e-9)
    with pytest.raises(UsageError, match=r"scale=0\.001"):
        read(source, rate=100, anchor=anchor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "-x,y"}, "negative `scale`"),
        ({"columns": {"time": 0, "time_ms": 1}}, "one column each"),
        ({"transpose": "rows"}, "dimensions in order"),
        ({"cycles": 0}, "greater than 0"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_cure(options, message):
    with pytest.raises(ValidationError, match=message):
        KinematicsOptions(**options)
