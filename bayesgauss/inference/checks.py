"""The pointwise log-likelihood and predictive draws of the training rows."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Integer
from scipy.special import logsumexp

from bayesgauss.core.features import sample_levels
from bayesgauss.core.sampling import sample_rows
from bayesgauss.data.rows import LabeledRows
from bayesgauss.inference.draws import Parameters, convert_draws_to_discriminant
from bayesgauss.inference.scoring import PosteriorScorer, Scores
from bayesgauss.inference.sites import Sites, compute_in_blocks
from bayesgauss.model.prediction import create_noise_source


def count_repeats(weight: Float[np.ndarray, " N"], max_total: int) -> Integer[np.ndarray, " N"]:
    """Return how many entries represent each row in ArviZ, which has no weights.

    That is the rounded weight, and at least 1. Weights are scaled down to a sum of ``max_total``.
    """
    return np.maximum(np.round(weight / max(1, weight.sum() / max_total)), 1).astype(int)


def compute_pointwise_log_likelihood(
    parameters: Parameters, rows: LabeledRows
) -> Float[np.ndarray, "S N"]:
    """Return each row's weight times log p(x, y | θ), or log p(x | θ) if it is unlabelled."""
    draw_count, class_count = parameters.probability.shape
    output = np.empty((len(rows.labels), draw_count))

    def sum_classes(scores: Scores) -> Float[np.ndarray, "N S"]:
        return scores[0] if len(scores) == 1 else logsumexp(scores, 0)

    for k in np.unique(rows.labels).tolist():
        scorer = PosteriorScorer(parameters.select_class(k) if k < class_count else parameters)
        scorer.fill_scores(
            output, rows.values, sum_classes, row_indices=np.flatnonzero(rows.labels == k)
        )
    if rows.weight is not None:
        output *= rows.weight[:, None]
    return output.T


def sample_predictive(
    parameters: Parameters, labels: Integer[np.ndarray, " N"], seed: int
) -> Sites:
    """Draw a new row for each label from every draw: ``x`` (S, N, D) and ``x_code`` (S, N, J).

    The class of an unlabelled row is drawn too.
    """
    draw_count, class_count = parameters.probability.shape
    categorical = parameters.layout.categorical
    unlabeled = np.flatnonzero(labels == class_count)

    def sample_block(block: slice) -> Sites:
        rng = np.random.default_rng([seed, block.start])
        draws = parameters.select_draws(block)
        size = len(draws.probability)
        replicas = {}
        classes = np.tile(labels.astype(int), (size, 1))
        thresholds = draws.probability.cumsum(1)[:, None, :-1]
        classes[:, unlabeled] = (thresholds < rng.random((size, len(unlabeled), 1))).sum(2)
        classes = (classes + class_count * np.arange(size)[:, None]).ravel()
        if draws.mean.size:
            noise = create_noise_source(rng)
            replicas["x"] = sample_rows(
                convert_draws_to_discriminant(draws), noise, len(classes), classes
            )[0]
        if categorical is not None and draws.level_probability is not None:
            log_probability = np.log(draws.level_probability).reshape(size * class_count, -1)
            uniform = rng.random((len(classes), len(categorical.sizes)))
            replicas["x_code"] = sample_levels(categorical, log_probability, classes, uniform)
        return {name: values.reshape(size, len(labels), -1) for name, values in replicas.items()}

    width = parameters.mean.shape[2] + (0 if categorical is None else int(categorical.sizes.sum()))
    elements_per_draw = (len(labels) + parameters.mean[0].size) * width
    return compute_in_blocks(sample_block, draw_count, elements_per_draw)
