"""Speed, memory and calibration of the inference layer, in float64. Needs the `test` extra."""

import argparse
import multiprocessing
import runpy
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import psutil
from numpyro.infer import MCMC, NUTS
from sklearn.datasets import load_wine
from timing import print_table, run_sections, sample_peak_memory, time_call, time_calls

import bayesgauss as bg

X, y = load_wine(return_X_y=True)
SAMPLING_OPTIONS = {"progress_bar": False, "random_state": 0}
VARIABLE_NAMES = ["mean", "covariance", "class_probability"]
CALIBRATION_TESTS = Path(__file__).parents[1] / "tests/inference/test_inference_calibration.py"

warnings.simplefilter("ignore", bg.inference.SamplingWarning)


def compute_min_ess(posterior) -> float:
    """Return the minimum bulk effective sample size over all parameters."""
    ess = az.ess(posterior, var_names=VARIABLE_NAMES, method="bulk")
    return min(float(ess[name].min()) for name in VARIABLE_NAMES)


def measure_cpu_seconds(call: Callable[[], object], repeat_count: int = 3) -> dict[str, float]:
    """Return the CPU time, summed over threads, of the first call and of the fastest repeat."""
    first, *repeats = (time_call(call, time.process_time)[0] for _ in range(1 + repeat_count))
    return {"first": first, "warm": min(repeats)}


def time_first_calls(model: str, method: str) -> dict[str, float]:
    classifier = bg.BayesianGaussianClassifier().fit(X, y)
    sample = partial(
        classifier.sample_posterior, X, y, model=model, method=method, **SAMPLING_OPTIONS
    )
    return measure_cpu_seconds(sample, 5 if method == "exact" else 1)


def benchmark_startup(**_):
    cases = [("conjugate", "exact")]
    cases += [(model, "nuts") for model in ("conjugate", "hierarchical", "student_t")]
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        rows = {case: pool.submit(time_first_calls, *case).result() for case in cases}
    print_table("sample_posterior on wine in a fresh process, in CPU seconds", rows)


def measure_per_row_ess_rate(rows, prior) -> float:
    """Return the per-row model's ESS per second, excluding compilation and warm-up."""
    with jax.enable_x64(True):
        kernel = NUTS(partial(bg.reference.niw_model, rows, y, 3, prior))
        mcmc = MCMC(kernel, num_warmup=500, num_samples=1, progress_bar=False)
        mcmc.warmup(jax.random.key(0))

        def step(state, _):
            state = kernel.sample(state, (), {})
            return state, kernel.postprocess_fn((), {})(state.z)

        chain = jax.jit(lambda state: jax.lax.scan(step, state, length=1000)[1])
        compiled = chain.lower(mcmc.post_warmup_state).compile()
        seconds, draws = time_call(lambda: jax.device_get(compiled(mcmc.post_warmup_state)))
    posterior = az.from_dict({"posterior": {name: value[None] for name, value in draws.items()}})
    return compute_min_ess(posterior) / seconds


def benchmark_sampling(**_):
    standardized = (X - X.mean(0)) / X.std(0)
    classifier = bg.BayesianGaussianClassifier().fit(standardized, y)
    baseline = measure_per_row_ess_rate(standardized, classifier.prior_)
    sample = partial(classifier.sample_posterior, **SAMPLING_OPTIONS)
    calls = {
        f"{method}, chains={chains}": partial(sample, method=method, chains=chains)
        for method in ("nuts", "exact")
        for chains in (1, 4)
    }
    rows = {"per-row model, chains=1": {"ESS/s": baseline}}
    for name, timing in time_calls(calls).iterrows():
        rate = compute_min_ess(timing["result"]) / (timing["warm"] / 1e3)
        rows[name] = {"ESS/s": rate, "over the per-row model": rate / baseline}
    print_table("Minimum bulk ESS per second; our time includes warm-up and export", rows)


def measure_nuts_draw_rate(data, warmup: int = 60, draw_count: int = 40) -> dict[str, float]:
    """Time a few draws of one chain, excluding compilation and warm-up.

    The coordinates are already nearly standard normal, so the short warm-up adapts the step alone.
    """
    with jax.enable_x64(True):
        kernel = NUTS(bg.inference.conjugate_model, adapt_mass_matrix=False)
        state = jax.jit(lambda key: kernel.init(key, warmup, model_args=(data,)))(jax.random.key(0))
        step = jax.jit(lambda state: kernel.sample(state, (data,), {}))
        for _ in range(warmup):
            state = jax.block_until_ready(step(state))
        start = time.process_time()
        step_count = 0
        for _ in range(draw_count):
            state = step(state)
            step_count += int(state.num_steps)
    seconds = time.process_time() - start
    return {"CPU seconds": seconds, "ESS": draw_count, "leapfrog steps": step_count / draw_count}


def benchmark_gibbs(data: Path | None):
    """Compare the samplers on sonar with 10% missing. A full NUTS run takes 15 minutes."""
    if data is None:
        print("Pass --data, a directory that contains sonar.npz.")
        return
    with np.load(data / "sonar.npz") as arrays:
        X, y = arrays["X"], arrays["y"]
    X = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
    classifier = bg.BayesianGaussianClassifier().fit(X, y)
    sample = partial(classifier.sample_posterior, X, y, method="gibbs", **SAMPLING_OPTIONS)
    seconds, result = time_call(sample, time.process_time)
    rows = {
        "Gibbs: the whole call, minimum bulk ESS": {
            "CPU seconds": seconds,
            "ESS": compute_min_ess(result),
        },
        "NUTS: draws alone, each counted as independent": measure_nuts_draw_rate(
            bg.inference.model_data(classifier, X, y)
        ),
    }
    for row in rows.values():
        row["ESS/s"] = row["ESS"] / row["CPU seconds"]
    gibbs, nuts = rows.values()
    gibbs["× NUTS"] = gibbs["ESS/s"] / nuts["ESS/s"]
    print_table("Sonar with 10% of values missing", rows)


def benchmark_row_scaling(**_):
    source, rows = bg.GaussianClassifier().fit(X, y), {}
    for row_count in (1000, 1_000_000):
        classifier = bg.BayesianGaussianClassifier().fit(*source.sample(row_count, random_state=0))
        sample = partial(classifier.sample_posterior, method="nuts", chains=1, **SAMPLING_OPTIONS)
        calls = {model: partial(sample, model=model) for model in ("conjugate", "hierarchical")}
        for model, timing in time_calls(calls).iterrows():
            rows[model, row_count] = {
                "ms per iteration": timing["warm"] / 1500,  # 500 warm-up iterations, 1,000 draws
                "leapfrog steps": float(timing["result"].sample_stats["n_steps"].mean()),
            }
    print_table("NUTS by the number of rows", rows)


def sample_posterior_and_rows(row_count: int):
    """Return 1,000 posterior draws for wine, and rows from the predictive distribution."""
    classifier = bg.BayesianGaussianClassifier().fit(X, y)
    result = classifier.sample_posterior(chains=1, **SAMPLING_OPTIONS)
    return result, classifier.sample(row_count, random_state=0)[0]


def benchmark_scoring(**_):
    result, rows = sample_posterior_and_rows(2000)
    draws = [result.posterior[name].values[0] for name in VARIABLE_NAMES]

    @jax.jit
    @partial(jax.vmap, in_axes=(0, 0, 0, None))
    def score_draws(mean, covariance, probability, rows):
        log_density = dist.MultivariateNormal(mean, covariance).log_prob(rows[:, None])
        return log_density + jnp.log(probability)

    def score_with_numpyro():
        with jax.enable_x64(True):
            return np.asarray(score_draws(*draws, rows))

    calls = {
        "ours": lambda: bg.inference.joint_log_proba(result, rows).values[0],
        "NumPyro": score_with_numpyro,
    }
    row = {name: measure_cpu_seconds(call)["warm"] for name, call in calls.items()}
    np.testing.assert_allclose(*(call() for call in calls.values()), rtol=1e-9)
    row["× NumPyro"] = row["NumPyro"] / row["ours"]
    print_table("2,000 rows under 1,000 draws, in CPU seconds", {"joint_log_proba": row})


def benchmark_uncertainty(**_):
    result, rows = sample_posterior_and_rows(100_000)
    process = psutil.Process()
    initial_mb = process.memory_info().rss / 1e6
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(time_call, partial(bg.uncertainty, result, rows), time.process_time)
        peak_mb = sample_peak_memory(process, lambda: not future.done())
    seconds, summary = future.result()
    extra_mb = peak_mb - initial_mb - summary.nbytes / 1e6
    is_missing = np.random.default_rng(0).random(rows[:2000].shape) < 0.1
    incomplete = np.where(is_missing, np.nan, rows[:2000])
    table = {
        "100,000 rows": {"first": seconds, "MB beyond the output": extra_mb},
        "2,000 rows": measure_cpu_seconds(partial(bg.uncertainty, result, rows[:2000])),
        "2,000 rows, 10% missing": measure_cpu_seconds(partial(bg.uncertainty, result, incomplete)),
    }
    print_table("uncertainty under 1,000 draws, in CPU seconds", table)


def benchmark_calibration(**_):
    tests, rows = runpy.run_path(str(CALIBRATION_TESTS)), {}
    for model, method in tests["CASES"]:
        p_values, coverage = tests["run_calibration"](model, method, 500)
        for name, p_value in p_values.items():
            rows[model, method, name] = {"p-value": p_value, "90% coverage": coverage[name]}
    print_table("Simulation-based calibration, 500 repeats", rows)


def main() -> None:
    sections = [
        benchmark_startup,
        benchmark_sampling,
        benchmark_gibbs,
        benchmark_row_scaling,
        benchmark_scoring,
        benchmark_uncertainty,
        benchmark_calibration,
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory that contains sonar.npz")
    run_sections(parser, sections)


if __name__ == "__main__":
    main()
