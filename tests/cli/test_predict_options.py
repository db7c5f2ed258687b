"""``predict --explain`` and ``predict --groups``."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

import bayesgauss as bg
from bayesgauss.cli import commands, main

FEATURES = ["$x$", "<b>", "=1+1", "d"]
SUBJECTS = np.array(["01", "1", "=2+2", "<b>", "$x$", "z"])


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    """Iris with interleaved subjects and a missing value, read in several batches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "BATCH_ELEMENT_COUNT", 7 * 40)
    X, y = load_iris(return_X_y=True)
    frame = pd.DataFrame(X, columns=FEATURES).assign(subject=SUBJECTS[2 * y + np.arange(150) % 2])
    model = bg.BayesianGaussianClassifier().fit(frame[FEATURES], y, groups=frame["subject"])
    bg.save(model, "named.model")
    bg.save(bg.GaussianClassifier().fit(X, y), "unnamed.model")
    frame.loc[3, "d"] = np.nan
    frame.to_csv("data.csv", index=False)
    frame.to_parquet("data.parquet")
    return frame


def run_predict(*arguments):
    assert main(["predict", *arguments, "-o", "out.csv"]) == 0
    return pd.read_csv("out.csv", dtype={"subject": str})


def get_features(frame, name):
    return frame[FEATURES] if name == "named.model" else frame[FEATURES].to_numpy()


@pytest.mark.parametrize("name", ["named.model", "unnamed.model"])
@pytest.mark.parametrize("count", [2, 9])
def test_explain_lists_largest_contributions_to_predicted_class(frame, name, count):
    table = run_predict(name, "data.csv", "--id", "subject", "--explain", str(count))
    contribution = bg.explain(bg.load(name), get_features(frame, name)).contribution.values
    assert table.shape == (150, 5 + 2 * min(count, 4))
    for index, row in table.iterrows():
        expected = pd.Series(contribution[index, :, row["predicted"]], ["$x$", "<b>", "'=1+1", "d"])
        expected = expected[expected != 0].sort_values(key=abs, ascending=False)[:count]
        assert row.filter(like="feature_").dropna().tolist() == expected.index.tolist()
        actual = row.filter(like="contribution_").dropna().astype(float)
        np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("name", ["named.model", "unnamed.model"])
@pytest.mark.parametrize("path", ["data.csv", "data.parquet"])
def test_groups_gives_one_row_for_each_subject_across_batches(frame, name, path):
    table = run_predict(name, path, "--groups", "subject")
    expected = bg.load(name).predict_group_proba(get_features(frame, name), frame["subject"])
    assert list(table) == ["subject", "predicted", "p_0", "p_1", "p_2"]
    assert table["subject"].tolist() == ["01", "1", "'=2+2", "<b>", "$x$", "z"]
    assert table["predicted"].tolist() == [0, 0, 1, 1, 2, 2]
    np.testing.assert_allclose(table.filter(like="p_"), expected.loc[SUBJECTS], rtol=1e-9)


@pytest.mark.parametrize("marker", ["", "NA"])
def test_missing_group_is_an_error(frame, tmp_path, capsys, marker):
    frame.loc[99, "subject"] = marker
    frame.to_csv("data.csv", index=False)
    assert main(["predict", "named.model", "data.csv", "--groups", "subject", "-o", "out.csv"]) == 1
    assert "'subject' is missing in record 100" in capsys.readouterr().err
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("option", ["--set=0.9", "--interval=0.9", "--explain=2"])
def test_groups_rejects_options_for_single_rows(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["predict", "named.model", "data.csv", "--groups", "subject", option])
    assert "not with --groups" in capsys.readouterr().err
