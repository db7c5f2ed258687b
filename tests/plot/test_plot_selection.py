"""The selection path's plot."""

import io

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import bayesgauss as bg


@pytest.mark.parametrize("metric", ["error", "log_loss"])
def test_selection_path_draws_scores_and_panel(wine, ax, metric):
    selector = bg.FeatureSelector().fit(*wine)
    path = selector.path_
    assert bg.plot.selection_path(selector, metric=metric, ax=ax) is ax
    line, _, (bars,) = ax.containers[0]
    np.testing.assert_allclose(line.get_xydata(), np.c_[path[metric], path.index])
    bar_lengths = np.ptp(np.array(bars.get_segments())[:, :, 0], axis=1)
    np.testing.assert_allclose(bar_lengths, 2 * path[f"{metric}_se"])
    assert ax.patches[0].get_height() == selector.n_features_


def test_feature_names_stay_text(iris, ax):
    names = ["$x$", "<b>", "=1+1", r"$\invalid{$"]
    selector = bg.FeatureSelector().fit(pd.DataFrame(iris[0], columns=names), iris[1])
    labels = bg.plot.selection_path(selector, ax=ax).get_yticklabels()
    ax.figure.savefig(io.BytesIO(), format="svg")
    assert {label.get_text()[3:] for label in labels} == set(names)
    assert not any(label.get_parse_math() for label in labels)


def test_invalid_arguments_are_rejected(ax):
    with pytest.raises(NotFittedError):
        bg.plot.selection_path(bg.FeatureSelector(), ax=ax)
    with pytest.raises(ValueError, match="Pass a fitted FeatureSelector"):
        bg.plot.selection_path(bg.GaussianClassifier(), ax=ax)
    with pytest.raises(ValueError, match="metric is 'auc'"):
        bg.plot.selection_path(bg.FeatureSelector(), metric="auc", ax=ax)
