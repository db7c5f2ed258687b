"""A fitted classifier inside JAX: jit for batches, vmap for many models, grad for explanations."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_wine

import bayesgauss as bg

BATCH_ROWS = 4096
BOOTSTRAP_COUNT = 200

wine = load_wine()
X, y, class_count = wine.data, wine.target, len(wine.target_names)
classifier = bg.BayesianGaussianClassifier().fit(X, y)
discriminant = classifier.discriminant_  # a pytree of arrays

# jit: batches of one shape share one compiled program. JAX computes in float32 by default.
rows, labels = classifier.sample(25 * BATCH_ROWS, random_state=0)
predict_proba = jax.jit(bg.predict_proba)
batches = rows.reshape(-1, BATCH_ROWS, X.shape[1])
proba = np.concatenate([predict_proba(discriminant, batch) for batch in batches])
np.testing.assert_allclose(proba, classifier.predict_proba(rows), atol=1e-4)
print(f"{len(rows):,} simulated wines, {np.mean(proba.argmax(1) == labels):.1%} correct")

min_certainty_order = classifier.predict_proba(X).max(1).argmin()
row, label = jnp.asarray(X[min_certainty_order]), y[min_certainty_order]
print(f"\nWine {min_certainty_order} is the least certain of the real ones.")


# vmap: fitting is a pure function too, so a whole bootstrap is one program.
def refit_and_predict(weight: jax.Array) -> jax.Array:
    statistics = bg.class_statistics(X, y, class_count, sample_weight=weight)
    posterior = bg.conjugate_posterior(statistics, classifier.prior_)
    return bg.predict_proba(bg.predictive_discriminant(posterior), row)[label]


weights = jax.random.poisson(jax.random.key(0), 1, (BOOTSTRAP_COUNT, len(X)))
low, high = np.quantile(jax.jit(jax.vmap(refit_and_predict))(weights), [0.05, 0.95])
print(f"Over {BOOTSTRAP_COUNT} bootstrap fits, 90% give its true class {low:.2f} to {high:.2f}.")


# grad: which measurements move its probability most?
def compute_true_class_probability(row: jax.Array) -> jax.Array:
    return bg.predict_proba(discriminant, row)[label]


slope = np.asarray(jax.jit(jax.grad(compute_true_class_probability))(row)) * X.std(0)
print("\nSlope of that probability, per standard deviation of a measurement:")
for column in np.argsort(-np.abs(slope))[:5]:
    print(f"  {wine.feature_names[column]:30} {slope[column]:+.2f}")
