"""The command from end to end: in process, except for tests of imports and descriptors."""

import io
import os
import subprocess
import sys
import uuid
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.datasets import load_iris

import bayesgauss as bg
from bayesgauss.cli import commands, main
from bayesgauss.io import reader

FEATURES = ["a", "b", "c", "d"]
FIT_ML = ["--label", "kind", "--method", "ml", "-o"]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def table(self):
        assert self.status == 0, self.err
        return read_output(io.StringIO(self.out))


def read_output(source):
    text = dict.fromkeys(["id", "name", "predicted"], str)
    return pd.read_csv(source, dtype=text, keep_default_na=False)


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as system_exit:
            status = system_exit.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    """Iris, in a directory that also holds it as data.csv and its ML classifier as ml.model."""
    monkeypatch.chdir(tmp_path)
    iris = load_iris()
    frame = pd.DataFrame(iris.data, columns=FEATURES).assign(kind=iris.target_names[iris.target])
    frame.insert(0, "id", [f"{row:03}" for row in range(150)])
    frame.to_csv("data.csv", index=False)
    bg.save(bg.GaussianClassifier().fit(frame[FEATURES], frame["kind"]), "ml.model")
    return frame


def assert_same_predictions(table, model, X):
    assert table["predicted"].tolist() == [str(label) for label in model.predict(X)]
    probabilities = table[[f"p_{label}" for label in model.classes_]]
    np.testing.assert_allclose(probabilities, model.predict_proba(X), rtol=1e-9, atol=1e-300)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", bg.BayesianGaussianClassifier()),
        ("--method calibrated", bg.BayesianGaussianClassifier(calibrate=True)),
        ("--method mode", bg.BayesianGaussianClassifier(point_estimate=True)),
        ("--method ml --covariance-type diag", bg.GaussianClassifier("diag")),
        ("--method auto", bg.AutoGaussianClassifier()),
        (
            "--method mixture --components 1 --tail-df 4 --feature-transform asinh",
            bg.BayesianMixtureClassifier(1, 4, "asinh"),
        ),
    ],
)
def test_fit_then_predict_equals_the_library(run, frame, options, expected):
    fitted = run("fit", "data.csv", "--label", "kind", "--output", "m", *options.split())
    assert (fitted.status, fitted.out) == (0, "")
    assert fitted.err.startswith("150 rows; 4 features: 'a', 'b', 'c', 'd'; 3 classes: 'setosa'")
    result = run("predict", "m", "data.csv")
    assert result.err == ""
    assert result.table["id"].tolist() == frame["id"].tolist()
    expected.fit(frame[FEATURES], frame["kind"])
    assert_same_predictions(result.table, expected, frame[FEATURES])


def test_compare_prints_saves_and_plots_library_scores(run, frame, tmp_path):
    options = ["--label", "kind", "--covariance-type", "full"]
    result = run("compare", "data.csv", *options, "-o", "scores.csv", "--plot", "scores.PNG")
    expected = bg.compare(frame[FEATURES], frame["kind"], covariance_types=["full"])
    pd.testing.assert_frame_equal(
        pd.read_csv("scores.csv", index_col=[0, 1]), expected, check_dtype=False
    )
    assert "ML 0.027 (0.013)" in " ".join(result.out.split())  # QDA misses 4 of 150
    assert max(map(len, result.out.splitlines())) <= 100
    assert (tmp_path / "scores.PNG").read_bytes().startswith(b"\x89PNG")

    german = frame.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n\r\n")
    (tmp_path / "german.csv").write_text("Iris, 1936\n" + german, "utf-8-sig")
    assert run("compare", "german.csv", *options) == result
    assert run("predict", "ml.model", "german.csv") == run("predict", "ml.model", "data.csv")


def test_compare_on_a_test_file_or_by_folds(run, frame):
    test = frame.iloc[::-1, ::-1]
    test.rename(columns=str.upper).to_parquet("test.parquet")
    for options, validation in [
        (["--test", "test.parquet"], {"test": (test[FEATURES], test["kind"])}),
        (["--cv", "2"], {"cv": 2}),
    ]:
        run("compare", "data.csv", "--label=kind", "--covariance-type=full", "-os.csv", *options)
        expected = bg.compare(
            frame[FEATURES], frame["kind"], covariance_types=["full"], **validation
        )
        np.testing.assert_allclose(pd.read_csv("s.csv")["log_loss"], expected["log_loss"])


def test_compare_scores_the_test_sheet_and_refuses_the_training_rows(run, frame):
    frame = frame[frame["kind"] != "virginica"].assign(site=["u", None] * 50)
    with pd.ExcelWriter("book.xlsx") as workbook:
        frame.to_excel(workbook, sheet_name="train", index=False)
        swapped = frame[::-1].assign(kind=frame["kind"].to_numpy())
        swapped.to_excel(workbook, sheet_name="test", index=False)
    command = ["compare", "book.xlsx", "--label", "kind", "--covariance-type", "tied"]
    assert "applies only with --test" in run(*command, "--test-sheet", "test").err
    command += ["--test", "book.xlsx", "-o", "scores.csv"]
    for options in ([], ["--sheet", "train"], ["--test-sheet", "train"]):
        result = run(*command, *options)
        assert (result.status, "gives the training rows" in result.err) == (1, True)
    assert run(*command, "--sheet", "train", "--test-sheet", "test").status == 0
    assert (pd.read_csv("scores.csv")["error"] == 1).all()


def test_predict_matches_columns_by_name_across_batches(run, frame, monkeypatch):
    monkeypatch.setattr(commands, "BATCH_ELEMENT_COUNT", 7 * 40)
    frame.loc[3, "b"] = np.nan
    other = frame.iloc[:, ::-1].rename(columns={"id": "name", "a": "A"}).assign(remark="fine")
    other.to_csv("other.csv", index=False)
    other.to_parquet("other.parquet")
    for name in ("other.csv", "other.parquet"):
        assert run("predict", "ml.model", name, "--id", "name", "-o", "out.csv") == (0, "", "")
        table = read_output("out.csv")
        assert table["name"].tolist() == frame["id"].tolist()
        assert_same_predictions(table, bg.load("ml.model"), frame[FEATURES])


def test_a_feature_ignored_by_predict_is_marginalized(run, frame):
    frame.drop(columns="c").to_csv("three.csv", index=False)
    X = frame[["a", "b", "d"]]
    table = run("predict", "ml.model", "three.csv", "--ignore", "c").table
    assert_same_predictions(table, bg.GaussianClassifier().fit(X, frame["kind"]), X)


def test_models_fitted_without_text_column_names(run, frame):
    X, y = frame[FEATURES].to_numpy(), np.arange(150) // 50 - 1
    model = bg.GaussianClassifier().fit(X, y)
    bg.save(model, "m")
    assert_same_predictions(run("predict", "m", "data.csv", "--ignore", "kind").table, model, X)
    assert "takes 4 columns in order" in run("predict", "m", "data.csv").err
    np.savetxt("no_header.csv", X, delimiter=",")
    assert "Add a line of column names" in run("predict", "m", "no_header.csv").err

    bg.save(bg.GaussianClassifier().fit(pd.DataFrame(X), y), "m")
    pd.DataFrame(X).iloc[:, ::-1].to_csv("numbered.csv")
    assert_same_predictions(run("predict", "m", "numbered.csv").table, model, X)


def test_labels_ids_and_names_stay_text_with_formulas_escaped(run, tmp_path):
    labels = ["NA", "None", "01", "1", "-1", "=1+1"]
    rows = [f"{label},@{k},{9 * k + x}\n" for k, label in enumerate(labels) for x in (0, 1)]
    (tmp_path / "labels.csv").write_text("kind,=id,x\n" + "".join(rows), "utf-8-sig")
    run("fit", "labels.csv", "--id", "=id", "--distinct-labels", *FIT_ML, "m")
    assert bg.load("m").classes_.tolist() == sorted(labels)
    table = run("predict", "m", "labels.csv", "--id", "=id").table
    assert table["predicted"][::2].tolist() == ["NA", "None", "01", "1", "-1", "'=1+1"]
    assert table["'=id"][0] == "'@0"
    assert "p_=1+1" in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("fit data.csv -o old", "required: --label"),
        ("fit data.csv --label king -o old", "Is 'kind' meant"),
        ("fit typo.csv --label kind -o old", "line 2, column 'b': '3.5x' is not a finite number"),
        ("fit data.csv --label kind --features a z -o old", "no column 'z'"),
        ("fit data.csv --label kind --categorical z -o old", "no column 'z'"),
        ("fit data.csv --label kind --ignore z -o old", "no column 'z'"),
        ("fit data.csv --label kind --encoding utf-9 -o old", "'utf-9' is unknown"),
        ("fit absent.csv --label kind -o old", "absent.csv: No such file"),
        ("fit . --label kind -o old", "is a directory"),
        ("fit ml.model --label kind -o old", "ml.model is an unsupported or damaged Excel file"),
        ("fit ragged.csv --label kind -o old", "line 152 has 7 fields"),
        ("fit data.csv --label kind -o data.csv", "would overwrite data.csv"),
        ("fit data.csv --label kind -o link", "would overwrite data.csv"),
        ("fit data.csv --label kind -o absent/m", "no directory absent"),
        ("fit data.csv --label kind -o .", "is a directory"),
        ("fit data.csv --label kind --groups z -o old", "no column 'z'"),
        ("fit data.csv --label kind --components 3 -o old", "only to --method mixture"),
        ("fit data.csv --label kind --method auto --covariance-type tied -o old", "only to"),
        ("summary data.csv -o old", "If it is a data file, pass --label"),
        ("summary ml.model --method auto -o old", "need a data file and --label"),
        ("summary ml.model -o ml.model", "would overwrite ml.model"),
        ("predict ml.model data.csv --set 90", "between 0 and 1"),
        ("predict ml.model data.csv --train data.csv -o old", "unrecognized arguments: --train"),
        ("compare data.csv --label kind --test-sheet a -o old", "only with --test"),
        ("compare data.csv --label kind --plot old", "must end in .png"),
        ("compare data.csv --label kind --plot a.svg -o a.svg", "would overwrite a.svg"),
        ("compare data.csv --label kind --cv 1", "2 or more"),
        ("compare data.csv --label kind --test old -o old", "would overwrite old"),
        ("predict data.csv ml.model -o old", "data.csv"),
        ("predict ml.model old --ignore b --ignore c --ignore d", "no column 'a'"),
        ("predict ml.model typo.csv -o old", "line 2, column 'b': '3.5x'"),
        ("predict ml.model data.csv --ignore z", "no column 'z'"),
        ("predict ml.model data.csv -o ml.model", "would overwrite ml.model"),
        ("predict ml.model ragged.csv -o old", "line 152 has 7 fields"),
    ],
)
def test_user_error_prints_one_line_and_leaves_files_unchanged(
    run, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.setattr(
        reader, "BATCH_FIELD_COUNT", 300
    )  # so that rows are written before line 152
    (tmp_path / "old").write_text("original")
    (tmp_path / "link").symlink_to("data.csv")
    (tmp_path / "ragged.csv").write_text((tmp_path / "data.csv").read_text() + "1,2,3,4,5,6,7\n")
    (tmp_path / "typo.csv").write_text(
        (tmp_path / "data.csv").read_text().replace("3.5", "3.5x", 1)
    )
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, err = run(*arguments.split())
    assert (status in (1, 2), out) == (True, "")
    assert err.startswith("bayesgauss: error: ") and err.count("\n") == 1
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_output_keeps_a_files_permissions_and_links(run, tmp_path):
    target = tmp_path / "private.csv"
    target.touch(0o600)
    (tmp_path / "link").symlink_to(target)
    run("predict", "ml.model", "data.csv", "-o", "link")
    assert (len(read_output(target)), target.stat().st_mode & 0o777) == (150, 0o600)


def test_the_progress_bar_shows_on_a_terminal(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "150 rows" in run("predict", "ml.model", "data.csv", "-o", "out.csv").err


@pytest.mark.slow
def test_predict_memory_is_bounded(run, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_FIELD_COUNT", 2**12)
    large = tmp_path / "large.csv"
    large.write_text("a,b,c,d,note\n" + f"5.1,3.5,1.4,0.2,{'x' * 200}\n" * 150_000)
    allocated_bytes, before = [], pa.total_allocated_bytes()
    convert_rows = commands.FeatureMatcher.convert_rows

    def record_allocation(*arguments, **options):
        allocated_bytes.append(pa.total_allocated_bytes() - before)
        return convert_rows(*arguments, **options)

    monkeypatch.setattr(commands.FeatureMatcher, "convert_rows", record_allocation)
    assert run("predict", "ml.model", "large.csv", "-o", "out.csv").status == 0
    assert len((tmp_path / "out.csv").read_bytes().splitlines()) == 150_001
    assert max(allocated_bytes) < large.stat().st_size / 5


@pytest.mark.parametrize("name", ["new.csv", "new.xlsx"])
def test_predict_writes_one_row_per_record(run, frame, name):
    X = frame[FEATURES].reindex([-1, 0, -1, 60, 120])
    (X.to_csv if name.endswith("csv") else X.to_excel)(name, index=False)
    assert_same_predictions(run("predict", "ml.model", name).table, bg.load("ml.model"), X)


def test_predict_reads_a_blank_line_as_missing_in_a_file_of_one_column(run, frame, tmp_path):
    run("fit", "data.csv", "--features", "c", *FIT_ML, "m")
    (tmp_path / "new.csv").write_text('c\n1.5\n\n""\n6\n')
    X = pd.DataFrame({"c": [1.5, np.nan, np.nan, 6]})
    assert_same_predictions(run("predict", "m", "new.csv").table, bg.load("m"), X)


def test_predict_copies_a_parquet_index_and_uuids(run, frame):
    frame[FEATURES].set_axis(pd.Index(np.arange(150) ** 2, name="n")).to_parquet("new.parquet")
    assert run("predict", "ml.model", "new.parquet").table["n"][12] == 144
    ids = [uuid.UUID(int=row) for row in range(150)]
    table = pa.table(frame[FEATURES]).append_column(
        "id", pa.array([i.bytes for i in ids], pa.uuid())
    )
    pq.write_table(table.append_column("tags", pa.array([[1]] * 150)), "new.parquet")
    assert run("predict", "ml.model", "new.parquet").table["id"].tolist() == list(map(str, ids))
    error = run("predict", "ml.model", "new.parquet", "--id", "tags").err
    assert "new.parquet, row 1, column 'tags': the type list" in error


def test_no_header_numbers_the_columns(run, frame):
    y = np.arange(150) // 50 + 1
    frame[FEATURES].assign(kind=y).iloc[:, ::-1].to_csv("train.data", header=False, index=False)
    assert "--no-header" in run("fit", "train.data", "--label", "1", "-o", "m").err
    run("fit", "train.data", "--label", "1", "--no-header", "--method", "ml", "-o", "m")
    assert bg.load("m").feature_names_in_.tolist() == ["2", "3", "4", "5"]
    X = frame[FEATURES].to_numpy()[:, ::-1]
    table = run("predict", "m", "train.data", "--no-header").table
    assert_same_predictions(table, bg.GaussianClassifier().fit(X, y), X)

    frame[FEATURES].to_csv("new.data", header=False, index=False)
    assert "--no-header" in run("predict", "ml.model", "new.data").err
    table = run("predict", "ml.model", "new.data", "--no-header").table
    assert_same_predictions(table, bg.load("ml.model"), frame[FEATURES])


def test_features_and_drop_unlabeled_select_the_training_data(run, frame):
    frame.assign(kind=frame["kind"].mask(frame.index < 5)).to_csv("train.csv", na_rep="NA")
    run("fit", "train.csv", "--features", "D", "a", "--drop-unlabeled", *FIT_ML, "m")
    model = bg.load("m")
    assert model.feature_names_in_.tolist() == ["d", "a"]
    assert model.class_count_.tolist() == [45, 50, 50]


def test_compare_passes_text_columns_to_the_library(run, frame, monkeypatch):
    def record_arguments(X, y, test, **options):
        dtypes.extend(X.dtypes.astype(str)[-2:].tolist() for X in (X, test[0]))
        raise KeyboardInterrupt

    dtypes = []
    monkeypatch.setattr(bg, "compare", record_arguments)
    frame.assign(sex=["f", "m", "NA"] * 50, site=[1, 2] * 75).to_csv("train.csv", index=False)
    Path("test.csv").write_text(Path("train.csv").read_text())
    result = run("compare", "train.csv", "--label=kind", "--test=test.csv", "--categorical=site")
    assert "2 categorical: 'sex', 'site'" in result.err
    assert dtypes == [["str", "category"], ["category", "category"]]


@pytest.fixture
def penguins():
    """A table with text columns and missing values, also written as penguins.csv."""
    rng, y = np.random.default_rng(0), np.repeat([0, 1, 2], [60, 30, 50])
    penguins = pd.DataFrame(
        {
            "species": np.array(["Adelie", "Chinstrap", "Gentoo"])[y],
            "island": np.where(rng.random(140) < 0.2 + 0.3 * y, "Biscoe", "Dream"),
            "bill_length_mm": rng.normal(39 + 4 * y, 3).round(1),
            "body_mass_g": rng.normal(3700 + 600 * (y == 2), 400).round(),
            "sex": rng.choice(["female", "male", None], 140, p=[0.45, 0.45, 0.1]),
            "year": rng.integers(2007, 2010, 140),
        }
    )
    penguins.loc[[3, 100], ["bill_length_mm", "body_mass_g"]] = np.nan
    penguins.to_csv("penguins.csv", index=False, na_rep="NA")
    return penguins


def test_text_columns_and_missing_values_need_no_option(run, penguins):
    X, y = penguins.drop(columns="species"), penguins["species"]
    result = run("compare", "penguins.csv", "--label", "species", "-o", "scores.csv")
    assert (result.status, result.err.count("\n")) == (0, 1)
    assert "2 categorical: 'island', 'sex'" in result.err and "nan" not in result.out
    expected = bg.compare(X, y, covariance_types=["tied"])["log_loss"]
    scores = pd.read_csv("scores.csv", index_col=[0, 1])
    np.testing.assert_allclose(scores.loc[expected.index, "log_loss"], expected)

    run("fit", "penguins.csv", "--label", "species", "-o", "m")
    X.loc[[5, 6], "island"] = "Torgersen"
    X.to_csv("new.csv", index=False)
    result, model = run("predict", "m", "new.csv"), bg.load("m")
    assert_same_predictions(result.table, model, X)
    assert result.err.count("\n") == 1 and "'island' has values absent from training" in result.err
    table = run("predict", "m", "new.csv", "--ignore", "island").table
    assert_same_predictions(table, model, X.assign(island=None))


@pytest.mark.parametrize("levels", [[1, 2], [1.0, 2.5], [False, True], ["01", "1"]], ids=str)
@pytest.mark.parametrize("has_names", [True, False])
def test_predict_matches_levels_of_any_type_by_their_text(run, frame, levels, has_names):
    X = frame[["a"]].assign(site=[levels[0]] * 60 + [levels[1]] * 90)
    X["site"] = X["site"].mask(X.index == 7)  # integers are then written as 1.0
    training = frame[["a"]].assign(site=[levels[0]] * 60 + [levels[1]] * 90)
    convert = (lambda X: X) if has_names else (lambda X: X.to_numpy(object))
    model = bg.GaussianClassifier(categorical_features=[1]).fit(convert(training), frame["kind"])
    bg.save(model, "m")
    for rows in (X, training):
        rows.to_csv("new.csv", index=False)
        rows.to_parquet("new.parquet")
        for name in ("new.csv", "new.parquet"):
            result = run("predict", "m", name)
            assert result.err == ""
            assert_same_predictions(result.table, model, convert(rows))


def test_each_identifier_column_gets_one_line(run, frame):
    frame.assign(name="n" + frame["id"], tag="t" + frame["id"]).to_csv("named.csv", index=False)
    first, second = run("fit", "named.csv", *FIT_ML, "m").err.splitlines()
    assert "named.csv, column 'name' looks like an identifier" in first and "--id" in first
    assert "'t000'" in second
    assert run("fit", "named.csv", "--id=name", "--categorical=tag", *FIT_ML, "m").status == 0


def test_groups_are_held_out_together_and_are_not_a_feature(run, frame):
    frame = frame.assign(id=[f"s{row // 5:02}" for row in range(150)])
    frame.to_csv("grouped.csv", index=False)
    X, y, options = frame[FEATURES], frame["kind"], ["--label=kind", "--groups=id"]
    assert "4 features" in run("fit", "grouped.csv", *options, "--method=calibrated", "-om").err
    expected = bg.BayesianGaussianClassifier(calibrate=True).fit(X, y, groups=frame["id"])
    assert_same_predictions(run("predict", "m", "grouped.csv").table, expected, X)

    result = run("compare", "grouped.csv", *options, "--covariance-type=diag", "-os.csv")
    assert "Held out: 5-fold by group" in result.out
    expected = bg.compare(X, y, groups=frame["id"], covariance_types=["diag"])
    np.testing.assert_allclose(pd.read_csv("s.csv")["log_loss"], expected["log_loss"])

    frame.assign(id=frame["id"].mask(frame.index == 8)).to_csv("grouped.csv", index=False)
    error = run("fit", "grouped.csv", *options, "-om").err
    assert "line 10, column 'id': the group is missing" in error


@pytest.mark.slow
def test_compare_adds_the_stack(run):
    result = run("compare", "data.csv", "--label=kind", "--covariance-type=tied", "--auto")
    assert "auto stack 0." in " ".join(result.out.split())
    assert "Held out: leave-one-out; auto: 10-fold" in result.out


def test_summary_of_a_saved_model_or_a_data_file(run, frame, tmp_path):
    expected = bg.GaussianClassifier().fit(frame[FEATURES], frame["kind"]).summary()
    assert run("summary", "ml.model") == (0, f"{expected}\n", "")
    assert run("summary", "data.csv", "--label", "kind", "--method", "ml").out == f"{expected}\n"
    frame.replace("setosa", "<b>x</b>").to_csv("tags.csv", index=False)
    assert run("summary", "tags.csv", "--label", "kind", "-o", "report.html").out == ""
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "<table" in report and "&lt;b&gt;x&lt;/b&gt;" in report and "<b>" not in report


def assert_has_intervals(table, model, X):
    expected = bg.uncertainty(model, X, 0.8)
    for name in ("lower", "upper"):
        np.testing.assert_allclose(table.filter(like=f"{name}_"), expected[name], atol=1e-9)


def test_predict_adds_sets_and_intervals(run, frame, monkeypatch):
    monkeypatch.setattr(commands, "BATCH_ELEMENT_COUNT", 7 * 80)
    run("fit", "data.csv", "--label", "kind", "-o", "m")
    table = run("predict", "m", "data.csv", "--set", "0.99", "--interval", "0.8").table
    model, X = bg.load("m"), frame[FEATURES]
    assert_same_predictions(table, model, X)
    assert list(table)[2::3] == ["p_setosa", "in_set_setosa", "lower_setosa", "upper_setosa"]
    np.testing.assert_array_equal(table.filter(like="in_set_"), model.predict_set(X, 0.99))
    assert_has_intervals(table, model, X)


@pytest.mark.parametrize("method", ["ml", "mode", "predictive", "calibrated", "mixture", "auto"])
def test_intervals_need_only_the_model_file(run, frame, monkeypatch, method):
    monkeypatch.setattr(commands, "BATCH_ELEMENT_COUNT", 7 * 80)
    frame.loc[::9, "b"] = np.nan
    frame.to_csv("data.csv", index=False)
    assert run("fit", "data.csv", "--label", "kind", "--method", method, "-o", "m").status == 0
    result = run("predict", "m", "data.csv", "--interval", "0.8")
    assert_has_intervals(result.table, bg.load("m"), frame[FEATURES])
    kind = "bootstrap confidence" if method == "ml" else "credible"
    assert result.err == f"lower and upper: 80% {kind} intervals\n"


@pytest.mark.parametrize(
    "command", ["fit bad.csv --label kind -o m", "predict ml.model bad.csv -o m"]
)
def test_each_invalid_column_gets_one_line(run, frame, monkeypatch, command):
    monkeypatch.setattr(reader, "BATCH_FIELD_COUNT", 300)
    frame = frame.astype(object)
    frame.loc[[3, 4], "a"], frame.loc[140, "d"] = "5.O", "inf"
    frame.to_csv("bad.csv", index=False)
    first, second = run(*command.split()).err.splitlines()
    assert first.startswith("bayesgauss: error: bad.csv, line 5, column 'a': '5.O'")
    assert second.startswith("bayesgauss: error: bad.csv, line 142, column 'd': the value is inf")


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs /dev/fd")
def test_output_to_an_inherited_descriptor_appends(run, tmp_path):
    log = tmp_path / "log"
    log.write_text("first line\n")
    stdout = os.dup(1)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        try:
            for name in ("/dev/stdout", f"/dev/fd/{file.fileno()}"):
                assert run("predict", "ml.model", "data.csv", "-o", name).status == 0
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
    lines = log.read_text().splitlines()
    assert (lines[0], len(lines)) == ("first line", 1 + 2 * 151)


def test_version(run):
    assert run("--version") == (0, f"bayesgauss {version('bayesgauss')}\n", "")


def test_help_loads_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "bayesgauss", "predict", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "MODEL DATA" in result.stdout and "argparse" in imported
    assert not imported & {"jax", "numpy", "pandas", "pyarrow", "sklearn"}


@pytest.mark.slow
def test_closed_pipe_exits_without_output(frame):
    pd.concat([frame] * 100).to_csv("long.csv", index=False)
    command = [sys.executable, "-m", "bayesgauss", "predict", "ml.model", "long.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b'"id","predicted"')
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (141, b"")
