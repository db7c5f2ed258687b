"""Simulation-based calibration: the rank of a parameter drawn from the prior must be uniform."""

import warnings

import numpy as np
import pytest
from scipy import linalg, special, stats
from sklearn.exceptions import ConvergenceWarning

import bayesgauss as bg

pytestmark = pytest.mark.slow

PRIOR = bg.NIW(np.array([1.0, -2.0]), 1.5, 6.0, np.array([[4.0, 1.0], [1.0, 2.0]]))
PROBE = np.array([[0.5, -1.5]])
DRAWS = 199
REPEATS = 100
# Three standard errors: coverage must be between 81% and 99%.
COVERAGE_TOLERANCE = 3 * np.sqrt(0.9 * 0.1 / REPEATS)
CASES = [
    ("conjugate", "exact"),
    ("conjugate", "nuts"),
    ("hierarchical", "nuts"),
    ("student_t", "nuts"),
]


def simulate_data(model, rng):
    """Return the true parameters, and rows and labels drawn from them."""
    parameters, df, scale = {"class_probability": rng.dirichlet(np.ones(3))}, PRIOR.df, PRIOR.scale
    y = rng.choice(3, 15, p=parameters["class_probability"])
    if model == "hierarchical":
        parameters["shared_scale"] = stats.invwishart(df, scale).rvs(random_state=rng)
        parameters["strength"] = rng.lognormal(3, 2)
        df = 3 + parameters["strength"]
        scale = df * parameters["shared_scale"]
    matrices = stats.invwishart(df, scale).rvs(3, random_state=rng)
    parameters["mean"] = [rng.multivariate_normal(PRIOR.mean, m / PRIOR.kappa) for m in matrices]
    pairs = list(zip(parameters["mean"], matrices, strict=True))
    if model == "student_t":
        # Equal classes keep one compiled program, and say nothing about their probabilities.
        y = np.arange(15) % 3
        del parameters["class_probability"]
        parameters |= {"scale": matrices, "tail_df": rng.gamma(2, 10)}
        classes = [stats.multivariate_t(*pair, parameters["tail_df"]) for pair in pairs]
    else:
        parameters["covariance"] = matrices
        classes = [stats.multivariate_normal(*pair) for pair in pairs]
        joint = [each.logpdf(PROBE[0]) for each in classes] + np.log(
            parameters["class_probability"]
        )
        parameters["probe"] = special.softmax(joint)
    return parameters, np.array([classes[k].rvs(random_state=rng) for k in y]), y


def is_nominal_coverage(fraction):
    return abs(fraction - 0.9) < COVERAGE_TOLERANCE


def run_calibration(model, method, repeats, level=0.9):
    """Return each quantity's p-value for uniform ranks, and its intervals' coverage."""
    rng, ranks, covered = np.random.default_rng(0), {}, {}
    for seed in range(repeats):
        parameters, X, y = simulate_data(model, rng)
        classifier = bg.BayesianGaussianClassifier(prior=PRIOR).partial_fit(X, y, classes=[0, 1, 2])
        options = {"log_likelihood": False, "progress_bar": False, "random_state": seed}
        result = classifier.sample_posterior(
            X, y, model=model, method=method, draws=DRAWS, chains=1, **options
        )
        for name, value in parameters.items():
            if name == "probe":
                actual = bg.uncertainty(result, PROBE, level, per_draw=True).isel(row=0)
                draws, lower, upper = (
                    actual["draw_probability"][0],
                    actual["lower"],
                    actual["upper"],
                )
            else:
                draws = result.posterior[name][0]
                lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
            ranks.setdefault(name, []).append((draws.values < value).sum(0).ravel())
            inside = (np.asarray(lower) <= value) & (value <= np.asarray(upper))
            covered.setdefault(name, []).append(inside.mean())
    p_values = compute_rank_p_values(ranks, rng)
    return p_values, {name: np.mean(each) for name, each in covered.items()}


def compute_rank_p_values(ranks, rng):
    uniform = {}
    for name, each in ranks.items():
        jittered = (np.array(each) + rng.random(np.shape(each))) / (DRAWS + 1)
        p_values = stats.kstest(jittered, "uniform").pvalue
        uniform[name] = min(1, p_values.min() * len(p_values))  # Bonferroni over its entries
    return uniform


@pytest.mark.filterwarnings("ignore::bayesgauss.inference.SamplingWarning")
@pytest.mark.parametrize(("model", "method"), CASES)
def test_ranks_are_uniform_and_intervals_cover(model, method):
    p_values, coverage = run_calibration(model, method, REPEATS)
    assert min(p_values.values()) > 0.001, p_values
    assert all(map(is_nominal_coverage, coverage.values())), coverage


def simulate_latent_data(component_count, tail_df, rng):
    """Return parameters from the prior, and 70 rows with missing values, levels and −1 labels."""
    matrices = stats.invwishart(PRIOR.df, PRIOR.scale).rvs(2 * component_count, random_state=rng)
    means = np.array([rng.multivariate_normal(PRIOR.mean, m / PRIOR.kappa) for m in matrices])
    parameters = {
        "class_probability": rng.dirichlet(np.ones(2)),
        "level_probability": rng.dirichlet(np.ones(2), 2),
        "component_weight": rng.dirichlet(np.ones(component_count), 2).ravel(),
        "mean": means,
        "covariance" if np.isinf(tail_df) else "scale": matrices,
    }
    y = rng.choice(2, 70, p=parameters["class_probability"])
    is_second = rng.random(70) > parameters["component_weight"][component_count * y]
    X = np.array(
        [
            stats.multivariate_t(means[m], matrices[m], tail_df).rvs(random_state=rng)
            for m in component_count * y + is_second
        ]
    )
    X = np.c_[X, rng.random(70) < parameters["level_probability"][y, 1]]
    X[rng.random(X.shape) < 0.15] = np.nan
    return parameters, X, np.where(np.arange(70) < 15, -1, y)


def compute_invariants(parameters):
    """Return what no permutation of components changes, by name. Draws have a leading axis."""
    matrix = parameters.get("covariance", parameters.get("scale"))
    mean = parameters["mean"]
    weight = parameters.get("component_weight", np.ones(mean.shape[:-1]))

    def average_by_class(values):
        return (weight * values).reshape(*weight.shape[:-1], 2, -1).sum(-1)

    invariants = {
        "class_probability": parameters["class_probability"][..., :1],
        "level_probability": parameters["level_probability"][..., 0],
        "mean": average_by_class(mean[..., 0]),
        "squared_mean": average_by_class(mean[..., 1] ** 2),
        "log_determinant": average_by_class(np.linalg.slogdet(matrix)[1]),
        "off_diagonal": average_by_class(matrix[..., 0, 1]),
    }
    if weight.shape[-1] > 2:
        invariants["component_weight"] = average_by_class(weight)
    return invariants


@pytest.mark.filterwarnings("ignore::bayesgauss.inference.SamplingWarning")
@pytest.mark.parametrize(("component_count", "tail_df"), [(1, np.inf), (2, 4.0)])
def test_gibbs_ranks_are_uniform_and_intervals_cover(component_count, tail_df, monkeypatch):
    for module in ("clustering", "em"):  # the model must not depend on the rows
        monkeypatch.setattr(f"bayesgauss.fitting.latent.{module}.MIN_COMPONENT_ROWS", 0)
    rng, ranks = np.random.default_rng(0), {}
    options = {"calibrate": False, "categorical_features": [2], "unlabeled_value": -1}
    # Its marginal on the two numeric columns is PRIOR.
    scale = linalg.block_diag(PRIOR.scale, 1)
    prior = bg.NIW(np.append(PRIOR.mean, 0), PRIOR.kappa, PRIOR.df + 1, scale)
    classifier = bg.BayesianMixtureClassifier(component_count, tail_df, prior=prior, **options)
    options = {"chains": 1, "warmup": 50, "log_likelihood": False, "progress_bar": False}
    seed = 0
    while seed < REPEATS:
        parameters, X, y = simulate_latent_data(component_count, tail_df, rng)
        # A selection that depends on the rows alone leaves the ranks uniform.
        if np.bincount(y + 1, minlength=3)[1:].min() < 12 or np.nanstd(X[:, 2]) == 0:
            continue
        classifier.set_params(max_em_steps=3)  # EM gives only the start
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            classifier.fit(X, y)
        assert len(classifier.means_) == 2 * component_count
        result = classifier.sample_posterior(X, y, draws=2 * DRAWS, random_state=seed, **options)
        draws = {name: each.values[0, ::2] for name, each in result.posterior.data_vars.items()}
        expected = compute_invariants(parameters)
        for name, actual in compute_invariants(draws).items():
            ranks.setdefault(name, []).append((actual < expected[name]).sum(0))
        seed += 1
    p_values = compute_rank_p_values(ranks, rng)
    assert min(p_values.values()) > 0.001, p_values
    for name, each in ranks.items():
        assert is_nominal_coverage(np.mean(abs(np.array(each) / DRAWS - 0.5) < 0.45)), name


@pytest.mark.parametrize("level", [0.7, 0.9999])
def test_coverage_check_rejects_narrow_and_wide_intervals(level):
    coverage = run_calibration("conjugate", "exact", REPEATS, level)[1]
    assert not all(map(is_nominal_coverage, coverage.values())), coverage


@pytest.mark.filterwarnings("ignore::bayesgauss.inference.SamplingWarning")
@pytest.mark.parametrize("model", ["hierarchical", "student_t"])
def test_prior_draws_match_the_simulation(model):
    rng = np.random.default_rng(1)
    simulations = [simulate_data(model, rng)[0] for _ in range(400)]
    _, X, y = simulate_data(model, rng)
    classifier = bg.BayesianGaussianClassifier(prior=PRIOR).partial_fit(X, y, classes=[0, 1, 2])
    options = {"log_likelihood": False, "progress_bar": False, "random_state": 0}
    prior = classifier.sample_posterior(X, y, model=model, chains=1, **options).prior
    for name in set(simulations[0]) - {"probe"}:
        expected = np.array([parameters[name] for parameters in simulations])
        assert stats.ks_2samp(prior[name].values[0], expected).pvalue.min() > 1e-4, name
