"""``reduce_rows``: add up a function of each class's rows, a cache-sized block at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from jaxtyping import Integer

from bayesgauss.execution.threads import run_tasks

_BLOCK_ELEMENTS = 2**18
_MIN_THREADED_BLOCK_ELEMENTS = 2**13  # smaller blocks spend their time holding the interpreter lock
_MIN_THREADED_ELEMENTS = 2**18


class ClassOrder(NamedTuple):
    """Rows sorted by class: class k has ``order[starts[k]:starts[k + 1]]``."""

    order: Integer[np.ndarray, " N"]
    starts: Integer[np.ndarray, " bounds"]

    @property
    def sizes(self) -> Integer[np.ndarray, " K"]:
        return self.starts[1:] - self.starts[:-1]


def sort_by_class(labels: Integer[np.ndarray, " N"], class_count: int) -> ClassOrder:
    """Sort rows by label. Those labelled ``class_count`` come last, in no class."""
    labels = labels.astype(np.min_scalar_type(class_count), copy=False)  # for a radix sort
    order = np.argsort(labels, kind="stable")
    bounds = np.arange(class_count + 1, dtype=labels.dtype)
    return ClassOrder(order, np.searchsorted(labels, bounds, sorter=order))


def reduce_rows[Part](
    summarize: Callable[[int, slice], Part],
    combine: Callable[[Part, Part], Part],
    starts: Integer[np.ndarray, " bounds"],
    feature_count: int,
    first_class: int = 0,
) -> list[tuple[int, Part]]:
    """Apply ``summarize(k, block)`` to blocks of each class's sorted rows, and ``combine`` them.

    Returns (k, part) pairs, of which a large class has several. The grouping of the sums depends
    on the shapes alone, so results are reproducible.
    """
    block_rows = max(_BLOCK_ELEMENTS // feature_count, 2 * feature_count)
    row_count = int(starts[-1] - starts[0])
    part_rows = block_rows * max(1, row_count // (16 * block_rows))
    parts = [
        (index, first, min(first + part_rows, stop))
        for index, (start, stop) in enumerate(pairwise(starts.tolist()), first_class)
        for first in range(start, stop, part_rows)
    ]

    def reduce_part(index: int, start: int, stop: int) -> tuple[int, Part]:
        blocks = starmap(slice, pairwise([*range(start, stop, block_rows), stop]))
        return index, reduce(combine, (summarize(index, block) for block in blocks))

    element_count = row_count * feature_count * (1 + feature_count // 64)
    threaded = element_count >= max(
        _MIN_THREADED_ELEMENTS, _MIN_THREADED_BLOCK_ELEMENTS * len(parts)
    )
    return run_tasks(lambda part: reduce_part(*part), parts, threaded)
