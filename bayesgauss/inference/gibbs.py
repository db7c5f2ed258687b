"""A Gibbs sampler for the conjugate model: EM, with draws in place of expectations.

A sweep draws each row's component, then its Student-t weight, then its missing values, each with
the later ones marginalised. Given those, the parameters have the conjugate posterior.

Small arrays cost more in calls than in arithmetic, so the S chains advance together: component m of
chain s is component s·M + m of one large model. A row has P candidate components.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from itertools import batched, islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer
from sklearn.cluster import KMeans
from tqdm import tqdm

from bayesgauss.core.conjugate import NIW, Posterior, update_prior
from bayesgauss.core.density import compute_coefficients, compute_log_density_drop
from bayesgauss.core.features import find_levels, sum_level_terms
from bayesgauss.core.marginal import MissingIndex, condition_on_observed, index_missing
from bayesgauss.core.statistics import merge_statistics
from bayesgauss.core.structure import compute_log_determinant, replace_zeros
from bayesgauss.data.rows import LabeledRows, fill_with_medians, group_by_missing_count, select_rows
from bayesgauss.fitting.summaries.accumulate import accumulate_statistics
from bayesgauss.inference.data import ModelData, RowBlocks, create_row_blocks, find_latent_rows
from bayesgauss.inference.exact import sample_sites
from bayesgauss.inference.niw import create_inverse_wishart
from bayesgauss.inference.priors import convert_draws, create_conditional_normal
from bayesgauss.inference.relabeling import relabel_components
from bayesgauss.inference.simplex import normalize_segments
from bayesgauss.inference.sites import Draws, Sites

_SWEEPS_PER_BATCH = 25  # converted for export together


class _LatentDraw(NamedTuple):
    """Rows that are completed by a draw of their latent variables, in each chain."""

    values: Float[np.ndarray, "S N D"]
    component: Integer[np.ndarray, "S N"]
    tail_weight: Float[np.ndarray, "S N"]


class _RowSampler:
    """Draws the latent variables of ``blocks``. Its arrays broadcast to (S, B, P, N, ...)."""

    def __init__(self, data: ModelData, blocks: RowBlocks, chains: int) -> None:
        self.data = data
        self.blocks = blocks
        self.is_row = blocks.weight > 0
        self.is_missing = np.isnan(blocks.values)[:, None]
        self.dimension = (~self.is_missing).sum(-1)
        tail_df = None if data.tail_df is None else np.asarray(data.tail_df)
        self.coefficients = compute_coefficients(
            data.structure, tail_df, np.ones(1), self.dimension
        )
        if blocks.max_missing and data.structure.dense:
            shape = chains, *blocks.components.shape, *blocks.values.shape[1:]
            is_missing = np.broadcast_to(self.is_missing, shape).reshape(-1, shape[-1])
            self.index: MissingIndex = index_missing(is_missing, blocks.max_missing)

    def condition(
        self, whitener: np.ndarray, residual: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
        """Return residuals with their conditional means, and conditional noise where missing.

        Also return the marginal log-determinant less the full one.
        """
        noise = np.zeros_like(residual)
        if not self.blocks.max_missing:
            return residual, noise, 0.0
        np.copyto(residual, 0, where=self.is_missing)
        normal = rng.standard_normal(residual.shape)
        if not self.data.structure.dense:
            whitener = whitener[..., None, :]
            change = 2 * (self.is_missing * np.log(whitener)).sum(-1)
            return residual, self.is_missing * normal / whitener, change
        size = residual.shape[-1]
        precision = (whitener.mT @ whitener).reshape(-1, size, size)
        filled, covariance, change = condition_on_observed(
            precision, self.index, residual.reshape(1, -1, size)
        )
        # The missing elements of Wᵀz have the covariance that ``covariance`` is the inverse of.
        elements = np.arange(len(change)), self.index.columns
        dual = (normal @ whitener).reshape(-1, size)[elements]
        noise.reshape(-1, size)[elements] = np.einsum("stn,tn->sn", covariance, dual)
        return filled.reshape(residual.shape), noise, change.reshape(residual.shape[:-1])

    def compute_log_weights(self, sites: Sites) -> Float[np.ndarray, "#S B P #N"]:
        """Return the log probability of each candidate, with any categorical factor."""
        candidates = self.blocks.components
        classes = self.data.component_class[candidates]
        weight = (candidates >= 0)[None]
        if "component_weight" in sites:
            weight = weight * sites["component_weight"][:, candidates]
        if not self.blocks.is_labeled:
            weight = weight * sites.get("class_probability", self.data.class_prior)[..., classes]  # type: ignore[index]
        terms = np.log(weight, dtype=float)[..., None]
        if (levels := self.blocks.levels) is None:
            return terms
        per_level = np.log(sites["level_probability"][:, classes[0]])
        factor = sum_level_terms(np.concatenate(per_level), np.concatenate(levels))
        return terms + factor.reshape(*per_level.shape[:2], *levels.shape[:2]).swapaxes(1, 2)

    def sample(self, sites: Sites, rng: np.random.Generator) -> _LatentDraw:
        candidates = self.blocks.components
        tail_df = self.data.tail_df
        dense = self.data.structure.dense
        whitener = sites["whitener"][:, candidates % sites["whitener"].shape[1]]
        residual = self.blocks.values[:, None] - sites["location"][:, candidates, None]
        residual, noise, change = self.condition(whitener, np.ascontiguousarray(residual), rng)
        block, row = np.nonzero(self.is_row)
        chain = np.arange(len(residual))[:, None]
        choice = np.zeros((len(chain), len(row)), int)
        tail_weight = np.ones(choice.shape)
        if candidates.shape[1] > 1 or tail_df is not None:
            whitened = residual @ whitener.mT if dense else residual * whitener[..., None, :]
            squared = np.vecdot(whitened, whitened)
            repeat_count = residual.shape[-1] if self.data.structure.form == "scalar" else 1
            log_det = repeat_count * compute_log_determinant(whitener, dense)[..., None] + change
            drop = compute_log_density_drop(self.coefficients, squared[..., None, :], True)
            scores = self.compute_log_weights(sites) - log_det / 2 - drop
            choice = (scores + rng.gumbel(size=scores.shape)).argmax(2)[:, block, row]
        chosen = chain, block, choice, row
        if tail_df is not None:
            df = tail_df + self.dimension[block, 0, row]
            tail_weight = rng.chisquare(df, choice.shape) / (tail_df + squared[chosen])
        component = candidates[block, choice]
        values = sites["location"][chain, component] + residual[chosen]
        if self.blocks.max_missing:
            values += noise[chosen] / np.sqrt(tail_weight)[..., None]
        return _LatentDraw(values, component, tail_weight)


class _Chains:
    """The training rows, arranged once for every sweep."""

    def __init__(self, data: ModelData, chains: int, rng: np.random.Generator) -> None:
        assert data.source is not None and data.source.rows is not None
        self.data = data
        self.rng = rng
        self.chains = chains
        self.component_count = len(data.component_class)
        self.first_component = self.component_count * np.arange(chains)[:, None]
        source = data.source.rows
        self.rows = rows = source._replace(values=data.standardise(source.values))
        is_latent = find_latent_rows(data, rows)
        fixed = select_rows(rows, np.flatnonzero(~is_latent))
        self.fixed_count = np.bincount(fixed.labels, fixed.weights, self.component_count)
        labels = (self.first_component + fixed.labels).ravel()
        indices = np.tile(np.arange(len(fixed.labels)), chains)
        fixed = LabeledRows(fixed.values, labels, fixed.weights[indices])
        self.covariance_type = "full" if data.structure.dense else data.covariance_type
        self.statistics = None
        if fixed.values.size:
            self.statistics = accumulate_statistics(
                fixed, chains * self.component_count, self.covariance_type, indices
            )
        repeated = np.arange(len(is_latent)).repeat(is_latent * rows.weights.astype(int))
        is_labeled = rows.labels[repeated] < len(data.count)
        self.samplers = [
            _RowSampler(data, self.create_blocks(indices[group]), chains)
            for indices in (repeated[is_labeled], repeated[~is_labeled])
            for _, group in group_by_missing_count(
                np.isnan(rows.values[indices]).sum(1), data.structure.dense
            )
        ]

    def create_blocks(self, indices: Integer[np.ndarray, " n"]) -> RowBlocks:
        source = self.data.source
        assert source is not None and source.rows is not None
        features = source.schema.features
        levels = None if features is None else find_levels(features, source.rows.values[indices])
        rows = select_rows(self.rows, indices)._replace(weight=None)
        sizes = self.data.component_sizes or (1,) * self.component_count
        return create_row_blocks(rows, levels, sizes)

    def create_start(self) -> Sites:
        """Draw from EM's posterior, but give each chain of a mixture its own k-means clustering."""
        data = self.data
        fit = data.approximation
        wishart = create_inverse_wishart(fit.df, fit.scale, data.structure)
        sites = sample_sites(data, fit, wishart, self.chains, self.rng)
        for label, size in enumerate(data.component_sizes or ()):
            if size == 1:
                continue
            components = data.component_class == label
            values = fill_with_medians(self.rows.values[self.rows.labels == label])
            deviation = replace_zeros(values.std(0))  # data.unit would favor the fit's clustering
            for chain, seed in enumerate(self.rng.integers(2**32, size=self.chains)):
                clustering = KMeans(size, n_init=1, random_state=seed).fit(values / deviation)
                radius = np.sqrt(replace_zeros(clustering.inertia_ / values.size))
                sites["location"][chain, components] = deviation * clustering.cluster_centers_
                sites["whitener"][chain, components] = np.diag(1 / (radius * deviation))
            sites["component_weight"][:, components] = 1 / size
        return sites

    def update_posterior(self, latent: _LatentDraw, count: Float[np.ndarray, "S M"]) -> Posterior:
        """Return the posterior of the S·M means, and of each chain's C covariances."""
        prior = self.data.prior
        structure = prior.structure
        labels = (self.first_component + latent.component).ravel()
        weight = None if self.data.tail_df is None else latent.tail_weight.ravel()
        rows = LabeledRows(latent.values.reshape(len(labels), -1), labels, weight)
        statistics = accumulate_statistics(rows, count.size, self.covariance_type)
        if self.statistics is not None:
            statistics = merge_statistics(self.statistics, statistics)
        # The prior's scale is added after a tied scatter is pooled, which is within each chain.
        posterior = update_prior(NIW(prior.mean[0], prior.prior_kappa, 0, 0), statistics)
        shape = self.chains, len(prior.df), -1
        scale = prior.scale + posterior.scale.reshape(*shape, *prior.scale.shape[1:]).sum(2)
        # A row adds its Student-t weight to kappa, but one whole row to df.
        df = prior.df + count.reshape(shape).sum(2) * structure.get_df_per_row(len(self.data.unit))
        return dataclasses.replace(posterior, df=df.ravel(), scale=np.concatenate(scale))

    def sample_gaussians(self, posterior: Posterior) -> Sites:
        rng = self.rng
        wishart = create_inverse_wishart(posterior.df, posterior.scale, self.data.structure)
        whitener = wishart.sample_whitener((), rng.chisquare, rng.standard_normal)
        by_component = whitener.repeat(len(posterior.mean) // len(whitener), 0)
        normal = create_conditional_normal(posterior, by_component)
        location = normal.transform_noise(rng.standard_normal(normal.shape))
        sites = {"whitener": whitener, "location": location}
        return {name: x.reshape(self.chains, -1, *x.shape[1:]) for name, x in sites.items()}

    def count_levels(self, draws: list[_LatentDraw]) -> Float[np.ndarray, "S K L"]:
        """Add the unlabelled rows' levels, in their drawn classes, to the labelled rows' counts."""
        assert self.data.level_count is not None
        class_count, level_count = self.data.level_count.shape
        total = np.zeros((self.chains, class_count, level_count + 1))  # the last is for NaN
        for sampler, draw in zip(self.samplers, draws, strict=True):
            if (levels := sampler.blocks.levels) is not None:
                chain = np.arange(self.chains)[:, None, None]
                classes = self.data.component_class[draw.component, None]
                np.add.at(total, (chain, classes, levels[sampler.is_row]), 1)
        return total[..., :-1] + self.data.level_count

    def iterate_sweeps(self) -> Iterator[Sites]:
        """Yield the sample sites of every chain after each sweep."""
        data = self.data
        simplexes = data.simplexes
        class_starts = np.searchsorted(data.component_class, np.arange(len(data.count)))
        sites = self.create_start()
        while True:
            draws = [sampler.sample(sites, self.rng) for sampler in self.samplers]
            latent = _LatentDraw(*(np.concatenate(each, 1) for each in zip(*draws, strict=True)))
            count = self.fixed_count + [
                np.bincount(each, minlength=self.component_count) for each in latent.component
            ]
            counts = {
                "component_weight": count,
                "class_probability": np.add.reduceat(count, class_starts, 1),
            }
            if data.level_sizes:
                counts["level_probability"] = self.count_levels(draws)
            sites = sites | {
                name: normalize_segments(self.rng.standard_gamma(1 + counts[name]), simplex.sizes)
                for name, simplex in simplexes.items()
            }
            if len(data.unit):
                sites |= self.sample_gaussians(self.update_posterior(latent, count))
            yield sites


@np.errstate(divide="ignore")  # a candidate may have probability zero
def run_gibbs(
    data: ModelData, chains: int, draws: int, warmup: int, seed: int, progress_bar: bool
) -> Draws:
    """Run the chains. Every array of the result begins with (chain, draw)."""
    sweeps = _Chains(data, chains, np.random.default_rng(seed)).iterate_sweeps()
    total = warmup + draws
    run: Draws = {}
    with tqdm(islice(sweeps, total), "Sampling", total, disable=not progress_bar) as bar:
        for index, batch in enumerate(batched(islice(bar, warmup, None), _SWEEPS_PER_BATCH)):
            sites = {name: np.concatenate([each[name] for each in batch]) for name in batch[0]}
            start = index * _SWEEPS_PER_BATCH
            for key, value in convert_draws(relabel_components(sites, data), data).items():
                if key not in run:
                    run[key] = np.empty((chains, draws, *value.shape[1:]))
                by_sweep = value.reshape(len(batch), chains, *value.shape[1:])
                run[key][:, start : start + len(batch)] = by_sweep.swapaxes(0, 1)
    return run
