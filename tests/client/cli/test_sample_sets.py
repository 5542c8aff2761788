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
from mixwell.cli.levels import find_levels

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


REGIONS = """
import mixwell as mx
import pymc as pm

with pm.Model(coords={"region": ["west", "east", "north"], "row": list("abcd")}) as regions:
    g, y = pm.Data("g", [0] * 4, dims="row"), pm.Data("y", [0.0] * 4, dims="row")
    mean = pm.Deterministic("mean", pm.Normal("level", 0, 100, dims="region")[g], dims="row")
    pm.Normal("obs", mean, 0.1, observed=y, dims="row")
model = mx.from_pymc(regions)
"""


@pytest.fixture
def run_plainly(servers, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(files, *arguments):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        flags = "--address", servers("cpu").address, "--seed", "0"
        monkeypatch.setattr(sys, "argv", ["mixwell", "sample", *files, *arguments, *flags])
        with pytest.raises(SystemExit):
            cli.main()
        return capsys.readouterr()

    return run


@pytest.mark.long
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["north", "west", "east"], {"level[north]": 10, "level[west]": 20, "level[east]": 30}),
        (["z", "x", "y"], {"level[2]": 10, "level[0]": 20, "level[1]": 30}),
    ],
)
def test_a_printed_label_is_that_of_the_rows_that_were_fitted(run_plainly, labels, expected):
    table = "area,y\n{0},10\n{1},20\n{2},30\n{0},10\n".format(*labels)
    out, _ = run_plainly({"regions.py": REGIONS, "a.csv": table}, "--index", "g=area")
    means = {name: round(float(mean)) for name, mean in re.findall(r"^(\w+\[\w+\]) +(\S+)", out, re.M)}
    assert means == expected | {"mean[0]": 10, "mean[1]": 20, "mean[2]": 30, "mean[3]": 10}


@pytest.mark.long
def test_a_label_that_the_coords_lack_fails_its_own_group(run_plainly):
    table = "store,area,y\nBern,north,10\nBasel,west,20\nBasel,nord,30\nBern,north,10\n"
    files = {"regions.py": REGIONS, "a.csv": table}
    report = json.loads(run_plainly(files, "--index", "g=area", "--group-by", "store", "--json").out)
    bern, basel = report["fits"]
    assert report["levels"] == {"g": ["west", "east", "north"]} and "line 4 has 'nord'" in basel["error"]
    assert bern["summary"]["level[2]"]["mean"] == pytest.approx(10, abs=0.02)


@pytest.mark.long
def test_values_that_the_client_computes_are_summarised_or_said_to_be_missing(run_plainly):
    program = """data { real y; } parameters { real mu; } model { y ~ normal(mu, 1); }
        generated quantities { real again = normal_rng(mu, 2); }"""
    files = {"m.stan": program, "a.json": '{"y": 10}', "b.json": '{"y": 20}'}
    assert "the summary lacks again" in run_plainly(files).err
    assert "lacks" not in run_plainly(files, "--variables", "again", "--output", "fits.csv").err
    saved = pd.read_csv("fits.csv").query("variable == 'again'")
    assert saved["file"].tolist() == ["a.json", "b.json"]
    np.testing.assert_allclose(saved[["mean", "sd"]], [[10, 5**0.5], [20, 5**0.5]], atol=0.2)


def test_numbers_follow_only_the_coords_of_a_dim_with_their_name():
    coords = {"feature": np.arange(10), "Store": np.array([30, 1, 2])}
    assert find_levels("store_idx", "shop", {"2", "1"}, coords) == (["30", "1", "2"], "Store")
    assert find_levels("g", "shop", {"2", "10", "1"}, coords) == (["1", "2", "10"], None)


def test_labels_agree_across_formats_and_two_numberings_of_one_kind_are_noted(tmp_path):
    files = [tmp_path / "a.csv", tmp_path / "b.parquet"]
    files[0].write_text("site,home,away,y\n1,Bern,Chur,0\n2,Chur,Basel,1\n")
    pd.DataFrame({"site": [2, np.nan], "home": "Bern", "away": "Chur", "y": 3}).to_parquet(files[1])
    data = dict.fromkeys(["site", "home", "away", "y"], (0,))
    target = mx.Model(lambda mu: -(mu**2), {"mu": mx.real()}, data)
    read = read_sets(target, files, DataFlags(index=["site", "home", "away"]))
    assert read.levels["site"] == ["1", "2"] and not any("share labels" in note for note in read.notes)
    files[0].write_text("site,home,away,y\n1,Bern,Chur,0\n1.0,Chur,Zug,1\n")
    notes = read_sets(target, files[:1], DataFlags(index=["site", "home", "away"])).notes
    assert [note[:26] for note in notes] == ["home and away share labels", "'1' and '1.0' are taken as"]


def test_an_empty_column_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("X,y\n1,\n2,\n")
    with pytest.raises(mx.InvalidArgumentError, match="column 'y' is empty"):
        read_sets(mx.Regression([[0.0]], [0]), [tmp_path / "a.csv"], DataFlags())
