import numpy as np
import pandas as pd
import pytest

import bayesgauss as bg

NAMES = ["$x$", "<b>", "=1+1", r"$\invalid{$"]
LABELS = np.array(["$a$", r"$\invalid{$", "_c"])


@pytest.fixture
def result(iris):
    X = pd.DataFrame(iris[0], columns=NAMES)
    model = bg.GaussianClassifier().fit(X, LABELS[iris[1]])
    return bg.explain(model, X[::10], max_exact_features=0)


def get_tick_labels(ax):
    return [text.get_text() for text in ax.get_yticklabels()]


@pytest.mark.parametrize("row", [7, [7]])
def test_one_row_is_drawn_as_sorted_bars_and_a_remainder(result, ax, row):
    bg.plot.explanation(result.isel(row=row), label="_c", max_features=2, ax=ax)
    expected = result.contribution.isel(row=7).sel({"class": "_c"}).to_series()
    expected = expected.sort_values(key=abs, ascending=False)
    assert get_tick_labels(ax) == [*expected.index[:2], "sum of 2 more"]
    widths = [bar.get_width() for bar in ax.patches]
    np.testing.assert_allclose(widths, [*expected[:2], expected[2:].sum()])


def test_many_rows_are_drawn_as_points_of_their_predicted_class(result, ax):
    bg.plot.explanation(result, ax=ax)
    predicted = (result.baseline + result.contribution.sum("feature")).idxmax("class")
    for label, points in zip(result["class"].values, ax.collections, strict=True):
        expected = result.contribution.sel({"class": label, "feature": get_tick_labels(ax)})
        np.testing.assert_allclose(
            points.get_offsets()[:, 0], expected.values[predicted == label].ravel()
        )


@pytest.mark.parametrize("row", [0, slice(None)])
def test_names_stay_text(result, ax, row):
    bg.plot.explanation(result.isel(row=row), label=LABELS[1], ax=ax)
    ax.figure.draw_without_rendering()  # raises if a name is parsed as mathematics
    assert sorted(get_tick_labels(ax)) == sorted(NAMES)


def test_invalid_arguments_are_rejected(result, ax):
    for invalid in (result.contribution, result.isel(row=[]), result.isel({"class": 0})):
        with pytest.raises(ValueError, match="Dataset from"):
            bg.plot.explanation(invalid, ax=ax)
    with pytest.raises(ValueError, match="label is 'other'"):
        bg.plot.explanation(result, label="other", ax=ax)
