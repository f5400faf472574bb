"""Conditions are matched by name wherever rates meet a recording."""

from dataclasses import MISSING, fields, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tropism import UsageError
from tropism.analysis import Recording, compare_neurons
from tropism.errors import as_it_was_read
from tropism.muscles.recordings.rates import read_rates

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(0)
HIDDEN, POSITION = RNG.normal(size=(4, 12, 3)), RNG.normal(size=(4, 12, 2))
RATES = HIDDEN @ RNG.normal(size=(3, 4))
NOISY = RATES + RNG.normal(size=RATES.shape)
SPELLINGS = {
    "90": ["90", "90.0", " 090", "+90", "9e1", "90°", "90,0", 90, 90.0],
    "-90": ["-90", "\N{MINUS SIGN}90.00", "-90 deg", np.int64(-90)],
    "51.4286": ["51.4286", "51.428571", 360 / 7],
    "far_left": ["far_left", "Far Left", "FAR-LEFT "],
}


def recording_of(names, order=None):
    rows = list(range(len(names)) if order is None else order)
    return replace(
        Recording(
            **dict.fromkeys(
                field.name for field in fields(Recording) if field.default is field.default_factory is MISSING
            )
        ),
        conditions=tuple(names[k] for k in rows),
        lengths=np.full(len(rows), 12),
        hidden=HIDDEN[rows],
        info={"position": POSITION[rows]},
        dt=0.02,
    )


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    recorded=st.permutations(range(4)),
    filed=st.permutations(range(4)),
    spelt=st.tuples(*map(st.sampled_from, SPELLINGS.values())),
    held=st.none() | st.integers(0, 3),
)
def test_scores_depend_on_neither_the_order_nor_the_spelling_of_conditions(recorded, filed, spelt, held):
    names = list(SPELLINGS)
    plain, respelt = (None, None) if held is None else ([names[held]], spelt[held])
    expected = compare_neurons(recording_of(names), dict(zip(names, NOISY)), held_out=plain)
    rates, hertz = {spelt[k]: NOISY[k] for k in filed}, dict.fromkeys(spelt, 50)
    found = compare_neurons(recording_of(names, recorded), rates, rate=hertz, held_out=respelt)
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("task", "filed"),
    [(["0", "90"], ["0.0", "90.0"]), (["left", "right"], ["Left", "Right"]), (["kin_a", "kin_b"], ["m1 A", "m1 B"])],
)
def test_a_file_in_another_order_and_spelling_is_not_swapped(tmp_path, task, filed):
    rows = [f"{filed[k]},{','.join(map(str, row))}" for k in (1, 0) for row in RATES[k]]
    (tmp_path / "m1.csv").write_text("\n".join(["condition,a,b,c,d", *rows]))
    assert compare_neurons(recording_of(task), tmp_path / "m1.csv").model.ridge > 0.999


def test_names_stored_as_bytes_or_long_numbers_are_matched(tmp_path):
    for task, filed in ((["left", "right"], [b"right", b"left"]), (["20240101", "20240102"], [20240102, 20240101])):
        np.savez(tmp_path / "m1.npz", spikes=RATES[[1, 0]], conditions=filed)
        assert compare_neurons(recording_of(task), tmp_path / "m1.npz").model.ridge > 0.999


def test_order_alone_matches_nothing_until_the_user_says_so(tmp_path):
    np.save(tmp_path / "m1.npy", RATES[[1, 0]])
    recording = recording_of(["left", "right"])
    for rates in ({"a": RATES[1], "b": RATES[0]}, tmp_path / "m1.npy"):
        with pytest.raises(UsageError, match="conditions=left,right"):
            compare_neurons(recording, rates)
        assert compare_neurons(recording, rates, reading={"conditions": "right,left"}).model.ridge > 0.999
        with as_it_was_read(2):  # as a stored run has it
            np.testing.assert_array_equal(read_rates(rates, None, {"left": 12, "right": 12}, 0.02)["left"], RATES[1])


def test_an_array_is_refused_where_conditions_are_named_like_other_places():
    with pytest.raises(UsageError, match="conditions=1,0"):
        compare_neurons(recording_of(["1", "0"]), RATES[:2])


def test_names_that_differ_only_in_spelling_stay_apart_where_the_task_has_both():
    for names in (["a", "A"], ["1.1", "1.10"], ["go+", "go-"]):
        assert compare_neurons(recording_of(names), {names[1]: RATES[1], names[0]: RATES[0]}).model.ridge > 0.999


@pytest.mark.parametrize("filed", [["Right", "lfet"], ["left", "Left"]])
def test_names_that_contradict_the_order_are_refused(filed):
    with pytest.raises(UsageError, match="Use the task's names"):
        compare_neurons(recording_of(["left", "right"]), dict(zip(filed, RATES)))


def test_a_clock_among_the_neurons_is_refused():
    clock = np.broadcast_to(20.0 * np.arange(12)[:, None], (4, 12, 1))
    with pytest.raises(UsageError, match="Column 1 of the rates looks like a time"):
        compare_neurons(recording_of(list("abcd")), np.concatenate([clock, RATES], axis=2))
