"""What a bare table's first row says, and the guesses at a layout that only a stored run is still read by."""

import numpy as np
import pytest

from tests.recordings.test_gaps import PATH, TIMES, targets
from tests.recordings.test_kinematics import DT, read, write
from tropism import UsageError
from tropism.errors import as_it_was_read
from tropism.muscles.recordings.rates import read_rates

RATES = np.random.default_rng(0).random((61, 3))


def rates(path, rate=None, **reading):
    return read_rates(path, rate, {"a": 60}, DT, reading=reading)["a"]


def test_r_heads_no_column_of_row_names(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text('"y" "x"\n' + "".join(f'"{k + 1}" {y} {x}\n' for k, (x, y) in enumerate(PATH)))
    np.testing.assert_allclose(targets(path, rate=50), PATH)
    path.write_text(path.read_text().replace('"', ""))  # any of the three could lack its name
    with pytest.raises(UsageError, match="3 fields where the table has 2"):
        targets(path, rate=50)


def test_a_data_frames_labels_are_read_if_they_name_an_axis_or_the_time():
    frame = pytest.importorskip("pandas").DataFrame
    np.testing.assert_allclose(targets(frame(PATH[:, ::-1], columns=["y", "x"]), rate=50), PATH)
    np.testing.assert_allclose(targets(frame(np.c_[TIMES, 1000 * PATH], columns=["time", "x_mm", "y_mm"])), PATH)
    np.testing.assert_allclose(targets(frame(PATH, columns=["across", "up"]), rate=50), PATH)


def test_the_numbers_of_neurons_are_not_their_first_sample(tmp_path):
    with pytest.raises(UsageError, match="numbers of neurons"):
        rates(write(tmp_path / "a.csv", [[12, 47, 103], *RATES[:60]]), 50)
    counts = np.r_[[[1, 2, 4]], (9 * RATES[1:]).astype(int)]
    np.testing.assert_allclose(rates(write(tmp_path / "a.csv", counts), 50), counts[:60])


def test_a_signal_named_rate_is_not_dropped(tmp_path):
    path = write(tmp_path / "a.csv", [["time", "biceps", "triceps", "rate"], *np.c_[TIMES, RATES]])
    with pytest.raises(UsageError, match="If that is a signal, name the data with `columns`"):
        rates(path)
    np.testing.assert_allclose(rates(path, columns="biceps,triceps,rate"), RATES[:60])
    np.testing.assert_allclose(rates(path, columns="biceps,triceps"), RATES[:60, :2])


@pytest.mark.parametrize("source", [PATH.T, {"kin": PATH.T, "fs": 50}, [PATH.T, PATH[:40].T]])
def test_a_stored_run_still_turns_its_arrays(source):
    options = {} if isinstance(source, dict) else {"rate": 50}
    with pytest.raises(UsageError, match="transpose=true"):
        read(source, **options)
    with as_it_was_read(True):
        for path, samples in zip(read(source, **options).values(), (61, 40)):
            np.testing.assert_allclose(path.targets[:, 0, :2], PATH[:samples])


def test_a_stored_run_still_takes_the_timelike_column_that_rises_for_its_clock(tmp_path):
    path = write(tmp_path / "a.csv", [["reaction_time", "bin (ms)", "x", "y"], *np.c_[0 * TIMES, 1000 * TIMES, PATH]])
    with pytest.raises(UsageError, match="may be its clock"):
        targets(path, columns="x,y")
    with as_it_was_read(True):
        np.testing.assert_allclose(targets(path, columns="x,y"), PATH)
        np.testing.assert_allclose(rates(path, ignore="reaction_time"), PATH[:60])
