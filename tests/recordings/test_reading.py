import numpy as np
import pytest
from scipy.io import savemat

from tests.recordings.series import read_series
from tropism import UsageError

SLOW, FAST = np.array([[0.5, -1.25], [0.75, 2.0], [1.0, np.nan]]), np.array([[3.5, 4.0], [5.0, 6.5]])
CLEAN = "condition,time,x,y\nslow,0,0.5,-1.25\nslow,0.1,0.75,2\nslow,0.2,1,NaN\nfast,0,3.5,4\nfast,0.05,5,6.5\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def check(found, names=("slow", "fast")):
    assert [series.name for series in found] == list(names)
    for series, values, times in zip(found, (SLOW, FAST), ([0, 0.1, 0.2], [0, 0.05])):
        np.testing.assert_array_equal(series.values, values)
        np.testing.assert_allclose(series.times, times)


def cell(*items):
    array = np.empty((1, len(items)), object)
    for k, item in enumerate(items):
        array[0, k] = item
    return array


TEXTS = {
    "clean": CLEAN.encode(),
    "semicolons and decimal commas": EUROPEAN.encode(),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "spaces": CLEAN.replace(",", "  ").encode(),
    "Excel": ("sep=;\r\n" + EUROPEAN.replace("\n", ";;\r\n")).encode("utf-8-sig"),
    "a title": ("Singe Léon, session 12\nExported on;2024\n\n" + EUROPEAN).encode("cp1252"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n").encode(),
    "header case": CLEAN.replace("condition,time", " Condition , TIME (s)").encode(),
    "a row of units": CLEAN.replace("y\n", "y\n,s,m,m\n").encode(),
    "a commented header": ("# " + CLEAN + "# the end\n").encode(),
    "quoted": "\n".join('"' + line.replace(";", '","') + '"' for line in EUROPEAN.splitlines()).encode(),
    "blanks": CLEAN.replace("NaN", "").replace("slow,0.", ",0.").replace("-", "\N{MINUS SIGN}").encode(),
    "remarks": CLEAN.replace("\n", ",seen twice\n").replace("y,seen twice", "y,Remarks").encode(),
    "a name in capitals": CLEAN.replace("slow,0.1", "SLOW,0.1").encode(),
    "a repeated header": CLEAN.replace("fast,0,", "condition,time,x,y\nfast,0,").encode(),
    "an index": "\n".join(f"{k or ''},{line}" for k, line in enumerate(CLEAN.splitlines())).encode(),
    "milliseconds": b"cond,t_ms,x,y\nslow,50,.5,-1.25\nfast,0,3.5,4\nslow,150,.75,2\nslow,250,1,\nfast,50,5,65e-1",
    "a rate": b"condition,rate,x,y\nslow,10,.5,-1.25\nslow,10,.75,2\nslow,10,1,NA\nfast,20,3.5,4\nfast,20,5,6.5",
}


@pytest.mark.parametrize("form", TEXTS)
def test_text_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "data.csv").write_bytes(TEXTS[form])
    check(read_series(tmp_path / "data.csv"))


@pytest.mark.parametrize("header", ["a,b,c\n-,-,-", "a,b,c\n# a comment", "A title"])
def test_what_stands_above_the_numbers_is_not_a_sample(tmp_path, header):
    (tmp_path / "data.csv").write_text(f"{header}\n4,5,6\n7,8,9\n")
    assert read_series(tmp_path / "data.csv")[0].values.tolist() == [[4, 5, 6], [7, 8, 9]]


def test_a_folder_of_bare_tables_is_a_condition_each_in_natural_order(tmp_path):
    np.savetxt(tmp_path / "reach2.txt", SLOW, header="a title")
    np.save(tmp_path / "reach10.npy", FAST)
    check(read_series(tmp_path, rate=[10, 20]), ["reach2", "reach10"])


def test_numpy_files_hold_named_or_padded_conditions(tmp_path):
    np.savez(tmp_path / "named.npz", slow=SLOW, fast=FAST, rate=[10, 20], monkey="Leon")
    check(read_series(tmp_path / "named.npz"))
    np.save(tmp_path / "padded.npy", [SLOW, [*FAST, [np.nan] * 2]])
    check(read_series(tmp_path / "padded.npy", rate=[10, 20]), "01")
    check(read_series([SLOW.tolist(), FAST], rate=[10, 20]), "01")


STRUCTS = np.array([(SLOW, [0, 100, 200]), (FAST, [0, 50])], dtype=[("A", object), ("times_ms", object)])
MATLAB = {
    "cells": {"kin": cell(SLOW, FAST), "Fs": [10, 20]},
    "a column of cells": {"kin": cell(SLOW, FAST).T, "dt": [0.1, 0.05]},
    "cells of times": {"kin": cell(SLOW, FAST), "time": cell(np.array([1, 1.1, 1.2]), np.array([0, 0.05]))},
    "a struct": {"data": {"slow": SLOW, "fast": FAST, "rate": [10, 20]}},
    "a struct array": {"Data": STRUCTS},
}


@pytest.mark.parametrize("form", MATLAB)
def test_matlab_files_read_in_each_usual_layout(tmp_path, form):
    savemat(tmp_path / "data.mat", MATLAB[form] | {"conditions": cell("slow", "fast")})
    check(read_series(tmp_path / "data.mat"))


def test_cells_with_time_along_the_rows_are_not_turned_unasked():
    with pytest.raises(UsageError, match="transpose=true"):
        read_series([SLOW.T, FAST.T], rate=10)


def test_a_long_table_reads_as_its_parts_do(tmp_path):
    rows = [f"{'ab'[k >= 1500]},{k / 100},{k},{'NA' if k == 1200 else '' if k == 7 else k / 8}" for k in range(2500)]
    (tmp_path / "data.csv").write_text("\n".join(["condition,time,x,y", *rows]))
    k = np.arange(2500)
    found = np.concatenate([series.values for series in read_series(tmp_path / "data.csv")])
    np.testing.assert_array_equal(found, np.c_[k, np.where(np.isin(k, [7, 1200]), np.nan, k / 8)])
    (tmp_path / "data.csv").write_text("\n".join(["condition,time,x,y", *rows, 'b,25,"1,5",2']))
    with pytest.raises(UsageError, match="line 2502, has '1,5', beside"):
        read_series(tmp_path / "data.csv")


def test_several_variables_need_a_choice(tmp_path):
    savemat(tmp_path / "data.mat", {"kin": cell(SLOW, FAST), "emg": cell(FAST, FAST), "Data": STRUCTS})
    with pytest.raises(UsageError, match=r"kin, emg, Data.*FILE:VARIABLE"):
        read_series(tmp_path / "data.mat")
    check(read_series(f"{tmp_path}/data.mat:kin", rate=[10, 20]), "01")
    check(read_series(f"{tmp_path}/data.mat:A"), "01")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y\n1,5;2\n2.5;3\n", "line 2, has '1,5', beside '2.5' on line 3"),
        ('x,y\n"1,234",2\n"5,678",3\n', "decimals or thousands"),
        ("x,y\n0,5,1,5\n0,6,1,6\n", "line 2, has 4 fields where the table has 2"),
        ("x,y\n1,2\n3\n", "line 3, has 1 fields"),
        ("x,y\n1,2\n3", "line 3.*cut short"),
        ("x,y\n1,2\n3,oops\n", "line 3, has 'oops' in column 'y'"),
        ("time,x\n0,1\n10,2\n20,3\n", "seconds, milliseconds or frames"),
        ("time,x\n0,1\n0.1,2\n0,3\n", "add a `condition` column"),
        ("x,y\n1,2\n3,inf\n", "infinite"),
        ("x,y\n#DIV/0!,2\n3,4\n", "line 2, has '#DIV/0!' in column 'x'"),
        (CLEAN + "Total,0.35,10.75,11.25\n", "line 7, is the only row of condition 'Total'"),
        ("0,1,2\n4,5,6\n", "column numbers that pandas writes"),
        ("trial,x\n1,2\n1,3\n", "Average each condition's trials"),
        ("just words\n", "no rows of numbers"),
        ("", "no rows of numbers"),
    ],
)
def test_ambiguous_text_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_series(tmp_path / "data.csv")


def test_an_unreadable_matlab_file_of_version_7_3_is_refused_with_a_way_out(tmp_path):
    pytest.importorskip("matio")
    (tmp_path / "new.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    with pytest.raises(UsageError, match="-v7"):
        read_series(tmp_path / "new.mat")


def test_unreadable_arrays_are_refused_with_their_cause(tmp_path):
    np.save(tmp_path / "objects.npy", cell(SLOW, FAST))
    np.savez(tmp_path / "short.npz", kin=SLOW, time=[0, 0.1, 0.2, 0.3])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "short.npz").read_bytes()[:100])
    savemat(tmp_path / "stacked.mat", {"kin": np.ones((50, 3, 2))})
    causes = {"objects.npy": "could run code", "short.npz": "4 times", "cut.npz": "cut short"}
    for name, message in (causes | {"absent.csv": "no file", "stacked.mat": "condition, time, channel"}).items():
        with pytest.raises(UsageError, match=message):
            read_series(tmp_path / name)
