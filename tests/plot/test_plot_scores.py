import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from plot_readers import get_legend_texts
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.datasets import load_iris
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

import bayesgauss as bg

X, codes = load_iris(return_X_y=True)
X = X[:, :2]  # the classes overlap here
NAMES = np.array([r"$\a$", "_b", "c"])
y = NAMES[codes]


@pytest.fixture(scope="module")
def models():
    return {"_naive": GaussianNB().fit(X, y), r"$\knn$": KNeighborsClassifier().fit(X, y)}


def assert_roc(line, y_true, scores):
    np.testing.assert_allclose(line.get_data(), roc_curve(y_true, scores)[:2])


def test_one_model_gets_an_roc_curve_for_each_class(models, ax):
    assert bg.plot.roc_curves(models["_naive"], X, y, ax=ax) is ax
    proba = models["_naive"].predict_proba(X)
    for k, text in enumerate(get_legend_texts(ax)):
        assert_roc(ax.lines[k], codes == k, proba[:, k])
        assert text == f"{NAMES[k]} (AUC {roc_auc_score(codes == k, proba[:, k]):.4f})"
    assert k == 2


@pytest.mark.parametrize("label", [None, "_b"])
def test_several_models_get_one_roc_curve_each(models, ax, label):
    bg.plot.roc_curves(models, X, y, label=label, ax=ax)
    columns = [0, 1, 2] if label is None else [1]
    for line, model in zip(ax.lines[:2], models.values(), strict=True):
        y_true, proba = np.eye(3)[codes][:, columns], model.predict_proba(X)[:, columns]
        assert_roc(line, y_true.ravel(), proba.ravel())


def test_roc_ranks_rows_whose_probabilities_round_to_one(ax):
    model = GaussianNB().fit([[-2], [0], [0], [2]], [0, 0, 1, 1])
    rows = [[500], [600], [700], [800]]
    assert (model.predict_proba(rows) == [0, 1]).all()
    bg.plot.roc_curves(model, rows, [0, 0, 1, 1], ax=ax)
    assert get_legend_texts(ax) == ["GaussianNB (AUC 1.0000)"]


def test_reliability_matches_scikit_learn(models, ax):
    bg.plot.reliability(models, X, y, min_rows=1, ax=ax)
    model = models["_naive"]
    is_correct, confidence = model.predict(X) == y, model.predict_proba(X).max(1)
    accuracy, mean_confidence = calibration_curve(
        is_correct, confidence, n_bins=10, strategy="uniform"
    )
    np.testing.assert_allclose(ax.lines[0].get_data(), [mean_confidence, accuracy])
    top = is_correct[confidence > 0.9]
    interval = stats.binomtest(top.sum(), len(top)).proportion_ci(0.9, "wilson")
    np.testing.assert_allclose(ax.collections[0].get_segments()[-1][:, 1], interval)
    assert get_legend_texts(ax) == [*models, "Perfect calibration"]


def test_sparse_bins_are_joined(models, ax):
    model = models["_naive"]
    bg.plot.reliability(model, X, y, bins=150, min_rows=60, ax=ax)
    sizes = ax.collections[1].get_sizes()
    rows = (sizes - 16) / 140 * len(y)
    assert len(rows) == 2 and rows.min() > 59.99
    assert rows @ ax.lines[0].get_ydata() == pytest.approx((model.predict(X) == y).sum())


@pytest.mark.parametrize("metric", ["error", "log_loss"])
def test_learning_curves_score_held_out_rows_with_every_class_trained(metric, ax):
    fits, scores = [], []

    class Recorder(GaussianNB):
        def fit(self, X, y):
            fits.append((set(X.index), set(y)))
            return super().fit(X, y)

        def predict(self, X):
            return self.classes_[self.predict_proba(X).argmax(1)]

        def predict_proba(self, X):
            assert len(X) == 31 and not fits[-1][0] & set(X.index)
            proba, y_true = super().predict_proba(X), codes[X.index]
            loss = -np.log(np.maximum(proba[np.arange(31), y_true], np.finfo(float).eps))
            scores.append(np.mean(proba.argmax(1) != y_true if metric == "error" else loss))
            return proba

    rows, model = pd.DataFrame(X[:104]), Recorder()  # the last class has four rows
    bg.plot.learning_curves(model, rows, y[:104], sizes=[3, 40], metric=metric, repeats=4, ax=ax)
    assert [len(trained) for trained, _ in fits] == [3] * 4 + [40] * 4
    assert all(classes == set(NAMES) for _, classes in fits)
    np.testing.assert_allclose(
        ax.lines[0].get_data(), [[3, 40], np.reshape(scores, (2, 4)).mean(1)]
    )
    assert not hasattr(model, "classes_")


def test_comparison_draws_every_row():
    extra = {r"$\svm$": SVC()}  # it has no probabilities, so no log loss
    table = bg.compare(X, y, covariance_types=["diag"], prior=bg.NIW(4, 0.1, 3, 1), extra=extra)
    ax = bg.plot.comparison(table)
    ax.figure.savefig(io.StringIO(), format="svg")
    plt.close(ax.figure)
    names = {tick.get_position()[1]: tick.get_text() for tick in ax.get_yticklabels()}
    assert list(names.values()) == [", ".join(key) for key in table.index]
    assert len(ax.containers) == 4
    for point, _, (bar,) in ax.containers:
        ((value, position),) = point.get_xydata()
        row = table.loc[tuple(names[position].split(", "))]
        assert value == row.log_loss
        np.testing.assert_allclose(np.ptp(bar.get_segments()[0][:, 0]), 2 * row.log_loss_se)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("roc_curves", {"y": y[1:]}, "150 rows and y has 149"),
        ("roc_curves", {"y": np.repeat("d", 150)}, "'d' is unknown"),
        ("roc_curves", {"y": np.repeat("c", 150)}, "both in and out"),
        ("roc_curves", {"label": "d"}, "model's classes"),
        ("roc_curves", {"models": SVC()}, "has predict_proba"),
        ("reliability", {"models": {}}, "as a dict"),
        ("reliability", {"bins": 0}, "whole number"),
        ("learning_curves", {"sizes": [2]}, "from 3, one for each class, to 105"),
        ("learning_curves", {"sizes": [106]}, "to 105"),
        ("learning_curves", {"sizes": [0.5]}, "whole numbers"),
        ("learning_curves", {"sizes": []}, "whole numbers"),
        ("learning_curves", {"metric": "auc"}, "Choose one of"),
        ("learning_curves", {"X": X[::50], "y": y[::50]}, "too few"),
    ],
)
def test_bad_arguments_draw_nothing(models, ax, function, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(bg.plot, function)(**{"models": models, "X": X, "y": y} | arguments, ax=ax)
    assert not ax.has_data()


@pytest.mark.parametrize(
    "metric",
    ["auc", "balanced_accuracy", "log_evidence", "disagrees_with_reference", "auc_minus_reference"],
)
def test_comparison_draws_any_metric_and_names_each_scheme(metric, ax):
    extra = {"$x$": GaussianNB()}
    table = bg.compare(X, y, covariance_types=["diag"], extra=extra, reference=("other", "$x$"))
    bg.plot.comparison(table, ax, metric=metric)
    ax.figure.savefig(io.StringIO(), format="svg")
    values = [point.get_xdata()[0] for point, *_ in ax.containers]
    assert values == table[metric].dropna().tolist()
    assert ax.get_xlim()[0] <= min(values) <= max(values) <= ax.get_xlim()[1]
    assert "lower is better" not in ax.get_xlabel()
    if metric != "log_evidence":
        schemes = [tick.get_text().split()[1] for tick in ax.child_axes[0].get_yticklabels()]
        assert schemes == ["(leave-one-out)"] * 4 + ["(10-fold)"]


@pytest.mark.parametrize(
    ("options", "scheme"),
    [
        ({}, "leave-one-out"),
        ({"groups": np.arange(80) // 4}, "5-fold by group"),
        ({"sample_weight": 1 + np.arange(80) % 3}, "leave-one-out"),
    ],
)
def test_roc_holds_out_training_rows(options, scheme, ax, tmp_path):
    rows = np.random.default_rng(0).normal(size=(80, 12))
    labels = np.arange(80) // 40
    bg.save(bg.GaussianClassifier().fit(rows, labels, **options), tmp_path / "model.bg")
    model = bg.load(tmp_path / "model.bg")
    weight = options.get("sample_weight")
    bg.plot.roc_curves(model, rows, labels, sample_weight=weight, ax=ax)
    expected = model.loo_proba(rows, labels, sample_weight=weight)[:, 1]
    assert_roc(ax.lines[0], labels, expected)
    fitted = model.predict_proba(rows)[:, 1]
    assert roc_auc_score(labels, expected) < 0.7 < 0.9 < roc_auc_score(labels, fitted)
    assert f"training rows, held out: {scheme}" in ax.get_xlabel()


def test_reliability_holds_out_training_rows(ax):
    model = bg.BayesianGaussianClassifier().fit(X, y)
    bg.plot.reliability(model, X, y, min_rows=1, ax=ax)
    proba = model.loo_proba(X, y)
    accuracy, confidence = calibration_curve(
        proba.argmax(1) == codes, proba.max(1), n_bins=10, strategy="uniform"
    )
    np.testing.assert_allclose(ax.lines[0].get_data(), [confidence, accuracy])
    assert "leave-one-out" in ax.get_xlabel()


@pytest.mark.parametrize(
    ("selection", "training_rows", "source"),
    [
        (slice(1, None, 2), None, "(test rows)"),
        (slice(0, None, 4), None, "(may include training rows, not held out)"),
        (slice(0, None, 2), False, "(test rows)"),
    ],
)
def test_other_rows_get_plain_predictions(selection, training_rows, source, ax):
    rows = X + np.random.default_rng(0).normal(0, 0.01, X.shape)
    model = bg.GaussianClassifier().fit(rows[::2], y[::2])
    rows = rows[selection]
    bg.plot.roc_curves(model, rows, y[selection], label="c", training_rows=training_rows, ax=ax)
    assert_roc(ax.lines[0], y[selection] == "c", model.predict_proba(rows)[:, 2])
    assert ax.get_xlabel().endswith(source)


def test_legend_names_the_sources_if_they_differ(models, ax):
    named = {"$x$": bg.GaussianClassifier().fit(X, y), "<b>": models["_naive"]}
    bg.plot.reliability(named, X, y, ax=ax)
    assert get_legend_texts(ax)[:2] == [
        "$x$ [training rows, held out: leave-one-out]",
        "<b> [rows as given, not held out]",
    ]


def test_comparison_raises_for_another_table(ax):
    with pytest.raises(ValueError, match=r"Pass what bayesgauss\.compare returned"):
        bg.plot.comparison(pd.DataFrame({"log_loss": [1.0]}), ax)
