import numpy as np
import pytest

from tests.recordings.series import read_series
from tropism import UsageError

BODY = "\n0,5,6\n20,7,8\n40,3,1\n"


@pytest.mark.parametrize(
    "header",
    [
        "time_ms,a,b\nms,Hz,Hz",
        "Time (ms),a (Hz),b (Hz)\n[msec],spikes/s,spikes/s",
        "time,a,b\nms,imp/s,a.u.",
        "time_ms (ms),a,b",
        "TimeMs,a,b",
        "Time in ms,a,b",
        "Timestamps [ms],a,b",
    ],
)
def test_a_time_column_is_read_as_time_and_not_as_a_neuron(tmp_path, header):
    (tmp_path / "m1.csv").write_text(header + BODY)
    for rate in (None, 50):
        (series,) = read_series(tmp_path / "m1.csv", rate)
        assert series.values.tolist() == [[5, 6], [7, 8], [3, 1]]
        np.testing.assert_allclose(series.times, [0, 0.02, 0.04])


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("time_ms,a,b\ns,Hz,Hz", "line 2, gives the unit 's' to the column 'time_ms', whose name says 'ms'"),
        ("time_ms,x (cm),y (cm)\nms,cm,mm", r"line 2, gives the unit 'mm' to the column 'y \(cm\)'"),
        ("time_ms (s),a,b", "gives time in 'ms and s'"),
        ("bin_start_ms,a,b", r"may be its clock.*columns=\{time: bin_start_ms\}"),
        ("elapsed time,a,b\nms,Hz,Hz", "may be its clock"),
        ("ms,a,b", "may be its clock"),
    ],
)
def test_a_clock_or_a_unit_that_is_in_doubt_is_refused(tmp_path, header, message):
    (tmp_path / "m1.csv").write_text(header + BODY)
    with pytest.raises(UsageError, match=message):
        read_series(tmp_path / "m1.csv")


def test_a_sampling_rate_is_read_in_its_unit(tmp_path):
    (tmp_path / "m1.csv").write_text("rate (kHz),a\n0.5,1\n0.5,2\n")
    for source in (tmp_path / "m1.csv", {"spikes": np.ones((2, 3)), "fs_khz": 0.5}):
        np.testing.assert_allclose(read_series(source)[0].times, [0, 0.002])


@pytest.mark.parametrize(("second", "names"), [((0.2, 0.3), ["1.1"]), ((0, 0.1), ["1.1", "1.10"])])
def test_two_spellings_are_one_condition_if_one_clock_runs_through_them(tmp_path, second, names):
    (tmp_path / "m1.csv").write_text("condition,time,a\n1.1,0,1\n1.1,0.1,2\n1.10,{},3\n1.10,{},4\n".format(*second))
    assert [series.name for series in read_series(tmp_path / "m1.csv")] == names
