"""Repeated rows: which are copies of one observation, and which are equal by chance."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Integer, UInt64

from bayesgauss.backend import Array, get_backend
from bayesgauss.backend.compilation import device_reduction
from bayesgauss.data.rows import LabeledRows, select_rows, split_table
from bayesgauss.data.schema import Schema

_MIXING_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)  # SplitMix64's
_MIN_CHANCE_RATIO = 0.25  # of a row's expected chance repeats to the repeats for each row


@cache
def _get_hash_multipliers(feature_count: int) -> UInt64[np.ndarray, " D"]:
    return np.random.PCG64(0).random_raw(feature_count) | 1


@device_reduction
def _hash_values(X: Float[Array, "N D"]) -> UInt64[Array, " N"]:
    xp = get_backend(X)
    bits = xp.where(X == 0, 0, X.astype("float64", copy=False)).view("uint64")  # without −0.0
    # A product keeps trailing zeros, so the sign and the exponent must reach the lowest bits.
    bits ^= bits >> 32
    bits ^= bits >> 20
    return xp.einsum("nd,d->n", bits, _get_hash_multipliers(X.shape[1]))


def hash_rows(rows: LabeledRows) -> UInt64[np.ndarray, " N"]:
    """Return uniform 64-bit values, which are equal for rows with equal values, label and group."""
    keys = np.empty(len(rows.labels), np.uint64)
    for block, X in split_table(rows.values, 16 * rows.values.shape[1]):
        part = keys[block]
        part[:] = _hash_values(X)
        groups = np.uint8(0) if rows.groups is None else rows.groups[block]
        for salt in (rows.labels[block], groups):
            part += salt.astype(np.uint64) + np.uint64(1)
            part *= _MIXING_MULTIPLIER
            part ^= part >> 29
    return keys


class Duplicates(NamedTuple):
    first: Integer[np.ndarray, " n"]  # a row with each distinct key, in the order of the keys
    inverse: Integer[np.ndarray, " N"]  # each row's index into ``first``
    weight: Float[np.ndarray, " n"]  # the total of each


def find_duplicates(keys: UInt64[np.ndarray, " N"], weight: np.ndarray | None) -> Duplicates:
    order = np.argsort(keys)
    is_first = np.ones(len(keys), bool)
    is_first[1:] = np.diff(keys[order]) != 0
    inverse = np.empty(len(keys), np.intp)
    inverse[order] = is_first.cumsum() - 1
    return Duplicates(order[is_first], inverse, np.bincount(inverse, weight).astype(float))


def _count_matches(codes: np.ndarray) -> Integer[np.ndarray, " N"]:
    """Return how many other rows have each row's code."""
    _, inverse, counts = np.unique(codes, return_inverse=True, return_counts=True)
    return counts[inverse] - 1


def _find_chance_repeats(
    X: Float[np.ndarray, "N D"], weight: Float[np.ndarray, " N"], is_categorical: np.ndarray
) -> Bool[np.ndarray, " N"]:
    """Flag the repeated rows among distinct ones that new rows would also repeat.

    The expected number of chance repeats is the number of rows, times each column's probability
    of a match. That is taken given the earlier column that makes it largest, so a column that
    another determines changes nothing.
    """
    row_count = len(X)
    repeat_count = np.maximum(weight - 1, 0).sum()
    # A single repeat among many rows is hardly evidence that rows get copied; further ones are.
    threshold = _MIN_CHANCE_RATIO * np.clip((repeat_count - 1) / row_count, 1 / row_count**2, 1)
    level_counts = 1 + (np.diff(np.sort(np.nan_to_num(X), axis=0), axis=0) != 0).sum(0)
    expected = np.where(weight > 1, float(row_count), 0)
    earlier: list[tuple[np.ndarray, np.ndarray]] = []
    for column in np.argsort(-level_counts, kind="stable"):
        codes = np.unique(X[:, column], return_inverse=True)[1]
        matches = _count_matches(codes)
        is_discrete = is_categorical[column] or level_counts[column] <= 2
        probability = np.maximum(matches, is_discrete) / row_count  # a level always recurs
        for given_codes, given_matches in earlier:
            joint = _count_matches(given_codes * row_count + codes)
            conditional = np.where(given_matches > 0, joint / np.maximum(given_matches, 1), 1)
            probability = np.maximum(probability, conditional * (probability > 0))
        expected *= probability
        if expected.max() <= threshold:
            break
        earlier.append((codes, matches))
    return expected > threshold


def _find_observation_weight(rows: LabeledRows) -> Float[np.ndarray, " N"]:
    """Return 1, or the least weight in a row's class if the others are multiples of that."""
    unit = np.ones(int(rows.labels.max()) + 1)
    for label in np.unique(rows.labels):
        weights = np.unique(rows.weights[rows.labels == label].astype(np.float32))
        if len(weights) > 1 and np.allclose(weights / weights[0], np.round(weights / weights[0])):
            unit[label] = max(1, rows.weights[rows.labels == label].min())
    return unit[rows.labels]


class DistinctRows(NamedTuple):
    rows: LabeledRows  # each with the total weight of its repeats
    removed: Float[np.ndarray, " n"]  # the weight to hold out: all of it, or one of chance repeats
    inverse: Integer[np.ndarray, " N"]  # each given row's index among them


def merge_repeats(rows: LabeledRows, schema: Schema) -> DistinctRows:
    first, inverse, weight = find_duplicates(hash_rows(rows), rows.weight)
    rows = select_rows(rows, first)._replace(weight=weight)
    if rows.groups is not None or not (weight > 1).any():
        return DistinctRows(rows, weight, inverse)
    is_chance = _find_chance_repeats(rows.values, weight, schema.is_categorical)
    return DistinctRows(rows, np.where(is_chance, _find_observation_weight(rows), weight), inverse)
