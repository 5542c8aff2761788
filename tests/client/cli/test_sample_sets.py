"""`mixwell sample` on data files, against the closed form of a normal regression."""

import json
import re
import sys

import numpy as np
import pandas as pd
import pytest

import mixwell as mx
from mixwell import cli
from mixwell.cli.data_sets import DataFlags, read_sets

MODEL = """
import mixwell as mx

def log_prob(beta, X, unit_sales):
    return {"beta": -0.5 * beta**2, "unit_sales": -0.5 * (unit_sales - X @ beta) ** 2}

model = mx.Model(log_prob, {"beta": mx.real(2)}, {"X": [[1.0, 0.0]], "unit_sales": [0.0]})
"""
STORES = ["007", "=1+1", "Zürich"]
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"Store": STORES * 12, "price": RANDOM.normal(size=36).round(3)})
TABLE["Unit Sales"] = (np.tile([-3, 0, 3], 12) * (1 + TABLE["price"]) + RANDOM.normal(size=36)).round(3)


def assert_exact(means, rows):
    x = np.column_stack([np.ones(len(rows)), rows["price"]])
    covariance = np.linalg.inv(x.T @ x + np.eye(2))
    errors = (np.array(means) - covariance @ x.T @ rows["Unit Sales"]) / np.sqrt(np.diag(covariance))
    assert np.abs(errors).max() < 0.15  # over 5 Monte Carlo errors


@pytest.fixture
def run(servers, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(MODEL)
    TABLE.to_csv("sales.csv", sep=";", decimal=",", index=False)

    def run(*arguments):
        flags = "--address", servers("cpu").address, "--seed", "0", "--columns", "X=1,price"
        monkeypatch.setattr(sys, "argv", ["mixwell", "sample", "model.py", *arguments, *flags])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return run


def test_one_sheet_of_a_workbook_is_chosen(run):
    with pd.ExcelWriter("sales.xlsx") as book:
        for name, store in ("May", STORES[0]), ("June", STORES[2]):
            TABLE[TABLE["Store"] == store].to_excel(book, sheet_name=name, index=False)
    assert "choose one with --sheet" in run("sales.xlsx")[0]
    summary = json.loads(run("sales.xlsx", "--sheet", "June", "--json")[1])["summary"]
    assert_exact([row["mean"] for row in summary.values()], TABLE[TABLE["Store"] == STORES[2]])


def test_each_group_has_its_own_fit_and_its_name_stays_text(run):
    code, out, _ = run("sales.csv", "--group-by", "store", "--output", "fits.csv")
    assert not code and "3 fits" in out and "Zürich" in out
    saved = pd.read_csv("fits.csv", dtype={"group": str})
    assert saved["group"].unique().tolist() == ["007", "'=1+1", "Zürich"]
    assert saved["variable"].tolist() == ["beta[0]", "beta[1]"] * 3
    for place, store in enumerate(STORES):
        assert_exact(saved["mean"][2 * place : 2 * place + 2], TABLE[TABLE["Store"] == store])


def test_bad_files_fail_alone(run):
    TABLE[:9].to_parquet("few.parquet")
    TABLE.drop(columns="Unit Sales").to_csv("lacks.csv", index=False)
    code, out, _ = run(
        "absent.csv", "sales.csv", "lacks.csv", "few.parquet", "--json", "--output", "s.parquet"
    )
    absent, whole, lacks, few = json.loads(out)["fits"]
    assert "2 of 4 fits failed" in code
    assert "absent.csv" in absent["error"] and "--columns unit_sales=COLUMN" in lacks["error"]
    for fit, rows in (whole, TABLE), (few, TABLE[:9]):
        assert_exact([row["mean"] for row in fit["summary"].values()], rows)
    assert pd.read_parquet("s.parquet")["file"].tolist() == ["sales.csv"] * 2 + ["few.parquet"] * 2


@pytest.mark.long
def test_one_file_is_a_single_fit_with_all_its_flags(run):
    code, _, _ = run("sales.csv", "--thin", "2", "--output", "draws.npz")
    assert not code
    assert_exact(np.load("draws.npz")["beta"].mean((0, 1)), TABLE)


@pytest.mark.long
def test_a_job_is_fetched_after_its_command_was_cut_off(run, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    command = "sales.csv", "--group-by", "store", "--json"
    with monkeypatch.context() as patch:
        patch.setattr(mx.Job, "result", interrupted)
        job = re.search(r"--job (\S+)", run(*command)[2])[1]
    assert "these files give 1" in run("sales.csv", "--job", job)[0]
    assert run(*command, "--job", job)[1] == run(*command)[1] != ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "need one; name it after MODEL.py"),
        (("sales.csv", "--output", "sales.csv"), "which is an input"),
        (("sales.csv", "sales.csv", "--output", "draws.npz"), ".csv or .parquet"),
        (("sales.csv", "sales.csv", "--thin", "2"), "--thin is for a single fit"),
        (("sales.csv", "--columns", "z=price"), "not among the model's data"),
        (("sales.csv", "--columns", "unit_sales=price,price"), "as a vector"),
    ],
)
def test_refusals(run, arguments, message):
    assert message in run(*arguments)[0]


def test_labels_that_look_alike_are_noted(tmp_path):
    (tmp_path / "a.csv").write_text("store,x,y\nBern,1,0\nBERN.,2,1\nBasel,3,1\n")
    read = read_sets(mx.Regression([[0.0]], [0]), [tmp_path / "a.csv"], DataFlags("store"))
    assert len(read.sets) == 3 and [note[:18] for note in read.notes] == ["'Bern' and 'BERN.'"]


def test_labels_are_numbered_across_files_and_other_data_must_be_kept_on_purpose(tmp_path):
    files = [tmp_path / "a.csv", tmp_path / "b.csv"]
    files[0].write_text("site,y\nwest,1\n,2\nnorth,3\nwest,NA\n")
    files[1].write_text("Y,Site\n4,west\n5,east\n")
    data = {"g": [0, 0], "y": [0, 1], "weights": [1.0, 2.0], "knots": [1.0, 2, 3], "scale": 2.0}
    target = mx.Model(lambda mu: -(mu**2), {"mu": mx.real()}, data)
    with pytest.raises(mx.InvalidArgumentError, match="--keep weights"):
        read_sets(target, files[:1], DataFlags(index=["g=site"]))
    read = read_sets(target, files, DataFlags(index=["g=site"], keep=["weights"]))
    assert read.levels == {"g": ["east", "north", "west"]} and len(read.notes) == 2
    first, second = (each.target.data for each in read.sets)
    assert (first["g"].tolist(), first["y"].tolist(), second["g"].tolist()) == ([2, 1], [1, 3], [2, 0])
    assert first["y"].dtype == np.int64 and first["knots"] == data["knots"]
