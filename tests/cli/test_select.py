"""The ``select`` command, against the library."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesgauss as bg
from bayesgauss.cli import main

COMMAND = ["select", "data.csv", "--label", "kind"]
SCORES = ["error", "error_se", "log_loss", "log_loss_se"]


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch, iris):
    monkeypatch.chdir(tmp_path)
    X, y = iris
    X[::11, 0] = np.nan
    frame = pd.DataFrame(X, columns=["<b>", "sepal width", "=1+1", "$x$"])
    frame["color"] = np.where((y == 1) ^ (np.arange(150) % 7 == 0), "red", "blue")
    frame.assign(kind=y, subject=np.arange(150) // 5).to_csv("data.csv", index=False)
    return frame


@pytest.mark.parametrize(
    ("options", "n_features", "groups"),
    [
        (["--ignore", "subject"], "auto", None),
        (["--groups", "subject", "--n-features", "4"], 4, np.arange(150) // 5),
    ],
)
def test_select_matches_library(frame, iris, capsys, options, n_features, groups):
    assert main([*COMMAND, *options, "-o", "path.csv"]) == 0
    expected = bg.FeatureSelector(n_features).fit(frame, iris[1], groups)
    features = expected.path_["feature"].tolist()
    actual = pd.read_csv("path.csv", index_col="n_features")
    np.testing.assert_allclose(actual[SCORES], expected.path_[SCORES])
    assert actual["feature"].tolist() == [name.replace("=", "'=") for name in features]
    assert actual["selected"].sum() == expected.n_features_
    lines = capsys.readouterr().out.splitlines()
    assert "{error:.3f} ({error_se:.3f})".format(**expected.path_.loc[1]) in lines[1]
    assert shlex.split(lines[-1])[2:] == features[: expected.n_features_]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--n-features", "7"], "--n-features is 7, but data.csv has 6 features"),
        (["--output", "data.csv"], "would overwrite data.csv"),
    ],
)
def test_select_rejects_invalid_options(capsys, options, message):
    expected = Path("data.csv").read_bytes()
    assert main([*COMMAND, *options]) == 1
    assert message in capsys.readouterr().err
    assert Path("data.csv").read_bytes() == expected
