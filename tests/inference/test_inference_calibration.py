"""Simulation-based calibration: the rank of a parameter drawn from the prior must be uniform."""

import numpy as np
import pytest
from scipy import special, stats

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
    uniform = {}
    for name, each in ranks.items():
        jittered = (np.array(each) + rng.random(np.shape(each))) / (DRAWS + 1)
        p_values = stats.kstest(jittered, "uniform").pvalue
        uniform[name] = min(1, p_values.min() * len(p_values))  # Bonferroni over its entries
    return uniform, {name: np.mean(each) for name, each in covered.items()}


@pytest.mark.filterwarnings("ignore::bayesgauss.inference.SamplingWarning")
@pytest.mark.parametrize(("model", "method"), CASES)
def test_ranks_are_uniform_and_intervals_cover(model, method):
    p_values, coverage = run_calibration(model, method, REPEATS)
    assert min(p_values.values()) > 0.001, p_values
    assert all(map(is_nominal_coverage, coverage.values())), coverage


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
