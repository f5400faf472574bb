"""Parts of a recording: a window of time, a mean cycle, and the plane of its targets."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tropism import UsageError
from tropism.analysis import Recording, Silence, perturb, record
from tropism.analysis.page import _after_the_start
from tropism.analysis.targets import plane_of


@pytest.fixture
def recording(policy_for, reach):
    return record(policy_for(reach), reach, conditions=["0", "90"])


def test_a_window_is_in_seconds_of_the_episode_and_is_saved_with_its_place(recording, tmp_path):
    part = recording.window(0.14, 0.3)
    assert (part.first_step, part.lengths.tolist()) == (7, [8, 8])
    for name in ("hidden", "observations", "position"):
        np.testing.assert_array_equal(part[name], recording[name][:, 7:15])
    part.save(tmp_path / "part.npz")
    np.testing.assert_array_equal(Recording.load(tmp_path / "part.npz").window(0.2).states, recording.states[:, 10:15])


def test_a_recording_with_no_first_step_starts_at_zero(recording, tmp_path):
    recording.save(tmp_path / "new.npz")
    with np.load(tmp_path / "new.npz") as arrays:
        np.savez(tmp_path / "old.npz", **{name: arrays[name] for name in arrays if name != "first_step"})
    assert Recording.load(tmp_path / "old.npz").first_step == 0


def test_a_window_from_the_start_is_replayed_only_to_its_end(recording, policy_for, reach):
    effect = perturb(policy_for(reach), reach, Silence("state"), baseline=recording.window(0, 0.1))
    assert effect.perturbed.lengths.tolist() == [5, 5]


@pytest.mark.parametrize("window", [(25, None), (0.2, 0.1), (-1, 1), (np.nan, 1), ("0", 1), (0.101, 0.102)])
def test_a_window_with_no_steps_is_refused(recording, window):
    with pytest.raises(UsageError, match=r"A window is \(start, stop\) in s|runs from 0 to 0.4 s"):
        recording.window(*window)


def test_cycles_of_any_speed_line_up_by_phase(recording):
    phases = np.outer([0.11, 0.03], np.arange(20))
    cycles = replace(recording, info={"phase": phases, "wave": np.sin(2 * np.pi * phases)}).by_phase("wave", 10)
    wave = np.sin(2 * np.pi * np.arange(10) / 10)
    np.testing.assert_allclose(cycles, [wave, [*wave[:6], *[np.nan] * 4]], atol=0.06)
    with pytest.raises(UsageError, match="no phase"):
        recording.by_phase("hidden")


def following(recording, path):
    """The hand flails along every axis, and most along x."""
    targets = np.broadcast_to(path[:, None], (2, 20, 1, 3))
    positions = np.random.default_rng(0).normal(size=targets.shape) * [9, 1, 3]
    reported = {"target": np.where(np.isnan(targets), positions, targets), "position": positions}
    return replace(recording, info=recording.info | reported)


def circle(turns):
    angles = np.linspace(0, 2 * np.pi * turns, 20)
    return np.column_stack([0 * angles, np.cos(angles), np.sin(angles)])


def test_the_plane_is_the_targets_wherever_the_hand_goes(recording):
    assert plane_of(following(recording, circle(1))).names == ("y", "z")
    assert plane_of(following(recording, circle(1) + np.array([np.nan, 0, 0]))).names == ("y", "z")  # x is free
    line = plane_of(following(recording, circle(1) * [0, 1, 0])).axes
    assert np.linalg.norm(line[:, :2], axis=0) == pytest.approx([1, 1], abs=0.02)


def test_a_tilted_circle_is_drawn_round_on_axes_named_for_what_they_are(recording):
    path = Rotation.from_euler("y", 30, degrees=True).apply(circle(1))
    plane = plane_of(following(recording, path))
    np.testing.assert_allclose(np.linalg.norm(path @ plane.axes.T, axis=1), 1, atol=1e-5)
    assert plane.names == ("y", "0.50 x + 0.87 z")


def test_the_page_leaves_out_more_of_laps_than_of_one_stroke_and_none_of_a_reach(recording):
    laps, stroke = (following(recording, circle(turns)) for turns in (2, 0.25))
    assert [_after_the_start(each)[0] for each in (laps, stroke, recording)] == pytest.approx([0.1, 0.04, 0])
